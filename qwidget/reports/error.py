"""The whole quantized model against float: overall, per sample, and how much of a change is chance."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from qwidget.errors import QwidgetError, warn
from qwidget.jobs import Job, Progress, part_of
from qwidget.model.batches import sample_axis
from qwidget.numerics import metrics
from qwidget.numerics.metrics import Metric
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.replayer import RECIPE_RUN
from qwidget.simulation.scoring.scores import Score
from qwidget.sites.layout import Layout, Output
from qwidget.study.study import Study

_SHOWN = (metrics.L1, metrics.ATOL, metrics.MSE, metrics.COSINE, metrics.SQNR)
_CLASS_WORDS = re.compile("logit|prob|softmax|classif|lm_head", re.IGNORECASE)
_IMAGENET_WIDTHS = ((1000,), (1001,), (21841,), (21843,))
NUDGES = (1e-3, 2e-3, 3e-3, 4e-3)  # all widen the ranges: a narrower one would clip


def whole_model(study: Study, plan: Plan, wanted: Sequence[Metric] = ()) -> Job[Score]:
    """The plan's score. Its run is cached, so that the next flip only replays what follows the flipped site."""
    if study.evaluator.task_metric is not None:
        wanted = (*wanted, study.metric(metrics.TASK))
        yield from study.measure(study.reference, (metrics.TASK,))
    return (yield from study.measure(plan.setting, wanted, remember=RECIPE_RUN))


def error_table(study: Study, score: Score) -> pd.DataFrame:
    outputs = study.layout.outputs

    def column(metric: Metric, applies: Sequence[bool]) -> np.ndarray:
        return np.where(applies, score.of(metric), math.nan)

    columns = {metric.name: column(metric, [output.is_float for output in outputs]) for metric in _SHOWN}
    if study.objective.needs_logits and score.has([metrics.KL]):
        columns["KL"] = column(metrics.KL, [output.name in study.objective_outputs for output in outputs])
    for metric, applies in (
        (metrics.TOP1, [output.is_logits for output in outputs]),
        (metrics.MISMATCH, [not output.is_float for output in outputs]),
    ):
        if any(applies):
            columns[metric.name] = column(metric, applies)
    if score.has([metrics.TASK]) and (baseline := study.known(study.reference.key, [metrics.TASK])):
        columns["task_metric"], columns["task_metric_float"] = (score.of(metrics.TASK), baseline.of(metrics.TASK))
    return pd.DataFrame(columns, index=pd.Index([output.name for output in outputs], name="output"))


def warn_of_task_failure(study: Study, plan: Plan) -> None:
    """A table has no room to say why its task metric is NaN."""
    for key in (study.reference.key, plan.setting.key):
        if caveat := next((each for each in study.caveats.of(key) if each.kind == "task"), None):
            warn(f"{caveat.text} Those cells are NaN.")
            return


def scores_classes(layout: Layout, output: Output) -> bool:
    """A matrix may as well hold embeddings or a regression, so it takes a name that says so, or ImageNet's width."""
    op = layout.op_named.get(output.op or "")
    names = f"{output.name} {op.name} {op.op_type}" if op else output.name
    is_imagenet = op is not None and tuple(op.shape[-1:]) in _IMAGENET_WIDTHS
    return output.is_logits and (output.is_vocabulary or is_imagenet or _CLASS_WORDS.search(names) is not None)


def scores_a_vocabulary(layout: Layout, output: Output) -> bool:
    """Whether it has logits at each position. An older saved analysis does not say which are a vocabulary's."""
    op = layout.op_named.get(output.op or "")
    return output.is_logits and op is not None and len(op.shape) == 3


def noise(study: Study, plan: Plan, metric: Metric) -> Job[np.ndarray]:
    """For each output, an estimate of the change in `metric` that chance alone can make.

    Whole-model error is chaotic: any edit re-rolls the rounding of everything after it. This re-rolls it by
    moving the activation scales by a few parts in a thousand, and returns two standard deviations of the
    difference between two such runs.
    """
    values = [(yield from whole_model(study, plan, [metric])).of(metric)]
    for done, nudge in enumerate(NUDGES):
        setting = plan.setting.rerolled(nudge)
        values.append((yield from part_of(study.measure(setting, [metric]), done, len(NUDGES))).of(metric))
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(2 * math.sqrt(2) * np.std(values, axis=0, ddof=1))


def sample_errors(study: Study, plan: Plan, metric: Metric, outputs: Sequence[str]) -> Job[pd.DataFrame]:
    """A row per sample and output, worst first. An output that has no sample axis gets one row per batch."""
    if metric == metrics.TASK:
        raise QwidgetError("The task metric is known per batch, not per sample. Choose another, such as L1.")
    rows: list[tuple[Any, ...]] = []
    for index in range(study.batches):
        example, quantized = study.outputs(index, plan.setting)
        for name in (name for name in outputs if name in example.outputs):
            x, y = example.outputs[name], quantized.get(name)
            axis = sample_axis(x.shape, example.batch.size)
            if y is None or y.shape != x.shape or study.evaluator.is_broken(example.non_finite, name):
                rows.append((index, None, name, math.nan))
                continue
            real = example.padding.positions(name, x)
            for sample in [None] if axis is None else range(example.batch.size):
                pair = [t if axis is None or sample is None else t.narrow(axis, sample, 1) for t in (x, y)]
                if real is not None:
                    own = real if axis is None or sample is None or axis >= real.dim() else real.narrow(axis, sample, 1)
                    pair = [t[own] for t in pair]
                rows.append((index, sample, name, metrics.evaluate(metric, *pair)))
        yield Progress(index + 1, study.batches)
    table = pd.DataFrame(rows, columns=["batch", "sample", "output", metric.name])
    order = np.argsort(-metric.badness(table[metric.name].to_numpy(float)), kind="stable")
    return table.iloc[order].reset_index(drop=True)
