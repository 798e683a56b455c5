"""Long computations as generators, so that whoever drives one can show progress, pause it or drop it."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
S = TypeVar("S")

_BAR = "{l_bar}{bar}| {elapsed}<{remaining}"
_DELAY_SECONDS = 1  # not tqdm's `delay`, which makes a notebook's widgets even for a bar that never shows


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive every analysis


class Progress(NamedTuple):
    done: float
    total: float


Job = Generator[Progress, None, T]
"""Yields after each short step, at most about one forward pass, and returns its result."""


def map_steps(job: Job[T], on_step: Callable[[Progress], S]) -> Generator[S, None, T]:
    """Run `job`, and yield what `on_step` makes of each step."""
    while True:
        try:
            step = next(job)
        except StopIteration as stop:
            result: T = stop.value
            return result
        yield on_step(step)


def part_of(job: Job[T], done: float, total: float, size: float = 1) -> Job[T]:
    """Run `job` as `size` of the `total` steps of a larger one, of which `done` are finished."""
    return map_steps(job, lambda step: Progress(done + size * step.done / max(step.total, 1), total))


def stepwise(job: Iterator[S], context: Callable[[], AbstractContextManager[object]]) -> Generator[S, None, Any]:
    """Run each step of `job` inside a context that must not be held between steps."""
    while True:
        try:
            with context():
                step = next(job)
        except StopIteration as stop:
            return stop.value
        yield step


def finish(job: Job[T], label: str | None = None) -> T:
    """Run a job to its end. With a `label`, a progress bar appears once it has taken a second."""
    bar, due = None, time.monotonic() + _DELAY_SECONDS
    try:
        while True:
            step = next(job)
            percent = 100 * min(step.done / max(step.total, 1), 1)
            if bar is not None:
                bar.update(max(percent - bar.n, 0))
            elif label is not None and time.monotonic() >= due:
                bar = _Bar(desc=label, total=100, initial=percent, mininterval=0.5, leave=False, bar_format=_BAR)
    except StopIteration as stop:
        if bar is not None:
            bar.n = 100  # a notebook keeps a bar that ends short of its total, in red
        result: T = stop.value
        return result
    finally:
        job.close()
        if bar is not None:
            bar.close()
