"""The Sensitivity tab: which site is to blame, in charts and in the table, with the inspector beside it."""

from functools import partial

import ipywidgets
import numpy as np

from qwidget.numerics.dtypes import DTYPES
from qwidget.recipes.partners import what_ifs
from qwidget.recipes.plan import Plan
from qwidget.recipes.schemes import takes
from qwidget.reports.flow import enclosing_modules
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import RowKey, Table
from qwidget.widgets.panels.columns import sensitivity_columns, worst_first
from qwidget.widgets.panels.dtypes import MOST_BUTTONS, QuickDtype, common_dtypes, quick_dtypes
from qwidget.widgets.panels.given import ANEW, BACK, bulk_buttons, change_hands, sites_to
from qwidget.widgets.panels.inspector import Inspector
from qwidget.widgets.panels.layers import Trend, layer_style
from qwidget.widgets.panels.parts import Changes, Inputs, line, stack
from qwidget.widgets.panels.worst import WorstSites
from qwidget.widgets.state.cells import CAUSES, OTHER_DTYPES, RECIPE_WIDE, RankedRows
from qwidget.widgets.state.flips import pressed_dtype
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.sweeping import SWEEP, bring_forward
from qwidget.widgets.state.view import SENSITIVITY
from qwidget.widgets.text.markup import button, dropdown, tag

_VARIANTS = (*CAUSES, *OTHER_DTYPES, "cumulative", *RECIPE_WIDE, "gain")


class SensitivityTab:
    title = SENSITIVITY
    needs = (*SWEEP, *Inspector.needs, *Trend.needs)

    def __init__(self, session: Session) -> None:
        self._session = session
        sites = session.layout.sites
        self._keys: list[RowKey] = [(site.name, site.stub) for site in sites]
        modules = enclosing_modules(session.layout)
        self._modules = [modules[site.op] if site.op.is_onnx_node else site.name.rpartition(".")[0] for site in sites]
        self._flops = np.array([site.op.flops for site in sites], float)
        tokens = session.study.description.expert_tokens
        self._tokens = (
            {"tokens": np.array([tokens.get(site.op.expert or "", np.nan) for site in sites])} if tokens else {}
        )
        self._total_flops = max(sum(op.flops for op in session.layout.ops), 1)
        self._plan: Plan | None = None
        self._dtypes: list[str] = []
        self._repairs: list[str] = []
        sets: dict[tuple[QuickDtype, ...], int] = {}
        self._quick = [sets.setdefault(quick_dtypes(session.plan, site), len(sets)) for site in sites]
        self._button_sets = list(sets)  # `_quick` has each site's place in it
        self._has_rare_dtypes = False
        self._has_extra_button = bool(sets) and len(common_dtypes(sets)) > MOST_BUTTONS
        self._edited = self._what_if = self._given = np.zeros(len(sites))
        self._table = Table(
            "Sensitivity of each site", "qw-sites", session.select, session.flip, partial(bring_forward, session)
        )
        self._table.update(editable=session.editable, empty_text="No site matches all the filters.")
        self._worst = WorstSites(session)
        self._trend = Trend(session)
        self._inspector = Inspector(session)
        self._bulk = MarkupView("qw-bulk", self._edit_many)
        self._inputs, self._ranked_by = Inputs(), Changes()
        self._rankings = rankings = ipywidgets.ToggleButtons(
            options=[("Alone", "current"), ("Gain if fixed", "gain")],
            tooltips=[
                "Rank by the error when only this site is quantized",
                "Rank by how much the whole model would improve if this site were float",
            ],
        )
        self._inputs.watch(rankings, lambda name: session.look(ranking=name))
        grouping = ipywidgets.Checkbox(description="By module", indent=False)
        grouping.observe(lambda change: self._table.update(grouped=change["new"]), "value")
        self.widget = stack(
            stack(
                stack(line(rankings, grouping, self._bulk), self._table), self._inspector.widget, css_class="qw-split"
            ),
            stack(self._worst.widget, self._trend.widget, css_class="qw-charts"),
        )

    def paint(self) -> None:
        ranking = self._session.ranking()
        if self._ranked_by.among(self._session.view.ranking):
            with self._inputs.quietly():
                self._rankings.value = self._session.view.ranking
        self._paint_table(ranking)
        self._paint_bulk_buttons()
        self._inspector.paint()
        self._worst.paint(ranking)
        self._trend.paint(layer_style(self._session))

    def _paint_table(self, ranking: RankedRows) -> None:
        session, table, rows = self._session, self._table, ranking.rows
        plan, sites, view = session.plan, session.layout.sites, session.view
        if plan is not self._plan:
            self._plan = plan
            self._dtypes = [pressed_dtype(plan, site) for site in sites]
            self._has_rare_dtypes = any(
                dtype not in (each.dtype for each in self._button_sets[place])
                for dtype, place in set(zip(self._dtypes, self._quick, strict=True))
            )
            self._repairs = [
                ", ".join(plan.repairs(site)) if site in plan.edits or site in plan.rescaled else "" for site in sites
            ]
            beyond = what_ifs(plan)
            self._what_if = np.array([site in beyond for site in sites], float)
            self._edited = np.array([site in plan.edits for site in sites], float)
            self._given = np.array([plan.is_given(site) for site in sites], float)
        values = {variant: ranking.values(variant) for variant in _VARIANTS}
        states = {variant: ranking.states(variant) for variant in _VARIANTS}
        with np.errstate(invalid="ignore"):
            values["qint8-qint16"] = np.where(
                values["qint8"] == values["qint16"], 0, values["qint8"] - values["qint16"]
            )
        states["qint8-qint16"] = np.maximum(states["qint8"], states["qint16"])
        values |= {"flops": self._flops[rows], "flops_share": self._flops[rows] / self._total_flops}
        values |= {name: column[rows] for name, column in self._tokens.items()}
        values["button_set"] = np.array(self._quick)[rows]
        values |= {"edited": self._edited[rows], "what_if": self._what_if[rows], "given": self._given[rows]}
        places = rows.tolist()
        texts = {
            "dtype": [self._dtypes[row] for row in places],
            "repairs": [self._repairs[row] for row in places],
            "module": [self._modules[row] for row in places],
            "op_type": [sites[row].op_type for row in places],
            "output": ranking.outputs,
        }
        columns = sensitivity_columns(
            session.style,
            by_gain=view.ranking == "gain",
            several_outputs=len(session.outputs) > 1,
            buttons=self._button_sets,
            has_experts=bool(self._tokens),
            has_given=session.study.description.provenance is not None,
            wide_dtypes=self._has_rare_dtypes or self._has_extra_button,
        )
        keys, sort = [self._keys[row] for row in places], worst_first(session.style, view.ranking)
        table.show(keys, texts, values, states, columns=columns, sort=sort, selected=session.selection)

    def _bulk_rows(self) -> tuple[list[int], str]:
        """The selected rows or, if nothing is selected, all that pass the filters; and the words for them."""
        session = self._session
        if selection := session.selection:
            rows = [session.cells.row_of[site] for site in session.sites_of(selection)]
            return rows, f"{len(rows):,} selected"
        rows = session.rows.tolist()
        return rows, f"all {len(rows):,}" if len(rows) == len(self._keys) else f"{len(rows):,} filtered"

    def _paint_bulk_buttons(self) -> None:
        rows, which = self._bulk_rows()
        if not (rows and self._session.editable):
            self._bulk.show()
            return
        buttons = (
            button("qw-button", each.label, each.dtype, title=f"Set {which} to {each.title}, as one edit")
            for each in common_dtypes(self._button_sets[place] for place in {self._quick[row] for row in rows})
        )
        sites = self._session.layout.sites
        kinds = {sites[row].is_weight: sites[row] for row in rows}.values()
        options = {name: name for name, dtype in DTYPES.items() if all(takes(site, dtype) for site in kinds)}
        more = dropdown("", options, "…", help=f"Set {which} to any other dtype")
        hands = bulk_buttons(self._session.plan, [sites[row] for row in rows])
        self._bulk.show(tag("span.qw-note", f"Set {which} to"), *buttons, more, hands)

    def _edit_many(self, choice: str) -> None:
        """The choice is a dtype, or an action of `bulk_buttons`."""
        session = self._session
        sites = [session.layout.sites[row] for row in self._bulk_rows()[0]]
        if choice in (ANEW, BACK):
            change_hands(session, sites_to(choice, session.plan, sites), choice)
        else:
            session.flip([site.id for site in sites], choice)
