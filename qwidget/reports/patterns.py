"""Faults that show in a site's grid and the extremes of its values. The per-layer table and advice share them."""

import math

from qwidget.numerics.grid import Grid
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Layout, Output, Site


def clips(grid: Grid, low: float, high: float) -> bool:
    lowest, highest = grid.limits
    return grid.dtype.scaled and bool(low < lowest.min() or high > highest.max())


def wastes_a_sign(grid: Grid, low: float, high: float) -> bool:
    """Whether values of one sign lie on a symmetric grid."""
    if not grid.dtype.is_integer or not low < high or low * high < 0:
        return False
    return math.isclose(-grid.low.min(), grid.high.max(), rel_tol=0.2)


def output_on(layout: Layout, site: Site) -> Output | None:
    """The main output whose values lie on the site's grid."""
    outputs = (each for each in layout.outputs if each.is_float and each.is_main)
    return next((each for each in outputs if each.op and layout.op_named[each.op].grid == site.id), None)


def coarse_output(layout: Layout, site: Site, grid: Grid) -> Output | None:
    """The main output that comes straight from a conv, linear or matmul, at 8 bits or fewer."""
    return output_on(layout, site) if site.op.op_type in kinds.GEMMS and grid.dtype.bits <= 8 else None


def hints(plan: Plan, site: Site, grid: Grid, low: float, high: float) -> list[str]:
    """A sentence for each pattern that the site shows, whether or not it harms an output."""
    found = []
    if clips(grid, low, high):
        if plan.is_symmetric(site) or not grid.dtype.is_integer:
            scale = max(abs(low), abs(high)) / (grid.qmax - int(grid.zero_point.max()))
        else:
            scale = (max(high, 0) - min(low, 0)) / (grid.qmax - grid.qmin)
        found.append(
            f"Clipping: the float output exceeds the range. Set the scale to {scale:.7g}, or calibrate on wider data."
        )
    if site.op.op_type == kinds.INPUT and wastes_a_sign(grid, low, high):
        found.append("The input has one sign, so half of the symmetric grid is unused. Centre it on zero.")
    if coarse_output(plan.layout, site, grid):
        found.append(f"A model output comes from this {site.op.op_type}. Give it a high-precision output.")
    return found
