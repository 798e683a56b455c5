"""Ranges that suit a site better than the one it has."""

import numpy as np

from qwidget.cures.saturation import Window
from qwidget.numerics.dtypes import DType
from qwidget.numerics.observers import Range
from qwidget.numerics.statistics import Statistics
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Layout, Op, Site

MASK_DEPTH = 10.0  # a score this far below all others gets under 0.005% of the attention
_MASK_GAP = 10.0  # a mask lies this many times further from zero than any real score
_HOPS_TO_SOFTMAX = 8
_LARGEST = float(np.finfo(np.float32).max)


def calibrated(plan: Plan, site: Site) -> Statistics | None:
    """What calibration saw. A prepared model's own grids come without."""
    return plan.statistics(site) if site.observes else None


def wider_range(plan: Plan, site: Site, seen: Statistics, dtype: DType) -> Range:
    """All that calibration and evaluation saw.

    Where calibration fell short, unseen data will go further still, so there is room to spare: a little at 8 bits,
    and more on a grid so fine that room costs nothing.
    """
    known = (calibrated(plan, site) or Statistics()).range
    room = 1.5 if dtype.bits > 8 else 1.1
    low = seen.low * room if seen.low < min(known[0], 0) else min(known[0], 0)
    high = seen.high * room if seen.high > max(known[1], 0) else max(known[1], 0)
    return outward(low, high)


def useful_range(plan: Plan, site: Site, seen: Statistics, felt: Window) -> Range | None:
    """The part of the site's range that its readers tell apart, if a grid over that has at most half the step."""
    grid = plan.grid(site)
    if grid is None or not grid.dtype.is_integer or grid.axis is not None:
        return None
    low, high = wider_range(plan, site, seen, grid.dtype)
    low, high = outward(max(low, felt.low, float(grid.low)), min(high, felt.high, float(grid.high)))
    width = 2 * max(-low, high) if plan.is_symmetric(site) else high - low
    return (low, high) if 0 < width <= float(grid.high - grid.low) / 2 else None


def outward(low: float, high: float) -> Range:
    """The range to three digits, and no narrower, so that a recipe reads well."""

    def away(end: float) -> float:
        unit = 10 ** (np.floor(np.log10(abs(end))) - 2) if end else 1.0
        return float(np.clip(float(f"{np.sign(end) * np.ceil(abs(end) / unit) * unit:.3g}"), -_LARGEST, _LARGEST))

    return away(min(low, 0)), away(max(high, 0))


def unmasked(layout: Layout, site: Site, seen: Statistics) -> Range | None:
    """The range of the real scores, if the tensor also holds a mask on its way to a softmax."""
    if site.is_weight or seen.low > -5 * MASK_DEPTH or not seen.bins.size or not softmax_after(layout, site.op):
        return None
    left, right, _ = seen.histogram()
    reach = np.maximum(np.maximum(-left[1:], seen.high), MASK_DEPTH / 2)
    gaps = np.flatnonzero(-right[:-1] >= _MASK_GAP * reach)
    return (float(left[gaps[-1] + 1]), seen.high) if gaps.size else None


def mask_range(layout: Layout, site: Site, seen: Statistics) -> Range | None:
    """A range that cuts a mask short, but not so short that masked positions get attention."""
    real = unmasked(layout, site, seen)
    return real and outward(real[0] - MASK_DEPTH, max(real[1] * 1.1, 0))


def softmax_after(layout: Layout, op: Op) -> Op | None:
    """The softmax that the op's values reach through a few elementwise steps."""
    ops = [op]
    for _ in range(_HOPS_TO_SOFTMAX):
        names = dict.fromkeys(name for each in ops for name in layout.readers[each.name])
        ops = [layout.op_named[name] for name in names if layout.op_named[name].op_type not in kinds.GEMMS]
        if found := next((each for each in ops if each.op_type in kinds.EXPONENTIALS), None):
            return found
    return None
