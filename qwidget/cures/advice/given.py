"""Rules about another tool's model: codes that are worse than the nearest, and a runtime that adds error of its own."""

import math
from collections.abc import Sequence

import numpy as np

from qwidget.cures.advice.candidates import Candidate, Evidence, Fix, Severity
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.fixes import runnable
from qwidget.cures.advice.symptoms import symptom
from qwidget.cures.advice.wording import called, named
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
_SUSPECT = 1.4  # an estimate that is this much worse gets measured; so much is enough if the values show a mistake
_NEGLIGIBLE = 5e-4  # of the loss of all given weights
_HELPS_DB = 0.25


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
    worse = [site for site, ratio in ratios.items() if ratio >= _SUSPECT]
    found = []
    for site in worse:
        with measuring(evidence.study.device):
            shown = symptom(evidence, site, worse)
        if not shown and not (ratios[site] >= _WORSE and (yield from part_of(_helps(meter, plan, site), 2, 2, 0))):
            continue
        is_ruined = measured[site][0].max() >= RUINED or math.isinf(ratios[site])
        by = "far" if is_ruined else f"{10 * math.log10(ratios[site]):.1f} dB"
        text = f"The given codes of {called(site)} do {by} more harm than nearest rounding in the same scheme would."
        fix = Fix(f"Quantize {called(site)} again from the float weight.", (anew(site),))
        severity = Severity.ALWAYS if shown else Severity.BLEMISH
        found.append(Candidate.at(site, "bad_codes", text + shown, [fix], severity=severity, is_defect=bool(shown)))
    return found


def _helps(meter: Meter, plan: Plan, site: Site) -> Job[bool]:
    """A tool that tunes whole blocks, as AutoRound does, lets one layer's error make up for another's."""
    before = yield from meter.measure(plan.setting)
    return bool(gain(before, (yield from meter.measure(plan.with_edits([anew(site)]).setting))).max() >= _HELPS_DB)


def _worst_ratio(theirs: np.ndarray, nearest: np.ndarray) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(theirs > nearest, theirs / nearest, 1).max())


def defects_first(findings: Sequence[Finding], candidates: Sequence[Candidate]) -> list[Finding]:
    """A tool's plain mistakes come before any other gain, and no repair that replaces its codes hides them."""
    defects = {(each.name, each.stub, each.cause) for each in candidates if each.is_defect}
    rows = {(each.op_name, each.fake_stub_type) for each in findings if each.cause == "bad_codes"}
    # Of two layers that were swapped, mending one alone can make things worse.
    helpful = {edit for each in findings if each.gain_db > 0 for edit in each.edits}

    def is_kept(each: Finding) -> bool:
        if each.cause == "bad_codes":
            return each.gain_db > 0 or not helpful >= set(each.edits)
        if each.cause == "non_finite":  # it would blame the layer's input
            return (each.op_name, "weight", "bad_codes") not in defects
        return (each.op_name, each.fake_stub_type) not in rows

    def mends_a_defect(each: Finding) -> bool:
        helps = each.cause == "bad_codes" or each.gain_db > 0
        return (each.op_name, each.fake_stub_type, each.cause) in defects and helps and not each.costs_bits

    return sorted(filter(is_kept, findings), key=lambda each: not mends_a_defect(each))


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
