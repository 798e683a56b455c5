"""Rules about the values that an activation's grid has to hold."""

import math
from collections.abc import Iterator

import numpy as np

from qwidget.cures import ranges
from qwidget.cures.advice.candidates import ORDINARY_DB, Candidate, Evidence, Fix
from qwidget.cures.advice.fixes import finer_dtypes, same_dtype
from qwidget.cures.advice.wording import called, listing, named, not_by_int16, number, percent, span
from qwidget.cures.saturation import window
from qwidget.numerics.dtypes import QINT16
from qwidget.numerics.grid import Grid
from qwidget.numerics.statistics import Statistics
from qwidget.recipes.edit import Edit
from qwidget.reports import patterns

_SEVERE_DB = 18.0
_SLIGHT_DB = 42.0  # an observer that cuts too much does so at every site, and that adds up
_BEYOND_CHANCE = 20  # times as many values outside the range as a sample of that size leaves there
_CHANCE_SHARE = 0.01  # of the values; so many may be chance however large the sample
_STARVED = 8  # evaluation gives a site this many times the values that calibration gave it
_OUTLIER_CHANNEL = 16.0  # its peak over the median channel's
_LONG_TAIL = 30.0  # the peak over the median magnitude; about 7 for a Gaussian
_GROSS_WASTE = 8.0
_FAR_BEYOND = 1.5  # values that reach this many times as far as a given range show that it had too little data


def clipping(evidence: Evidence) -> Iterator[Candidate]:
    plan = evidence.plan
    for site, grid, seen in evidence.activations():
        count, total = evidence.survey.clipped.get(site, 0), int(seen.counts.sum())
        if not count or ranges.unmasked(plan.layout, site, seen):
            continue
        # Some values of any fresh sample lie beyond all that calibration saw. That alone is no fault.
        known = ranges.calibrated(plan, site)
        # Unless calibration hardly reached the site, as with an expert that got a token or two.
        known_values = 0 if known is None else int(known.counts.sum())
        is_starved = 0 < known_values < min(total / _STARVED, _BEYOND_CHANCE / _CHANCE_SHARE)
        is_chance = (
            known is not None
            and not is_starved
            and not patterns.clips(grid, known.low, known.high)
            and count / total < max(_BEYOND_CHANCE / max(known_values, 1), _CHANCE_SHARE)
        )
        wider = ranges.wider_range(plan, site, seen, grid.dtype)
        fixes = [
            Fix(
                f"Widen the range of {called(site)} to {span(*wider)}.{not_by_int16(plan, site)}",
                (Edit(*site.id, range=wider),),
            ),
            *finer_dtypes(plan, [site], range=ranges.wider_range(plan, site, seen, QINT16)),
        ]
        text = (
            f"{percent(count / total)} of the values of {called(site)} are clipped: they span {span(*seen.range)}, "
            f"and the grid covers {span(grid.low.min(), grid.high.max())}."
        )
        if is_starved and not plan.is_given(site):
            text += f" Calibration gave it only {known_values} values: calibrate on more data that reaches it."
        is_far = patterns.clips(grid, seen.low / _FAR_BEYOND, seen.high / _FAR_BEYOND)
        is_defect, below_db = plan.is_given(site) and is_far and not is_chance, _SEVERE_DB if is_chance else _SLIGHT_DB
        yield Candidate.at(site, "clipping", text, fixes, part="clip", below_db=below_db, is_defect=is_defect)


def outliers(evidence: Evidence) -> Iterator[Candidate]:
    plan = evidence.plan
    for site, grid, seen in evidence.activations():
        if not grid.dtype.is_integer or grid.axis is not None or ranges.unmasked(plan.layout, site, seen):
            continue
        peak = max(-seen.low, seen.high)
        typical, zeroed = _typical_and_zeroed(seen, grid)
        (channel, ratio), unit = _largest_channel(seen), "head" if site.cache else "channel"
        if ratio >= _OUTLIER_CHANNEL:
            blame = (
                f"{unit.title()} {channel} of {called(site)} reaches {number(peak)}, "
                f"which is {ratio:.0f} times the median {unit}"
            )
        elif peak >= _LONG_TAIL * typical > 0:
            where = "" if channel is None else f" (the largest is in {unit} {channel})"
            blame = f"A few large values stretch {called(site)} to {span(*seen.range)}{where}"
        else:
            continue
        text = (
            f"{blame}, while the median magnitude is {number(typical)}. "
            f"At a step of {number(float(grid.scale))}, about {percent(zeroed)} of the nonzero values round to zero."
        )
        wider = {"range": ranges.wider_range(plan, site, seen, QINT16)} if site in evidence.survey.clipped else {}
        # A channel that large can drown the output's SQNR as it drowns the site's, so it needs no low figure.
        below_db = math.inf if ratio >= _OUTLIER_CHANNEL and zeroed >= 0.1 else ORDINARY_DB
        fixes = [*(same_dtype(plan, [site]) if site.cache else ()), *finer_dtypes(plan, [site], **wider)]
        yield Candidate.at(site, "outliers", text, fixes, part="round", below_db=below_db)


def mask_constant(evidence: Evidence) -> Iterator[Candidate]:
    layout = evidence.plan.layout
    for site, grid, seen in evidence.activations():
        real, narrow = ranges.unmasked(layout, site, seen), ranges.mask_range(layout, site, seen)
        if real is None or narrow is None or real[0] == real[1]:  # a bare mask has nothing to lose
            continue
        if grid.low.min() > 2 * min(narrow[0], -narrow[1]):
            continue
        softmax = ranges.softmax_after(layout, site.op)
        assert softmax is not None
        step = f", and one step is {number(float(grid.scale.max()))}" * grid.dtype.is_integer
        text = (
            f"A mask of {number(seen.low)} sets the range of {called(site)}, on the way to {named(softmax)}. "
            f"The real scores span {span(*real)}{step}."
        )
        fix = (
            f"Set the range of {called(site)} to {span(*narrow)}: {ranges.MASK_DEPTH:g} below the lowest real score, "
            "since any tighter leaks attention to masked positions."
        )
        fixes = [Fix(fix, (Edit(*site.id, range=narrow),)), *finer_dtypes(evidence.plan, [site], range=narrow)]
        yield Candidate.at(site, "mask_constant", text, fixes)


def wasted_range(evidence: Evidence) -> Iterator[Candidate]:
    plan, graph = evidence.plan, evidence.study.graph
    for site, grid, seen in evidence.activations():
        felt = window(graph, site, evidence.survey.softmax_floors)
        narrow = ranges.useful_range(plan, site, seen, felt) if felt else None
        if felt is None or narrow is None or ranges.unmasked(plan.layout, site, seen):
            continue
        readers = [graph.names.get(key, key) for key in felt.readers]
        readers = [named(plan.layout.op_named[name]) if name in plan.layout.op_named else name for name in readers]
        low, high = float(grid.low), float(grid.high)
        beyond = [f"below {number(felt.low)}"] * (felt.low > low) + [f"above {number(felt.high)}"] * (felt.high < high)
        if not beyond or (felt.low <= seen.low and seen.high <= felt.high):
            continue
        text = (
            f"The grid of {called(site)} covers {span(low, high)} in steps of {number(float(grid.scale))}, "
            f"but {listing(readers)} can hardly tell values {' or '.join(beyond)} apart."
        )
        fix = Fix(f"Narrow the range of {called(site)} to {span(*narrow)}.", (Edit(*site.id, range=narrow),))
        is_gross = max(-low, high) >= _GROSS_WASTE * max(-narrow[0], narrow[1])
        below_db = _SLIGHT_DB if is_gross else ORDINARY_DB
        yield Candidate.at(site, "wasted_range", text, [fix], part="round", below_db=below_db)


def _typical_and_zeroed(seen: Statistics, grid: Grid) -> tuple[float, float]:
    """The median magnitude and the share that rounds to zero, both of the values that are not zero already."""
    magnitudes = seen.magnitudes()
    zeros, small = magnitudes.share_below(np.array([np.finfo(np.float32).tiny, float(grid.scale) / 2]))
    if zeros >= 1:
        return 0.0, 0.0
    return magnitudes.quantile((1 + zeros) / 2), float((small - zeros) / (1 - zeros))


def _largest_channel(seen: Statistics) -> tuple[int | None, float]:
    """The channel with the largest value, and its peak over that of the median live channel."""
    if seen.channel_range is None or len(seen.channel_range[0]) < 2:
        return None, 1.0
    peaks = np.abs(seen.channel_range).max(0)
    others = np.delete(peaks, peaks.argmax())
    return int(peaks.argmax()), float(peaks.max() / np.median(others[others > 0])) if others.any() else 1.0
