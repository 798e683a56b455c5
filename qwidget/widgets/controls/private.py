"""Markup that holds the user's data; `js/src/controls/private.ts` is its other half."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from qwidget.widgets.controls.control import Control
from qwidget.widgets.text.markup import join


class PrivateView(Control):
    """Jupyter may save traits into the notebook. So this markup travels in messages, and each new view asks for it."""

    KIND = "private"

    def __init__(
        self,
        css_class: str,
        on_action: Callable[..., None] = lambda *action: None,
        on_render: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(ipywidgets.Widget(), css_class)
        self._on_action, self._on_render = on_action, on_render
        self.html = ""

    def show(self, *parts: str) -> None:
        with self._updating:
            if (html := str(join(parts))) != self.html:
                self.html = html
                self.state.send({"html": html})

    def receive(self, message: dict[str, Any]) -> None:
        if "action" in message:
            self._on_action(*message["action"])
        else:
            self._on_render()
            with self._updating:
                self.state.send({"html": self.html})
