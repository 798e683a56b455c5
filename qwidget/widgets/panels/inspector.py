"""One site up close. Dragging its range, or picking an observer or a dtype, is an edit like a flip."""

from collections.abc import Iterator

from qwidget.reports.detail import SiteDetail, gather_statistics, site_detail
from qwidget.reports.given import beside_nearest
from qwidget.reports.local import local_error
from qwidget.sites.layout import Site
from qwidget.widgets.charts.channels import ChannelChart
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.formats import FormatList, list_formats
from qwidget.widgets.panels.given import GivenChoice
from qwidget.widgets.panels.parts import Changes, TitledChart, cell_text, set_visible, stack
from qwidget.widgets.panels.repair_choices import RepairChoices, find_obstacles
from qwidget.widgets.panels.site_range import SiteRange, scaled_grid
from qwidget.widgets.state.cells import CAUSES, OTHER_DTYPES, RankedRows
from qwidget.widgets.state.results import Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.sweeping import RowMeasurer
from qwidget.widgets.state.view import FILTERS, keys_of_op
from qwidget.widgets.text.markup import breakable, button, tag
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.work.agenda import RANKED, RECIPE, Task, Urgency

MOST_NEIGHBOURS = 3
_PARTS = {"clip": ("clipping", "clipped_share", "clipped"), "round": ("rounding", "zeroed_share", "rounded to 0")}
_SHARE_HELP = {
    "clip": "More than half a step beyond the grid's ends. Values nearer than that add a little to its error too",
    "round": "Of all the values, those that were not zero before",
}


def _inspect(session: Session) -> Iterator[object]:
    study, results = session.study, session.results
    with session.lock:
        site, rows = session.inspected, RowMeasurer(session)
    if site is None:
        return
    rows.read(site, CAUSES)
    find_obstacles(session, site)
    formats = list_formats(session, rows.plan, site)
    if session.editable:
        yield from gather_statistics(study, rows.plan, [site])
    table = yield from local_error(study, rows.plan, [site])
    results.shares[site] = Found(rows.plan, table.iloc[0])
    yield from rows.measure(site, CAUSES)
    if site.is_given:
        yield from beside_nearest(study, rows.plan, site, [session.style.metric])
    yield from study.measure_alone(formats, [session.style.metric])
    rows.read(site, OTHER_DTYPES)


class Inspector:
    needs = (Task(Urgency.SELECTION, "inspect", _inspect, [RECIPE, RANKED, *FILTERS, "metric", "ranking", "selected"]),)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._changes = Changes()
        self._name, self._facts = MarkupView("qw-site-name", lambda: session.select([])), MarkupView("qw-facts")
        self._range, self._repairs, self._formats = SiteRange(session), RepairChoices(session), FormatList(session)
        self._links = MarkupView("qw-neighbours", lambda op: session.reveal(keys_of_op(session.layout, op)[::-1][:1]))
        self._given, self._chart = GivenChoice(session), ChannelChart()
        self._channels = TitledChart(self._chart.figure)
        self._details = stack(
            self._range.histogram,
            self._facts,
            self._given.widget,
            self._range.choices,
            self._repairs.widget,
            self._formats.widget,
            self._channels.widget,
            self._links,
        )
        self.widget = stack(self._name, self._details, css_class="qw-inspector")

    def paint(self) -> None:
        session, site = self._session, self._session.inspected
        set_visible(self._details, site is not None)
        self._paint_name(site)
        if site is None:
            return
        if self._changes.among(site, session.plan, session.statistics(site)):
            self._paint_values(site)
        ranking = session.ranking(rows=[session.cells.row_of[site]])  # as the table reads its row
        self._paint_facts(site, ranking)
        self._given.paint(site, ranking)
        self._repairs.paint(site)
        self._formats.paint(site, ranking)

    def _paint_name(self, site: Site | None) -> None:
        session, selection = self._session, self._session.selection
        clear = button("qw-clear", "×", title="Clear the selection", aria_label="Clear the selection")
        if site is None and not selection:
            self._name.show(tag("p.qw-blank", "Select a site to see its values and its range."))
            return
        if site is None:
            op = session.layout.op_named[selection[0][0]]
            where = f"its values keep the grid of {op.grid.name}" if op.grid else "it is not quantized"
            self._name.show(tag("div", tag("b", breakable(op.name)), tag("p.qw-note", f"No site: {where}.")), clear)
            return
        shape = "×".join(map(str, site.shape)) or "scalar"
        facts = f"{site.stub} of {site.op.op_type} · {shape}"
        if site.cache:
            facts = f"{'keys' if site.cache.is_keys else 'values'} as they enter the cache · {shape}"
        if session.plan.grid(site) is None and session.plan.dtype(site).scaled:  # no one grid to draw
            facts += f" · {session.plan.scheme(site)}"
        if (count := len(session.sites_of(selection))) > 1:
            facts += f" · 1 of {count:,} selected"
        heading = tag("div", tag("b", breakable(site.name)), tag("p.qw-note", facts))
        self._name.show(heading, clear if selection else tag("span.qw-tag", "worst", title="No site is selected"))

    def _paint_values(self, site: Site) -> None:
        session = self._session
        statistics, grid = session.statistics(site), scaled_grid(session.plan, site)
        detail = site_detail(session.plan, site, statistics)
        source = "weights" if site.is_weight else "calibration" if statistics is None else "evaluation"
        self._range.paint(site, detail, source)
        channels = detail.statistics.channel_range
        set_visible(self._channels.widget, channels is not None)
        if channels is not None:
            ends = (float(grid.low), float(grid.high)) if grid and grid.axis is None else None
            self._channels.name(
                "Head ranges" if site.cache else "Channel ranges", limit="the grid's ends" if ends else None
            )
            self._chart.show(*channels, ends)
        self._paint_links(detail)

    def _paint_facts(self, site: Site, ranking: RankedRows) -> None:
        session, found = self._session, self._session.results.shares.get(site)
        where = ranking.outputs[0] if len(session.layout.float_outputs) > 1 else "the output"
        facts = [tag("p", f"{ranking.style.name} at ", tag("b", where), ", this site alone:")]
        for part, (cause, share, words) in _PARTS.items():
            stale = "" if found and found.plan is session.plan else "qw-stale"
            amount = [tag("b", number_text(found.value[share], "percent")), f" {words}"] if found else []
            name = tag(f"span.qw-key.qw-key-{part}", f"{cause} ")
            facts += [
                tag("span", name, tag("b", cell_text(ranking, part, unit=True))),
                tag(f"span.{stale}", *amount, title=_SHARE_HELP[part]),
            ]
        fingerprint = session.study.fingerprint
        is_same_data = fingerprint is not None and fingerprint.calibration == ()
        if not (session.editable or site.is_weight or session.statistics(site) or is_same_data):
            note = "These are for the evaluation data, whose histogram was not saved. The one above may differ."
            facts.append(tag("p", note))
        self._facts.show(*facts)

    def _paint_links(self, detail: SiteDetail) -> None:
        parts = []
        for heading, ops in (("Fed by", detail.sources), ("Read by", detail.readers)):
            links = [button("qw-link.qw-name", tag("bdi", op), op, title=op) for op in ops[:MOST_NEIGHBOURS]]
            more = f"and {len(ops) - MOST_NEIGHBOURS} more" if len(ops) > MOST_NEIGHBOURS else ""
            parts += [tag("span.qw-note", heading), tag("div", *links, more)] if ops else []
        self._links.show(*parts)
