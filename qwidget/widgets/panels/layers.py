"""The Per layer tab: how error builds up along the model."""

from collections.abc import Iterator

import ipywidgets
import numpy as np
import pandas as pd

from qwidget.cures.advice.wording import listing
from qwidget.numerics.metrics import parse_metric
from qwidget.reports import compare, error
from qwidget.widgets.charts.trend import TrendChart
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import State, Table
from qwidget.widgets.panels.columns import layer_columns
from qwidget.widgets.panels.parts import Changes, TitledChart, line, set_visible, stack
from qwidget.widgets.state.results import Found, Layers, WorstInput
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import keys_of_op, ops_of_keys
from qwidget.widgets.text.markup import button, tag
from qwidget.widgets.text.metrics import METRICS, MetricStyle
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency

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
        worst = yield from compare.worst_batch(study, plan, outputs)
        samples = yield from error.sample_errors(study, plan, parse_metric(view.metric), outputs)
        samples = samples[samples.batch == worst]
        results.worst_input = Found(plan, WorstInput(worst, samples.iloc[0], outputs)) if len(samples) else None


def layer_style(session: Session) -> MetricStyle:
    """The chosen metric, unless an op's output does not have it."""
    return METRICS.get(session.view.metric, METRICS["SQNR"])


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
        shown = found and found.value.batch
        self._frame.name(title.format(style.title) + ("" if shown is None else f", batch {shown}"), **keys)
        if found is None:
            self._chart.show([], [], [], (), stale=False)
            return
        now = _in_view(session, found.value.now)
        other = np.full(len(now), np.nan)
        if before is not None:
            other = before.set_index("op_name")[style.name].reindex(now.op_name).to_numpy()
        selected = set(ops_of_keys(session.layout, session.selection))
        self._chart.show(now.op_name.tolist(), now[style.name], other, selected, stale=_is_stale(session, batch))


class LayersTab:
    title = _TITLE
    needs = (LAYERS,)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._trends = [Trend(session, ticks=2) for _ in _TRENDS]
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
        self._advice = MarkupView("qw-layer-advice")
        self.widget = stack(
            stack(*(trend.widget for trend in self._trends), css_class="qw-charts qw-trends"),
            line(self._batch, self._worst_input),
            self._table,
            self._advice,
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
        batch, row, several = found.value.batch, found.value.row, len(session.layout.float_outputs) > 1
        where = f" at {listing(session.outputs)}" if several else ""
        words = f"The worst batch, by L1{where}, is {batch}"
        sample = "" if pd.isna(row["sample"]) else f"; its worst sample is {int(row['sample'])}"
        words += f"{sample}: {style.name} {style.text(row[style.name])}{f' at {row.output}' if several else ''}. "
        jump = button("qw-link", "Show this batch", batch) if self._can_choose and session.view.batch != batch else ""
        self._worst_input.show(tag("span.qw-note" if found.plan is session.plan else "span.qw-stale", words, jump))

    def _paint_table(self) -> None:
        session, table, found = self._session, self._table, self._session.results.layers
        if not self._changes.among(found, session.plan, session.view):
            return
        columns = layer_columns(layer_style(session))
        if found is None:
            table.show(
                [], {}, {}, {}, columns=columns, empty_text="Not measured yet." if session.editable else "Not saved."
            )
            self._advice.show()
            return
        rows = _in_view(session, found.value.now)
        texts = {
            column["key"]: [str(cell) if isinstance(cell, str | tuple) else "" for cell in rows[column["key"]].tolist()]
            for column in columns
            if column.get("kind") == "text"
        }
        values = {column["key"]: rows[column["key"]] for column in columns if "kind" not in column}
        stale = _is_stale(session, session.view.batch)
        self._paint_advice(rows, stale=stale)
        table.show(
            [(op, "") for op in rows.op_name.tolist()],
            texts,
            values,
            dict.fromkeys(values, State.STALE if stale else State.MEASURED),
            columns=columns,
            selected=[(op, "") for op in ops_of_keys(session.layout, session.selection)],
            empty_text="No op matches all the filters.",
        )

    def _paint_advice(self, rows: pd.DataFrame, *, stale: bool) -> None:
        """The selected op's pattern in full. None is shown unasked, since nothing has measured what it costs."""
        selected = ops_of_keys(self._session.layout, self._session.selection)
        chosen = rows[(rows.advice.fillna("") != "") & rows.op_name.isin(selected)].head(1)
        aside = tag("span.qw-note", " It may be harmless: the Advice tab has the fixes that were measured to help.")
        frame = "p.qw-stale" if stale else "p"
        self._advice.show(*(tag(frame, f"{row.op_name}: {row.advice}", aside) for row in chosen.itertuples()))
