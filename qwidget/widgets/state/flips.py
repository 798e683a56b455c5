"""The edit that a click on a dtype makes."""

from qwidget.cures.levels import can_fill_8_bits, keeps_few_levels, to_8_bits
from qwidget.numerics.dtypes import QINT8, QUINT8
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.reports.given import given_back
from qwidget.sites.layout import Site

OWN = "own"
"""In place of a dtype: the one that each site starts with."""


def flip_edit(plan: Plan, site: Site, dtype: str) -> Edit:
    """`qint8` stands for the site's own 8-bit grid, signed or not, and with all its levels."""
    if dtype == QINT8.name and can_fill_8_bits(site):
        return to_8_bits(plan, site)
    is_own = dtype in (OWN, site.dtype.name) or (dtype == QINT8.name and site.dtype == QUINT8)
    if is_own and site.is_given and _is_at_most_flipped(plan, site):
        return given_back(site)
    return Edit(*site.id, dtype=site.dtype.name if is_own else dtype)


def _is_at_most_flipped(plan: Plan, site: Site) -> bool:
    """Then going back to another tool's dtype goes back to its codes, where any other edit would quantize anew."""
    return site not in plan.edits or plan.edits[site].changes.keys() <= {"dtype", "given"}


def pressed_dtype(plan: Plan, site: Site) -> str:
    """The dtype of the button that describes the site's grid."""
    dtype = plan.dtype(site)
    return (QUINT8 if dtype == QINT8 and keeps_few_levels(plan, site) else dtype).name
