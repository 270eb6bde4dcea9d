"""A child forked at the worst moment launches, or says why it cannot."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from helpers.dispatching import in_child
from helpers.faults import matvec, write_catalog
from helpers.serving import gemm, http_reply, scripted, serving, tile_model
from kernelrank.core.errors import KernelrankError
from kernelrank.core.records.problem import Problem
from kernelrank.devices.cpu import CpuDevice, cards
from kernelrank.models.file import save
from kernelrank.serving import Client, Dispatcher, forks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    kernels = {"a": ("good", 1), "b": ("good", 2)}
    return write_catalog(tmp_path_factory.mktemp("catalog") / "matvec.toml", kernels)


def launch(dispatcher, rows):
    a, b, out = np.ones((2, rows, 33), "f4"), np.ones((2, 33), "f4"), np.zeros((2, rows), "f4")
    dispatcher.launch(matvec(rows=rows), a=a, b=b, out=out)
    assert (out == 33).all()


class Pause:
    """Holds the first caller of a wrapped function until the block ends."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def wrap(self, function):
        def paused(*args):
            if not self.reached.is_set():
                self.reached.set()
                self.over.wait()
            return function(*args)

        return paused

    @contextmanager
    def of(self, work):
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(work)
            try:
                assert self.reached.wait(60)
                yield
            finally:
                self.over.set()
        done.result()


@pytest.mark.parametrize("moment", ["request", "tuning", "cached property"])
def test_a_child_launches_whatever_another_thread_was_doing(catalog, tmp_path, monkeypatch, moment):
    pause = Pause()

    def respond(request, write):
        write(http_reply({"ranked": [{"instance": x} for x in request["candidates"]], "model": "m"}))

    with scripted(pause.wrap(respond) if moment == "request" else respond) as server:
        d = Dispatcher(catalog, device="cpu", endpoint=server.url, timeout_s=60, tune=True, cache=tmp_path)
        if moment == "tuning":
            monkeypatch.setattr(d.device, "launch", pause.wrap(d.device.launch))
        elif moment == "cached property":
            monkeypatch.setattr(Problem.variables, "func", pause.wrap(Problem.variables.func))
        with pause.of(lambda: launch(d, 3)):
            in_child(lambda: (launch(d, 3), launch(d, 4), d.forget(), d.close()))


def test_a_child_says_that_it_cannot_use_its_parents_gpu_and_never_calls_the_driver(catalog, monkeypatch):
    monkeypatch.setattr(forks, "_gpu_process", 0)
    card, parent = replace(cards()[0], kind="hip"), os.getpid()
    device = CpuDevice(card)
    device.activate = device.free = lambda *_: os.getpid() == parent or os._exit(2)
    monkeypatch.setattr("kernelrank.serving.members.find_card", lambda _: card)
    monkeypatch.setattr("kernelrank.serving.members.open_device", lambda _: device)
    d, pause = Dispatcher(catalog), Pause()
    buffers = {name: device.allocate(4096) for name in ("a", "b", "out")}

    def child():
        for use in (lambda: d.launch(matvec(), **buffers), lambda: Dispatcher(catalog)):
            with pytest.raises(KernelrankError, match=r"cannot be used in a forked child: .* spawn"):
                use()
        d.close()

    d.launch(matvec(), **buffers)
    with pause.of(lambda: pause.wrap(str)(d.launch(matvec(), **buffers))):  # a thread that owns a workspace
        in_child(child)


def test_a_child_leaves_its_parents_connection_alone(tmp_path):
    save(tile_model(), tmp_path / "m.krm")
    with serving(tmp_path / "m.krm") as server, Client(server.url, timeout_s=60) as rank:
        assert rank(gemm())[0] == "t128"
        (kept,) = rank._idle

        def child():
            assert rank(gemm(128))[0] == "split" and kept not in rank._idle
            rank.close()

        in_child(child)
        assert rank(gemm())[0] == "t128" and rank._idle == [kept]
