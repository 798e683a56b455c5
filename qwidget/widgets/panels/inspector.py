"""One site up close. Dragging its range, or picking an observer or a dtype, is an edit like a flip."""

from collections.abc import Iterator
from typing import Any

import ipywidgets
from markupsafe import Markup

from qwidget.backends.layout import Site
from qwidget.numerics.observers import OBSERVERS, parse_observer
from qwidget.numerics.quantizer import Quantizer
from qwidget.recipes.recipe import Edit
from qwidget.reports.detail import SiteDetail, evaluation_statistics, site_detail
from qwidget.reports.local import local_error
from qwidget.widgets.agenda import RANKED, RECIPE, Task, Urgency
from qwidget.widgets.cells import CAUSES, EVERY_DTYPE, Ranking
from qwidget.widgets.charts.channels import ChannelChart
from qwidget.widgets.controls.histogram import Histogram
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import RowKey, State
from qwidget.widgets.markup import breakable, button, join, tag
from qwidget.widgets.metrics import share_text
from qwidget.widgets.panels.parts import Changes, Inputs, TitledChart, choose, line, set_visible, stack
from qwidget.widgets.results import Found
from qwidget.widgets.session import Session
from qwidget.widgets.sweeping import RowMeasurer
from qwidget.widgets.view import FILTERS, keys_of_op

MOST_NEIGHBOURS = 3
_PARTS = {"clip": ("clipping", "clipped_share", "clipped"), "round": ("rounding", "zeroed_share", "rounded to 0")}


def _inspect(session: Session) -> Iterator[object]:
    study, results = session.study, session.results
    with session.lock:
        site, rows = session.inspected, RowMeasurer(session)
    if site is None:
        return
    if site not in results.statistics and not site.is_weight and session.editable:
        results.statistics[site] = yield from evaluation_statistics(study, site)
    yield from rows.measure(site, CAUSES)
    table = yield from local_error(study, rows.plan, [site])
    results.shares[site] = Found(rows.plan, table.iloc[0])
    yield from rows.measure(site, EVERY_DTYPE)


class Inspector:
    needs = (Task(Urgency.SELECTION, "inspect", _inspect, [RECIPE, RANKED, *FILTERS, "metric", "selected"]),)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._site: Site | None = None
        self._changes = Changes()
        self._name, self._facts = MarkupView("qw-site-name"), MarkupView("qw-facts")
        self._histogram = Histogram(self._range_dragged)
        self._dtypes = MarkupView("qw-each-dtype", self._dtype_picked)
        self._links = MarkupView("qw-neighbours", lambda op: session.select(keys_of_op(session.layout, op)[::-1][:1]))
        self._chart = ChannelChart()
        self._channels = TitledChart(self._chart.figure)
        self._inputs = Inputs()
        self._observer = ipywidgets.Dropdown(description="Observer")
        self._per_channel = ipywidgets.Checkbox(description="Per channel", indent=False)
        self._inputs.watch(self._observer, lambda name: self._edit(self._site, observer=name))
        self._inputs.watch(self._per_channel, lambda chosen: self._edit(self._site, per_channel=chosen))
        self._details = stack(
            self._histogram,
            self._facts,
            line(self._observer, self._per_channel),
            self._dtypes,
            self._channels.widget,
            self._links,
        )
        self.widget = stack(self._name, self._details, css_class="qw-inspector")

    def paint(self) -> None:
        session = self._session
        site = self._site = session.inspected
        set_visible(self._details, site is not None)
        if site is None:
            self._name.show(tag("p.qw-blank", "Select a site to see its values and its range."))
            return
        if self._changes.among(site, session.plan, session.results.statistics.get(site), session.failure):
            self._paint_values(site)
        ranking = session.ranking("current", [session.cells.row_of[site]])
        self._paint_facts(site, ranking)
        self._paint_dtypes(site, ranking)

    def _paint_values(self, site: Site) -> None:
        session = self._session
        statistics = session.results.statistics.get(site)
        detail = site_detail(session.plan, site, statistics)
        grid = detail.quantizer if detail.quantizer and detail.quantizer.dtype.scaled else None
        source = "weights" if site.is_weight else "calibration data" if statistics is None else "evaluation data"
        facts = f"{site.stub} of {site.op.op_type} · {'×'.join(map(str, site.shape)) or 'scalar'}"
        self._name.show(tag("b", breakable(site.name)), tag("p.qw-note", facts))
        edges, shares = detail.histogram()
        has_values = detail.statistics.counts.any()  # a saved analysis may hold only a weight's range
        shown = {
            "name": session.cells.row_of[site],
            "source": source,
            "edges": edges.tolist(),
            "counts": (shares * has_values).tolist(),
            "grid": grid and self._describe(site, grid),
            "movable": session.editable,
        }
        self._histogram.update(site=shown)
        channels = detail.statistics.channel_range
        set_visible(self._channels.widget, channels is not None)
        if channels is not None:
            ends = (float(grid.low), float(grid.high)) if grid and grid.axis is None else None
            self._channels.name("Channel ranges", limit="the grid's ends" if ends else None)
            self._chart.show(*channels, ends)
        self._paint_controls(site, grid, has_channels=channels is not None)
        self._paint_links(detail)

    def _describe(self, site: Site, grid: Quantizer) -> dict[str, Any]:
        """The grid as the histogram draws it. Of many channels, it is the widest."""
        return {
            "low": float(grid.low.min()),
            "high": float(grid.high.max()),
            "levels": int(grid.qmax - grid.qmin + 1) if grid.dtype.is_integer and grid.axis is None else 0,
            "symmetric": self._session.plan.is_symmetric(site) or not grid.dtype.is_integer,
        }

    def _paint_controls(self, site: Site, grid: Quantizer | None, *, has_channels: bool) -> None:
        plan = self._session.plan
        edit = plan.edits.get(site) or Edit(*site.id)
        observer = edit.observer or parse_observer("minmax" if site.is_weight else plan.recipe.observer)
        value, label = observer.spec, str(observer)
        if edit.range or edit.scale or (site.preset and edit.changes.keys() <= {"dtype"}):
            value = label = "by hand" if edit.range or edit.scale else "preset"
        with self._inputs.quietly():
            choose(self._observer, [(name, name) for name in OBSERVERS], value, label)
            self._per_channel.value = grid is not None and grid.axis is not None
        self._observer.disabled = grid is None or not self._session.editable
        self._per_channel.disabled = self._observer.disabled or not has_channels or edit.scale is not None

    def _paint_facts(self, site: Site, ranking: Ranking) -> None:
        found = self._session.results.shares.get(site)
        facts = []
        for part, (cause, share, words) in _PARTS.items():
            stale = "" if found and found.plan is self._session.plan else "qw-stale"
            amount = tag(f"span.{stale}", tag("b", share_text(found.value[share])), f" {words}") if found else ""
            name = tag(f"span.qw-key.qw-key-{part}", f"{cause} ")
            facts += [tag("span", name, tag("b", _cell(ranking, part, unit=True))), tag("span", amount)]
        self._facts.show(*facts)

    def _paint_dtypes(self, site: Site, ranking: Ranking) -> None:
        current, style = self._session.plan.dtype(site).name.replace("quint8", "qint8"), ranking.style
        self._dtypes.show(
            *(
                button(
                    "qw-button",
                    join([tag("b", dtype.removeprefix("q")), " ", tag("span", _cell(ranking, dtype))]),
                    site.id,
                    dtype,
                    title=f"{style.title} with only this site quantized, at {dtype}. Click to use it.",
                    aria_current="true" if dtype == current else None,
                    disabled=not self._session.editable,
                )
                for dtype in EVERY_DTYPE
            )
        )

    def _paint_links(self, detail: SiteDetail) -> None:
        parts = []
        for heading, ops in (("Fed by", detail.sources), ("Read by", detail.readers)):
            links = [button("qw-link.qw-name", tag("bdi", op), op, title=op) for op in ops[:MOST_NEIGHBOURS]]
            more = f"and {len(ops) - MOST_NEIGHBOURS} more" if len(ops) > MOST_NEIGHBOURS else ""
            parts += [tag("span.qw-note", heading), tag("div", *links, more)] if ops else []
        self._links.show(*parts)

    def _range_dragged(self, row: int, low: float, high: float) -> None:
        site = self._session.layout.sites[row]
        grid = self._session.plan.quantizer(site)
        ends = float(f"{low:.4g}"), float(f"{high:.4g}")  # a pixel is no finer, and the recipe stays readable
        self._edit(site, range=ends, per_channel=True if grid and grid.axis is not None else None)

    def _dtype_picked(self, key: RowKey, dtype: str) -> None:
        """The click names its site, since another may have become the worst while it was on its way."""
        self._session.select([key])
        self._session.flip([key], dtype)

    def _edit(self, site: Site | None, **changes: Any) -> None:
        """The site is selected first: an unselected one would leave the inspector as it stops being the worst."""
        if site is not None:
            self._session.select([site.id])
            with self._session.editing():
                self._session.edit([Edit(*site.id, **changes)])


def _cell(ranking: Ranking, variant: str, *, unit: bool = False) -> Markup:
    (value,), (state,) = ranking.values(variant), ranking.states(variant)
    text = ranking.style.text(value) if unit else ranking.style.digits(value)
    if state == State.STALE:
        return tag("span.qw-stale", text)
    return join([{State.ESTIMATE: f"≈{text}", State.FAILED: "fails", State.EMPTY: "–"}.get(state, text)])
