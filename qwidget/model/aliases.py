"""Following tensors through in-place writes, so that the tape can be functional."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    """Where a tensor lies in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        return (
            self.offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(self.shape, self.stride, strict=True))
        )


class Write(NamedTuple):
    slot: int
    geometry: Geometry
    dtype: torch.dtype


def overwrite(written: Tensor, stale: Tensor, written_at: Geometry, stale_at: Geometry) -> Tensor:
    """`stale` as it looks after `written` was stored in the memory that the two share."""
    positions = torch.arange(max(written_at.end, stale_at.end), device=stale.device)
    memory = stale.new_zeros(len(positions))
    memory = memory.index_put((positions.as_strided(*stale_at),), stale)
    memory = memory.index_put((positions.as_strided(*written_at),), written)
    return memory.as_strided(*stale_at).clone()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def storage_of(tensor: Tensor) -> int:
    if not is_dense(tensor):
        return id(tensor)
    return int(tensor.untyped_storage()._cdata)


def whole_storage(tensor: Tensor) -> Tensor:
    """The bytes of all the memory that a dense tensor lies in."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@dataclass
class _Binding:
    tensor: "weakref.ref[Tensor]"
    slot: int
    writes_seen: int


class Bindings:
    """The slot of each live tensor, and the writes to each storage. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._bindings: dict[int, _Binding] = {}
        self._writes: dict[int, list[Write]] = {}

    def bind(self, tensor: Tensor, slot: int) -> None:
        seen = len(self._writes.get(storage_of(tensor), ()))
        self._bindings[id(tensor)] = _Binding(weakref.ref(tensor), slot, seen)

    def note_write(self, tensor: Tensor, slot: int) -> None:
        self._writes.setdefault(storage_of(tensor), []).append(Write(slot, Geometry.of(tensor), tensor.dtype))
        self.bind(tensor, slot)

    def find(self, tensor: Tensor) -> tuple[int | None, list[Write]]:
        """The tensor's slot, if it has one, and the writes through other views that the slot lacks."""
        binding = self._bindings.get(id(tensor))
        if binding is None or binding.tensor() is not tensor:
            return None, []
        return binding.slot, self._writes.get(storage_of(tensor), [])[binding.writes_seen :]
