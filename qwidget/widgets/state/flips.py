"""The edit that a click on a dtype makes."""

from qwidget.numerics.dtypes import QINT8, QUINT8
from qwidget.recipes.edit import REPAIR_CHOICES, Edit
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site


def fewer_levels(site: Site) -> int | None:
    """How many codes a prepared model's quantizer uses, if that is at most half of its dtype's."""
    if site.preset is None or not site.preset.dtype.is_integer:
        return None
    levels = int(site.preset.qmax - site.preset.qmin + 1)
    return levels if levels <= 2 ** (site.preset.dtype.bits - 1) else None


def can_fill_8_bits(site: Site) -> bool:
    """Whether the site was prepared with few of `quint8`'s codes, so that `qint8` can stand for all 256."""
    return site.dtype == QUINT8 and fewer_levels(site) is not None and not site.per_channel


def flip_edit(plan: Plan, site: Site, dtype: str) -> Edit:
    """`qint8` stands for the site's own 8-bit grid, signed or not, and with all its levels."""
    if dtype != QINT8.name or site.dtype != QUINT8:
        return Edit(*site.id, dtype=dtype)
    if not can_fill_8_bits(site):
        return Edit(*site.id, dtype=QUINT8.name)
    if not _keeps_its_codes(plan, site):
        return Edit(*site.id, dtype=dtype)
    grid = plan.grid(site) if plan.dtype(site).is_integer and plan.dtype(site).bits == 8 else site.preset
    assert grid is not None
    return Edit(*site.id, dtype=dtype, range=(float(grid.low), float(grid.high)))


def pressed_dtype(plan: Plan, site: Site) -> str:
    """The dtype of the button that describes the site's grid."""
    dtype = plan.dtype(site)
    return (QUINT8 if dtype == QINT8 and can_fill_8_bits(site) and _keeps_its_codes(plan, site) else dtype).name


def _keeps_its_codes(plan: Plan, site: Site) -> bool:
    """At 8 bits a prepared quantizer does, until its range is made anew."""
    edit = plan.edits.get(site) or Edit(*site.id)
    if edit.scale is not None:
        return edit.scale_dtype == QUINT8.name
    return edit.changes.keys() <= {"dtype", *REPAIR_CHOICES}
