"""Recipes: a backend, an observer and the user's edits on top."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from qwidget.backends.backend import Backend, parse_backend
from qwidget.backends.layout import STUBS, SiteId
from qwidget.errors import QwidgetError, unknown
from qwidget.files import PathLike, parse_path, replacing
from qwidget.graph.decompositions import EXPANDABLE
from qwidget.numerics.dtypes import parse_dtype
from qwidget.numerics.observers import Observer, ObserverSpec, parse_observer

_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_FILE = 16 << 20


class _OwnQuantizers(Backend):
    """A class of its own, so that it equals no backend that a user gave the same name."""


PREPARED = _OwnQuantizers("prepared")
"""The backend in the recipe of a prepared model, whose edits lie on top of that model's own quantizers."""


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
    op_type: str | None = field(default=None, compare=False)  # exposes a recipe made for another model

    def __post_init__(self) -> None:
        if not isinstance(self.op, str):
            raise QwidgetError(f"An op's name is a text; got {self.op!r}.")
        if sum(value is not None for value in (self.range, self.scale, self.observer)) > 1:
            raise QwidgetError("range, scale and observer each decide the range: give one of them.")
        for name, parse in _PARSERS.items():
            if getattr(self, name) is not None or name == "stub":
                object.__setattr__(self, name, parse(name, getattr(self, name)))

    @property
    def site(self) -> SiteId:
        return SiteId(self.op, self.stub)

    @property
    def changes(self) -> dict[str, Any]:
        """The choices that it makes, by name."""
        names = (each.name for each in dataclasses.fields(self) if each.name not in ("op", "stub", "op_type"))
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def with_choices(self, later: "Edit") -> "Edit":
        """This edit with the choices of `later` laid over it. A range, a scale and an observer replace one another."""
        changes = later.changes
        if changes.keys() & {"range", "scale", "observer"}:
            changes = dict.fromkeys(("range", "scale", "scale_dtype", "observer")) | changes
        return dataclasses.replace(self, **changes)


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
    "op_type": lambda _, value: str(value).strip().lower() or None,
}


def parse_expand(expand: str | Iterable[str]) -> tuple[str, ...]:
    names = [str(name).strip().lower() for name in ([expand] if isinstance(expand, str) else expand or ())]
    for name in names:
        if name not in EXPANDABLE:
            raise unknown("op to expand", name, EXPANDABLE)
    return tuple(sorted(set(names)))


@dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """How to quantize a model: a backend, an observer and edits on top. Immutable; equal when they say the same.

    Take one from `analysis.recipe`, and apply it to fresh data with `analyze(..., recipe=recipe)`.

    >>> analysis.recipe.save("recipe.json")
    >>> again = qwidget.analyze(model, new_batches, recipe=qwidget.Recipe.load("recipe.json"))
    """

    backend: Backend
    observer: ObserverSpec
    expand: tuple[str, ...]
    edits: tuple[Edit, ...]

    def __init__(
        self,
        backend: str | Backend = "symmetric",
        observer: ObserverSpec = "minmax",
        expand: str | Iterable[str] = (),
        edits: Iterable[Edit] = (),
    ) -> None:
        is_prepared = isinstance(backend, str) and backend.strip().lower() == PREPARED.name
        object.__setattr__(self, "backend", PREPARED if is_prepared else parse_backend(backend))
        object.__setattr__(self, "observer", parse_observer(observer).spec)
        object.__setattr__(self, "expand", parse_expand(expand))
        object.__setattr__(self, "edits", tuple(sorted((e for e in edits if e.changes), key=lambda edit: edit.site)))

    def __repr__(self) -> str:
        return f"<Recipe: {self.backend.name} backend, {parse_observer(self.observer)}, {len(self.edits)} edits>"

    def to_json(self) -> str:
        """Versioned JSON with one edit to a line, meant to be read and edited.

        >>> print(analysis.recipe.to_json())
        """
        return _format().write_json(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """The recipe that `to_json` wrote, perhaps edited since.

        >>> qwidget.Recipe.from_json(recipe.to_json()) == recipe
        True
        """
        return _format().read_json(text)

    def save(self, path: PathLike) -> None:
        """Write `to_json()` to a file, whole or not at all.

        >>> analysis.recipe.save("recipe.json")
        """
        with replacing(path) as temporary:
            temporary.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> "Recipe":
        """Read a file that `save` wrote.

        >>> recipe = qwidget.Recipe.load("recipe.json")
        """
        try:
            with parse_path(path).open("rb") as file:
                content = file.read(_LARGEST_FILE + 1)
        except OSError as error:
            raise QwidgetError(f"Could not read the recipe {path}: {error.strerror}. Check the path.") from error
        if content.startswith(b"PK\3\4"):
            raise QwidgetError(f"{path} is not a recipe. If it is a saved analysis, use qwidget.load(path).recipe.")
        if len(content) > _LARGEST_FILE:
            raise QwidgetError(
                f"{path} is over {_LARGEST_FILE >> 20} MiB, the limit for a recipe. Is it the right file?"
            )
        try:
            return cls.from_json(content)
        except QwidgetError as error:
            raise QwidgetError(f"{path}: {error}") from error

    def to_python(self) -> str:
        """Code that makes these edits on a variable called `analysis`.

        >>> print(analysis.recipe.to_python())
        """
        return _format().write_python(self)


def _format() -> Any:
    from qwidget.recipes import recipe_text  # which needs the classes above

    return recipe_text


def describe_edits(edits: Sequence[Edit]) -> str:
    """A few words for the history."""
    names = list(dict.fromkeys(edit.op for edit in edits))
    target = (
        f"{edits[0].op} {edits[0].stub}" if len(edits) == 1 else names[0] if len(names) == 1 else f"{len(edits)} sites"
    )
    words = (
        str(value) if name in ("dtype", "observer") else f"{name} {_short(value)}"
        for edit in edits
        for name, value in edit.changes.items()
    )
    return f"{target}: {', '.join(list(dict.fromkeys(words))[:3])}"


def _short(value: Any) -> str:
    if isinstance(value, tuple):
        return "..".join(map(_short, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
