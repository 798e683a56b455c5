"""Find the op to blame when a PyTorch model loses accuracy to quantization.

>>> analysis = qwidget.analyze(model, batches)
>>> analysis  # in a notebook: the dashboard
"""

from typing import TYPE_CHECKING, Any

from qwidget import compat
from qwidget.analysis import Analysis
from qwidget.demos.planted import demo
from qwidget.entry import analyze, load
from qwidget.errors import QwidgetError
from qwidget.recipes.recipe import Recipe
from qwidget.sites.backend import Backend

if TYPE_CHECKING:
    from qwidget.widgets.dashboard import Dashboard

__all__ = ["Analysis", "Backend", "Dashboard", "QwidgetError", "Recipe", "analyze", "compat", "demo", "load"]


def __getattr__(name: str) -> Any:
    """The widget libraries load only when a dashboard is wanted."""
    if name == "Dashboard":
        from qwidget.widgets.dashboard import Dashboard

        return Dashboard
    raise AttributeError(f"module 'qwidget' has no attribute {name!r}")
