"""The search: a solver proposes recipes from single-site errors, and runs of the whole model judge them.

Whole-model error is chaotic, so no measurement ever picks a site. Measurements only move one number per output,
the allowance of error that the solver is given, and they move it in steps too coarse to fit the noise.
"""

import dataclasses
import math

import numpy as np

from qwidget.cures.choices import listed_dtypes
from qwidget.cures.tune.bracket import Bracket
from qwidget.cures.tune.options import allowed_dtypes, make_menu
from qwidget.cures.tune.reasons import shortfall, task_failure, why_not_met
from qwidget.cures.tune.request import Goal, Request
from qwidget.cures.tune.result import Lineage, Step, TuneResult, make_result
from qwidget.cures.tune.solver import SLACK_DB, Choice, Solver
from qwidget.errors import QwidgetError
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics.metrics import SQNR, TASK
from qwidget.recipes.plan import Plan
from qwidget.reports import sites
from qwidget.reports.error import NUDGES
from qwidget.simulation.running.replayer import RECIPE_RUN, SCRATCH_RUN
from qwidget.simulation.scoring.scores import Score
from qwidget.study.study import Study

_ROUNDS = 12
_SAFETY_DB = (6.0, 4.5, 3.0)  # margins for data that the search did not see,
_NEARLY_FREE = 0.0025  # taken if they add no more than this share to the cost
_MANY_SITES = 8
_BEYOND_CHANCE_DB = 8.0  # a target that is met by this much needs no second look
_WAYPOINTS = (0.25, 0.5, 0.75)


class Tuner:
    """One search, from `plan`. `steps` grows while `run` is driven, and may be read from any thread."""

    def __init__(self, study: Study, plan: Plan, request: Request) -> None:
        self.study, self.plan, self.request = study, plan, request
        self.steps: list[Step] = []
        self._choices: dict[Plan, Choice] = {}
        self._lineage = Lineage([plan])
        self._safer: Step | None = None
        self._positions = {output.name: position for position, output in enumerate(plan.layout.outputs)}

    @property
    def best(self) -> Step | None:
        """The cheapest step so far that meets the target, or else the nearest to it within the budget."""
        return min(self.steps, key=self._rank, default=None)

    def run(self) -> Job[TuneResult]:
        request, plan = self.request, self.plan
        yield from part_of(self._check_request(), 0, 100, 0)
        yield from part_of(self.study.measure(plan.setting, request.metrics, remember=RECIPE_RUN), 0, 100, 2)
        start = yield from self._measure(plan, confirm=False)
        can_lower = any(
            dtype.bits < plan.dtype(site).bits
            for site in plan.layout.sites
            for dtype in allowed_dtypes(plan, site, request)
        )
        if plan.layout.sites and (can_lower or not (request.goals and start.met)):
            menu = yield from part_of(make_menu(self.study, plan, request), 2, 100, 68)
            solver = Solver(plan, menu, request.cost, request.max_promoted)
            first = self._choices[plan] = solver.unchanged
            if request.goals:
                yield from part_of(self._reach_target(solver, first), 70, 100, 20)
            if request.budget is not None and not (request.goals and any(step.met for step in self.steps)):
                yield from part_of(self._spend_budget(solver, request.budget), 90, 100, 5)
            elif not request.goals:
                yield from part_of(self._try(solver.finest), 90, 100, 5)
            yield from part_of(self._fill_curve(solver, first), 95, 100, 3)
            yield from part_of(self._add_safety(solver), 98, 100, 2)
        best = min(self.steps, key=self._rank)
        reason = None if best.met else why_not_met(self.study, request, self.steps, best, self._choices.values())
        return make_result(self.steps, best, request, reason)

    def result_at(self, plan: Plan) -> Job[TuneResult]:
        """The result for the best step with edits laid over it, since those change what it costs and reaches."""
        step, reason = (yield from self._measure(plan, confirm=False)), None
        if not step.met:
            missed = [shortfall(step, goal) for goal in step.missed] or [f"{step.cost:,.0f} {self.request.cost}"]
            reason = f"With the edits made while it was being tuned, the recipe has {missed[0]}. Tune again."
        return make_result(self.steps, step, self.request, reason)

    def _check_request(self) -> Job[None]:
        """Refuse at once what no recipe can change."""
        study, request, plan = self.study, self.request, self.plan
        if request.dtypes and plan.layout.sites and request.cost != sites.CACHE_BYTES:
            kinds = {(site.is_weight, bool(site.cache)): site for site in plan.layout.sites}.values()
            lists = [listed_dtypes(plan, site) for site in kinds]
            usable = {dtype for each in lists for dtype in each or ()} | {site.dtype for site in plan.layout.sites}
            widths = {dtype.bits for dtype in usable if dtype.is_integer}
            if None not in lists and not any(
                d in usable or (d.is_integer and d.bits in widths) for d in request.dtypes
            ):
                raise QwidgetError(
                    f"The {plan.backend.name} backend's target cannot run {request.dtypes[0].name}. Leave dtypes out, "
                    f"or choose from: {', '.join(sorted(dtype.name for dtype in usable))}."
                )
        if TASK in request.metrics:
            yield from study.measure(study.reference, [TASK])
            if failure := task_failure(study, study.reference.key):
                raise QwidgetError(failure)

    def _reach_target(self, solver: Solver, choice: Choice) -> Job[None]:
        finest, coarsest = solver.predict(solver.finest), solver.predict(solver.cheapest)
        brackets = [
            Bracket(low + SLACK_DB, max(low, high) + SLACK_DB) for low, high in zip(finest, coarsest, strict=True)
        ]
        step, allowance = self.steps[0], solver.predict(choice)
        for done in range(_ROUNDS):
            for output, bracket, allowed, predicted in zip(
                self.request.outputs, brackets, allowance, solver.predict(choice), strict=True
            ):
                goals = [goal for goal in step.measured if goal.output == output]
                excess = float(np.max([goal.excess_db(step.lucky.get(goal, step.measured[goal])) for goal in goals]))
                bracket.note(allowed, predicted, excess, {*step.missed, *step.lucky}.isdisjoint(goals))
            if done and all(bracket.is_settled for bracket in brackets):
                break
            allowance = np.array([bracket.next() for bracket in brackets])
            choice = solver.solve(allowance)
            step = yield from part_of(self._try(choice), done, _ROUNDS)
        if all(step.missed for step in self.steps):
            yield from part_of(self._try(solver.solve(finest + SLACK_DB)), 1, 1, 0)

    def _spend_budget(self, solver: Solver, budget: float) -> Job[None]:
        """Bisect on the allowance, which takes no run of the model. The outputs keep the balance of the target."""
        reached = [step for step in self.steps if step.measured and not step.missed]
        balance = solver.predict(self._choices[min(reached, key=lambda step: step.cost).plan]) if reached else 0.0
        choice, finest = solver.cheapest, solver.predict(solver.finest) + SLACK_DB
        low, high = float(np.min(finest - balance)), float(np.max(solver.predict(choice) - balance)) + 2 * SLACK_DB
        can_afford = self._cost(self._plan_of(choice)) <= budget
        while can_afford and high - low > SLACK_DB / 2:
            middle = (low + high) / 2
            proposal = solver.solve(np.maximum(balance + middle, finest))
            if self._cost(self._plan_of(proposal)) <= budget:
                choice, high = proposal, middle
            else:
                low = middle
            yield Progress(0, 1)
        yield from self._try(choice)

    def _add_safety(self, solver: Solver) -> Job[None]:
        """Many choices made on a few samples suit those samples best, so take a margin where it is nearly free."""
        best = min(self.steps, key=self._rank)
        excess = np.max([goal.excess_db(value) for goal, value in best.measured.items()] or [-math.inf])
        if not best.met or best.changed < _MANY_SITES or excess < -_BEYOND_CHANCE_DB:
            return
        before = sites.cost(best.plan)
        for margin in _SAFETY_DB:
            allowance = solver.predict(self._choices[best.plan]) - margin
            choice = solver.solve(allowance)
            after = sites.cost(self._plan_of(choice))
            is_free = all(after[kind] <= before[kind] * (1 + _NEARLY_FREE) for kind in (self.request.cost, "bits"))
            if is_free and (solver.predict(choice) <= allowance + SLACK_DB).all():
                step = yield from self._try(choice)
                self._safer = step if step.met and not step.lucky else None
                return

    def _fill_curve(self, solver: Solver, first: Choice) -> Job[None]:
        """Measure a few recipes between the start and the best, for those who would settle for less."""
        start, end = solver.predict(first), solver.predict(self._choices[min(self.steps, key=self._rank).plan])
        if np.abs(end - start).max() > len(_WAYPOINTS):
            for done, share in enumerate(_WAYPOINTS):
                yield from part_of(self._try(solver.solve(start + share * (end - start))), done, len(_WAYPOINTS))

    def _try(self, choice: Choice) -> Job[Step]:
        step = yield from self._measure(self._plan_of(choice), confirm=True)
        self._choices.setdefault(step.plan, choice)
        return step

    def _plan_of(self, choice: Choice) -> Plan:
        return self.plan.with_edits(edit for option in choice.values() for edit in option.edits)

    def _cost(self, plan: Plan) -> float:
        return sites.cost(plan)[self.request.cost]

    def _measure(self, plan: Plan, *, confirm: bool) -> Job[Step]:
        request = self.request
        if known := next((step for step in self.steps if step.plan.edits == plan.edits), None):
            return known
        score = yield from part_of(self.study.measure(plan.setting, request.metrics, remember=SCRATCH_RUN), 0, 3)
        cost = self._cost(plan)
        positions = [self._positions[name] for name in request.outputs]
        step = Step(
            plan=plan,
            cost=cost,
            changed=len(plan.setting.differences(self.plan.setting)),
            sqnr=float(score.of(SQNR)[positions].min()),
            loss=float(score.of(request.objective.loss)[positions].max()),
            objective=request.objective,
            measured={goal: self._value(score, goal) for goal in request.goals},
            affordable=request.budget is None or cost <= request.budget,
            lineage=self._lineage,
        )
        if confirm and step.met:
            step = dataclasses.replace(step, lucky=(yield from part_of(self._met_by_luck(step), 1, 3, 2)))
        self.steps = [*self.steps, step]
        yield Progress(1, 1)
        return step

    def _met_by_luck(self, step: Step) -> Job[dict[Goal, float]]:
        """The goals that another roll of the rounding misses. The more chaotic the model, the more margin this asks."""
        close = [goal for goal, value in step.measured.items() if not goal.excess_db(value) < -_BEYOND_CHANCE_DB]
        for done, nudge in enumerate(NUDGES if close else ()):
            job = self.study.measure(step.plan.setting.rerolled(nudge), self.request.metrics)
            score = yield from part_of(job, done, len(NUDGES))
            if missed := {goal: value for goal in close if goal.shortfall(value := self._value(score, goal)) > 0}:
                return missed
        return {}

    def _value(self, score: Score, goal: Goal) -> float:
        return float(score.of(goal.metric)[self._positions[goal.output]])

    def _rank(self, step: Step) -> tuple[float, ...]:
        noise = math.inf if math.isnan(step.loss) else step.loss
        if not step.affordable:
            return 3, step.cost, noise
        if not step.measured:
            return 0, noise, step.cost
        if step.met:
            return -1 if step is self._safer else bool(step.lucky), step.cost, step.changed > 0, noise
        short = sum(map(step.relative_shortfall, step.missed))
        # An infinite shortfall, as from a target of no error at all, does not tell the nearest.
        return 2, short, noise if short == math.inf else 0, step.cost, noise
