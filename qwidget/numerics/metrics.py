"""Error metrics, built from sums that add up over batches."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwidget.errors import QwidgetError, unknown

REDUCTIONS = ("pooled", "mean", "worst")


class Sums(NamedTuple):
    """Sums over a float tensor x and its quantized twin y."""

    elements: float = 0.0
    absolute: float = 0.0
    largest: float = 0.0
    squared: float = 0.0
    xx: float = 0.0
    yy: float = 0.0
    xy: float = 0.0
    differing: float = 0.0
    rows: float = 0.0
    agreeing_rows: float = 0.0
    divergence: float = 0.0


# Tensors of different shapes have no elementwise error.
INCOMPARABLE = Sums(*[math.nan] * len(Sums._fields))


def pool(parts: Sequence[Sums]) -> Sums:
    if len(parts) == 1:
        return parts[0]
    table = np.array(parts or [Sums()])
    return Sums(*table.sum(0).tolist())._replace(largest=float(table[:, 2].max()))


def with_float64(x: Tensor) -> Tensor:
    """The tensor, on a device that has float64. MPS has none."""
    return x.cpu() if x.is_mps else x


def compare(x: Tensor, y: Tensor, *, top1: bool = False, kl: bool = False) -> Sums:
    return Sums(*compare_on_device(x, y, top1=top1, kl=kl).tolist())


def compare_on_device(x: Tensor, y: Tensor, *, top1: bool = False, kl: bool = False) -> Tensor:
    """The fields of `Sums` as one tensor, without waiting for the device."""
    x, y = with_float64(x), with_float64(y)
    sums = torch.zeros(len(Sums._fields), dtype=torch.float64, device=x.device)
    if x.shape != y.shape:
        return sums.fill_(math.nan)
    if not x.numel():
        return sums
    if x.layout != torch.strided or x.is_complex():
        x, y = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (x.to_dense(), y.to_dense()))
    flat_x, flat_y = x.reshape(-1), y.reshape(-1)
    sums[:7] = _finite_sums(flat_x, flat_y) if x.is_cpu else math.nan
    if not x.is_cpu or not sums.isfinite().all():
        sums[:7] = _sums_with_non_finite(flat_x, flat_y)
    if not x.is_floating_point():
        sums[7] = (x != y).sum()
    rows_x, rows_y = (t.reshape(-1, t.shape[-1] if t.dim() else 1) for t in (x, y))
    sums[8] = len(rows_x)
    if top1:
        sums[9] = (rows_x.argmax(1) == rows_y.argmax(1)).sum()
    if kl:
        step = max((1 << 16 if x.is_cpu else 1 << 22) // rows_x.shape[1], 1)
        sums[10] = torch.stack(list(map(_divergence, rows_x.split(step), rows_y.split(step)))).sum()
    return sums


def _finite_sums(x: Tensor, y: Tensor) -> Tensor:
    parts = []
    chunk = 1 << 16 if x.is_cpu else len(x)  # float64 copies of a chunk stay in the cache
    for x_part, y_part in zip(x.split(chunk), y.split(chunk), strict=True):
        a, b = x_part.double(), y_part.double()
        error = (a - b).abs_()
        parts.append(torch.stack([error.sum(), error.max(), error @ error, a @ a, b @ b, a @ b]))
    table = torch.stack(parts)
    sums = torch.cat([table.new_full((1,), len(x)), table.sum(0)])
    sums[2] = table[:, 1].max()
    return sums


def _sums_with_non_finite(x: Tensor, y: Tensor) -> Tensor:
    """The same infinity or NaN on both sides is skipped; on one side it is an infinite error."""
    finite = x.isfinite() & y.isfinite()
    skipped = ~finite & ((x == y) | (x.isnan() & y.isnan()))
    sums = _finite_sums(torch.where(finite, x, 0), torch.where(finite, y, 0))
    sums[0] -= skipped.sum()
    sums[1:4] += torch.where((~finite & ~skipped).any(), math.inf, 0.0)
    return sums


def _divergence(x: Tensor, y: Tensor) -> Tensor:
    log_p, log_q = x.log_softmax(1, dtype=torch.float64), y.log_softmax(1, dtype=torch.float64)
    p = log_p.exp()
    if x.is_cpu and (rows := torch.linalg.vecdot(p, log_p - log_q)).sum().isfinite():
        return rows.clamp_min(0).sum()
    same = (x == y) | (x.isnan() & y.isnan())
    terms = torch.where(p == 0, 0, p * (log_p - log_q))
    return torch.where(same.all(1), 0, terms.sum(1).nan_to_num(math.inf, math.inf).clamp_min(0)).sum()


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
        return _FORMULAS[self.name](sums)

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
