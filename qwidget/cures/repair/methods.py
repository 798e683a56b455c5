"""The methods of `repair`: what each may do at which site, and which of that looks as if it helps."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qwidget.cures.ranges import mask_range, outward, useful_range
from qwidget.cures.saturation import Window, window
from qwidget.errors import QwidgetError, unknown
from qwidget.jobs import Job, part_of
from qwidget.numerics.dtypes import FP32
from qwidget.numerics.fitted import RMS
from qwidget.numerics.observers import Observer
from qwidget.recipes.edit import GPTQ, GPTQ_CLIP, RANGE_CHOICES, Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.selection import several
from qwidget.recipes.setting import Setting
from qwidget.reports.estimate import estimate
from qwidget.sites.experts import FEW_TOKENS
from qwidget.sites.layout import Origin, Site
from qwidget.study.study import Study

EXPONENTS = (0.5, 0.8)
_RANGE_SHARES = (1.3, 0.8, 0.62, 0.48, 0.35, 0.22, 0.12, 0.05)
_CLEARLY = 10 ** (-0.5 / 10)  # an estimate must fall this far to speak for a change, or rise as far to speak against

Edits = tuple[Edit, ...]


class Skip(NamedTuple):
    op_name: str
    method: str
    reason: str


class Scope(NamedTuple):
    """Where a method works: on `sites`, from `plan`. It notes in `skipped` what it has to leave out."""

    study: Study
    plan: Plan
    sites: Sequence[Site]
    outputs: Sequence[str]
    skipped: dict[Skip, None]

    def layers(self, method: str, choice: str) -> Iterator[Site]:
        """The weights that can take the choice, and for which the user has not made it."""
        fitter = self.study.fitter
        assert fitter is not None
        for site in self.sites:
            if is_chosen(self.plan, site, [choice]):
                if choice not in self.plan.edits[site].repairs:
                    self.skipped[Skip(site.name, method, "the recipe rules it out")] = None
            elif site.is_weight:
                if obstacle := self.too_few_tokens(site) or fitter.obstacle(site, choice):
                    self.skipped[Skip(site.name, method, obstacle)] = None
                else:
                    yield site

    def too_few_tokens(self, site: Site) -> str | None:
        tokens = self.study.description.expert_tokens.get(site.op.expert or "", FEW_TOKENS)
        return f"calibration sent its expert only {tokens} token{'s' * (tokens != 1)}" if tokens < FEW_TOKENS else None

    def harms(self, cells: dict[Site, list[Setting]]) -> Job[dict[Site, np.ndarray]]:
        """The estimated loss under each setting of each site; NaN where gradients cannot tell."""
        study = self.study

        def loss(setting: Setting) -> float:
            if not setting.quantizers:
                return 0.0
            score = study.estimates.get(setting.key)
            is_known = score is not None and score.has([study.objective.loss])
            return float(study.loss(score, self.outputs).sum()) if score and is_known else np.nan

        lacking = {site: found for site, row in cells.items() if (found := [s for s in row if np.isnan(loss(s))])}
        yield from part_of(study.fit_weights(each for row in lacking.values() for each in row), 0, 2)
        yield from part_of(estimate(study, lacking, self.outputs), 1, 2)
        return {site: np.array([loss(setting) for setting in row]) for site, row in cells.items()}


def is_chosen(plan: Plan, site: Site, choices: Collection[str]) -> bool:
    return site in plan.edits and not plan.edits[site].changes.keys().isdisjoint(choices)


def _rescale(scope: Scope) -> Job[list[Edits]]:
    """For each group of layers, the exponent under which the sites that it reaches do the least harm.

    Where only weights are quantized, a milder rescaling is proposed too. It is often the better one once GPTQ follows.
    """
    study, plan = scope.study, scope.plan
    free = set(scope.layers("rescale", "rescale"))
    reached: dict[Site, list[Site]] = {}
    for group in dict.fromkeys(plan.fits.group(site) for site in scope.sites if site in free):
        assert group is not None
        readers, sites = ([plan.layout.by_id[each] for each in dict.fromkeys(ids)] for ids in group)
        if own := next((site for site in sites if is_chosen(plan, site, ("range", "scale"))), None):
            scope.skipped[Skip(readers[0].name, "rescale", f"the {own.stub} of {own.name} has a range of its own")] = (
                None
            )
        elif free.issuperset(readers) and any(plan.dtype(site) != FP32 for site in sites):
            reached[readers[0]] = sites
    if not reached:
        return []
    uniform = [tuple(Edit(*first.id, rescale=exponent) for first in reached) for exponent in EXPONENTS]
    plans = [plan, *map(plan.with_edits, uniform)]
    yield from part_of(study.fit(*plans), 1, 10, 2)
    cells = {site: [each.alone([site]) for each in plans] for sites in reached.values() for site in sites}
    harms = yield from part_of(scope.harms(cells), 3, 10, 7)
    totals = {first: np.sum([harms[site] for site in sites], 0) for first, sites in reached.items()}
    mild = {
        first: Edit(*first.id, rescale=RMS)
        for first, sites in reached.items()
        if all(site.is_weight or plan.dtype(site) == FP32 for site in sites)
    }
    if any(np.isnan(each).any() for each in totals.values()):
        return [*uniform, tuple(mild.values())]
    picks = {
        first: Edit(*first.id, rescale=EXPONENTS[best - 1])
        for first, each in totals.items()
        if each[best := int(each.argmin())] < _CLEARLY * each[0]
    }
    return [tuple(picks.values()), tuple((picks | mild).values())]


def roundings(plan: Plan, site: Site) -> list[str]:
    """The search for clipping is not always better, since a narrow range leaves GPTQ less room to correct in."""
    return [GPTQ, GPTQ_CLIP] if plan.scheme(site).has_integer_groups else [GPTQ]


def _layer_repair(
    method: str, choice: str, values: Callable[[Plan, Site], Sequence[Any]]
) -> Callable[[Scope], Job[list[Edits]]]:
    def propose(scope: Scope) -> Job[list[Edits]]:
        """Each layer's best value where its estimated harm does not grow; and the first or the last value for all."""
        plan = scope.plan
        edits = {
            site: [Edit(*site.id, **{choice: value}) for value in values(plan, site)]
            for site in scope.layers(method, choice)
            if plan.dtype(site).scaled and plan.dtype(site).bits < 16
        }
        cells = {site: [plan.alone_after(site, edit) for edit in (None, *row)] for site, row in edits.items()}
        harms = yield from scope.harms(cells)
        best = {site: int(harms[site][1:].argmin()) for site in edits}
        harmless = [edits[site][at] for site, at in best.items() if not harms[site][at + 1] * _CLEARLY > harms[site][0]]
        return [tuple(harmless), *(tuple(row[at] for row in edits.values()) for at in (0, -1))]

    return propose


def _ranges(scope: Scope) -> Job[list[Edits]]:
    """For each activation, the range that does the least harm at the outputs, as gradients through its readers tell.

    A gradient knows little of a large change, so the range of least squared error is proposed too: as a floor under
    the picks, for the sites where the estimates tell no clear gain, and for every site.
    """
    plan = scope.plan
    options = {
        site: list(_range_options(plan, site, window(scope.study.graph, site, {})))
        for site in scope.sites
        if not scope.too_few_tokens(site)
        if site.observes and not is_chosen(plan, site, RANGE_CHOICES) and (grid := plan.grid(site))
        if grid.dtype.scaled and grid.dtype.bits < 16 and site.origin is not Origin.KERNEL
    }
    # Joint layers have one input scale, so they get the same options, and their harms are added up.
    joint = {site: plan.layout.joint[site] if plan.backend.joint_layers else [site] for site in options}
    counts = {site: {len(options.get(each, ())) for each in joint[site]} for site in options}
    options = {site: row for site, row in options.items() if row and counts[site] == {len(row)}}
    cells = {site: [plan.alone_after(site, edit) for edit in (None, *row)] for site, row in options.items()}
    harms = yield from scope.harms(cells)

    def picks(is_allowed: Callable[[Site, Edit], bool]) -> Iterator[Edit]:
        for site, row in options.items():
            now, *others = np.sum([harms[each] for each in joint[site]], 0)
            harm, edit = min(
                ((harm, edit) for harm, edit in zip(others, row, strict=True) if is_allowed(site, edit)),
                key=lambda pair: pair[0],
            )
            if harm < _CLEARLY * now:
                yield edit

    def reach(site: Site, edit: Edit) -> float:
        return max(map(abs, edit.range or plan.observed_range(site, Observer("mse"))))

    by_mse = tuple(row[0] for row in options.values())
    cautious = tuple(picks(lambda site, edit: reach(site, edit) >= reach(site, options[site][0])))
    free = tuple(picks(lambda *_: True))
    return [free, cautious, tuple({edit.site: edit for edit in (*by_mse, *free)}.values()), by_mse]


def _range_options(plan: Plan, site: Site, felt: Window | None) -> Iterator[Edit]:
    """The range of least squared error comes first.

    Where the readers ignore all beyond a window, gradients are zero there, and would not object to a cut into it.
    """
    seen = plan.statistics(site)
    low, high = seen.range
    if low == high:
        return
    yield Edit(*site.id, observer=Observer("mse"))
    if known := mask_range(plan.layout, site, seen) or (felt and useful_range(plan, site, seen, felt)):
        yield Edit(*site.id, range=known)
        return
    for share in _RANGE_SHARES:
        peak = share * max(-low, high)
        ends = (low * share, high * share) if share > 1 else (max(low, -peak), min(high, peak))
        if (found := outward(*ends))[1] - found[0] > 1e-30:
            yield Edit(*site.id, range=found)


METHODS: dict[str, Callable[[Scope], Job[list[Edits]]]] = {
    "rescale": _rescale,
    "gptq": _layer_repair("gptq", "rounding", roundings),
    "bias": _layer_repair("bias", "correct_bias", lambda *_: [True]),
    "ranges": _ranges,
}
"""Each gives its proposals, to be judged on the whole model. They run in this order: a later fit suits an earlier."""


def parse_methods(methods: object) -> list[str]:
    names = [str(each).strip().lower() for each in several(methods)]
    for name in names:
        if name not in METHODS:
            raise unknown("repair method", name, METHODS)
    if methods is not None and not names:
        raise QwidgetError(f"methods is empty. Name some of {', '.join(METHODS)}, or leave it out for all.")
    return [name for name in METHODS if not names or name in names]
