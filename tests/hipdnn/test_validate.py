"""Validation through the stand-in bench, which loads the shipped files by itself."""

import pytest

from helpers.hipdnn_models import ensemble, install, model_for, stump
from helpers.hipdnn_tree import Bench, Descriptors, dgrad
from kernelrank.core.errors import KernelrankError
from kernelrank.core.store.store import Store
from kernelrank.hipdnn.shipping import ship
from kernelrank.hipdnn.shipping.validate import Options, Validator
from kernelrank.hipdnn.shipping.validate_trees import Run

GRAPHS = [dgrad(n=1), dgrad(n=128, c=512)]


@pytest.fixture
def tree(tmp_path):
    return Descriptors(tmp_path, packaged=True)


@pytest.fixture
def bench(tree, tmp_path, monkeypatch):
    bench = Bench(tmp_path, tree.root)
    for name, value in bench.env.items():
        monkeypatch.setenv(name, value)
    return bench


def validator(tree, compact=False, **options):
    """Of a model that prefers wide loads and small tiles."""
    trees = ensemble([(0, 1, 0, 2), (1, 32, 1, 0)])
    features = ("kernel.vector_size_a", "kernel.tile_m")
    shipment = ship.prepare(
        model_for(tree.root, 0, features, [], trees=trees, trained_on=frozenset()), tree.root, compact=compact
    )
    return Validator(Options(**options), shipment, Store(tree.root.parent).graphs, None, GRAPHS), shipment


def validate(tree, **options):
    before, (judge, shipment) = tree.snapshot(), validator(tree, **options)
    try:
        return judge.validate(shipment)
    finally:
        assert tree.snapshot() == before


def slowest_first(tree):
    install(tree, ["$kernel.vector_size_a", "$kernel.tile_m"], [stump(0, 1, 9, 1), stump(1, 128, 0, 1)])


def test_a_source_tree_is_validated_in_a_copy_of_the_package_whatever_the_users_cache(
    bench, tmp_path, monkeypatch
):
    source = Descriptors(tmp_path / "source")
    slowest_first(source)
    (tmp_path / "winners").touch()
    monkeypatch.setenv("HIPDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HIPDNN_LOG_FILE", str(tmp_path / "log"))
    result = validate(source)
    (compared,) = result.rankers
    assert (compared.decided, compared.incumbent, result.held_out) == (2, "the model shipped before", True)
    assert compared.time_ratio < 1 and not (tmp_path / "log").exists()
    assert len({entry["root"] for entry in bench.log} - {bench.env["HIPDNN_DESCRIPTOR_DIR"]}) == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ({"native": "best"}, "times as long as those of the native scorer"),
        ({"semantics": 2}, "did not use the model.*feature semantics 1"),
        ({"record": True}, "benchmark winner"),
    ],
)
def test_a_model_that_is_slower_or_does_not_decide_fails(tree, bench, build, message):
    bench.set_up(**build)
    with pytest.raises(KernelrankError, match=message):
        validate(tree)


def test_compact_trees_pick_what_node_arrays_pick(tree, bench):
    slowest_first(tree)
    (arrays,), (compact,) = (validate(tree, compact=compact).rankers for compact in (False, True))
    assert arrays.uhd != compact.uhd and arrays.time_ratio == compact.time_ratio < 1


def test_a_pick_that_does_not_run_fails(tree, bench):
    slowest_first(tree)
    names = (kernel["name"] for kernel in tree.read("kdp")["kernelDescriptors"])
    bench.set_up(faults={name: "crash" for name in names if name.endswith("_v8")})
    with pytest.raises(KernelrankError, match="runs today and fails with this model"):
        validate(tree)


def test_what_could_not_be_validated_is_said_and_is_an_error_if_a_bench_was_named(tree, bench, monkeypatch):
    assert "--no-validate" in str(validate(tree, enabled=False)) and not bench.log
    bench.executable.write_text("#!/bin/sh\necho 'Unknown argument: --collect-immediate' >&2; exit 1")
    assert "too old" in validate(tree).reason
    with pytest.raises(KernelrankError, match="cannot be validated"):
        validate(tree, bench=str(bench.executable))
    monkeypatch.setenv("PATH", "")
    assert "not on PATH" in str(result := validate(tree)) and not result.to_json()["validated"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'Unknown argument: --collect-immediate' >&2; echo Usage", "too old"),
        ("echo 'Failed to create a hipDNN handle' >&2; exit 1", "does not start on this machine"),
        ("echo 'Engine is not applicable to this problem' >&2; exit 1", "serves none"),
    ],
)
def test_a_bench_that_cannot_work_here_is_as_good_as_none(tree, bench, script, reason):
    bench.executable.write_text(f"#!/bin/sh\n{script}")
    assert reason in validate(tree).reason
    bench.executable.write_text("#!/bin/sh\necho 'Out of device memory' >&2; exit 1")
    with pytest.raises(KernelrankError, match="ran none of 2 graphs"):
        validate(tree)


def test_a_source_tree_whose_package_is_older_or_unknown_ships_unvalidated(bench, tmp_path, monkeypatch):
    source = Descriptors(tmp_path / "source")
    source.renew_engine_id()
    assert "build hipDNN again" in validate(source).reason
    monkeypatch.delenv("HIPDNN_DESCRIPTOR_DIR")
    bench.set_up(packaged_only=True)
    assert "no packaged one" in validate(source).reason


def test_the_selector_revision_is_that_of_the_tree_with_the_new_ranker(tree, bench):
    judge, shipment = validator(tree)
    expected = judge.selector_revision()
    shipment.write()
    assert validator(tree, enabled=False)[0].selector_revision() == expected
    tree.remove_kernels(["bf16_dw3_w4"])
    assert validator(tree)[0].selector_revision() not in (expected, None)


def test_hipdnns_own_trace_lines_are_read():
    ours = (
        "[t] [info] uhd trace: engine 'e' decided_by=model metric=tflops winner=k1 uhd=AB ranked=[k1=2 k2=1]"
    )
    dropped = "[t] [info] uhd trace: engine 'e' decided_by=declared_order reason=ranking_failed uhd=ab"
    chosen = "[t] [info] uhd trace: engine 'e' metric=tflops ranker=metric arch=gfx950"
    assert Run(log=f"{chosen}\n{ours}").decided_by("ab") and Run(log=ours).winners == {"k1"}
    assert not Run(log=dropped).decided_by("ab") and Run(log=dropped).complaints[0].startswith("uhd trace")
