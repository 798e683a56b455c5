"""The edit that a click on a dtype makes."""

from qwidget.cures.levels import can_fill_8_bits, keeps_few_levels, to_8_bits
from qwidget.numerics.dtypes import QINT8, QUINT8
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

OWN = "own"
"""In place of a dtype: the one that each site starts with."""


def flip_edit(plan: Plan, site: Site, dtype: str) -> Edit:
    """`qint8` stands for the site's own 8-bit grid, signed or not, and with all its levels."""
    if dtype == QINT8.name and can_fill_8_bits(site):
        return to_8_bits(plan, site)
    is_own = dtype == OWN or (dtype == QINT8.name and site.dtype == QUINT8)
    return Edit(*site.id, dtype=site.dtype.name if is_own else dtype)


def pressed_dtype(plan: Plan, site: Site) -> str:
    """The dtype of the button that describes the site's grid."""
    dtype = plan.dtype(site)
    return (QUINT8 if dtype == QINT8 and keeps_few_levels(plan, site) else dtype).name
