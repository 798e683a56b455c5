"""A weight's quantizer that stands for the result of a fit. It has its key before the fit is made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, Literal, NamedTuple

from torch import Tensor

from qwidget.numerics.quantizer import Encoded, Quantizer
from qwidget.numerics.stored import Stored
from qwidget.numerics.transforms import Wrapper

RMS: Final = "rms"
Exponent = float | Literal["rms"]
"""A number evens out the channels' peaks. `"rms"` is milder and goes by their usual size, which suits GPTQ."""

Rescales = tuple[tuple[str, Exponent], ...]
"""The rescalings that reach a site: the name of each group's first layer, and its exponent."""


class NotFitted(RuntimeError):
    """The result of a fit was read before `Study.fit` made it. That is a fault in qwidget, not the user's."""


class Fit(NamedTuple):
    stored: Stored | None  # None for nearest rounding
    bias_error: Tensor | None  # the mean error of each output channel, on the float model's scale


@dataclass(frozen=True, eq=False)
class Fitted(Wrapper):
    """A weight that is rounded by GPTQ, or whose mean error is taken off the bias. It only takes that one weight."""

    layer: str
    rescales: Rescales
    gptq: bool
    correct_bias: bool
    fits: Mapping[bytes, Fit]  # by key; a fitting job adds to it
    has_own_scales: bool = False  # the fit searches for each group's clipping

    @cached_property
    def key(self) -> bytes:
        """A study has one set of calibration data, so the choices say all that there is to say of a fit."""
        return self._key(
            f"fit {self.layer} {self.rescales} {self.gptq} {self.correct_bias}" + " clip" * self.has_own_scales
        )

    def __call__(self, x: Tensor) -> Tensor:
        return (self._fit.stored or self.inner)(x)

    def encode(self, x: Tensor) -> Encoded:
        if (stored := self._fit.stored) is None:
            return self.inner.encode(x)
        return Encoded(self.inner.arranged(stored.shaped(stored.encode(x).codes, x)), *self.parameters(x))

    def parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._scaler.parameters(x)

    def clipped(self, x: Tensor) -> Tensor:
        return self._scaler.clipped(x)

    def bias_error(self) -> Tensor | None:
        return self._fit.bias_error if self.correct_bias else None

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets this one fit, not those of the whole model."""
        return vars(self) | {"fits": {self.key: self._fit}}

    @property
    def _scaler(self) -> Quantizer:
        return (self._fit.stored if self.has_own_scales else None) or self.inner

    @property
    def _fit(self) -> Fit:
        if self.key not in self.fits:
            raise NotFitted(f"The weight of {self.layer} has not been fitted yet.")
        return self.fits[self.key]


def lacks_scales(quantizer: Quantizer) -> bool:
    """Whether its scales will only be known once it is fitted."""
    return any(each.has_own_scales for each in unfitted([quantizer]))


def unfitted(quantizers: Iterable[Quantizer]) -> list[Fitted]:
    inner = (quantizer.deployed for quantizer in quantizers)
    return [each for each in inner if isinstance(each, Fitted) and each.key not in each.fits]
