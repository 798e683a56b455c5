"""Sites that use fewer than 8 bits, and the edit that gives them all 8.

A prepared model may store 16 levels as `quint8`. Such a site has 4 bits to all intents, whatever its dtype says.
"""

from collections.abc import Sequence

from qwidget.numerics.dtypes import QINT8, QUINT8
from qwidget.recipes.edit import REPAIR_CHOICES, Edit
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site


def fewer_levels(site: Site) -> int | None:
    """How many codes a prepared model's quantizer uses, if that is at most half of its dtype's."""
    grid = site.own_grid
    if grid is None or not grid.dtype.is_integer:
        return None
    levels = int(grid.qmax - grid.qmin + 1)
    return levels if levels <= 2 ** (grid.dtype.bits - 1) else None


def can_fill_8_bits(site: Site) -> bool:
    """Whether the site was prepared with few of `quint8`'s codes, so that `qint8` can stand for all 256."""
    return site.dtype == QUINT8 and fewer_levels(site) is not None and not site.per_channel


def keeps_few_levels(plan: Plan, site: Site) -> bool:
    """Whether the site would still have its few levels as `qint8`. It does until its range is made anew."""
    if not can_fill_8_bits(site):
        return False
    edit = plan.edits.get(site) or Edit(*site.id)
    if edit.scale is not None:
        return edit.scale_dtype == QUINT8.name
    return edit.changes.keys() <= {"dtype", *REPAIR_CHOICES}


def used_bits(plan: Plan, site: Site) -> int:
    dtype, levels = plan.dtype(site), fewer_levels(site)
    has_few = can_fill_8_bits(site) and (dtype == QUINT8 or (dtype == QINT8 and keeps_few_levels(plan, site)))
    return (levels - 1).bit_length() if levels and has_few else dtype.bits


def to_8_bits(plan: Plan, site: Site) -> Edit:
    """`qint8` with all its levels, over the range that the site has."""
    if not keeps_few_levels(plan, site):
        return Edit(*site.id, dtype=QINT8.name)
    grid = plan.grid(site) if plan.dtype(site).is_integer and plan.dtype(site).bits == 8 else site.own_grid
    assert grid is not None
    return Edit(*site.id, dtype=QINT8.name, range=(float(grid.low), float(grid.high)))


def raises_to_8_bits(edits: Sequence[Edit]) -> bool:
    """Whether these edits of a fix take the usual next step from fewer bits, and go no further."""
    return bool(edits) and all(edit.dtype == QINT8.name for edit in edits)
