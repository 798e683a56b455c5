"""The worst sites as bars, each split into clipping and rounding."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import bqplot
import numpy as np

from qwidget.widgets.charts.figure import CLIP, ERROR, ROUND, assign, drawable, figure, labels, shortened
from qwidget.widgets.controls.table import RowKey

SLOTS = 8
NAME_LENGTH = 31


@dataclass(frozen=True)
class SiteBar:
    key: RowKey
    length: float
    clip_share: float  # NaN until both parts are known.
    label: str
    measured: bool


class WorstSitesChart:
    def __init__(self, on_select: Callable[[list[RowKey]], None]) -> None:
        self._keys: list[RowKey] = []
        self._on_select = on_select
        # Bars stand in fixed slots. Names as positions would overlap where two shorten to the same text.
        slots = np.arange(SLOTS)
        places = bqplot.LinearScale(min=-0.5, max=SLOTS - 0.5, reverse=True, allow_padding=False)
        lengths = bqplot.LinearScale(min=0, max=1.2, allow_padding=False)
        shared = {"x": slots, "scales": {"x": places, "y": lengths}, "orientation": "horizontal"}
        self._bars = bqplot.Bars(y=np.zeros((3, SLOTS)), colors=[CLIP, ROUND, ERROR], padding=0.35, **shared)
        self._bars.opacity_mode = "group"
        # A band over each whole row takes the clicks, so that the shortest bar is as easy to hit.
        self._bands = bqplot.Bars(y=np.full(SLOTS, 1.2), colors=["var(--qw-accent)"], padding=0, **shared)
        self._bands.opacities = [0.0] * SLOTS
        self._bands.on_element_click(self._clicked)
        self._values = labels(lengths, places, x_offset=5)
        self._names = labels(lengths, places, x_offset=-8, align="end")
        self.figure = figure([self._bars, self._values, self._names, self._bands], [], left=200, right=36, bottom=6)

    def show(self, bars: Sequence[SiteBar], selected: Collection[RowKey]) -> None:
        self._keys = [bar.key for bar in bars]
        spare = SLOTS - len(bars)
        lengths = np.array([bar.length for bar in bars] + [0.0] * spare)
        longest = lengths[np.isfinite(lengths)].max(initial=0) or 1.0
        lengths = np.nan_to_num(drawable(np.minimum(lengths / longest, 1)))
        shares = np.array([bar.clip_share for bar in bars] + [0.0] * spare)
        parts = np.nan_to_num([shares, 1 - shares, np.isnan(shares)]) * lengths
        names = [shortened(f"{op} · {stub}", NAME_LENGTH) for op, stub in self._keys]
        opacities = [1.0 if bar.measured else 0.45 for bar in bars] + [0.0] * spare
        assign(self._bars, y=parts, opacities=opacities)
        slots = np.arange(len(bars))
        assign(self._values, x=lengths[slots], y=slots, text=np.array([bar.label for bar in bars], str))
        assign(self._names, x=0 * slots, y=slots, text=np.array(names, str))
        assign(self._bands, opacities=[0.16 * (key in selected) for key in self._keys] + [0.0] * spare)

    def _clicked(self, _mark: object, event: dict) -> None:
        slot = event["data"]["index"]
        self._on_select(self._keys[slot : slot + 1])
