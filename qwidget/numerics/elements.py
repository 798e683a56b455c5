"""What a number format is made of: its elements, and for a block format how its scales are chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_EXPONENT_BITS, _MANTISSA_BITS, _BIAS = 0x7F800000, 23, 127


@dataclass(frozen=True)
class Minifloat:
    mantissa_bits: int
    least_exponent: int  # of a normal number

    def __call__(self, x: Tensor) -> Tensor:
        """Round float32 values in place, ties to even, as if the exponent had no upper end.

        Adding a number whose last bit is worth one step makes the processor do the rounding.
        """
        shift = _MANTISSA_BITS - self.mantissa_bits
        exponent = x.view(torch.int32) & _EXPONENT_BITS
        exponent.clamp_((self.least_exponent + _BIAS) << _MANTISSA_BITS, (2 * _BIAS - shift) << _MANTISSA_BITS)
        magic = exponent.add_((shift << _MANTISSA_BITS) + (1 << _MANTISSA_BITS - 1)).view(torch.float32)
        return x.add_(magic).sub_(magic)


E4M3, E2M1 = Minifloat(3, -6), Minifloat(1, 0)


class BlockFormat(NamedTuple):
    """`scales(peak, dtype, tensor_peak)` gives each block's scale and its reciprocal, from its largest magnitude."""

    size: int
    scale_bits: int
    scales: Callable[[Tensor, "DType", float], tuple[Tensor, Tensor]]
    has_tensor_scale: bool = False
    weights_only: bool = False


@dataclass(frozen=True)
class DType:
    """A format that a site can take. `qmin` and `qmax` are its ends before scaling."""

    name: str
    bits: int
    qmin: float
    qmax: float
    cast: torch.dtype | None = None  # the torch dtype that holds it, for the float formats that have one
    scaled: bool = True
    round_: Callable[[Tensor], Tensor] = Tensor.round_  # float32 values to elements, perhaps in place
    top_step: float = 1.0  # between its two largest elements
    block: BlockFormat | None = None

    @property
    def is_integer(self) -> bool:
        return self.cast is None and self.block is None
