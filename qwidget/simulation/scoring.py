"""Turning the outputs of a run over all batches into metrics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwidget.backends.layout import Layout
from qwidget.errors import QwidgetError
from qwidget.numerics import metrics
from qwidget.numerics.metrics import REDUCTIONS, Metric, Sums
from qwidget.simulation.examples import Example

TaskMetric = Callable[[Any, Any], float]

# These cost next to nothing, so every measurement has them.
STANDARD = (
    *(metrics.L1, metrics.ATOL, metrics.MSE, metrics.COSINE, metrics.NSR, metrics.SQNR),
    *(metrics.TOP1, metrics.MISMATCH),
)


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

    @classmethod
    def from_sums(cls, sums: Sequence[Sequence[Sums]], wanted: Sequence[Metric] = STANDARD) -> "Score":
        """From `sums[output][batch]`."""
        values = np.full((len(wanted), len(sums), len(REDUCTIONS)), math.nan)
        for output, parts in enumerate(sums):
            if parts:
                pooled = metrics.pool(parts)
                filled = [part for part in parts if part.elements != 0] if len(parts) > 1 else []
                values[:, output] = [m.reduce(m.of(pooled), [m.of(part) for part in filled]) for m in wanted]
        return cls(tuple(wanted), values)


@dataclass(frozen=True)
class Evaluator:
    """What decides how outputs are compared."""

    layout: Layout
    task_metric: TaskMetric | None = None
    padding_mask: str | None = None

    def positions(self, example: Example, output: Tensor) -> Tensor | None:
        """Which (sample, position) pairs of an output are not padding; None if all of it counts."""
        index = example.batch.inputs.get(self.padding_mask or "")
        if index is None:
            return None
        mask = example.batch.tensors[index]
        return mask != 0 if output.dim() > mask.dim() and output.shape[: mask.dim()] == mask.shape else None

    def pair(self, example: Example, name: str, outputs: dict[str, Tensor]) -> tuple[Tensor, Tensor] | None:
        """The float and the quantized output, less padding; None if they cannot be compared."""
        x, y = example.outputs[name], outputs.get(name)
        if y is None or x.shape != y.shape:
            return None
        real = self.positions(example, x)
        return (x, y) if real is None else (x[real], y[real])

    def task(self, example: Example, outputs: dict[str, Tensor]) -> float:
        if self.task_metric is None:
            raise QwidgetError("There is no task metric. Pass task_metric=lambda outputs, batch: ... to analyze.")
        if outputs.keys() != example.outputs.keys():
            return math.nan
        try:
            return float(self.task_metric(example.structured(outputs), example.batch.as_given()))
        except Exception as error:
            raise QwidgetError(
                f"task_metric failed on {example.batch.label}: {type(error).__name__}: {error}. "
                "It must take (outputs, batch) and return a number."
            ) from error


class ScoreAccumulator:
    """Collects one setting's outputs, batch by batch."""

    def __init__(self, evaluator: Evaluator, wanted: Sequence[Metric] = ()) -> None:
        self._evaluator = evaluator
        self._summed = (*STANDARD, *([metrics.KL] if metrics.KL in wanted else []))
        self._sums: list[list[Tensor]] = [[] for _ in evaluator.layout.outputs]
        self._called = [metric for metric in dict.fromkeys(wanted) if metric.function]
        self._pairs: list[list[tuple[Tensor, Tensor] | None]] = [[] for _ in evaluator.layout.outputs]
        self._task: list[tuple[float, int]] | None = [] if metrics.TASK in wanted else None

    def add(self, example: Example, outputs: dict[str, Tensor]) -> None:
        for position, output in enumerate(self._evaluator.layout.outputs):
            if output.name in example.outputs:
                pair = self._evaluator.pair(example, output.name, outputs)
                kl = output.is_float and metrics.KL in self._summed
                sums = pair and metrics.compare_on_device(*pair, top1=output.is_logits, kl=kl)
                self._sums[position].append(torch.tensor(metrics.INCOMPARABLE) if sums is None else sums)
                if self._called and output.is_float:
                    self._pairs[position].append(pair)
        if self._task is not None:
            self._task.append((self._evaluator.task(example, outputs), example.batch.size))

    def score(self) -> Score:
        score = Score.from_sums([[Sums(*each.tolist()) for each in parts] for parts in self._sums], self._summed)
        extra = {metric: [_call(metric, pairs) for pairs in self._pairs] for metric in self._called}
        if self._task is not None:
            values, sizes = zip(*self._task, strict=True)
            pooled = float(np.dot(values, sizes) / max(sum(sizes), 1))
            extra[metrics.TASK] = [metrics.TASK.reduce(pooled, values)] * len(self._sums)
        return Score((*score.metrics, *extra), np.stack([*score.values, *map(np.array, extra.values())]))


def _call(metric: Metric, pairs: list[tuple[Tensor, Tensor] | None]) -> tuple[float, float, float]:
    """A user's metric has no sums to add up, so pooling joins the batches into one tensor."""
    whole = [pair for pair in pairs if pair is not None]
    if not pairs or len(whole) < len(pairs):
        return math.nan, math.nan, math.nan
    each = [metrics.call_metric(metric, *pair) for pair in whole]
    if len(whole) == 1:
        return metric.reduce(each[0], each)
    return metric.reduce(metrics.call_metric(metric, *map(_join, zip(*whole, strict=True))), each)


def _join(tensors: Sequence[Tensor]) -> Tensor:
    if all(tensor.dim() for tensor in tensors):
        if len({tensor.shape[1:] for tensor in tensors}) == 1:
            return torch.cat(list(tensors))
        if len({tensor.shape[-1] for tensor in tensors}) == 1:
            return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
