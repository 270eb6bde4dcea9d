import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from kernelrank.cli.main import build_parser

UNITS = sorted((Path(__file__).parents[2] / "deploy").glob("*.service"))


def verify(*paths):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    done = subprocess.run(["systemd-analyze", "verify", *paths], capture_output=True, text=True)
    # It exits with 0 after most faults, and may also speak of this machine's own units.
    return done.returncode, [line for line in done.stderr.splitlines() if "kernelrank" in line]


def test_systemd_accepts_the_units_and_would_object_to_a_misspelt_one(tmp_path):
    assert verify(*UNITS) == (0, [])
    (misspelt := tmp_path / UNITS[0].name).write_text(
        UNITS[0].read_text().replace("RestartSec", "RestartSecs")
    )
    assert "RestartSecs" in verify(misspelt)[1][0]


def test_the_units_run_real_commands_on_one_store():
    def command(path):
        text = path.read_text().replace("\\\n", "")
        text = text.replace("$MAINTAIN_FLAGS", "".join(re.findall("MAINTAIN_FLAGS=(.*)", text)))
        return build_parser().parse_args(shlex.split(re.search("ExecStart=.* kernelrank (.*)", text)[1]))

    maintain, serve = map(command, UNITS)
    assert maintain.served == serve.log_shapes and maintain.budget
    assert [Path(maintain.store, "promoted"), Path(maintain.store)] == [*serve.models, serve.reports]
