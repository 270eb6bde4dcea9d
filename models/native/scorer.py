"""Chooses the native scorer's path, or says why a model is scored with NumPy."""

import logging
import os
from typing import TYPE_CHECKING, NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.models.native.lowering import Unsupported

if TYPE_CHECKING:
    from kernelrank.models.model import Model
    from kernelrank.models.native.extension import Machine

PATH_VARIABLE = "KERNELRANK_SCORER"
NUMPY = "numpy"

log = logging.getLogger(__name__)


class Ranked(NamedTuple):
    instance: str
    score: float


def available_paths() -> tuple[str, ...]:
    """What can score a model on this machine, fastest first."""
    try:
        from kernelrank.models.native.extension import PATHS
    except ImportError:
        return (NUMPY,)
    return (*PATHS, NUMPY)


def build(model: "Model") -> tuple[str, "Machine | None"]:
    """The path's name, and the model in native form unless the path is NumPy."""
    paths, asked = available_paths(), os.environ.get(PATH_VARIABLE)
    if asked and asked not in paths:
        raise InputError(f"{PATH_VARIABLE} is {brief(asked)}: unset it, or use one of {', '.join(paths)}")
    path = asked or paths[0]
    if path == NUMPY:
        if not asked:
            log.warning(
                "the native scorer is not built, so sorting uses NumPy and is about 100 times slower: "
                "install a C compiler and Python's headers, then install kernelrank again"
            )
        return NUMPY, None

    from kernelrank.models.native.extension import Machine
    from kernelrank.models.native.packing import pack

    model.trees.validate(len(model.features))  # the C code trusts every index
    try:
        return path, Machine(path, **pack(model))
    except Unsupported as error:
        log.warning("this model has %s, so sorting uses NumPy and is about 100 times slower", error)
        return NUMPY, None
