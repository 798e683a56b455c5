"""What a study asks of an executor's workers. `remote` provides it."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from qwidget.jobs import Job
from qwidget.numerics.metrics import Metric
from qwidget.recipes.setting import Setting

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S")  # the study

Work = Callable[[S], Job[R]]
"""A job that any copy of a study can do. It and its result are pickled, and may hold sites, ops and settings."""

Spread = Callable[[Iterable[tuple[Any, Work[Any, Any]]]], Generator[tuple[Any, Any] | None, None, None]]
"""Runs labelled jobs that need no study. Yields each label with its result, and None between the steps."""


class Request(NamedTuple, Generic[T]):
    """Settings to measure together: the variants of one site if `alone`. `label` comes back when they are done."""

    label: T
    settings: Sequence[Setting]
    alone: bool
    caches: bool = True  # whether to score the outputs that are caches


class Workers(Protocol[S]):
    is_usable: bool

    def measure(
        self, study: S, requests: Iterable[Request[T]], metrics: Sequence[Metric]
    ) -> Generator[T | None, None, None]: ...

    def map(self, study: S, jobs: Iterable[tuple[T, Work[S, R]]]) -> Generator[tuple[T, R] | None, None, None]: ...


def silently(job: Job[R]) -> Generator[None, None, R]:
    with contextlib.closing(job):
        while True:
            try:
                next(job)
            except StopIteration as stop:
                result: R = stop.value
                return result
            yield None


def one_by_one(jobs: Iterable[tuple[T, Work[None, R]]]) -> Generator[tuple[T, R] | None, None, None]:
    """A `Spread` with no workers."""
    for label, work in jobs:
        yield label, (yield from silently(work(None)))
