"""Lists of instances to leave out of a catalog: `[{"label": ..., "reason": ...}]`, as `prune` writes them."""

import json
from pathlib import Path

from kernelrank.core.errors import InputError
from kernelrank.core.files import read_bytes
from kernelrank.core.toml_table import get, only, within


def parse_exclusions(entries: object) -> dict[str, str]:
    """The reason for each label."""
    if not isinstance(entries, list):
        raise InputError("expected a list of entries, each with a label and a reason")
    return {get(only(entry, "label", "reason"), "label", str): get(entry, "reason", str) for entry in entries}


def read_exclusions(path: Path) -> dict[str, str]:
    data = read_bytes(path)
    with within(path):
        try:
            entries = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON: {error}") from error
        return parse_exclusions(entries)
