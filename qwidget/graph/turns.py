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


_thread = _Thread()


@contextlib.contextmanager
def asking(ask: Ask) -> Iterator[None]:
    """Within it, this thread runs the real model only inside `ask()`, which may wait or raise."""
    before, _thread.ask = _thread.ask, ask
    try:
        yield
    finally:
        _thread.ask = before


def turn() -> AbstractContextManager[object]:
    return _thread.ask()
