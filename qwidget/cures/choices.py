"""What a site may become: other grids of its own width, and wider dtypes."""

from collections.abc import Iterator
from typing import Any

from qwidget.backends.layout import Site
from qwidget.cures.clashes import has_own_range
from qwidget.numerics.observers import Observer
from qwidget.recipes.plan import Plan


def regrids(plan: Plan, site: Site) -> Iterator[dict[str, Any]]:
    """Changes that keep the dtype and may lower the error. A range that the recipe sets stays."""
    grid = plan.grid(site)
    if grid is None or not grid.dtype.is_integer or site.preset is not None:
        return
    if site.is_weight and grid.axis is None and site.axis is not None and not has_own_range(plan, site):
        yield {"per_channel": True}
    if plan.is_symmetric(site):
        yield {"symmetric": False}
    if not has_own_range(plan, site):
        yield {"observer": Observer("mse")}
