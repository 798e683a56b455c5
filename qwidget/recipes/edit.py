"""An edit: what the user chose for one site."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np

from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.dtypes import parse_dtype
from qwidget.numerics.fitted import RMS, Exponent
from qwidget.numerics.observers import Observer, parse_observer
from qwidget.numerics.scheme import Dynamic, parse_dynamic, parse_group_size
from qwidget.sites.layout import STUBS, SiteId

_LARGEST = float(np.finfo(np.float32).max)
RANGE_CHOICES = ("range", "scale", "observer")
REPAIR_CHOICES = ("rescale", "rounding", "correct_bias")
GPTQ, GPTQ_CLIP = "gptq", "gptq+clip"
_ROUNDINGS = ("nearest", GPTQ, GPTQ_CLIP)
_RANGE = (*RANGE_CHOICES, "scale_dtype")
# The earlier choices that a later one replaces.
_REPLACES = {
    "range": (*_RANGE, "dynamic", "group_size"),
    "scale": (*_RANGE, "dynamic", "group_size"),
    "observer": (*_RANGE, "dynamic"),
    "per_channel": ("dynamic", "group_size"),
    "group_size": ("per_channel", "scale", "scale_dtype", "dynamic"),
    "dynamic": (*_RANGE, "per_channel", "group_size"),
}


@dataclass(frozen=True)
class Edit:
    """What the user changed at one site. None leaves a choice to the backend."""

    op: str
    stub: str
    dtype: str | None = None
    range: tuple[float, float] | None = None
    scale: float | None = None
    scale_dtype: str | None = None  # the grid that `scale` was given for; a flip keeps that grid's range
    observer: Observer | None = None
    per_channel: bool | None = None
    symmetric: bool | None = None
    min_scale: float | None = None
    group_size: int | Literal[False] | None = None
    dynamic: Dynamic | Literal[False] | None = None
    rounding: str | None = None
    correct_bias: bool | None = None
    rescale: Exponent | Literal[False] | None = None
    given: bool | None = None  # False quantizes another tool's site anew, as any edit does; True gives it back
    op_type: str | None = field(default=None, compare=False)  # exposes a recipe made for another model

    def __post_init__(self) -> None:
        if not isinstance(self.op, str):
            raise QwidgetError(f"An op's name is a text; got {self.op!r}.")
        if sum(value is not None for value in (self.range, self.scale, self.observer)) > 1:
            raise QwidgetError("range, scale and observer each decide the range: give one of them.")
        for name, parse in _PARSERS.items():
            if getattr(self, name) is not None or name == "stub":
                object.__setattr__(self, name, parse(name, getattr(self, name)))
        if self.dynamic and (self.per_channel or self.changes.keys() & RANGE_CHOICES):
            raise QwidgetError(
                "dynamic takes the range as the model runs, so it goes with no range, scale, observer or per_channel."
            )
        if self.given and len(self.changes) > 1:
            raise QwidgetError(
                "given=True brings back the other tool's own quantizer, so it goes with no other choice."
            )
        if self.group_size and (self.scale is not None or self.per_channel is False):
            raise QwidgetError("group_size gives every group a scale, so it goes with no scale or per_channel=False.")

    @property
    def site(self) -> SiteId:
        return SiteId(self.op, self.stub)

    @cached_property
    def changes(self) -> dict[str, Any]:
        """The choices that it makes, by name."""
        names = (each.name for each in dataclasses.fields(self) if each.name not in ("op", "stub", "op_type"))
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def repairs(self) -> list[str]:
        """The repairs that it turns on, by the name of the choice."""
        is_on = self.rescale is not None and self.rescale is not False, self.has_gptq, self.correct_bias
        return [name for name, on in zip(REPAIR_CHOICES, is_on, strict=True) if on]

    @property
    def has_gptq(self) -> bool:
        return self.rounding in (GPTQ, GPTQ_CLIP)

    @property
    def has_fixed_range(self) -> bool:
        """Whether it gives the range in numbers, which hold only on the tensor's present scale."""
        return self.range is not None or self.scale is not None

    def with_choices(self, later: "Edit") -> "Edit":
        """This edit with the choices of `later` laid over it, less those of its own that they contradict."""
        if later.given:
            return Edit(self.op, self.stub, op_type=self.op_type)
        changes = later.changes
        stated = [name for name in changes if changes[name] is not False or name == "per_channel"]
        replaced: dict[str, Any] = dict.fromkeys(each for name in stated for each in _REPLACES.get(name, ()))
        if later.dynamic is False:  # the groups of a cache are dynamic too
            replaced["group_size"] = None
        return dataclasses.replace(self, **(replaced | changes))


def parse_stub(stub: object) -> str:
    if (name := str(stub).strip().lower()) not in STUBS:
        raise unknown("stub", stub, STUBS)
    return name


def _number(name: str, value: Any) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not -_LARGEST <= value <= _LARGEST:  # type: ignore[operator]
        raise QwidgetError(f"{name} takes finite numbers; got {value!r}.")
    return float(value)


def _scale(name: str, value: Any) -> float:
    if not _number(name, value) >= 1e-37:
        raise QwidgetError(f"{name} must be positive (1e-37 or more); got {value!r}.")
    return float(value)


def _range(name: str, value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1
    ends = [_number(name, end) for end in value] if is_pair else [-_number(name, value), float(value)]
    if len(ends) != 2 or not ends[0] < ends[1] or math.isclose(ends[0], ends[1], abs_tol=1e-37):
        raise QwidgetError(f"range is (low, high) with low below high, or one positive threshold; got {value!r}.")
    return ends[0], ends[1]


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise QwidgetError(f"{name} is true or false; got {value!r}.")
    return bool(value)


def _rounding(name: str, value: Any) -> str:
    if (word := str(value).strip().lower()) not in _ROUNDINGS:
        raise unknown(name, value, _ROUNDINGS)
    return word


def _exponent(name: str, value: Any) -> Exponent | bool:
    if isinstance(value, bool | np.bool_) and not value:
        return False
    if isinstance(value, str) and value.strip().lower() == RMS:
        return RMS
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value <= 1:  # type: ignore[operator]
        raise QwidgetError(f"{name} is an exponent above 0 and up to 1, such as 0.5, 'rms' or False; got {value!r}.")
    return float(value)


_PARSERS = {
    "stub": lambda _, value: parse_stub(value),
    "dtype": lambda _, value: parse_dtype(value).name,
    "range": _range,
    "scale": _scale,
    "scale_dtype": lambda _, value: parse_dtype(value).name,
    "observer": lambda _, value: parse_observer(value),
    "per_channel": _flag,
    "symmetric": _flag,
    "min_scale": _scale,
    "rounding": _rounding,
    "correct_bias": _flag,
    "given": _flag,
    "rescale": _exponent,
    "group_size": lambda _, value: parse_group_size(value),
    "dynamic": lambda _, value: parse_dynamic(value),
    "op_type": lambda _, value: str(value).strip().lower() or None,
}


def describe_edits(edits: Sequence[Edit]) -> str:
    """A few words for the history."""
    names = list(dict.fromkeys(edit.op for edit in edits))
    target = (
        f"{edits[0].op} {edits[0].stub}" if len(edits) == 1 else names[0] if len(names) == 1 else f"{len(edits)} sites"
    )
    words = (_in_words(name, value) for edit in edits for name, value in edit.changes.items())
    return f"{target}: {', '.join(list(dict.fromkeys(words))[:3])}"


def _in_words(name: str, value: Any) -> str:
    if name == "given":
        return "as given" if value else "quantized anew"
    return str(value) if name in ("dtype", "observer") else f"{name} {_short(value)}"


def _short(value: Any) -> str:
    if isinstance(value, tuple):
        return "..".join(map(_short, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
