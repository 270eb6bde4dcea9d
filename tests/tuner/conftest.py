import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.fixture
def interpreted(request):
    """Runs a file of cases in a process of its own, because Triton reads TRITON_INTERPRET when it is imported."""
    if not (find_spec("torch") and find_spec("triton")):
        pytest.skip("needs PyTorch and Triton")

    def run(name):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            Path(__file__).with_name(name),
        ]
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        done = subprocess.run(command, env=env | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run
