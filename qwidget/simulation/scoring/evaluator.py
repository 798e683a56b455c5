"""Turning the outputs of a run over all batches into metrics."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwidget.errors import QwidgetError, is_out_of_memory
from qwidget.numerics import metrics, objectives
from qwidget.numerics.metrics import Metric
from qwidget.numerics.objectives import Objective
from qwidget.numerics.sums import INCOMPARABLE, Pair, Sums, compare_all
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.padding import PaddingMask
from qwidget.simulation.scoring.perplexity import PERPLEXITY, next_token_loss
from qwidget.simulation.scoring.scores import Caveat, Score
from qwidget.sites.layout import Layout

TaskMetric = Callable[[Any, Any], float] | str
NO_TASK = "There is no task metric. Pass task_metric=lambda outputs, batch: ... to analyze."
_BROKEN_SHARE = 0.5

# These cost next to nothing, so every measurement has them.
STANDARD = (
    *(metrics.L1, metrics.ATOL, metrics.MSE, metrics.COSINE, metrics.NSR, metrics.SQNR),
    *(metrics.TOP1, metrics.MISMATCH),
)


def parse_task(task_metric: Any, higher_is_better: object) -> tuple[TaskMetric | None, bool]:
    """The two arguments of `analyze`, checked. Perplexity has a direction of its own."""
    if not isinstance(higher_is_better, bool | np.bool_):
        raise QwidgetError(f"higher_is_better is True or False; got {higher_is_better!r}.")
    if isinstance(task_metric, str) and task_metric.strip().lower() == PERPLEXITY:
        return PERPLEXITY, False
    if task_metric is not None and not callable(task_metric):
        raise QwidgetError(f"task_metric must be a function of two arguments, or 'perplexity'; got {task_metric!r}.")
    return task_metric, bool(higher_is_better)


@dataclass(frozen=True)
class Evaluator:
    """What decides how outputs are compared."""

    layout: Layout
    task_metric: TaskMetric | None = None
    padding_mask: PaddingMask = None
    higher_is_better: bool = True  # of the task metric
    objective: Objective = objectives.SQNR

    @cached_property
    def task_as_metric(self) -> Metric:
        return dataclasses.replace(metrics.TASK, higher_is_better=self.higher_is_better)

    @property
    def is_perplexity(self) -> bool:
        return isinstance(self.task_metric, str) and self.task_metric == PERPLEXITY

    def as_options(self) -> dict[str, Any]:
        """The keywords of `analyze` that make it again."""
        options = {"padding_mask": self.padding_mask, "objective": self.objective.name, "task_metric": self.task_metric}
        return options if self.is_perplexity else options | {"higher_is_better": self.higher_is_better}

    def check(self, example: Example) -> None:
        """What cannot work should fail at once, not in the middle of a sweep."""
        if self.task_metric is not None:
            self.task(example, example.outputs)
        main = [example.outputs[name] for name in self.layout.main_outputs if name in example.outputs]
        if self.objective.needs_logits and main and not any(x.dim() and x.shape[-1] > 1 for x in main):
            raise QwidgetError(
                f"objective={self.objective.name!r} needs an output of logits, with the classes on its last axis. "
                "Leave objective= out, or return the logits with forward=."
            )

    def is_broken(self, non_finite: Mapping[str, float], name: str) -> bool:
        """Whether NaN or infinity leaves the float output no answer to compare with. A stray one is only skipped."""
        share = non_finite.get(name, 0.0)
        return share >= _BROKEN_SHARE or (share > 0 and name in self._logits)

    @cached_property
    def _logits(self) -> set[str]:
        """Any matrix may hold logits, but a regression's is no worse for a stray infinity."""
        outputs = self.layout.outputs
        return {each.name for each in outputs if each.is_vocabulary or (each.is_logits and "logit" in each.name)}

    def pair(
        self, example: Example, name: str, outputs: dict[str, Tensor], *, keep_rows: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        """The float and the quantized output, less padding; None if they cannot be compared.

        Where the last axis runs over positions, `keep_rows` masks the padding in place of cutting it out.
        """
        x, y = example.outputs[name], outputs.get(name)
        if y is None or x.shape != y.shape or self.is_broken(example.non_finite, name):
            return None
        real = example.padding.positions(name, x)
        if real is not None and keep_rows and real.dim() == x.dim():
            return x.masked_fill(~real, -math.inf), y.masked_fill(~real, -math.inf)
        return (x, y) if real is None else (x[real], y[real])

    def task(self, example: Example, outputs: dict[str, Tensor]) -> tuple[float, int]:
        """The task metric of a batch (for perplexity, its logarithm), and the batch's weight."""
        if self.task_metric is None:
            raise QwidgetError(NO_TASK)
        if outputs.keys() != example.outputs.keys():
            return math.nan, example.batch.size
        try:
            if isinstance(self.task_metric, str):
                return next_token_loss(outputs, example, self.padding_mask)
            return float(self.task_metric(example.structured(outputs), example.batch.as_given())), example.batch.size
        except Exception as error:
            cause = str(error) if isinstance(error, QwidgetError) else f"{type(error).__name__}: {error}"
            cure = "" if self.is_perplexity else " It must take (outputs, batch) and return a number."
            raise QwidgetError(f"task_metric failed on {example.batch.label}: {cause}.{cure}") from error

    def pool_task(self, parts: Sequence[tuple[float, int]]) -> tuple[float, float, float]:
        """What `task` gave for each batch, under each reduction."""
        if self.is_perplexity:
            parts = [part for part in parts if part[1]] or [(math.nan, 1)]
        values, weights = zip(*parts, strict=True)
        numbers = np.array([np.dot(values, weights) / max(sum(weights), 1), *values])
        with np.errstate(over="ignore"):
            pooled, *each = (np.exp(numbers) if self.is_perplexity else numbers).tolist()
        return self.task_as_metric.reduce(pooled, each)


class ScoreAccumulator:
    """Collects one setting's outputs, batch by batch. Without `caches`, it leaves out those that are caches."""

    def __init__(self, evaluator: Evaluator, wanted: Sequence[Metric] = (), *, caches: bool = True) -> None:
        if metrics.TASK in wanted and evaluator.task_metric is None:
            raise QwidgetError(NO_TASK)
        self.caveats: dict[object, Caveat] = {}  # the first of each sort
        self._evaluator = evaluator
        self._skipped = set() if caches else {output.name for output in evaluator.layout.outputs if not output.is_main}
        self._summed = (*STANDARD, *([metrics.KL] if metrics.KL in (*wanted, evaluator.objective.loss) else []))
        self._sums: list[list[Sums]] = [[] for _ in evaluator.layout.outputs]
        self._called = [metric for metric in dict.fromkeys(wanted) if metric.function]
        self._pairs: list[list[tuple[Tensor, Tensor] | None]] = [[] for _ in evaluator.layout.outputs]
        self._task: list[tuple[float, int]] | None = [] if metrics.TASK in wanted else None

    def add(self, example: Example, outputs: dict[str, Tensor]) -> None:
        pairs: dict[int, Pair] = {}
        for position, output in enumerate(self._evaluator.layout.outputs):
            if output.name in example.outputs and output.name not in self._skipped:
                pair = self._evaluator.pair(example, output.name, outputs, keep_rows=output.is_logits)
                if pair is None:
                    self._sums[position].append(INCOMPARABLE)
                else:
                    pairs[position] = Pair(*pair, output.is_logits, output.is_float and metrics.KL in self._summed)
                if self._called and output.is_float:
                    self._pairs[position].append(self._evaluator.pair(example, output.name, outputs))
                if pair is None and self._evaluator.is_broken(example.non_finite, output.name):
                    text = f"output {output.name} of the float model is not finite on {example.batch.label}"
                    self.caveats.setdefault(position, Caveat("non_finite", text))
                elif pair is None and outputs:
                    self.caveats.setdefault(position, _shape_change(example, output.name, outputs))
        for position, sums in zip(pairs, compare_all(list(pairs.values())), strict=True):
            self._sums[position].append(sums)
        if self._task is not None:
            try:
                self._task.append(self._evaluator.task(example, outputs))
            except QwidgetError as error:
                if is_out_of_memory(error):  # which says nothing of the metric
                    raise
                self._task.append((math.nan, 1))
                self.caveats.setdefault("task", Caveat("task", str(error)))

    def score(self) -> Score:
        score = Score.from_sums(self._sums, self._summed)
        extra = {metric: [_call(metric, pairs) for pairs in self._pairs] for metric in self._called}
        if self._task is not None:
            extra[metrics.TASK] = [self._evaluator.pool_task(self._task)] * len(self._sums)
        found, values = (*score.metrics, *extra), np.stack([*score.values, *map(np.array, extra.values())])
        return Score(found, values, frozenset(found if self._skipped else ()))


def _shape_change(example: Example, name: str, outputs: dict[str, Tensor]) -> Caveat:
    before = tuple(example.outputs[name].shape)
    after = tuple(outputs[name].shape) if name in outputs else "none at all"
    return Caveat("shape", f"output {name} changes shape from {before} to {after} on {example.batch.label}")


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
