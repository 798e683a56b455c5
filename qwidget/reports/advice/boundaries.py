"""Rules about what goes into the model and what comes out."""

import math
from collections.abc import Iterator

import numpy as np

from qwidget.backends.layout import Layout, Site
from qwidget.graph import kinds
from qwidget.numerics.statistics import Statistics
from qwidget.reports.advice import ranges
from qwidget.reports.advice.suspects import (
    ORDINARY_DB,
    Evidence,
    Fix,
    Suspect,
    Weight,
    called,
    finer_dtypes,
    number,
    percent,
    span,
)
from qwidget.simulation.recipe import Edit

_OUTSIDE = 0.05  # the share of evaluation values beyond all that calibration saw
_BEYOND_CHANCE = 20
_TOO_WIDE = 8.0


def calibration_mismatch(evidence: Evidence) -> Iterator[Suspect]:
    plan, entries = evidence.plan, _entries(evidence.plan.layout)
    calibrated = {
        site: (seen, known)
        for site, _, seen in evidence.activations()
        if (known := ranges.calibrated(plan, site)) and site.preset is None and not _has_own_range(evidence, site)
    }
    found = {site: text for site, pair in calibrated.items() if site in entries and (text := _mismatch(site, *pair))}
    if not found:
        return
    edits = tuple(
        Edit(*site.id, range=ranges.mask_range(plan.layout, site, seen) or ranges.outward(*seen.range))
        for site, (seen, _) in calibrated.items()
        if any(seen.range)
    )
    fix = Fix(
        "Calibrate on real data, prepared as the evaluation data is. "
        f"Until then, this edit takes the ranges of {len(edits)} activations from the evaluation data itself.",
        edits,
    )
    yield Suspect.at(
        next(iter(found)),
        "calibration_mismatch",
        " ".join(list(found.values())[:2]),
        [fix],
        sites=list(found),
        below_db=ORDINARY_DB,
        explains=("clipping", "one_signed_input", "output_precision"),
    )


def one_signed_input(evidence: Evidence) -> Iterator[Suspect]:
    entries = _entries(evidence.plan.layout)
    for site, grid, seen in evidence.activations():
        low, high = seen.range
        is_symmetric = grid.dtype.is_integer and math.isclose(-grid.low.min(), grid.high.max(), rel_tol=0.2)
        is_input = site.op.op_type == "input" or (site.stub == "input" and site in entries)
        if not (is_input and is_symmetric and low * high >= 0 and seen.bins.size > 2):  # not a flag or a constant
            continue
        known = (ranges.calibrated(evidence.plan, site) or seen).range
        if known[0] * known[1] < 0:
            continue
        text = (
            f"The values of {called(site)} span {span(low, high)}, all of one sign, and its symmetric grid covers "
            f"{span(grid.low.min(), grid.high.max())}: half of the codes are never used."
        )
        centre = f" Or centre it: subtract {number((low + high) / 2)} beforehand, and fold that into the first layer."
        fixes = [Fix(f"Give {called(site)} an affine grid.{centre}", (Edit(*site.id, symmetric=False),))]
        yield Suspect.at(site, "one_signed_input", text, fixes, weight=Weight.BLEMISH)


def output_precision(evidence: Evidence) -> Iterator[Suspect]:
    layout = evidence.plan.layout
    outputs = {layout.op_named[output.op].grid: output for output in layout.outputs if output.op and output.is_main}
    for site, grid, seen in evidence.activations():
        output = outputs.get(site.id)
        if output is None or site.op.op_type not in kinds.GEMMS or grid.dtype.bits > 8 or seen.low == seen.high:
            continue
        step, spread = float(grid.scale.max()), _deviation(seen)
        # Rounding a logit to 8 bits is ordinary. A single number, or values far from zero, are a regression.
        is_scalar = site.elements == 1
        if not is_scalar and spread > 10 ** (ORDINARY_DB / 20) * step / math.sqrt(12) / 2:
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
        yield Suspect.at(site, "output_precision", text, fixes, part="round", weight=Weight.BLEMISH)


def _mismatch(site: Site, seen: Statistics, known: Statistics) -> str | None:
    below, up_to = seen.share_below(np.array([np.nextafter(known.low, -np.inf), np.nextafter(known.high, np.inf)]))
    outside = float(below + 1 - up_to)
    text = f"In calibration {called(site)} spanned {span(*known.range)}, but in evaluation {span(*seen.range)}"
    if outside >= max(_OUTSIDE, min(_BEYOND_CHANCE / max(known.counts.sum(), 1), 0.5)):
        return f"{text}: {percent(outside)} of the real values lie beyond all that calibration saw."
    ratio = known.quantile(0.9, magnitude=True) / (max(map(abs, seen.range)) or math.inf)
    return f"{text}: the calibration values are over {ratio:.0f} times too large." if ratio >= _TOO_WIDE else None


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


def _has_own_range(evidence: Evidence, site: Site) -> bool:
    edit = evidence.plan.edits.get(site)
    return edit is not None and (edit.scale is not None or edit.range is not None)
