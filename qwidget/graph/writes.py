"""Undoing a run's writes to the tensors that outlive it, and making them again for a run that is to continue it."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from qwidget.graph.aliases import is_dense, storage_of, whole_storage


class Overwritten(NamedTuple):
    """Memory that a call changed in place. It is put back after the call, and gets `values` again for the next."""

    storage: Tensor  # as bytes
    values: Tensor


class Writes:
    def __init__(self) -> None:
        self._held: dict[int, Tensor] = {}  # the tensors that outlive the run, by storage
        self._backups: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        """Whether its memory outlives the run."""
        return storage_of(tensor) in self._held

    @property
    def targets(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._backups.values()]

    def hold(self, tensor: Tensor) -> None:
        self._held.setdefault(storage_of(tensor), tensor)

    def hold_whole(self, tensor: Tensor) -> None:
        self.hold(whole_storage(tensor) if is_dense(tensor) else tensor)

    def protect(self, tensor: Tensor) -> None:
        """Before a write: if it reaches a tensor that outlives the run, be ready to undo it."""
        storage = storage_of(tensor)
        if storage in self._held and storage not in self._backups:
            self._backups[storage] = self._held[storage], self._held[storage].clone()

    def undo(self) -> None:
        for storage, (tensor, backup) in self._backups.items():
            if tensor.shape == backup.shape and storage_of(tensor) == storage:
                tensor.detach().copy_(backup)
            else:
                tensor.data = backup

    def redo(self, earlier: Iterable[Overwritten]) -> None:
        for storage, values in earlier:
            self.hold(storage)
            self.protect(storage)
            storage.copy_(values)

    def outcome(self, wanted: Container[int], earlier: Mapping[int, Overwritten]) -> dict[int, Overwritten]:
        """What the `wanted` storages hold after the writes. Those in `earlier` are updated in place."""
        found = {}
        for key, (tensor, backup) in self._backups.items():
            if key in earlier and key in wanted:
                found[key] = earlier[key]
                found[key].values.copy_(found[key].storage)
            elif key in wanted and is_dense(tensor) and tensor.shape == backup.shape and storage_of(tensor) == key:
                storage = whole_storage(tensor)
                found[key] = Overwritten(storage, storage.clone())
        return found
