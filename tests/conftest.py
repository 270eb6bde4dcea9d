import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from helpers import forked

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DVC_NO_ANALYTICS="1")
# Tests run side by side, and a thread that spins while it waits takes its time from another test.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Tests never touch the user's cache, unless KERNELRANK_CACHE names one for them."""
    base = tmp_path_factory.getbasetemp()
    common = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return Path(os.environ.setdefault("KERNELRANK_CACHE", str(common / "cache")))


@pytest.fixture(scope="session")
def shared():
    """The reference material beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


class Command:
    """Runs the real command in a scratch folder, whose store is ./kernelrank-store."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *args, code=0, env=None):
        clean = {name: value for name, value in os.environ.items() if name != "KERNELRANK_STORE"}
        done = forked.run([*map(str, args)], self.folder, clean | (env or {}), timeout=3600)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def error(self, *args, code=2, **options):
        """The one line that a refused command prints."""
        (line,) = [x for x in self(*args, code=code, **options).stderr.splitlines() if x.startswith("error:")]
        return line


@pytest.fixture
def kernelrank(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="session")
def hip_env(tmp_path_factory):
    """The environment in which the real hip-python finds the stand-in runtime of helpers/hip."""
    pytest.importorskip("hip", reason="needs the hip extra")
    pytest.importorskip("triton", reason="needs the build extra")
    library = tmp_path_factory.mktemp("rocm") / "lib" / "libamdhip64.so"
    library.parent.mkdir()
    source = Path(__file__).parent / "helpers" / "hip" / "runtime.c"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", source, "-o", library, "-lm"], check=True)
    return {"ROCM_PATH": str(library.parents[1]), "LD_LIBRARY_PATH": str(library.parent)}


@pytest.fixture(scope="session", params=["hip-python", "hip-python-7"])
def either_hip_env(request, hip_env):
    """`hip_env` with the installed hip-python, and then with 7.2, whose calls and library search differ."""
    if request.param == "hip-python":
        return hip_env
    folder = Path(sys.prefix) / request.param
    if not folder.is_dir():
        pytest.skip(f"needs hip-python 7.2 in {folder}, where `.ci/setup dev` puts it")
    return hip_env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


@pytest.fixture(scope="session")
def gpu():
    """This machine's first real GPU."""
    from kernelrank.core.errors import KernelrankError
    from kernelrank.devices.discovery import find_cards

    try:
        card = find_cards()[0]
    except KernelrankError as error:
        pytest.skip(f"needs a GPU: {error}")
    if card.kind == "cpu":
        pytest.skip("needs a GPU")
    return card


@pytest.fixture(params=["cpu", "standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request, kernelrank):
    """Faulty kernels on each kind of device."""
    from helpers.faults import Bench

    if request.param == "standin":
        return Bench(kernelrank, "hip", request.getfixturevalue("hip_env"))
    return Bench(kernelrank, "cpu" if request.param == "cpu" else request.getfixturevalue("gpu").kind + ":0")
