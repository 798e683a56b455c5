"""Taking a choice out of the recipe.

That differs from turning it off. `rescale=False` is a choice too, and `repair` leaves alone what the user has chosen.
"""

import dataclasses
from collections.abc import Iterable

from qwidget.recipes.edit import RANGE_CHOICES, Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.resolution import tidied
from qwidget.sites.layout import Site

TURNED_OFF: dict[str, str | bool] = {"rescale": False, "rounding": "nearest", "correct_bias": False}


def without_repair(plan: Plan, site: Site, choice: str) -> Plan:
    """`plan` as if nobody had made this choice for the layer, or for those that share it."""
    group = plan.fits.groups.get(site.id) if choice == "rescale" else None
    sharing = [plan.layout.by_id[each] for each in group.readers] if group else [site]
    # Turning it off first also drops the ranges that were in the units of a rescaling.
    turned_off = plan.with_edits([Edit(*site.id, **{choice: TURNED_OFF[choice]})])  # type: ignore[arg-type]
    return _without(turned_off, sharing, [choice])


def without_range(plan: Plan, site: Site) -> Plan:
    """`plan` with the site's range left to the recipe's observer, like those that share it. Static sites stay so."""
    sites = plan.layout.joint[site] if plan.backend.joint_layers and not site.is_weight else [site]
    static = [Edit(*each.id, dynamic=False) for each in sites if each.dynamic and plan.grid(each)]
    return _without(plan, sites, [*RANGE_CHOICES, "scale_dtype"]).with_edits(static)


def _without(plan: Plan, sites: Iterable[Site], choices: Iterable[str]) -> Plan:
    edits, blanks = dict(plan.edits), dict.fromkeys(choices)
    for site in {twin for each in sites for twin in plan.layout.tied[each] if twin in edits}:
        if (rest := tidied(site, dataclasses.replace(edits.pop(site), **blanks))).changes:  # type: ignore[arg-type]
            edits[site] = rest
    return plan.with_resolved(edits)
