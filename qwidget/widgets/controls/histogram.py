"""A site's histogram with its range as a slider; `js/src/controls/histogram.ts` is its other half.

It is not a bqplot figure because its handles must take the keyboard, and follow a drag with no kernel.
"""

from collections.abc import Callable
from typing import Any

import ipywidgets
import traitlets

from qwidget.widgets.controls.control import Control


class HistogramState(ipywidgets.Widget):
    site = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    settled = traitlets.Int(0).tag(sync=True)


class Histogram(Control):
    KIND = "histogram"

    def __init__(self, on_range: Callable[[Any, float, float], None]) -> None:
        """`on_range` gets the `name` of the site that was on show, and the ends that were chosen."""
        super().__init__(HistogramState(), "qw-range")
        self._on_range = on_range

    def receive(self, message: dict[str, Any]) -> None:
        try:
            self._on_range(message["name"], *message["range"])
        finally:
            self.update(settled=self.state.settled + 1)
