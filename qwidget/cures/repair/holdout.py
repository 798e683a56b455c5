"""A study that calibrates on one half of the data and judges on the other, where one set of data does both."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from qwidget.errors import QwidgetError
from qwidget.jobs import Job, stepwise
from qwidget.model.batches import Batch, sample_axis
from qwidget.model.environment import drawing_from, measuring
from qwidget.model.turns import turn
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.examples import Example
from qwidget.study.intake import Options, open_study
from qwidget.study.study import Study


def held_out(study: Study, plan: Plan) -> Job[tuple[Study, Plan] | None]:
    """None if the data cannot be split, or its halves do not make the same model."""
    simulator, evaluator = study.simulator, study.evaluator
    halves = _halves([simulator.examples[index] for index in range(study.batches)])
    if halves is None:
        return None
    options = Options(
        plan.start.recipe,
        simulator.cache.limit,
        padding_mask=evaluator.padding_mask,
        baseline=simulator.baseline.float_model.model if simulator.baseline else None,
        objective=evaluator.objective,
        source=copy.copy(study.source),  # it notes what it finds in the data
    )

    @contextlib.contextmanager
    def running() -> Iterator[None]:
        with turn(), measuring(study.device), drawing_from(None, study.device):
            yield

    simulator.cache.clear()  # the two studies share one memory limit
    try:
        other = yield from stepwise(open_study(simulator.float_model, halves[1], halves[0], options), running)
        return other, Plan(other.layout, other.factory, plan.recipe)
    except QwidgetError:
        return None


def _halves(examples: list[Example]) -> tuple[list[Any], list[Any]] | None:
    batches = [example.batch for example in examples]
    if len(batches) == 1:
        if batches[0].size < 2 or batches[0].has_arrays or not batches[0].tensors:
            return None
        batches = [_samples(batches[0], start) for start in (0, 1)]
    given = [batch.as_given() for batch in batches]
    if examples[0].place is not None:  # a stream has to stay in order
        return given[: len(given) // 2], given[len(given) // 2 :]
    return given[::2], given[1::2]


def _samples(batch: Batch, start: int) -> Batch:
    """Every other sample."""

    def half(tensor: Any) -> Any:
        axis = sample_axis(tensor.shape, batch.size)
        return tensor if axis is None else tensor[(slice(None),) * axis + (slice(start, None, 2),)].contiguous()

    return replace(batch, tensors=list(map(half, batch.tensors)))
