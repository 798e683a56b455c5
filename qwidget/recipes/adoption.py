"""Taking over a recipe that was made elsewhere."""

import dataclasses

from qwidget.errors import QwidgetError
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.edit import RANGE_CHOICES, Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.sites.layout import Site


def adopted(plan: Plan, recipe: Recipe) -> Plan:
    """The plan with the edits of `recipe` in place of its own. Another observer becomes an edit at each site."""
    if not isinstance(recipe, Recipe):
        raise QwidgetError(f"recipe must be a qwidget.Recipe; got {type(recipe).__name__}. Use Recipe.load(path).")
    own, cure = plan.recipe, "Use qwidget.analyze(model, data, recipe=recipe)."
    if recipe.backend != own.backend:
        alike = " with other settings" * (recipe.backend.name == own.backend.name)
        raise QwidgetError(
            f"The recipe is for the backend {recipe.backend.name}, and this analysis for {own.backend.name}{alike}. "
            f"Each backend has its own sites. {cure}"
        )
    if recipe.expand != own.expand:
        raise QwidgetError(f"The recipe has expand={recipe.expand!r}, and this analysis {own.expand!r}. {cure}")
    taken = plan.with_recipe(dataclasses.replace(own, edits=recipe.edits))
    if recipe.observer == own.observer:
        return taken
    observer = parse_observer(recipe.observer)
    return taken.with_edits(
        Edit(*site.id, observer=observer) for site in plan.layout.sites if _is_observed(taken, site)
    )


def _is_observed(plan: Plan, site: Site) -> bool:
    """Whether the recipe's observer sets the site's range."""
    if site.is_weight or site.own_quantizer or plan.is_given(site) or not site.observes:
        return False
    scheme, edit = plan.scheme(site), plan.edits.get(site)
    is_static = scheme.dtype.block.has_tensor_scale if scheme.dtype.block else not scheme.dynamic
    return is_static and not (edit and edit.changes.keys() & RANGE_CHOICES)
