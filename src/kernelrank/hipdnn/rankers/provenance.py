"""What a UHD's `provenance` keeps of the model that it was made from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.hipdnn.descriptors.uhd import Uhd
from kernelrank.hipdnn.graphs.graph import is_row_major, matrix_order
from kernelrank.hipdnn.graphs.plain import exchanged_values
from kernelrank.models.model import Model
from kernelrank.models.targets import parse_device

KEY = "kernelrank"
VERSION = 1

_ID_LENGTH = 16
_MOST_IDS = 250_000  # 4 MB, half of what a UHD may hold


def provenance(model: Model) -> dict[str, Any]:
    """hipDNN never reads this. It lets a later model be compared on problems that neither has seen."""
    ids = (
        sorted(model.trained_on)
        if model.trained_on is not None and len(model.trained_on) <= _MOST_IDS
        else None
    )
    record = {
        "version": VERSION,
        "model": model.id,
        "op": model.catalog.op,
        **({} if is_row_major(model.catalog) else matrix_order(model.catalog.op)),
        "revisions": list(model.revisions),
        "devices": [asdict(device) for device in model.devices],
        "ranges": {name: list(ends) for name, ends in sorted(model.ranges.items())},
        "choices": {name: list(texts) for name, texts in sorted(model.choices.items())},
        "shortlist_gap": model.shortlist_gap,
        "trained_on": None if ids is None else "".join(ids),  # one text: a UHD's JSON nodes are limited
    }
    return {KEY: record}


def estimator_provenance(model: Model, rankers: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """For a `predict_engine` model, which holds only as long as the UED lists these `rankers`."""
    return {
        KEY: {"version": VERSION, "model": model.id, "revisions": list(model.revisions), "rankers": rankers}
    }


def rankers_estimated(uhd: Uhd) -> object:
    """`rankers` read back. None for a model from elsewhere."""
    try:
        return uhd.descriptor.data["provenance"][KEY]["rankers"]
    except (LookupError, TypeError):
        return None


def remembered(uhd: Uhd, row_major: bool = False) -> dict[str, Any]:
    """`provenance` read back as Model's fields and `op`. Empty for a model from elsewhere.

    `row_major` says how the caller states a matmul. The ids of problems that were stated otherwise are of no use.
    """
    try:
        record = uhd.descriptor.data["provenance"][KEY]
        if record["version"] != VERSION:
            return {}
        alike = record["op"] != "gemm" or row_major == ("matrices" not in record)
        ids = record["trained_on"] if alike else None
        ranges, choices = (
            record[key] if alike else exchanged_values(record[key]) for key in ("ranges", "choices")
        )
        return {
            "op": str(record["op"]),
            "revisions": tuple(map(str, record["revisions"])),
            "devices": tuple(parse_device(dict(device)) for device in record["devices"]),
            "ranges": {name: [float(low), float(high)] for name, (low, high) in ranges.items()},
            "choices": {name: list(map(str, texts)) for name, texts in choices.items()},
            "shortlist_gap": record["shortlist_gap"] and float(record["shortlist_gap"]),
            "trained_on": None if ids is None else frozenset(re.findall(f".{{{_ID_LENGTH}}}", ids)),
        }
    except (InputError, LookupError, TypeError, ValueError, AttributeError):
        return {}
