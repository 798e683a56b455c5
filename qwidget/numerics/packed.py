"""A quantized weight in a quarter to a half of the room of its values, from which one multiplication restores them."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.numerics.blocks import Axes, Blocks, from_rows, to_rows
from qwidget.numerics.chunks import row_chunks
from qwidget.numerics.codes import Codes
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.transforms import Transform, Transformed, restored


@dataclass(frozen=True, eq=False)
class Packed:
    """Unlike a `Stored`, it is no quantizer: it needs no float weight, and only ever gives the same values again."""

    codes: Codes  # as `to_rows` arranges them; zeros fill a short last group
    scale: Tensor  # `[rows, groups, 1]`
    zero_point: Tensor | None  # likewise; None if all are zero
    axes: Axes | None
    like: Tensor  # on the meta device; the next kernel's bits depend on the memory layout too
    transforms: tuple[Transform, ...]

    @classmethod
    def of(cls, quantizer: Quantizer, weight: Tensor, values: Tensor) -> Self | None:
        """None unless codes and scales give exactly `values`, which are `quantizer(weight)`."""
        plain = quantizer.plain
        if not isinstance(plain, Grid | Blocks) or plain.dtype.bits > 8 or weight.dim() < 2 or not weight.numel():
            return None
        codes, scale, zero_point = quantizer.encode(weight)
        codes = codes.nan_to_num(0.0)
        if isinstance(plain, Grid):
            axes: Axes | None = tuple(each for each in range(weight.dim()) if each != (plain.axis or 0) % weight.dim())
            codes = to_rows(codes, axes)
            scale, zero_point = (each.reshape(-1, 1).expand(len(codes), 1) for each in (scale, zero_point))
        else:
            axes = plain.axes
            if scale.shape[1] > 1:
                codes = F.pad(codes, (0, -codes.shape[1] % (plain.scheme.group_size or 1)))
        transforms = quantizer.transforms if isinstance(quantizer, Transformed) else ()
        offsets = zero_point[..., None].short() if zero_point.any() else None
        packed = cls(
            Codes.of(codes), scale[..., None], offsets, axes, torch.empty_like(values, device="meta"), transforms
        )
        return packed if torch.equal(packed.values(), values) else None

    @property
    def nbytes(self) -> int:
        tensors = self.codes.data, self.codes.levels, self.scale, self.zero_point
        return sum(each.nbytes for each in tensors if each is not None)

    def values(self) -> Tensor:
        rows = self.scale.new_empty((len(self.codes), self.codes.width), dtype=self.like.dtype)
        groups, start = self.scale.shape[1], 0
        for part in row_chunks(rows):
            span = slice(start, start := start + len(part))
            codes = self.codes[span].narrow_values().unflatten(1, (groups, -1))
            codes = codes if self.zero_point is None else codes - self.zero_point[span]
            torch.mul(codes, self.scale[span], out=part.view(codes.shape))
        width = self.like.numel() // len(rows)
        values = restored(from_rows(rows[:, :width], self.axes, self.like.shape), self.transforms)
        if values.stride() == self.like.stride():
            return values
        return torch.empty_like(self.like, device=values.device).copy_(values)
