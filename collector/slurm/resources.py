"""What to ask Slurm for, from a TOML file and flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.toml_table import get, only, read_toml, within

_LEAST_MINUTES = 5  # the warning of the time limit comes up to 150 s before it
_MOST_GPUS = 10_000
_OURS = (
    "array", "chdir", "clusters", "error", "job-name", "no-requeue", "nodes", "ntasks", "ntasks-per-node",
    "open-mode", "output", "parsable", "signal", "test-only", "wait", "wrap",
)  # fmt: skip


@dataclass(frozen=True)
class Resources:
    """`gpus` is how many to use at once. `setup` are shell lines, and `sbatch` further options by long name."""

    partition: str = ""
    account: str = ""
    constraint: str = ""
    gpus: int = 8
    gpus_per_task: int = 1
    time: str = "4:00:00"
    retries: int = 3
    setup: Sequence[str] = ()
    sbatch: Mapping[str, str | int | bool] = field(default_factory=dict)

    @property
    def tasks(self) -> int:
        return self.gpus // self.gpus_per_task

    @property
    def minutes(self) -> int:
        """`time` is in any of Slurm's own forms."""
        if not (match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6}(?::\d{1,2}){0,2})", self.time, re.ASCII)):
            raise InputError(f"time must be minutes, H:MM:SS or D-HH:MM:SS, not {brief(self.time)}")
        numbers = [int(text) for text in match[2].split(":")]
        hours, minutes, seconds, *_ = [*([] if match[1] or len(numbers) == 3 else [0]), *numbers, 0, 0]
        return 1440 * int(match[1] or 0) + 60 * hours + minutes + -(-seconds // 60)

    def check(self) -> None:
        if self.minutes < _LEAST_MINUTES:
            raise InputError(f"time {self.time} is under {_LEAST_MINUTES} minutes: four hours are 4:00:00")
        if not 1 <= self.gpus_per_task <= self.gpus <= _MOST_GPUS:
            raise InputError(
                f"gpus is {brief(self.gpus)} and gpus_per_task is {brief(self.gpus_per_task)}: gpus_per_task must be "
                f"1 or more, and gpus must be from gpus_per_task to {_MOST_GPUS}"
            )
        if self.retries < 0:
            raise InputError(f"retries must be 0 or more, not {brief(self.retries)}")
        if not all(isinstance(line, str) and "\0" not in line for line in self.setup):
            raise InputError(f"setup must be a list of shell lines, not {brief(self.setup)}")
        for name in self.sbatch:
            if not re.fullmatch("[a-z][a-z-]+", name):
                raise InputError(
                    f"{brief(name)} is not the long name of an sbatch option, such as mem or qos"
                )
            if name in _OURS:
                raise InputError(f"sbatch's --{name} would upset how kernelrank runs its jobs: take it out")
        named = {"partition": self.partition, "account": self.account, "constraint": self.constraint}
        for name, value in {**self.sbatch, **named}.items():
            # An #SBATCH line is a comment to the shell only as far as the line's end, and has no way to quote a \.
            if not isinstance(value, str | int) or not str(value).isprintable() or "\\" in str(value):
                raise InputError(f"{name} must be one line of text without a backslash, not {brief(value)}")


def read_resources(path: Path | None, flags: Mapping[str, Any]) -> Resources:
    """Flags override the file's values, and add to its `setup` and `sbatch`."""
    stated: dict[str, Any] = {}
    if path is not None:
        document = read_toml(path)
        with within(path):
            only(document, "version", *(f.name for f in fields(Resources)))
            if get(document, "version", int, 1) != 1:
                raise InputError("this release reads version 1: upgrade kernelrank")
            if type(document.get("time")) is int:
                document["time"] = str(document["time"])
            if isinstance(document.get("setup"), str):
                document["setup"] = document["setup"].splitlines()
            kinds = {"gpus": int, "gpus_per_task": int, "retries": int, "setup": list, "sbatch": dict}
            stated = {key: get(document, key, kinds.get(key, str)) for key in document if key != "version"}
    added = {
        "setup": [*stated.get("setup", ()), *flags.get("setup", ())],
        "sbatch": {**stated.get("sbatch", {}), **flags.get("sbatch", {})},
    }
    resources = Resources(**{**stated, **flags, **added})
    resources.check()
    return resources
