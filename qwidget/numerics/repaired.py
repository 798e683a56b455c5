"""Quantizers with a repair in them, so that no run can have the one without the other."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

from qwidget.jobs import Job, finish
from qwidget.numerics.dtypes import DType
from qwidget.numerics.quantizer import Encoded, Part, Quantizer

Rescales = tuple[tuple[str, float], ...]
"""The rescalings that reach a site: the name of each group's first layer, and its exponent."""


class Fit(NamedTuple):
    codes: Tensor | None  # arranged as in `Encoded`, in the smallest dtype that holds them; None for the nearest
    bias_error: Tensor | None  # the mean error of each output channel, on the float model's scale


class FitSource(Protocol):
    def known(self, quantizer: "Fitted") -> Fit | None: ...

    def fit(self, quantizers: Sequence["Fitted"]) -> Job[None]: ...


@dataclass(frozen=True, eq=False)
class _Repaired(Quantizer):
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

    def _key(self, repair: str) -> bytes:
        """A study has one set of calibration data, so the choices say all that there is to say of a fit."""
        return hashlib.blake2b(repair.encode(errors="surrogatepass") + self.inner.key, digest_size=16).digest()


@dataclass(frozen=True, eq=False)
class Rescaled(_Repaired):
    """Quantizes the tensor as the rescaled model holds it, and takes the result back to the float model's scale.

    So the model around it stays the float model, and each site can still be measured alone.
    """

    rescales: Rescales
    factors: tuple[Tensor, ...]  # none in an analysis that was opened without its model

    @cached_property
    def key(self) -> bytes:
        return self._key(" ".join(f"rescale {name} {exponent.hex()}" for name, exponent in self.rescales))

    @property
    def deployed(self) -> Quantizer:
        return self.inner

    def as_deployed(self, x: Tensor) -> Tensor:
        return scaled(x, self.factors)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.inner(self.as_deployed(x))
        for factor in self.factors:
            y = y / factor
        return y.to(x.dtype)

    def encode(self, x: Tensor) -> Encoded:
        return self.inner.encode(self.as_deployed(x))

    def bias_error(self) -> Tensor | None:
        return self.inner.bias_error()


def scaled(x: Tensor, factors: Iterable[Tensor]) -> Tensor:
    y = x
    for factor in factors:
        y = y * factor
    return y.to(x.dtype)


@dataclass(frozen=True, eq=False)
class Fitted(_Repaired):
    """A weight that is rounded by GPTQ, or whose mean error is taken off the bias. It only takes that one weight."""

    layer: str
    rescales: Rescales
    gptq: bool
    correct_bias: bool
    source: FitSource | Fit | None  # None in an analysis that was opened without its model

    @cached_property
    def key(self) -> bytes:
        return self._key(f"fit {self.layer} {self.rescales} {self.gptq} {self.correct_bias}")

    @property
    def is_ready(self) -> bool:
        return self.source is None or isinstance(self.source, Fit) or self.source.known(self) is not None

    def __call__(self, x: Tensor) -> Tensor:
        codes = self._fit.codes
        return self.inner(x) if codes is None else self.inner.decode(self.encode(x), x)

    def encode(self, x: Tensor) -> Encoded:
        codes = self._fit.codes
        return self.inner.encode(x) if codes is None else Encoded(codes.float(), *self.inner.parameters(x))

    def bias_error(self) -> Tensor | None:
        return self._fit.bias_error

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the result, not the data that it was fitted on."""
        return vars(self) | {"source": self._fit}

    @property
    def _fit(self) -> Fit:
        if isinstance(self.source, Fit):
            return self.source
        assert self.source is not None
        finish(fitting([self]), "Fitting")
        found = self.source.known(self)
        assert found is not None
        return found


def fitting(quantizers: Iterable[Quantizer]) -> Job[None]:
    """Make the fits that these lack, all together, since they share their passes over the calibration data."""
    lacking = [each for each in (one.deployed for one in quantizers) if isinstance(each, Fitted) and not each.is_ready]
    if lacking and (source := lacking[0].source) is not None and not isinstance(source, Fit):
        yield from source.fit(lacking)
