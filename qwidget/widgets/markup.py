"""The only way in which the dashboard writes HTML. Text that is not `Markup` is escaped, as a name must be."""

import json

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
    """A dotted name that wraps after a dot."""
    return escape(name).replace(".", Markup(".<wbr>"))


def button(classes: str, label: str, *action: object, **attributes: object) -> Markup:
    """A button whose click calls its `MarkupView`'s handler with `action` as the arguments."""
    return tag(f"button.{classes}", label, type="button", data_action=json.dumps(action), **attributes)
