"""HTML with buttons in it; `js/src/controls/markup.ts` is its other half."""

from collections.abc import Callable
from typing import Any

import ipywidgets
import traitlets

from qwidget.widgets.controls.control import Control
from qwidget.widgets.text.markup import join


class MarkupState(ipywidgets.Widget):
    html = traitlets.Unicode().tag(sync=True)
    settled = traitlets.Int(0).tag(sync=True)


class MarkupView(Control):
    """For content whose length varies: widgets made while a page reloads would break ipywidgets' registry."""

    KIND = "markup"

    def __init__(self, css_class: str, on_action: Callable[..., None] = lambda *action: None) -> None:
        super().__init__(MarkupState(), css_class)
        self._on_action = on_action

    def show(self, *parts: str) -> None:
        self.update(html=str(join(parts)))

    def receive(self, message: dict[str, Any]) -> None:
        self._on_action(*message["action"])
        if message.get("input"):  # a choice that was refused springs back
            self.update(settled=self.state.settled + 1)
