"""Who may run the real model, and when.

A run changes the model's mode and attributes, and the random generators, until it ends. The thread that the user
called may do that at any time. One that works behind the user's back has to ask first.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

Ask = Callable[[], AbstractContextManager[object]]


class _Thread(threading.local):
    ask: Ask = contextlib.nullcontext
    declines = False


_thread = _Thread()


class NeedsModel(Exception):
    """A replay will not do for this run, and this thread leaves the real model to another."""


@contextlib.contextmanager
def asking(ask: Ask) -> Iterator[None]:
    """Within it, this thread does what the user's code would notice only inside `ask()`, which may wait or raise."""
    before, _thread.ask = _thread.ask, ask
    try:
        yield
    finally:
        _thread.ask = before


@contextlib.contextmanager
def declining() -> Iterator[None]:
    """Within it, a turn raises `NeedsModel`. The thread that ordered the work knows when the model is free."""
    before, _thread.declines = _thread.declines, True
    try:
        yield
    finally:
        _thread.declines = before


@contextlib.contextmanager
def pause() -> Iterator[None]:
    """A pause in the user's code, for changing something global. Within it, nothing has to ask again."""
    with _thread.ask(), asking(contextlib.nullcontext):
        yield


def turn() -> AbstractContextManager[object]:
    """A pause in which to run the real model."""
    if _thread.declines:
        raise NeedsModel
    return pause()
