"""From a plan to its findings: the rules in their order, and the steps that their candidates go through."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from qwidget.cures.advice import activations, boundaries, joined, structure, weights
from qwidget.cures.advice.backends import unsuited_backend
from qwidget.cures.advice.candidates import Candidate, Evidence
from qwidget.cures.advice.findings import Finding, chosen_outputs, known_advice, remember
from qwidget.cures.advice.fixes import within_limits
from qwidget.cures.advice.free_repair import free_repair
from qwidget.cures.advice.given import bad_codes, defects_first, runtime_gap
from qwidget.cures.advice.ranking import Ranking
from qwidget.cures.advice.repairs import prefer_repairs
from qwidget.cures.advice.screening import confirm
from qwidget.cures.advice.unexplained import explain_the_rest
from qwidget.cures.harm import Meter
from qwidget.cures.reach import feeding, given
from qwidget.cures.survey import survey
from qwidget.jobs import Job, Progress, part_of
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.replayer import RECIPE_RUN
from qwidget.study.study import Study

# Where several rules name one site, the more telling cause comes first.
RULES: tuple[Callable[[Evidence], Iterable[Candidate]], ...] = (
    structure.non_finite,
    boundaries.zero_input,
    boundaries.calibration_mismatch,
    activations.mask_constant,
    joined.mixed_range_concat,
    activations.clipping,
    activations.wasted_range,
    weights.weight_clipping,
    weights.channel_spread,
    boundaries.output_precision,
    activations.outliers,
    weights.weight_outliers,
    boundaries.one_signed_input,
    weights.bias_overflow,
    structure.unfused,
)


def first_findings(study: Study, plan: Plan, outputs: Any = None) -> Job[list[Finding]]:
    """Those that take only a run or two, and make the search among the sites needless."""
    yield from study.fit(plan)
    meter = Meter(study, given(study, chosen_outputs(study, outputs)), study.objective)
    return (yield from unsuited_backend(meter, plan))


def advice(study: Study, plan: Plan, outputs: Any = None) -> Job[list[Finding]]:
    """The findings at these outputs, best first. The task metric plays no part."""
    if (known := known_advice(study, plan, outputs)) is not None:
        return known
    chosen = chosen_outputs(study, outputs)
    meter = Meter(study, given(study, chosen), study.objective)
    yield from part_of(study.fit(plan), 0, 10, 0)
    yield from part_of(study.measure(plan.setting, [study.objective.loss], remember=RECIPE_RUN), 0, 10, 0)
    found = yield from part_of(survey(study, plan), 0, 10)
    is_narrowed = not set(chosen) >= set(plan.layout.main_outputs)
    evidence = Evidence(study, plan, found, feeding(study, chosen) if is_narrowed else frozenset(plan.layout.ops))
    if broken := [name for name in chosen if name in study.broken_outputs]:
        remember(study, plan, chosen, findings := [structure.broken_in_float(evidence, broken[0])])
        return findings
    miscoded = yield from part_of(bad_codes(meter, evidence), 1, 10, 0)
    candidates = [within_limits(plan, each) for each in miscoded]
    for rule in RULES:
        candidates += (within_limits(plan, each) for each in rule(evidence))
        yield Progress(1, 10)
    faults = yield from part_of(confirm(meter, plan, candidates), 1, 10, 6)
    ranking = Ranking(meter, plan)
    findings = yield from part_of(ranking.findings(faults), 7, 10, 2)
    rest = yield from part_of(explain_the_rest(meter, evidence, ranking.reached), 9, 10, 0.5)
    findings = yield from part_of(prefer_repairs(meter, plan, [*rest, *findings]), 9.5, 10, 0.2)
    findings += yield from part_of(free_repair(meter, evidence, findings), 9.7, 10, 0.2)
    findings = [*(yield from part_of(unsuited_backend(meter, plan), 9.9, 10, 0.1)), *findings]
    # A fault and its group can come to the same repair.
    findings = list(
        {(each.op_name, each.cause, each.edits) if each.edits else id(each): each for each in findings}.values()
    )
    findings.sort(key=lambda each: math.inf if math.isnan(each.gain_db) else -each.gain_db)
    findings = [*runtime_gap(study, plan, chosen), *defects_first(findings, candidates)]
    remember(study, plan, chosen, findings)
    return findings
