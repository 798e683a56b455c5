"""Keeping an executor's workers busy, and doing here what they cannot."""

import concurrent.futures
import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import IO, Any

from qwidget.errors import QwidgetError, warn
from qwidget.jobs import finish
from qwidget.numerics.metrics import TASK, Metric
from qwidget.simulation.workers import R, Request, T, Work, silently
from qwidget.study.remote import shipment, worker
from qwidget.study.remote.cells import Cells
from qwidget.study.remote.pickles import Messages, dumps
from qwidget.study.remote.transport import Dask, NotShipped, Pool
from qwidget.study.remote.worker import Declined, Done, Missing, StudyHandle
from qwidget.study.study import Study

_TASKS_PER_SLOT = 2  # one that runs, and one that waits
_ATTEMPTS = 20  # at finding a worker that has the study, or that can be given it
_POLL_SECONDS, _POLLS_PER_STEP = 0.002, 25


@dataclasses.dataclass(frozen=True, eq=False)
class _Pending:
    label: Any
    work: Work[Study, Any]
    future: Any
    handle: StudyHandle
    attempt: int


class Remote:
    """What the workers cannot measure, this process does, so that a table is never short of a row."""

    def __init__(self, study: Study, transport: Pool | Dask) -> None:
        self._transport = transport
        self._home = study.without_results()  # and no way back to `self`
        self._messages = Messages(study.layout)
        self._lock = threading.Lock()
        self._task_refusal: QwidgetError | None = None
        self._told: set[str] = set()
        self.is_usable = True
        worker.HOME[transport.handle.token, worker.this_process()] = self._home
        examples = study.examples
        if obstacle := next(filter(None, (examples.tape(index).obstacle for index in range(len(examples)))), None):
            self._give_up(f"every run needs the real model: {obstacle}")

    def measure(
        self, study: Study, requests: Iterable[Request[T]], metrics: Sequence[Metric]
    ) -> Generator[T | None, None, None]:
        """Yields the label of each request as it finishes, and None while it waits. Closing it cancels the rest."""
        if not self._transport.shares_memory:
            dumps(metrics, "A metric")

        def row(request: Request[T]) -> tuple[T, Work[Study, Any]]:
            finish(study.fit_weights(request.settings), "Fitting")  # a worker has no calibration data
            return request.label, Cells(request.settings, metrics, request.alone, request.caches)

        rows = map(row, requests)
        with contextlib.closing(self._spread(study, rows, lambda work, cells: work.store(study, cells))) as steps:
            for step in steps:
                yield None if step is None else step[0]

    def map(self, study: Study, jobs: Iterable[tuple[T, Work[Study, R]]]) -> Generator[tuple[T, R] | None, None, None]:
        """Yields the label and the result of each job as it finishes, and None while it waits."""
        return self._spread(study, jobs, lambda work, result: None)

    def map_apart(self, jobs: Iterable[tuple[T, Work[Any, R]]]) -> Generator[tuple[T, R] | None, None, None]:
        """Like `map`, for jobs that add nothing to the study's results."""
        return self.map(self._home, jobs)

    def _spread(
        self, study: Study, jobs: Iterable[tuple[T, Work[Study, R]]], keep: Callable[[Any, R], None]
    ) -> Generator[tuple[T, R] | None, None, None]:
        """A job is only drawn when a worker is about to be free, so the caller may choose it late.

        `keep` gets every result of a worker, also one that arrives as this is closed.
        """
        waiting = iter(jobs)
        pending: list[_Pending] = []
        local: deque[tuple[T, Work[Study, R]]] = deque()
        limit = 0

        def send(label: T, work: Work[Study, R], attempt: int = 0) -> None:
            handle = self._transport.handle
            if (future := self._submit(work)) is None:
                local.append((label, work))
            else:
                pending.append(_Pending(label, work, future, handle, attempt))

        try:
            while True:
                while len(pending) + len(local) < max(limit, 1) and (job := next(waiting, None)):
                    limit = limit or _TASKS_PER_SLOT * self._slots()
                    send(*job)
                if not pending and not local:
                    return
                if local:
                    label, work = local.popleft()
                    yield label, (yield from silently(work(study)))
                elif (done := _first_done(pending)) is None:
                    yield None
                else:
                    pending.remove(done)
                    reply = self._reply(done)
                    if isinstance(reply, Done):
                        keep(done.work, result := self._result(reply))
                        yield done.label, result
                    elif isinstance(reply, Missing):
                        limit = 0  # a new worker has joined
                        send(done.label, done.work, done.attempt + 1)
                        yield None
                    else:
                        local.append((done.label, done.work))
        finally:
            for each in pending:
                with contextlib.suppress(Exception, concurrent.futures.CancelledError):
                    if not each.future.done():
                        each.future.cancel()
                    elif isinstance(reply := each.future.result(), Done):
                        keep(each.work, self._result(reply))

    def _result(self, reply: Done) -> Any:
        return reply.result if self._transport.shares_memory else self._messages.loads(reply.result)

    def _slots(self) -> int:
        try:
            return self._transport.slots()
        except Exception:  # `_submit` will say why
            return 1

    def _submit(self, work: Work[Study, Any]) -> Any:
        if not self.is_usable or (isinstance(work, Cells) and not work.settings):
            return None
        task = work if self._transport.shares_memory else self._messages.dumps(work, "A job")
        try:
            return self._transport.submit(task)
        except Exception as error:
            self._give_up(f"it takes no more work ({_describe(error)})")
            return None

    def _reply(self, done: _Pending) -> Done | Missing | None:
        """A worker that was `Missing` the study has been supplied by now. None if this process has to measure."""
        try:
            if isinstance(done.work, Cells) and TASK in done.work.metrics and self._task_refusal:
                raise QwidgetError(str(self._task_refusal))
            reply: Done | Missing | Declined = done.future.result()
            if isinstance(reply, Missing) and done.attempt >= _ATTEMPTS:
                reply = Declined("the model did not reach its workers")
            if isinstance(reply, Missing):
                with self._lock:
                    self._transport.supply(reply.process, done.handle, self._pack)
        except QwidgetError:
            raise
        except NotShipped as error:
            reply = Declined(f"the model could not be written to a temporary folder ({error})")
        except concurrent.futures.BrokenExecutor as error:
            reply = Declined(f"it is broken ({_describe(error)})")
        except (Exception, concurrent.futures.CancelledError) as error:
            self._tell(f"a worker failed ({_describe(error)}), so its rows are measured in this process.")
            return None
        if not isinstance(reply, Declined):
            return reply
        if reply.reason:
            self._give_up(reply.reason)
        return None

    def _pack(self, file: IO[bytes]) -> None:
        self._task_refusal = shipment.pack(self._home, file)

    def _give_up(self, reason: str) -> None:
        if self.is_usable:
            self.is_usable = False
            self._tell(f"the sweep runs in this process and not on the executor, since {reason}.")

    def _tell(self, message: str) -> None:
        if (kind := message.partition("(")[0]) not in self._told:
            self._told.add(kind)
            warn(message)


def _first_done(pending: Sequence[_Pending]) -> _Pending | None:
    """Polling is the one way of waiting that both kinds of future share."""
    for _ in range(_POLLS_PER_STEP):
        if done := next((each for each in pending if each.future.done()), None):
            return done
        time.sleep(_POLL_SECONDS)
    return None


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
