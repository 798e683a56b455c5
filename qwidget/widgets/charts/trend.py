"""A number along the model, op by op. Lines, since thousands of marks are slow to draw."""

import re
from collections.abc import Callable, Collection, Sequence

import bqplot
import numpy as np
from bqplot.interacts import BrushIntervalSelector
from numpy.typing import ArrayLike

from qwidget.widgets.charts.figure import (
    ACCENT,
    ERROR,
    FAINT,
    assign,
    draw_line,
    drawable,
    figure,
    fit,
    label_round_values,
    labels,
    linear_scales,
    shortened,
    unit_scale,
    value_axis,
)

MOST_DOTS = 60
MOST_STRETCHES = 200
NAME_LENGTH = 13


class TrendChart:
    """A solid line and a dashed one to compare it with. Brushing selects the ops under the brush."""

    def __init__(self, on_brush: Callable[[list[str]], None], ticks: int = 4) -> None:
        self._on_brush, self._ticks = on_brush, ticks
        self._ops: list[str] = []
        self._brushed: set[str] = set()
        self._scales = scales = linear_scales()
        self._other = bqplot.Lines(scales=scales, colors=[FAINT], line_style="dashed", stroke_width=1.25)
        self._line = bqplot.Lines(scales=scales, colors=[ERROR], stroke_width=1.75)
        self._dots = bqplot.Scatter(scales=scales, colors=[ACCENT], default_size=36, apply_clip=False)
        self._names = labels(scales["x"], unit_scale(), y_offset=14, align="middle")
        self._marks = bqplot.Axis(scale=scales["x"], grid_lines="none", tick_style={"display": "none"})
        self._values = value_axis(scales["y"])
        self.figure = figure([self._other, self._line, self._dots, self._names], [self._marks, self._values], left=48)
        self.figure.interaction = self._brush = BrushIntervalSelector(scale=scales["x"], color=ACCENT)
        self._brush.observe(self._brush_moved, ["brushing", "selected"])

    def show(
        self,
        ops: Sequence[str],
        values: ArrayLike,
        other: ArrayLike,
        selected: Collection[str],
        *,
        stale: bool,
    ) -> None:
        """`other` is as long as `values`, and all NaN where there is nothing to compare with."""
        chosen = np.array([op in selected for op in ops], bool)
        if self._brushed and (list(ops) != self._ops or self._brushed != set(selected)):
            self._brushed = set()
            self._brush.selected = None  # its `reset` does nothing in the page
        self._ops = list(ops)
        places = np.arange(len(ops), dtype=np.float64)
        line, compared = drawable(np.array([values, other]))
        dots = np.flatnonzero((chosen | (len(ops) == 1)) & ~np.isnan(line))[:MOST_DOTS]
        fit(self._scales["x"], places, margin=0.01)
        fit(self._scales["y"], line, compared)
        for mark, series in ((self._line, line), (self._other, compared)):
            kept = _outline(series)
            draw_line(mark, places[kept], series[kept])
        assign(self._line, opacities=[0.35 if stale else 1.0])
        assign(self._dots, x=places[dots], y=line[dots])
        # Names stand mid-way along equal stretches, where they cannot run off either end.
        ticks = min(self._ticks, (len(ops) + 1) // 2)
        named = ((np.arange(ticks) + 0.5) * (len(ops) - 1) / max(ticks, 1)).astype(int)
        names = tick_names([ops[place] for place in named])
        assign(self._names, x=named, y=0 * named, text=np.array(names, str))
        assign(self._marks, tick_values=named, visible=bool(ops))
        label_round_values(self._values)

    def _brush_moved(self, _change: object) -> None:
        ends = self._brush.selected
        if self._brush.brushing or ends is None or len(ends) != 2:
            return
        ops = self._ops[max(0, int(np.ceil(min(ends)))) : max(0, int(max(ends)) + 1)]
        self._brushed = set(ops)
        if not ops:
            self._brush.selected = None
        self._on_brush(ops)


def _outline(values: np.ndarray) -> np.ndarray:
    """The positions of the lowest and the highest value in each stretch, so that thinning loses no spike."""
    known = np.flatnonzero(~np.isnan(values))
    if len(known) <= 2 * MOST_STRETCHES:
        return known
    stretches = np.array_split(known, MOST_STRETCHES)
    return np.unique([part[pick(values[part])] for part in stretches for pick in (np.argmin, np.argmax)])


def tick_names(ops: Sequence[str]) -> list[str]:
    """Short names that say where in the model each op is, and that tell the ops apart."""
    own_parts = list(ops)
    while len({part.partition(".")[0] for part in own_parts}) == 1 and all("." in part for part in own_parts):
        own_parts = [part.partition(".")[2] for part in own_parts]
    for names in (map(_landmark, ops), own_parts, ops):
        texts = [shortened(name, NAME_LENGTH) for name in names]
        if len(set(texts)) == len(texts):
            return texts
    return [part if len(part) <= NAME_LENGTH else f"{part[:5]}…{part[6 - NAME_LENGTH :]}" for part in own_parts]


def _landmark(op: str) -> str:
    """The numbered block that an op is in, which says where in the model it is; or else its outermost module."""
    block = re.match(r".*?\.\d+(?=\.)", op)
    return block[0] if block else op.partition(".")[0] if op.count(".") == 1 else op
