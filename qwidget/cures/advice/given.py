"""Rules about another tool's model: codes that are worse than the nearest, and a runtime that adds error of its own."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qwidget.cures.advice.candidates import Candidate, Evidence, Fix, Severity
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.fixes import runnable
from qwidget.cures.advice.wording import called, named, number
from qwidget.cures.harm import Meter, gain
from qwidget.jobs import Job, part_of
from qwidget.model.environment import measuring
from qwidget.numerics.dtypes import FP32, QINT8
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.reports.doubts import RUINED
from qwidget.reports.given import anew
from qwidget.sites.given.source import CAUSES, GAP_DB
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_WORSE = 10 ** (GAP_DB / 10)
_SUSPECT = 1.4  # an estimate that is this much worse gets measured
_NEGLIGIBLE = 5e-4  # of the loss of all given weights
_HELPS_DB = 0.25
_ALIKE = 0.5  # a cosine
_OFF_SCALE = 1.2


def bad_codes(meter: Meter, evidence: Evidence) -> Job[list[Candidate]]:
    """They are judged at the outputs, since GPTQ makes a weight itself less accurate on purpose."""
    plan = evidence.plan
    sites = [s for s in evidence.sites() if s.is_weight and plan.is_given(s) and plan.layout.tied[s][0] is s]
    cells = {site: [plan.alone([site]), plan.alone_after(site, anew(site))] for site in sites}
    if not cells or not meter.outputs:
        return []
    estimated = yield from part_of(meter.harms(cells), 0, 2)
    floor = _NEGLIGIBLE * np.sum([nearest for _, nearest in estimated.values()], 0)
    suspects = [s for s, (theirs, nearest) in estimated.items() if (theirs > _SUSPECT * nearest + floor).any()]
    measured = yield from part_of(meter.harms({site: cells[site] for site in suspects}, exact=True), 1, 2)
    ratios = {site: _worst_ratio(*harms) for site, harms in measured.items()}
    bad = [site for site, ratio in ratios.items() if ratio >= _WORSE]
    found = []
    for site in bad:
        with measuring(evidence.study.device):
            symptom = _symptom(evidence, site, bad)
        if not symptom and not (yield from part_of(_helps(meter, plan, site), 2, 2, 0)):
            continue
        is_ruined = measured[site][0].max() >= RUINED or math.isinf(ratios[site])
        by = "far" if is_ruined else f"{10 * math.log10(ratios[site]):.1f} dB"
        text = f"The given codes of {called(site)} do {by} more harm than nearest rounding in the same scheme would."
        fix = Fix(f"Quantize {called(site)} again from the float weight.", (anew(site),))
        severity = Severity.ALWAYS if symptom else Severity.BLEMISH
        found.append(Candidate.at(site, "bad_codes", text + symptom, [fix], severity=severity))
    return found


def _helps(meter: Meter, plan: Plan, site: Site) -> Job[bool]:
    """A tool that tunes whole blocks, as AutoRound does, lets one layer's error make up for another's."""
    before = yield from meter.measure(plan.setting)
    return bool(gain(before, (yield from meter.measure(plan.with_edits([anew(site)]).setting))).max() >= _HELPS_DB)


def _worst_ratio(theirs: np.ndarray, nearest: np.ndarray) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(theirs > nearest, theirs / nearest, 1).max())


def _symptom(evidence: Evidence, site: Site, others: Sequence[Site]) -> str:
    """What the values themselves show, if that points to a cause."""
    quantizer, weight = evidence.plan.quantizer(site), evidence.weight(site)
    assert quantizer is not None
    stored = quantizer.deployed
    theirs = stored(weight).float()
    if not theirs.isfinite().all():
        return " Some of its values are not finite."
    if _cosine(weight, theirs) < _ALIKE:
        peers = (each for each in others if each is not site and each.shape == site.shape)
        twin = next((each for each in peers if _cosine(evidence.weight(each), theirs) >= _ALIKE), None)
        return f" They are those of {named(twin)}." if twin else " They have little in common with the float weight."
    slope = float((theirs * weight).sum() / weight.float().square().sum())
    if not 1 / _OFF_SCALE < slope < _OFF_SCALE:
        return f" Its values are about {number(slope)} times the float ones, as under a wrong scale."
    errors = stored.arranged(theirs - weight)
    steps = float((errors / stored.spread(stored.parameters(weight)[0], errors)).nan_to_num(0, 0, 0).mean())
    if stored.dtype.is_integer and abs(steps) > 0.5:
        return f" Its values are off by {abs(steps):.1f} steps on average, as under a wrong zero point."
    return ""


def _cosine(x: Tensor, y: Tensor) -> float:
    return float(torch.cosine_similarity(x.float().flatten(), y.flatten(), dim=0))


def defects_first(findings: Sequence[Finding], miscoded: Sequence[Candidate]) -> list[Finding]:
    """Codes that are plainly wrong come before a gain that costs bits, and no repair that replaces them hides that."""
    rows = {(each.op_name, each.fake_stub_type) for each in findings if each.cause == "bad_codes"}
    kept = [each for each in findings if each.cause == "bad_codes" or (each.op_name, each.fake_stub_type) not in rows]
    # Of two layers that were swapped, mending one alone can make things worse.
    helpful = {edit for each in kept if each.gain_db > 0 for edit in each.edits}
    kept = [each for each in kept if each.cause != "bad_codes" or each.gain_db > 0 or not helpful >= set(each.edits)]
    plain = {each.name for each in miscoded if each.severity is Severity.ALWAYS}
    return sorted(kept, key=lambda each: each.cause != "bad_codes" or each.op_name not in plain)


def runtime_gap(study: Study, plan: Plan, outputs: Sequence[str]) -> list[Finding]:
    """The simulation does not have this error, so it cannot measure what an edit would gain."""
    check = study.description.check
    if check is None or not check.has_gap or check.output not in outputs:
        return []
    real = f"is at {check.real_db:.1f} dB" if math.isfinite(check.real_db) else "has no finite error"
    text = (
        f"When it really runs, the quantized model {real} (output {check.output}, first batch), where its own "
        f"quantizers imply {check.simulated_db:.1f} dB. Its kernels add the rest, which no other number here includes."
    )
    cause = CAUSES.get(check.cause or "", "")
    advice = (
        "" if cause else "Look for a kernel that saturates, computes in a narrower dtype, or ignores its parameters."
    )
    op = plan.layout.op_named.get(check.op or "")
    if op is None:
        output = next(each for each in plan.layout.outputs if each.name == check.output)
        return [Finding(output.op or output.name, "output", "runtime_gap", text, advice or cause, math.nan)]
    text += f" The first op at which it falls short is {named(op)}. {cause}".rstrip()
    if check.cause == "saturation":
        wide = [s for s in plan.layout.sites if s.is_weight and s.op.products and plan.dtype(s) == QINT8]
        narrower = tuple(Edit(*site.id, dtype="qint7") for site in wide)
        words = "Quantize the 8-bit weights to 7 bits, as reduce_range does, or store them unsigned, as an export does."
        return [Finding(op.name, "weight", "runtime_gap", text, words, math.nan, narrower).made_for(plan)] * bool(wide)
    sites = [site for site in plan.layout.sites_of[op] if site.is_given]
    if sites and all(plan.dtype(site) == FP32 for site in sites):
        return []
    edits = tuple(Edit(*site.id, dtype=FP32.name) for site in sites)
    fix = next(iter(runnable(plan, [Fix(f"Keep {named(op)} in float, which spares it that kernel.", edits)])), None)
    if fix is None or not edits:
        return [Finding(op.name, "output", "runtime_gap", text, advice or f"Keep {named(op)} in float.", math.nan)]
    stub = next((site.stub for site in sites if site.is_weight), sites[0].stub)
    return [
        Finding(op.name, stub, "runtime_gap", text, f"{fix.text} {advice}".rstrip(), math.nan, fix.edits).made_for(plan)
    ]
