"""What the worker does, in which order, and what sets each task off."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

from qwidget.backends.layout import Site
from qwidget.errors import QwidgetError
from qwidget.widgets import tasks
from qwidget.widgets.sheet import CAUSES
from qwidget.widgets.sweeping import Sweeping

if TYPE_CHECKING:
    from qwidget.widgets.session import Session


class Task(IntEnum):
    """Most urgent first. Those up to `TUNE` answer a click, so they run even after Stop."""

    HEADLINE = 0
    EDITED_ROWS = 1
    READ = 2
    INSPECT = 3
    TUNE = 4
    CHANGE = 5
    ESTIMATE = 6
    LAYERS = 7
    TOP_ROWS = 8
    ADVICE = 9
    OTHER_ROWS = 10

    @property
    def label(self) -> str:
        return _LABELS.get(self, "Measuring")


_LABELS = {Task.TUNE: "Tuning", Task.ESTIMATE: "Estimating", Task.LAYERS: "Comparing", Task.ADVICE: "Advising"}
_SWEEP = (Task.READ, Task.ESTIMATE, Task.TOP_ROWS, Task.OTHER_ROWS)
_AFTER_EDIT = tuple(task for task in Task if task != Task.TUNE)
_AFTER_LOOKING = {
    "prefixes": (*_SWEEP, Task.INSPECT),
    "types": (*_SWEEP, Task.INSPECT),
    "output_names": (*_SWEEP, Task.INSPECT, Task.LAYERS),
    "metric": (Task.INSPECT, Task.TOP_ROWS, Task.LAYERS),
    "selected": (Task.INSPECT,),
    "tab": (Task.LAYERS, Task.CHANGE),
    "ranking": (Task.CHANGE, Task.TOP_ROWS, Task.OTHER_ROWS),
    "batch": (Task.LAYERS,),
}


class Agenda:
    """Call it under the session's lock. A task that is queued again starts over, and finds its results cached."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._sweeping = Sweeping(session, edited=())
        self.stopped = False
        self.closed = False
        self._unseen = False

    def recipe_changed(self, edited: Sequence[Site]) -> None:
        self._sweeping = Sweeping(self._session, edited)
        self.queue(*_AFTER_EDIT)

    def view_changed(self, fields: set[str]) -> None:
        if self._sweeping.sheet is not self._session.sheet:
            self._sweeping = Sweeping(self._session, edited=())
        self.queue(*{task for name in fields for task in _AFTER_LOOKING[name]})

    def scrolled(self) -> None:
        session = self._session
        if Task.TOP_ROWS not in session.worker.jobs and not session.sheet.measured(CAUSES)[session.on_screen].all():
            self.queue(Task.TOP_ROWS)

    def run(self) -> None:
        """Queue whatever is not known yet."""
        self.stopped = self._unseen = False
        self._session.failure = None
        self.queue(*_AFTER_EDIT)

    def stop(self) -> None:
        self.stopped = True
        self._session.worker.cancel()

    def set_shown(self, shown: bool) -> None:
        """A dashboard whose last view has gone does no work until it is shown, or waited for, again."""
        was_unseen, self._unseen = self._unseen, not shown
        if not shown:
            self._session.worker.cancel()
        elif was_unseen:
            self.queue(*_AFTER_EDIT)

    def queue(self, *chosen: Task) -> None:
        for task in chosen:
            if not (self.closed or self._unseen or (self.stopped and task > Task.TUNE)):
                steps = self._job(task)()
                self._session.worker.submit(task, steps if self._session.editable else _if_cached(steps))

    def _job(self, task: Task) -> Callable[[], Iterator[object]]:
        session, sweeping = self._session, self._sweeping
        plan, view = session.plan, session.view
        return {
            Task.HEADLINE: lambda: tasks.headline(session, plan),
            Task.EDITED_ROWS: sweeping.edited_rows,
            Task.READ: sweeping.read_all,
            Task.INSPECT: lambda: tasks.inspect(session, sweeping),
            Task.TUNE: lambda: tasks.tune(session.results.tuning),
            Task.CHANGE: lambda: tasks.change(session, plan, view),
            Task.ESTIMATE: sweeping.estimate,
            Task.LAYERS: lambda: tasks.layers(session, plan, view),
            Task.TOP_ROWS: lambda: self._then_inspect(sweeping.top_rows()),
            Task.ADVICE: lambda: tasks.advise(session, plan),
            Task.OTHER_ROWS: lambda: self._then_inspect(sweeping.other_rows()),
        }[task]

    def _then_inspect(self, steps: Iterator[object]) -> Iterator[object]:
        """With nothing selected the inspector shows the worst site, which measuring may have changed."""
        yield from steps
        with self._session.lock:
            self.queue(Task.INSPECT)


def _if_cached(steps: Iterator[object]) -> Iterator[object]:
    """Without its model an analysis raises at the first result that it did not save. That one stays empty."""
    try:
        yield from steps
    except QwidgetError:
        return
