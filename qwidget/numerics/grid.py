"""Static quantization: a grid, how a range gives one, and what it does to a tensor."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from qwidget.numerics.chunks import chunk_size, with_float64
from qwidget.numerics.dtypes import DType
from qwidget.numerics.quantizer import Encoded, Part, Quantizer

EPSILON = float(np.finfo(np.float32).eps)
_SMALLEST_SCALE = 1e-37  # its reciprocal is still a finite float32
_CHUNK = 3 << 16  # elements; so many stay in a CPU's cache over the passes that round them


class _Factors(NamedTuple):
    """A grid's numbers, in a form that broadcasts against a tensor."""

    inverse: Tensor | float
    scale: Tensor | float
    first: Tensor | float  # the ends: codes less the zero point, or values if the grid only clips
    last: Tensor | float

    def for_part(self, rows: slice) -> "_Factors":
        return _Factors(*(each[rows] if isinstance(each, Tensor) and len(each) > 1 else each for each in self))


@dataclass(frozen=True, eq=False)
class Grid(Quantizer):
    """A grid of values. `scale` and `zero_point` hold one entry, or one per channel along `axis`."""

    dtype: DType
    qmin: float
    qmax: float
    scale: np.ndarray = field(default_factory=lambda: np.ones((), np.float32))
    zero_point: np.ndarray = field(default_factory=lambda: np.zeros((), np.int64))
    axis: int | None = None
    part: Part = "both"

    @classmethod
    def from_range(
        cls,
        dtype: DType,
        low: ArrayLike,
        high: ArrayLike,
        *,
        symmetric: bool,
        axis: int | None = None,
        min_scale: float = 0.0,
        codes: tuple[float, float] | None = None,
    ) -> Self:
        """The grid of `dtype` that spans `low..high`, in float32 arithmetic like PyTorch's observers."""
        qmin, qmax = codes or (dtype.qmin, dtype.qmax)
        if not dtype.scaled:
            return cls(dtype, qmin, qmax)
        below = np.minimum(np.asarray(low, np.float32), 0)
        above = np.maximum(np.asarray(high, np.float32), 0)
        steps = np.float32(qmax - qmin)
        if symmetric or not dtype.is_integer:
            scale = np.maximum(-below, above) / (steps / np.float32(2))
            scale = np.where(scale > 0, np.maximum(scale, max(min_scale, _SMALLEST_SCALE)), EPSILON)
            zero_point = np.full(scale.shape, (qmin + qmax + 1) // 2 if qmin >= 0 else 0)
        else:
            with np.errstate(over="ignore"):
                scale = (above - below) / steps
            scale = np.where(np.isfinite(scale), scale, above / steps - below / steps)
            scale = np.maximum(scale, np.float32(max(min_scale, EPSILON)))
            zero_point = np.clip(qmin - np.rint(below / scale), qmin, qmax)
        return cls(dtype, qmin, qmax, np.asarray(scale, np.float32), np.asarray(zero_point, np.int64), axis)

    def only(self, part: Part) -> Self:
        return replace(self, part=part)

    def stretched(self, share: float) -> Self:
        return replace(self, scale=np.asarray(self.scale * np.float32(1 + share))) if self.dtype.scaled else self

    def for_rows(self, index: Tensor) -> Self | None:
        if self.axis != 0:
            return self
        if not index.is_cpu:  # reading the ids would wait for the device
            return None
        rows = index.numpy()
        return replace(self, scale=self.scale[rows], zero_point=self.zero_point[rows])

    @cached_property
    def key(self) -> bytes:
        header = f"{self.dtype.name} {self.qmin:g} {self.qmax:g} {self.axis} {self.part}".encode()
        grid = self.scale.astype("<f4").tobytes() + self.zero_point.astype("<i8").tobytes()
        return hashlib.blake2b(header + grid, digest_size=16).digest()

    @property
    def low(self) -> np.ndarray:
        """The lowest value on the grid."""
        return (self.qmin - self.zero_point) * self.scale.astype(np.float64)

    @property
    def high(self) -> np.ndarray:
        """The highest value on the grid."""
        return (self.qmax - self.zero_point) * self.scale.astype(np.float64)

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Values beyond these count as clipped: half a step outside the grid, plus float32 slack."""
        step = self.scale.astype(np.float64)
        if self.dtype.cast is not None:
            step = step * 2 ** np.floor(np.log2(self.qmax)) * torch.finfo(self.dtype.cast).eps
        return (self.low - step / 2) * (1 + 1e-6), (self.high + step / 2) * (1 + 1e-6)

    def clipped(self, x: Tensor) -> Tensor:
        wide = with_float64(x).double()
        low, high = (self._along(limit, wide) for limit in self.limits)
        return (((wide < low) | (wide > high)) & wide.isfinite()).to(x.device)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.dtype.scaled and self.part == "both":
            return x.to(self.dtype.cast).to(x.dtype, copy=x.dtype == self.dtype.cast)
        wide = x if x.dtype == torch.float64 else x.float()
        result, factors = torch.empty_like(wide), self._factors(wide)
        if x.numel() > (chunk := chunk_size(x, _CHUNK)) and wide.is_contiguous():
            step = max(chunk * len(x) // x.numel(), 1)
            for rows in (slice(start, start + step) for start in range(0, len(x), step)):
                self._quantize(wide[rows], factors.for_part(rows), x.dtype, result[rows])
        else:
            self._quantize(wide, factors, x.dtype, result)
        return result.to(x.dtype)

    def _quantize(self, x: Tensor, factors: _Factors, source: torch.dtype, out: Tensor) -> None:
        """The same bits as `torch.fake_quantize_*_affine`, several times faster."""
        largest = torch.finfo(source).max
        # This is zero, but for the infinities. Adding it lets them through without waiting to ask whether there are
        # any, and turns -0.0 into 0.0, as an integer code would.
        passing = F.hardshrink(x, torch.finfo(x.dtype).max)
        if self.part == "clip":
            _clamp_(out.copy_(x), factors.first, factors.last)
        elif self.part == "round" or self._reach > largest or isinstance(factors.scale, Tensor):
            self._codes(x, factors, out).mul_(factors.scale)
        else:
            torch.add(passing, self._codes(x, factors, out), alpha=factors.scale, out=out)
            return
        if self.part == "round" or self._reach > largest:
            out.clamp_(-largest, largest)
        out.add_(passing)

    def encode(self, x: Tensor) -> Encoded:
        wide = x if x.dtype == torch.float64 else x.float()
        codes = self._codes(wide, self._factors(wide), torch.empty_like(wide)).float()
        scale, zero_point = (self._on_device(each, x.device).clone() for each in ("scale", "zero_point"))
        return Encoded(codes.add_(self.spread(zero_point, codes)), scale, zero_point)

    def spread(self, parameter: Tensor, codes: Tensor) -> Tensor:
        if self.axis is None or not parameter.dim():
            return parameter
        return parameter.view(-1, *[1] * (codes.dim() - 1 - self.axis % codes.dim()))

    def _codes(self, x: Tensor, factors: _Factors, out: Tensor) -> Tensor:
        """Less the zero point."""
        torch.mul(x, factors.inverse, out=out)
        if self.dtype.cast is None:
            out.round_()
        else:
            out.copy_(_round_like(out, self.dtype.cast))
        return _clamp_(out, factors.first, factors.last) if self.part == "both" else out

    def _factors(self, x: Tensor) -> _Factors:
        key = "factors", x.device, x.dtype, x.dim()
        if key not in self._uploaded:
            self._uploaded[key] = _Factors(*(self._along(each, x) for each in self._arrays))
        factors: _Factors = self._uploaded[key]
        return factors

    def _on_device(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._uploaded:
            self._uploaded[name, device] = torch.tensor(getattr(self, name), device=device)
        tensor: Tensor = self._uploaded[name, device]
        return tensor

    @cached_property
    def _uploaded(self) -> dict[tuple[Any, ...], Any]:
        """The grid's numbers as tensors, so that each goes to a device only once."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_uploaded"}

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        zero_point = self.zero_point
        if zero_point.size and (zero_point == zero_point.flat[0]).all():
            zero_point = np.asarray(zero_point.flat[0])
        ends = (self.low, self.high) if self.part == "clip" else (self.qmin - zero_point, self.qmax - zero_point)
        return np.float32(1) / self.scale, self.scale, *ends

    @cached_property
    def _reach(self) -> float:
        return float(np.maximum(-self.low, self.high).max(initial=0)) * (1 + 1e-6)

    def _along(self, array: np.ndarray, x: Tensor) -> Tensor | float:
        """`array` in a form that broadcasts against `x`."""
        if self.axis is None or np.ndim(array) == 0:
            largest = torch.finfo(x.dtype).max
            return min(max(float(array), -largest), largest)
        shape = [1] * x.dim()
        shape[self.axis] = -1
        return torch.from_numpy(np.ascontiguousarray(array)).view(shape).to(x.device, x.dtype)


def _clamp_(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    if isinstance(low, Tensor) and isinstance(high, Tensor):  # in one step, it is not vectorised
        return x.clamp_min_(low).clamp_max_(high)
    return x.clamp_(low, high)  # type: ignore[arg-type]


def _round_like(x: Tensor, cast: torch.dtype) -> Tensor:
    """Round to a float format as if its exponent had no upper end."""
    info = torch.finfo(cast)
    mantissa, exponent = torch.frexp(x)
    beyond = torch.ldexp((mantissa * (2 / info.eps)).round_() * info.eps, exponent - 1)
    return torch.where(x.abs() <= info.max, x.to(cast).to(x.dtype), beyond)
