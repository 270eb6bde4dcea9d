import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

from kernelrank.core.store.store import Store

LIBRARY = """
import torch, triton, triton.language as tl
from triton.runtime.autotuner import Autotuner

class Own(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)

@triton.jit
def count(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(x + i, 1.0, i < n)

configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]
kernels = triton.autotune(configs, ["n"])(count), Own(count, count.arg_names, configs, ["n"], [], [])
for n, kernel in zip((40, 50), kernels):
    x = torch.zeros(n)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, n)
    print(int(x.sum()))
"""


def python(code):
    return "--", sys.executable, "-c", code


@pytest.mark.skipif(not (find_spec("torch") and find_spec("triton")), reason="needs PyTorch and Triton")
def test_an_unedited_library_is_tuned_in_a_child_process(kernelrank):
    (kernelrank.folder / "library.py").write_text(LIBRARY)
    parent = (
        "import subprocess, sys; subprocess.run([sys.executable, '../library.py'], cwd='sub', check=True)"
    )
    (kernelrank.folder / "sub").mkdir()
    assert kernelrank("run", *python(parent), env={"TRITON_INTERPRET": "1"}).stdout.split() == ["40", "50"]
    store = Store(kernelrank.folder / "kernelrank-store")
    assert len(store.read(*store.ids())["problem"].unique()) == 2


def test_a_program_without_triton_imports_nothing_more_and_keeps_its_sitecustomize(kernelrank):
    (kernelrank.folder / "site").mkdir()
    (kernelrank.folder / "site" / "sitecustomize.py").write_text("print('own')")
    code = (
        "import sys; print(*{'triton', 'kernelrank', 'numpy'} & {*sys.modules}, *sys.argv[1:]); sys.exit(7)"
    )
    env = {"PYTHONPATH": str(kernelrank.folder / "site")}
    done = kernelrank("run", *python(code), "--store", "--", "-h", code=7, env=env)
    assert done.stdout.split() == ["own", "own", "--store", "--", "-h"]


def test_signals_reach_the_program():
    command = [
        sys.executable,
        "-m",
        "kernelrank.cli",
        "run",
        "--",
        "sh",
        "-c",
        "echo started; exec sleep 600",
    ]
    for number in signal.SIGTERM, signal.SIGPIPE:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(number)
            assert process.wait(60) == -number


def test_a_missing_command_is_bad_input(kernelrank):
    assert "no command" in kernelrank.error("run", "--")
    assert "cannot run 'absent-program'" in kernelrank.error("run", "--", "absent-program")


def test_a_plain_function_needs_neither_pytorch_nor_triton(tmp_path):
    code = """
import sys
sys.modules.update(torch=None, triton=None)
import numpy as np, kernelrank as kr
work = kr.autotune([{"chunk": 1}, {"chunk": 2}], ["rows"])(lambda rows, x, chunk: x + 1)
assert work(3, np.zeros(3)).sum() == 3
assert not {"lightgbm", "pandas", "sklearn"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
