"""A scheme says what a site is quantized to. A quantizer does it."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DType

Granularity = Literal["tensor", "channel", "group", "token"]
Dynamic = Literal["token", "tensor"]

GRANULARITIES: tuple[Granularity, ...] = ("tensor", "channel", "group", "token")
DYNAMIC: tuple[Dynamic, ...] = ("token", "tensor")
_GROUP_SCALE_BITS = 16


@dataclass(frozen=True)
class Scheme:
    dtype: DType
    symmetric: bool = True
    granularity: Granularity = "tensor"  # what shares a scale; a block is a group
    group_size: int | None = None
    dynamic: bool = False  # an activation's scales come from the tensor as the model runs
    tile_rows: int = 1  # the output channels that share each group's scale

    @property
    def has_integer_groups(self) -> bool:
        """Whether each group of a row has a scale that may be any number, so that a fit can choose it."""
        return self.dtype.is_integer and self.group_size is not None and self.tile_rows == 1

    def bits(self, elements: float, width: int) -> float:
        """To store `elements` values in rows of `width`. The scales of tensors, channels and tokens do not count."""
        if self.group_size is None or not width:
            return elements * self.dtype.bits
        if self.dtype.block is not None:
            per_group = self.dtype.block.scale_bits
        else:
            per_group = _GROUP_SCALE_BITS + (0 if self.symmetric else self.dtype.bits)
        groups = elements / width / self.tile_rows * math.ceil(width / self.group_size)
        return elements * self.dtype.bits + groups * per_group

    def __str__(self) -> str:
        if not self.dtype.scaled or self.dtype.block is not None:
            return self.dtype.name
        if self.tile_rows > 1:
            return f"{self.dtype.name} in tiles of {self.tile_rows} x {self.group_size}"
        if self.group_size is not None:
            return f"{self.dtype.name} in groups of {self.group_size}"
        return f"{self.dtype.name}{', dynamic' * self.dynamic} per {self.granularity}"


def parse_group_size(value: object) -> int | Literal[False]:
    if isinstance(value, bool | np.bool_) and not value:
        return False
    # A column of `sites()` with gaps in it holds floats.
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < 1 << 31 or value % 1:  # type: ignore[operator]
        raise QwidgetError(f"group_size is a positive whole number, or False for no groups; got {value!r}.")
    return math.floor(value)


def parse_dynamic(value: object) -> Dynamic | Literal[False]:
    if isinstance(value, bool | np.bool_) and not value:
        return False
    for choice in DYNAMIC:
        if isinstance(value, str) and value.strip().lower() == choice:
            return choice
    raise QwidgetError(f"dynamic is 'token', 'tensor', or False for a calibrated range; got {value!r}.")
