"""Results by the key of their setting: the numbers, and what a reader of them must be told."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qwidget.numerics import metrics
from qwidget.numerics.metrics import REDUCTIONS, Metric, Sums


@dataclass(frozen=True)
class Score:
    """`values[metric, output, reduction]`, with outputs in the layout's order."""

    metrics: tuple[Metric, ...]
    values: np.ndarray

    def has(self, wanted: Sequence[Metric]) -> bool:
        return all(metric in self.metrics for metric in wanted)

    def of(self, metric: Metric, reduce: str = "pooled") -> np.ndarray:
        """The metric for each output."""
        return self.values[self.metrics.index(metric), :, REDUCTIONS.index(reduce)]

    def over(self, earlier: "Score") -> "Score":
        """The numbers of both, and this one's where both have one."""
        rows = dict(zip(earlier.metrics, earlier.values, strict=True))
        for metric, values in zip(self.metrics, self.values, strict=True):
            rows[metric] = np.where(np.isnan(values), rows.get(metric, values), values)
        return Score(tuple(rows), np.stack(list(rows.values())))

    @classmethod
    def from_sums(cls, sums: Sequence[Sequence[Sums]], wanted: Sequence[Metric]) -> "Score":
        """From `sums[output][batch]`."""
        values = np.full((len(wanted), len(sums), len(REDUCTIONS)), math.nan)
        for output, parts in enumerate(sums):
            if parts:
                pooled = metrics.pool(parts)
                filled = [part for part in parts if part.elements != 0] if len(parts) > 1 else []
                values[:, output] = [m.reduce(m.of(pooled), [m.of(part) for part in filled]) for m in wanted]
        return cls(tuple(wanted), values)


class ScoreStore(Mapping[int, Score]):
    """Any thread may add to it. A score is merged with the one that is there, so no metric is ever lost."""

    def __init__(self) -> None:
        self._scores: dict[int, Score] = {}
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
        return merged

    def forget(self, metric: Metric) -> None:
        with self._lock:
            for key, score in self._scores.items():
                if metric in score.metrics:
                    kept = [row for row, each in enumerate(score.metrics) if each != metric]
                    self._scores[key] = Score(tuple(score.metrics[row] for row in kept), score.values[kept])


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

    def forget(self, kind: CaveatKind) -> None:
        with self._lock:
            kept = ((key, tuple(each for each in found if each.kind != kind)) for key, found in self._found.items())
            self._found = {key: found for key, found in kept if found}
