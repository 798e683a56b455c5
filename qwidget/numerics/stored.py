"""A weight whose codes, scales and zero points are already decided, by a fit or by another tool."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.blocks import Axes, from_rows, to_rows
from qwidget.numerics.chunks import chunk_size
from qwidget.numerics.codes import Codes
from qwidget.numerics.dtypes import DType
from qwidget.numerics.quantizer import Encoded, Part, Quantizer

_CHUNK = 1 << 18  # elements; on a CPU, the passes over so many stay in the cache


@dataclass(frozen=True, eq=False)
class Stored(Quantizer):
    """It takes only the one weight that it was made for, and gives `(codes - zero_point) * scale / global_scale`.

    The weight is seen as the matrix that `to_rows(weight, axes)` makes of it. `scale` and `zero_point` are matrices
    too, with an entry for each tile of `tile_rows` rows and `group_size` columns, or a single row or column that serves
    them all. Scales may be negative, and zero points need not be whole.
    """

    dtype: DType
    digest: bytes
    codes: Codes | None  # None to round to the nearest under these scales
    scale: Tensor  # empty in a saved analysis that was opened without its models
    zero_point: Tensor
    axes: Axes | None = (1,)  # None makes one row of the whole weight, for blocks that cross its rows
    group_size: int | None = None
    tile_rows: int = 1
    groups: Tensor | None = None  # the group of each column, where those of a group are not neighbours
    global_scale: float = 1.0
    bias_shift: Tensor | None = None  # the float model's bias less the one that goes with these codes
    part: Part = "both"

    @classmethod
    def of(
        cls,
        dtype: DType,
        codes: Tensor | Codes,
        scale: Tensor,
        zero_point: Tensor | None = None,
        *,
        digest: bytes | None = None,
        **arrangement: Any,
    ) -> Self:
        """From a matrix of codes, or their compact form. The digest is by default that of all these numbers."""
        compact = codes if isinstance(codes, Codes) else Codes.of(codes)
        zero_point = scale.new_zeros((1, 1), dtype=torch.int8) if zero_point is None else _narrowed(zero_point)
        stored = cls(dtype, b"", compact, scale, zero_point, **arrangement)
        return replace(stored, digest=digest or stored._content_digest())

    @classmethod
    def absent(cls, dtype: DType, digest: bytes) -> Self:
        """One that has the same keys, so that saved results are found, and no numbers."""
        return cls(dtype, digest, None, torch.empty(0), torch.empty(0))

    @cached_property
    def key(self) -> bytes:
        return hashlib.blake2b(f"stored {self.dtype.name} {self.part}".encode() + self.digest, digest_size=16).digest()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._tensors)

    def to(self, device: torch.device) -> Self:
        held = {name: getattr(self, name) for name in ("codes", "scale", "zero_point", "groups", "bias_shift")}
        return replace(self, **{name: each.to(device) for name, each in held.items() if each is not None})

    def with_bias_shift(self, shift: Tensor | None, source: Tensor | None = None) -> Self:
        """The digest takes in the shift; or its `source`, if the shift's last bits vary from machine to machine."""
        if shift is None:
            return self
        digest = replace(self, bias_shift=shift if source is None else source)._content_digest()
        return replace(self, bias_shift=shift, digest=digest)

    def bias_error(self) -> Tensor | None:
        return self.bias_shift

    def regridded(self, dtype: DType, *, symmetric: bool) -> Self:
        """Nearest rounding in another dtype, over the ranges that these scales hold without clipping."""
        old, digest = self.dtype, self.digest + f" regridded {symmetric}".encode()
        if not self.scale.numel():
            return replace(self, dtype=dtype, digest=digest)
        slack = old.top_step / 2 * old.is_integer
        low, high = old.qmin - slack - self.zero_point.float(), old.qmax + slack - self.zero_point.float()
        if symmetric or not dtype.is_integer:
            step = torch.maximum(-low - slack, high + slack) / ((dtype.qmax - dtype.qmin) / 2)
            zero_point = torch.full_like(step[:1, :1], (dtype.qmin + dtype.qmax + 1) // 2 if dtype.qmin >= 0 else 0)
        else:
            step = (high - low) / (dtype.qmax - dtype.qmin)
            zero_point = (dtype.qmin - low / step).round()
        scale = self.scale.float() * step
        return replace(self, dtype=dtype, digest=digest, codes=None, scale=scale, zero_point=_narrowed(zero_point))

    def only(self, part: Part) -> Self:
        return replace(self, part=part)

    def stretched(self, share: float) -> Self:
        digest = self.digest + f" stretched {float(share).hex()}".encode()
        return replace(self, digest=digest, codes=None, global_scale=self.global_scale / (1 + share))

    def for_rows(self, index: Tensor) -> Self | None:
        return self._rows(index) if self.axes in ((1,), (-1,)) and self.tile_rows == 1 and self.scale.numel() else None

    def __call__(self, x: Tensor) -> Tensor:
        result = torch.empty_like(x)  # in the memory layout of `x`, on which the next kernel's bits depend
        rows = self.arranged(x)
        is_direct = x.is_contiguous() and rows.is_contiguous() and rows.data_ptr() == x.data_ptr()
        target = result.view(rows.shape) if is_direct else rows.new_empty(rows.shape)
        for span, part in self._chunks(rows):
            # The second term is zero, but for infinities and NaN. So they pass, with no wait to ask for them.
            torch.add(part._values(rows[span]), F.hardshrink(rows[span], torch.finfo(x.dtype).max), out=target[span])
        if not is_direct:
            result.copy_(self.shaped(target, x))
        return result

    def clipped(self, x: Tensor) -> Tensor:
        dtype, steps = self.dtype, self._steps(self.arranged(x))
        slack = dtype.top_step / 2 + (dtype.qmax - dtype.qmin) * _precision(self.scale)
        return self.shaped((steps < dtype.qmin - slack) | (steps > dtype.qmax + slack), x) & x.isfinite()

    def encode(self, x: Tensor) -> Encoded:
        return Encoded(self._codes(self.arranged(x)), *self.parameters(x))

    def parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        zero_point = self.zero_point.float() if self.zero_point.is_floating_point() else self.zero_point.long()
        return self._scale, zero_point.expand(self.scale.shape)

    def spread(self, parameter: Tensor, codes: Tensor) -> Tensor:
        if len(parameter) > 1 and self.tile_rows > 1:
            parameter = parameter.repeat_interleave(self.tile_rows, 0)[: len(codes)]
        if parameter.shape[1] == 1:
            return parameter
        if self.groups is not None:
            return parameter.index_select(1, self.groups)
        return parameter.repeat_interleave(self.group_size or 1, 1)[:, : codes.shape[1]]

    def arranged(self, x: Tensor) -> Tensor:
        return to_rows(x, self.axes)

    def shaped(self, codes: Tensor, like: Tensor) -> Tensor:
        return from_rows(codes, self.axes, like.shape)

    @property
    def _scale(self) -> Tensor:
        if self.scale.dim() != 2:
            raise QwidgetError(
                "A saved analysis does not hold the codes of this weight. "
                "Use qwidget.load(path, model, data, quantized=...)."
            )
        return self.scale.float() if self.global_scale == 1 else self.scale.float() / self.global_scale

    def _values(self, rows: Tensor) -> Tensor:
        if self.part == "both":
            return self._scaled_(self._codes(rows))
        steps = self._steps(rows)
        inside = steps.clamp(self.dtype.qmin, self.dtype.qmax)
        is_inside = steps == inside
        if self.part == "clip":
            return torch.where(is_inside, rows, self._scaled_(inside))
        return self._scaled_(torch.where(is_inside | steps.isinf(), self._codes(rows), self.dtype.round_(steps)))

    def _codes(self, rows: Tensor) -> Tensor:
        if self.codes is not None:
            return self.codes.values()
        return self.dtype.round_(self._steps(rows).clamp_(self.dtype.qmin, self.dtype.qmax))

    def _steps(self, rows: Tensor) -> Tensor:
        """The codes before they are rounded or clipped."""
        steps = (rows.float() / self.spread(self._scale, rows)).nan_to_num_(0, torch.inf, -torch.inf)
        return steps.add_(self.spread(self.zero_point, rows)).contiguous()

    def _scaled_(self, codes: Tensor) -> Tensor:
        """From codes to values, in place."""
        scale, zero_point, size = self._scale, self.zero_point.float(), self.group_size
        if size and self.groups is None and self.tile_rows == 1 and codes.shape[1] == size * scale.shape[1]:
            return codes.unflatten(1, (-1, size)).sub_(zero_point[..., None]).mul_(scale[..., None]).flatten(1)
        return codes.sub_(self.spread(zero_point, codes)).mul_(self.spread(scale, codes))

    def _chunks(self, rows: Tensor) -> Iterator[tuple[slice, "Stored"]]:
        if rows.numel() <= (chunk := chunk_size(rows, _CHUNK)):
            yield from [(slice(None), self)] * bool(rows.numel())
            return
        tiles = max(chunk // (rows.shape[1] * self.tile_rows), 1)
        for first in range(0, -(-len(rows) // self.tile_rows), tiles):
            span = slice(first * self.tile_rows, (first + tiles) * self.tile_rows)
            yield span, self._rows(span, slice(first, first + tiles))

    def _rows(self, rows: slice | Tensor, tiles: slice | None = None) -> Self:
        scale, zero_point = (each[tiles or rows] if len(each) > 1 else each for each in (self.scale, self.zero_point))
        return replace(self, codes=None if self.codes is None else self.codes[rows], scale=scale, zero_point=zero_point)

    @property
    def _tensors(self) -> list[Tensor]:
        codes = () if self.codes is None else (self.codes.data, self.codes.levels)
        return [
            each for each in (*codes, self.scale, self.zero_point, self.groups, self.bias_shift) if each is not None
        ]

    def _content_digest(self) -> bytes:
        words = self.codes and self.codes.lowest, self.axes, self.group_size, self.tile_rows, self.global_scale
        digest = hashlib.blake2b(repr(words).encode(), digest_size=16)
        for tensor in self._tensors:
            digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
        return digest.digest()


def _narrowed(zero_point: Tensor) -> Tensor:
    """Zero points take one number if all are equal, and a byte each if they fit one."""
    zero_point = zero_point.float() if zero_point.is_floating_point() else zero_point
    if zero_point.numel() and bool((zero_point == zero_point[:1, :1]).all()):
        zero_point = zero_point[:1, :1].clone()
    kinds = (torch.int8, torch.uint8, torch.int32)
    exact = (small for each in kinds if torch.equal((small := zero_point.to(each)).float(), zero_point.float()))
    return next(exact, zero_point)


def _precision(scale: Tensor) -> float:
    """Of a scale that was rounded to its dtype after the range was taken. A coarse one really does clip."""
    return torch.finfo(scale.dtype if scale.itemsize == 2 else torch.float32).eps
