import csv
import io
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.hipdnn_tree import KNOBS, Bench, Descriptors, dgrad, id_of
from kernelrank.core.errors import InputError
from kernelrank.core.store.rows import conform
from kernelrank.core.store.store import Store
from kernelrank.features.roles import recognise
from kernelrank.formats.timings.read import read_timings
from kernelrank.hipdnn.graphs.graph import is_row_major, problem_variables
from kernelrank.hipdnn.timings.binding import Binder
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import from_rows

DEPTHWISE = {size: dgrad(groups=64, filter=[size] * 2, pad=[size // 2] * 2) for size in (3, 5)}
PROBLEMS = [dgrad(), dgrad(dtype="fp16"), *DEPTHWISE.values()]
FAULTS = {"bf16_mem_32x32_v8": "wrong", "bf16_mem_128x32_v8": "decline"}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The tree, and what the bench printed as CSV and as JSON."""
    folder = tmp_path_factory.mktemp("swept")
    tree = Descriptors(folder, dtypes=("bf16", "fp16"))
    bench = Bench(folder, tree.root, faults=FAULTS)
    return tree, "".join(map(bench.sweep, PROBLEMS)), [json.loads(bench.sweep(p, "--json")) for p in PROBLEMS]


def bound(path, root):
    (imported,) = map(Binder(root), read_timings(path))
    return imported, {(row["problem"], row["instance"]): row for row in imported.rows.to_pylist()}


def write_csv(path, rows):
    with path.open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_upstreams_sample(shared):
    (imported,) = read_timings(shared / "hipdnn/hipdnn_bench.csv")
    outcomes = [(row["instance"], row["status"], row["time_us"]) for row in imported.rows.to_pylist()]
    assert outcomes == [("tile_m=64", "ok", 520), ("tile_m=128", "refused", None)]
    assert imported.revision.conditions.device.cu_count == 304


def test_csv_without_kernel_ids_binds_as_json_with_them_does(swept, tmp_path):
    tree, text, replies = swept
    (tmp_path / "a.csv").write_text(text)
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, replies)))
    (from_csv, rows), (from_json, expected) = (
        bound(tmp_path / name, tree.root) for name in ("a.csv", "a.json")
    )
    assert rows == expected and from_csv.revision.id == from_json.revision.id
    assert (DEPTHWISE[5].key, "bf16_dw5_w4") in rows and (DEPTHWISE[5].key, "bf16_dw3_w4") not in rows
    assert {label[:4] for key, label in rows if key == PROBLEMS[1].key} == {"fp16"}
    failures = {
        label: (row["status"], row["time_us"])
        for (key, label), row in rows.items()
        if key == dgrad().key and label in FAULTS
    }
    assert failures == {"bf16_mem_32x32_v8": ("wrong", None), "bf16_mem_128x32_v8": ("refused", None)}
    assert set(from_csv.revision.catalog.knob_names) == set(KNOBS)
    assert from_csv.revision.conditions.protocol.startswith("hipdnn_bench")


def test_text_knobs_may_be_printed_as_the_numbers_that_set_them(swept, tmp_path):
    tree, text, _ = swept
    rows = [row for row in csv.DictReader(io.StringIO(text)) if row["problem"] != "problem"]
    numbered = [
        row | {"kernel.pipeline": ["compv3", "direct", "mem"].index(row["kernel.pipeline"])} for row in rows
    ]
    plain, ordinal = (bound(write_csv(tmp_path / "a.csv", r), tree.root)[1] for r in (rows, numbered))
    assert plain == ordinal


def test_the_real_twins_are_told_apart_by_their_filter(shared, tmp_path):
    root = shared / "hipdnn/descriptors/gfx950_conv_dgrad_aot"
    bench = Bench(tmp_path, root)
    twins = [dgrad(groups=64, filter=[size] * 2, pad=[size // 2] * 2, stride=[2, 2]) for size in (3, 5)]
    flags = ("--knob", "block_w=4")
    (tmp_path / "a.csv").write_text(
        "".join(bench.sweep(p, *flags, engine="hipkernel:Gfx950ConvDgradAot") for p in twins)
    )
    imported, rows = bound(tmp_path / "a.csv", root)
    first, second = (imported.revision.catalog[label] for _, label in rows)
    assert first.knobs == second.knobs and (first.kernel_id[:8], second.kernel_id[:8]) == (
        "e707e8c0",
        "81bc18d3",
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tree: tree.add_kernels({"any_filter": {"kernel_family": 1, "block_w": 4, "pad_h": 1}}),
            "could be .* or ",
        ),
        (lambda tree: tree.remove_kernels(["bf16_dw5_w4"]), "fits no kernel"),
    ],
)
def test_a_row_that_fits_two_kernels_or_none_is_refused(swept, tmp_path, change, message):
    tree = Descriptors(tmp_path, dtypes=("bf16", "fp16"))
    change(tree)
    (tmp_path / "a.csv").write_text(swept[1])
    with pytest.raises(InputError, match=message):
        bound(tmp_path / "a.csv", tree.root)


def test_named_kernels_may_be_gone_but_not_changed(swept, tmp_path, caplog):
    tree = Descriptors(tmp_path)
    (tmp_path / "a.json").write_text(json.dumps(swept[2]))
    assert PROBLEMS[1].key not in {key for key, _ in bound(tmp_path / "a.json", tree.root)[1]}
    assert "left out 18 rows" in caplog.text
    with tree.edit_kernel("bf16_dw3_w4") as kernel:
        kernel["metadata"]["block_w"] = 5
    with pytest.raises(InputError, match="block_w 5 in the descriptors and 4"):
        bound(tmp_path / "a.json", tree.root)


def test_a_plain_table_names_its_engine_where_the_tree_has_several(kernelrank, tmp_path):
    tree = Descriptors(tmp_path)
    ued = json.loads(tree.path("ued").read_text())
    (tree.root / "other.ued.json").write_text(
        json.dumps(ued | {"id": id_of("other"), "name": "example:Other"})
    )
    (tmp_path / "t.csv").write_text(
        "op,dtype,n,c,k,h,w,r,s,kernel,us\ndgrad,bf16,1,8,8,9,9,3,3,bf16_mem_32x32_v1,2\n"
    )
    command = ("import", "t.csv", "--descriptors", tree.root)
    assert "pass --engine" in kernelrank.error(*command)
    assert kernelrank.json(*command, "--engine", ued["name"])["revisions"][0]["instances"] == 22


def uhd_gen_store(folder, **manifest):
    shared = problem_variables(dgrad()) | {"benchmark": "b", "device": "d", "arch": "gfx950", "engine": 7}
    shared |= {"device.cu_count": 256, "contribution_id": "c", "purpose": "training", "iters": 4.0}
    outcomes = {
        "bf16_mem_32x32_v1": (0.25, True),
        "bf16_mem_32x32_v8": (None, False),
        "bf16_mem_128x32_v1": (0.0, None),
    }
    rows = [
        shared
        | {"kernel": id_of(name), "kernel.tile_k": 32.0, "avgTimeMs": time_ms, "numerically_valid": valid}
        for name, (time_ms, valid) in outcomes.items()
    ]
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(rows), folder / "dataset.parquet")
    stated = {
        "role": "sort_kernel_catalog",
        "engine_name": "example:ConvDgrad",
        "selector_revision": "provider/1.2/ab12",
    }
    (folder / "dataset_manifest.json").write_text(json.dumps(stated | manifest))
    return folder


def test_a_uhd_gen_store_keeps_its_selector_revision_as_a_name(swept, kernelrank, tmp_path):
    result = kernelrank.json("import", uhd_gen_store(tmp_path / "theirs"), "--descriptors", swept[0].root)
    store = Store(tmp_path / "kernelrank-store")
    assert store.revision("provider/1.2/ab12").id == result["revision"]
    assert store.read(result["revision"], ["instance", "status", "time_us", "samples"]).to_pydict() == {
        "instance": ["bf16_mem_32x32_v1", "bf16_mem_32x32_v8", "bf16_mem_128x32_v1"],
        "status": ["ok", "wrong", "invalid"],
        "time_us": [250, None, None],
        "samples": [4, 4, 4],
    }


def test_timings_of_whole_engines_and_bare_listings_are_refused(swept, tmp_path):
    with pytest.raises(InputError, match="whole engines"):
        read_timings(uhd_gen_store(tmp_path / "theirs", role="predict_engine"))
    (tmp_path / "a.json").write_text(json.dumps({k: v for k, v in swept[2][0].items() if k != "results"}))
    with pytest.raises(InputError, match="--sweep --json"):
        read_timings(tmp_path / "a.json")


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_matmuls_without_descriptors_are_told_from_those_of_an_earlier_release(tmp_path, flags):
    tree = Descriptors(tmp_path).serve("MatmulAttributes")
    gemm = parse_problem({"op": "gemm", "dtype": "bf16", "m": 64, "n": 4096, "k": 8})
    (tmp_path / "sweep").write_text(Bench(tmp_path, tree.root).sweep(gemm, *flags))
    (now,) = read_timings(tmp_path / "sweep")
    then = replace(now, revision=replace(now.revision, catalog=replace(now.revision.catalog, engine={})))
    assert recognise(now.revision.catalog)["tile_n"] == "tile_m"
    for imported, row_major in ((now, False), (then, True)):
        assert is_row_major(imported.revision.catalog) == row_major
        assert is_row_major(Binder(tree.root)(imported).revision.catalog) == row_major
    with pytest.raises(InputError, match="m and n exchanged"):
        from_rows([(now.revision, conform(now.rows)), (then.revision, conform(then.rows))], pool=True)
