"""What a search measured, and what it chose."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from qwidget.cures.tune.request import Goal, Request
from qwidget.errors import QwidgetError
from qwidget.numerics.metrics import SQNR, TASK
from qwidget.numerics.objectives import Objective
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.sites.layout import Site


@dataclass(eq=False)
class Lineage:
    """The plan that a search began with, and those of its steps that have been applied since."""

    plans: list[Plan]

    def clash(self, target: Plan, current: Plan) -> Site | None:
        """A site that was edited after the search began, and that `target` changes in another way."""
        base = self._base_of(current)
        for site in _edited_apart(base, target):
            if current.edits.get(site) not in (base.edits.get(site), target.edits.get(site)):
                return site
        return None

    def lay_over(self, target: Plan, current: Plan) -> Plan:
        """`current`, with the changes that lead to `target` from the plan that `current` grew out of."""
        if site := self.clash(target, current):
            raise QwidgetError(
                f"The {site.stub} of {site.name} was edited after tuning began, and the tuned recipe changes it "
                "too, so nothing was applied. Tune again, with that op in skip_prefixes to keep its edit."
            )
        edits = dict(current.edits)
        for site in _edited_apart(self._base_of(current), target):
            edits.pop(site, None)
            if site in target.edits:
                edits[site] = target.edits[site]
        self.plans = [*self.plans, target]
        return current.with_resolved(edits)

    def _base_of(self, current: Plan) -> Plan:
        return min(self.plans, key=lambda plan: len(_edited_apart(plan, current)))


def _edited_apart(one: Plan, other: Plan) -> list[Site]:
    return [site for site in one.edits | other.edits if one.edits.get(site) != other.edits.get(site)]


@dataclass(frozen=True, eq=False)
class Step:
    """One recipe, measured on the whole model."""

    plan: Plan
    cost: float
    changed: int  # the sites that differ from the recipe that the search began with
    sqnr: float  # of the worst chosen output
    loss: float  # likewise, by `objective`
    objective: Objective
    measured: Mapping[Goal, float]
    affordable: bool
    lineage: Lineage
    lucky: Mapping[Goal, float] = field(default_factory=dict)  # met, but not with the rounding re-rolled: that value

    def applied_to(self, plan: Plan) -> Plan:
        """`plan` with the search's changes. Edits made since it began stay; it raises if one would be overwritten."""
        return self.lineage.lay_over(self.plan, plan)

    @property
    def missed(self) -> list[Goal]:
        return [goal for goal, value in self.measured.items() if goal.shortfall(value) > 0]

    @property
    def met(self) -> bool:
        return self.affordable and not self.missed

    def relative_shortfall(self, goal: Goal) -> float:
        """As a share of the limit, so that different metrics compare."""
        return goal.shortfall(self.measured[goal]) / (abs(goal.limit) if 0 < abs(goal.limit) < math.inf else 1.0)

    @property
    def values(self) -> dict[str, float]:
        """SQNR, the objective and each metric of the target at its worst output; then at each of several."""
        found = {"SQNR": self.sqnr} | ({} if self.objective.metric == SQNR else {self.objective.name: self.loss})
        each: dict[str, float] = {}
        for metric in dict.fromkeys(goal.metric for goal in self.measured):
            values = {goal.output: value for goal, value in self.measured.items() if goal.metric == metric}
            worst = pd.Series(values).min if metric.higher_is_better else pd.Series(values).max
            found[metric.name] = float(worst(skipna=False))
            if metric != TASK and len({goal.output for goal in self.measured}) > 1:
                each |= {f"{output}_{metric.name}": value for output, value in values.items()}
        return found | each


@dataclass(frozen=True, eq=False)
class TuneResult:
    """What `Analysis.tune` found.

    Attributes:
        met: Whether the recipe, as measured, meets the target and the budget.
        recipe: The cheapest that does, or else the best that was found.
        cost: The recipe's cost.
        reason: Why the target was not met; None if it was.
        steps: A row for each recipe that was measured, cheapest first.

    >>> result = analysis.tune({"SQNR": 30})
    >>> result.steps.plot("cost", "SQNR")
    """

    met: bool
    recipe: Recipe
    cost: float
    reason: str | None
    steps: pd.DataFrame
    _summary: str = field(repr=False)

    def __repr__(self) -> str:
        return self._summary


def make_result(steps: Sequence[Step], best: Step, request: Request, reason: str | None) -> TuneResult:
    """The first of `steps` is the recipe that the search began with."""
    rows = [
        {"cost": step.cost, **step.values, "changed_sites": step.changed}
        | {"met": step.met, "lucky": bool(step.lucky), "chosen": step is best}
        for step in sorted(steps, key=lambda step: step.cost)
    ]
    start = steps[0]
    moves = ", ".join(f"{name} {start.values[name]:.4g} -> {value:.4g}" for name, value in best.values.items())
    growth = f" ({best.cost / start.cost - 1:+.1%})" if start.cost else ""
    verdict = "Not met" if not best.met else "Met" if request.goals else "Best found"
    summary = (
        f"{verdict}: {moves}; {request.cost} {best.cost:,.0f}{growth}; "
        f"{best.changed} site{'s' * (best.changed != 1)} changed. {reason or ''}"
    )
    return TuneResult(best.met, best.plan.recipe, best.cost, reason, pd.DataFrame(rows), summary.rstrip())
