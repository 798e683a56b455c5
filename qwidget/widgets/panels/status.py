"""What the worker is doing, the buttons that stop and restart it, and what went wrong."""

import traceback

from markupsafe import Markup

from qwidget.errors import QwidgetError
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import line, push_button, set_visible
from qwidget.widgets.state.cells import CAUSES, OTHER_DTYPES
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, join, tag


class Status:
    needs = ()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._progress = MarkupView("qw-progress")
        self._stop = push_button("Stop", "Stop measuring. What is finished is kept", self._stop_work)
        self._rerun = push_button("Re-run", "Measure whatever is missing or out of date", session.run)
        for each in (self._stop, self._rerun):
            set_visible(each, session.editable)
        self.widget = line(self._progress, self._stop, self._rerun, css_class="qw-work")
        self.notice = MarkupView("qw-notice", self._dismiss)

    def paint(self) -> None:
        session = self._session
        jobs, cells, rows = session.worker.jobs, session.cells, session.rows
        self._stop.disabled = not jobs
        main = ["restored"] if session.view.ranking == "gain" else CAUSES
        words = f"{cells.measured(main)[rows].sum():,}/{len(rows):,} exact"
        if jobs:
            columns = {*main, *CAUSES, *OTHER_DTYPES, "cumulative", "tuned_cumulative"}
            share = sum(cells.measured([each])[rows].sum() for each in columns) / max(len(columns) * len(rows), 1)
            meter = tag("span.qw-meter", tag("span", style=f"width: {share:.0%}"))
            doing = "Waiting for the cell" if session.worker.is_delayed else jobs[0].label
            self._progress.show(tag("span.qw-busy", doing), " ", meter, " ", tag("span", words))
        else:
            self._progress.show(tag("span.qw-idle", f"Stopped · {words}" if session.agenda.stopped else words))
        self.notice.show(_failure(*session.failure) if session.failure else "")

    def _stop_work(self) -> None:
        with self._session.changing():
            self._session.agenda.stop()

    def _dismiss(self) -> None:
        with self._session.changing():
            self._session.failure = None


def _failure(what: str, error: Exception) -> Markup:
    """An error raised on purpose explains itself. Any other comes with its traceback."""
    parts: list[str] = [tag("b", f"{what}. "), naming_controls(str(error))]
    if not isinstance(error, QwidgetError):
        trace = tag("pre", "".join(traceback.format_exception(error)))
        parts[1:] = [f"{type(error).__name__}: {error}", tag("details", tag("summary", "Traceback"), trace)]
    return join([tag("div", *parts, role="alert"), button("qw-button", "Dismiss")])
