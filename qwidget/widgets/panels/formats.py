"""Which number formats a site is offered, what they are called, and the inspector's list of them."""

from collections.abc import Iterable
from typing import NamedTuple

from qwidget.backends.layout import Site
from qwidget.recipes.plan import Plan
from qwidget.widgets.cells import COMPARED_DTYPES, Ranking
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.markup import button, join, tag
from qwidget.widgets.panels.parts import cell_text
from qwidget.widgets.session import Session


class QuickDtype(NamedTuple):
    """A button in a site's row."""

    dtype: str
    label: str
    title: str


_QUICK = {"qint4": "4", "qint8": "8", "qint16": "16", "fp16": "f16", "fp32": "f32"}
_USUAL = tuple(QuickDtype(dtype, label, dtype) for dtype, label in _QUICK.items())


def quick_dtypes(plan: Plan, site: Site) -> tuple[QuickDtype, ...]:
    """The few dtypes that have a button in the site's row. The 8 stands for the site's own 8-bit grid."""
    if levels := _fewer_levels(site):
        bits = str((levels - 1).bit_length())
        own = QuickDtype(site.dtype.name, bits, f"{levels} levels, as the model was prepared")
        buttons = (own if each.label == str(site.dtype.bits) else each for each in _USUAL if each.label != bits)
        return tuple(buttons)
    if site.dtype.name == "quint8":
        return tuple(each._replace(dtype="quint8", title="quint8") if each.label == "8" else each for each in _USUAL)
    return _USUAL


def common_dtypes(sets: Iterable[tuple[QuickDtype, ...]]) -> tuple[QuickDtype, ...]:
    """The buttons that flip sites with these sets of buttons together."""
    distinct = set(sets)
    return distinct.pop() if len(distinct) == 1 else _USUAL


def _fewer_levels(site: Site) -> int | None:
    """How many codes a prepared model's quantizer uses, if that is at most half of its dtype's."""
    if site.preset is None or not site.preset.dtype.is_integer:
        return None
    levels = int(site.preset.qmax - site.preset.qmin + 1)
    return levels if levels <= 2 ** (site.preset.dtype.bits - 1) else None


class FormatList:
    """The site's error in each format. A click takes that format."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = MarkupView("qw-each-dtype", self._picked)

    def paint(self, site: Site, ranking: Ranking) -> None:
        current, levels = self._session.plan.dtype(site).name.replace("quint8", "qint8"), _fewer_levels(site)
        names = {dtype: dtype.removeprefix("q") for dtype in COMPARED_DTYPES}
        if levels and site.dtype.bits == 8:
            names["qint8"] = f"{levels} lv"
        self.widget.show(
            *(
                button(
                    "qw-button",
                    join([tag("b", names[dtype]), " ", tag("span", cell_text(ranking, dtype))]),
                    site.id,
                    dtype,
                    title=f"{ranking.style.title} with only this site quantized, at {names[dtype]}. Click to use it.",
                    aria_current="true" if dtype == current else None,
                    disabled=not self._session.editable,
                )
                for dtype in COMPARED_DTYPES
            )
        )

    def _picked(self, key: tuple[str, str], dtype: str) -> None:
        self._session.select([key])
        self._session.flip([key], dtype)
