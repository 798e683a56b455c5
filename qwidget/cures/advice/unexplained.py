"""Where to look when an output is poor and no pattern accounts for that."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from qwidget.cures.advice.candidates import ORDINARY_DB, Evidence, Fix
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.fixes import finer_dtypes, runnable, same_dtype
from qwidget.cures.advice.picks import index_change
from qwidget.cures.advice.wording import called, listing, percent, sentence
from qwidget.cures.harm import Meter, gain
from qwidget.cures.levels import raises_to_8_bits
from qwidget.jobs import Job, part_of
from qwidget.numerics import objectives
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import FLOAT
from qwidget.reports.doubts import RUINED
from qwidget.reports.sites import cost
from qwidget.simulation.scoring.scores import Caveat
from qwidget.sites.layout import Site
from qwidget.tape.replay import run_plainly

POOR_DB = 25.0
_POOR_LOSS_DB = 20.0  # a KL of 0.01
_HALF_DB = 3.0
_WORTH_DB = 1.0
_FEW, _PEER = 3, 0.2  # dominant sites: at most so many, each with this share of the worst one's error
_BULK = 0.8


def explain_the_rest(meter: Meter, evidence: Evidence, reached: np.ndarray) -> Job[list[Finding]]:
    """Findings for the poor outputs whose error no other finding halves; `reached` is the best that those give."""
    study, plan = evidence.study, evidence.plan
    levels = yield from meter.measure(plan.setting)
    poor = yield from poor_outputs(meter, plan)
    failure = next((each.text for each in study.caveats.of(plan.setting.key) if _is_own(each, "failure")), None)
    picks, explained = None, list[int]()
    if poor and failure is None:
        picks, explained = yield from part_of(index_change(meter, evidence, poor), 0, 3)
    found = [picks] if picks else []
    for at in poor:
        if at not in explained and gain(levels[at], reached[at]) < _HALF_DB:
            state = _state(meter, plan, at, levels[at], failure)
            found.append((yield from part_of(_by_sites(meter, evidence, at, levels, state), 1, 3, 2)))
            break
    return [each.made_for(plan) for each in found]


def poor_outputs(meter: Meter, plan: Plan) -> Job[list[int]]:
    """Their positions among the meter's outputs, the worst first."""
    levels = yield from meter.measure(plan.setting)
    sqnr = yield from Meter(meter.study, meter.outputs, objectives.SQNR).measure(plan.setting)
    return [int(at) for at in levels.argsort(kind="stable") if sqnr[at] < POOR_DB or levels[at] < _POOR_LOSS_DB]


def _is_own(caveat: Caveat, kind: str) -> bool:
    return caveat.kind == kind and not caveat.in_sweep


def _state(meter: Meter, plan: Plan, at: int, level: float, failure: str | None) -> str:
    """A sentence on how the output stands."""
    name = sentence(meter.name(at))
    if failure is not None:
        return f"The quantized model raises {failure.rstrip('.')}."
    if level > -math.inf:
        return f"{name} {meter.state(level)}."
    for each in meter.study.caveats.of(plan.setting.key):
        if _is_own(each, "shape") and each.text.startswith(f"output {meter.outputs[at]} "):
            return f"{sentence(each.text)}, so it has no number."
    return f"{name} has no finite {meter.objective.name}."


def _by_sites(meter: Meter, evidence: Evidence, at: int, levels: np.ndarray, state: str) -> Job[Finding]:
    plan, layout = evidence.plan, evidence.plan.layout
    sites = [site for site in plan.setting.quantizers if layout.tied[site][0] is site and evidence.concerns(site)]
    floor = (yield from _unquantized(meter))[at]
    if not sites or gain(levels[at], floor) < _HALF_DB:
        return _beyond_the_sites(meter, at, state, floor)
    cells = {site: [plan.alone([site])] for site in sites}
    # Gradients cannot tell what makes a model raise, or an output change its shape.
    found = yield from part_of(meter.harms(cells, exact=bool(levels[at] == -math.inf)), 0, 4, 3)
    harms = dict(sorted(((site, float(row[0][at])) for site, row in found.items()), key=lambda each: -each[1]))
    worst = max(harms.values())
    few = [site for site in list(harms)[:_FEW] if harms[site] >= _PEER * worst]
    others = sum(harms.values()) - sum(harms[site] for site in few)
    if others < sum(harms.values()) / 2:
        spared = {twin for site in few for twin in layout.tied[site]}
        without = (yield from meter.measure(plan.setting.where(lambda site: site not in spared)))[at]
        if gain(levels[at], without) >= _HALF_DB:
            return (yield from part_of(_dominant(meter, evidence, few, at, levels, state, without), 3, 4))
    return _spread(meter, harms, at, state)


def _unquantized(meter: Meter) -> Job[np.ndarray]:
    """The levels with every site in float. A model that cannot be replayed may not repeat itself, so it runs again."""
    study = meter.study
    if not study.fallbacks:
        return (yield from meter.measure(FLOAT))
    return (yield from meter.measure_run(lambda example: study.run_model(example, run_plainly)))


def _dominant(
    meter: Meter, evidence: Evidence, sites: Sequence[Site], at: int, levels: np.ndarray, state: str, without: float
) -> Job[Finding]:
    plan, is_one = evidence.plan, len(sites) == 1
    blame = "to blame" if levels[at] == -math.inf else "most of the error"
    verb = ("is" if is_one else "are") if levels[at] == -math.inf else "makes" if is_one else "make"
    text = (
        f"{state} {sentence(listing([called(site) for site in sites]))} {verb} {blame}: "
        f"with {'it' if is_one else 'them'} in float, {meter.name(at)} {meter.state(without)}."
    )
    tried: list[tuple[float, Fix, np.ndarray]] = []
    for fix in runnable(plan, [*same_dtype(plan, sites), *finer_dtypes(plan, sites)]):
        if fix.edits:
            mended = plan.with_edits(fix.edits)
            after = yield from meter.measure(mended.setting)
            if gain(levels[at], after[at]) >= _WORTH_DB:
                tried.append((cost(mended)["bits"], fix, after))
    if not tried:
        advice = "No edit that the backend can run was measured to help. Try repair(), or change the model there."
        return Finding(*sites[0].id, "dominant_site", text, advice, math.nan)
    enough = min(max(after[at] for _, _, after in tried) - _HALF_DB, ORDINARY_DB)
    for _, fix, after in tried:  # Narrower sites go no further than 8 bits if that halves the error.
        if raises_to_8_bits(fix.edits) and gain(levels[at], after[at]) >= _HALF_DB:
            enough = min(enough, after[at])
    _, fix, after = min((each for each in tried if each[2][at] >= enough), key=lambda each: each[0])
    text += f" The fix takes it to {meter.reading(after[at])}." * bool(
        levels[at] > levels.min() or after[at] > after.min()
    )
    return Finding(*sites[0].id, "dominant_site", text, fix.text, float(gain(levels.min(), after.min())), fix.edits)


def _spread(meter: Meter, harms: Mapping[Site, float], at: int, state: str) -> Finding:
    worst, losses = next(iter(harms)), np.array(list(harms.values()))
    if ruining := int((losses >= RUINED).sum()):
        who = f"{ruining} sites do that each alone, among them" if ruining > 1 else "One site does that alone:"
        text = f"{state} {who} {called(worst)}. No one to three sites in float are enough to mend it."
    elif losses.sum() > 0:
        count = int(np.searchsorted(losses.cumsum(), _BULK * losses.sum())) + 1
        text = (
            f"{state} No one to three sites account for that. Of the errors that the {len(losses)} sites cause alone, "
            f"{called(worst)} has the largest share, an estimated {percent(losses[0] / losses.sum())}, "
            f"and it takes {count} to make {_BULK:.0%}."
        )
    else:
        text = f"{state} No site changes {meter.name(at)} when it alone is quantized: only several together do."
    fix = "repair() lowers the error at the same bits, and tune() finds the cheapest set of sites to raise."
    return Finding(*worst.id, "spread", text, fix, math.nan)


def _beyond_the_sites(meter: Meter, at: int, state: str, floor: float) -> Finding:
    study = meter.study
    output = next(each for each in study.layout.outputs if each.name == meter.outputs[at])
    text = f"{state} With every site in float it {meter.state(floor)}, so the sites are not the main cause."
    fix = (
        "The model itself differs from its baseline: check that the two have the same weights, or train it further."
        if study.description.has_baseline
        else "The float model does not repeat its own answer. See summary(), and remove what is random or keeps state."
    )
    return Finding(output.op or output.name, "output", "spread", text, fix, math.nan)
