"""Results by the key of their setting: the numbers, and what a reader of them must be told."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qwidget.numerics.metrics import NSR, REDUCTIONS, TASK, Metric
from qwidget.numerics.sums import Sums, pool

_ASKED_AT = ContextVar("asked_at", default=0)


@contextlib.contextmanager
def asked_at(moment: int) -> Iterator[None]:
    """Within it, a task metric's values from before `moment` are outdated: what its function reads may have changed.

    They are not deleted, since a dashboard on another thread may be showing them.
    """
    token = _ASKED_AT.set(moment)
    try:
        yield
    finally:
        _ASKED_AT.reset(token)


@dataclass(frozen=True)
class Score:
    """`values[metric, output, reduction]`, with outputs in the layout's order."""

    metrics: tuple[Metric, ...]
    values: np.ndarray
    without_caches: frozenset[Metric] = frozenset()  # these were not measured at the outputs that are caches

    def has(self, wanted: Sequence[Metric], *, caches: bool = True) -> bool:
        """Whether it has these metrics: at every output, or without `caches` at the others."""
        if caches and not self.without_caches.isdisjoint((*wanted, NSR)):  # NSR stands for the standard ones
            return False
        return all(metric in self.metrics for metric in wanted)

    def of(self, metric: Metric, reduce: str = "pooled") -> np.ndarray:
        """The metric for each output."""
        return self.values[self.metrics.index(metric), :, REDUCTIONS.index(reduce)]

    def over(self, earlier: "Score") -> "Score":
        """The numbers of both, and this one's where both have one."""
        rows = dict(zip(earlier.metrics, earlier.values, strict=True))
        for metric, values in zip(self.metrics, self.values, strict=True):
            rows[metric] = values if metric == TASK else np.where(np.isnan(values), rows.get(metric, values), values)
        whole = {metric for score in (self, earlier) for metric in score.metrics if metric not in score.without_caches}
        return Score(tuple(rows), np.stack(list(rows.values())), frozenset(rows) - whole)

    @classmethod
    def from_sums(cls, sums: Sequence[Sequence[Sums]], wanted: Sequence[Metric]) -> "Score":
        """From `sums[output][batch]`."""
        values = np.full((len(wanted), len(sums), len(REDUCTIONS)), math.nan)
        for output, parts in enumerate(sums):
            if parts:
                pooled = pool(parts)
                filled = [part for part in parts if part.elements != 0] if len(parts) > 1 else []
                values[:, output] = [m.reduce(m.of(pooled), [m.of(part) for part in filled]) for m in wanted]
        return cls(tuple(wanted), values)


class ScoreStore(Mapping[int, Score]):
    """Any thread may add to it. A score is merged with the one that is there, so no metric is ever lost."""

    def __init__(self) -> None:
        self._scores: dict[int, Score] = {}
        self._task_times: dict[int, int] = {}
        self._lock = threading.Lock()

    def __getitem__(self, key: int) -> Score:
        return self._scores[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._scores.copy())

    def __len__(self) -> int:
        return len(self._scores)

    def merge(self, key: int, score: Score) -> Score:
        with self._lock:
            earlier = self._scores.get(key)
            merged = self._scores[key] = score if earlier is None else score.over(earlier)
            if TASK in score.metrics:
                self._task_times[key] = time.perf_counter_ns()
        return merged

    def is_task_outdated(self, key: int) -> bool:
        return self._task_times.get(key, 0) < _ASKED_AT.get()


CaveatKind = Literal["failure", "fallback", "shape", "task", "non_finite"]


class Caveat(NamedTuple):
    """Under a setting the model raised, a replay would not do, an output changed shape, or the task metric raised.

    Or the float model's own output is NaN or infinite.
    """

    kind: CaveatKind
    text: str
    in_sweep: bool = False  # it was a cell of this setting's sweep, and not the setting itself


class Caveats:
    """They are kept by setting, like scores, so that one goes away with the edit that caused it."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Caveat, ...]] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, key: int, caveats: Iterable[Caveat]) -> None:
        with self._lock:
            if found := tuple(dict.fromkeys((*self.of(key), *caveats))):
                self._found[key] = found

    def add_cells(self, key: int, cells: Iterable[int]) -> None:
        """Note, under the setting `key`, what came up in these cells of its sweep."""
        found = [each for cell in cells if cell != key for each in self.of(cell) if not each.in_sweep]
        self.add(key, (each._replace(in_sweep=True) for each in found))

    def of(self, key: int) -> tuple[Caveat, ...]:
        return self._found.get(key, ())

    def items(self) -> list[tuple[int, tuple[Caveat, ...]]]:
        return list(self._found.copy().items())

    def forget(self, key: int, kind: CaveatKind) -> None:
        with self._lock:
            if kept := tuple(each for each in self._found.pop(key, ()) if each.kind != kind):
                self._found[key] = kept
