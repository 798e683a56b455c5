"""What the widgets that our script draws share."""

import threading
from typing import Any, ClassVar

import ipywidgets
import traitlets


class Control(ipywidgets.DOMWidget):
    """An empty element, in which the dashboard's one script draws the traits of `state`; see `js/src/mount.ts`.

    It is no anywidget. Each of those loads a module of its own, and if that takes two seconds, as among dozens on a
    busy page, it logs an error and ignores all later updates.
    """

    KIND: ClassVar[str]
    """Its file in `js/src/controls/`."""

    _view_name = traitlets.Unicode("DOMWidgetView").tag(sync=True)
    _view_module = traitlets.Unicode("@jupyter-widgets/base").tag(sync=True)
    _view_module_version = traitlets.Unicode(ipywidgets.Widget._model_module_version.default_value).tag(sync=True)

    kind = traitlets.Unicode().tag(sync=True)
    state = traitlets.Instance(ipywidgets.Widget).tag(sync=True, **ipywidgets.widget_serialization)

    def __init__(self, state: ipywidgets.Widget, css_class: str) -> None:
        super().__init__(kind=self.KIND, state=state, _dom_classes=css_class.split())
        self._updating = threading.Lock()
        self.on_msg(lambda _widget, message, _buffers: self.receive(message))

    def update(self, **traits: object) -> None:
        """Set traits of the state in one message. `hold_sync` alone would lose what another thread sets meanwhile."""
        with self._updating, self.state.hold_sync():
            for name, value in traits.items():
                setattr(self.state, name, value)

    def receive(self, message: dict[str, Any]) -> None:
        raise NotImplementedError
