"""Undoing a run's writes to the tensors that outlive it, and making them again for a run that is to continue it."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from qwidget.model.aliases import Geometry, is_dense, storage_of, whole_storage


class Overwritten(NamedTuple):
    """Memory that a call changed in place. It is put back after the call, and gets `values` again for the next."""

    storage: Tensor  # as bytes
    values: Tensor


class Moved(NamedTuple):
    """A tensor that a call gave other memory or another shape, through `.data` or `resize_`."""

    tensor: Tensor
    values: Tensor


class Writes:
    def __init__(self) -> None:
        self._held: dict[int, Tensor] = {}  # the tensors that outlive the run, by storage
        self._backups: dict[int, tuple[Tensor, Tensor]] = {}  # a view that stays where it is, and its values
        self._places: dict[int, tuple[Tensor, Tensor]] = {}  # each written tensor, and a view of where it lay

    def __contains__(self, tensor: Tensor) -> bool:
        """Whether its memory outlives the run."""
        return storage_of(tensor) in self._held

    @property
    def targets(self) -> list[Tensor]:
        return [self._held[storage] for storage in self._backups]

    def hold(self, tensor: Tensor) -> None:
        self._held.setdefault(storage_of(tensor), tensor)

    def hold_whole(self, tensor: Tensor) -> None:
        self.hold(whole_storage(tensor) if is_dense(tensor) else tensor)

    def protect(self, tensor: Tensor) -> None:
        """Before a write: if it reaches a tensor that outlives the run, be ready to undo it."""
        storage = storage_of(tensor)
        if storage in self._held and id(tensor) not in self._places and is_dense(tensor):
            self._places[id(tensor)] = tensor, tensor.data
        if storage in self._held and storage not in self._backups:
            held = self._held[storage]
            self._backups[storage] = held.data if is_dense(held) else held, held.detach().clone()

    def undo(self) -> None:
        for tensor, place in self._moved():
            tensor.data = place
        for place, backup in self._backups.values():
            place.detach().copy_(backup)

    def redo(self, overwritten: Iterable[Overwritten], moved: Iterable[Moved]) -> None:
        for tensor, values in moved:
            self._places[id(tensor)] = tensor, tensor.data
            tensor.data = values.clone()
        for storage, values in overwritten:
            self.hold(storage)
            self.protect(storage)
            storage.copy_(values)

    def moves(self, wanted: Container[int]) -> dict[int, Moved]:
        """By the id of the tensor."""
        return {id(x): Moved(x, x.detach().clone()) for x, _ in self._moved() if id(x) in wanted}

    def _moved(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (tensor, place)
            for tensor, place in self._places.values()
            if storage_of(tensor) != storage_of(place) or Geometry.of(tensor) != Geometry.of(place)
        ]

    def outcome(self, wanted: Container[int], earlier: Mapping[int, Overwritten]) -> dict[int, Overwritten]:
        """What the `wanted` storages hold after the writes. Those in `earlier` are updated in place."""
        found = {}
        for key, (place, _) in self._backups.items():
            if key in earlier and key in wanted:
                found[key] = earlier[key]
                found[key].values.copy_(found[key].storage)
            elif key in wanted and is_dense(place):
                storage = whole_storage(place)
                found[key] = Overwritten(storage, storage.clone())
        return found
