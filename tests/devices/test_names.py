"""Cards that ROCm did not name, in stored models, requests, policies and imports."""

import pytest

from helpers.serving import H100, gemm, labels, tile_model
from kernelrank.core.records.device import DeviceInfo
from kernelrank.formats.timings.devices import parse_device, resolve_device
from kernelrank.hipdnn.timings import outcomes
from kernelrank.models import targets
from kernelrank.models.policy import load_policy

GENERIC = "AMD Radeon Graphics"
NAMED = DeviceInfo("AMD Instinct MI355X", "gfx950", 256, "SPX/NPS1")
UNNAMED = DeviceInfo(GENERIC, "gfx950", 256, "SPX/NPS1")
DESCRIBED = DeviceInfo("GPU with 288 GiB at 2000 MHz", "gfx950", 256)
VIRTUAL = DeviceInfo("AMD Instinct MI355X VF", "gfx950", 256)


@pytest.mark.parametrize(
    ("asked", "trained_on", "differs"),
    [
        (NAMED, UNNAMED, False),
        (UNNAMED, NAMED, False),
        (VIRTUAL, NAMED, False),
        ("MI355X", UNNAMED, False),
        ("MI355X", DESCRIBED, False),
        ("MI350X", NAMED, True),
        ("MI300X", UNNAMED, True),
        ("H100", UNNAMED, True),
        (GENERIC, H100, True),
        ("GPU with 192 GiB at 1300 MHz", DESCRIBED, True),
        *(({"partition": mode}, NAMED, False) for mode in ("SPX", "nps1", "spx, nps1", "NPS1/SPX")),
        *(({"partition": mode}, NAMED, True) for mode in ("CPX", "NPS2", "SPX/NPS4")),
        ({"partition": "MIG 1g.10gb"}, DeviceInfo("H100", partition="MIG 2g.20gb"), True),
    ],
)
def test_only_what_both_state_can_differ(asked, trained_on, differs):
    assert bool(targets.resolve(targets.parse_device(asked), (trained_on,))[2]) == differs


def test_a_model_that_names_the_product_is_nearer_than_one_that_does_not():
    assert targets.distance(NAMED, NAMED) < targets.distance(NAMED, UNNAMED) < targets.distance(NAMED, H100)


def sort_under(tmp_path, kind, written, trained_on, asked=None):
    (tmp_path / "p.toml").write_text(f'[[{kind}]]\ninstance = "t64"\ndevice = {written}')
    return tile_model(devices=(trained_on,)).sort(
        gemm(), policy=load_policy(tmp_path / "p.toml"), device=asked
    )


@pytest.mark.parametrize(
    ("written", "trained_on", "asked", "holds", "warns"),
    [
        ('"MI355X"', NAMED, None, True, False),
        ('"MI355X"', VIRTUAL, None, True, False),
        ('"MI355X"', UNNAMED, NAMED, True, False),
        ('"MI355X"', UNNAMED, None, True, True),
        ('"MI355X"', DESCRIBED, None, True, True),
        ('"MI355X"', DeviceInfo("gfx950", "gfx950"), None, True, True),
        ('"MI350X"', NAMED, UNNAMED, True, True),
        ('"MI350X"', NAMED, None, False, False),
        ('"MI300X"', UNNAMED, None, False, False),
        ('"MI300X"', NAMED, "gfx942", True, True),
        ('"gfx942"', NAMED, "MI300X", True, False),
        ('"H100"', UNNAMED, None, False, False),
        ('"H100"', DeviceInfo("sm_90", "sm_90"), None, False, True),
        ('"gfx950"', DeviceInfo("unknown"), None, False, True),
        (f'"{GENERIC}"', NAMED, None, True, True),
        (f'"{GENERIC}"', H100, None, False, False),
        (f'"{DESCRIBED.name}"', DESCRIBED, None, True, False),
        ('{ partition = "SPX" }', NAMED, None, True, False),
        ('{ partition = "SPX/NPS1" }', NAMED, {"partition": "SPX"}, True, False),
        ('{ partition = "CPX" }', NAMED, None, False, False),
        ('{ partition = "SPX" }', VIRTUAL, None, False, True),
    ],
)
def test_a_ban_never_lapses_in_silence(tmp_path, caplog, written, trained_on, asked, holds, warns):
    ranking = sort_under(tmp_path, "ban", written, trained_on, asked)
    assert ("t64" not in labels(ranking), "ban 1 of p.toml" in caplog.text) == (holds, warns)


def test_a_pin_holds_only_on_a_card_known_to_match(tmp_path, caplog):
    assert sort_under(tmp_path, "pin", '"MI355X"', NAMED).pinned == ["t64"]
    assert not sort_under(tmp_path, "pin", '"MI355X"', UNNAMED).pinned
    assert "pin 1 of p.toml has no effect" in caplog.text


def test_the_flag_names_the_card_of_a_table_that_has_the_generic_name():
    stated = {"device": GENERIC, "arch": "gfx950"}
    assert resolve_device(stated, parse_device("MI355X"), "t.csv") == (
        DeviceInfo("MI355X", "gfx950", 256),
        [],
    )
    device, (note,) = resolve_device(stated, None, "t.csv")
    assert device == DeviceInfo(GENERIC, "gfx950") and "pass --device" in note


def test_memory_tells_the_benchs_cards_apart_in_place_of_the_generic_name():
    values = {"device.total_global_mem": 288 * 2**30, "device.memory_clock_rate": 2_000_000}
    assert [outcomes.device(values, card).name for card in (UNNAMED, NAMED)] == [DESCRIBED.name, NAMED.name]
