"""The errors that qwidget raises on purpose."""

import difflib
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collected: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class QwidgetError(Exception):
    """The base of every error that qwidget raises on purpose. The message names the cause and the cure.

    >>> try:
    ...     analysis.set_dtype("no.such.op", "qint16")
    ... except qwidget.QwidgetError as error:
    ...     print(error)
    """


def unknown(kind: str, name: object, known: Iterable[str]) -> QwidgetError:
    """An error for a name that is not among `known`, with the nearest ones."""
    options = list(dict.fromkeys(known))
    if len(options) <= 10:
        return QwidgetError(f"Unknown {kind} {name!r}. Choose from: {', '.join(options) or '(none)'}.")
    text = str(name)
    containing = [option for option in options if text and text.lower() in option.lower()]
    nearest = dict.fromkeys([*containing[:2], *difflib.get_close_matches(text, options, n=4, cutoff=0)])
    return QwidgetError(f"Unknown {kind} {name!r}. Nearest: {', '.join(nearest)}.")


def warn(text: str) -> None:
    """A warning that points to the user's own line, however deep inside qwidget it arises."""
    if (collected := _collected.get()) is not None:
        collected.append(text)
        return
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe())
    )
    outside = (level for level, package in enumerate(packages, 1) if package not in ("qwidget", "contextlib"))
    warnings.warn(f"qwidget: {text}", stacklevel=next(outside, 1))


@contextmanager
def collecting_warnings(texts: list[str]) -> Iterator[None]:
    """For the dashboard, which shows them itself. Unlike `warnings.catch_warnings`, it leaves other threads alone."""
    token = _collected.set(texts)
    try:
        yield
    finally:
        _collected.reset(token)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether that is what it comes down to."""
    return any(map(_is_failed_allocation, causes(error)))


def _is_failed_allocation(error: BaseException) -> bool:
    """Only CUDA's allocator has a class for it. Those of the CPU and MPS, cuBLAS and cuDNN raise a RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "bad_alloc")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
