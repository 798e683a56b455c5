"""Passes over the evaluation data that gather what the rules look at."""

import contextlib
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwidget.cures.joins import Branch, BranchError, BranchTracker
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.simulation.running.injector import Injector
from qwidget.sites.layout import Site
from qwidget.study.study import Study
from qwidget.tape.tape import Call, Interceptor, tensors_in
from qwidget.tape.tracing.tracer import ModelFailed

_SOFTMAX_DEPTH = 8.0  # all that lies this far below a row's peak, and further by the log of its length, gets 0.03%


class Breakdown(NamedTuple):
    """Values that a call made non-finite, although its operands were not."""

    is_nan: bool  # or else infinite
    values: int
    overflows: bool = False  # float16 is too narrow for them, and float32 would hold them
    is_positive: bool = False  # so that they cannot be a mask


@dataclass
class Survey:
    statistics: dict[Site, Statistics] = field(default_factory=dict)  # of activations, in float, after any rescaling
    softmax_floors: dict[str, float] = field(default_factory=dict)  # by key: no row gives lower inputs any weight
    clipped: dict[Site, int] = field(default_factory=dict)
    branches: dict[Site, dict[Branch, BranchError]] = field(default_factory=dict)  # of sites that hold joined values
    float_breakdowns: dict[str, Breakdown] = field(default_factory=dict)  # by the call's key, in call order
    quantized_breakdowns: dict[str, Breakdown] = field(default_factory=dict)


class _Reader:
    """An interceptor that takes the statistics of activation sites, and what the plan's grids do to them."""

    def __init__(self, study: Study, plan: Plan, *, with_grids: bool) -> None:
        self.survey, self._plan, self._with_grids = Survey(), plan, with_grids
        self.tracker = BranchTracker(study.graph)
        self._sites: dict[str, list[Site]] = {}
        for site in study.layout.sites:
            if not site.is_weight:
                self._sites.setdefault(site.port.key, []).append(site)
        self._calibration = study.factory.calibration

    def __call__(self, call: Call, operands: list[Tensor]) -> Any:
        sites = self._sites.get(call.key, ())
        given, made = self.tracker.follow(call, operands) if self._with_grids and self._sites else ([], None)
        if call.op_type in kinds.SOFTMAXES and self._sites:
            self._read_softmax(call, operands[0])
        for site in sites:
            if not site.port.is_result:
                self._read(site, operands[site.port.position], given[site.port.position] if given else None)
        result = call.run(operands)
        for site in sites:
            if site.port.is_result:
                self._read(site, tensors_in(result)[site.port.position], made)
        return result

    def _read(self, site: Site, x: Tensor, labels: Tensor | None) -> None:
        survey, x = self.survey, self._plan.as_deployed(site.port, x)
        axis = self._calibration.statistics(site).axis if site.observes else None
        seen = Reading(x, axis if x.dim() > 1 else None).statistics()
        survey.statistics[site] = survey.statistics.get(site, Statistics()).merge(seen)
        if not (self._with_grids and (grid := self._plan.grid(site)) and x.is_floating_point()):
            return
        low, high = grid.limits
        if seen.low < low.max() or seen.high > high.min():
            survey.clipped[site] = survey.clipped.get(site, 0) + int(grid.clipped(x).sum())
        if labels is not None and grid.axis is None and grid.dtype.is_integer:
            branches = survey.branches.setdefault(site, {})
            for branch, error in self.tracker.errors(x, labels, grid).items():
                branches[branch] = branches.get(branch, BranchError()) + error

    def _read_softmax(self, call: Call, x: Tensor) -> None:
        dim = call.argument(1, "dim")
        if not isinstance(dim, int) or not x.numel() or not x.dim() or x.is_nested:
            return
        lowest_peak = float(x.amax(dim).nan_to_num(math.inf, math.inf, math.inf).min())
        floor, floors = lowest_peak - _SOFTMAX_DEPTH - math.log(x.shape[dim]), self.survey.softmax_floors
        floors[call.key] = min(floor, floors.get(call.key, math.inf))


def float_survey(study: Study, plan: Plan) -> Job[Survey]:
    """The part of a survey that needs no grid: `statistics` and `softmax_floors`."""
    reader = _Reader(study, plan, with_grids=False)
    if any(not site.is_weight for site in study.layout.sites):
        yield from _run_all(study, FLOAT, reader)
    return reader.survey


def survey(study: Study, plan: Plan) -> Job[Survey]:
    reader = _Reader(study, plan, with_grids=True)
    found, keys = reader.survey, {key for op in plan.layout.ops for key in op.keys}
    for step in _run_all(study, FLOAT, _watching(reader, keys, found.float_breakdowns)):
        reader.tracker.end_batch()
        yield Progress(step.done, 2 * step.total)
    injector = Injector(study.weights, plan.setting)
    yield from part_of(_run_all(study, plan.setting, _watching(injector, keys, found.quantized_breakdowns)), 1, 2)
    return found


def _run_all(study: Study, setting: Setting, intercept: Interceptor) -> Job[None]:
    for index in range(study.batches):
        with contextlib.suppress(ModelFailed):  # the study keeps that among its caveats
            study.watch(index, setting, intercept)
        yield Progress(index + 1, study.batches)


def _watching(intercept: Interceptor, keys: Collection[str], found: dict[str, Breakdown]) -> Interceptor:
    def watch(call: Call, operands: list[Tensor]) -> Any:
        if call.key not in keys:
            return intercept(call, operands)
        # An op in place destroys the evidence.
        inputs = [x.clone() if position == call.writes else x for position, x in enumerate(operands)]
        result = intercept(call, operands)
        nans, infinities = _non_finite(tensors_in(result))
        if nans or infinities:
            scalars = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, float)]
            had_nans, had_infinities = _non_finite(inputs)
            if nans and not had_nans and not any(map(math.isnan, scalars)):
                made = Breakdown(True, nans)
            elif infinities and not had_infinities and not any(map(math.isinf, scalars)):
                is_positive = any(x.isposinf().any() for x in _plain(tensors_in(result)))
                made = Breakdown(False, infinities, _overflows_half(call, inputs, result), is_positive)
            else:
                return result
            earlier = found.get(call.key, made._replace(values=0))
            found[call.key] = earlier._replace(values=earlier.values + made.values * (made.is_nan == earlier.is_nan))
        return result

    return watch


def _overflows_half(call: Call, operands: list[Tensor], result: Any) -> bool:
    """Whether the infinities are float16's doing, which those of a division by zero are not."""
    if not any(x.dtype == torch.float16 for x in tensors_in(result)):
        return False
    if call.op_type in kinds.CASTS:
        return True
    wide = [x.float() if x.dtype == torch.float16 else x.clone() for x in operands]
    return not any(_non_finite(tensors_in(call.run(wide))))


def _plain(tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.is_floating_point() and not x.is_sparse and not x.is_nested]


def _non_finite(tensors: list[Tensor]) -> tuple[int, int]:
    """How many values are NaN, and how many infinite."""
    odd = [x for x in _plain(tensors) if not x.sum().isfinite()]
    return sum(int(x.isnan().sum()) for x in odd), sum(int(x.isinf().sum()) for x in odd)
