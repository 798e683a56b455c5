"""Why a search ended short of its target, and what would take it further."""

from collections.abc import Iterable, Sequence

from qwidget.cures.choices import can_offer, listed_dtypes
from qwidget.cures.tune.request import Goal, Request, moving_under
from qwidget.cures.tune.result import Step
from qwidget.cures.tune.solver import Choice, Solver
from qwidget.numerics.dtypes import FP32, QINT4
from qwidget.numerics.metrics import TASK
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.reports.sites import CACHE_BYTES
from qwidget.study.study import Study


def why_not_met(study: Study, request: Request, steps: Sequence[Step], best: Step, tried: Iterable[Choice]) -> str:
    start = steps[0].plan
    if not best.affordable:
        return (
            f"The budget of {request.budget:,.10g} is below the cheapest allowed recipe, at {best.cost:,.0f} "
            f"{request.cost}. A budget is in the units of cost(){_cheaper_dtype(start, request)}."
        )
    goal = max(best.missed, key=best.relative_shortfall)
    if goal.metric == TASK and (failure := task_failure(study, best.plan.setting.key)):
        return failure
    if goal.output in study.broken_outputs:
        return f"With nothing quantized, output {goal.output} is already NaN or infinite. See advice()."
    reason = f"The best recipe found has {shortfall(best, goal)}."
    if costs := [step.cost for step in steps if not step.missed]:
        return f"{reason} The target costs about {min(costs):,.0f} {request.cost}, which is over the budget."
    return f"{reason} {_bottleneck(start, request, goal, tried)}".rstrip()


def shortfall(step: Step, goal: Goal) -> str:
    where = "" if goal.metric == TASK else f" at output {goal.output}"
    value, side = step.measured[goal], "short of" if goal.metric.higher_is_better else "above"
    digits = next((each for each in range(4, 17) if f"{value:.{each}g}" != f"{goal.limit:.{each}g}"), 17)
    return f"{goal.metric.name} {value:.{digits}g}{where}, {side} {goal.limit:.10g}"


def task_failure(study: Study, key: int) -> str | None:
    return next((each.text for each in study.caveats.of(key) if each.kind == "task" and not each.in_sweep), None)


def _cheaper_dtype(plan: Plan, request: Request) -> str:
    dtypes, sites = request.dtypes or (), [site for site in plan.layout.sites if request.may_change(site)]
    if QINT4 in dtypes:
        return ""
    for site in sites:
        if plan.dtype(site).bits > site.dtype.bits and all(dtype.bits > site.dtype.bits for dtype in dtypes):
            return f"; {site.dtype.name!r} among dtypes lets earlier flips be undone"
    narrower = (site for site in sites if site.dtype.scaled and plan.dtype(site).bits > QINT4.bits)
    if any(request.cost == CACHE_BYTES or can_offer(plan, site, Edit(*site.id, dtype=QINT4.name)) for site in narrower):
        return "; 'qint4' among dtypes allows cheaper recipes"
    return ""


def _bottleneck(plan: Plan, request: Request, goal: Goal, tried: Iterable[Choice]) -> str:
    """The site that causes the most error when every site is as fine as it may be."""
    position = request.outputs.index(goal.output)
    choice = min(tried, key=lambda each: Solver.predict(each)[position], default=None)
    if choice is None:
        return ""
    if goal.metric == TASK and Solver.predict(choice)[position] < -50:
        return "Next to no quantization error is left: does the float model reach the target?"
    site = max(choice, key=lambda each: choice[each].noise[position])
    if not choice[site].noise[position]:
        return "No site is left that causes any error alone."
    dtype, listed = choice[site].dtype, listed_dtypes(plan, site)
    together = moving_under(plan, request.cost)[site]
    partners = " and the layers that must match it" * (len(together) > len(plan.layout.tied[site]))
    if not request.skipped.isdisjoint(together):
        why = "which prefixes or skip_prefixes keeps as it is"
    elif not request.may_change(site):
        why = "which is no part of the cache, so tuning for cache_bytes keeps it as it is"
    elif plan.backend.float_head and site.dtype == FP32:
        why = "which the backend starts in float, so tune leaves its dtype to you; raise it with set_dtype"
    elif request.max_promoted is not None and dtype == plan.dtype(site):
        why = f"which is not among the ops that max_promoted={request.max_promoted} lets it raise"
    elif listed is not None and all(each.bits <= dtype.bits for each in listed):
        why = f"even at {dtype.name}, and the backend has nothing wider; try repair(), or see advice()"
    else:
        why = f"even at {dtype.name}; allow a wider format in dtypes, or see advice()"
    return f"The largest error left comes from the {site.stub} of {site.name}{partners}, {why}."
