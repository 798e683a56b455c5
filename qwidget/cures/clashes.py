"""Edits that were worked out for one recipe, and the choices that the user has made since."""

from collections.abc import Iterable

from qwidget.numerics.observers import parse_observer
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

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


def rescaling_clash(edits: Iterable[Edit], earlier: Iterable[Edit], plan: Plan) -> str | None:
    """Words for a range and a rescaling of its tensor, one in `edits` and the other chosen since `earlier`."""
    by_id, group_of = plan.layout.by_id, plan.fits.group
    then = {group_of(by_id[edit.site]): edit.rescale for edit in earlier if edit.rescale}
    changed = {each for group, _ in then.items() ^ plan.groups.items() if group for each in group.sites}
    for edit in edits:
        if edit.has_fixed_range and edit.site in changed:
            return f"the rescaling of the {edit.stub} of {edit.op} has changed since, so its range would not fit"
        if edit.rescale and (group := group_of(by_id[edit.site])) and plan.groups.get(group) != edit.rescale:
            for site in map(by_id.__getitem__, group.sites):
                if site in plan.edits and plan.edits[site].has_fixed_range:
                    return f"the {site.stub} of {site.name} has been given a range since, which a rescaling would spoil"
    return None


def sets_range(edit: Edit) -> bool:
    return not _RANGE_CHOICES.isdisjoint(edit.changes)


def has_own_range(plan: Plan, site: Site) -> bool:
    """Whether an edit takes the site's range from elsewhere than the recipe's observer."""
    edit = plan.edits.get(site)
    if edit is None or edit.observer == parse_observer("minmax" if site.is_weight else plan.recipe.observer):
        return False
    return sets_range(edit)
