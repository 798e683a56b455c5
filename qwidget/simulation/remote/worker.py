"""What runs on a worker: keep one copy of each study, and measure the cells that are ordered."""

import contextlib
import io
import multiprocessing
import os
import pickle
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from qwidget.errors import QwidgetError
from qwidget.graph import turns
from qwidget.jobs import Job, finish
from qwidget.numerics.metrics import Metric
from qwidget.numerics.quantizer import Quantizer
from qwidget.recipes.setting import Setting
from qwidget.simulation.remote.shipment import unpack
from qwidget.simulation.replayer import SCRATCH_RUN
from qwidget.simulation.scores import Caveat
from qwidget.simulation.study import Study

Process = tuple[str, int]

HOME: "weakref.WeakValueDictionary[tuple[str, Process], Study]" = weakref.WeakValueDictionary()
"""A worker that is a thread of the user's own process needs no copy."""

_copies: dict[str, Study | bytes] = {}
_unpacking = threading.Lock()
_SECONDS_BETWEEN_LOOKS = 0.5


class CellTask(NamedTuple):
    """Cells to measure: the variants of one site if `alone`, and otherwise settings of the whole model."""

    cells: list[dict[int, Quantizer]]  # by the site's position in the layout
    freeze_indices: bool
    alone: bool
    metrics: Sequence[Metric] | bytes  # pickled, unless the workers are threads


class StudyHandle(NamedTuple):
    """Names a study, and says where a worker without a copy may get one: from a file, or right here."""

    token: str
    path: str | None = None
    payload: bytes | None = None


class Measured(NamedTuple):
    """A user's metric comes back as its position in the task, since its copy equals no other function."""

    scores: list[tuple[list[Metric | int], np.ndarray]]
    caveats: list[tuple[Caveat, ...]]


class Missing(NamedTuple):
    process: Process


class Declined(NamedTuple):
    reason: str | None  # None if it is only this task that needs the real model


def this_process() -> Process:
    return socket.gethostname(), os.getpid()


def receive(token: str, payload: bytes) -> None:
    _copies.setdefault(token, payload)


def forget(token: str) -> None:
    _copies.pop(token, None)


def run_task(handle: StudyHandle, task: CellTask) -> Measured | Missing | Declined:
    study = HOME.get((handle.token, this_process()))
    with contextlib.nullcontext() if study else _own_threads(), turns.declining():
        study = study or _copy(handle)
        if study is None:
            return Missing(this_process())
        try:
            for index in range(len(study.simulator.examples)):
                study.simulator.can_replay(index)
        except turns.NeedsModel:
            return Declined("a worker's replay differs from the real model's float results")
        try:
            return _measure(study.without_results(), task)
        except turns.NeedsModel:
            return Declined(None)


def measure(study: Study, settings: Sequence[Setting], metrics: Sequence[Metric], alone: bool) -> Job[None]:
    if alone:
        yield from study.measure_alone(settings, metrics)
    for setting in () if alone else settings:
        yield from study.measure(setting, metrics, remember=SCRATCH_RUN)


def _measure(study: Study, task: CellTask) -> Measured:
    with _loading():
        metrics = pickle.loads(task.metrics) if isinstance(task.metrics, bytes) else task.metrics
    sites = study.layout.sites
    settings = [Setting({sites[i]: grid for i, grid in cell.items()}, task.freeze_indices) for cell in task.cells]
    finish(measure(study, settings, metrics, task.alone))
    scores = [study.scores[setting.key] for setting in settings]
    named = [([metrics.index(m) if m.function else m for m in score.metrics], score.values) for score in scores]
    return Measured(named, [study.caveats.of(setting.key) for setting in settings])


def _copy(handle: StudyHandle) -> Study | None:
    with _unpacking, _loading():
        found = _copies.get(handle.token, handle.payload)
        if isinstance(found, bytes):
            found = _copies[handle.token] = unpack(io.BytesIO(found))
        elif found is None and handle.path and os.path.exists(handle.path):
            with open(handle.path, "rb") as file:
                found = _copies[handle.token] = unpack(file)
            threading.Thread(target=_forget_with_file, args=(handle.token, handle.path), daemon=True).start()
        return found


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
