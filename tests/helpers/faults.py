"""Catalogs of kernels that really misbehave, for the CPU, the HIP stand-in and a real GPU."""

import io
import json
import os
import re
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from kernelrank.backends.compiled.build import build
from kernelrank.backends.compiled.compilers.compile_pool import compile_all
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.cli.main import main
from kernelrank.core.store.store import Store

SOURCES = Path(__file__).parent / "faulty"
MODES = re.findall(r"\w+", re.search(r"enum \{(.*?)\}", (SOURCES / "matvec.c").read_text(), re.S)[1].lower())

_HEAD = """
format = "kernelrank-catalog"
version = 1
op = "matvec"
variables = ["dtype", "groups", "rows", "depth", "scale"]

[tensors]
a.shape = ["groups", "rows", "depth"]
b.shape = ["groups", "depth"]
out = {{ shape = ["groups", "rows"], output = true }}

[arguments]
sizes = ["i32 groups", "i32 rows", "i32 depth", "f32 scale"]

[kernels.matvec]
{language} = "{source}:matvec"
args = ["*fp32 a", "*fp32 b", "*fp32 out", "*fp32 workspace", "...sizes", "i32 mode", "i32 cost_ns"]
grid = ["groups * rows"]

[kernels.reference]
{language} = "{source}:matvec_reference"
args = ["*fp32 a", "*fp32 b", "*fp32 expected", "...sizes"]
grid = ["groups * rows"]

[[references]]
label = "reference"
steps = ["reference"]
"""

_FAMILY = """
[[families]]
label = "{label}"
knobs = {{ mode = {mode}, cost_ns = {cost_ns} }}
workspace = 64
priority = {priority}
steps = [{zero}"matvec"]
"""


def write_catalog(path, instances, gpu=False):
    """`instances` maps a label to its mode and its microseconds. The first is the incumbent."""
    text = _HEAD.format(
        language="triton" if gpu else "c", source=SOURCES / ("matvec.py" if gpu else "matvec.c")
    )
    for place, (label, (mode, cost_us)) in enumerate(instances.items()):
        zero = '{ zero = "out", bytes = "4 * groups * rows" }, ' if mode == "atomic" else ""
        text += _FAMILY.format(
            label=label, mode=MODES.index(mode), cost_ns=round(1000 * cost_us), priority=-place, zero=zero
        )
    path.write_text(text)
    return path


def matvec(**fields):
    return {"op": "matvec", "dtype": "fp32", "groups": 2, "rows": 9, "depth": 33, "scale": 1} | fields


def write_shapes(path, count=1, **fields):
    path.write_text("".join(json.dumps(matvec(**{"rows": 9 + i} | fields)) + "\n" for i in range(count)))
    return path


def stored_rows(root, revision="latest"):
    store = Store(root)
    return store.read(store.revision(revision).id).to_pylist()


def misbehave(catalog, mode, when):
    """Make every instance of a written catalog take this mode on the problems where `when` holds."""
    text = catalog.read_text().replace('"i32 mode"', f'"i32 {MODES.index(mode)} if {when} else mode"')
    catalog.write_text(text)


def pairs(root):
    """Each row's shape, by its `rows`, with its instance and status."""
    return sorted((json.loads(r["problem"])["rows"], r["instance"], r["status"]) for r in stored_rows(root))


def processes_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink() == folder and int(link.parent.name) != os.getpid():
                found.append(int(link.parent.name))
    return found


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


_compiled = {}


def _compile_once(sources, target, jobs=None):
    """Modes and costs are arguments, so all faulty catalogs have the same kernels."""
    sources = list(sources)
    key = target.arch, *sorted(source.key for source in sources)
    if key not in _compiled:
        _compiled[key] = compile_all(sources, target, jobs)
    return _compiled[key]


class Bench:
    """Collects a faulty catalog with the real command, on one device."""

    def __init__(self, command, device="cpu", env=None):
        self.command, self.device, self.env = command, device, env or {}
        self.store = command.folder / "kernelrank-store"

    def arguments(self, instances, shapes=1, **fields):
        catalog = write_catalog(self.command.folder / "faulty.toml", instances, gpu=self.device != "cpu")
        listed = write_shapes(self.command.folder / "shapes.jsonl", shapes, **fields)
        return ["collect", "--catalog", catalog, "--shapes", listed, "--device", self.device]

    def collect(self, instances, *flags, shapes=1, env=None, code=0, **fields):
        return self.run(*self.arguments(instances, shapes, **fields), *flags, env=env, code=code)

    def built(self, arguments):
        """The same arguments with the catalog built, so that the command need not start a compiler."""
        arch = {"cpu": "cpu", "hip": "gfx950"}.get(self.device)
        if not arch or "--catalog" not in arguments or Path(arguments[2]).suffix != ".toml":
            return list(arguments)
        with mock.patch("kernelrank.backends.compiled.build.compile_all", _compile_once):
            result = build(read_catalog_file(arguments[2]), find_target(arch), self.command.folder / "built")
        return [*arguments[:2], result.built.folder, *arguments[3:]]

    def run(self, *arguments, env=None, code=0):
        """What `--json` prints. Only the CPU's command can run in this process, which saves a second."""
        arguments = self.built(arguments)
        if self.device != "cpu" or env:
            return self.command.json(*arguments, env=self.env | (env or {}), code=code)
        output, store = io.StringIO(), {"KERNELRANK_STORE": str(self.store)}
        with chdir(self.command.folder), redirect_stdout(output), mock.patch.dict(os.environ, store):
            assert main([*map(str, arguments), "--json"]) == code
        return json.loads(output.getvalue())

    @contextmanager
    def started(self, *arguments, env=None):
        """The command, running beside the test, and killed at the block's end if it still is."""
        with subprocess.Popen(
            [sys.executable, "-m", "kernelrank.cli", *map(str, self.built(arguments))],
            cwd=self.command.folder,
            env=os.environ | self.env | (env or {}) | {"KERNELRANK_STORE": str(self.store)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def held(self, shapes, at):
        """Arguments for two instances, which wait on shape number `at` until `release` is called."""
        arguments = self.arguments({"a": ("good", 20), "b": ("good", 30)}, shapes)
        misbehave(arguments[2], "held", f"rows == {9 + at}")
        (self.command.folder / "hold").touch()
        return [*arguments, "--timeout", "300"]

    def wait_for_hold(self, workers=1):
        held = self.command.folder / "held"
        wait_until(lambda: held.exists() and held.stat().st_size >= workers)
        held.unlink()

    def release(self):
        (self.command.folder / "hold").unlink()

    def collect_on_all(self, workers, instances, shapes, env):
        """No worker gets past its first `held` instance until all have a shape."""
        (self.command.folder / "hold").touch()
        with self.started(
            *self.arguments(instances, shapes), "--timeout", "300", "--json", env=env
        ) as process:
            self.wait_for_hold(workers)
            self.release()
            output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        return json.loads(output)

    def assert_whole(self, shapes):
        assert pairs(self.store) == [(9 + i, label, "ok") for i in range(shapes) for label in "ab"]

    def rows(self):
        return stored_rows(self.store)

    def by_label(self):
        rows = self.rows()
        assert len({row["instance"] for row in rows}) == len(rows)
        return {row["instance"]: row for row in rows}

    def statuses(self):
        return {label: row["status"] for label, row in self.by_label().items()}
