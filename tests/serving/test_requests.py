"""The protocol, the registry and the shape log without a server, and the `sort` command."""

import json

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from helpers.serving import gemm, labels, tile_model
from kernelrank.core.errors import InputError
from kernelrank.models.file import save
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import registry, shape_log
from kernelrank.serving.protocol import SortReply, SortRequest, answer, refusal

MODELS = [tile_model()]
REPLY = TypeAdapter(SortReply)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5)
    | st.sampled_from(["t16", "gfx950", "aa", 1, 64, 2**63]),
    lambda inner: st.lists(inner, max_size=3)
    | st.dictionaries(st.sampled_from(["op", "name", "arch", "cu_count", "nodes", "tensors", "x"]), inner, max_size=3),
    max_leaves=6,
)  # fmt: skip


@settings(max_examples=400)
@given(
    options=st.dictionaries(st.sampled_from(list(SortRequest.__annotations__)), JSON, max_size=2),
    fields=st.dictionaries(st.sampled_from(list(gemm())), JSON, max_size=1),
)
def test_any_json_is_answered_or_refused_by_name(options, fields):
    try:
        reply = answer(MODELS, {"problem": gemm() | fields} | options).reply
    except InputError as error:
        assert orjson.loads(orjson.dumps(refusal(error)))["field"]
    else:
        REPLY.validate_json(orjson.dumps(reply))


def test_sort_prints_a_reply_for_each_request_and_goes_on_after_a_bad_one(kernelrank, tmp_path):
    model = save(tile_model(), tmp_path / "m.krm")
    requests = [{"problem": gemm(), "limit": 3}, gemm(128) | {"count": 4}, {"problem": gemm(0)}]
    (tmp_path / "r.jsonl").write_text(
        "\n".join([*map(json.dumps, requests), "{oops}", "", json.dumps(gemm())])
    )
    done = kernelrank("sort", "m.krm", "r.jsonl", "--limit", 1, code=2)
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    assert replies[0] == answer([model], requests[0]).reply
    assert [labels(r) if "ranked" in r else r["field"] for r in replies[1:]] == [
        ["split"],
        "m",
        "body",
        ["t128"],
    ]
    assert done.stderr.startswith("error: r.jsonl, line 3: m must be") and "1 more" in done.stderr


@pytest.mark.parametrize(
    ("write", "encoding"),
    [
        (lambda requests: json.dumps(requests, indent=2), "utf-16"),
        (lambda requests: json.dumps({"requests": requests}), "utf-8-sig"),
        (lambda requests: "".join(json.dumps(r, indent=2) + "\n" for r in requests), "utf-8"),
    ],
    ids=["list", "batch", "jq"],
)
def test_sort_reads_json_as_other_tools_write_it(kernelrank, tmp_path, write, encoding):
    save(tile_model(), tmp_path / "m.krm")
    (tmp_path / "r.json").write_text(write([{"problem": gemm()}, {"problem": gemm(128)}]), encoding)
    replies = map(json.loads, kernelrank("sort", "m.krm", "r.json").stdout.splitlines())
    assert [labels(reply)[0] for reply in replies] == ["t128", "split"]


def test_a_folder_gains_and_loses_models_and_a_named_file_is_never_dropped(tmp_path, monkeypatch):
    named = save(tile_model(), tmp_path / "named.krm")
    (tmp_path / "folder").mkdir()
    served = registry.Registry([tmp_path / "named.krm", tmp_path / "folder"])
    added = save(tile_model(revisions=("b",)), tmp_path / "folder" / "new.krm")
    served.refresh()
    assert [model.id for model in served.models] == [named.id, added.id]
    (tmp_path / "named.krm").unlink()
    (tmp_path / "folder" / "new.krm").unlink()
    served.refresh()
    assert len(served.models) == 2 and list(served.errors) == [tmp_path / "named.krm"]
    monkeypatch.setattr(registry, "_MISSING_GRACE_S", 0)
    served.refresh()
    assert [model.id for model in served.models] == [named.id]


def test_new_traffic_enters_a_full_shape_log(tmp_path, monkeypatch):
    monkeypatch.setattr(shape_log, "MAX_SHAPES", 16)
    log = shape_log.ShapeLog(tmp_path / "log.jsonl")
    for shapes in ([*range(1, 17)] * 2, [100], [101], [100], [102], [100]):
        for m in shapes:
            log.add(parse_problem(gemm(m)))
        log.flush()
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert len(lines) == 16 and (lines[0]["m"], lines[0]["count"]) == (100, 3)


def test_the_shape_log_is_bounded_and_keeps_the_commonest_across_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(shape_log, "MAX_SHAPES", 3)
    for shapes in ([1, 1, 2, 2, 2, 3, 4, 5, 1], [6, 6, 2, 7]):
        log = shape_log.ShapeLog(tmp_path / "log.jsonl")
        for m in shapes:
            log.add(parse_problem(gemm(m)))
        log.flush()
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert lines == [parse_problem(gemm(m)).to_json() | {"count": n} for m, n in ((2, 4), (1, 3), (6, 2))]
