"""Quantizers that take their scales from the tensor itself: groups, block formats and dynamic ranges."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.numerics.chunks import chunk_size
from qwidget.numerics.dtypes import DType
from qwidget.numerics.grid import EPSILON
from qwidget.numerics.quantizer import Encoded, Part, Quantizer
from qwidget.numerics.scheme import Scheme

Axes = tuple[int, ...]
_Extremes = tuple[Tensor | None, Tensor]  # of each block, zero included; under a symmetric scheme, only the peak
_CHUNK = 1 << 19  # elements; on a CPU, the passes over so many stay in the cache, and outweigh the work on scales


def to_rows(x: Tensor, axes: Axes | None) -> Tensor:
    """`x` as a matrix, with `axes` flattened into its columns. None stands for all of them."""
    if axes is None or not x.dim():
        return x.reshape(1, x.numel())
    moved = x.movedim(axes, _last(axes))
    return moved.reshape(math.prod(moved.shape[: -len(axes)]), math.prod(moved.shape[-len(axes) :]))


def from_rows(rows: Tensor, axes: Axes | None, shape: tuple[int, ...]) -> Tensor:
    """The tensor of this `shape` that `to_rows` makes `rows` of."""
    if axes is None or not shape:
        return rows.reshape(shape)
    moved = torch.empty(shape, device="meta").movedim(axes, _last(axes))
    return rows.reshape(moved.shape).movedim(_last(axes), axes)


def _last(axes: Axes) -> Axes:
    return tuple(range(-len(axes), 0))


class _Scales(NamedTuple):
    scale: Tensor
    inverse: Tensor | None  # None where the format's own code divides by the scale
    zero_point: Tensor | int = 0


@dataclass(frozen=True, eq=False)
class Blocks(Quantizer):
    """A scale for each run of `scheme.group_size` values along `axes`, or without groups for all of them.

    The arithmetic is that of each format's reference, down to what it does in a 16-bit model's own dtype.
    """

    scheme: Scheme
    axes: Axes | None
    limits: tuple[float, float] | None = None  # no block's range is wider
    min_scale: float = 0.0
    tensor_peak: float = 0.0  # for a format that scales the whole tensor too
    stretch: float = 1.0
    part: Part = "both"

    @property
    def dtype(self) -> DType:
        return self.scheme.dtype

    @cached_property
    def key(self) -> bytes:
        scheme = self.scheme
        numbers = (*(self.limits or ()), self.min_scale, self.tensor_peak, self.stretch)
        words = scheme.dtype.name, scheme.symmetric, scheme.granularity, scheme.group_size, self.axes, self.part
        text = " ".join(["blocks", *map(str, words), *(float(each).hex() for each in numbers)])
        text += f" tiles {scheme.tile_rows}" * (scheme.tile_rows > 1)
        return hashlib.blake2b(text.encode(), digest_size=16).digest()

    def only(self, part: Part) -> Self:
        return replace(self, part=part)

    def stretched(self, share: float) -> Self:
        return replace(self, stretch=self.stretch * (1 + share))

    def for_rows(self, index: Tensor) -> Self | None:
        return self if self.axes in ((1,), (-1,)) and self.scheme.tile_rows == 1 else None

    def __call__(self, x: Tensor) -> Tensor:
        result = torch.empty_like(x)  # in the memory layout of `x`, on which the next kernel's bits depend
        if not x.numel():
            return result
        rows = to_rows(x, self.axes)
        is_direct = x.is_contiguous() and rows.is_contiguous() and rows.data_ptr() == x.data_ptr()
        target = result.view(rows.shape) if is_direct else rows.new_empty(rows.shape)
        for part, out in zip(*(_chunks(each, self.scheme.tile_rows) for each in (rows, target)), strict=True):
            blocks = self._split(part)
            fits = blocks.dtype == out.dtype and blocks.numel() == out.numel()
            values = self._quantize(blocks, x.dtype, out.view(blocks.shape) if fits else None)
            if values.data_ptr() != out.data_ptr():
                out.copy_(_joined(values, part))
        return result if is_direct else result.copy_(from_rows(target, self.axes, x.shape))

    def clipped(self, x: Tensor) -> Tensor:
        if not x.numel():
            return torch.zeros_like(x, dtype=torch.bool)
        rows = to_rows(x, self.axes)
        blocks, (scale, _, zero_point) = self._finite_blocks(rows, x.dtype)
        steps, dtype = blocks / scale + zero_point, self.dtype
        slack = dtype.top_step / 2 + (dtype.qmax - dtype.qmin) * _precision(x.dtype, dtype)
        return from_rows(_joined((steps < dtype.qmin - slack) | (steps > dtype.qmax + slack), rows), self.axes, x.shape)

    def encode(self, x: Tensor) -> Encoded:
        rows = to_rows(x, self.axes)
        blocks, scales = self._finite_blocks(rows, x.dtype)
        codes = self._codes(blocks, scales, x.dtype).add_(scales.zero_point)
        return Encoded(_joined(codes, rows), *_stored(scales))

    def parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _stored(self._finite_blocks(to_rows(x, self.axes), x.dtype)[1])

    def spread(self, parameter: Tensor, codes: Tensor) -> Tensor:
        if parameter.shape[1] == 1:
            return parameter
        return parameter.repeat_interleave(self.scheme.group_size or 1, 1)[:, : codes.shape[1]]

    def arranged(self, x: Tensor) -> Tensor:
        return to_rows(x, self.axes)

    def shaped(self, codes: Tensor, like: Tensor) -> Tensor:
        return from_rows(codes, self.axes, like.shape)

    def _finite_blocks(self, rows: Tensor, source: torch.dtype) -> tuple[Tensor, _Scales]:
        blocks = self._split(rows).nan_to_num(0, 0, 0)
        return blocks, self._scales(self._extremes(blocks), source)

    def _split(self, rows: Tensor) -> Tensor:
        """`[rows, blocks, size]`, in float32. Zeros fill a short last block: every range holds zero anyway."""
        size = max(min(self.scheme.group_size or rows.shape[1], rows.shape[1]), 1)
        wide = rows.float()
        if short := -rows.shape[1] % size:
            wide = F.pad(wide, (0, short))
        return wide.reshape(len(rows), wide.shape[1] // size, size)

    def _quantize(self, blocks: Tensor, source: torch.dtype, out: Tensor | None) -> Tensor:
        """The result may lie in `out`."""
        largest = min(torch.finfo(source).max, torch.finfo(torch.float32).max)
        finite = blocks.nan_to_num(0, 0, 0)
        values = self._values(finite, self._scales(self._extremes(finite), source), source, out)
        # The difference is zero, but for infinities and NaN. So they pass, with no wait to ask whether there are any.
        return values.clamp_(-largest, largest).sub_(finite.sub_(blocks))

    def _extremes(self, blocks: Tensor) -> _Extremes:
        low, high = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
        if (tile := self.scheme.tile_rows) > 1:
            low, high = -_over_tiles(-low, tile), _over_tiles(high, tile)
        if self.limits is not None:
            low, high = (torch.where(each.isfinite(), each.clamp(*self.limits), each) for each in (low, high))
        if self.scheme.symmetric:
            return None, torch.maximum(low.neg_(), high).abs_()
        return low.clamp_max_(0), high.clamp_min_(0)

    def _values(self, blocks: Tensor, scales: _Scales, source: torch.dtype, out: Tensor | None) -> Tensor:
        if self.part != "clip":
            return self._codes(blocks, scales, source, out).mul_(scales.scale)
        first, last = ((end - scales.zero_point) * scales.scale for end in (self.dtype.qmin, self.dtype.qmax))
        return torch.maximum(blocks, first, out=out).clamp_max_(last)

    def _codes(self, blocks: Tensor, scales: _Scales, source: torch.dtype, out: Tensor | None = None) -> Tensor:
        """Less the zero point."""
        dtype, inverse = self.dtype, scales.inverse
        codes = torch.div(blocks, scales.scale, out=out) if inverse is None else torch.mul(blocks, inverse, out=out)
        if self._is_integer_group and source.itemsize == 2:
            codes = codes.to(working_dtype(source, dtype)).float()
        codes = dtype.round_(codes)
        if self.part == "both":
            codes.clamp_(dtype.qmin - scales.zero_point, dtype.qmax - scales.zero_point)  # type: ignore[arg-type]
        return codes

    def _scales(self, extremes: _Extremes, source: torch.dtype) -> _Scales:
        if (block := self.dtype.block) is not None:
            scales = _Scales(*block.scales(extremes[1], self.dtype, self.tensor_peak))
        else:
            scales = self._uniform_scales(*extremes, source)
        if self.stretch == 1:
            return scales
        return scales._replace(scale=scales.scale * self.stretch, inverse=None)

    def _uniform_scales(self, low: Tensor | None, high: Tensor, source: torch.dtype) -> _Scales:
        """By the formulas of a static grid."""
        scheme, dtype = self.scheme, self.dtype
        steps = dtype.qmax - dtype.qmin
        working = torch.float32 if scheme.granularity == "channel" else working_dtype(source, dtype)
        high = high.to(working)
        if low is None:
            scale = high / (steps / 2)
        else:
            low = low.to(working)
            scale = (high - low) / steps
            scale = torch.where(scale.isfinite(), scale, high / steps - low / steps)
        is_onnx = scheme.granularity == "tensor" and not scheme.symmetric  # DynamicQuantizeLinear
        has_floor = scheme.dynamic and dtype.is_integer and dtype.bits <= 8 and not is_onnx
        scale.clamp_min_(max(self.min_scale, EPSILON if has_floor else torch.finfo(working).tiny))
        zero_point: Tensor | int = int(dtype.qmin + dtype.qmax + 1) // 2
        if low is not None:
            zero_point = (dtype.qmin - (low / scale).round().float()).clamp_(dtype.qmin, dtype.qmax)
        if is_onnx or not dtype.is_integer:
            return _Scales(scale.float(), None, zero_point)
        return _Scales(
            scale.float(), (scale if self._is_integer_group else scale.float()).reciprocal().float(), zero_point
        )

    @property
    def _is_integer_group(self) -> bool:
        return self.dtype.is_integer and self.scheme.granularity == "group"


def working_dtype(source: torch.dtype, dtype: DType) -> torch.dtype:
    """A 16-bit model keeps its scales in its own dtype, unless that is too coarse for the codes."""
    return source if source.itemsize == 2 and dtype.bits <= 8 else torch.float32


def _precision(source: torch.dtype, dtype: DType) -> float:
    """Of a scale, relative to its size."""
    return torch.finfo(torch.float32 if dtype.block else working_dtype(source, dtype)).eps


def _stored(scales: _Scales) -> tuple[Tensor, Tensor]:
    return scales.scale.squeeze(2), torch.zeros_like(scales.scale).add_(scales.zero_point).long().squeeze(2)


def _joined(blocks: Tensor, rows: Tensor) -> Tensor:
    return blocks.flatten(1)[:, : rows.shape[1]]


def _over_tiles(peaks: Tensor, tile: int) -> Tensor:
    """For each row, the largest among the rows of its tile."""
    padded = F.pad(peaks, (0, 0, 0, 0, 0, -len(peaks) % tile), value=-math.inf)
    return padded.unflatten(0, (-1, tile)).amax(1).repeat_interleave(tile, 0)[: len(peaks)]


def _chunks(rows: Tensor, tile: int) -> Sequence[Tensor]:
    chunk = chunk_size(rows, _CHUNK)
    return rows.split(max(chunk // rows.shape[1] // tile, 1) * tile) if rows.numel() > chunk else [rows]
