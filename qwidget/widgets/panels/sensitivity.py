"""The Sensitivity tab: which site is to blame, in charts and in the table, with the inspector beside it."""

from functools import partial

import ipywidgets
import numpy as np

from qwidget.recipes.plan import Plan
from qwidget.widgets.cells import CAUSES, OTHER_DTYPES, RECIPE_WIDE, Ranking
from qwidget.widgets.charts.worst import SLOTS, SiteBar, WorstSitesChart
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import RowKey, State, Table
from qwidget.widgets.markup import button, tag
from qwidget.widgets.panels.columns import sensitivity_columns, worst_first
from qwidget.widgets.panels.inspector import Inspector
from qwidget.widgets.panels.layers import Trend
from qwidget.widgets.panels.parts import TitledChart, line, stack
from qwidget.widgets.session import Session
from qwidget.widgets.sweeping import SWEEP, bring_forward
from qwidget.widgets.view import SENSITIVITY

_BULK_DTYPES = {"qint4": "4", "qint8": "8", "qint16": "16", "fp16": "f16", "fp32": "f32"}
_VARIANTS = (*CAUSES, *OTHER_DTYPES, "cumulative", *RECIPE_WIDE, "gain")


class SensitivityTab:
    title = SENSITIVITY
    needs = (*SWEEP, *Inspector.needs, *Trend.needs)

    def __init__(self, session: Session) -> None:
        self._session = session
        sites = session.layout.sites
        self._keys: list[RowKey] = [(site.name, site.stub) for site in sites]
        self._flops = np.array([site.op.flops for site in sites], float)
        self._total_flops = max(sum(op.flops for op in session.layout.ops), 1)
        self._plan: Plan | None = None
        self._dtypes: list[str] = []
        self._edited = np.zeros(len(sites))
        self._table = Table(
            "Sensitivity of each site", "qw-sites", session.select, session.flip, partial(bring_forward, session)
        )
        self._table.update(editable=session.editable, empty_text="No site matches all the filters.")
        self._bars = WorstSitesChart(session.select)
        self._worst = TitledChart(self._bars.figure)
        self._trend = Trend(session)
        self._inspector = Inspector(session)
        self._bulk = MarkupView("qw-bulk", self._flip_many)
        rankings = ipywidgets.ToggleButtons(
            options=[("This site alone", "current"), ("Gain from fixing it now", "gain")],
            tooltips=[
                "Rank by the error when only this site is quantized",
                "Rank by how much the whole model would improve if this site were float",
            ],
        )
        rankings.observe(lambda change: session.look(ranking=change["new"]), "value")
        grouping = ipywidgets.Checkbox(description="By module", tooltip="Group the rows by module", indent=False)
        grouping.observe(lambda change: self._table.update(grouped=change["new"]), "value")
        self.widget = stack(
            stack(self._worst.widget, self._trend.widget, css_class="qw-charts"),
            stack(
                stack(line(rankings, grouping, self._bulk), self._table), self._inspector.widget, css_class="qw-split"
            ),
        )

    def paint(self) -> None:
        ranking = self._session.ranking()
        self._paint_table(ranking)
        self._paint_bulk_buttons()
        self._inspector.paint()
        self._paint_bars(ranking)
        self._trend.paint(self._session.style)

    def _paint_table(self, ranking: Ranking) -> None:
        session, table, rows = self._session, self._table, ranking.rows
        plan, sites, view = session.plan, session.layout.sites, session.view
        if plan is not self._plan:
            self._plan = plan
            self._dtypes = [plan.dtype(site).name for site in sites]
            self._edited = np.array([site in plan.edits for site in sites], float)
        values = {variant: ranking.values(variant) for variant in _VARIANTS}
        states = {variant: ranking.states(variant) for variant in _VARIANTS}
        with np.errstate(invalid="ignore"):
            values["qint8-qint16"] = np.where(
                values["qint8"] == values["qint16"], 0, values["qint8"] - values["qint16"]
            )
        states["qint8-qint16"] = np.maximum(states["qint8"], states["qint16"])
        values |= {"flops": self._flops[rows], "flops_share": self._flops[rows] / self._total_flops}
        values["edited"] = self._edited[rows]
        places = rows.tolist()
        texts = {
            "dtype": [self._dtypes[row] for row in places],
            "op_type": [sites[row].op.op_type for row in places],
            "output": ranking.outputs,
        }
        columns = sensitivity_columns(
            session.style,
            by_gain=view.ranking == "gain",
            several_outputs=len(session.outputs) > 1,
            rare_dtypes=not set(self._dtypes) <= {*_BULK_DTYPES, "quint8"},
        )
        keys, sort = [self._keys[row] for row in places], worst_first(session.style, view.ranking)
        table.show(keys, texts, values, states, columns=columns, sort=sort, selected=list(view.selected))

    def _paint_bars(self, ranking: Ranking) -> None:
        session, style, by = self._session, ranking.style, self._session.view.ranking
        values, states, shares = ranking.values(by), ranking.states(by), ranking.clip_shares()
        bars = []
        for place in ranking.order[: min(SLOTS, ranking.known)]:
            label = style.text(values[place], sign="+" if by == "gain" else "")
            label = {State.ESTIMATE: f"≈ {label}", State.FAILED: "fails"}.get(states[place], label)
            key, length = self._keys[ranking.rows[place]], max(ranking.sizes[place], 0)
            bars.append(SiteBar(key, length, shares[place], label, states[place] in (State.MEASURED, State.FAILED)))
        self._bars.show(bars, set(session.view.selected))
        title = "Worst sites, each alone"
        if by == "gain":
            title = "Gain from fixing one site"
            if noise := session.results.noise.get(session.plan):
                bound = max(noise[style.name][at] for at in session.layout.output_positions(session.outputs))
                title += f" (noise ±{style.text(bound)})"
        self._worst.name(title, clip="clipping", round="rounding")

    def _bulk_keys(self) -> tuple[list[RowKey], str]:
        """The selected rows if there are several, or else all that pass the filters."""
        session = self._session
        shown = [self._keys[row] for row in session.rows.tolist()]
        chosen = set(session.view.selected)
        if len(selected := [key for key in shown if key in chosen] if len(chosen) > 1 else []) > 1:
            return selected, f"{len(selected):,} selected"
        return shown, f"all {len(shown):,}" if len(shown) == len(self._keys) else f"{len(shown):,} filtered"

    def _paint_bulk_buttons(self) -> None:
        keys, which = self._bulk_keys()
        buttons = (
            button("qw-button", label, dtype, title=f"Set {which} to {dtype}, as one edit")
            for dtype, label in _BULK_DTYPES.items()
        )
        self._bulk.show(
            *([tag("span.qw-note", f"Set {which} to"), *buttons] if keys and self._session.editable else [])
        )

    def _flip_many(self, dtype: str) -> None:
        self._session.flip(self._bulk_keys()[0], dtype)
