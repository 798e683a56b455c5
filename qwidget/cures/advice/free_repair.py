"""A repair at the worst site. It costs no bits, so it is worth telling of even where the model is healthy."""

import math
from collections.abc import Sequence

import numpy as np

from qwidget.cures.advice.candidates import Evidence, Fix
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.repairs import FITTED_ON_ITS_DATA, can_repair, cause_behind, repairs_for
from qwidget.cures.advice.wording import called, sentence
from qwidget.cures.harm import Meter, gain
from qwidget.cures.repair.holdout import held_out
from qwidget.jobs import Job, part_of
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

FREE_GAIN_DB = 6.0
_AUDIBLE = 1e-12  # a smaller loss is float32's own
_MENDED_DB = 3.0


def free_repair(meter: Meter, evidence: Evidence, findings: Sequence[Finding]) -> Job[list[Finding]]:
    """The best repair of the worst site, if it gains 6 dB there and no other finding mends that site for free."""
    study, plan = meter.study, evidence.plan
    sites = [site for site in plan.setting.quantizers if plan.layout.tied[site][0] is site and evidence.concerns(site)]
    if not sites or not can_repair(meter) or study.fitter is None:
        return []
    before = yield from meter.measure(plan.setting)
    if not math.isfinite(before[at := int(before.argmin())]):
        return []
    harms = yield from part_of(meter.harms({site: [plan.alone([site])] for site in sites}), 0, 3)
    worst = max(sites, key=lambda site: harms[site][0][at])
    free = [each for each in findings if each.edits and not each.costs_bits]
    mended = {edit.site for each in free if each.gain_db >= _MENDED_DB for edit in each.edits}
    if harms[worst][0][at] < _AUDIBLE or worst.id in mended:
        return []
    yield from part_of(study.fitter.inputs.read_moments(), 1, 3, 0)
    gains: dict[Fix, float] = {}
    for fix in repairs_for(study, plan, [worst]):
        gains[fix] = float((yield from part_of(_gain_there(meter, plan, fix), 1, 3, 0))[at])
    fix = max(gains, key=gains.__getitem__, default=Fix(""))
    repaired = {edit.site for each in findings if each.is_repair for edit in each.edits}
    if not gains.get(fix, 0) >= FREE_GAIN_DB or any(edit.site in repaired for edit in fix.edits):
        return []
    whole = float(gain(before.min(), (yield from meter.measure(plan.with_edits(fix.edits).setting)).min()))
    if not whole > 0 or not (yield from part_of(_is_real(meter, plan, fix, at), 2, 3)):
        return []
    cause, blame = cause_behind(plan, fix)
    message = f"{sentence(called(worst))} is the worst site. {blame}"
    text = (
        f"{fix.text} That costs no bits, and gains {meter.gained(gains[fix])} there and {meter.gained(whole)} in all."
    )
    text += FITTED_ON_ITS_DATA * study.is_calibrated_on_its_data
    return [Finding(*worst.id, cause, message, text, whole, fix.edits).made_for(plan)]


def _gain_there(meter: Meter, plan: Plan, fix: Fix) -> Job[np.ndarray]:
    """With only the sites that the fix touches quantized. A rescaling moves error from some of them to others."""
    mended, by_id = plan.with_edits(fix.edits), plan.layout.by_id
    yield from meter.study.fit(mended)
    sites: dict[Site, None] = {}
    for edit in fix.edits:
        group = mended.fits.group(by_id[edit.site]) if edit.rescale else None
        sites |= dict.fromkeys(by_id[each] for each in (group.sites if group else [edit.site]))
    before = yield from meter.measure(plan.alone(list(sites)))
    return gain(before, (yield from meter.measure(mended.alone(list(sites)))))


def _is_real(meter: Meter, plan: Plan, fix: Fix, at: int) -> Job[bool]:
    """GPTQ can fit a few samples closely, so its gain must show on data that it has not seen."""
    if not meter.study.is_calibrated_on_its_data or not any(edit.rounding for edit in fix.edits):
        return True
    other = yield from held_out(meter.study, plan)
    if other is None or not set(meter.outputs) <= set(other[1].layout.float_outputs):
        return False
    return bool(
        (yield from _gain_there(Meter(other[0], meter.outputs, meter.objective), other[1], fix))[at] >= FREE_GAIN_DB
    )
