"""Keeping an executor's workers busy with cells, and putting what they measure into the study."""

import concurrent.futures
import contextlib
import dataclasses
import threading
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import IO, Any, Generic, NamedTuple, TypeVar

from qwidget.errors import QwidgetError
from qwidget.numerics.metrics import TASK, Metric
from qwidget.recipes.setting import Setting
from qwidget.simulation.remote import shipment, worker
from qwidget.simulation.remote.transport import Dask, Pool
from qwidget.simulation.remote.worker import CellTask, Declined, Measured, Missing, StudyHandle
from qwidget.simulation.scores import Score
from qwidget.simulation.study import Study

T = TypeVar("T")

_TASKS_PER_SLOT = 2  # one that runs, and one that waits
_ATTEMPTS = 20  # at finding a worker that has the study, or that can be given it
_POLL_SECONDS, _POLLS_PER_STEP = 0.002, 25


class Request(NamedTuple, Generic[T]):
    """Settings to measure together: the variants of one site if `alone`. `label` comes back when they are done."""

    label: T
    settings: Sequence[Setting]
    alone: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Pending:
    request: Request[Any]
    future: Any
    handle: StudyHandle
    attempt: int


class Remote:
    """What the workers cannot measure, this process does, so that a table is never short of a row."""

    def __init__(self, study: Study, transport: Pool | Dask) -> None:
        self._transport = transport
        self._home = study.without_results()  # and no way back to `self`
        self._positions = {site: position for position, site in enumerate(study.layout.sites)}
        self._lock = threading.Lock()
        self._task_refusal: QwidgetError | None = None
        self._told: set[str] = set()
        self.is_usable = True
        worker.HOME[transport.handle.token, worker.this_process()] = self._home
        examples = study.simulator.examples
        if obstacle := next(filter(None, (examples.tape(index).obstacle for index in range(len(examples)))), None):
            self._give_up(f"every run needs the real model: {obstacle}")

    def measure(
        self, study: Study, requests: Iterable[Request[T]], metrics: Sequence[Metric]
    ) -> Generator[T | None, None, None]:
        """Yields the label of each request as it finishes, and None while it waits. Closing it cancels the rest.

        A request is only drawn when a worker is about to be free, so the caller may choose it late.
        """
        waiting = iter(requests)
        pending: list[_Pending] = []
        local: deque[Request[T]] = deque()
        sent = metrics if self._transport.shares_memory else shipment.dumps(metrics, "A metric")
        limit = 0

        def send(request: Request[T], attempt: int = 0) -> None:
            handle = self._transport.handle
            if (future := self._submit(request, sent)) is None:
                local.append(request)
            else:
                pending.append(_Pending(request, future, handle, attempt))

        try:
            while True:
                while len(pending) + len(local) < max(limit, 1) and (request := next(waiting, None)):
                    limit = limit or _TASKS_PER_SLOT * self._slots()
                    send(request)
                if not pending and not local:
                    return
                if local:
                    request = local.popleft()
                    for _ in worker.measure(study, request.settings, metrics, request.alone):
                        yield None
                    yield request.label
                elif (done := _first_done(pending)) is None:
                    yield None
                else:
                    pending.remove(done)
                    reply = self._reply(done, metrics)
                    if isinstance(reply, Measured):
                        _store(study, done.request.settings, metrics, reply)
                        yield done.request.label
                    elif isinstance(reply, Missing):
                        limit = 0  # a new worker has joined
                        send(done.request, done.attempt + 1)
                        yield None
                    else:
                        local.append(done.request)
        finally:
            for each in pending:
                with contextlib.suppress(Exception, concurrent.futures.CancelledError):
                    if not each.future.done():
                        each.future.cancel()
                    elif isinstance(reply := each.future.result(), Measured):
                        _store(study, each.request.settings, metrics, reply)

    def _slots(self) -> int:
        try:
            return self._transport.slots()
        except Exception:  # `_submit` will say why
            return 1

    def _submit(self, request: Request[Any], metrics: Sequence[Metric] | bytes) -> Any:
        if not self.is_usable or not request.settings:
            return None
        cells = [{self._positions[site]: grid for site, grid in each.quantizers.items()} for each in request.settings]
        try:
            return self._transport.submit(CellTask(cells, request.settings[0].freeze_indices, request.alone, metrics))
        except Exception as error:
            self._give_up(f"it takes no more work ({_describe(error)})")
            return None

    def _reply(self, done: _Pending, metrics: Sequence[Metric]) -> Measured | Missing | None:
        """A worker that was `Missing` the study has been supplied by now. None if this process has to measure."""
        try:
            if TASK in metrics and self._task_refusal:
                raise QwidgetError(str(self._task_refusal))
            reply: Measured | Missing | Declined = done.future.result()
            if isinstance(reply, Missing) and done.attempt >= _ATTEMPTS:
                reply = Declined("the model did not reach its workers")
            if isinstance(reply, Missing):
                with self._lock:
                    self._transport.supply(reply.process, done.handle, self._pack)
        except QwidgetError:
            raise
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
            warnings.warn(f"qwidget: {message}", stacklevel=2)


def _first_done(pending: Sequence[_Pending]) -> _Pending | None:
    """Polling is the one way of waiting that both kinds of future share."""
    for _ in range(_POLLS_PER_STEP):
        if done := next((each for each in pending if each.future.done()), None):
            return done
        time.sleep(_POLL_SECONDS)
    return None


def _store(study: Study, settings: Sequence[Setting], metrics: Sequence[Metric], reply: Measured) -> None:
    for setting, (names, values), caveats in zip(settings, reply.scores, reply.caveats, strict=True):
        study.caveats.add(setting.key, caveats)
        study.scores.merge(setting.key, Score(tuple(metrics[n] if isinstance(n, int) else n for n in names), values))


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
