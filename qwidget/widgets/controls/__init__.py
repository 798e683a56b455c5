"""The Python halves of the widgets that are written in TypeScript, in `js/`."""

from importlib.resources import files


def bundle(name: str) -> str:
    """The text of a built file. Given a path instead, anywidget would keep every widget alive to watch it."""
    return (files("qwidget.widgets") / "static" / name).read_text(encoding="utf-8")
