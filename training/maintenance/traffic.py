"""Recent launches of each shape, from counts that only ever grow."""

import time
from collections.abc import Mapping
from typing import Any

from kernelrank.core.files import read_json, write_json
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.training.maintenance import records

HALF_LIFE_S = 7 * 86400

_FORMAT = "kernelrank-maintenance-traffic"


def recent_launches(
    store: Store, name: str, counts: Mapping[Problem, int], remember: bool = True
) -> dict[Problem, float]:
    """Launches count half after a week, or a year of old traffic would hide a day of new.

    The log has no dates, so a launch dates from the call that first saw it. `name` tells the logs apart.
    """
    path, now = records.folder(store) / f"traffic-{name}.json", time.time()
    stored: dict[str, Any] = read_json(path, _FORMAT, 1) if path.exists() else {"at": now, "shapes": {}}
    decay, before = 0.5 ** (max(0, now - stored["at"]) / HALF_LIFE_S), stored["shapes"]
    recent, changed = {}, len(before) != len(counts)
    for problem, count in counts.items():
        counted, weight = before.get(problem.id, (0, 0.0))
        # A count that fell is that of a new log.
        recent[problem] = decay * weight + count - counted if count >= counted else float(count)
        changed |= count != counted
    if changed and remember:
        shapes = {problem.id: [count, recent[problem]] for problem, count in counts.items()}
        write_json(path, {"format": _FORMAT, "version": 1, "at": now, "shapes": shapes})
    return recent
