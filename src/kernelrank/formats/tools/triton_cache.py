"""The `KERNEL.autotune.json` files in Triton's cache: one key each, with every config's times in ms."""

from typing import Any

from kernelrank.formats.file import File
from kernelrank.formats.problems import scalar_problem
from kernelrank.formats.reading import Reading, expecting
from kernelrank.formats.spellings import parse_dtype
from kernelrank.formats.tools.kernel_names import configured

NAME = "Triton's autotune cache"
FILES = "*.autotune.json"


def recognises(file: File) -> bool:
    return file.is_json and '"configs_timings"' in file.head


def _fields(key: list[Any], reading: Reading) -> dict[str, Any]:
    """The file has the values of the autotuner's `key` without their names, and then each tensor's type."""
    types = [
        value
        for value in key
        if isinstance(value, str) and (value.startswith("torch.") or parse_dtype(value))
    ]
    values = [value if isinstance(value, int | float) else str(value) for value in key if value not in types]
    fields = {f"key{place}": value for place, value in enumerate(values)}
    fields |= {f"dtype{place or ''}": value for place, value in enumerate(types)}
    if "key0" in fields and "key0" not in reading.chosen:
        reading.defaults.notes[
            "the key's values have no names, so they are key0 and so on: --column key0=m names one"
        ] += 1
    names = {name: reading.chosen.get(name, name) for name in fields}
    reading.columns |= names
    return {names[name]: value for name, value in fields.items() if names[name] != "ignore"}


def read(file: File, reading: Reading) -> None:
    op, reading.unit = reading.defaults.op or file.name.partition(".")[0], "ms"
    with expecting("a `key` and `configs_timings` as Triton writes them"):
        for entry in file.values:
            problem = scalar_problem({**_fields(entry["key"], reading), "op": op}, reading.defaults)
            for config, times in entry["configs_timings"]:
                settings = config["kwargs"] | {
                    k: v for k, v in config.items() if k.startswith(("num_", "max"))
                }
                label, knobs = configured(settings)
                # A list holds the median, then the 20th and 80th percentiles.
                reading.time(problem, label, times[0] if isinstance(times, list) else times, knobs)
