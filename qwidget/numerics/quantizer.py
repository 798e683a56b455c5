"""What every quantizer can do. Few callers need to know which kind they hold."""

import abc
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import torch
from torch import Tensor

from qwidget.numerics.dtypes import DType

Part = Literal["both", "clip", "round"]


class Encoded(NamedTuple):
    """A tensor as it is stored: its values are `(codes - zero_point) * scale`. Codes are held as float32.

    Under a `Grid`, `codes` has the tensor's shape, and the other two are scalars or have an entry per channel.
    Under `Blocks`, `codes` is `[rows, inputs]`, as `to_rows` arranges it, and the other two are `[rows, blocks]`.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor


class Quantizer(abc.ABC):
    """Immutable. Infinities and NaN pass through it, and never set a scale."""

    if TYPE_CHECKING:  # a field in some kinds, and derived in others

        @property
        def dtype(self) -> DType: ...

        @property
        def part(self) -> Part: ...

    @abc.abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """A fake-quantized copy of `x`."""

    @property
    @abc.abstractmethod
    def key(self) -> bytes:
        """Equal for quantizers that do the same, in any process."""

    @abc.abstractmethod
    def only(self, part: Part) -> Self:
        """The same quantizer, clipping without rounding or rounding without clipping."""

    @abc.abstractmethod
    def stretched(self, share: float) -> Self:
        """With every scale larger by `share`, so that it rounds anew."""

    @abc.abstractmethod
    def clipped(self, x: Tensor) -> Tensor:
        """Which elements of `x` lie more than half a step beyond what their scale can hold."""

    @abc.abstractmethod
    def encode(self, x: Tensor) -> Encoded:
        """The codes, scales and zero points of `x`."""

    def spread(self, parameter: Tensor, codes: Tensor) -> Tensor:
        """Scales or zero points from `encode`, in a form that broadcasts against its codes."""
        return parameter

    def arranged(self, x: Tensor) -> Tensor:
        """A tensor of the encoded one's shape, arranged as its codes are. `shaped` is the way back."""
        return x

    def shaped(self, codes: Tensor, like: Tensor) -> Tensor:
        return codes

    def decode(self, encoded: Encoded, like: Tensor) -> Tensor:
        """The values, in the shape, dtype and memory layout of `like`. Its infinities and NaN pass through."""
        codes, scale, zero_point = encoded
        values = self.shaped((codes - self.spread(zero_point, codes)) * self.spread(scale, codes), like)
        return torch.empty_like(like).copy_(torch.where(like.isfinite(), values, like))

    @property
    def plain(self) -> "Quantizer":
        """Without its repairs."""
        return self

    @property
    def deployed(self) -> "Quantizer":
        """What acts on `as_deployed(x)` in the model that is exported."""
        return self

    def as_deployed(self, x: Tensor) -> Tensor:
        """The float model's tensor as the exported model holds it, which differs where it is rescaled."""
        return x

    def bias_error(self) -> Tensor | None:
        """What is taken off the bias of this weight's layer."""
        return None

    def parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and zero points of `encode`, which may take less work."""
        return self.encode(x)[1:]

    def for_rows(self, index: Tensor) -> "Quantizer | None":
        """One that quantizes these rows of a matrix as this one does the whole; None if that takes the whole."""
        return None
