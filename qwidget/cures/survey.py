"""Passes over the evaluation data that gather what the rules look at."""

import contextlib
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from qwidget.backends.layout import Site
from qwidget.graph import kinds
from qwidget.graph.tape import Call, Interceptor, Tap, tensors_in
from qwidget.graph.tracer import ModelFailed
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics
from qwidget.numerics.grid import Grid
from qwidget.numerics.metrics import Sums
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.simulation.injector import Injector
from qwidget.simulation.study import Study


class Breakdown(NamedTuple):
    """Values that a call made non-finite, although its operands were not."""

    is_nan: bool  # or else infinite
    values: int


@dataclass
class Survey:
    statistics: dict[Site, Statistics] = field(default_factory=dict)  # of activations, in float
    clipped: dict[Site, int] = field(default_factory=dict)
    branches: dict[Tap, tuple[Statistics, Sums]] = field(default_factory=dict)  # what a concat's grid does to each
    float_breakdowns: dict[str, Breakdown] = field(default_factory=dict)  # by the call's key, in call order
    quantized_breakdowns: dict[str, Breakdown] = field(default_factory=dict)


class _Reader:
    """An interceptor that takes the statistics of activation sites, and with a plan what its grids do to them."""

    def __init__(self, study: Study, plan: Plan | None) -> None:
        self.survey, self._plan = Survey(), plan
        self._sites: dict[str, list[Site]] = {}
        for site in study.layout.sites:
            if not site.is_weight:
                self._sites.setdefault(site.tap.key, []).append(site)
        self._calibration = study.factory.calibration

    def __call__(self, call: Call, operands: list[Tensor]) -> Any:
        sites = self._sites.get(call.key, ())
        for site in sites:
            if not site.tap.is_result:
                self._read(site, operands[site.tap.position])
            elif call.op_type in kinds.CONCATENATIONS and self._plan and (grid := self._plan.grid(site)):
                self._read_branches(call, operands, grid)
        result = call.run(operands)
        for site in sites:
            if site.tap.is_result:
                self._read(site, tensors_in(result)[site.tap.position])
        return result

    def _read(self, site: Site, x: Tensor) -> None:
        survey = self.survey
        axis = self._calibration.statistics(site).axis if site.observes else None
        seen = Reading(x, axis if x.dim() > 1 else None).statistics()
        survey.statistics[site] = survey.statistics.get(site, Statistics()).merge(seen)
        if self._plan and (grid := self._plan.grid(site)) and x.is_floating_point():
            low, high = grid.limits
            if seen.low < low.max() or seen.high > high.min():
                survey.clipped[site] = survey.clipped.get(site, 0) + int(grid.clipped(x).sum())

    def _read_branches(self, call: Call, operands: list[Tensor], grid: Grid) -> None:
        for position, x in enumerate(operands):
            if x.is_floating_point() and grid.axis is None:
                tap = Tap(call.key, position, False)
                seen, sums = self.survey.branches.get(tap, (Statistics(), Sums()))
                self.survey.branches[tap] = (
                    seen.merge(Reading(x, None, histogram=False).statistics()),
                    metrics.pool([sums, metrics.compare(x, grid(x))]),
                )


def site_statistics(study: Study) -> Job[dict[Site, Statistics]]:
    """The float values at every activation site that the evaluation data reaches."""
    reader = _Reader(study, None)
    yield from _run_all(study, FLOAT, reader)
    return reader.survey.statistics


def survey(study: Study, plan: Plan) -> Job[Survey]:
    reader = _Reader(study, plan)
    found, keys = reader.survey, {key for op in plan.layout.ops for key in op.keys}
    yield from part_of(_run_all(study, FLOAT, _watching(reader, keys, found.float_breakdowns)), 0, 2)
    injector = Injector(study.simulator.weights, plan.setting)
    yield from part_of(_run_all(study, plan.setting, _watching(injector, keys, found.quantized_breakdowns)), 1, 2)
    return found


def _run_all(study: Study, setting: Setting, intercept: Interceptor) -> Job[None]:
    simulator = study.simulator
    for index in range(len(simulator.examples)):
        with contextlib.suppress(ModelFailed):  # the summary reports that
            simulator.watch(index, setting, intercept)
        yield Progress(index + 1, len(simulator.examples))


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
                made = Breakdown(False, infinities)
            else:
                return result
            earlier = found.get(call.key, made._replace(values=0))
            found[call.key] = earlier._replace(values=earlier.values + made.values * (made.is_nan == earlier.is_nan))
        return result

    return watch


def _non_finite(tensors: list[Tensor]) -> tuple[int, int]:
    """How many values are NaN, and how many infinite."""
    plain = [x for x in tensors if x.is_floating_point() and not x.is_sparse and not x.is_nested]
    odd = [x for x in plain if not x.sum().isfinite()]
    return sum(int(x.isnan().sum()) for x in odd), sum(int(x.isinf().sum()) for x in odd)
