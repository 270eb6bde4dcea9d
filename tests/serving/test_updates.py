"""Promotions, rollbacks and bans reach running clients, through a real endpoint and through files."""

import gc
import threading
import time
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from helpers.dispatching import KERNELS, build, in_child, launch, liking
from helpers.faults import matvec
from helpers.serving import ensemble, eventually, serving
from kernelrank.core.errors import InputError
from kernelrank.models.file import save
from kernelrank.rocke import Ranker
from kernelrank.serving import Client, Dispatcher

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

SHAPES = (1, 2, 3)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("catalog"), KERNELS)


class Files:
    """The `old` model's shortlist is liked, atomic and fast. The `new` one's is first and atomic."""

    def __init__(self, folder, built):
        self.model, self.policy, old = folder / "m.krm", folder / "policy.toml", liking(built)
        trees = ensemble([(0, 1000, 0.0, (0, 900e3, 5.0, (0, 2000e3, 4.5, 1.0)))])
        self._models = {"old": old, "new": replace(old, trees=trees)}
        self.reset()

    def promote(self, name):
        self.id = save(self._models[name], self.model).id
        return self.id

    def rule(self, text):
        self.policy.with_suffix(".new").write_text(text)
        self.policy.with_suffix(".new").replace(self.policy)

    def reset(self):
        self.promote("old")
        self.rule("")


@pytest.fixture(scope="module")
def shared_server(built, tmp_path_factory):
    files = Files(tmp_path_factory.mktemp("served"), built)
    quick = "from kernelrank.serving import server; server._POLL_S = 0.05"
    with serving(files.model, "--policy", files.policy, before=quick) as server:
        yield server, files


@pytest.fixture
def endpoint(shared_server):
    server, files = shared_server
    files.reset()
    eventually(lambda: server.call("/v1/state?op=matvec")[1] == {"models": [files.id], "policy": {}})
    return server, files


@pytest.fixture(params=["endpoint", "files"])
def setting(request, built, tmp_path):
    """The files that are followed, and a maker of dispatchers that follow them."""
    if request.param == "endpoint":
        server, files = request.getfixturevalue("endpoint")
        source = {"endpoint": server.url, "timeout_s": 30}
    else:
        files = Files(tmp_path, built)
        source = {"model": files.model, "policy": files.policy}
    made = []

    def make(**options):
        made.append(Dispatcher(built.folder, device="cpu", **source | {"refresh_s": 0.02} | options))
        return made[-1]

    yield files, make
    for dispatcher in made:
        dispatcher.close()


@pytest.fixture
def callers(monkeypatch):
    """The thread of each call to an endpoint."""
    threads, real = [], Client._send
    monkeypatch.setattr(
        Client, "_send", lambda *args: (threads.append(threading.current_thread()), real(*args))[1]
    )
    return threads


def picks(dispatcher):
    return [launch(dispatcher, rows).instance for rows in SHAPES]


def settles(dispatcher, wanted):
    eventually(lambda: picks(dispatcher) == wanted)


def test_changes_reach_cached_shapes_and_no_launch_makes_a_call(setting, callers):
    files, make = setting
    d = make()
    assert picks(d) == ["liked"] * 3
    callers.clear()
    new = files.promote("new")
    settles(d, ["first"] * 3)
    assert launch(d, 1).model == new
    files.promote("old")
    settles(d, ["liked"] * 3)
    files.rule(
        '[[ban]]\ninstance = "liked"\nwhen = "rows > 1"\n[[pin]]\ninstance = "first"\nwhen = "rows == 3"'
    )
    settles(d, ["liked", "atomic", "first"])
    files.rule("")
    settles(d, ["liked"] * 3)
    assert threading.current_thread() not in callers


def test_winners_on_disk_follow_too(setting, callers, tmp_path):
    files, make = setting
    options = {"tune": True, "cache": tmp_path / "winners"}
    assert picks(make(**options)) == ["fast"] * 3
    d = make(**options)
    assert {launch(d, rows)[:2] for rows in SHAPES} == {("fast", "cache")}
    callers.clear()
    files.rule('[[ban]]\ninstance = "fast"\nwhen = "rows == 2"')
    settles(d, ["fast", "atomic", "fast"])
    files.rule("")
    settles(d, ["fast"] * 3)
    assert threading.current_thread() not in callers
    files.promote("new")
    eventually(lambda: launch(d, 1).instance == "first")
    assert launch(make(**options), 3)[::3] == ("first", True)  # its file still named the old model's winner


def test_with_every_instance_banned_a_launch_says_so_until_the_ban_is_lifted(setting):
    files, make = setting
    d = make()

    def outcome():
        try:
            return launch(d).instance
        except InputError as error:
            return str(error)

    launch(d)
    files.rule('[[ban]]\ninstance = "*"\nreason = "the node is sick"')
    eventually(lambda: "the node is sick" in outcome())
    files.rule("")
    eventually(lambda: outcome() == "liked")


def test_the_endpoints_bans_hold_while_it_is_down(endpoint, built, tmp_path, monkeypatch):
    server, files = endpoint
    options = {"endpoint": server.url, "timeout_s": 30, "device": "cpu", "cache": tmp_path, "refresh_s": 0.02}
    with Dispatcher(built.folder, tune=True, **options) as d:
        assert picks(d) == ["fast"] * 3
        files.rule('[[ban]]\ninstance = "f*"')
        eventually(lambda: launch(d, 1).instance == "atomic")

        def refuse(*_):
            raise ConnectionRefusedError

        monkeypatch.setattr(Client, "_exchange", refuse)
        assert launch(d, 7)[:2] == ("atomic", "declared")
        with Dispatcher(built.folder, **options) as later:
            assert launch(later, 3)[:2] == ("atomic", "declared")
        monkeypatch.undo()
        eventually(lambda: launch(d, 7).source == "endpoint")


def test_a_damaged_file_leaves_the_last_model_and_the_thread_ends_with_its_dispatcher(
    built, tmp_path, caplog
):
    files, before = Files(tmp_path, built), set(threading.enumerate())
    d = Dispatcher(built.folder, device="cpu", model=files.model, refresh_s=0.02)
    (follower,) = set(threading.enumerate()) - before
    files.model.write_text("damaged")
    eventually(lambda: "is still used" in caplog.text)
    assert launch(d).instance == "liked"
    caplog.clear()
    del d
    gc.collect()
    eventually(lambda: not follower.is_alive())


def test_a_forked_child_follows_and_a_dispatcher_that_is_told_not_to_does_not(setting):
    files, make = setting
    d, fixed = make(), make(refresh_s=None)
    assert picks(d) == picks(fixed) == ["liked"] * 3
    in_child(lambda: (files.promote("new"), settles(d, ["first"] * 3)))
    settles(d, ["first"] * 3)
    time.sleep(0.1)
    assert picks(fixed) == ["liked"] * 3


@dataclass(frozen=True)
class Request:
    rows: int


@pytest.mark.parametrize("remote", [True, False])
def test_rockes_ranker_follows(endpoint, callers, remote):
    server, files = endpoint
    candidates = [SimpleNamespace(name=name) for name in KERNELS]
    source = {"endpoint": server.url, "timeout_s": 30} if remote else {"model": files.model}
    ranker = Ranker(**source, problem=lambda request: matvec(rows=request.rows), refresh_s=0.02)

    def order():
        return [candidate.name for candidate in ranker(Request(4), candidates)]

    assert order()[0] == "liked"
    callers.clear()
    files.promote("new")
    eventually(lambda: order()[0] == "first")
    if remote:
        files.rule('[[ban]]\ninstance = "first"')
        eventually(lambda: order() == ["atomic", "liked", "fast", "first"])
    assert threading.current_thread() not in callers


def test_an_endpoint_that_starts_with_no_model_ends_the_fallbacks_with_its_first(built, tmp_path, callers):
    with serving(tmp_path / "promoted", "--log-shapes", tmp_path / "served.jsonl") as server:
        with Dispatcher(built.folder, device="cpu", endpoint=server.url, timeout_s=30, refresh_s=0.02) as d:
            assert picks(d) == ["first"] * 3 and server.call("/healthz")[0] == 503
            callers.clear()
            Files(tmp_path / "promoted", built)
            settles(d, ["liked"] * 3)
        assert threading.current_thread() not in callers
    assert "no model yet" in server.log and len((tmp_path / "served.jsonl").read_text().splitlines()) == 3
