"""What describes a runner, in the form that a Slurm node or a later rerun reads from the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

BENCH = "hipdnn-bench"
MOST_SECONDS = 200_000  # ten time-outs must fit in the 32 bits of milliseconds that poll() takes


@dataclass(frozen=True)
class RunnerOptions:
    """The field names are the stored keys. `runner` is `device` or `BENCH`, and `timeout` is in seconds.

    From `engine` on they are for `BENCH`, whose engine takes the place of the `catalog`. `graphs` is the
    store's folder of graph files.
    """

    catalog: str | None = None
    runner: str = "device"
    device: str = "auto"
    cache: str = "warm"
    seed: int = 0
    timeout: float = 30.0
    max_modules: int = 900
    engine: str | None = None
    descriptors: str | None = None
    bench: str = "hipdnn_bench"
    plugin_dir: Sequence[str] = ()
    slot: str | None = None
    graphs: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Without the keys that the first release lacks, unless they are used."""
        return {k: v for k, v in vars(self).items() if v is not None or k not in ("slot", "graphs")}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RunnerOptions":
        """Other keys are passed over, and absent ones take their defaults."""
        known = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
        known["plugin_dir"] = tuple(known.get("plugin_dir", ()))
        return cls(**known)
