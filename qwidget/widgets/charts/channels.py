"""The range of each channel of a tensor."""

import bqplot
import numpy as np
from numpy.typing import ArrayLike

from qwidget.widgets.charts.figure import (
    CLIP,
    ERROR,
    assign,
    draw_line,
    drawable,
    figure,
    fit,
    label_round_values,
    linear_scales,
    value_axis,
)

MOST_COLUMNS = 256


class ChannelChart:
    def __init__(self) -> None:
        self._scales = scales = linear_scales()
        self._band = bqplot.Lines(
            scales=scales,
            colors=[ERROR],
            stroke_width=0.75,
            fill="inside",
            fill_colors=[ERROR],
            fill_opacities=[0.5],
        )
        self._ends = bqplot.Lines(scales=scales, colors=[CLIP], stroke_width=1, line_style="dashed")
        self._axes = [
            bqplot.Axis(scale=scales["x"], grid_lines="none"),
            value_axis(scales["y"]),
        ]
        self.figure = figure([self._band, self._ends], self._axes, left=40, right=8, bottom=20)

    def show(self, lows: ArrayLike, highs: ArrayLike, ends: tuple[float, float] | None) -> None:
        """`ends` is the range that all the channels share, if they do."""
        lows, highs = np.nan_to_num(drawable(np.array([lows, highs])))
        # Where there are more channels than pixels, a column spans its channels, so that no outlier is lost.
        starts = np.arange(0, len(lows), -(-len(lows) // MOST_COLUMNS))
        sides = np.repeat(np.append(starts, len(lows)), 2)[1:-1] - 0.5
        top = np.repeat(np.maximum.reduceat(highs, starts), 2)
        bottom = np.repeat(np.minimum.reduceat(lows, starts), 2)
        limits = np.array(ends or (np.nan, np.nan))
        assign(self._band, x=np.concatenate([sides, sides[::-1]]), y=np.concatenate([top, bottom[::-1]]))
        draw_line(self._ends, sides[[0, -1]], np.stack([limits, limits], axis=1))
        fit(self._scales["x"], sides, margin=0)
        fit(self._scales["y"], top, bottom, limits)
        label_round_values(self._axes[0], most=min(5, len(lows)))
        label_round_values(self._axes[1], most=4)
