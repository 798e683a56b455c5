"""The History tab: each edit with its error and cost. A click goes back to it."""

from collections.abc import Iterator

from qwidget.numerics.metrics import parse_metric
from qwidget.widgets.agenda import RECIPE, Task, Urgency
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.markup import button
from qwidget.widgets.metrics import bytes_text
from qwidget.widgets.panels.headline import change_text, compute_text, cost_of, worst_outputs
from qwidget.widgets.panels.parts import listing
from qwidget.widgets.session import Session


def _measure_entries(session: Session) -> Iterator[object]:
    for entry in session.history.entries:
        yield from session.study.measure(entry.plan.setting)


class HistoryTab:
    title = "History"
    needs = (Task(Urgency.CHANGE, "history", _measure_entries, [RECIPE], tab=title),)

    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = MarkupView("qw-scroll qw-history", self._go_to)

    def paint(self) -> None:
        session, style = self._session, self._session.style
        metric, rows, before = parse_metric(style.name), [], None
        for position, entry in enumerate(session.history.entries):
            value, change, noise = None, "", session.results.noise.get(entry.plan)
            if score := session.study.known(entry.plan.setting.key):
                output = worst_outputs(session, score)[0]
                value = score.of(metric)[output]
                if before is not None:
                    change = change_text(session, value, before, noise[style.name][output] if noise else None)
            before = value
            rows.append(
                [
                    button("qw-link", entry.label, position, title="Go to this recipe", disabled=not session.editable),
                    "…" if value is None else style.text(value),
                    change,
                    bytes_text(cost_of(entry.plan)["weight_bytes"]),
                    compute_text(entry.plan),
                ]
            )
        error = style.name if len(session.outputs) == 1 else f"worst {style.name}"
        self.widget.show(listing(["edit", error, "change", "weights", "compute"], rows, session.history.position))

    def _go_to(self, position: int) -> None:
        with self._session.editing():
            self._session.history.go_to(position)
