"""The History tab: each edit with its error and cost. A click goes back to it."""

from collections.abc import Iterator

from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.headline import MOST_OUTPUTS, compute_text, cost_of, error_change, worst_outputs
from qwidget.widgets.panels.parts import counted, listing
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import button, tag
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency


def _measure_entries(session: Session) -> Iterator[object]:
    for entry in session.history.entries:
        yield from session.study.measure(entry.plan.setting, [session.style.metric])


class HistoryTab:
    title = "History"
    needs = (Task(Urgency.CHANGE, "history", _measure_entries, [RECIPE, "metric"], tab=title),)

    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = MarkupView("qw-scroll qw-history", self._go_to)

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
            rows.append([link, *cells, weights, compute_text(entry.plan)])
        names = [f"{outputs[output].name} · {style.name}" if len(outputs) > 1 else style.name for output in shown]
        headings = ["edit", *(text for name in names for text in (name, "change")), "weights", "compute"]
        rest = len(session.outputs) - len(shown)
        note = tag("p.qw-note", f"The Output filter has {counted(rest, 'more output')}.") if rest else ""
        self.widget.show(listing(headings, rows, current), note)

    def _go_to(self, position: int) -> None:
        with self._session.editing():
            self._session.history.go_to(position)
