"""Edits that were worked out for one recipe, and the choices that the user has made since."""

from collections.abc import Iterable

from qwidget.backends.layout import Site
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan

_RANGE_CHOICES = frozenset({"range", "scale", "observer", "dynamic"})


def first_clash(edits: Iterable[Edit], earlier: Iterable[Edit], plan: Plan) -> str | None:
    """Words for a choice in `plan` that `edits` would overwrite, and that is not among those `earlier`."""
    then, now = ({edit.site: edit for edit in each} for each in (earlier, plan.recipe.edits))
    for edit in edits:
        before, own = then.get(edit.site), now.get(edit.site)
        after = own and own.with_choices(edit)
        for name, choice in own.changes.items() if own else ():
            if choice not in (getattr(before, name, None), getattr(after, name)):
                return f"the {name} of the {edit.stub} of {edit.op} has been set to {choice} since"
    return None


def sets_range(edit: Edit) -> bool:
    return not _RANGE_CHOICES.isdisjoint(edit.changes)


def has_own_range(plan: Plan, site: Site) -> bool:
    """Whether an edit takes the site's range from elsewhere than the recipe's observer."""
    edit = plan.edits.get(site)
    if edit is None or edit.observer == parse_observer("minmax" if site.is_weight else plan.recipe.observer):
        return False
    return sets_range(edit)
