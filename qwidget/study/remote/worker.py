"""What runs on a worker: keep one copy of each study, and do the work that is ordered on it."""

import contextlib
import multiprocessing
import os
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from qwidget.errors import QwidgetError
from qwidget.jobs import finish
from qwidget.model import turns
from qwidget.simulation.workers import Work
from qwidget.study.remote.pickles import Messages
from qwidget.study.remote.shipment import unpack
from qwidget.study.study import Study

Process = tuple[str, int]

HOME: "weakref.WeakValueDictionary[tuple[str, Process], Study]" = weakref.WeakValueDictionary()
"""A worker that is a thread of the user's own process needs no copy."""

_copies: dict[str, Study | None] = {}  # None while it is still only a file
_folders: dict[str, tempfile.TemporaryDirectory[str]] = {}  # for the files that were sent here
_unpacking = threading.Lock()
_SECONDS_BETWEEN_LOOKS = 0.5


class StudyHandle(NamedTuple):
    """Names a study, and says where a worker without a copy may get one: from a file, or right here."""

    token: str
    path: str | None = None
    payload: bytes | None = None


class Done(NamedTuple):
    result: Any  # pickled, if the work was


class Missing(NamedTuple):
    process: Process


class Declined(NamedTuple):
    reason: str | None  # None if it is only this task that needs the real model


def this_process() -> Process:
    return socket.gethostname(), os.getpid()


def receive_piece(token: str, start: int, piece: bytes) -> None:
    if start == 0:
        _folders[token] = tempfile.TemporaryDirectory(prefix="qwidget-", ignore_cleanup_errors=True)
    with open(_received(token), "ab") as file:
        file.write(piece)


def receive(token: str) -> None:
    """The last piece has come."""
    _copies.setdefault(token, None)


def _received(token: str) -> str:
    return os.path.join(_folders[token].name, "study")


def forget(token: str) -> None:
    _copies.pop(token, None)
    _remove_received(token)


def _remove_received(token: str) -> None:
    if folder := _folders.pop(token, None):
        folder.cleanup()


def run_task(handle: StudyHandle, work: Work[Study, Any] | bytes) -> Done | Missing | Declined:
    study = HOME.get((handle.token, this_process()))
    with contextlib.nullcontext() if study else _own_threads(), turns.declining():
        study = study or _copy(handle)
        if study is None:
            return Missing(this_process())
        try:
            for index in range(study.batches):
                study.simulator.can_replay(index)
        except turns.NeedsModel:
            return Declined("a worker's replay differs from the real model's float results")
        messages = Messages(study.layout)
        with _loading():
            start = messages.loads(work) if isinstance(work, bytes) else work
        try:
            result = finish(start(study.without_results()))
        except turns.NeedsModel:
            return Declined(None)
        return Done(messages.dumps(result, "A result") if isinstance(work, bytes) else result)


def _copy(handle: StudyHandle) -> Study | None:
    token = handle.token
    with _unpacking, _loading():
        if token not in _copies and handle.path and os.path.exists(handle.path):
            _copies[token] = unpack(handle.path)
            threading.Thread(target=_forget_with_file, args=(token, handle.path), daemon=True).start()
        elif token not in _copies and handle.payload is not None:
            receive_piece(token, 0, handle.payload)
            receive(token)
        if token in _copies and _copies[token] is None:
            _copies[token] = unpack(_received(token))
            _remove_received(token)  # a mapped file needs no name, so a worker that is killed leaves nothing behind
        return _copies.get(token)


def _forget_with_file(token: str, path: str) -> None:
    """A pool has no way to reach each of its workers, so they watch for the analysis to remove its file."""
    while os.path.exists(path):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    forget(token)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise QwidgetError(
            f"A worker could not load what it was sent: {type(error).__name__}: {error}. It needs the same versions "
            "of qwidget and torch, and must be able to import any custom op, metric or task_metric."
        ) from error


@contextlib.contextmanager
def _own_threads() -> Iterator[None]:
    """One thread for each process of a pool: they share the cores, and OpenMP hangs in a forked one."""
    threads = torch.get_num_threads()
    if threads == 1 or multiprocessing.parent_process() is None:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
