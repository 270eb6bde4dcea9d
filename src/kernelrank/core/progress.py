"""Progress on stderr: a bar with the time remaining on a terminal, and a plain line now and then in a log."""

import sys
import time
from types import TracebackType

from tqdm import tqdm

from kernelrank.core.terminal import printable, raw_stderr

_LOG_INTERVAL_S = 10


class Progress:
    def __init__(self, label: str, total: int, unit: str) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = 0
        self._started = self._logged = time.monotonic()
        stream, title = raw_stderr(), printable(label)
        self._bar = (
            tqdm(desc=title, total=total, unit=f" {unit}", leave=False, file=stream)
            if stream.isatty()
            else None
        )

    def advance(self, count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(count)
        elif now - self._logged >= _LOG_INTERVAL_S and self._done:
            self._logged = now
            left = tqdm.format_interval((now - self._started) * max(self._total - self._done, 0) / self._done)
            print(
                f"{self._label}: {self._done:,} of {self._total:,} {self._unit}, {left} left", file=sys.stderr
            )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._bar is not None:
            self._bar.close()
