"""The only way in which the dashboard writes HTML. Text that is not `Markup` is escaped, as a name must be."""

import json
from collections.abc import Mapping

from markupsafe import Markup, escape

join = Markup().join


def tag(selector: str, *children: str, **attributes: object) -> Markup:
    """An element: `tag("span.qw-note", "hi", aria_label="greeting")`. None and False drop an attribute."""
    name, *classes = selector.split(".")
    written = join(
        Markup(' {}="{}"').format(key.replace("_", "-"), str(value))
        for key, value in {"class": " ".join(filter(None, classes)) or None, **attributes}.items()
        if value is not None and value is not False
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, written, join(children))


def breakable(name: str) -> Markup:
    """A name that wraps after each step of its path."""
    step = "/" if "/" in name else "."
    return escape(name).replace(step, Markup("{}<wbr>").format(step))


def button(classes: str, label: str, *action: object, **attributes: object) -> Markup:
    """A button whose click calls its `MarkupView`'s handler with `action` as the arguments."""
    return tag(f"button.{classes}", label, type="button", data_action=json.dumps(action), **attributes)


def dropdown(
    label: str, options: Mapping[str, object], current: str, *action: object, help: str, disabled: bool = False
) -> Markup:
    """A choice among `options`, by their texts. The handler gets `action` and then the chosen value."""
    items = [tag("option", text, value=json.dumps(value), selected=text == current) for text, value in options.items()]
    if current not in options:
        items.append(tag("option", current, selected=True, disabled=True))
    menu = tag("select", *items, data_action=json.dumps(action), aria_label=label or help, disabled=disabled)
    return tag("label", label, " ", menu, title=help)


def checkbox(label: str, checked: bool, *action: object, help: str, disabled: bool = False) -> Markup:
    """The handler gets `action` and then whether the box is ticked."""
    box = tag("input", type="checkbox", checked=checked, data_action=json.dumps(action), disabled=disabled)
    return tag("label", box, label, title=help)
