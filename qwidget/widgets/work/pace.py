"""How often the dashboard may repaint. A flood of updates delays clicks, and trips Jupyter's rate limit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

INTERVAL = 0.25
BURST = 6
_PAINT_SHARE = 0.15  # of the time, at most; it slows the pace on a model with thousands of sites


class Pace:
    """Streaming results get a paint each interval. News gets one at once, unless there is a flood of it."""

    def __init__(self) -> None:
        self._interval = INTERVAL
        self._last = time.monotonic()
        self._credit = float(BURST)

    def is_due(self, *, news: bool) -> bool:
        return self._intervals_passed() + (self._credit if news else 0) >= 1

    def wait_for_turn(self) -> None:
        time.sleep(max(0, 1 - self._credit - self._intervals_passed()) * self._interval)

    @contextmanager
    def painting(self) -> Iterator[None]:
        self._credit = max(0, min(BURST, self._credit + self._intervals_passed()) - 1)
        started = time.thread_time()
        yield
        self._interval = min(max(INTERVAL, (time.thread_time() - started) / _PAINT_SHARE), 4 * INTERVAL)
        self._last = time.monotonic()

    def _intervals_passed(self) -> float:
        return (time.monotonic() - self._last) / self._interval
