"""An invisible widget that brings the script and the styles, and reports the page's views, pointer and Escape."""

from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets

from qwidget.widgets.controls.control import Control


def bundle(name: str) -> str:
    """The text of a built file. Given a path instead, anywidget would keep every widget alive to watch it."""
    return (files("qwidget.widgets") / "static" / name).read_text(encoding="utf-8")


class Roster(ipywidgets.Widget):
    """A plain widget, since an anywidget whose script was slow to load ignores updates."""

    controls: "traitlets.List[str]" = traitlets.List().tag(sync=True)


class Presence(anywidget.AnyWidget):
    _esm = bundle("dashboard.js")
    _css = bundle("dashboard.css")

    snapshot_class = traitlets.Unicode().tag(sync=True)
    roster = traitlets.Instance(Roster).tag(sync=True, **ipywidgets.widget_serialization)

    def __init__(
        self,
        snapshot_class: str,
        on_views: Callable[[int], None],
        on_aim: Callable[[bool], None],
        on_escape: Callable[[], None],
    ) -> None:
        """`on_aim` hears whether the pointer is over an inspector."""
        super().__init__(snapshot_class=snapshot_class, roster=Roster(), _dom_classes=["qw-presence"])

        def receive(_widget: object, message: dict[str, Any], _buffers: object) -> None:
            if "escape" in message:
                on_escape()
                return
            on_aim(message.get("aiming", False))
            if "views" in message:
                on_views(message["views"])

        self.on_msg(receive)

    def draw(self, widgets: Iterable[ipywidgets.Widget]) -> None:
        """Have the script draw the controls among these."""
        self.roster.controls = [widget.model_id for widget in widgets if isinstance(widget, Control)]
