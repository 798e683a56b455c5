"""The inspector's list of formats: the site's error in each, beside its bits. A click takes that format."""

from typing import Any

from markupsafe import Markup

from qwidget.cures.levels import can_fill_8_bits, fewer_levels
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.scheme import Dynamic, Scheme
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.schemes import takes
from qwidget.recipes.setting import Setting
from qwidget.reports.sites import site_bits
from qwidget.sites.layout import Site
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.state.cells import RankedRows
from qwidget.widgets.state.flips import flip_edit
from qwidget.widgets.state.results import Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import button, dropdown, join, tag

_COMPARED = ("qint4", "nf4", "mxfp4", "nvfp4", "qint8", "fp8", "mxfp8", "qint16", "fp16", "bf16")
_GROUP_SIZE = 32
_MORE_FOR_CACHES: tuple[dict[str, Any], ...] = ({"dynamic": "token"}, {"group_size": _GROUP_SIZE})


def compared_formats(plan: Plan, site: Site) -> dict[str, Edit]:
    """The edits to compare, by name.

    They are each dtype with the site's other choices, the usual way to more scales, and the way back from it.
    """
    own = {"qint8": "quint8"} if site.dtype.name == "quint8" else {}
    dtypes = dict.fromkeys([*(own.get(name, name) for name in _COMPARED), plan.dtype(site).name])
    offers = [Edit(*site.id, dtype=name) for name in dtypes if name != "fp32" and takes(site, DTYPES[name])]
    if site.is_weight:
        offers.append(Edit(*site.id, dtype="qint4", group_size=_GROUP_SIZE))
        start = Edit(*site.id, dtype=site.dtype.name, group_size=site.group_size or False)
    else:
        offers.append(Edit(*site.id, dtype="qint8", dynamic="token"))
        start = Edit(*site.id, dtype=site.dtype.name, dynamic=site.dynamic or False)
    if site.cache:
        offers += [Edit(*site.id, dtype="qint4", **more) for more in _MORE_FOR_CACHES]
    if site.dtype.scaled and not site.dtype.block:
        offers.append(start)
    edits: dict[str, Edit] = {}
    for edit in offers:
        edits.setdefault(_name(plan.scheme_after(site, edit)), edit)
    if levels := fewer_levels(site):
        name = site.dtype.name.removeprefix("q")
        edits = {f"{levels} lv" if each == name else each: edit for each, edit in edits.items()}
    if can_fill_8_bits(site):
        edit = flip_edit(plan, site, "qint8")
        edits[_name(plan.scheme_after(site, edit))] = edit
    return dict(sorted(edits.items(), key=lambda item: site_bits(site, plan.scheme_after(site, item[1]))))


def _name(scheme: Scheme) -> str:
    """It tells groups and dynamic ranges, so that a name means the same whatever was clicked before."""
    name = scheme.dtype.name.removeprefix("q")
    if scheme.dtype.block or not (scheme.group_size or scheme.dynamic):
        return name
    return f"{name}/{scheme.group_size or ('tok' if scheme.granularity == 'token' else 'dyn')}"


def list_formats(session: Session, plan: Plan, site: Site) -> list[Setting]:
    """The settings whose scores the list shows, as far as they are known. An observer can be slow: hold no lock."""
    settings = {name: plan.alone_after(site, edit) for name, edit in compared_formats(plan, site).items()}
    session.results.formats[site] = Found(plan, {name: setting.key for name, setting in settings.items()})
    return list(settings.values())


class FormatList:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = MarkupView("qw-each-dtype", self._picked)

    def paint(self, site: Site, ranking: RankedRows) -> None:
        """Each error is read where the site's row is: in its metric, and at its output."""
        session = self._session
        buttons = (
            self._button(site, name, edit, ranking) for name, edit in compared_formats(session.plan, site).items()
        )
        options = {name: name for name, dtype in DTYPES.items() if takes(site, dtype)}
        more = dropdown("", options, "more…", site.id, help="Any other dtype", disabled=not session.editable)
        self.widget.show(*buttons, more)

    def _button(self, site: Site, name: str, edit: Edit, ranking: RankedRows) -> Markup:
        session, plan, style = self._session, self._session.plan, ranking.style
        scheme, found, error = plan.scheme_after(site, edit), session.results.formats.get(site), "–"
        if found and found.plan is plan and (score := session.study.known(found.value[name], [style.metric])):
            (value,) = score.of(style.metric)[session.layout.output_positions(ranking.outputs)]
            error = ranking.text_of(value, unit=False)
        bits = f"{site_bits(site, scheme) / site.elements if site.elements else scheme.dtype.bits:.3g} bits"
        can_run = plan.can_run(site, scheme)
        return button(
            "qw-button" if can_run else "qw-button.qw-what-if",
            join([tag("b", name), " ", tag("span", error), " ", tag("small", bits)]),
            site.id,
            edit.dtype,
            edit.group_size,
            edit.dynamic,
            title=f"{style.title} with only this site quantized{' anew' * site.is_given}, as {scheme}. "
            + ("Click to use it." if can_run else "A what-if: the backend's target cannot run it."),
            aria_current="true" if scheme == plan.scheme(site) and not plan.is_given(site) else None,
            disabled=not session.editable,
        )

    def _picked(
        self, key: tuple[str, str], dtype: str, group_size: int | None = None, dynamic: Dynamic | None = None
    ) -> None:
        """The click names its site, since another may have become the worst while it was on its way."""
        self._session.select([key])
        with self._session.editing():
            (site,), edit = self._session.sites_of([key]), Edit(*key, dtype, group_size=group_size, dynamic=dynamic)
            if can_fill_8_bits(site) and not dynamic:
                edit = flip_edit(self._session.plan, site, dtype)
            self._session.edit([edit])
