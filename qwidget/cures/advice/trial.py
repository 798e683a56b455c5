"""Putting suspects on trial: do they harm an output, and which of their fixes cures them?"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from qwidget.backends.layout import Site
from qwidget.cures.advice.suspects import ORDINARY_DB, Fix, Suspect, Weight
from qwidget.cures.harm import harms, noise_at
from qwidget.jobs import Job, part_of
from qwidget.recipes.plan import Plan
from qwidget.reports.error import whole_model
from qwidget.simulation.study import Study

_SHARE_OF_ALL = 0.01  # a blemish causes at least this much of an output's error
_SHARE_OF_REST = 0.1  # a fault causes this much, next to the error of all sites that are not suspected
_POOR = 10 ** (-30 / 10)
_SHARE_OF_POOR = 0.08  # at an output that poor, a site with this share of the error is harmful too
_AUDIBLE = 1e-8  # noise over signal; no smaller harm is worth a word
_CURED = 10 ** (-28 / 10)
_ESTIMATE_SLACK = 2.0


@dataclass(frozen=True, eq=False)
class Culprit:
    suspect: Suspect
    fix: Fix
    harm: np.ndarray  # noise over signal at each output, with its sites alone quantized

    @property
    def is_serious(self) -> bool:
        """Whether it can mask other faults, or be masked by them."""
        return self.suspect.weight is not Weight.BLEMISH or _is_beyond_ordinary(self.harm)


def convict(study: Study, plan: Plan, suspects: Sequence[Suspect], outputs: Sequence[str]) -> Job[list[Culprit]]:
    """The suspects that matter, worst first, each with its fix. Of those at one site, one stays."""
    judged = [suspect for suspect in suspects if suspect.weight in (Weight.FAULT, Weight.BLEMISH)]
    whole = noise_at(study, (yield from part_of(whole_model(study, plan), 0, 2, 0)), outputs)
    matter = yield from part_of(_those_that_matter(study, plan, judged, outputs, whole), 0, 2)
    kept = _unexplained([suspect for suspect in suspects if suspect in matter or suspect not in judged], matter)
    culprits = []
    for done, suspect in enumerate(kept):
        culprit = yield from part_of(_cure(study, plan, suspect, outputs), len(kept) + done, 2 * len(kept))
        if suspect not in judged or _is_harmful(suspect, culprit.harm, whole):
            culprits.append(culprit)
    covered = {edit.site for each in culprits if each.suspect.weight is Weight.ALWAYS for edit in each.fix.edits}
    culprits = [
        each
        for each in culprits
        if each.suspect not in judged or not covered.issuperset(site.id for site in each.suspect.sites)
    ]
    return sorted(culprits, key=lambda culprit: -culprit.harm.max())


def _those_that_matter(
    study: Study, plan: Plan, suspects: Sequence[Suspect], outputs: Sequence[str], whole: np.ndarray
) -> Job[dict[Suspect, float]]:
    """Each with its largest harm, which may be an estimate."""
    if not suspects:
        return {}
    tied = plan.layout.tied
    parts = {twins[0]: ["both"] for twins in tied.values()}
    for suspect in suspects:
        for site in suspect.sites:
            if suspect.part not in parts[tied[site][0]]:
                parts[tied[site][0]].append(suspect.part)
    cells = {site: [plan.alone([site], part) for part in row] for site, row in parts.items()}  # type: ignore[arg-type]
    found = yield from harms(study, cells, outputs)

    def total(sites: Iterable[Site], part: str = "both") -> np.ndarray:
        firsts = dict.fromkeys(tied[site][0] for site in sites)
        return sum((found[site][parts[site].index(part)] for site in firsts), np.zeros(len(outputs)))

    harm = {suspect: total(suspect.sites, suspect.part) for suspect in suspects}
    harmful = [suspect for suspect in suspects if _is_harmful(suspect, harm[suspect] * _ESTIMATE_SLACK, whole)]
    faulty = {tied[site][0] for suspect in harmful if suspect.weight is Weight.FAULT for site in suspect.sites}
    bars = {
        Weight.FAULT: _SHARE_OF_REST * total(site for site in parts if site not in faulty),
        Weight.BLEMISH: _SHARE_OF_ALL * total(parts),
    }
    return {
        each: float(harm[each].max())
        for each in harmful
        if (harm[each] > bars[each.weight]).any()
        or (_is_beyond_ordinary(harm[each]) and (harm[each] > bars[Weight.FAULT]).any())
    }


def _is_beyond_ordinary(harm: np.ndarray) -> bool:
    return bool(harm.max() > 10 ** (-ORDINARY_DB / 10))


def _is_harmful(suspect: Suspect, harm: np.ndarray, whole: np.ndarray) -> bool:
    stands_out = suspect.below_db >= ORDINARY_DB and ((whole > _POOR) & (harm > _SHARE_OF_POOR * whole)).any()
    return bool(stands_out or harm.max() > max(10 ** (-suspect.below_db / 10), _AUDIBLE))


def _unexplained(suspects: Sequence[Suspect], harm: dict[Suspect, float]) -> list[Suspect]:
    """Rules come in order of precedence, but clipping and rounding at one site compete by their harm."""
    explained = {cause for suspect in suspects for cause in suspect.explains}
    at: dict[object, Suspect] = {}
    for suspect in (suspect for suspect in suspects if suspect.cause not in explained):
        is_apart = suspect.weight is Weight.UNSIMULATED or not suspect.fixes[0].edits
        first = at.setdefault(key := suspect if is_apart else (suspect.name, suspect.stub), suspect)
        if {first.part, suspect.part} == {"clip", "round"} and harm.get(suspect, 0) > harm.get(first, math.inf):
            at[key] = suspect
    return list(at.values())


def _cure(study: Study, plan: Plan, suspect: Suspect, outputs: Sequence[str]) -> Job[Culprit]:
    """The first fix that leaves its sites harmless; failing that, one that is clearly better than those before."""

    def harm_under(each: Plan, part: str = "both") -> Job[np.ndarray]:
        setting = each.alone(suspect.sites, part)  # type: ignore[arg-type]
        if len(suspect.sites) == 1:
            yield from study.measure_alone([setting])
        return noise_at(study, (yield from study.measure(setting)), outputs)

    harm = yield from harm_under(plan, suspect.part)
    best, least = suspect.fixes[0], math.inf
    for fix in suspect.fixes if len(suspect.fixes) > 1 else ():
        left = float((yield from harm_under(plan.with_edits(fix.edits))).max())
        if left < least / 2:
            best, least = fix, left
        if left <= _CURED and (left <= harm.max() / 2 or suspect.weight is Weight.ALWAYS):
            best = fix
            break
    return Culprit(suspect, best, harm)
