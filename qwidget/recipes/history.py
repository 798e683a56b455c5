"""The one owner of the recipe: the plans so far, which of them is current, and who wants to know."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from qwidget.errors import QwidgetError
from qwidget.recipes.plan import Plan


class Entry(NamedTuple):
    plan: Plan
    label: str


class History:
    """Safe to use from any thread. Listeners are held weakly, and called in the thread that made the change."""

    def __init__(self, plan: Plan) -> None:
        self.entries = [Entry(plan, "Start")]
        self.position = 0
        self.revision = 0
        """Rises with every change, undo included, so that a late result can be told from a fresh one."""
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._lock = threading.RLock()
        self._read_only = False

    @classmethod
    def restored(cls, entries: list[Entry], position: int, *, read_only: bool) -> "History":
        """A saved history. One that is read-only can be walked through, but takes no edit."""
        history = cls(entries[position].plan)
        history.entries, history.position, history._read_only = entries, position, read_only
        return history

    def snapshot(self) -> tuple[list[Entry], int]:
        """The entries and the position at one moment."""
        with self._lock:
            return self.entries, self.position

    @property
    def plan(self) -> Plan:
        with self._lock:
            return self.entries[self.position].plan

    def edit(self, change: Callable[[Plan], Plan], label: str) -> None:
        """Make `change(plan)` current, as one undo step. A change that changes nothing is no step."""
        if self._read_only:
            raise QwidgetError(
                "The analysis was opened without its model, so it is read-only. "
                "To edit it, use qwidget.load(path, model, data)."
            )
        with self._lock:
            plan = change(self.plan)
            if plan.edits == self.plan.edits:
                return
            self.entries, self.position = ([*self.entries[: self.position + 1], Entry(plan, label)], self.position + 1)
            self.revision += 1
        self._announce()

    def go_to(self, position: int) -> None:
        """Make an earlier or later entry current. A position that does not exist changes nothing."""
        self._move(lambda _: position)

    def undo(self) -> None:
        self._move(lambda position: position - 1)

    def redo(self) -> None:
        self._move(lambda position: position + 1)

    def listen(self, method: Callable[[], None]) -> None:
        with self._lock:
            self._listeners = [*(each for each in self._listeners if each()), weakref.WeakMethod(method)]

    def _move(self, choose: Callable[[int], int]) -> None:
        with self._lock:
            position = choose(self.position)
            if position == self.position or not 0 <= position < len(self.entries):
                return
            self.position = position
            self.revision += 1
        self._announce()

    def _announce(self) -> None:
        for reference in self._listeners:
            if (listener := reference()) is not None:
                listener()
