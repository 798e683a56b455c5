"""Pickling for workers: small messages that refer to the layout, and one large file in torch's own format."""

import contextlib
import functools
import importlib
import io
import pickle
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from qwidget.errors import QwidgetError
from qwidget.numerics.stored import Stored
from qwidget.sites.layout import Layout
from qwidget.tape import pickling


@functools.cache
def _pickler() -> Any:
    base: Any = pickle.Pickler
    with contextlib.suppress(ImportError):
        base = importlib.import_module("cloudpickle").Pickler

    class Pickler(base):
        def reducer_override(self, value: Any) -> Any:
            reduced = pickling.reduce(value)
            return (
                reduced if reduced is not NotImplemented or base is pickle.Pickler else super().reducer_override(value)
            )

    return Pickler


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, find: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find

    def persistent_load(self, reference: Any) -> Any:
        return self._find(reference)


def dumps(value: Any, what: str, refer: Callable[[Any], Any] = lambda _: None) -> bytes:
    """`refer` gives what is to stand for an object that the other side can find by itself, or else None."""

    class Referring(_pickler()):  # type: ignore[misc]
        def persistent_id(self, each: Any) -> Any:
            return refer(each)

    file = io.BytesIO()
    with _sending(what):
        Referring(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def save(value: Any, what: str, file: IO[bytes]) -> None:
    """Tensors go in as they lie in memory, so none is copied on the way."""
    with _sending(what):
        torch.save(value, file, types.SimpleNamespace(__name__="pickle", Pickler=_pickler()), pickle.HIGHEST_PROTOCOL)


def load(path: str) -> Any:
    """Only for what `save` wrote for this analysis. Its tensors map the file, so processes share their memory."""
    return torch.load(path, weights_only=False, mmap=True)


@contextlib.contextmanager
def _sending(what: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        if isinstance(error.__context__, OSError):  # torch fails once more as it closes a file that is cut short
            raise error.__context__ from None
        raise QwidgetError(
            f"{what} cannot be sent to the executor's workers: {type(error).__name__}: {error}. Define it in an "
            "importable module or install cloudpickle, and keep locks and open files out of it. "
            "A ThreadPoolExecutor sends nothing."
        ) from error


class Messages:
    """Pickles in which a site or an op is its position, so that on either side it is the layout's own object."""

    def __init__(self, layout: Layout) -> None:
        # Another tool's codes came with the layout too, and are far too large to send with every task.
        given = (site.given.quantizer for site in layout.sites if site.given)
        codes = (part for each in given if isinstance(each, Stored) for part in (each.codes, each.scale))
        self._parts = (layout, *layout.sites, *layout.ops, *(part for part in codes if part is not None))

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(part): position for position, part in enumerate(self._parts)}

    def dumps(self, value: Any, what: str) -> bytes:
        return dumps(value, what, lambda each: self._positions.get(id(each)))

    def loads(self, data: bytes) -> Any:
        return _Unpickler(data, self._parts.__getitem__).load()
