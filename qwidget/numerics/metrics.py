"""Error metrics, built from sums that add up over batches."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.sums import INCOMPARABLE as INCOMPARABLE
from qwidget.numerics.sums import Sums, compare
from qwidget.numerics.sums import pool as pool

REDUCTIONS = ("pooled", "mean", "worst")


def _ratio(numerator: float, denominator: float) -> float:
    if denominator == 0:
        return math.inf if numerator else 0.0
    return numerator / denominator


def _cosine(sums: Sums) -> float:
    if sums.squared == 0:
        return 1.0
    if sums.xx == 0 or sums.yy == 0 or sums.squared == math.inf:
        return 0.0
    return min(max(sums.xy / math.sqrt(sums.xx) / math.sqrt(sums.yy), -1.0), 1.0)


def _sqnr(sums: Sums) -> float:
    noise = _ratio(sums.squared, sums.xx)
    return math.inf if noise == 0 else -10 * math.log10(noise) + 0.0


_FORMULAS: dict[str, Callable[[Sums], float]] = {
    "L1": lambda sums: _ratio(sums.absolute, sums.elements),
    "ATOL": lambda sums: sums.largest,
    "MSE": lambda sums: _ratio(sums.squared, sums.elements),
    "COSINE": _cosine,
    "NSR": lambda sums: _ratio(sums.squared, sums.xx),
    "SQNR": _sqnr,
    "KL": lambda sums: _ratio(sums.divergence, sums.rows),
    "top1_agreement": lambda sums: 1 - _ratio(sums.rows - sums.agreeing_rows, sums.rows),
    "mismatch": lambda sums: _ratio(sums.differing, sums.elements),
}


@dataclass(frozen=True)
class Metric:
    """A built-in metric, the task metric, or a user's `function(x, y)`, for which lower is better."""

    name: str
    higher_is_better: bool = field(default=False, compare=False)  # a study's task metric is `TASK`, either way
    function: Callable[[Tensor, Tensor], Any] | None = field(default=None, compare=False)
    serial: int = 0  # tells users' functions apart

    def of(self, sums: Sums) -> float:
        """NaN if the tensors hold nothing but infinities and NaN: they would look equal."""
        return math.nan if sums.elements == 0 < sums.rows else _FORMULAS[self.name](sums)

    def reduce(self, pooled: float, per_batch: Sequence[float]) -> tuple[float, float, float]:
        """The value under each of `REDUCTIONS`."""
        if len(per_batch) <= 1:
            return pooled, pooled, pooled
        if any(map(math.isnan, per_batch)):
            return pooled, math.nan, math.nan
        return pooled, sum(per_batch) / len(per_batch), (min if self.higher_is_better else max)(per_batch)

    def badness(self, values: np.ndarray) -> np.ndarray:
        """Larger for worse values; NaN, which means that the outputs cannot be compared, is the worst."""
        return np.where(np.isnan(values), np.inf, -values if self.higher_is_better else values)


L1, ATOL, MSE, NSR, KL, MISMATCH = map(Metric, ("L1", "ATOL", "MSE", "NSR", "KL", "mismatch"))
COSINE, SQNR, TOP1, TASK = (Metric(name, True) for name in ("COSINE", "SQNR", "top1_agreement", "task_metric"))
METRICS = {metric.name: metric for metric in (L1, ATOL, MSE, COSINE, NSR, SQNR, KL, TOP1, TASK)}


_SERIALS = itertools.count(1)


def parse_metric(spec: object) -> Metric:
    """A function gives a new metric each time, so no cached value is served: what it reads may have changed."""
    if isinstance(spec, Metric):
        return spec
    if callable(spec):
        name = getattr(spec, "__name__", type(spec).__name__)
        return Metric("custom" if name == "<lambda>" else name, function=spec, serial=next(_SERIALS))
    for metric in METRICS.values():
        if metric.name.lower() == str(spec).strip().lower():
            return metric
    raise unknown("metric", spec, METRICS)


def call_metric(metric: Metric, x: Tensor, y: Tensor) -> float:
    """A user's metric, on copies, so that it cannot spoil cached tensors."""
    assert metric.function is not None
    if x.shape != y.shape:
        return math.nan
    try:
        return float(metric.function(x.clone(), y.clone()))
    except Exception as error:
        raise QwidgetError(
            f"The metric {metric.name} failed: {error}. It must take (float, quantized) tensors and return a number."
        ) from error


def evaluate(metric: Metric, x: Tensor, y: Tensor) -> float:
    """Any metric but the task metric, on one pair of tensors."""
    if metric.function is not None:
        return call_metric(metric, x, y)
    return metric.of(compare(x, y, top1=metric == TOP1, kl=metric == KL))
