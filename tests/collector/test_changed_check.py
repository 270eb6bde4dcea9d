"""A row's verdict holds only for the reference, the tolerance and the tensors that gave it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from helpers.faults import SOURCES, Bench, stored_rows
from helpers.modelled_device import in_process
from kernelrank.backends.compiled import check_identity
from kernelrank.backends.compiled.built import CHECK, load_built
from kernelrank.collector import carry_over
from kernelrank.collector.device_runner import DeviceSetup
from kernelrank.core.errors import InputError
from kernelrank.core.records.revision import Revision, check_digest
from kernelrank.core.store.rows import conform
from kernelrank.core.store.store import Store
from kernelrank.devices.discovery import find_cards
from kernelrank.training.data.loading import load_dataset

INSTANCES = {"good": ("good", 40), "sloppy": ("bad_row", 20)}  # one element is 5% off
LOOSE = "variables = ", "tolerance = { relative = 0.1 }\nvariables = "
REFERENCE = '"*fp32 expected", "...sizes"]'
STORED = Path(__file__).parents[1] / "pipeline" / "stored"


@pytest.fixture
def cpu(kernelrank):
    with in_process():
        yield Bench(kernelrank)


def edited(bench, *edits, shapes=3):
    arguments = bench.arguments(INSTANCES, shapes)
    for old, new in edits:
        text = arguments[2].read_text()
        assert old in text
        arguments[2].write_text(text.replace(old, new))
    return arguments


def scaled_reference(expression):
    return REFERENCE, f'"*fp32 expected", "i32 groups", "i32 rows", "i32 depth", "f32 {expression}"]'


def winners(bench):
    data = load_dataset(Store(bench.store), ["latest"])
    return [data.catalog.labels[i] for i in data.instance[data.speed == 1]]


@pytest.mark.parametrize("flags", [[], ["--again"]])
def test_a_tighter_tolerance_fails_the_kernel_that_won(cpu, caplog, flags):
    loose = cpu.run(*edited(cpu, LOOSE))
    assert winners(cpu) == ["sloppy"] * 3
    tight = cpu.run(*edited(cpu), *flags)
    assert (tight["timed"], tight["inherited"], tight["failed"]) == (6, 0, 3)
    assert winners(cpu) == ["good"] * 3
    assert f"changed since revision {loose['revision']}" in caplog.text and "train again" in caplog.text
    assert list(cpu.run("revisions", "diff", loose["revision"])["conditions"]) == ["check"]

    store = Store(cpu.store)
    with pytest.raises(InputError, match=r"its check \(the reference, the tolerance"):
        carry_over.vouched_source(store.revision(loose["revision"]), store.revision("latest"))
    back = cpu.run(*edited(cpu, LOOSE))
    assert (back["revision"], back["timed"], back["failed"]) == (loose["revision"], 0, 0)


def test_a_tighter_default_counts_unless_the_catalog_overrides_it(cpu, monkeypatch):
    def revisions():
        return [cpu.run(*edited(cpu, *edits), "--dry-run")["revision"] for edits in ([], [LOOSE])]

    default, own = revisions()
    monkeypatch.setitem(check_identity.TOLERANCES["fp32"], "relative", 2**-17)
    assert [a == b for a, b in zip(revisions(), (default, own), strict=True)] == [False, True]


@pytest.mark.parametrize("flags", [[], ["--again"]])
@pytest.mark.parametrize("broken", ["2 * scale", "1e14 * 1e14 * 1e10 * scale"], ids=["wrong", "not finite"])
def test_a_mended_reference_has_everything_timed_again(cpu, broken, flags):
    cpu.run(*edited(cpu, scaled_reference(broken)), code=1)
    assert cpu.run(*edited(cpu), *flags)["timed"] == 6
    assert winners(cpu) == ["good"] * 3


def test_the_references_source_counts_and_its_label_does_not(cpu, tmp_path):
    source = Path(shutil.copy(SOURCES / "matvec.c", tmp_path / "reference.c"))
    moved = f"{SOURCES / 'matvec.c'}:matvec_reference", f"{source}:matvec_reference"

    def revision(*edits):
        return cpu.command.json(*edited(cpu, moved, *edits), "--dry-run")["revision"]

    first = revision()
    assert revision(('label = "reference"', 'label = "oracle"')) == first
    source.write_text(source.read_text().replace("expected[i] = scale", "expected[i] = 2 * scale"))
    assert revision() != first


def test_other_tensors_are_another_check(cpu):
    cpu.run(*edited(cpu))
    assert (
        cpu.run(*edited(cpu, ('b.shape = ["groups", "depth"]', 'b.shape = ["groups", "depth + 1"]')))["timed"]
        == 6
    )


def test_a_reference_for_some_problems_leaves_the_others_rows_valid(cpu, caplog):
    cpu.run(*edited(cpu))
    special = """
[kernels.doubled]
c = "{}:matvec_reference"
args = ["*fp32 a", "*fp32 b", {}

[[references]]
label = "doubled"
rules = [{{ require = "rows == 10", reason = "another size" }}]
steps = ["doubled"]

[[references]]""".format(SOURCES / "matvec.c", scaled_reference("2 * scale")[1])
    result = cpu.run(*edited(cpu, ("[[references]]", special)))
    assert (result["inherited"], result["timed"]) == (4, 2)
    assert "not inheriting 2 pairs whose reference or tolerance has changed" in caplog.text
    good = {json.loads(r["problem"])["rows"]: r["status"] for r in cpu.rows() if r["instance"] == "good"}
    assert good == {9: "ok", 10: "wrong", 11: "ok"}


def test_checking_kernels_for_further_types_make_no_row_stale(cpu, monkeypatch):
    arguments = cpu.built(edited(cpu))
    first, built = cpu.run(*arguments), load_built(arguments[2])
    monkeypatch.setitem(check_identity.TOLERANCES, "fp8", {"relative": 0.25, "absolute": 0.01})
    assert cpu.run(*arguments)["revision"] == first["revision"]
    replace(built, helpers={**built.helpers, f"{CHECK}compare_fp8": built.check("compare_fp32")}).save()
    later = cpu.run(*arguments)
    assert (later["timed"], later["inherited"]) == (0, 6)


def test_exports_keep_their_checks_apart_with_or_without_their_revisions(cpu, tmp_path):
    ids = [cpu.run(*edited(cpu, *edits))["revision"] for edits in ([LOOSE], [])]
    for name in ids:
        cpu.run("export", "--revision", name, "--out", f"{name}.csv")
        assert cpu.run("import", f"{name}.csv", "--store", "copy")["revision"] == name
        assert Store(tmp_path / "copy").revision(name) == Store(cpu.store).revision(name)
        (tmp_path / f"{name}.csv.revision.json").unlink()
    cpu.run("import", *(f"{name}.csv" for name in ids), "--store", "bare")
    assert len(Store(tmp_path / "bare").ids()) == 2


def test_a_revision_that_states_no_check_is_kept_and_inherited_only_when_vouched_for(cpu, caplog, tmp_path):
    arguments = cpu.built(edited(cpu))
    cpu.run(*arguments, "--store", "source")
    now, store = DeviceSetup(arguments[2], find_cards("cpu")).revision, Store(cpu.store)
    store.add(old := Revision(now.catalog, replace(now.conditions, protocol="kernelrank-2", check="")))
    rows = Store(tmp_path / "source").read(now.id).sort_by("time_us").to_pylist()
    rows[-1] |= {"status": "refused", "reason": "hipErrorInvalidImage while loading a code object"}
    store.append(old.id, conform(pa.Table.from_pylist(rows)))
    assert old.to_json()["version"] == 1 and "check" not in old.to_json()["conditions"]

    planned = cpu.run(*arguments, "--dry-run")
    assert (planned["revision"], planned["inherited"], planned["pairs"]) == (now.id, 0, 6)
    assert (
        "does not say which reference and tolerance" in caplog.text and f"--inherit {old.id}" in caplog.text
    )
    assert cpu.run(*arguments, "--inherit", old.id)["inherited"] == 5
    assert {row["status"] for row in cpu.rows()} == {"ok", "wrong"} and len(
        stored_rows(cpu.store, old.id)
    ) == 6


def test_a_revision_of_version_2_keeps_its_id_and_its_cases_cannot_be_altered():
    stored = json.loads((STORED / "v2" / "revision.json").read_text())
    revision = Revision.from_json(stored)
    assert (stored["version"], revision.id) == (2, stored["id"])
    cases = check_identity.check_cases(load_built(STORED / "v1" / "built"))
    assert check_digest(cases) == revision.conditions.check, "every stored row would go stale"
    stored["check_cases"]["instances"][0]["digest"] = "0" * 16
    with pytest.raises(ValueError, match="do not match"):
        Revision.from_json(stored)
