"""A site's histogram with its range as a slider; `js/src/entries/histogram.ts` is its other half.

It is not a bqplot figure because its handles must take the keyboard, and follow a drag with no kernel.
"""

from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from qwidget.widgets.controls import bundle


class Histogram(anywidget.AnyWidget):
    _esm = bundle("histogram.js")

    site = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    settled = traitlets.Int(0).tag(sync=True)

    def __init__(self, on_range: Callable[[Any, float, float], None]) -> None:
        """`on_range` gets the `name` of the site that was on show, and the ends that were chosen."""
        super().__init__()
        self._on_range = on_range
        self.on_msg(self._receive)

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        try:
            self._on_range(message["name"], *message["range"])
        finally:
            self.settled += 1
