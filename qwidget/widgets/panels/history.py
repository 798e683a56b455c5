"""The History tab: each edit with its error and cost. A click goes back to it, and two ticks compare two."""

import json
from collections.abc import Iterator

from markupsafe import Markup

from qwidget.recipes.history import Entry
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.comparison import Comparison, measure_differences
from qwidget.widgets.panels.headline import (
    MOST_OUTPUTS,
    compute_text,
    cost_of,
    error_change,
    measure_noise,
    worst_outputs,
)
from qwidget.widgets.panels.parts import counted, listing, stack
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import FILTERS
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency


def _measure_entries(session: Session) -> Iterator[object]:
    for entry in session.history.entries:
        yield from session.study.measure(entry.plan.setting, [session.style.metric])
    for entry in session.view.pair(session.history) or ():
        yield from measure_noise(session, entry.plan)
    yield from measure_differences(session)


class HistoryTab:
    title = "History"
    needs = (Task(Urgency.CHANGE, "history", _measure_entries, [RECIPE, "metric", "compared", *FILTERS], tab=title),)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries, self._comparison = MarkupView("qw-scroll qw-history", self._act), Comparison(session)
        self.widget = stack(self._entries, self._comparison.widget)

    def paint(self) -> None:
        """Each output has a column of its own, so that a change never compares one output with another."""
        session, style, outputs = self._session, self._session.style, self._session.layout.outputs
        entries, current = session.history.snapshot()
        scores = [session.study.known(entry.plan.setting.key, [style.metric]) for entry in entries]
        shown = sorted(worst_outputs(session, *filter(None, scores))[:MOST_OUTPUTS])
        rows = []
        for position, (entry, score) in enumerate(zip(entries, scores, strict=True)):
            cells: list[str] = []
            previous = entries[position - 1].plan if position else None
            for output in shown:
                value = style.text(score.of(style.metric)[output]) if score else session.missing_text
                cells += [value, error_change(session, entry.plan, previous, output)]
            link = button("qw-link", entry.label, position, title="Go to this recipe")
            weights = number_text(cost_of(entry.plan)["weight_bytes"], "bytes")
            rows.append([join([self._tick(entry, position), link]), *cells, weights, compute_text(entry.plan)])
        names = [f"{outputs[output].name} · {style.name}" if len(outputs) > 1 else style.name for output in shown]
        headings = ["edit", *(text for name in names for text in (name, "change")), "weights", "compute"]
        rest = len(session.outputs) - len(shown)
        note = tag("p.qw-note", f"The Output filter has {counted(rest, 'more output')}.") if rest else ""
        self._entries.show(listing(headings, rows, current), note)
        self._comparison.paint()

    def _tick(self, entry: Entry, position: int) -> Markup:
        view, label = self._session.view, f"Compare {entry.label}"
        pair = view.pair(self._session.history) or ()
        letter = next((letter for letter, each in zip("AB", pair, strict=False) if each is entry), "")
        action = json.dumps([position])
        box = tag("input", type="checkbox", checked=view.compares(entry), data_action=action, aria_label=label)
        return tag("label.qw-tick", box, tag("b", letter), title="Tick two entries to compare them")

    def _act(self, position: int, is_ticked: bool | None = None) -> None:
        """A link goes to its entry. A third tick takes the place of the first."""
        session, entries = self._session, self._session.history.entries
        if is_ticked is None:
            with session.editing():
                session.history.go_to(position)
        elif position < len(entries):
            others = [entry for place, entry in enumerate(entries) if place != position]
            kept = [entry for entry in session.view.compared if any(entry is each for each in others)]
            session.look(compared=(*kept[-1:], entries[position]) if is_ticked else tuple(kept))
