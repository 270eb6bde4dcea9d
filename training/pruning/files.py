"""The files of pruning: it reads a map of labels and a keep list, and writes an exclude list and a plot."""

import io
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelrank.backends.compiled.spec.exclusions import read_exclusions
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import write_bytes
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.toml_table import within
from kernelrank.formats.categorical import cells
from kernelrank.formats.tables import read_csv
from kernelrank.formats.text import parse_json, read_text

PLOT_SUFFIXES = (".png", ".svg", ".pdf")

log = logging.getLogger(__name__)


def read_names(path: Path, catalog: Catalog) -> dict[str, str]:
    """The user's label for each of ours, from a JSON object or a table of `id` and `label`."""
    text = read_text(path)
    if text.lstrip().startswith(("{", "[")):
        with within(path):
            given = parse_json(text)
    else:
        sheet = read_csv(text, path, lambda name: name.strip().lower() in ("id", "label"))
        columns = {name.strip().lower(): name for name in sheet.names}
        if not {"id", "label"} <= columns.keys():
            raise InputError(f"{path} needs the columns id and label, or a JSON object from ids to labels")
        if sheet.unread:
            raise InputError(f"cannot read {sheet.unread[0]}")
        ids, labels = (cells(sheet.column(columns[name], text=True)) for name in ("id", "label"))
        given = dict(zip(ids, labels, strict=True))
    if not isinstance(given, dict):
        raise InputError(f'{path} must give a label for each id: {{"ID": "LABEL", ...}}')
    for key, label in given.items():
        # An invisible character would go into the exclude list, which would then match nothing.
        if not all(isinstance(text, str) and text.strip() and text.isprintable() for text in (key, label)):
            raise InputError(
                f"{path} gives {brief(key)} the label {brief(label)}: both must be plain text on one line"
            )
    given = {key.strip(): label.strip() for key, label in given.items()}
    given = {key.lower(): label for key, label in given.items()} | given  # UUIDs come in either case
    names = {
        i.label: name for i in catalog.instances if (name := given.get(i.kernel_id) or given.get(i.label))
    }
    if not names:
        example = catalog.instances[0].kernel_id or catalog.labels[0]
        raise InputError(f"{path} names no instance of {catalog.name}: its ids must be like {brief(example)}")
    if missing := len(catalog.instances) - len(names):
        log.warning("%s has no label for %d instances, which keep their own", path, missing)
    return names


def read_patterns(path: Path) -> list[str]:
    """A keep list: a label or glob on each line, or JSON, as a list of labels or in the exclude list's form."""
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty: list the labels to keep, or leave out --keep-list")
    if not text.lstrip().startswith(("{", "[")):
        return [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    with within(path):
        entries = parse_json(text)
    labels = (
        [e.get("label") if isinstance(e, dict) else e for e in entries] if isinstance(entries, list) else [0]
    )
    if not all(isinstance(label, str) for label in labels):
        raise InputError(f"{path} must be a list of labels, or of entries with a label")
    return list(map(str, labels))


def write_exclusions(path: Path, reasons: Mapping[str, str], considered: set[str]) -> int:
    """Entries already in the file stay, unless they name one of the `considered`. Returns how many stayed.

    A catalog that was built with this file lacks them, and writing over it would bring them back.
    """
    earlier = read_exclusions(path) if path.is_file() and path.stat().st_size else {}
    earlier = {label: reason for label, reason in earlier.items() if label not in considered}
    entries = [{"label": label, "reason": reason} for label, reason in sorted({**earlier, **reasons}.items())]
    write_bytes(path, json.dumps(entries, indent=2).encode() + b"\n")
    return len(earlier)


def write_plot(path: Path, curve: Mapping[str, Sequence[float]], kept: int, limit: float | None) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, colour in {
        "worst": "#d55e00",
        "p90": "#e69f00",
        "mean": "#0072b2",
        "median": "#009e73",
    }.items():
        axes.plot(curve["size"], curve[name], label=name, color=colour)
    axes.axvline(kept, color="#444444", linestyle="--", linewidth=1, label=f"kept: {kept:,}")
    if limit:
        axes.axhline(limit, color="#0072b2", linestyle=":", linewidth=1, label="mean's limit")
    axes.set_yscale("symlog", linthresh=0.001, linscale=0.5)
    axes.set_yticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
    axes.set(xlabel="instances kept", ylabel="loss on held-out problems", ylim=(-0.0001, 1.1))
    if max(curve["size"]) > 20 * kept:
        axes.set_xscale("log")
    else:
        axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    figure.legend(loc="outside upper center", ncols=6, frameon=False, fontsize=9, columnspacing=1.2)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=130)
    write_bytes(path, image.getvalue())
