"""Noticing that what a user's function reads has changed, so that its earlier results are not served."""

import contextlib
import functools
import inspect
import itertools
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_OBJECTS = 20_000  # the nearest ones are read first
_MOST_ELEMENTS = 1 << 16  # of a larger array, this many are read, evenly spread
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (str, bytes, int, float, complex, types.NoneType, range, np.generic)


class Watch:
    """Calls `on_change` if the function's state is not what it was. What the function does to itself is no change."""

    def __init__(self, function: object, on_change: Callable[[], None]) -> None:
        self._function, self._on_change = function, on_change
        self._state = state_of(function)
        self._lock = threading.RLock()
        self._running = 0

    def check(self) -> None:
        with self._lock:
            if not self._running and (state := state_of(self._function)) != self._state:
                self._state = state
                self._on_change()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        with self._lock:
            self.check()
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                self._state = state_of(self._function)


def state_of(function: object) -> int:
    """A hash of all that can be reached from it: code, defaults, closure, globals that it names, and attributes."""
    marks: list[object] = []
    pending = deque([function])
    seen: dict[int, tuple[int, object]] = {}  # holding an object keeps its id from being used again
    names: set[str] = set()  # the attributes that the code reached so far may read of a module or a class
    while pending and len(marks) < _MOST_OBJECTS:
        value = pending.popleft()
        if isinstance(value, _PLAIN):
            marks.append(value if isinstance(value, str | bytes | int) else repr(value))
            marks.append(value == -1 if type(value) is int else type(value).__name__)  # -1 and -2 hash alike
        elif id(value) in seen:
            marks.append(seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value
            marks.append(_mark(value))
            pending.extend(itertools.islice(_parts(value, names), max(_MOST_OBJECTS - len(pending), 0)))
    return hash(tuple(marks))


def _mark(value: Any) -> object:
    if isinstance(value, Tensor):
        version = None if value.is_inference() else value._version
        is_readable = value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
        if not is_readable or torch.nn.parameter.is_lazy(value):
            return id(value), version
        sample = _sample(value.detach().reshape(-1)).resolve_conj().resolve_neg().cpu()
        return (
            value.shape,
            version,
            hash(sample.new_empty(len(sample)).copy_(sample).view(torch.uint8).numpy().tobytes()),
        )
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, hash(_sample(value.reshape(-1)).tobytes())
    if isinstance(value, bytearray):
        return hash(bytes(value))
    return (type(value), len(value)) if isinstance(value, dict | list | tuple | set | frozenset | deque) else id(value)


def _sample(flat: Any) -> Any:
    return flat[:: len(flat) // _MOST_ELEMENTS + 1]


def _parts(value: Any, names: set[str]) -> Iterator[object]:
    if isinstance(value, types.FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                yield cell.cell_contents
        if not _is_library(value.__code__.co_filename):
            read = dict.fromkeys(_names(value.__code__))
            names.update(read)
            yield from _named(value.__globals__, read)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.ModuleType):
        if not _is_library(getattr(value, "__file__", None)):
            yield from _named(vars(value), sorted(names))
    elif isinstance(value, type):
        for owner in (each for each in value.__mro__ if _is_users(each)):
            yield from (each for name, each in list(vars(owner).items()) if name == "__call__" or name[:2] != "__")
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, dict):
        yield from itertools.chain.from_iterable(list(itertools.islice(dict.items(value), _MOST_OBJECTS)))
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from list(itertools.islice(value, _MOST_OBJECTS))
    elif type(value).__module__.partition(".")[0] not in ("qwidget", "logging", "ipykernel", "IPython", "threading"):
        yield from _attributes(value)


def _attributes(value: object) -> Iterator[object]:
    if isinstance(value, Tensor | np.ndarray | types.CodeType):
        return
    yield type(value)
    with contextlib.suppress(AttributeError):
        yield object.__getattribute__(value, "__dict__")
    for owner in type(value).__mro__:
        for slot in vars(owner).values() if "__slots__" in vars(owner) else ():
            if inspect.ismemberdescriptor(slot):
                with contextlib.suppress(AttributeError):
                    yield slot.__get__(value)


def _named(space: Mapping[str, object], names: Iterable[str]) -> Iterator[object]:
    return (space[name] for name in names if name in space)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_library(path: str | None) -> bool:
    return path is None or path.startswith((*_LIBRARIES, "<frozen"))


def _is_users(owner: type) -> bool:
    return owner.__module__ == "__main__" or not _is_library(getattr(sys.modules.get(owner.__module__), "__file__", ""))
