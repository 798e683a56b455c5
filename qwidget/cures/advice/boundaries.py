"""Rules about what goes into the model and what comes out."""

import math
from collections.abc import Iterator

import numpy as np

from qwidget.cures import ranges
from qwidget.cures.advice.candidates import ORDINARY_DB, Candidate, Evidence, Fix, Severity
from qwidget.cures.advice.fixes import finer_dtypes
from qwidget.cures.advice.wording import called, listing, number, percent, span
from qwidget.cures.clashes import has_own_range
from qwidget.numerics.grid import Grid
from qwidget.numerics.statistics import Statistics
from qwidget.ops import kinds
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.reports import patterns
from qwidget.sites.layout import Layout, Op, Site

_OUTSIDE = 0.05  # the share of evaluation values beyond all that calibration saw
_BEYOND_CHANCE = 20
_TOO_WIDE = 8.0
_FEW = 8
_MANY_INPUTS = 8
_LARGEST_LOGIT = 64.0
_HARMLESS_LOGIT_STEP = 0.02  # it moves no probability by more than 1%


def calibration_mismatch(evidence: Evidence) -> Iterator[Candidate]:
    plan, entries = evidence.plan, _entries(evidence.plan.layout)
    calibrated = {
        site: (seen, known)
        for site, _, seen in evidence.activations()
        if (known := ranges.calibrated(plan, site)) and _has_calibrated_range(plan, site)
    }
    found = {site: text for site, pair in calibrated.items() if site in entries and (text := _mismatch(site, *pair))}
    if not found:
        return
    edits = tuple(
        Edit(*site.id, range=ranges.mask_range(plan.layout, site, seen) or ranges.outward(*seen.range))
        for site, (seen, _) in calibrated.items()
        if any(seen.range)
    )
    taken = "the range of 1 activation" if len(edits) == 1 else f"the ranges of {len(edits)} activations"
    fix = Fix(
        "Calibrate on real data, prepared as the evaluation data is. "
        f"Until then, this edit takes {taken} from the evaluation data itself.",
        edits,
    )
    yield Candidate.at(
        next(iter(found)),
        "calibration_mismatch",
        " ".join(list(found.values())[:2]),
        [fix],
        sites=list(calibrated),
        below_db=ORDINARY_DB,
        explains=("clipping", "one_signed_input", "output_precision"),
    )


def _has_calibrated_range(plan: Plan, site: Site) -> bool:
    return site.own_grid is None and not plan.is_given(site) and not has_own_range(plan, site)


def zero_input(evidence: Evidence) -> Iterator[Candidate]:
    plan = evidence.plan
    found: dict[Op, tuple[Site, Grid]] = {}
    for site in evidence.sites():
        grid = None if site.is_weight or not _has_calibrated_range(plan, site) else plan.grid(site)
        known = ranges.calibrated(plan, site) if grid and grid.dtype.scaled else None
        is_zero = known and known.low == known.high == 0 and not known.non_finite
        if grid and is_zero and (source := _input_behind(evidence, site)):
            found.setdefault(source, (site, grid))
    for count, (source, (site, grid)) in enumerate(list(found.items())[:_MANY_INPUTS], 1):
        text = (
            f"{source.name} was zero throughout calibration, so the grid of {called(site)} covers only "
            f"{span(grid.low.min(), grid.high.max())}. It will crush any real value, such as a recurrent state."
        )
        if count == _MANY_INPUTS and (others := [each.name for each in found][count:]):
            text += f" The same holds for {listing(others)}."
        fix = Fix(
            "Calibrate with real values of this input: for a state, those that the model returned a step earlier."
        )
        yield Candidate.at(site, "zero_input", text, [fix], severity=Severity.UNSIMULATED)


def _input_behind(evidence: Evidence, site: Site) -> Op | None:
    """The model input whose values, moved at most, the site quantizes."""
    layout, graph = evidence.plan.layout, evidence.study.graph
    op: Op | None = site.op
    if not site.port.is_result:
        source = graph.source(site.port.key, site.port.position)
        op = layout.op_named.get(graph.names.get(source.key, "")) if source else None
        while op is not None and op.moves and op.sources:
            op = layout.op_named[op.sources[0]]
    return op if op is not None and op.op_type == kinds.INPUT else None


def one_signed_input(evidence: Evidence) -> Iterator[Candidate]:
    entries = _entries(evidence.plan.layout)
    for site, grid, seen in evidence.activations():
        low, high = seen.range
        is_input = site.op.op_type == kinds.INPUT or (site.stub == "input" and site in entries)
        if not (is_input and patterns.wastes_a_sign(grid, low, high) and seen.bins.size > 2):  # not a flag
            continue
        known = (ranges.calibrated(evidence.plan, site) or seen).range
        if known[0] * known[1] < 0:
            continue
        text = (
            f"The values of {called(site)} span {span(low, high)}, all of one sign, and its symmetric grid covers "
            f"{span(grid.low.min(), grid.high.max())}: half of the codes are never used."
        )
        centre = f"it: subtract {number((low + high) / 2)} beforehand, and fold that into the first layer."
        fixes = [Fix(f"Give {called(site)} an affine grid. Or centre {centre}", (Edit(*site.id, symmetric=False),))]
        yield Candidate.at(
            site, "one_signed_input", text, fixes, severity=Severity.BLEMISH, otherwise=Fix(f"Centre {centre}")
        )


def output_precision(evidence: Evidence) -> Iterator[Candidate]:
    layout = evidence.plan.layout
    for site, grid, seen in evidence.activations():
        output = patterns.coarse_output(layout, site, grid)
        if output is None or not grid.dtype.is_integer or seen.low == seen.high:
            continue
        step = float(grid.scale.max())
        if not _is_regression(site, seen, step, output.is_logits):
            continue
        text = (
            f"Output {output.name} comes straight from the {site.op.op_type} {site.name}, rounded to steps of "
            f"{number(step)}. Its values span {span(*seen.range)}, so it can take only "
            f"{math.ceil((seen.high - seen.low) / step)} different ones."
        )
        fixes = [
            fix._replace(text=f"{fix.text} A high-precision output costs next to nothing: no layer reads it.")
            if not layout.readers[site.op.name]
            else fix
            for fix in finer_dtypes(evidence.plan, [site])
        ]
        yield Candidate.at(site, "output_precision", text, fixes, part="round", severity=Severity.BLEMISH)


def _is_regression(site: Site, seen: Statistics, step: float, may_be_logits: bool) -> bool:
    """8 bits are plenty for logits and feature maps, but not for a few numbers that are the answer itself."""
    if site.elements == 1 or (site.elements <= _FEW and max(map(abs, seen.range)) > _LARGEST_LOGIT):
        return True
    is_off_centre = _deviation(seen) < _FEW * step
    return is_off_centre and not (may_be_logits and step < _HARMLESS_LOGIT_STEP)


def _mismatch(site: Site, seen: Statistics, known: Statistics) -> str | None:
    below, up_to = seen.share_below(np.array([np.nextafter(known.low, -np.inf), np.nextafter(known.high, np.inf)]))
    outside = float(below + 1 - up_to)
    text = f"In calibration {called(site)} spanned {span(*known.range)}, but in evaluation {span(*seen.range)}"
    ratio = known.quantile(0.9, magnitude=True) / (max(map(abs, seen.range)) or math.inf)
    if ratio >= _TOO_WIDE:
        return f"{text}: the calibration values are about {ratio:.0f} times too large."
    if outside >= max(_OUTSIDE, min(_BEYOND_CHANCE / max(known.counts.sum(), 1), 0.5)):
        return f"{text}: {percent(outside)} of the real values lie beyond all that calibration saw."
    return None


def _entries(layout: Layout) -> set[Site]:
    """The activation sites that have no other one before them."""
    entries: set[Site] = set()
    covered: set[str] = set()
    for op in layout.ops:
        own = [site for site in layout.sites_of[op] if not site.is_weight]
        if covered.isdisjoint(op.sources):
            entries.update(own)
        if own or not covered.isdisjoint(op.sources):
            covered.add(op.name)
    return entries


def _deviation(seen: Statistics) -> float:
    left, right, counts = seen.histogram()
    values = (left + right) / 2
    return math.sqrt(np.average((values - np.average(values, weights=counts)) ** 2, weights=counts))
