"""What a search measured, and what it chose."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from qwidget.cures.tune.request import Goal
from qwidget.numerics.metrics import TASK
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Step:
    """One recipe, measured on the whole model."""

    plan: Plan
    cost: float
    changed: int  # the sites that differ from the recipe that the search began with
    sqnr: float  # of the worst chosen output
    measured: Mapping[Goal, float]
    affordable: bool
    lucky: Mapping[Goal, float] = field(default_factory=dict)  # met, but not with the rounding re-rolled: that value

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
        """SQNR and each metric of the target at its worst output; then, if there are several, at each."""
        found = {"SQNR": self.sqnr}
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


def make_result(steps: Sequence[Step], best: Step, cost: str, reason: str | None) -> TuneResult:
    """The first of `steps` is the recipe that the search began with."""
    rows = [
        {"cost": step.cost, **step.values, "changed_sites": step.changed}
        | {"met": step.met, "lucky": bool(step.lucky), "chosen": step is best}
        for step in sorted(steps, key=lambda step: step.cost)
    ]
    start = steps[0]
    moves = ", ".join(f"{name} {start.values[name]:.4g} -> {value:.4g}" for name, value in best.values.items())
    growth = f" ({best.cost / start.cost - 1:+.1%})" if start.cost else ""
    summary = (
        f"{'Met' if best.met else 'Not met'}: {moves}; {cost} {best.cost:,.0f}{growth}; "
        f"{best.changed} site{'s' * (best.changed != 1)} changed. {reason or ''}"
    )
    return TuneResult(best.met, best.plan.recipe, best.cost, reason, pd.DataFrame(rows), summary.rstrip())
