"""The Graph tab: where in the model an error enters and where it goes, with the inspector beside it."""

import dataclasses
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from qwidget.numerics.metrics import parse_metric
from qwidget.reports import flow
from qwidget.sites.layout import Output
from qwidget.widgets.controls.graph import GraphView
from qwidget.widgets.controls.table import State
from qwidget.widgets.panels.dtypes import QuickDtype, quick_dtypes
from qwidget.widgets.panels.inspector import Inspector
from qwidget.widgets.panels.layers import LAYERS, layer_style
from qwidget.widgets.panels.parts import Changes, stack
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.sweeping import SWEEP

Column = tuple[np.ndarray, np.ndarray]
"""Values, and the `State` of each."""


class GraphTab:
    title = "Graph"
    needs = (*SWEEP, *Inspector.needs, LAYERS)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_dtype = False
        self._changes: dict[str, Changes] = defaultdict(Changes)
        self._graph = GraphView(session.select, session.flip, self._colour_by)
        self._inspector = Inspector(session)
        self.widget = stack(self._graph, self._inspector.widget, css_class="qw-split")

    def paint(self) -> None:
        session, style = self._session, self._session.style
        outputs = flow.drawn_outputs(session.layout, session.outputs)
        edges = layer_style(session)
        columns = {"own": self._by_site("current"), "gain": self._by_site("gain")}
        self._graph.show(
            self._changed_documents(outputs),
            columns | {"accumulated": self._accumulated(outputs, edges.name)},
            metrics={"nodes": dataclasses.asdict(style), "edges": dataclasses.asdict(edges)},
            colouring="gain" if session.view.ranking == "gain" else "dtype" if self._by_dtype else "own",
        )
        self._inspector.paint()

    def _colour_by(self, colouring: str) -> None:
        """Gains are only measured while the view ranks by them."""
        self._by_dtype = colouring == "dtype"
        self._session.look(ranking="gain" if colouring == "gain" else "current")

    def _changed_documents(self, outputs: list[Output]) -> dict[str, Any]:
        session, layout, changes = self._session, self._session.layout, self._changes
        documents: dict[str, Any] = {"selected": session.selection}
        if changes["structure"].among(layout, *outputs):
            documents["structure"] = flow.structure(session.study.description, layout, outputs)
        if changes["recipe"].among(session.plan):
            documents["recipe"] = flow.site_dtypes(session.plan) | (self._buttons if session.editable else {})
        if changes["filter"].among(session.rows, session.outputs):
            documents["filter"] = {
                "ops": [place for place, op in enumerate(layout.ops) if op.name in session.ops],
                "sites": session.rows.tolist(),
                "outputs": session.outputs if session.view.output_names else [output.name for output in outputs],
            }
        return documents

    @cached_property
    def _buttons(self) -> dict[str, Any]:
        """They depend on the backend alone, and a few sets serve all the sites."""
        plan, sets = self._session.plan, dict[tuple[QuickDtype, ...], int]()
        set_of = [sets.setdefault(quick_dtypes(plan, site), len(sets)) for site in plan.layout.sites]
        return {"buttons": {"sets": list(sets), "setOf": set_of}}

    def _by_site(self, variant: str) -> Column:
        ranking, count = self._session.ranking(variant), len(self._session.layout.sites)
        values, states = np.full(count, np.nan), np.full(count, State.EMPTY)
        values[ranking.rows], states[ranking.rows] = ranking.values(variant), ranking.states(variant)
        return values, states

    def _accumulated(self, outputs: list[Output], metric: str) -> Column:
        """After each op, and then at each output as the headline has it."""
        session, layout = self._session, self._session.layout
        layers, score = session.results.layers, session.results.score
        after_ops = flow.accumulated(layout, layers and layers.value.now, metric)
        at_outputs = np.full(len(outputs), np.nan)
        if score is not None:
            values = score.value.of(parse_metric(metric))[layout.output_positions(each.name for each in outputs)]
            at_outputs = np.where([output.is_float for output in outputs], values, np.nan)
        are_current = (
            layers is not None and layers.plan is session.plan and layers.value.batch is None,
            score is not None and score.plan is session.plan,
        )
        states = np.repeat(np.where(are_current, State.MEASURED, State.STALE), (len(after_ops), len(outputs)))
        return np.concatenate([after_ops, at_outputs]), states
