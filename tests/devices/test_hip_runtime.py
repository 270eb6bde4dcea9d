"""How ROCm behaves, as the stand-in runtime has it, under each series of hip-python."""

import os
import platform
import shutil
from pathlib import Path

import pytest

from helpers.hip_scripts import run_script
from kernelrank.core.store.store import Store
from kernelrank.devices import amdgpu
from kernelrank.devices.hip_runtime import MASKS, mended_mask

GENERIC = "AMD Radeon Graphics"

LIST_CARDS = """
    try:
        show(*(card.address[5:7] for card in find_cards()))
    except KernelrankError as error:
        show(str(error))
    show(*sorted({line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line}))
"""


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def describe(env, sysfs):
    script = """
        from kernelrank.devices import amdgpu
        amdgpu.SYSFS = Path(sys.argv[1])
        for card in find_cards():
            show(card.info.name, card.info.partition, card.runtime, card.cache_bytes >> 20)
    """
    return run_script(env, script, sysfs)[0]


def test_no_fence_is_in_a_reading_and_the_revision_says_so(standin):
    standin.collect({"short": ("good", 3)})
    assert [row["time_us"] for row in standin.rows()] == [pytest.approx(3)]
    assert Store(standin.store).revision("latest").conditions.runtime.endswith(", unfenced events")


def test_a_card_is_named_by_its_pci_id(either_hip_env, tmp_path):
    ids = ["0x75a3", "0x75a0", "0x75b3", "0x74a5", "0x7fff"]
    write_files(tmp_path, {f"bus/pci/devices/0000:a{i}:00.0/device": text for i, text in enumerate(ids)})
    cards = describe(either_hip_env | {"STANDIN_CARDS": "6", "STANDIN_NAME": GENERIC}, tmp_path)
    assert [card[0] for card in cards] == [
        *(f"AMD Instinct {model}" for model in ("MI355X", "MI350X", "MI355X VF", "MI325X")),
        "GPU with PCI id 7fff",
        "GPU with 4 GiB at 0 MHz",
    ]
    cards = describe(either_hip_env | {"STANDIN_CARDS": "5", "STANDIN_NAME": "AMD Instinct OAM"}, tmp_path)
    assert (cards[0][0], cards[4][0]) == ("AMD Instinct MI355X", "AMD Instinct OAM")


def test_partitions_share_their_card_and_a_virtual_function_has_its_own_id(hip_env, tmp_path):
    files = {
        "bus/pci/devices/0000:a0:00.0/device": "0x75a3",
        "bus/pci/devices/0000:a0:00.0/current_compute_partition": "DPX",
        "bus/pci/devices/0000:a0:00.0/current_memory_partition": "NPS2",
        "bus/pci/devices/0000:a1:00.1/device": "0x75b0",
        "module/amdgpu/version": "6.16.6",
    }
    cards = describe(
        hip_env | {"STANDIN_CARDS": "4", "STANDIN_PARTITIONS": "2"}, write_files(tmp_path, files)
    )
    assert [card[:2] for card in cards[:2]] == [["AMD Instinct MI355X", "DPX/NPS2"]] * 2
    assert cards[3][:3] == ["AMD Instinct MI350X VF", "", "HIP 7.2.26015, driver 6.16.6, unfenced events"]


def test_the_driver_that_comes_with_linux_has_the_version_of_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(amdgpu, "SYSFS", tmp_path)
    assert amdgpu.version() == ""
    (tmp_path / "module/amdgpu").mkdir(parents=True)
    assert platform.release() in amdgpu.version()


@pytest.mark.parametrize(("reported_mib", "total_mib"), [(4, 288), (32, 288), (96, 352)])
def test_l2_counts_once_whether_or_not_rocr_sums_the_chiplets(hip_env, tmp_path, reported_mib, total_mib):
    assert describe(hip_env | {"STANDIN_L2": str(reported_mib << 20)}, tmp_path)[0][3] == total_mib


def copy_of_runtime(env, path):
    path.parent.mkdir(parents=True)
    return str(shutil.copy(Path(env["ROCM_PATH"]) / "lib/libamdhip64.so", path))


def test_a_runtime_that_is_loaded_is_the_one_that_is_used(either_hip_env, tmp_path):
    other = copy_of_runtime(either_hip_env, tmp_path / "odd place/lib64/libamdhip64.so.7")
    assert run_script(either_hip_env, f"\n    ctypes.CDLL({other!r})" + LIST_CARDS)[0] == [
        ["a0"],
        [other.split()[-1]],
    ]


def test_the_runtime_that_pytorch_bundles_is_used_before_pytorch_is_imported(either_hip_env, tmp_path):
    bundled = copy_of_runtime(either_hip_env, tmp_path / "torch/lib/libamdhip64.so")
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('importing PyTorch takes seconds')")
    script = f"\n    sys.path.insert(0, {str(tmp_path)!r})" + LIST_CARDS
    assert run_script(either_hip_env, script)[0] == [["a0"], [bundled]]


def test_two_runtimes_are_refused(either_hip_env, tmp_path):
    other = copy_of_runtime(either_hip_env, tmp_path / "lib/libamdhip64.so")
    (message,), _ = run_script(either_hip_env, f"\n    runtime(), ctypes.CDLL({other!r})" + LIST_CARDS)[0]
    assert "two HIP runtimes" in message and other in message


def test_rocm_path_is_enough(either_hip_env):
    assert run_script(either_hip_env | {"LD_LIBRARY_PATH": ""}, LIST_CARDS)[0][0] == ["a0"]


@pytest.mark.parametrize(
    ("masks", "mended"),
    [
        (("3", None, "3"), "0"),
        (("1,2", "1,2", None), "0,1"),
        (("1,2", "", "1,2"), "0,1"),
        (("0,1", None, "0,1"), ""),
        (("2,3", "1", "2,3"), ""),  # the user has chosen among the granted cards
        (("2,3", None, "1"), ""),
        ((None, "3", "3"), ""),
    ],
)
def test_only_a_mask_that_repeats_rocrs_is_mended(monkeypatch, masks, mended):
    monkeypatch.setattr(os, "environ", {n: v for n, v in zip(MASKS, masks, strict=True) if v is not None})
    assert mended_mask() == mended


@pytest.mark.parametrize("repeated", MASKS[1:])
def test_slurms_masks_leave_the_granted_cards_and_stay_as_they_were(either_hip_env, repeated):
    masks = {"ROCR_VISIBLE_DEVICES": "1,2", repeated: "1,2"}
    script = LIST_CARDS + "    show({k: v for k, v in os.environ.items() if k.endswith('_VISIBLE_DEVICES')})"
    cards, _, (after,) = run_script(either_hip_env | masks | {"STANDIN_CARDS": "8"}, script)[0]
    assert (cards, after) == (["a1", "a2"], masks)


@pytest.mark.parametrize(("granted", "fix"), [("3", "DEVICES=0."), ("1,2", "DEVICES=0,1")])
def test_masks_that_hip_has_already_applied_are_explained(hip_env, granted, fix):
    env = hip_env | {"STANDIN_CARDS": "8", "ROCR_VISIBLE_DEVICES": granted, "CUDA_VISIBLE_DEVICES": granted}
    shown, errors = run_script(
        env, "\n    runtime().hipGetDeviceCount(ctypes.byref(ctypes.c_int()))" + LIST_CARDS
    )
    assert f"set HIP_VISIBLE_{fix}" in shown[0][0] + errors


def built_catalog(standin):
    return standin.built(standin.arguments({"a": ("good", 3)}))[2]


def test_no_failure_is_left_for_pytorch_to_find(standin):
    script = """
        from dataclasses import replace
        from kernelrank.backends.compiled.built import load_built
        built, device = load_built(Path(sys.argv[1])), open_device(find_card())
        kernel = next(iter(built.kernels.values()))
        path = built.code_object(kernel)
        for attempt in (
            lambda: device.allocate(2**40),
            lambda: device.free(16),
            lambda: device.fill(16, 0, 1, 0),
            lambda: device.read(16, 1),
            lambda: device.load(Path(sys.executable), kernel),
            lambda: device.load(path, replace(kernel, symbol="absent")),
            lambda: device.launch(device.load(path, kernel), (0, 1, 1), 0, 0),
        ):
            try:
                attempt()
            except KernelrankError as error:
                show(str(error).split()[0], runtime().hipGetLastError())
    """
    errors = ["OutOfMemory", *["InvalidValue"] * 3, "InvalidImage", "NotFound", "InvalidValue"]
    assert run_script(standin.env, script, built_catalog(standin))[0] == [[f"hipError{e}", 0] for e in errors]


def test_code_objects_load_from_mappings_that_hold_no_file_open(standin):
    script = """
        from kernelrank.backends.compiled.built import load_built
        built, device = load_built(Path(sys.argv[1])), open_device(find_card())
        before = len(os.listdir("/proc/self/fd"))
        loaded = [device.load(built.code_object(kernel), kernel) for kernel in built.kernels.values()]
        show(len(loaded) > 1, len(os.listdir("/proc/self/fd")) - before)
    """
    assert run_script(standin.env, script, built_catalog(standin))[0] == [[True, 0]]


def test_a_device_leaves_the_callers_card_and_touches_no_other(either_hip_env):
    script = """
        runtime().hipSetDevice(3)
        show(*(find_card(choice).ordinal for choice in ("auto", "hip", "hip:5,6")), len(find_cards()))
        device = open_device(find_card("hip:5"))
        show(current_card(), used_cards())
        device.write(device.allocate(8), b"12345678")
        device.record(device.create_event(), device.create_stream())
        try:
            device.allocate(2**40)
        except KernelrankError:
            show(current_card(), used_cards())
    """
    assert run_script(either_hip_env | {"STANDIN_CARDS": "8"}, script)[0] == [[3, 3, 5, 8], [3, []], [3, [5]]]
