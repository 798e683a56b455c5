"""Screening candidates: do they harm an output, and which of their fixes cures them?"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from qwidget.cures.advice.candidates import ORDINARY_DB, Candidate, Fix, Severity
from qwidget.cures.harm import Meter
from qwidget.cures.levels import raises_to_8_bits
from qwidget.jobs import Job, part_of
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

_SHARE_OF_ALL = 0.01  # a blemish causes at least this much of an output's error
_SHARE_OF_REST = 0.1  # a fault causes this much, next to the error of all sites that no rule names
_POOR = 10 ** (-30 / 10)
_SHARE_OF_POOR = 0.08  # at an output that poor, a site with this share of the error is harmful too
_AUDIBLE = 1e-8  # no smaller loss is worth a word
_CURED = 10 ** (-28 / 10)
_LEFT_AT_8_BITS = 0.1  # a narrower site goes no further than 8 bits if they leave only this share of its harm
_ESTIMATE_SLACK = 2.0


@dataclass(frozen=True, eq=False)
class Fault:
    candidate: Candidate
    fix: Fix
    harm: np.ndarray  # the loss at each output, with its sites alone quantized

    @property
    def is_serious(self) -> bool:
        """Whether it can mask other faults, or be masked by them."""
        return self.candidate.severity is not Severity.BLEMISH or _is_beyond_ordinary(self.harm)


def confirm(meter: Meter, plan: Plan, candidates: Sequence[Candidate]) -> Job[list[Fault]]:
    """The candidates that matter, worst first, each with its fix. Of those at one site, one stays."""
    judged = [candidate for candidate in candidates if candidate.severity in (Severity.FAULT, Severity.BLEMISH)]
    whole = meter.loss((yield from part_of(meter.study.measure(plan.setting, [meter.objective.loss]), 0, 2, 0)))
    matter = yield from part_of(_those_that_matter(meter, plan, judged, whole), 0, 2)
    kept = _unexplained(
        [candidate for candidate in candidates if candidate in matter or candidate not in judged], matter
    )
    faults = []
    for done, candidate in enumerate(kept):
        fault = yield from part_of(_cure(meter, plan, candidate), len(kept) + done, 2 * len(kept))
        if candidate not in judged or _is_harmful(candidate, fault.harm, whole):
            faults.append(fault)
    covered = {edit.site for each in faults if each.candidate.severity is Severity.ALWAYS for edit in each.fix.edits}
    faults = [
        each
        for each in faults
        if each.candidate not in judged or not covered.issuperset(site.id for site in each.candidate.sites)
    ]
    return sorted(faults, key=lambda fault: -fault.harm.max(initial=0))


def _those_that_matter(
    meter: Meter, plan: Plan, candidates: Sequence[Candidate], whole: np.ndarray
) -> Job[dict[Candidate, float]]:
    """Each with its largest harm, which may be an estimate."""
    if not candidates:
        return {}
    tied = plan.layout.tied
    parts = {twins[0]: ["both"] for twins in tied.values()}
    for candidate in candidates:
        for site in candidate.sites:
            if candidate.part not in parts[tied[site][0]]:
                parts[tied[site][0]].append(candidate.part)
    cells = {site: [plan.alone([site], part) for part in row] for site, row in parts.items()}  # type: ignore[arg-type]
    found = yield from meter.harms(cells)

    def total(sites: Iterable[Site], part: str = "both") -> np.ndarray:
        firsts = dict.fromkeys(tied[site][0] for site in sites)
        return sum((found[site][parts[site].index(part)] for site in firsts), np.zeros(len(meter.outputs)))

    harm = {candidate: total(candidate.sites, candidate.part) for candidate in candidates}
    harmful = [
        candidate
        for candidate in candidates
        if _is_harmful(candidate, harm[candidate] * _ESTIMATE_SLACK, whole)
        # Where rounding does more harm, the wider range that cures clipping would make things worse.
        and (candidate.cause != "clipping" or (2 * harm[candidate] > total(candidate.sites)).any())
    ]
    faulty = {
        tied[site][0] for candidate in harmful if candidate.severity is Severity.FAULT for site in candidate.sites
    }
    bars = {
        Severity.FAULT: _SHARE_OF_REST * total(site for site in parts if site not in faulty),
        Severity.BLEMISH: _SHARE_OF_ALL * total(parts),
    }
    return {
        each: float(harm[each].max(initial=0))
        for each in harmful
        if (harm[each] > bars[each.severity]).any()
        or (_is_beyond_ordinary(harm[each]) and (harm[each] > bars[Severity.FAULT]).any())
    }


def _is_beyond_ordinary(harm: np.ndarray) -> bool:
    return bool(harm.max(initial=0) > 10 ** (-ORDINARY_DB / 10))


def _is_harmful(candidate: Candidate, harm: np.ndarray, whole: np.ndarray) -> bool:
    stands_out = candidate.below_db >= ORDINARY_DB and ((whole > _POOR) & (harm > _SHARE_OF_POOR * whole)).any()
    return bool(stands_out or harm.max(initial=0) > max(10 ** (-candidate.below_db / 10), _AUDIBLE))


def _unexplained(candidates: Sequence[Candidate], harm: dict[Candidate, float]) -> list[Candidate]:
    """Rules come in order of precedence, but clipping and rounding at one site compete by their harm."""
    explained = {(cause, site.id) for each in candidates for cause in each.explains for site in each.sites}
    at: dict[object, Candidate] = {}
    for candidate in (each for each in candidates if (each.cause, (each.name, each.stub)) not in explained):
        is_apart = candidate.severity is Severity.UNSIMULATED or not candidate.fixes[0].edits
        first = at.setdefault(key := candidate if is_apart else (candidate.name, candidate.stub), candidate)
        if {first.part, candidate.part} == {"clip", "round"} and harm.get(candidate, 0) > harm.get(first, math.inf):
            at[key] = candidate
    return list(at.values())


def _cure(meter: Meter, plan: Plan, candidate: Candidate) -> Job[Fault]:
    """The first fix that leaves its sites harmless; failing that, one that is clearly better than those before."""

    def harm_under(each: Plan, part: str = "both") -> Job[np.ndarray]:
        setting = each.alone(candidate.sites, part)  # type: ignore[arg-type]
        if len(candidate.sites) == 1:
            yield from meter.study.measure_alone([setting], [meter.objective.loss], caches=meter.reads_caches)
        return meter.loss((yield from meter.study.measure(setting, [meter.objective.loss], caches=meter.reads_caches)))

    harm = yield from harm_under(plan, candidate.part)
    best, least = candidate.fixes[0], math.inf
    for fix in candidate.fixes if len(candidate.fixes) > 1 else ():
        left = float((yield from harm_under(plan.with_edits(fix.edits))).max(initial=0))
        if left < least / 2:
            best, least = fix, left
        is_enough = left <= _CURED or (raises_to_8_bits(fix.edits) and left <= _LEFT_AT_8_BITS * harm.max(initial=0))
        if is_enough and (left <= harm.max(initial=0) / 2 or candidate.severity is Severity.ALWAYS):
            best = fix
            break
    return Fault(candidate, best, harm)
