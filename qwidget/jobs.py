"""Long computations as generators, so that whoever drives one can show progress, pause it or drop it."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

_BAR = "{l_bar}{bar}| {elapsed}<{remaining}"


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive every analysis


class Progress(NamedTuple):
    done: float
    total: float


Job = Generator[Progress, None, T]
"""Yields after each short step, at most about one forward pass, and returns its result."""


def part_of(job: Job[T], done: float, total: float, size: float = 1) -> Job[T]:
    """Run `job` as `size` of the `total` steps of a larger one, of which `done` are finished."""
    while True:
        try:
            step = next(job)
        except StopIteration as stop:
            result: T = stop.value
            return result
        yield Progress(done + size * step.done / max(step.total, 1), total)


def finish(job: Job[T], label: str | None = None) -> T:
    """Run a job to its end. With a `label`, a progress bar appears once it has taken a second."""
    bar = None
    try:
        while True:
            step = next(job)
            if label is not None:
                if bar is None:
                    bar = _Bar(desc=label, total=100, delay=1, mininterval=0.5, leave=False, bar_format=_BAR)
                bar.update(max(100 * min(step.done / max(step.total, 1), 1) - bar.n, 0))
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        job.close()
        if bar is not None:
            bar.close()
