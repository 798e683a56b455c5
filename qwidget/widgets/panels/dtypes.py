"""Which dtypes have a button in a site's row, and what the buttons say."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from qwidget.cures.levels import can_fill_8_bits, fewer_levels
from qwidget.numerics.dtypes import DTYPES
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site
from qwidget.sites.vllm import serves_cache
from qwidget.widgets.state.flips import OWN

MOST_BUTTONS = 5
_USUAL = ("qint4", "qint8", "qint16", "fp16", "fp32")
_FOR_CACHES = ("qint4", "qint8", "fp8", "fp16")


class QuickDtype(NamedTuple):
    dtype: str
    label: str
    title: str
    is_own: bool = False  # the site starts with it


_EACH_ITS_OWN = QuickDtype(OWN, "own", "the dtype that each starts with", is_own=True)


def quick_dtypes(plan: Plan, site: Site) -> tuple[QuickDtype, ...]:
    """The site's own dtype, float, and what the backend can run between them; or else the usual widths."""
    listed = plan.backend.weight_dtypes if site.is_weight else plan.backend.activation_dtypes
    if site.cache:
        listed = ("fp8",) if serves_cache(plan.backend) else _FOR_CACHES
    if listed is not None:
        listed = [name for name in listed if plan.can_run(site, plan.start.scheme(site, DTYPES[name]))]
    own = _button(site.dtype.name)
    if levels := fewer_levels(site):
        own = QuickDtype(own.dtype, str((levels - 1).bit_length()), f"{levels} levels, as the model was prepared")
    taken = {own.label} if can_fill_8_bits(site) else {own.label, _button(own.dtype).label}
    others = (_button(name) for name in dict.fromkeys(["fp32", *reversed(_USUAL if listed is None else listed)]))
    chosen = [own._replace(is_own=True), *(each for each in others if each.label not in taken)][:MOST_BUTTONS]
    return tuple(sorted(chosen, key=lambda each: (DTYPES[each.dtype].bits, not DTYPES[each.dtype].is_integer)))


def common_dtypes(sets: Iterable[tuple[QuickDtype, ...]]) -> list[QuickDtype]:
    """The buttons that all these sets have. Sites that start with different dtypes also get a way back to them.

    `js/src/dtypes.ts` does the same for a module's row and for a node of the graph.
    """
    sets = list(sets)
    starts = {_shared_form(each) for buttons in sets for each in buttons if each.is_own}
    first, *others = ([_shared_form(each) for each in buttons] for buttons in sets)
    shared = [each for each in first if all(each in buttons for buttons in others)]
    return [_EACH_ITS_OWN, *shared] if len(starts) > 1 else shared


def _shared_form(button: QuickDtype) -> QuickDtype:
    """A flip to `qint8` gives each site its own 8-bit grid, signed or not."""
    return _button("qint8") if button.label == "8" else button._replace(is_own=False)


def _button(dtype: str) -> QuickDtype:
    """`qint8` is 8, `fp16` is f16, and `mxfp4` is mx4."""
    return QuickDtype(dtype, re.sub("^qu?int|(?<=^f)p|(?<=.)fp", "", dtype), dtype)
