"""Which instances deserve another launch. It is fed numbers and knows nothing of devices."""

import math
from dataclasses import dataclass, field
from statistics import median

MOST_SAMPLES = 11
LONE_LEADER_SAMPLES = 5
MOST_BAD_READINGS = 5

# How far an instance's fastest launch may lie behind the leader's median for it to get another, by the samples
# it has. Comparing a minimum with a median widens these by itself on a noisy device.
_MARGINS = (0.5, 0.12, 0.06, 0.04, 0.03, 0.025, 0.02)
_SCREENING_SLACK_US = 2.0  # the checked launch finds the caches as the check left them
_FIRST_USE_SLACK_US = 1000.0  # a kernel's first launch in a process also brings in its code


@dataclass
class Entrant:
    """`screening` is the time of the checked launch. It stands only if there are no `samples`."""

    first_use: bool = False
    screening: float | None = None
    samples: list[float] = field(default_factory=list)
    bad_readings: int = 0
    time_us: float = math.inf
    fastest: float = math.inf

    @property
    def spread(self) -> float | None:
        if len(self.samples) < 2:
            return None
        return median(abs(sample - self.time_us) for sample in self.samples) / self.time_us


class Race:
    """A reading at or below `floor_us` is impossible, and is taken again. `best_us` is a time known before."""

    def __init__(self, floor_us: float = 0.0, best_us: float | None = None) -> None:
        self._floor_us, self._best_us = floor_us, best_us or math.inf
        self.entrants: dict[str, Entrant] = {}

    def enter(self, label: str, screening: float, first_use: bool = False) -> None:
        entrant = self.entrants[label] = Entrant(first_use)
        if screening > self._floor_us:
            entrant.screening = entrant.time_us = entrant.fastest = screening
        else:
            entrant.bad_readings += 1

    def add(self, label: str, reading: float) -> None:
        entrant = self.entrants[label]
        if reading > self._floor_us:
            entrant.samples.append(reading)
            entrant.time_us, entrant.fastest = median(entrant.samples), min(entrant.fastest, reading)
        else:
            entrant.bad_readings += 1

    def leader(self) -> str | None:
        timed = [label for label, entrant in self.entrants.items() if entrant.time_us < math.inf]
        return min(timed, key=lambda label: self.entrants[label].time_us, default=None)

    def next_round(self) -> list[str]:
        """Everyone is judged anew each round, so one that was dropped returns if the leader's time drifts up."""
        lead_us = min([self._best_us, *(entrant.time_us for entrant in self.entrants.values())])
        close = [label for label, entrant in self.entrants.items() if _is_close(entrant, lead_us)]
        wanted = MOST_SAMPLES if len(close) > 1 else LONE_LEADER_SAMPLES
        return [label for label in close if len(self.entrants[label].samples) < wanted]


def _is_close(entrant: Entrant, lead_us: float) -> bool:
    if entrant.bad_readings >= MOST_BAD_READINGS:
        return False
    count = len(entrant.samples)
    slack = 0.0 if count else _FIRST_USE_SLACK_US if entrant.first_use else _SCREENING_SLACK_US
    limit = lead_us * (1 + _MARGINS[min(count, len(_MARGINS) - 1)]) + slack
    return entrant.fastest <= limit or entrant.fastest == math.inf
