"""Pickling for workers: small messages that refer to the layout, and one large file whose tensors are not pickled."""

import contextlib
import functools
import importlib
import io
import pickle
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.aliases import Geometry, is_dense, storage_of, whole_storage
from qwidget.sites.layout import Layout
from qwidget.tape import pickling

_ALIGNMENT = 64  # as torch allocates; kernels may round differently on other addresses
_SMALL = 1 << 12  # bytes


@functools.cache
def _pickler() -> Any:
    base: Any = pickle.Pickler
    with contextlib.suppress(ImportError):
        base = importlib.import_module("cloudpickle").Pickler

    class Pickler(base):
        def __init__(self, file: IO[bytes], refer: Callable[[Any], Any]) -> None:
            super().__init__(file, pickle.HIGHEST_PROTOCOL)
            self._refer = refer

        def persistent_id(self, value: Any) -> Any:
            return self._refer(value)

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
    file = io.BytesIO()
    try:
        _pickler()(file, refer).dump(value)
    except OSError:
        raise
    except Exception as error:
        raise QwidgetError(
            f"{what} cannot be sent to the executor's workers: {type(error).__name__}: {error}. Define it in an "
            "importable module or install cloudpickle, and keep locks and open files out of it. "
            "A ThreadPoolExecutor sends nothing."
        ) from error
    return file.getvalue()


class Messages:
    """Pickles in which a site or an op is its position, so that on either side it is the layout's own object."""

    def __init__(self, layout: Layout) -> None:
        self._parts = (layout, *layout.sites, *layout.ops)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(part): position for position, part in enumerate(self._parts)}

    def dumps(self, value: Any, what: str) -> bytes:
        return dumps(value, what, lambda each: self._positions.get(id(each)))

    def loads(self, data: bytes) -> Any:
        return _Unpickler(data, self._parts.__getitem__).load()


class BundleWriter:
    """Values one after another in a file. Tensors go in as they lie in memory, so none is copied on the way."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._records: list[tuple[int, int]] = []

    def add(self, value: Any, what: str) -> None:
        written: dict[int, tuple[Tensor, tuple[int, int]]] = {}  # holding each, so that no other takes its address

        def refer(x: Any) -> Any:
            if type(x) is not Tensor or not is_dense(x) or x.nbytes < _SMALL or x.is_conj() or x.is_neg():
                return None
            if storage_of(x) not in written:
                written[storage_of(x)] = x, self._write(whole_storage(x).cpu().numpy().data)
            return written[storage_of(x)][1], x.dtype, tuple(Geometry.of(x)), x.device

        self._records.append(self._write(dumps(value, what, refer)))

    def close(self) -> None:
        start, _ = self._write(pickle.dumps(self._records))
        self._file.write(start.to_bytes(8, "little"))

    def _write(self, data: bytes | memoryview) -> tuple[int, int]:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        start = self._file.tell()
        self._file.write(data)
        return start, self._file.tell()


def read_bundle(path: str) -> Iterator[Any]:
    """Its tensors map the file, so processes that read one file share their memory."""
    content = np.memmap(path, np.uint8, mode="c")

    @functools.cache
    def storage(start: int, end: int, device: torch.device) -> Any:
        return torch.from_numpy(content[start:end]).to(device).untyped_storage()

    def find(reference: Any) -> Tensor:
        place, dtype, (shape, stride, offset), device = reference
        return torch.empty(0, dtype=dtype, device=device).set_(storage(*place, device), offset, shape, stride)

    for start, end in pickle.loads(content[int.from_bytes(content[-8:].tobytes(), "little") : -8].tobytes()):
        yield _Unpickler(content[start:end].tobytes(), find).load()
        storage.cache_clear()
