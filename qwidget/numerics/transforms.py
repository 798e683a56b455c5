"""Invertible changes of a tensor that leave the float model's function as it is, and make the tensor easier to round.

A quantizer Q under a transform T computes T^-1 Q(T x). The model around it therefore stays the float model, and each
site can still be measured alone. Only an export stores T x.
"""

import abc
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from qwidget.numerics.dtypes import DType
from qwidget.numerics.quantizer import Encoded, Part, Quantizer


@dataclass(frozen=True, eq=False)
class Transform(abc.ABC):
    """An invertible map of one tensor. Its `name` goes into result keys, so no other map there may have it."""

    name: str

    @abc.abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """The result may have a wider dtype than `x`."""

    @abc.abstractmethod
    def invert(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Scaling(Transform):
    """Multiplies by a factor that broadcasts against the tensor."""

    factor: Tensor

    def apply(self, x: Tensor) -> Tensor:
        return x * self.factor

    def invert(self, x: Tensor) -> Tensor:
        return x / self.factor


@dataclass(frozen=True, eq=False)
class OffsetScaling(Scaling):
    """For a stored w that the model uses as `offset + w`. It is that sum which takes the factor."""

    offset: float

    def apply(self, x: Tensor) -> Tensor:
        return (x.to(torch.promote_types(x.dtype, self.factor.dtype)) + self.offset) * self.factor - self.offset

    def invert(self, x: Tensor) -> Tensor:
        return (x.to(torch.promote_types(x.dtype, self.factor.dtype)) + self.offset) / self.factor - self.offset


@dataclass(frozen=True, eq=False)
class Unchanged(Transform):
    """Keeps only the name: for a site whose range is affected but not its tensor, or where the model is absent."""

    def apply(self, x: Tensor) -> Tensor:
        return x

    def invert(self, x: Tensor) -> Tensor:
        return x


def transformed(x: Tensor, transforms: Iterable[Transform]) -> Tensor:
    y = x
    for transform in transforms:
        y = transform.apply(y)
    return y.to(x.dtype)


def restored(y: Tensor, transforms: Iterable[Transform]) -> Tensor:
    """The way back from `transformed`."""
    x = y
    for transform in reversed(list(transforms)):
        x = transform.invert(x)
    return x.to(y.dtype)


@dataclass(frozen=True, eq=False)
class Wrapper(Quantizer):
    """A quantizer that adds something to another one."""

    inner: Quantizer

    @property
    def dtype(self) -> DType:
        return self.inner.dtype

    @property
    def part(self) -> Part:
        return self.inner.part

    @property
    def plain(self) -> Quantizer:
        return self.inner.plain

    def only(self, part: Part) -> Self:
        return replace(self, inner=self.inner.only(part))

    def stretched(self, share: float) -> Self:
        return replace(self, inner=self.inner.stretched(share))

    def clipped(self, x: Tensor) -> Tensor:
        return self.inner.clipped(self.as_deployed(x))

    def parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.parameters(self.as_deployed(x))

    def _key(self, addition: str) -> bytes:
        return hashlib.blake2b(addition.encode(errors="surrogatepass") + self.inner.key, digest_size=16).digest()


@dataclass(frozen=True, eq=False)
class Transformed(Wrapper):
    """Quantizes the tensor as the transformed model holds it, and takes the result back to the float model's terms."""

    transforms: tuple[Transform, ...]

    @cached_property
    def key(self) -> bytes:
        return self._key(" ".join(transform.name for transform in self.transforms))

    @property
    def deployed(self) -> Quantizer:
        return self.inner

    def as_deployed(self, x: Tensor) -> Tensor:
        return transformed(x, self.transforms)

    def __call__(self, x: Tensor) -> Tensor:
        return restored(self.inner(self.as_deployed(x)), self.transforms)

    def encode(self, x: Tensor) -> Encoded:
        return self.inner.encode(self.as_deployed(x))

    def bias_error(self) -> Tensor | None:
        return self.inner.bias_error()
