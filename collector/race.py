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
_HOPELESS_RATIO = 10


@dataclass
class Readings:
    """`screening` is the time of the checked launch. It stands only if there are no `samples`.

    `close_to_us` is the quickest leader against which it deserves another launch, or NaN if it gets no more.
    """

    first_use: bool = False
    screening: float | None = None
    samples: list[float] = field(default_factory=list)
    bad_readings: int = 0
    time_us: float = math.inf
    fastest: float = math.inf
    close_to_us: float = 0.0

    @property
    def spread(self) -> float | None:
        if len(self.samples) < 2:
            return None
        return median(abs(sample - self.time_us) for sample in self.samples) / self.time_us


class Race:
    """A reading at or below `floor_us` is impossible, and is taken again. `best_us` is a time known before."""

    def __init__(self, floor_us: float = 0.0, best_us: float | None = None) -> None:
        self._floor_us, self._best_us = floor_us, best_us or math.inf
        self.readings: dict[str, Readings] = {}

    def enter(self, label: str, screening: float, first_use: bool = False) -> None:
        own = self.readings[label] = Readings(first_use)
        if screening > self._floor_us:
            own.screening = own.time_us = own.fastest = screening
        else:
            own.bad_readings += 1
        own.close_to_us = _close_to_us(own)

    def add(self, label: str, reading: float) -> None:
        own = self.readings[label]
        if reading > self._floor_us:
            own.samples.append(reading)
            own.time_us, own.fastest = median(own.samples), min(own.fastest, reading)
        else:
            own.bad_readings += 1
        own.close_to_us = _close_to_us(own)

    @property
    def _lead_us(self) -> float:
        return min([self._best_us, *(own.time_us for own in self.readings.values())])

    def usable(self) -> list[str]:
        """The instances that a model might pick without great loss, fastest first."""
        limit = _HOPELESS_RATIO * self._lead_us + _FIRST_USE_SLACK_US
        near = [label for label, own in self.readings.items() if own.time_us < limit]
        return sorted(near, key=lambda label: self.readings[label].time_us)

    def next_round(self) -> list[str]:
        """Every instance is considered anew each round, so one returns if the leader's time drifts up."""
        lead_us = self._lead_us
        close = [label for label, own in self.readings.items() if own.close_to_us <= lead_us]
        wanted = MOST_SAMPLES if len(close) > 1 else LONE_LEADER_SAMPLES
        return [label for label in close if len(self.readings[label].samples) < wanted]


def _close_to_us(own: Readings) -> float:
    if own.bad_readings >= MOST_BAD_READINGS:
        return math.nan
    if own.fastest == math.inf:
        return 0.0
    count = len(own.samples)
    slack = 0.0 if count else _FIRST_USE_SLACK_US if own.first_use else _SCREENING_SLACK_US
    return (own.fastest - slack) / (1 + _MARGINS[min(count, len(_MARGINS) - 1)])
