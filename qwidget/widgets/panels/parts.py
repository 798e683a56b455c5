"""Small pieces that several panels are built from."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ipywidgets
from markupsafe import Markup

from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import State
from qwidget.widgets.state.cells import RankedRows
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import join, tag


def line(*children: ipywidgets.Widget, css_class: str = "") -> ipywidgets.Box:
    """Side by side, wrapping where the window is narrow."""
    return ipywidgets.Box(children, _dom_classes=["qw-line", *css_class.split()])


def stack(*children: ipywidgets.Widget, css_class: str = "qw-stack") -> ipywidgets.VBox:
    return ipywidgets.VBox(children, _dom_classes=css_class.split())


def push_button(text: str, tooltip: str, on_click: Callable[[], None], css_class: str = "") -> ipywidgets.Button:
    button = ipywidgets.Button(description=text, tooltip=tooltip, _dom_classes=css_class.split())
    button.on_click(lambda _: on_click())
    return button


def set_visible(widget: ipywidgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


class TitledChart:
    """A figure under a line that names it and its colours."""

    def __init__(self, figure: ipywidgets.Widget) -> None:
        self._title = MarkupView("qw-chart-title")
        self.widget = stack(self._title, figure, css_class="")

    def name(self, title: str, **keys: str | None) -> None:
        """`keys` maps the `qw-key-*` classes of the style sheet to their meanings here."""
        legend = [tag(f"span.qw-key.qw-key-{kind}", text) for kind, text in keys.items() if text]
        self._title.show(tag("b", title), *legend)


class Inputs:
    """Tells a user's change of a control from the panel's own: ipywidgets reports both alike."""

    def __init__(self) -> None:
        self._setter: int | None = None  # a thread

    def watch(self, control: Any, on_input: Callable[[Any], None]) -> None:
        def changed(change: dict[str, Any]) -> None:
            if self._setter != threading.get_ident():
                on_input(change["new"])

        control.observe(changed, "value")

    @contextmanager
    def quietly(self) -> Iterator[None]:
        self._setter = threading.get_ident()
        try:
            yield
        finally:
            self._setter = None


class Changes:
    """Spares a panel from painting again what it painted last time."""

    def __init__(self) -> None:
        self._last: tuple[object, ...] = ()

    def among(self, *sources: object) -> bool:
        """Whether any of these is another object than at the last call."""
        last, self._last = self._last, sources
        return len(last) != len(sources) or any(new is not old for new, old in zip(sources, last, strict=True))


def choose(dropdown: ipywidgets.Dropdown, options: Sequence[tuple[str, Any]], value: Any, label: str) -> None:
    """Show a value, as an extra option called `label` if it is none of the usual ones."""
    options = tuple(options) if any(value == each for _, each in options) else (*options, (label, value))
    if options != dropdown.options:
        dropdown.options = options
    dropdown.value = value


def listing(headings: Sequence[str], rows: Sequence[Sequence[str]], current: int | None = None) -> Markup:
    """A short table, in which the row at `current` is highlighted."""
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    body = join(
        tag("tr", *(tag("td", cell) for cell in row), aria_current="true" if number == current else None)
        for number, row in enumerate(rows)
    )
    return tag("table.qw-list", tag("thead", head), tag("tbody", body))


def counted(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def at_outputs(session: Session) -> str:
    """Names the outputs that the Output filter has picked, as in " at boxes"."""
    return f" at {', '.join(session.outputs)}" if session.view.output_names else ""


def cell_text(ranking: RankedRows, variant: str, *, unit: bool = False) -> Markup:
    """A cell of a ranking of one row, as the table would show it."""
    (value,), (state,) = ranking.values(variant), ranking.states(variant)
    text = ranking.style.text(value) if unit else ranking.style.digits(value)
    if state == State.STALE:
        return tag("span.qw-stale", text)
    words = {State.ESTIMATE: f"≈{text}", State.FAILED: "fails", State.EMPTY: "–", State.UNDEFINED: "NaN"}
    return join([words.get(state, text)])
