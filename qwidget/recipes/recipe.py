"""Recipes: a backend, an observer and the user's edits on top."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from qwidget.errors import QwidgetError, unknown
from qwidget.files import PathLike, parse_path, replacing
from qwidget.numerics.observers import ObserverSpec, parse_observer
from qwidget.ops.decompositions import EXPANDABLE
from qwidget.recipes import recipe_text
from qwidget.recipes.edit import Edit
from qwidget.sites.backend import PREPARED, Backend, parse_backend

_LARGEST_FILE = 16 << 20


def parse_expand(expand: str | Iterable[str]) -> tuple[str, ...]:
    if hasattr(expand, "ndim") or not (isinstance(expand, Iterable) or expand in (None, False)):
        raise QwidgetError(f"expand names the ops to open, from {', '.join(EXPANDABLE)}; got {expand!r}.")
    names = [str(name).strip().lower() for name in ([expand] if isinstance(expand, str) else expand or ())]
    for name in names:
        if name not in EXPANDABLE:
            raise unknown("op to expand", name, EXPANDABLE)
    return tuple(sorted(set(names)))


def _parse_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    listed = list(edits) if isinstance(edits, Iterable) else [edits]
    if isinstance(edits, str | dict) or not all(isinstance(edit, Edit) for edit in listed):
        raise QwidgetError(
            f"edits takes the `edits` of another recipe; got {reprlib.repr(edits)}. "
            "Make edits with analysis.configure, or write them as JSON for Recipe.from_json."
        )
    return tuple(sorted((edit for edit in listed if edit.changes), key=lambda edit: edit.site))


@dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """How to quantize a model: a backend, an observer and edits on top. Immutable; equal when they say the same.

    Take one from `analysis.recipe`, and apply it to fresh data with `analyze(..., recipe=recipe)`.
    With `stacked_experts`, a stack of experts is one weight, and its router is quantized like any layer.

    >>> analysis.recipe.save("recipe.json")
    >>> again = qwidget.analyze(model, new_batches, recipe=qwidget.Recipe.load("recipe.json"))
    """

    backend: Backend
    observer: ObserverSpec
    expand: tuple[str, ...]
    edits: tuple[Edit, ...]
    stacked_experts: bool = field(compare=False)  # it means nothing for a model without experts

    def __init__(
        self,
        backend: str | Backend = "symmetric",
        observer: ObserverSpec = "minmax",
        expand: str | Iterable[str] = (),
        edits: Iterable[Edit] = (),
        stacked_experts: bool = False,
    ) -> None:
        if not isinstance(stacked_experts, bool):
            raise QwidgetError(f"stacked_experts is true or false; got {stacked_experts!r}.")
        object.__setattr__(self, "stacked_experts", stacked_experts)
        is_prepared = isinstance(backend, str) and backend.strip().lower() == PREPARED.name
        object.__setattr__(self, "backend", PREPARED if is_prepared else parse_backend(backend))
        object.__setattr__(self, "observer", parse_observer(observer).spec)
        object.__setattr__(self, "expand", parse_expand(expand))
        object.__setattr__(self, "edits", _parse_edits(edits))

    def __repr__(self) -> str:
        return f"<Recipe: {self.backend.name} backend, {parse_observer(self.observer)}, {len(self.edits)} edits>"

    def to_json(self) -> str:
        """Versioned JSON with one edit to a line, meant to be read and edited.

        >>> print(analysis.recipe.to_json())
        """
        return recipe_text.write_json(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """The recipe that `to_json` wrote, perhaps edited since.

        >>> qwidget.Recipe.from_json(recipe.to_json()) == recipe
        True
        """
        return cls(*recipe_text.read_json(text))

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
        return recipe_text.write_python(self)
