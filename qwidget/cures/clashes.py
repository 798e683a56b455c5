"""Edits that were worked out for one recipe, and the choices that the user has made since."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qwidget.backends.layout import Site
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Edit

_RANGE_CHOICES = frozenset({"range", "scale", "observer", "dynamic"})  # each replaces the others


class Clash(NamedTuple):
    edit: Edit
    name: str
    choice: Any  # None if it was given back to the backend

    def __str__(self) -> str:
        now = "the backend's" if self.choice is None else self.choice
        return f"the {self.name} of the {self.edit.stub} of {self.edit.op} has been set to {now} since"


def clashes(edits: Iterable[Edit], earlier: Iterable[Edit], plan: Plan) -> Iterator[Clash]:
    """The choices in `plan` that `edits` would overwrite, and that are not among those `earlier`."""
    then, now = ({edit.site: edit for edit in each} for each in (earlier, plan.recipe.edits))
    for edit in edits:
        for name in sorted(edit.changes.keys() | (_RANGE_CHOICES if sets_range(edit) else set())):
            choice = getattr(now.get(edit.site), name, None)
            if choice not in (getattr(then.get(edit.site), name, None), getattr(edit, name, None)):
                yield Clash(edit, name, choice)


def sets_range(edit: Edit) -> bool:
    return not _RANGE_CHOICES.isdisjoint(edit.changes)


def has_own_range(plan: Plan, site: Site) -> bool:
    """Whether an edit takes the site's range from elsewhere than the recipe's observer."""
    edit = plan.edits.get(site)
    if edit is None or edit.observer == parse_observer("minmax" if site.is_weight else plan.recipe.observer):
        return False
    return sets_range(edit)
