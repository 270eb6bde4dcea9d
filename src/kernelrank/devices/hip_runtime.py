"""Starting HIP: through either series of hip-python, on the process's one runtime, with the granted cards."""

import importlib
import importlib.util
import logging
import os
import re
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import ModuleType

from kernelrank.core.errors import KernelrankError, require
from kernelrank.devices.base import Unavailable

MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

_LIBRARY = "libamdhip64.so"
_starting = threading.Lock()

log = logging.getLogger(__name__)


def is_series_7(hip: ModuleType) -> bool:
    """From hip-python 10 on, `hip.hip` is another name for `rocm.bindings.hip`."""
    return hip.__name__ == "hip.hip"


def mended_mask() -> str:
    """The HIP_VISIBLE_DEVICES that keeps every granted card, or nothing if the masks are right as they are.

    Slurm puts the node's own card numbers in several masks. HIP applies its mask, or else CUDA's, to the cards that
    ROCr's mask has left, which are numbered from 0 again.
    """
    outer, own, cudas = (os.environ.get(name, "") for name in MASKS)
    renumbered = ",".join(map(str, range(outer.count(",") + 1)))
    return renumbered if outer and outer == (own or cudas) != renumbered else ""


def _loaded_copies() -> list[str]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return sorted(set(re.findall(r" (/.*/libamdhip64[^/\s]*\.so[^/\s]*)(?: \(deleted\))?$", maps, re.M)))


def _shared_copy() -> str:
    """The runtime that is loaded, or else the one that PyTorch will load if it is imported."""
    if loaded := _loaded_copies():
        return loaded[0]
    try:
        torch = importlib.util.find_spec("torch")
    except ValueError:  # a module of that name that no file stands behind
        return ""
    folders = (torch and torch.submodule_search_locations) or ()
    return next((str(path) for f in folders for path in sorted(Path(f, "lib").glob(f"{_LIBRARY}*"))), "")


def _direct(hip: ModuleType, undo: ExitStack) -> None:
    """Tell the binding which library to open on its first call. Its own search ignores what is loaded."""
    path = _shared_copy()
    if is_series_7(hip):  # it asks only the system's loader, so it gets the search of later series too
        prefix = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"
        if (chosen := Path(path or Path(prefix, "lib", _LIBRARY))).exists():
            vars(importlib.import_module("hip.chip"))["DLL"] = os.fsencode(chosen)
    elif path and os.access(path, os.R_OK):
        paths = vars(importlib.import_module("rocm.bindings.util.paths"))
        search = paths["get_library_path"]
        undo.callback(paths.update, get_library_path=search)
        paths["get_library_path"] = lambda name, *rest: (
            os.fsencode(path) if name == "amdhip64" else search(name, *rest)
        )


def _count_cards(hip: ModuleType) -> int:
    """HIP reads the masks on its first call. They are then put back, since other libraries read them too."""
    with _starting, ExitStack() as undo:
        _direct(hip, undo)
        if mask := mended_mask():
            if (before := os.environ.get(MASKS[1])) is None:
                undo.callback(os.environ.pop, MASKS[1])
            else:
                undo.callback(os.environ.update, {MASKS[1]: before})
            os.environ[MASKS[1]] = mask
        failure, count = hip.hipGetDeviceCount()
    if failure:
        hip.hipGetLastError()
    return 0 if failure else int(count)


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def start() -> tuple[ModuleType, int]:
    """The binding, and the number of cards that it sees."""
    no_amd_gpu, started_earlier = not Path("/dev/kfd").exists(), bool(_loaded_copies())
    try:
        hip = require("hip", "hip").hip
    except KernelrankError as error:
        raise Unavailable(str(error), expected=no_amd_gpu) from error
    except AttributeError as error:
        message = (
            "the module `hip` is not a working hip-python: reinstall it, or rename the file that hides it"
        )
        raise Unavailable(message, expected=no_amd_gpu) from error
    try:
        count = _count_cards(hip)
    except RuntimeError as error:
        cause = f"{_LIBRARY} was not found, or would not load ({error})"
        message = f"no ROCm: {cause}. Install ROCm or set ROCM_PATH, or use --device cpu"
        raise Unavailable(message, expected=no_amd_gpu) from error
    if len(copies := _loaded_copies()) > 1:
        raise Unavailable(
            f"this process has loaded two HIP runtimes, {' and '.join(copies)}, and streams and memory of one are "
            "not valid in the other: import torch before anything else that uses HIP, and put the folder of its "
            "copy first in LD_LIBRARY_PATH"
        )
    mask, late = mended_mask(), ""
    if mask and started_earlier and count <= mask.count(","):
        late = (
            f"HIP had already started, and applied two lists of visible cards in turn: set {MASKS[1]}={mask}"
        )
    if not count:
        masks = " and ".join(f"{name}={os.environ[name]!r}" for name in MASKS if name in os.environ)
        fix = f"{masks} leaves no card" if masks else "check rocm-smi, and that you may open /dev/kfd"
        raise Unavailable(
            f"ROCm finds no GPU: {late or fix}. Or use --device cpu", expected=no_amd_gpu and not masks
        )
    if late:
        _warn_once(f"only {count} of the {mask.count(',') + 1} granted cards can be used. {late}")
    return hip, count
