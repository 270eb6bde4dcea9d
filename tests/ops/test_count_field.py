"""A field named like a repeat count."""

import json

import pytest

from kernelrank.core.errors import InputError
from kernelrank.formats.shapes import read_shapes
from kernelrank.ops.parse import parse_problem


def read(tmp_path, records, **options):
    (tmp_path / "s.jsonl").write_text("".join(json.dumps({"op": "fill"} | r) + "\n" for r in records))
    shapes = read_shapes([tmp_path / "s.jsonl"], **options)
    return [({**p.fields, "op": None}, n) for p, n in shapes.counts.items()], " ".join(shapes.notes)


@pytest.mark.parametrize("name", ["count", "freq"])
def test_a_catalog_s_field_is_never_a_repeat_count(tmp_path, name):
    records = [{"rows": 4, name: 100}, {"rows": 4, name: 200}]
    assert read(tmp_path, records, fields=["rows", name]) == ([(r | {"op": None}, 1) for r in records], "")
    assert read(tmp_path, records, fields=["rows"]) == ([({"op": None, "rows": 4}, 300)], "")


def test_without_a_catalog_a_merge_is_refused_and_a_lone_number_is_a_size(tmp_path):
    with pytest.raises(InputError, match=r"name it problem\.count"):
        read(tmp_path, [{"rows": 4, "count": 100}, {"rows": 4, "count": 200}])
    assert read(tmp_path, [{"rows": 4, "calls": 100}, {"rows": 4, "calls": 200}])[0][0][1] == 300
    found, notes = read(tmp_path, [{"dtype": "fp32", "count": 100}, {"dtype": "fp32", "count": 200}])
    assert [(p["count"], n) for p, n in found] == [(100, 1), (200, 1)] and "taken as a size" in notes


def test_a_listed_problem_reads_back_with_both_counts(tmp_path):
    problem = parse_problem({"op": "fill", "rows": 4, "count": 100})
    assert parse_problem(problem.listed(3)) == problem
    for fields in ((), ["rows", "count"]):
        assert read(tmp_path, [problem.listed(3)], fields=fields) == (
            [({**problem.fields, "op": None}, 3)],
            "",
        )


def test_import_keeps_a_count_that_tells_problems_apart(kernelrank):
    def imported(pairs, store):
        lines = [f"{rows},{count},{k},{rows + count + len(k)}" for rows, count in pairs for k in ("a", "bb")]
        (kernelrank.folder / "t.csv").write_text("\n".join(["rows,count,kernel,time_us", *lines]))
        done = kernelrank("import", "t.csv", "--op", "fill", "--device", "MI355X", "--store", store, "--json")
        return json.loads(done.stdout)["problems"], "taken as a repeat count" in done.stderr

    assert imported([(4, 10), (4, 20), (8, 10), (8, 20)], "sizes") == (4, False)
    assert imported([(4, 10), (8, 20)], "repeats") == (2, True)
    kernelrank("export", "--revision", "latest", "--store", "sizes", "--out", "e.csv")
    assert kernelrank.json("import", "e.csv", "--store", "sizes")["added"] == 0
