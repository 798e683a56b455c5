"""The fixes that rules share, and the limits that the backend's target puts on any fix."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from qwidget.cures.advice.candidates import Candidate, Fix
from qwidget.cures.advice.wording import called, listing, named, span
from qwidget.cures.choices import can_offer, listed_dtypes, more_scales, regrids
from qwidget.cures.kernels import promotion
from qwidget.cures.levels import to_8_bits, used_bits
from qwidget.numerics.dtypes import FP32, QINT8, QINT16
from qwidget.recipes.edit import Edit
from qwidget.recipes.partners import with_partners
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

_WORDS = {
    "per_channel": "a scale per channel",
    "symmetric": "an affine grid",
    "observer": "the mse observer",
    "group_size": "groups of {}",
    "dynamic": "a dynamic range per {}",
}


def same_dtype(plan: Plan, sites: Sequence[Site]) -> list[Fix]:
    """A fix for each kind of change that keeps the dtypes, at those of the sites that can take it."""
    edits: dict[str, dict[Site, Edit]] = {}
    for site in sites:
        for change in (*regrids(plan, site), *more_scales(plan, site)):
            words = " and ".join(_WORDS[name].format(value) for name, value in change.items())
            words = words.replace("channel", "head") if site.cache else words
            edits.setdefault(words, {})[site] = Edit(*site.id, **change)
    return [
        Fix(f"Give {listing([called(site) for site in each])} {words}.", tuple(each.values()))
        for words, each in edits.items()
    ]


def finer_dtypes(plan: Plan, sites: Sequence[Site], **changes: Any) -> list[Fix]:
    """The sites at each wider dtype that the target lists, or else at int8 and int16; and last in float."""
    lists = [each for site in sites if (each := listed_dtypes(plan, site)) is not None]
    ladder = {dtype: None for each in lists or [[QINT8, QINT16]] for dtype in each if dtype != FP32}
    fixes = []
    for dtype in sorted(ladder, key=lambda each: each.bits):
        if lower := [site for site in sites if used_bits(plan, site) < dtype.bits]:
            more = changes if dtype.scaled and not dtype.block else {}
            flips = (to_8_bits(plan, site) if dtype == QINT8 else Edit(*site.id, dtype=dtype.name) for site in lower)
            edits = tuple(flip.with_choices(Edit(*flip.site, **more)) for flip in flips)
            wider = f", with the range {span(*more['range'])}" if more.get("range") else ""
            names = listing([called(site) for site in lower])
            fixes.append(Fix(f"Raise {names} to {dtype.name.removeprefix('q')}{wider}.", edits))
    edits = tuple(Edit(*site.id, dtype=FP32.name) for site in sites)
    return [*fixes, Fix(f"Keep {listing([called(site) for site in sites])} in float.", edits)]


def runnable(plan: Plan, fixes: Sequence[Fix]) -> list[Fix]:
    """Those that the target can run. Where it has no kernel for half an op in float, they take the whole op there."""
    by_id, found = plan.layout.by_id, []
    for fix in (_for_partners_too(plan, fix) for fix in fixes):
        if not all(can_offer(plan, by_id[edit.site], edit) for edit in fix.edits):
            continue
        if fix.edits and all(edit.dtype == FP32.name for edit in fix.edits):
            ops, sites = promotion(plan, (by_id[edit.site] for edit in fix.edits))
            if ops:
                more = (
                    f" On this target, {listing([named(op) for op in ops])} then run{'s' * (len(ops) == 1)} in float."
                )
                fix = Fix(fix.text + more, tuple(Edit(*site.id, dtype=FP32.name) for site in sites))
        found.append(fix)
    return found


def _for_partners_too(plan: Plan, fix: Fix) -> Fix:
    edits = with_partners(plan, fix.edits)
    ops = {edit.op for edit in fix.edits}
    others = list(dict.fromkeys(edit.op for edit in edits if edit.op not in ops))
    more = f" The same goes for {listing(others)}, which must match in a checkpoint." if others else ""
    return fix._replace(text=fix.text + more, edits=tuple(edits))


def within_limits(plan: Plan, candidate: Candidate) -> Candidate:
    beyond = Fix(f"The {plan.backend.name} backend's target cannot run what would mend it. Change the model there.")
    return dataclasses.replace(candidate, fixes=runnable(plan, candidate.fixes) or [candidate.otherwise or beyond])
