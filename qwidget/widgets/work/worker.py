"""Runs the dashboard's jobs a step at a time, the most urgent first."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from qwidget.model import turns
from qwidget.widgets.work.pauses import PAUSES, Withdrawn


class _Ordered(Protocol):
    def __lt__(self, other: Any, /) -> bool: ...


Job = TypeVar("Job", bound=_Ordered)
_FINISHED = object()
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker(Generic[Job]):
    """A queue of generators, one for each job, of which the lowest job always takes the next step.

    With `background`, a thread takes the steps and ends when there are none; without, `start` takes them.
    `on_step(finished)` follows every step, and a step that raises ends its job in `on_failure`.
    A step of that thread that needs the real model calls `on_delay`, and waits, until the user's code pauses.
    """

    def __init__(
        self,
        on_step: Callable[[bool], None],
        on_failure: Callable[[Job, Exception], None],
        *,
        background: bool,
        on_delay: Callable[[], None] = lambda: None,
    ) -> None:
        self.is_delayed = False
        self._on_step, self._on_failure, self._on_delay = on_step, on_failure, on_delay
        self._background = background
        self._jobs: dict[Job, Iterator[object]] = {}
        self._runner: threading.Thread | None = None
        self._changed = threading.Condition()
        _workers.add(self)
        if background:
            PAUSES.follow_cells()

    @property
    def jobs(self) -> list[Job]:
        """The jobs that are not finished, the most urgent first."""
        with self._changed:
            return sorted(self._jobs)

    def submit(self, job: Job, steps: Iterator[object]) -> None:
        """Queue the steps in place of any that the job has left."""
        with self._changed:
            self._jobs[job] = steps
        PAUSES.wake()

    def cancel(self, *jobs: Job) -> None:
        """Drop the jobs, or all of them. A step that is under way finishes."""
        with self._changed:
            for job in jobs or list(self._jobs):
                self._jobs.pop(job, None)
        PAUSES.wake()

    def start(self) -> None:
        with self._changed:
            if self._runner is not None or not self._jobs:
                return
            if self._background:
                self._runner = threading.Thread(target=self._run, name="qwidget-worker", daemon=True)
                self._runner.start()
                return
            self._runner = threading.current_thread()
        self._run()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until there is nothing to do, and say whether that came in time."""
        self.start()
        with PAUSES.waiting(), self._changed:
            return self._changed.wait_for(lambda: self._runner is None, timeout)

    def _run(self) -> None:
        try:
            while self._step():
                pass
        except BaseException:  # An interrupt, where the cell itself takes the steps.
            with self._changed:
                self._jobs.clear()
                self._rest()
            raise

    def _step(self) -> bool:
        with self._changed:
            if not self._jobs:
                self._rest()
                return False
            job = min(self._jobs)
            steps = self._jobs[job]
        try:
            with turns.asking(lambda: self._in_a_pause(job, steps)) if self._background else contextlib.nullcontext():
                finished = next(steps, _FINISHED) is _FINISHED
            if finished:
                self._retire(job, steps)
            self._on_step(finished)
        except Withdrawn:
            self.is_delayed = False
        except Exception as error:
            self._retire(job, steps)
            self._on_failure(job, error)
        return True

    @contextlib.contextmanager
    def _in_a_pause(self, job: Job, steps: Iterator[object]) -> Iterator[None]:
        with PAUSES.run(lambda: self._jobs.get(job) is steps, self._note_delay):
            self.is_delayed = False
            yield

    def _note_delay(self) -> None:
        self.is_delayed = True
        self._on_delay()

    def _retire(self, job: Job, steps: Iterator[object]) -> None:
        with self._changed:
            if self._jobs.get(job) is steps:
                del self._jobs[job]

    def _rest(self) -> None:
        self._runner = None
        self._changed.notify_all()


@atexit.register
def _finish_steps() -> None:
    """Python aborts if it shuts down while a thread is inside a torch kernel."""
    workers = list(_workers)
    for worker in workers:
        worker.cancel()
    for worker in workers:
        worker.wait(timeout=30)
