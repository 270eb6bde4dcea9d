import pytest

from helpers.faults import Bench


@pytest.fixture
def standin(kernelrank, either_hip_env):
    """Faulty kernels on the stand-in, under each hip-python."""
    return Bench(kernelrank, "hip", either_hip_env)
