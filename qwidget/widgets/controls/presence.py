"""An invisible widget that brings the styles and reports how many views the page shows, and where the pointer is."""

from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from qwidget.widgets.controls.control import bundle


class Presence(anywidget.AnyWidget):
    _esm = bundle("presence.js")
    _css = bundle("dashboard.css")

    snapshot_class = traitlets.Unicode().tag(sync=True)

    def __init__(self, snapshot_class: str, on_views: Callable[[int], None], on_aim: Callable[[bool], None]) -> None:
        """`on_aim` hears whether the pointer is over an inspector."""
        super().__init__(snapshot_class=snapshot_class, _dom_classes=["qw-presence"])

        def receive(_widget: object, message: dict[str, Any], _buffers: object) -> None:
            on_aim(message.get("aiming", False))
            if "views" in message:
                on_views(message["views"])

        self.on_msg(receive)
