"""Cost against measured error: a point for each recipe that the tuner tried."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import bqplot
import numpy as np

from qwidget.widgets.charts.figure import (
    ACCENT,
    CLIP,
    ERROR,
    FAINT,
    assign,
    draw_line,
    drawable,
    figure,
    fit,
    label_round_values,
    linear_scales,
    value_axis,
)


class Point(NamedTuple):
    extra_cost: float  # a share of the first recipe's
    value: float
    met: bool
    current: bool
    lucky: bool = False  # it meets the target, but not with its rounding re-rolled


class CostCurve:
    def __init__(self, on_click: Callable[[int], None]) -> None:
        """`on_click` gets the point's position in the sequence that was shown."""
        self._scales = scales = linear_scales()
        self._drawn: list[int] = []
        self._limit = bqplot.Lines(scales=scales, colors=[CLIP], line_style="dashed", stroke_width=1.25)
        self._front = bqplot.Lines(scales=scales, colors=[FAINT], stroke_width=1.25)
        self._ring = bqplot.Scatter(scales=scales, colors=[ACCENT], fill=False, default_size=330, apply_clip=False)
        self._points = bqplot.Scatter(scales=scales, default_size=110, apply_clip=False)
        self._points.on_element_click(lambda _, event: on_click(self._drawn[event["data"]["index"]]))
        self._axes = [bqplot.Axis(scale=scales["x"]), value_axis(scales["y"])]
        self.figure = figure([self._limit, self._front, self._ring, self._points], self._axes, left=48, right=24)

    def show(
        self, points: Sequence[Point], *, higher_is_better: bool, target: float = np.nan, budget: float = np.nan
    ) -> None:
        """A dashed line marks the `target` value or else the `budget`, which is an extra cost."""
        costs = np.array([point.extra_cost for point in points], float)
        values = drawable([*(point.value for point in points), target])[:-1]
        self._drawn = drawn = np.flatnonzero(~np.isnan(values)).tolist()
        merit = values if higher_is_better else -values
        front: list[int] = []
        for index in sorted(drawn, key=lambda index: (costs[index], -merit[index])):
            if not front or merit[index] > merit[front[-1]]:
                front.append(index)
        current = [index for index in drawn if points[index].current]
        fit(self._scales["x"], costs, [budget], margin=0.05)
        fit(self._scales["y"], values, [target], margin=0.08)
        across, up = (np.array([self._scales[axis].min, self._scales[axis].max]) for axis in "xy")
        colours = [CLIP if points[index].lucky else ACCENT if points[index].met else ERROR for index in drawn]
        if np.isnan(budget):
            draw_line(self._limit, across, drawable([target, target]))
        else:
            draw_line(self._limit, np.full(2, budget), up)
        draw_line(self._front, costs[front], values[front])
        assign(self._ring, x=costs[current], y=values[current])
        assign(self._points, x=costs[drawn], y=values[drawn], colors=colours or [ERROR])
        label_round_values(self._axes[0], most=7, tick_format=".4~%")
        label_round_values(self._axes[1], most=6)
