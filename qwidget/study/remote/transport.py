"""The two kinds of executor: how each takes a task, gets the study to a worker, and lets go of it."""

import concurrent.futures
import contextlib
import os
import shutil
import sys
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from qwidget.errors import QwidgetError
from qwidget.study.remote import worker
from qwidget.study.remote.worker import Process, StudyHandle

Pack = Callable[[IO[bytes]], None]

PIECE_BYTES = 32 << 20  # a message of Dask's holds less than 4 GiB, and its scheduler keeps a copy for each worker


class NotShipped(Exception):
    """The study's file could not be written."""


def _packed(owner: object, pack: Pack) -> str:
    """The path of the study's file, which lasts as long as `owner`."""
    try:
        folder = tempfile.mkdtemp(prefix="qwidget-")
        remove = weakref.finalize(owner, _remove, folder, os.getpid())
        try:
            with open(path := os.path.join(folder, "study"), "wb") as file:
                pack(file)
        except BaseException:
            remove()
            raise
    except OSError as error:
        raise NotShipped(error.strerror or error) from error
    return path


class Pool:
    """A `concurrent.futures` executor. It cannot address a worker, so each reads the study from one file."""

    def __init__(self, executor: concurrent.futures.Executor) -> None:
        self.handle = StudyHandle(uuid.uuid4().hex)
        self.shares_memory = isinstance(executor, concurrent.futures.ThreadPoolExecutor)
        self._executor = executor
        self._owed = 0  # tasks that are to carry the study, for workers that cannot see the file

    def slots(self) -> int:
        return getattr(self._executor, "_max_workers", None) or os.cpu_count() or 1

    def submit(self, task: Any) -> Any:
        handle = self.handle
        if self._owed and handle.path:
            handle, self._owed = handle._replace(payload=Path(handle.path).read_bytes()), self._owed - 1
        return self._executor.submit(worker.run_task, handle, task)

    def supply(self, process: Process, handle: StudyHandle, pack: Pack) -> None:
        """`process` had no copy when it got a task under `handle`."""
        if handle.path is not None:
            self._owed += 1
        elif self.handle.path is None:
            self.handle = self.handle._replace(path=_packed(self, pack))


class Dask:
    def __init__(self, client: Any) -> None:
        if client.asynchronous:
            raise QwidgetError("An asynchronous Dask Client cannot be the executor. Make one with asynchronous=False.")
        self.handle = StudyHandle(uuid.uuid4().hex)
        self.shares_memory = False
        self._client = client
        self._supplied: set[Process] = set()
        self._path: str | None = None  # kept for the workers that join later
        weakref.finalize(self, _forget_everywhere, client, self.handle.token, os.getpid()).atexit = False

    def slots(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def submit(self, task: Any) -> Any:
        # Not as arguments, which Dask would search for futures, and rebuild.
        return self._client.submit(_BoundTask(self.handle, task), key=f"qwidget-{uuid.uuid4().hex}")

    def supply(self, process: Process, handle: StudyHandle, pack: Pack) -> None:
        """Not `scatter`: Dask drops copies that it thinks spare, and sends them again for the next task."""
        if process in self._supplied:
            return
        lacking = {
            address: found
            for address, found in self._client.run(worker.this_process, on_error="ignore").items()
            if found not in self._supplied and found != worker.this_process()
        }
        if not lacking:
            return
        self._path = self._path or _packed(self, pack)
        addresses = list(lacking)
        with open(self._path, "rb") as file:
            while addresses and (piece := file.read(PIECE_BYTES)):
                addresses = self._run_on(addresses, worker.receive_piece, file.tell() - len(piece), piece)
        self._supplied.update(lacking[address] for address in addresses and self._run_on(addresses, worker.receive))

    def _run_on(self, addresses: list[str], function: Callable[..., None], *args: Any) -> list[str]:
        """Those of the workers on which it went well."""
        return list(self._client.run(function, self.handle.token, *args, workers=addresses, on_error="ignore"))


class _BoundTask:
    def __init__(self, handle: StudyHandle, task: Any) -> None:
        self._handle, self._task = handle, task

    def __call__(self) -> Any:
        return worker.run_task(self._handle, self._task)


def transport_for(executor: object) -> Pool | Dask:
    if isinstance(executor, concurrent.futures.Executor):
        return Pool(executor)
    if isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ())):
        return Dask(executor)
    raise QwidgetError(
        f"executor is a Dask Client or a concurrent.futures executor, such as ProcessPoolExecutor(); got {executor!r}."
    )


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits the finalizer
        shutil.rmtree(folder, ignore_errors=True)


def _forget_everywhere(client: Any, token: str, owner: int) -> None:
    def run() -> None:
        with contextlib.suppress(Exception):  # the cluster may be gone
            client.run(worker.forget, token, on_error="ignore")

    # The garbage collector may be running on the client's own event loop, which must not wait for itself.
    if os.getpid() == owner and client.status == "running":
        threading.Thread(target=run, name="qwidget-forget", daemon=True).start()
