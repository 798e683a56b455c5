"""The arguments of `tune`, checked."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from qwidget.errors import QwidgetError, unknown
from qwidget.numerics import metrics, objectives
from qwidget.numerics.dtypes import DType, parse_dtype
from qwidget.numerics.metrics import Metric
from qwidget.numerics.objectives import Objective
from qwidget.recipes.partners import moving_together
from qwidget.recipes.plan import Plan
from qwidget.recipes.selection import select_outputs, select_sites, several
from qwidget.reports.sites import CACHE_BYTES, WORK, cost_names
from qwidget.simulation.scoring.evaluator import NO_TASK
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_FORMS = "{'SQNR': 30}, {'task_metric': 0.9} or, by output, {'logits': {'SQNR': 30}}"
# These metrics go with the energy of the error, or with its root: decibels per factor of ten.
_DECIBELS = {metrics.NSR: 10, metrics.MSE: 10, metrics.KL: 10, metrics.COSINE: 10, metrics.L1: 20, metrics.ATOL: 20}
_RANGES: dict[Metric, tuple[float, float]] = {
    **dict.fromkeys((metrics.L1, metrics.ATOL, metrics.MSE, metrics.NSR, metrics.KL), (0, math.inf)),
    metrics.COSINE: (-1, 1),
    metrics.TOP1: (0, 1),
}
_OF_ANSWERS = (metrics.KL, metrics.TASK, metrics.TOP1)  # they follow the objective; the others follow noise over signal


class Goal(NamedTuple):
    """A bound on one metric at one output."""

    output: str
    metric: Metric
    limit: float

    def shortfall(self, value: float) -> float:
        """How far `value` is on the wrong side of the limit; zero or less if it meets it."""
        if math.isnan(value):
            return math.inf
        if value == self.limit:
            return 0.0
        return self.limit - value if self.metric.higher_is_better else value - self.limit

    def excess_db(self, value: float) -> float:
        """By how much the energy of the error must fall; NaN where the metric does not tell."""
        if self.metric == metrics.SQNR:
            return self.limit - value if math.isfinite(self.limit - value) else math.nan
        now, wanted = (1 - value, 1 - self.limit) if self.metric == metrics.COSINE else (value, self.limit)
        if self.metric not in _DECIBELS or not (0 < now < math.inf and 0 < wanted < math.inf):
            return math.nan
        return _DECIBELS[self.metric] * math.log10(now / wanted)

    @property
    def label(self) -> str:
        return f"{self.metric.name} {'>=' if self.metric.higher_is_better else '<='} {self.limit:g}"


@dataclass(frozen=True)
class Request:
    goals: tuple[Goal, ...]  # none, if there is only a budget or `max_promoted`
    outputs: tuple[str, ...]
    dtypes: tuple[DType, ...] | None  # None for the backend's wider ones
    cost: str
    budget: float | None
    skipped: frozenset[Site]
    max_promoted: int | None = None
    objective: Objective = objectives.SQNR  # the loss by which sites are weighed

    def may_change(self, site: Site) -> bool:
        """Under a cost in cache bytes, raising any other site would be free, so those stay as they are."""
        return site not in self.skipped and (self.cost != CACHE_BYTES or site.cache is not None)

    @property
    def metrics(self) -> list[Metric]:
        return list(dict.fromkeys(goal.metric for goal in self.goals))

    @property
    def label(self) -> str:
        """A few words for the history."""
        budget = [] if self.budget is None else [f"{self.cost} <= {self.budget:.4g}"]
        ops = [] if self.max_promoted is None else [f"at most {self.max_promoted} op{'s' * (self.max_promoted != 1)}"]
        return f"Tune: {', '.join([*dict.fromkeys(goal.label for goal in self.goals), *budget, *ops])}"


def moving_under(plan: Plan, cost: str) -> Mapping[Site, list[Site]]:
    """For each site, those that take one scheme with it. Spending cache bytes means giving each site its own."""
    return plan.layout.tied if cost == CACHE_BYTES else moving_together(plan)


def parse_request(
    study: Study,
    target: Any = None,
    *,
    dtypes: Any = None,
    cost: str | None = None,
    prefixes: Any = None,
    skip_prefixes: Any = (),
    output_names: Any = None,
    budget: Any = None,
    max_promoted: Any = None,
) -> Request:
    layout = study.layout
    if target is None and budget is None and max_promoted is None:
        raise QwidgetError(f"Give a target, such as {_FORMS}, a budget in the units of cost(), or max_promoted.")
    if cost is None:
        cost = WORK if WORK in cost_names(layout) and budget is None else "bits"
    if (name := str(cost).strip().lower()) == CACHE_BYTES and not layout.cache_sites:
        raise QwidgetError(
            "This backend has no sites in the key-value cache. Add them with Backend.preset(name, kv_cache='fp8')."
        )
    if name not in cost_names(layout):
        raise unknown("cost", cost, cost_names(layout))
    if budget is not None and not (_is_number(budget) and 0 < budget < math.inf):
        raise QwidgetError(
            f"budget is a positive number in the units of cost(), as in 1.1 * analysis.cost()['bits']; got {budget!r}."
        )
    is_count = isinstance(max_promoted, Integral) and not isinstance(max_promoted, bool) and int(max_promoted) >= 0
    if max_promoted is not None and not is_count:
        raise QwidgetError(f"max_promoted is the number of ops that may be raised, 0 or more; got {max_promoted!r}.")
    chosen = select_outputs(layout, output_names, ())
    goals = () if target is None else tuple(_goals(study, target, chosen))
    if chosen and (left_out := [goal.output for goal in goals if goal.output not in chosen]):
        raise QwidgetError(f"The target names {left_out[0]!r}, which output_names leaves out. Drop one of them.")
    skipped = set(select_sites(layout, skip_prefixes) if several(skip_prefixes) else ())
    if several(prefixes):
        skipped |= set(layout.sites).difference(select_sites(layout, prefixes))
    return Request(
        goals=goals,
        outputs=tuple(select_outputs(layout, [goal.output for goal in goals], chosen or study.objective_outputs)),
        dtypes=None if dtypes is None else tuple(dict.fromkeys(map(parse_dtype, several(dtypes)))),
        cost=name,
        budget=None if budget is None else float(budget),
        skipped=frozenset(twin for site in skipped for twin in layout.tied[site]),
        max_promoted=None if max_promoted is None else int(max_promoted),
        objective=study.objective if all(goal.metric in _OF_ANSWERS for goal in goals) else objectives.SQNR,
    )


def _goals(study: Study, target: Any, chosen: list[str]) -> Iterator[Goal]:
    if not isinstance(target, Mapping) or not target:
        raise QwidgetError(f"A target is a dict such as {_FORMS}; got {target!r}.")
    names, parse = study.layout.float_outputs, functools.cache(study.metric)  # a function is a new metric each time
    for key, value in target.items():
        if not isinstance(value, Mapping):
            if str(key) in names and not _is_metric(key):
                raise QwidgetError(f"Name a metric for that output, as in {{{key!r}: {{'SQNR': {value!r}}}}}.")
            metric = parse(key)
            default = study.objective_outputs if metric in _OF_ANSWERS else study.layout.main_outputs
            yield from _bounds(study, metric, value, chosen or default)
            continue
        if not value:
            raise QwidgetError(f"The target for {key!r} is empty. Write a dict such as {_FORMS}.")
        by_output = str(key) in names or not _is_metric(key)
        for inner, limit in value.items():
            output, spec = (key, inner) if by_output else (inner, key)
            outputs = select_outputs(study.layout, [output], ())
            yield from _bounds(study, parse(spec), limit, outputs)


def _bounds(study: Study, metric: Metric, limit: Any, outputs: list[str]) -> list[Goal]:
    if not _is_number(limit):
        raise QwidgetError(f"The target for {metric.name} must be a number; got {limit!r}.")
    if metric == metrics.TASK and study.evaluator.task_metric is None:
        raise QwidgetError(NO_TASK)
    is_perplexity = metric == metrics.TASK and study.evaluator.is_perplexity
    low, high = (1, math.inf) if is_perplexity else _RANGES.get(metric, (-math.inf, math.inf))
    if not low <= limit <= high:
        values = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        hint = f" For {limit:g}%, write {limit / 100:g}." if high == 1 and 1 < limit <= 100 else ""
        name = "A perplexity" if is_perplexity else metric.name
        raise QwidgetError(f"{name} is always {values}, so it cannot have the target {limit:g}.{hint}")
    if metric == metrics.TOP1:
        outputs = [output.name for output in study.layout.outputs if output.is_logits and output.name in outputs]
        if not outputs:
            raise QwidgetError("top1_agreement needs an output of logits. Choose another metric, such as SQNR.")
    return [Goal(output, metric, float(limit)) for output in outputs]


def _is_metric(spec: object) -> bool:
    return callable(spec) or str(spec).strip().lower() in map(str.lower, metrics.METRICS)


def _is_number(value: Any) -> bool:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
