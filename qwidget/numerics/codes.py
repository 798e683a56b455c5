"""A matrix of codes in as few bytes as hold it: two to a byte where there are at most 16 different ones."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

_NIBBLE = 16
_WHOLE = (torch.int8, torch.uint8, torch.int16)


@dataclass(frozen=True, eq=False)
class Codes:
    """Where `data` is narrower than `width`, its low nibbles are the left half of a row, and its high ones the rest."""

    data: Tensor
    width: int
    lowest: int = 0  # added to what `data` holds
    levels: Tensor | None = None  # a codebook: `data` then holds positions in it

    @classmethod
    def of(cls, codes: Tensor, levels: Tensor | None = None) -> Self:
        """From a matrix of codes in any dtype; or, with `levels`, of positions in that codebook."""
        width = codes.shape[1]
        if not codes.numel():
            return cls(codes.clone(), width)
        if codes.is_floating_point() and codes.itemsize == 1:  # as bytes, since torch cannot unpickle float8
            every = torch.arange(256, dtype=torch.uint8, device=codes.device).view(codes.dtype).float()
            return cls(codes.view(torch.uint8).clone(memory_format=torch.contiguous_format), width, 0, every)
        if codes.is_floating_point() and not torch.equal(codes, codes.round()):
            return cls._of_fractions(codes.float())
        low, high = (float(each) for each in codes.aminmax())
        if high - low < _NIBBLE and width > 1:
            left, right = F.pad((codes - int(low)).to(torch.uint8), (0, width % 2)).chunk(2, dim=1)
            return cls(left | right << 4, width, int(low), levels)
        fitting = (each for each in _WHOLE if torch.iinfo(each).min <= low and high <= torch.iinfo(each).max)
        return cls(codes.to(next(fitting, torch.float32), copy=True).contiguous(), width, 0, levels)

    @classmethod
    def _of_fractions(cls, codes: Tensor) -> Self:
        levels = codes[0].unique()
        if len(levels) <= _NIBBLE and len(levels := codes.unique()) <= _NIBBLE:
            return cls.of(torch.bucketize(codes.contiguous(), levels, out_int32=True), levels)
        small = codes.to(torch.float8_e4m3fn)
        return cls.of(small) if torch.equal(small.float(), codes) else cls(codes.contiguous(), codes.shape[1])

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, data=self.data[rows])

    def to(self, device: torch.device) -> Self:
        return replace(self, data=self.data.to(device), levels=None if self.levels is None else self.levels.to(device))

    def narrow_values(self) -> Tensor:
        """The values, as bytes where that spares an accelerator a pass over floats. Never change them."""
        if self.levels is not None or not -128 <= self.lowest <= 128 - _NIBBLE:
            return self.values()
        return self._unpacked().view(torch.int8).add_(self.lowest) if self.lowest else self._unpacked()

    def _unpacked(self) -> Tensor:
        if self.data.shape[1] == self.width:
            return self.data
        return torch.cat([self.data & _NIBBLE - 1, self.data >> 4], dim=1)[:, : self.width]

    def values(self) -> Tensor:
        """A new float32 matrix."""
        data = self._unpacked()
        if self.levels is not None:
            return self.levels[self.lowest :].float().index_select(0, data.flatten().int()).view(data.shape)
        values = data.to(torch.float32, copy=True)
        return values.add_(self.lowest) if self.lowest else values
