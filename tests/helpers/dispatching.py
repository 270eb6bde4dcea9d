"""Real C kernels that take a stated time, a model that orders them, and a forked child to launch them in."""

import os
import signal
import traceback

import numpy as np

from helpers.faults import matvec, write_catalog
from helpers.serving import ensemble
from kernelrank.backends.compiled.lookup import open_built
from kernelrank.devices.discovery import find_cards
from kernelrank.models.model import Model

CPU = find_cards("cpu")[0].info
KERNELS = {"first": ("good", 900), "fast": ("good", 1), "atomic": ("atomic", 2000), "liked": ("good", 3000)}


def build(folder, kernels):
    return open_built(write_catalog(folder / "matvec.toml", kernels), CPU.arch)


def liking(built):
    """Its order is liked, atomic, fast, first, and its shortlist the first three."""
    trees = ensemble([(0, 1000, 2.0, (0, 900e3, 0.0, (0, 2000e3, 2.5, 3.0)))])
    return Model(built.catalog, {"cost": "$kernel.cost_ns"}, trees, ("r",), (CPU,), shortlist_gap=1, id="m1")


def launch(dispatcher, rows=9, seed=0):
    """Launch on fresh data, and check the result and that the inputs are unharmed."""
    rng = np.random.default_rng(seed)
    a, b = rng.random((2, rows, 33), np.float32), rng.random((2, 33), np.float32)
    out, wanted, before = np.full((2, rows), np.nan, np.float32), np.einsum("grk,gk->gr", a, b), a.copy()
    record = dispatcher.launch(matvec(rows=rows), a=a, b=b, out=out)
    np.testing.assert_allclose(out, wanted, rtol=1e-5)
    assert (a == before).all()
    return record


def in_child(work):
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
