"""The Per layer tab: how error builds up along the model."""

from collections.abc import Iterator

import ipywidgets
import numpy as np
import pandas as pd

from qwidget.numerics.metrics import parse_metric
from qwidget.reports import compare, error
from qwidget.widgets.agenda import RECIPE, Task, Urgency
from qwidget.widgets.charts.trend import TrendChart
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import State, Table
from qwidget.widgets.markup import button, tag
from qwidget.widgets.metrics import METRICS, MetricStyle
from qwidget.widgets.panels.columns import layer_columns
from qwidget.widgets.panels.parts import Changes, TitledChart, line, set_visible, stack
from qwidget.widgets.results import Found, Layers, WorstInput
from qwidget.widgets.session import Session
from qwidget.widgets.view import keys_of_op, ops_of_keys

_TRENDS = ("L1", "COSINE", "ATOL")
_TITLE = "Per layer"


def _compare(session: Session) -> Iterator[object]:
    study, results, plan, view = session.study, session.results, session.plan, session.view
    in_full = view.tab == _TITLE
    batch = view.batch if in_full else None
    now = yield from compare.compare_per_layer(study, plan, batch, split=in_full and session.editable)
    results.layers = Found(plan, Layers(now, None, batch))
    if plan.edits:
        before = yield from compare.compare_per_layer(study, plan.start, batch)
        results.layers = Found(plan, Layers(now, before, batch))
    if in_full:
        outputs = session.outputs
        samples = yield from error.sample_errors(study, plan, parse_metric(view.metric), outputs)
        results.worst_input = Found(plan, WorstInput(samples.iloc[0], outputs)) if len(samples) else None


LAYERS = Task(Urgency.CHARTS, "layers", _compare, [RECIPE, "output_names", "metric", "tab", "batch"], "Comparing")
"""Fills `results.layers`, the error that has built up after each op."""


def _in_view(session: Session, table: pd.DataFrame) -> pd.DataFrame:
    return table[table.op_name.isin(session.ops)]


def _select_ops(session: Session, names: list[str]) -> None:
    session.select(key for name in names for key in keys_of_op(session.layout, name))


def _is_stale(session: Session, batch: int | None) -> bool:
    found = session.results.layers
    return found is None or found.plan is not session.plan or found.value.batch != batch


class Trend:
    """One metric of the accumulated error along the model, with and without the edits."""

    needs = (LAYERS,)

    def __init__(self, session: Session, ticks: int = 4) -> None:
        self._session = session
        self._chart = TrendChart(lambda ops: _select_ops(session, ops), ticks)
        self._frame = TitledChart(self._chart.figure)
        self._changes = Changes()
        self.widget = self._frame.widget

    def paint(self, style: MetricStyle, batch: int | None = None, title: str = "{} along the model") -> None:
        session, found = self._session, self._session.results.layers
        if not self._changes.among(found, session.plan, session.view):
            return
        before = found.value.before if found else None
        keys = {} if before is None else {"line": "now", "dashed": "without edits"}
        self._frame.name(title.format(style.title), **keys)
        if found is None:
            return
        now = _in_view(session, found.value.now)
        other = np.full(len(now), np.nan)
        if before is not None:
            other = before.set_index("op_name")[style.name].reindex(now.op_name).to_numpy()
        selected = set(ops_of_keys(session.layout, session.view.selected))
        self._chart.show(now.op_name.tolist(), now[style.name], other, selected, stale=_is_stale(session, batch))


class LayersTab:
    title = _TITLE
    needs = (LAYERS,)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._trends = [Trend(session, ticks=3) for _ in _TRENDS]
        self._table = Table(
            "Error after each op", "qw-layers", lambda keys: _select_ops(session, [op for op, _ in keys])
        )
        self._changes = Changes()
        batches = ["all", *map(str, range(session.study.description.batches))]
        self._batch = ipywidgets.Dropdown(description="Batch", options=batches)
        self._batch.observe(lambda change: session.look(batch=change["new"] - 1 if change["new"] else None), "index")
        self._can_choose = session.editable and session.study.description.batches > 1
        set_visible(self._batch, self._can_choose)
        self._worst_input = MarkupView("qw-worst-input", lambda batch: setattr(self._batch, "value", str(batch)))
        self.widget = stack(
            stack(*(trend.widget for trend in self._trends), css_class="qw-charts qw-trends"),
            line(self._batch, self._worst_input),
            self._table,
        )

    def paint(self) -> None:
        session = self._session
        self._paint_table()
        for trend, name in zip(self._trends, _TRENDS, strict=True):
            trend.paint(METRICS[name], session.view.batch, title="{}")
        found, style = session.results.worst_input, session.style
        if found is None or style.name not in found.value.row or found.value.outputs != session.outputs:
            self._worst_input.show()
            return
        worst = found.value.row
        place = f"batch {worst['batch']}" + ("" if pd.isna(worst["sample"]) else f", sample {int(worst['sample'])}")
        can_jump = self._can_choose and session.view.batch != worst["batch"]
        where = f" at {worst['output']}" if len(session.layout.float_outputs) > 1 else ""
        words = f"The worst input is {place}: {style.name} {style.text(worst[style.name])}{where}. "
        jump = button("qw-link", "Show its batch", int(worst["batch"])) if can_jump else ""
        self._worst_input.show(tag("span.qw-note" if found.plan is session.plan else "span.qw-stale", words, jump))

    def _paint_table(self) -> None:
        session, table, found = self._session, self._table, self._session.results.layers
        if not self._changes.among(found, session.plan, session.view):
            return
        columns = layer_columns(session.style)
        if found is None:
            table.update(columns=columns, empty_text="Not measured yet." if session.editable else "Not saved.")
            return
        rows = _in_view(session, found.value.now)
        texts = {
            column["key"]: [str(cell) if isinstance(cell, str | tuple) else "" for cell in rows[column["key"]].tolist()]
            for column in columns
            if column.get("kind") == "text"
        }
        values = {column["key"]: rows[column["key"]] for column in columns if "kind" not in column}
        stale = _is_stale(session, session.view.batch)
        table.show(
            [(op, "") for op in rows.op_name.tolist()],
            texts,
            values,
            dict.fromkeys(values, State.STALE if stale else State.MEASURED),
            columns=columns,
            selected=[(op, "") for op in ops_of_keys(session.layout, session.view.selected)],
            empty_text="No op matches all the filters.",
        )
