"""What our anywidgets share."""

import threading
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets


def bundle(name: str) -> str:
    """The text of a built file. Given a path instead, anywidget would keep every widget alive to watch it."""
    return (files("qwidget.widgets") / "static" / name).read_text(encoding="utf-8")


class Control(anywidget.AnyWidget):
    """An anywidget whose changing traits live in `state`, a plain widget that its script looks up.

    If a script takes two seconds to load, as on a busy page, anywidget ignores all later updates of its own model.
    """

    state = traitlets.Instance(ipywidgets.Widget).tag(sync=True, **ipywidgets.widget_serialization)

    def __init__(self, state: ipywidgets.Widget, css_class: str) -> None:
        super().__init__(state=state, _dom_classes=css_class.split())
        self._updating = threading.Lock()
        self.on_msg(lambda _widget, message, _buffers: self.receive(message))

    def update(self, **traits: object) -> None:
        """Set traits of the state in one message. `hold_sync` alone would lose what another thread sets meanwhile."""
        with self._updating, self.state.hold_sync():
            for name, value in traits.items():
                setattr(self.state, name, value)

    def receive(self, message: dict[str, Any]) -> None:
        raise NotImplementedError
