"""The pauses in the user's own code, which are when a worker may run the real model."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from IPython import get_ipython

_FIRST = object()  # stands for a whole script, or for the cell that began before anything listened


class Withdrawn(BaseException):
    """Ends a step that is no longer wanted. Not an `Exception`, which would count as the model's failure."""


class Pauses:
    """The user's code pauses between cells, and while it waits for a dashboard. It resumes once no run is under way."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._cells: set[object] = {_FIRST}
        self._first_thread: threading.Thread | None = None
        self._waiters = self._runs = 0

    def follow_cells(self) -> None:
        shell = get_ipython()
        with self._changed:
            if shell is None or self._cell_starts in shell.events.callbacks["pre_run_cell"]:
                return
            shell.events.register("pre_run_cell", self._cell_starts)
            shell.events.register("post_run_cell", self._cell_ends)
            if any(frame.f_code.co_name == "run_cell_async" for frame, _ in traceback.walk_stack(None)):
                self._first_thread = threading.current_thread()
                shell.events.register("post_execute", self._first_ends)  # a silent cell has no other event
            else:
                self._cells.discard(_FIRST)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the user's thread, while it does nothing else."""
        try:
            with self._changed:
                self._waiters += 1
                self._changed.notify_all()
            yield
        finally:
            with self._changed:
                self._waiters -= 1
                self._let_runs_end()

    @contextmanager
    def run(self, is_wanted: Callable[[], bool], on_delay: Callable[[], None]) -> Iterator[None]:
        """Wait for a pause, and hold it. Call `wake` when `is_wanted` changes."""
        if not self._try_to_begin():
            on_delay()
            with self._changed:
                while not self._try_to_begin():
                    if not is_wanted():
                        raise Withdrawn
                    self._changed.wait()
        try:
            yield
        finally:
            with self._changed:
                self._runs -= 1
                self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @property
    def _is_pause(self) -> bool:
        return bool(self._waiters) or not self._cells

    def _try_to_begin(self) -> bool:
        with self._changed:
            self._runs += self._is_pause
            return self._is_pause

    def _let_runs_end(self) -> None:
        self._changed.wait_for(lambda: not self._runs or self._is_pause)

    def _cell_starts(self, info: Any) -> None:
        with self._changed:
            self._cells.add(info)
            self._let_runs_end()

    def _cell_ends(self, result: Any) -> None:
        with self._changed:
            if result is None:  # IPython itself failed, and does not say in which cell
                self._cells.clear()
            else:
                self._cells.discard(result.info)
            self._changed.notify_all()

    def _first_ends(self) -> None:
        if threading.current_thread() is self._first_thread:  # a click on another thread ends no cell
            with self._changed:
                self._cells.discard(_FIRST)
                self._changed.notify_all()


PAUSES = Pauses()
