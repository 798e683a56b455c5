"""Trying the methods in turn. Estimates pick the sites, and runs of the whole model say what is kept."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qwidget.cures.repair.holdout import held_out
from qwidget.cures.repair.methods import METHODS, Edits, Scope, Skip, is_chosen
from qwidget.cures.repair.result import RepairResult, RepairStep, make_result
from qwidget.cures.repair.verdict import Losses, measure_losses
from qwidget.errors import QwidgetError
from qwidget.jobs import Job, part_of
from qwidget.numerics.metrics import SQNR
from qwidget.recipes.edit import RANGE_CHOICES, Edit
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_HALVES = (
    "Each repair was judged on one half of the data after a fit on the other, but these figures flatter it, since they "
    "come from the data of the final fit. Pass calibration= for a fair figure."
)
_UNSPLIT = (
    "The same data calibrates and evaluates, and it cannot be split in two, so nothing could tell a repair from a fit "
    "that only looks good. Pass calibration=, or several batches."
)


class _State(NamedTuple):
    plan: Plan
    losses: Losses


class _Trial(NamedTuple):
    edits: Edits
    state: _State


class _Arena:
    """One study, and the plan that the kept repairs have led to in it."""

    def __init__(self, study: Study, plan: Plan, outputs: Sequence[str]) -> None:
        self.study, self.start, self.outputs = study, plan, outputs
        self._measured: dict[int, Losses] = {}

    def after(self, edits: Sequence[Edit]) -> Job[_State]:
        plan = self.start.with_edits(edits)
        yield from part_of(self.study.fit(plan), 0, 2)
        if (key := plan.setting.key) not in self._measured:
            self._measured[key] = yield from part_of(measure_losses(self.study, plan, self.outputs), 1, 2)
        return _State(plan, self._measured[key])

    def worst(self, state: _State) -> Job[float]:
        """The loss at the worst output, as `error()` has it."""
        if not state.losses.is_capped:
            return float(state.losses.by_output.max())
        score = yield from part_of(self.study.measure(state.plan.setting, [self.study.objective.loss]), 1, 1, 0)
        return float(self.study.loss(score, self.outputs).max())


class RepairSearch:
    """One search, from `plan`, on `sites`. Nothing here touches the history."""

    def __init__(self, study: Study, plan: Plan, methods: Sequence[str], sites: Sequence[Site]) -> None:
        self.steps: list[RepairStep] = []
        self.method: str | None = None  # the one that is being tried
        self.note: str | None = None
        self._study, self._methods, self._sites = study, methods, [site.id for site in sites]
        self._real = _Arena(study, plan, study.objective_outputs)
        self._skipped: dict[Skip, None] = {}
        self._proposals: dict[str, list[Edits]] = {}

    @property
    def edits(self) -> Edits:
        return _kept(self.steps)

    @property
    def label(self) -> str:
        return f"Repair: {', '.join(step.method for step in self.steps if step.kept)}"

    def applied_to(self, plan: Plan) -> Plan:
        """`plan` with the kept repairs, less those that would overwrite a choice that was made meanwhile."""

        def is_free(edit: Edit) -> bool:
            site = plan.layout.by_id[edit.site]
            if edit.changes.keys().isdisjoint(RANGE_CHOICES):
                return not is_chosen(plan, site, edit.changes)
            is_same_tensor = plan.rescales(site) == self._real.start.rescales(site)
            return is_same_tensor and plan.grid(site) is not None and not is_chosen(plan, site, RANGE_CHOICES)

        return plan.with_edits(filter(is_free, self.edits))

    def run(self) -> Job[RepairResult]:
        if broken := [name for name in self._real.outputs if name in self._study.broken_outputs]:
            raise QwidgetError(
                f"With nothing quantized, output {broken[0]} is already NaN or infinite, so no repair can be judged. "
                "advice() names the op that makes it so."
            )
        judging = yield from part_of(self._judging_arena(), 0, 1, 0)
        for done, method in enumerate(self._methods):
            self.method = method
            yield from part_of(self._try(judging, method), done, len(self._methods))
        self.method = None
        recipe = self._real.start.with_edits(self.edits).recipe
        return make_result(recipe, self.steps, self._skipped, self._study.objective.name, self.note)

    def _judging_arena(self) -> Job[_Arena | None]:
        """One whose evaluation data no fit has seen; None if there can be none."""
        study, real = self._study, self._real
        study.calibration_batches.check()
        if not study.is_calibrated_on_its_data:
            return real
        other = yield from held_out(study, real.start)
        self.note = _UNSPLIT if other is None else _HALVES
        if other is None:
            return None
        return _Arena(*other, [name for name in real.outputs if name in other[0].layout.float_outputs])

    def _try(self, judging: _Arena | None, method: str) -> Job[None]:
        earlier = self.steps
        if judging is None:
            self.steps = [*earlier, (yield from self._step(earlier, method, (), is_better=False))]
            return
        now = yield from part_of(judging.after(_kept(earlier)), 0, 10)
        assert judging.study.fitter is not None
        yield from part_of(judging.study.fitter.inputs.read_moments(), 1, 10, 0)
        sites = [site for each in self._sites if (site := judging.study.layout.by_id.get(each))]
        scope = Scope(judging.study, now.plan, sites, judging.outputs, self._skipped)
        proposals = self._proposals[method] = yield from part_of(METHODS[method](scope), 1, 10, 6)
        best = yield from part_of(_best(judging, _kept(earlier), proposals), 7, 10, 2)
        is_better = best is not None and best.state.losses.beats(now.losses)
        if method == "gptq" and best is not None and _kept(earlier):
            # The rescaling that suits nearest rounding may not suit GPTQ, which gets a turn after each, and after none.
            other = yield from part_of(_best(judging, (), self._proposals["rescale"], best.edits), 9, 10, 0)
            if other and other.state.losses.total < best.state.losses.total and other.state.losses.beats(now.losses):
                step = yield from part_of(self._step([], "rescale", other.edits, is_better=True), 9, 10, 0)
                if step.kept:
                    earlier, best, is_better = [step], best._replace(state=other.state), True
            alone = yield from part_of(judging.after(best.edits), 9, 10, 0)
            if alone.losses.beats((best.state if is_better else now).losses):
                earlier, is_better = [step._replace(kept=False) for step in earlier], True
        step = yield from part_of(self._step(earlier, method, best.edits if best else (), is_better=is_better), 9, 10)
        self.steps = [*earlier, step]

    def _step(self, earlier: Sequence[RepairStep], method: str, edits: Edits, *, is_better: bool) -> Job[RepairStep]:
        """The figures of the analysis itself, which must not contradict the verdict of the held-out half."""
        real, objective = self._real, self._study.objective
        before = yield from part_of(real.after(_kept(earlier)), 0, 2)
        edits = tuple(edit for edit in edits if edit.site in real.start.layout.by_id)
        after = yield from part_of(real.after([*_kept(earlier), *edits]), 1, 2)
        is_kept = is_better and after.losses.total < before.losses.total and after.losses.spares(before.losses)
        worst = [(yield from real.worst(before)), (yield from real.worst(after))]
        with np.errstate(divide="ignore"):
            shown = -10 * np.log10(worst) + 0.0 if objective.metric == SQNR else worst
        changed = len(after.plan.changed_sites(before.plan))
        gain_db = float(objective.gain_db(*np.where(np.isnan(worst), np.inf, worst)))
        return RepairStep(method, changed, float(shown[0]), float(shown[1]), is_kept, gain_db, edits)


def _kept(steps: Sequence[RepairStep]) -> Edits:
    return tuple(edit for step in steps if step.kept for edit in step.edits)


def _best(arena: _Arena, kept: Edits, proposals: Sequence[Edits], then: Edits = ()) -> Job[_Trial | None]:
    distinct, trials = [edits for edits in dict.fromkeys(proposals) if edits], []
    for done, edits in enumerate(distinct):
        trials.append(_Trial(edits, (yield from part_of(arena.after([*kept, *edits, *then]), done, len(distinct)))))
    return min(trials, key=lambda trial: trial.state.losses.total, default=None)
