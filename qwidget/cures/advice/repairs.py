"""Repairs in place of more bits, tried on the few sites that the findings name."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from qwidget.cures.advice.candidates import ORDINARY_DB, Fix
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.wording import listing, named, number
from qwidget.cures.harm import Meter, gain
from qwidget.cures.repair.holdout import held_out
from qwidget.cures.repair.methods import EXPONENTS, is_chosen, roundings
from qwidget.cures.repair.verdict import measure_losses
from qwidget.jobs import Job, part_of
from qwidget.numerics.dtypes import FP32
from qwidget.recipes.edit import GPTQ_CLIP, Edit
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site, SiteId
from qwidget.study.study import Study

FITTED_ON_ITS_DATA = " It is fitted on the data that measures it, so expect less on other data."
_CAUSES = ("outliers", "dominant_site", "channel_spread")  # those of rounding, which is what a repair lessens
_FINDINGS, _OPS = 3, 3
_NEAR_DB, _WORTH_DB = 3.0, 1.0
_OUTLIER_CHANNEL = 4.0  # its peak over the median channel's
_HOPS = 4  # from an activation to the layer that reads it
_HOPS_THROUGH_ATTENTION = 12


def prefer_repairs(meter: Meter, plan: Plan, findings: Sequence[Finding]) -> Job[list[Finding]]:
    """The findings, with a repair as the fix where that comes near a wider dtype, or where there was no fix."""
    study = meter.study
    if study.fitter is None or not can_repair(meter):
        return list(findings)
    tried = [each for each in findings if each.cause in _CAUSES and _needs_bits(plan, each)][:_FINDINGS]
    if tried:
        yield from part_of(study.fitter.inputs.read_moments(), 0, 1, 0)
    repaired = {}
    for done, finding in enumerate(tried):
        repaired[id(finding)] = yield from part_of(_repaired(meter, plan, finding), done, len(tried))
    return [repaired.get(id(each), each) for each in findings]


def can_repair(meter: Meter) -> bool:
    return bool(meter.outputs) and not meter.study.calibration_batches.refusal


def _needs_bits(plan: Plan, finding: Finding) -> bool:
    """Whether its fix is a wider dtype at a few ops. Layers that a server runs as one count as one."""
    ops = (plan.layout.by_id[edit.site].op for edit in finding.edits)
    return all(edit.dtype for edit in finding.edits) and len({op.joint or op for op in ops}) <= _OPS


def _repaired(meter: Meter, plan: Plan, finding: Finding) -> Job[Finding]:
    study, by_id = meter.study, plan.layout.by_id
    ids = [edit.site for edit in finding.edits] or [SiteId(finding.op_name, finding.fake_stub_type)]
    fixes = list(repairs_for(study, plan, [by_id[each] for each in ids if each in by_id]))
    if not fixes:
        return finding
    plans = [plan.with_edits(fix.edits) for fix in fixes]
    yield from part_of(study.fit(*plans), 0, 2)
    before, gains = (yield from meter.measure(plan.setting)), []
    for done, each in enumerate(plans):
        after = yield from part_of(meter.measure(each.setting), len(plans) + done, 2 * len(plans))
        gains.append(float(gain(before.min(), after.min())))
    best, fix = max(zip(gains, fixes, strict=True), key=lambda pair: pair[0])
    wider = finding.gain_db
    if all(edit.dtype == FP32.name for edit in finding.edits):  # nothing comes near float; being sound is enough
        wider = min(wider, ORDINARY_DB - before.min())
    if not best >= _WORTH_DB or best < wider - _NEAR_DB:
        return finding
    text = f"{fix.text} That gains {meter.gained(best)} and costs no bits"
    text += f"; a wider dtype would gain {meter.gained(finding.gain_db)}." if math.isfinite(finding.gain_db) else "."
    if study.is_calibrated_on_its_data:
        if any(edit.rounding for edit in fix.edits) and not (yield from _holds_out(meter, plan, fix)):
            return finding
        text += FITTED_ON_ITS_DATA
    message = finding.message.partition(" The fix takes ")[0]
    cause, blame = cause_behind(plan, fix)
    if finding.cause == "dominant_site" and cause == "outliers":  # no pattern sees them without a static grid
        finding, message = dataclasses.replace(finding, cause=cause), f"{message} {blame}"
    return dataclasses.replace(finding, message=message, fix=text, gain_db=best, edits=fix.edits).made_for(plan)


def repairs_for(study: Study, plan: Plan, sites: Sequence[Site]) -> Iterator[Fix]:
    fitter = study.fitter
    assert fitter is not None

    def is_open(site: Site, choice: str) -> bool:
        return not is_chosen(plan, site, [choice]) and not fitter.obstacle(site, choice)

    if layers := [each for each in sites if each.is_weight and plan.dtype(each).scaled and is_open(each, "rounding")]:
        names = listing([named(each) for each in layers])
        yield Fix(f"Round the weights of {names} with GPTQ.", tuple(Edit(*each.id, rounding="gptq") for each in layers))
        if any(GPTQ_CLIP in roundings(plan, each) for each in layers):
            edits = tuple(Edit(*each.id, rounding=roundings(plan, each)[-1]) for each in layers)
            yield Fix(f"Round the weights of {names} with GPTQ, under the best range for each group.", edits)
        if biased := [each for each in layers if is_open(each, "correct_bias")]:
            edits = tuple(Edit(*each.id, rounding="gptq", correct_bias=each in biased or None) for each in layers)
            yield Fix(f"Round the weights of {names} with GPTQ, and correct the bias.", edits)
    readers: dict[Site, None] = {}
    for site in sites:
        for layer in (each for each in _layers_after(plan, site) if is_open(each, "rescale")):
            group = plan.fits.group(layer)
            reached = [plan.layout.by_id[each] for each in group.sites] if group else []
            if site in reached and not any(is_chosen(plan, each, ("range", "scale")) for each in reached):
                readers[reached[0]] = None
    for exponent in EXPONENTS if readers else ():
        names = listing([named(each) for each in readers])
        text = f"Rescale the input channels of {names} by the exponent {exponent:g}, which evens them out."
        yield Fix(text, tuple(Edit(*each.id, rescale=exponent) for each in readers))


def _layers_after(plan: Plan, site: Site) -> Iterator[Site]:
    """The weights of the nearest layers that read the site's tensor, or the weight itself."""
    layout = plan.layout
    names = layout.readers[site.op.name] if site.stub == "output" else [site.op.name]
    for _ in range(_HOPS_THROUGH_ATTENTION if site.cache else _HOPS):
        weights = {name: [each for each in layout.sites_of[layout.op_named[name]] if each.is_weight] for name in names}
        yield from (each for found in weights.values() for each in found)
        names = [reader for name, found in weights.items() if not found for reader in layout.readers[name]]


def _holds_out(meter: Meter, plan: Plan, fix: Fix) -> Job[bool]:
    """Whether the fix, fitted on one half of the data, helps on the other."""
    other = yield from held_out(meter.study, plan)
    if other is None or not set(meter.outputs) <= set(other[1].layout.float_outputs):
        return False
    before = yield from measure_losses(*other, meter.outputs)
    return (yield from measure_losses(other[0], other[1].with_edits(fix.edits), meter.outputs)).beats(before)


def cause_behind(plan: Plan, fix: Fix) -> tuple[str, str]:
    """The cause that a repair mends, and a sentence on it."""
    layer = plan.layout.by_id[fix.edits[0].site]
    if not fix.edits[0].rescale:
        return "dominant_site", "Rounding each weight to the nearest code ignores how the layer's inputs go together."
    peaks = (plan.fits.moments or {})[layer.id].peak
    ratio = peaks.max() / np.median(peaks[peaks > 0])
    if ratio < _OUTLIER_CHANNEL:
        return "channel_spread", f"The input channels of {named(layer)} share scales, though they differ in size."
    return "outliers", (
        f"Channel {peaks.argmax()} of the input of {named(layer)} reaches {number(float(peaks.max()))}, "
        f"which is {ratio:.0f} times the median channel."
    )
