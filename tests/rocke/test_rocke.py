"""rocKE cannot be installed without ROCm, so these run against a stand-in that was written from its types."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import kernelrank as kr
from helpers.serving import http_reply, scripted
from kernelrank.ops.parse import parse_problem
from kernelrank.rocke import Ranker, conv_catalog, problem_of, registry_catalog
from kernelrank.rocke.requests import conv_request_fields

STANDIN = Path(__file__).parents[1] / "helpers" / "rocke_standin"


@pytest.fixture
def rocke(monkeypatch):
    monkeypatch.syspath_prepend(STANDIN)
    return importlib.import_module("dispatch.grouped_convolution")


@pytest.fixture
def request_(rocke):
    return rocke.ConvGroupedRequest(N=2, C=8, K=4, Hi=5, Wi=3, Y=1, X=1, arch="gfx950", direction="dgrad")


def backwards(request, write):
    write(http_reply({"ranked": [{"instance": label, "score": 0} for label in request["candidates"][::-1]]}))


def test_requests_and_problems_describe_the_same_work(rocke, request_):
    flat = replace(request_, Y=3, X=2, stride_h=2, pad_w=1, dilation_h=2, G=2)
    assert problem_of(flat) == {
        "op": "conv_dgrad", "dtype": "fp16", "layout": "NHWC", "n": 2, "c": 8, "k": 4, "groups": 2,
        "input": [5, 3], "filter": [3, 2], "stride": [2, 1], "pad": [0, 1], "dilation": [2, 1],
    }  # fmt: skip
    for request in (flat, replace(flat, Di=7, Z=3, stride_d=2, pad_d=1, dilation_d=1)):
        fields = conv_request_fields(parse_problem(problem_of(request)).to_json())
        assert rocke.ConvGroupedRequest(arch="gfx950", **fields) == request

    @dataclass(frozen=True)
    class Other:
        def normalized(self):
            return {"op": "norm", "dtype": "bf16", "arch": "gfx950", "spec_id": "auto", "rows": 4}

        def dims(self):
            return {"rows": 4, "total": 64}

        def features(self):
            return frozenset(["bias"])

    assert problem_of(Other()) == {"op": "norm", "dtype": "bf16", "rows": 4, "total": 64, "bias": True}


def test_a_registry_is_timed_and_its_model_ranks_rockes_own_candidates(rocke, request_, tmp_path, caplog):
    pytest.importorskip("torch", reason="needs PyTorch")
    for folder in ("blobs", "conv_dgrad"):
        (tmp_path / "gfx950" / folder).mkdir(parents=True)
    for spec, word in zip(rocke.SPECS, ("halves", "stores", "adds"), strict=True):
        (tmp_path / "gfx950/blobs" / f"{spec.name}.hsaco").write_text(word)
        meta = {"identity": asdict(spec.identity), "blob": spec.name, "kernel_name": "kernel"}
        (tmp_path / "gfx950/conv_dgrad" / f"{spec.name}.meta.json").write_text(json.dumps(meta))
    registry = rocke.CONV_DGRAD_REGISTRY
    catalog = conv_catalog(registry, "conv_dgrad", arch="gfx950", cache_dir=tmp_path)
    problems = [problem_of(replace(request_, C=c)) for c in (8, 6, 16, 10)]
    frame = kr.collect(catalog, problems, store=tmp_path / "store", device="cpu")
    found = frame.groupby(["instance", "status", "tile_m"], observed=True).size().to_dict()
    assert found == {("m64_v1", "wrong", 64): 4, ("m128_v8", "ok", 128): 2, ("m32_v1", "ok", 32): 4}
    assert frame["time_us"].min() < 1e6 * rocke.PLANNING_S and frame["waves"].max() == 2

    ranker = Ranker(kr.fit(frame, recipe="quick"))
    assert registry.select(request_).name == "m64_v1"
    assert registry.select(replace(request_, C=6), ranker=ranker) is registry.for_arch("gfx950")[2]
    for unknown in (replace(request_, direction="fwd"), replace(request_, N=0)):
        assert registry.select(unknown, ranker=ranker).name == "m64_v1"
    assert "keeping rocKE's own order" in caplog.text

    before = catalog.describe()
    (tmp_path / "gfx950/blobs/m64_v1.hsaco").write_text("stores")
    assert [i.label for i in catalog.describe().instances if i.digest != before[i.label].digest] == ["m64_v1"]


def test_any_registry_can_be_timed_with_a_launcher_of_the_users(rocke, request_, tmp_path):
    catalog = registry_catalog(
        rocke.CONV_DGRAD_REGISTRY,
        "scale",
        arch="gfx950",
        request=lambda problem: replace(request_, C=problem["c"]),
        inputs=lambda problem: (np.random.randn(problem["c"]),),
        reference=lambda x: 64 * x,
        bind=lambda request, candidate, spec: lambda x: spec.identity.tile_m * x,
    )
    frame = kr.collect(catalog, [{"c": 6}], store=tmp_path, device="cpu")
    assert dict(zip(frame["instance"], frame["status"], strict=True)) == {"m64_v1": "ok", "m32_v1": "wrong"}


def test_the_endpoint_is_asked_once_for_a_request(rocke, request_):
    with scripted(backwards) as server:
        ranker = Ranker(endpoint=server.url, timeout_s=30)
        picks = [rocke.CONV_DGRAD_REGISTRY.select(replace(request_), ranker=ranker).name for _ in range(3)]
    assert picks == ["m32_v1"] * 3 and len(server.requests) == 1


@pytest.mark.parametrize("reply", [(b"", 503), (b"{}", 200), ({"ranked": [{"instance": "foreign"}]}, 200)])
def test_a_bad_reply_leaves_rockes_order_and_is_not_asked_for_again(rocke, request_, reply):
    candidates = rocke.CONV_DGRAD_REGISTRY.for_arch("gfx950")
    with scripted(lambda _, write: write(http_reply(*reply))) as server:
        ranker = Ranker(server.url, timeout_s=30)
        assert ranker(request_, candidates) == ranker(request_, candidates) == candidates
        assert ranker(object(), candidates) == candidates
    assert len(server.requests) == 1


def test_the_example_hook():
    example = Path(__file__).parents[2] / "examples" / "ranker_hook.py"
    for respond, pick in (
        (backwards, "m32_v1\n"),
        (lambda _, write: write(http_reply(b"", 503)), "m64_v1\n"),
    ):
        with scripted(respond) as server:
            env = os.environ | {"PYTHONPATH": str(STANDIN)}
            assert subprocess.check_output([sys.executable, example, server.url], env=env, text=True) == pick
