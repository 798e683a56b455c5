"""Which tasks the worker is given, and when. Panels declare the tasks; the agenda knows none of them."""

import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from qwidget.errors import QwidgetError
from qwidget.jobs import stepwise
from qwidget.study.public_calls import answering
from qwidget.study.study import Study
from qwidget.widgets.work.worker import Worker

RECIPE = "recipe"
"""The event of an edit. Opening the dashboard and Re-run count as one."""
RANKED = "ranked"
"""The event that more rows were measured, so that another site may be the worst."""


class Urgency(IntEnum):
    """Most urgent first. Those up to `REQUEST` answer a click, so they run even after Stop."""

    HEADLINE = 0
    EDITED_ROWS = 1
    CACHED_ROWS = 2
    SELECTION = 3
    REQUEST = 4
    CHANGE = 5
    ESTIMATE = 6
    CHARTS = 7
    TOP_ROWS = 8
    ADVICE = 9
    OTHER_ROWS = 10


@dataclass(frozen=True, order=True)
class Task:
    """Work that a panel needs. `steps(session)` yields after at most about one forward pass.

    `after` holds what starts it over: events, and the names of fields of the `View`. With none, it runs only when a
    panel queues it. With a `tab`, it runs only while that tab is open.
    """

    urgency: Urgency
    name: str
    steps: Callable[[Any], Iterator[object]] = field(compare=False)
    after: Collection[str] = field(default=(), compare=False)
    label: str = field(default="Measuring", compare=False)
    tab: str | None = field(default=None, compare=False)


class Agenda:
    """Call it under the session's lock. A task that is queued again starts over, and finds its results cached."""

    def __init__(self, session: object, study: Study, worker: Worker[Task], tab: str) -> None:
        self._session, self._study, self._worker, self._tab = session, study, worker, tab
        self._tasks: set[Task] = set()
        self.stopped = False
        self.closed = False
        self._unseen = False

    def add(self, tasks: Iterable[Task]) -> None:
        self._tasks.update(tasks)

    def notify(self, *events: str) -> None:
        self.queue(*(task for task in self._tasks if any(event in task.after for event in events)))

    def open_tab(self, tab: str) -> None:
        self._tab = tab
        if hidden := [task for task in self._worker.jobs if task.tab not in (None, tab)]:
            self._worker.cancel(*hidden)
        self.queue(*(task for task in self._tasks if task.tab == tab and task.after))

    def run(self) -> None:
        """Queue whatever is not known yet."""
        self.stopped = self._unseen = False
        self.notify(RECIPE)

    def stop(self) -> None:
        self.stopped = True
        self._worker.cancel()

    def set_shown(self, shown: bool) -> None:
        """A dashboard whose last view has gone does no work until it is shown, or waited for, again."""
        was_unseen, self._unseen = self._unseen, not shown
        if not shown:
            self._worker.cancel()
        elif was_unseen:
            self.notify(RECIPE)

    def queue(self, *tasks: Task) -> None:
        for task in () if self.closed or self._unseen else tasks:
            if task.tab in (None, self._tab) and not (self.stopped and task.urgency > Urgency.REQUEST):
                request = functools.partial(answering, self._study, time.perf_counter_ns())
                steps = stepwise(task.steps(self._session), request)
                self._worker.submit(task, steps if self._study.has_model else _if_cached(steps))


def _if_cached(steps: Iterator[object]) -> Iterator[object]:
    """Without its model an analysis raises at the first result that it did not save. That one stays empty."""
    try:
        yield from steps
    except QwidgetError:
        return
