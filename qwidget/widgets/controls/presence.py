"""An invisible widget that brings the styles and reports how many views the page shows."""

from collections.abc import Callable

import anywidget
import traitlets

from qwidget.widgets.controls.control import bundle


class Presence(anywidget.AnyWidget):
    _esm = bundle("presence.js")
    _css = bundle("dashboard.css")

    snapshot_class = traitlets.Unicode().tag(sync=True)

    def __init__(self, snapshot_class: str, on_views: Callable[[int], None]) -> None:
        super().__init__(snapshot_class=snapshot_class, _dom_classes=["qw-presence"])
        self.on_msg(lambda _widget, message, _buffers: on_views(message["views"]))
