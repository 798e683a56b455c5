"""Observers: ways to choose a range from statistics."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.statistics import Statistics

Range = tuple[float, float]
ObserverSpec = str | tuple[str, float]

DEFAULT_PERCENTILE = 99.99


@dataclass(frozen=True)
class Observer:
    name: str = "minmax"
    percentile: float | None = None

    @property
    def spec(self) -> ObserverSpec:
        """The form in which users write it."""
        if self.percentile in (None, DEFAULT_PERCENTILE):
            return self.name
        return self.name, self.percentile

    def __str__(self) -> str:
        return self.name if self.percentile is None else f"{self.name} {self.percentile:g}"

    def choose(self, statistics: Statistics, *, symmetric: bool, bits: int) -> Range:
        """The range for a grid of `bits` bits."""
        low, high = statistics.range
        if self.name == "minmax" or low == high:
            return low, high
        if self.percentile is not None:
            return _percentile(statistics, symmetric, self.percentile)
        return _SEARCHES[self.name](statistics, symmetric, 2**bits)


def parse_observer(spec: object) -> Observer:
    """The observer that `"mse"` or `("percentile", 99.9)` stands for."""
    if isinstance(spec, Observer):
        return spec
    name, *arguments = spec if isinstance(spec, tuple | list) and spec else (spec,)
    name = str(name).strip().lower()
    if name not in OBSERVERS:
        raise unknown("observer", name, OBSERVERS)
    if name != "percentile":
        if arguments:
            raise QwidgetError(f"The {name} observer takes no argument: write {name!r}.")
        return Observer(name)
    percentile, *rest = arguments or [DEFAULT_PERCENTILE]
    if rest or not isinstance(percentile, Real) or not 50 < percentile <= 100:  # type: ignore[operator]
        raise QwidgetError(f"A percentile lies above 50 and up to 100, as in ('percentile', 99.9); got {spec!r}.")
    return Observer(name, float(percentile))


def _within(statistics: Statistics, threshold: float) -> Range:
    low, high = statistics.range
    return min(max(low, -threshold), threshold), max(min(high, threshold), -threshold)


def _percentile(statistics: Statistics, symmetric: bool, percentile: float) -> Range:
    """Keep `percentile` percent of the values, cutting from both tails."""
    if symmetric:
        chosen = _within(statistics, statistics.quantile(percentile / 100, magnitude=True))
    else:
        tail = (100 - percentile) / 200
        chosen = statistics.quantile(tail), statistics.quantile(1 - tail)
    # In a very sparse tensor the cut would leave nothing but zero.
    return chosen if any(chosen) else statistics.range


def _mse(statistics: Statistics, symmetric: bool, levels: int) -> Range:
    """The range with the least expected squared error."""
    left, right, counts = statistics.histogram()
    values = (left + right) / 2
    fractions = np.concatenate([np.linspace(1, 0.1, 91), np.geomspace(0.09, 1e-3, 30)])[:, None]

    def best(lows: np.ndarray, highs: np.ndarray) -> Range:
        lows, highs = np.broadcast_arrays(lows, highs)
        rounding = np.minimum(values**2, ((highs - lows) / (levels - 1)) ** 2 / 12)
        excess = values - np.clip(values, lows, highs)
        index = np.argmin(np.where(excess != 0, excess**2, rounding) @ counts)
        return float(lows[index, 0]), float(highs[index, 0])

    low, high = min(statistics.low, 0.0), max(statistics.high, 0.0)
    if symmetric:
        thresholds = max(-low, high) * fractions
        return _within(statistics, best(-thresholds, thresholds)[1])
    chosen = low, high
    for _ in range(2):
        chosen = best(np.array([[chosen[0]]]), high * fractions)
        chosen = best(low * fractions, np.array([[chosen[1]]]))
    return chosen


def _entropy(statistics: Statistics, symmetric: bool, levels: int) -> Range:
    """The threshold on magnitudes whose quantized histogram diverges least from the clipped one."""
    magnitudes = statistics.magnitudes()
    one_signed = statistics.low >= 0 or statistics.high <= 0
    cells = min(levels if one_signed and not symmetric else levels // 2, 256)
    total = int(magnitudes.counts.sum())
    # Fewer bins for little data: a histogram of mostly empty bins only measures its own noise.
    size = int(np.clip(total // 16, cells, 2048))
    edges = np.linspace(0, magnitudes.high, size + 1)
    edges[0] = np.finfo(np.float32).tiny  # exact zeros are on every grid
    histogram = np.diff(magnitudes.share_below(edges))
    histogram[-1] += 1 - magnitudes.share_below(edges[-1:])[0]

    def divergence(kept: int) -> float:
        clipped = histogram[:kept].copy()
        clipped[-1] += histogram[kept:].sum()
        occupied = clipped > 0
        cell = np.arange(kept) * cells // kept
        mass = np.bincount(cell, histogram[:kept]) / np.maximum(np.bincount(cell, occupied), 1)
        quantized = np.maximum(mass[cell][occupied], 1e-12) / histogram.sum()
        reference = clipped[occupied] / histogram.sum()
        return float(reference @ np.log(reference / quantized))

    return _within(statistics, float(edges[min(range(size, cells - 1, -8), key=divergence)]))


_SEARCHES: dict[str, Callable[[Statistics, bool, int], Range]] = {"mse": _mse, "entropy": _entropy}
OBSERVERS = ("minmax", "percentile", *_SEARCHES)
