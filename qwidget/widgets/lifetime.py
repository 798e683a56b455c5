"""When a dashboard lives and dies.

ipywidgets keeps every widget, and all that it refers to, until it is closed. A dashboard instead lives while
a variable or a notebook output refers to it, and closes its widgets when it is collected.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ipywidgets import Widget
from ipywidgets.widgets import widget as widget_module

_instances: Any = getattr(widget_module, "_instances", None)
if _instances is None:  # ipywidgets 7
    _instances = Widget.widgets
_on_show: set["Outputs"] = set()


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """A callback that does not keep the method's object alive, and does nothing once it is gone."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return call


def register_weakly(widget: Widget) -> None:
    _instances[widget.model_id] = weakref.proxy(widget)
    widget.comm.on_msg(weakly(widget._handle_msg))


def parts_of(roots: Iterable[object]) -> list[Widget]:
    """The open widgets among these, and those that they are made of: children, layouts, marks, scales."""
    found: dict[str, Widget] = {}
    waiting = list(roots)
    while waiting:
        item = waiting.pop()
        if isinstance(item, Widget):
            if item.comm is not None and item.model_id not in found:
                found[item.model_id] = item
                waiting.extend(getattr(item, key) for key in item.keys)
        elif isinstance(item, dict | list | tuple):
            waiting.extend(item.values() if isinstance(item, dict) else item)
    return list(found.values())


def close_all(roots: Iterable[object]) -> None:
    for widget in parts_of(roots):
        widget.close()


def last_restore() -> object:
    """Changes whenever a page asks the kernel for all its widgets, as after a reload and always in Voila."""
    return Widget._control_comm


def notebook_shell() -> Any:
    """The IPython shell, if it is a kernel's."""
    from IPython import get_ipython

    shell = get_ipython()
    return shell if hasattr(shell, "kernel") else None


class Outputs:
    """Keeps a dashboard alive while a notebook shows it, and reports when that starts and ends."""

    def __init__(self, dashboard: object, on_shown: Callable[[bool], None]) -> None:
        self._dashboard = weakref.ref(dashboard)
        self._on_shown = on_shown
        self._kept: object = None
        self._cells: set[str | None] = set()

    def displayed(self) -> None:
        """The running cell has displayed the dashboard; its view may take a while to appear."""
        if shell := notebook_shell():
            self._cells.add(shell.get_parent().get("metadata", {}).get("cellId"))
            if _cell_starts not in shell.events.callbacks["pre_run_cell"]:
                shell.events.register("pre_run_cell", _cell_starts)
            self._set_shown(True)

    def count_views(self, views: int) -> None:
        self._set_shown(views > 0)

    def release(self) -> None:
        _on_show.discard(self)
        self._kept = None

    def _set_shown(self, shown: bool) -> None:
        self._on_shown(shown)
        if shown:
            self._kept = self._dashboard()
            _on_show.add(self)
        else:
            self.release()


def _cell_starts(info: Any) -> None:
    """A cell that runs again loses its output. The page says so too, but may be heard only after the cell."""
    cell = getattr(info, "cell_id", None)
    for outputs in list(_on_show):
        if cell is not None and cell in outputs._cells:
            outputs._cells.remove(cell)
            if not outputs._cells:
                outputs._set_shown(False)
