"""The parts of a recipe that another tool cannot be told, since it works out its own."""

from qwidget.numerics.observers import Observer, parse_observer
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Origin, Site


def repair_objection(plan: Plan, site: Site) -> str | None:
    edit = plan.edits.get(site)
    if site.origin is Origin.PREPARED:
        return "it is a quantizer of a prepared model. What fits is that model's own convert()."
    if edit is not None and edit.repairs and plan.repairs(site):
        return (
            "a repair changes the weights themselves, and a config holds none. "
            "What fits is the recipe from before repair(), or one of qwidget's own exports."
        )
    return None


def has_chosen_range(plan: Plan, site: Site) -> bool:
    """Whether the site's range is not simply that of its smallest and largest value."""
    edit, scheme = plan.edits.get(site), plan.scheme(site)
    if edit is not None and (edit.has_fixed_range or edit.min_scale):
        return True
    default = Observer() if site.is_weight else parse_observer(plan.recipe.observer)
    return not scheme.dynamic and ((edit and edit.observer) or default) != Observer()


def range_objection(plan: Plan, site: Site) -> str | None:
    if has_chosen_range(plan, site):
        return "it takes its own range, from the smallest value to the largest. What fits is observer='minmax'."
    return None
