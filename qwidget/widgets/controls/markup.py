"""HTML with buttons in it, and the only way in which the dashboard writes HTML."""

import json
from collections.abc import Callable, Iterable
from html import escape
from typing import Any

import ipywidgets
import traitlets

from qwidget.widgets.controls.control import Control, bundle


class Html(str):
    """Text that is markup already. Any other string is escaped, so a name can hold any characters."""


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(selector: str, *children: str, **attributes: object) -> Html:
    """An element: `tag("span.qw-note", "hi", aria_label="greeting")`. None and False drop an attribute."""
    name, *classes = selector.split(".")
    written = "".join(
        f' {key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in {"class": " ".join(filter(None, classes)) or None, **attributes}.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{written}>{join(children)}</{name}>")


def breakable(name: str) -> Html:
    """A dotted name that wraps after a dot."""
    return Html(escape(name).replace(".", ".<wbr>"))


def button(classes: str, label: str, *action: object, **attributes: object) -> Html:
    """A button whose click calls the `Markup`'s handler with `action` as its arguments."""
    return tag(f"button.{classes}", label, type="button", data_action=json.dumps(action), **attributes)


class MarkupState(ipywidgets.Widget):
    html = traitlets.Unicode().tag(sync=True)


class Markup(Control):
    """For content whose length varies: widgets made while a page reloads would break ipywidgets' registry."""

    _esm = bundle("markup.js")

    def __init__(self, css_class: str, on_action: Callable[..., None] = lambda *action: None) -> None:
        super().__init__(MarkupState(), css_class)
        self._on_action = on_action

    def show(self, *parts: str) -> None:
        self.update(html=join(parts))

    def receive(self, message: dict[str, Any]) -> None:
        self._on_action(*message["action"])
