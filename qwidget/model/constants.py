"""The tensors that a model holds, as they were when the analysis began: copied, or watched for changes."""

import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.model.aliases import is_dense, whole_storage

# One lock for all, since two analyses may share a model or a part of one.
BORROWING = threading.RLock()

_REST = 50  # times as long as a comparison took, before the next one that nobody asked for


@dataclass(frozen=True, eq=False)
class Constant:
    """A parameter, buffer or other tensor that the model holds."""

    name: str
    original: Tensor
    values: Tensor
    version: tuple[int, int]
    checksums: "Checksums | None" = None  # if `values` may be the model's own memory

    @property
    def frozen(self) -> Tensor:
        """What every run reads in place of `original`."""
        if self.checksums is not None:
            self.checksums.verify()
        return self.values

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.original, nn.Parameter)

    @property
    def has_changed(self) -> bool:
        """Whether the original was visibly written, which a write through `.data` is not."""
        return stamp(self.original) != self.version


class _Known(NamedTuple):
    name: str
    tensor: Tensor
    version: tuple[int, int]
    checksum: Tensor


class Checksums:
    """Notices a change to tensors that are read in place of copies."""

    def __init__(self) -> None:
        self.is_paused = False  # while the model runs, and may write to its tensors for a moment
        self._known: list[_Known] = []
        self._due = 0.0

    def add(self, name: str, tensor: Tensor) -> None:
        self._known.append(_Known(name, tensor, stamp(tensor), _checksum(tensor)))

    def expire(self) -> None:
        """The user's code has run, so the next read compares every tensor."""
        self._due = 0.0

    def verify(self) -> None:
        if self.is_paused or time.monotonic() < self._due:
            return
        with BORROWING:
            start = time.monotonic()
            if changed := self._changed():
                raise QwidgetError(
                    f"The model's tensor {changed[0]} has changed since analyze, which kept no copy of it. "
                    "Call analyze again; with copy_weights=True the model is free to change."
                )
            self._due = start + (time.monotonic() - start) * _REST

    def _changed(self) -> list[str]:
        """It waits for the device once, however many tensors there are."""
        unwritten = [each for each in self._known if stamp(each.tensor) == each.version]
        tests = [(_checksum(each.tensor) == each.checksum).to(unwritten[0].checksum.device) for each in unwritten]
        results = torch.stack(tests).tolist() if tests else []
        same = {id(each.tensor) for each, is_equal in zip(unwritten, results, strict=True) if is_equal}
        return [each.name for each in self._known if id(each.tensor) not in same]


def stamp(tensor: Tensor) -> tuple[int, int]:
    plain = tensor.layout == torch.strided and not tensor.is_inference()
    return (tensor._version, tensor.data_ptr()) if plain else (0, 0)


def _checksum(tensor: Tensor) -> Tensor:
    """Sums of the bits, at the speed of reading them. They are taken in rows, so that a new order shows too."""
    if not is_dense(tensor):
        return torch.zeros((), dtype=torch.int64)
    data = tensor.data
    if data.is_contiguous():
        start = int(data.storage_offset()) * data.element_size()
        raw = whole_storage(data)[start : start + data.nbytes]
    else:
        raw = whole_storage(data)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    row = 1 << min(max(len(raw).bit_length() - 10, 3), 11)
    even = len(raw) // row * row
    sums = raw[:even].view(torch.int64).view(-1, row // 8).sum(1)
    if even < len(raw):
        sums = torch.cat([sums, raw[even:].long()])
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()
