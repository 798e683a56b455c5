"""The errors that qwidget raises on purpose."""

import difflib
from collections.abc import Iterable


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


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a class for it. Those of the CPU and MPS, cuBLAS and cuDNN raise a RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "bad_alloc")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
