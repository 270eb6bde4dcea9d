"""The folders' order, and what each role may import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from kernelrank.cli.main import build_parser

ROOT = Path(__file__).parents[2]
ROWS = ["core", "formats", "devices features", "catalogs models", "collector serving", "training", "cli"]
ROW = {folder: row for row, folders in enumerate(ROWS) for folder in folders.split()}
HEAVY = {"lightgbm", "sklearn", "pandas", "mlflow", "fastapi", "matplotlib", "triton", "torch"}


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "kernelrank")


@pytest.mark.parametrize("folder", ROW)
def test_a_folder_imports_only_from_rows_above_it(folder):
    imports = {(p.name, other) for p in (ROOT / folder).rglob("*.py") for other in imported_folders(p)}
    assert imports
    assert {
        (name, other) for name, other in imports if other != folder and ROW[other] >= ROW[folder]
    } == set()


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
