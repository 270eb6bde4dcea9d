"""The folders' order, and what each role may import."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelrank import __version__
from kernelrank.cli.main import build_parser

PACKAGE = Path(__file__).parents[2] / "src" / "kernelrank"
ROWS = [
    "core",
    "ops devices",
    "hipdnn.graphs hipdnn.descriptors features",
    "formats",
    "hipdnn.timings backends",
    "models",
    "hipdnn.rankers",
    "collector serving",
    "hipdnn.bench rocke",
    "training",
    "hipdnn.shipping tables tuner",
    "api",
    "cli",
]
ROW = {folder: row for row, folders in enumerate(ROWS) for folder in folders.split()}
# These tell a file's format from its content, and hand hipDNN's formats on to hipDNN's folder.
FORMAT_SWITCHES = {
    ("formats/shapes/sheets.py", "hipdnn.timings"),
    ("formats/timings/read.py", "hipdnn.timings"),
    ("models/__init__.py", "hipdnn.rankers"),
}
KNOW_THE_OPERATIONS = (
    "ops/",
    "backends/compiled/kernels/",
    "backends/vendor.py",
    "formats/",
    "rocke/",
    "tables/",
    "cli/ship_tables.py",
    *(f"hipdnn/{folder}/" for folder in ("graphs", "descriptors", "timings", "rankers")),
)
HEAVY = {"lightgbm", "sklearn", "pandas", "mlflow", "fastapi", "matplotlib", "triton", "torch"}


def sources():
    """Each Python file, by its path in the package. `rglob` would not follow the links."""
    paths = (Path(top, name) for top, _, names in os.walk(PACKAGE, followlinks=True) for name in names)
    return {str(path.relative_to(PACKAGE)): path.read_text() for path in paths if path.suffix == ".py"}


def folder_of(module):
    return next((folder for folder in ROW if f"{module}.".startswith(f"{folder}.")), None)


def imported_folders(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).partition(".") for alias in node.names]
            yield from filter(None, (folder_of(rest) for top, _, rest in names if top == "kernelrank"))


def test_a_folder_imports_only_from_rows_above_it():
    folders = {path: folder_of(path.replace("/", ".")) for path in sources()}
    assert {path for path, folder in folders.items() if not folder} == {"__init__.py", "hipdnn/__init__.py"}
    upward = {
        (path, other)
        for path, source in sources().items()
        for other in imported_folders(source)
        if folders[path] not in (None, other) and ROW[other] >= ROW[folders[path]]
    }
    assert upward == FORMAT_SWITCHES


def test_only_the_operations_their_kernels_and_readers_of_foreign_files_name_convolutions_or_gemm():
    naming = {
        path for path, source in sources().items() if re.search(r"(?i)gemm|(?<![a-z])conv(?!e)", source)
    }
    assert "ops/conv/problem.py" in naming
    assert {path for path in naming if not path.startswith(KNOW_THE_OPERATIONS)} == set()


def test_a_folder_of_its_name_in_the_working_directory_does_not_hide_the_package(tmp_path):
    (tmp_path / "kernelrank" / "models").mkdir(parents=True)
    code = "import kernelrank; from kernelrank.models import load; print(kernelrank.__version__)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == f"{__version__}\n"
    )


@pytest.mark.parametrize(
    ("code", "also_barred"),
    [
        ("import kernelrank.cli.main as m; m.build_parser()", {"numpy", "pyarrow"}),
        ("import kernelrank.collector.worker, kernelrank.collector.device_runner", set()),
        ("from kernelrank.serving import Dispatcher; from kernelrank.models import load", {"pyarrow"}),
    ],
)
def test_what_runs_often_imports_nothing_heavy(code, also_barred):
    loaded = subprocess.check_output([sys.executable, "-P", "-c", f"{code}; import sys; print(*sys.modules)"])
    assert set(loaded.decode().split()) & (HEAVY | also_barred) == set()


def test_every_command_has_help_with_an_example():
    (commands,) = (action.choices for action in build_parser()._actions if action.choices)
    for name, parser in commands.items():
        assert f"kernelrank {name}" in parser.format_help().partition("example:")[2]
