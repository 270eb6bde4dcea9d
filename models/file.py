"""The model file: a zip of `model.json` and the trees' little-endian arrays. Nothing in it is executed."""

import io
import json
import struct
import zipfile
import zlib
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path

import numpy as np

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import validate
from kernelrank.core.files import check_format, digest, read_bytes, write_bytes
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.trees import Ensemble
from kernelrank.models.model import Model

FORMAT = "kernelrank-model"
VERSION = 2  # adds inferred rules and column-major hipDNN matmuls. Any other is still written as version 1
SUFFIX = ".krm"

_ARRAYS = {"roots": "<i4", "feature": "<i4", "value": "<f8", "left": "<i4", "right": "<i4"}
_PLAIN_FIELDS = ("transform", "calibrated", "ranges", "shortlist_gap", "training", "evaluation")


def encode(model: Model) -> bytes:
    """The file's bytes: the same model always gives the same ones."""
    header = {
        "format": FORMAT,
        "version": VERSION if model.catalog.inferred or "matrices" in model.catalog.engine else 1,
        "catalog": model.catalog.to_json(),
        "features": list(model.features.items()),
        "base": model.trees.base,
        "revisions": model.revisions,
        "devices": [asdict(device) for device in model.devices],
        "trained_on": None if model.trained_on is None else sorted(model.trained_on),
        "unmeasured": model.unmeasured,
        "choices": model.choices,
        **{name: getattr(model, name) for name in _PLAIN_FIELDS},
    }
    members = {"model.json": json.dumps(header, sort_keys=True, allow_nan=False).encode()}
    members |= {name: getattr(model.trees, name).astype(kind).tobytes() for name, kind in _ARRAYS.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # ZipInfo: no time stamp
    return buffer.getvalue()


def with_id(model: Model) -> Model:
    """The model with the id that its file would have."""
    return replace(model, id=digest(encode(model)))


def save(model: Model, path: Path) -> Model:
    """Write the file, and return the model with its id."""
    if type(model) is not Model:
        raise InputError("a model file cannot hold a ranker read from descriptors: copy the descriptors")
    data = encode(model)
    write_bytes(path, data)
    return replace(model, id=digest(data))


def read(path: str | PathLike[str]) -> Model:
    data = read_bytes(Path(path))
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            header = json.loads(archive.read("model.json"))
            members = {name: archive.read(name) for name in _ARRAYS if name in archive.namelist()}
    except (
        zipfile.BadZipFile,
        zlib.error,
        KeyError,
        ValueError,
        EOFError,
        RuntimeError,
        OSError,
        struct.error,
    ) as error:
        raise _damaged(path, error) from error
    check_format(header, FORMAT, VERSION, path)
    try:
        arrays = {name: np.frombuffer(members[name], kind) for name, kind in _ARRAYS.items()}
        model = Model(
            catalog=Catalog.from_json(header["catalog"]),
            features=dict(header["features"]),
            trees=Ensemble(**arrays, base=header["base"]),
            revisions=tuple(header["revisions"]),
            devices=tuple(DeviceInfo(**device) for device in header["devices"]),
            trained_on=None if header["trained_on"] is None else frozenset(header["trained_on"]),
            unmeasured=tuple(header["unmeasured"]),
            choices=header.get("choices", {}),
            id=digest(data),
            **{name: header[name] for name in _PLAIN_FIELDS},
        )
        _check(model)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise _damaged(path, error) from error
    return model


def _damaged(path: object, error: Exception) -> InputError:
    return InputError(
        f"{path} is damaged or is not a model file ({error}): restore it from a copy, or train again"
    )


def _check(model: Model) -> None:
    """Refuse now whatever would otherwise fail in the middle of a request."""
    model.trees.validate(len(model.features))
    for expr in [*model.features.values(), *(instance.workspace for instance in model.catalog.instances)]:
        validate(expr)
    if not model.revisions or not model.devices:
        raise ValueError("it names no revision or no device")
    if model.transform not in ("identity", "log"):
        raise ValueError(f"its transform is {brief(model.transform)}")
    numbers = [model.shortlist_gap or 0, *(end for low, high in model.ranges.values() for end in (low, high))]
    if not all(isinstance(number, int | float) for number in numbers):
        raise ValueError("a range or the shortlist's gap is not a number")
    texts = [
        *model.revisions,
        *model.catalog.labels,
        *(text for seen in model.choices.values() for text in seen),
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a revision, a label or a training value is not text")
