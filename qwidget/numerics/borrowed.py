"""A quantizer that runs a prepared model's own code, where that is not the arithmetic of a grid or of blocks."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DType
from qwidget.numerics.quantizer import Encoded, Part, Quantizer


class Rounding(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """A fake-quantized copy of `x`."""

    def parameters_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and zero points as `[rows, blocks]`, each for a run of adjacent values of the flattened `x`."""


@dataclass(frozen=True, eq=False)
class Borrowed(Quantizer):
    """Its zero points need not be whole, and infinities fare as they do in the model."""

    dtype: DType
    digest: bytes  # of all that decides what `rounding` does
    rounding: Rounding | None = None  # None in a saved analysis that was opened without its model
    stretch: float = 1.0
    part: Part = "both"

    @cached_property
    def key(self) -> bytes:
        header = f"borrowed {self.dtype.name} {self.part} {float(self.stretch).hex()}".encode()
        return hashlib.blake2b(header + self.digest, digest_size=16).digest()

    def only(self, part: Part) -> Self:
        return replace(self, part=part)

    def stretched(self, share: float) -> Self:
        return replace(self, stretch=self.stretch * (1 + share))

    def __call__(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.clone()
        if self.part == "both" and self.stretch == 1:
            return self._own(x)
        steps, scale, zero_point = self._steps(x)
        inside = steps.clamp(self.dtype.qmin, self.dtype.qmax)
        codes = inside if self.part == "clip" else self.dtype.round_((inside if self.part == "both" else steps).clone())
        result = ((codes - zero_point) * scale).view(x.shape).to(x.dtype)
        if self.stretch != 1:
            return result
        return torch.where((steps == inside).view(x.shape), x if self.part == "clip" else self._own(x), result)

    def clipped(self, x: Tensor) -> Tensor:
        if not x.numel():
            return torch.zeros_like(x, dtype=torch.bool)
        dtype, steps = self.dtype, self._steps(x)[0]
        slack = dtype.top_step / 2 + (dtype.qmax - dtype.qmin) * torch.finfo(x.dtype).eps
        return (((steps < dtype.qmin - slack) | (steps > dtype.qmax + slack)) & steps.isfinite()).view(x.shape)

    def encode(self, x: Tensor) -> Encoded:
        scale, zero_point = self.parameters(x)
        steps = self._own(x).float().reshape(*scale.shape, -1) / scale.unsqueeze(2) + zero_point.unsqueeze(2)
        return Encoded(self.dtype.round_(steps).clamp_(self.dtype.qmin, self.dtype.qmax).flatten(1), scale, zero_point)

    def parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scale, zero_point = self._own.parameters_for(x)
        is_whole = bool((zero_point == zero_point.round()).all())
        return scale.float().clamp_min(torch.finfo(torch.float32).tiny), zero_point.long() if is_whole else zero_point

    def _steps(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes before they are rounded or clipped, as `[rows, blocks, size]`, with their parameters."""
        scale, zero_point = (each.unsqueeze(2) for each in self.parameters(x))
        scale = scale * self.stretch
        return x.float().reshape(*scale.shape[:2], -1) / scale + zero_point, scale, zero_point

    @property
    def _own(self) -> Rounding:
        if self.rounding is None:
            raise QwidgetError("This site runs the model's own quantizer. Pass the model and its data to qwidget.load.")
        return self.rounding
