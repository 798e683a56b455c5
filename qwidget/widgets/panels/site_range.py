"""The inspector's histogram, and the controls that choose a site's ranges."""

from typing import Any

import numpy as np
from markupsafe import Markup

from qwidget.numerics.grid import Grid
from qwidget.numerics.observers import OBSERVERS, Observer, parse_observer
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.unsetting import without_range
from qwidget.reports.detail import SiteDetail
from qwidget.reports.given import anew, given_levels
from qwidget.sites.layout import Site
from qwidget.widgets.controls.histogram import Histogram
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import checkbox, dropdown, join

_GROUP_SIZES = {"none": False, **{str(size): size for size in (16, 32, 64, 128, 256)}}
_DYNAMIC = {"no": False, "token": "token", "tensor": "tensor"}


def scaled_grid(plan: Plan, site: Site) -> Grid | None:
    """The site's grid, if it is one that a range decides."""
    grid = plan.grid(site)
    return grid if grid and grid.dtype.scaled else None


class SiteRange:
    """Every message names its site, since another may have become the worst while it was on its way."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.histogram = Histogram(self._dragged)
        self.choices = MarkupView("qw-line qw-choices", self._chosen)

    def paint(self, site: Site, detail: SiteDetail, source: str) -> None:
        session, grid = self._session, scaled_grid(self._session.plan, site)
        low, high = detail.statistics.range
        edges, shares = detail.histogram() if low < high else (np.array([low, high]), np.ones(1))
        has_values = detail.statistics.counts.any()  # a saved analysis may hold only a weight's range
        shown = {
            "name": session.cells.row_of[site],
            "source": source,
            "edges": edges.tolist(),
            "counts": (shares * has_values).tolist(),
            "grid": self._describe(site, grid) if grid else _describe_given(session.plan, site),
            "movable": session.editable and grid is not None,
            "given": session.plan.is_given(site),
        }
        self.histogram.update(site=shown)
        static = [self._observer(site), self._per_channel(site, grid)] if grid else []
        self.choices.show(*static, self._scales(site))

    def _describe(self, site: Site, grid: Grid) -> dict[str, Any]:
        """The grid as the histogram draws it. Of many channels it is the widest, and a range only caps them."""
        low, high = float(grid.low.min()), float(grid.high.max())
        return {
            "low": low,
            "high": high,
            "levels": int(grid.qmax - grid.qmin + 1) if grid.dtype.is_integer and grid.axis is None else 0,
            "symmetric": self._is_symmetric(site, grid),
            "widest": None if grid.axis is None else self._calibrated(site, grid),
        }

    def _is_symmetric(self, site: Site, grid: Grid) -> bool:
        return self._session.plan.is_symmetric(site) or not grid.dtype.is_integer

    def _calibrated(self, site: Site, grid: Grid) -> tuple[float, float]:
        """The range that holds all that calibration saw, which no channel's range can exceed."""
        low, high = self._session.plan.statistics(site).range
        reach = max(-low, high)
        return (-reach, reach) if self._is_symmetric(site, grid) else (min(low, 0), max(high, 0))

    def _observer(self, site: Site) -> Markup:
        plan = self._session.plan
        edit = plan.edits.get(site) or Edit(*site.id)
        usual = "preset" if site.own_grid else str(parse_observer("minmax" if site.is_weight else plan.recipe.observer))
        current = "by hand" if edit.has_fixed_range else _picked(edit.observer, usual) if edit.observer else usual
        current = "given" if plan.is_given(site) else current
        help = "The rule that chooses the range. Repair may change the first one, and keeps any other"
        options = {usual: None} | {_picked(parse_observer(name), usual): name for name in OBSERVERS}
        return dropdown(
            "Observer", options, current, site.id, "observer", help=help, disabled=not self._session.editable
        )

    def _scales(self, site: Site) -> Markup:
        """More scales: groups for a weight, ranges taken as the model runs for an activation, and both for a cache."""
        scheme, disabled = self._session.plan.scheme(site), not self._session.editable
        if not scheme.dtype.scaled or scheme.dtype.block is not None:
            return Markup()
        controls = []
        if site.is_weight or site.cache:
            current = str(scheme.group_size or "none")
            help = f"A scale for every so many {'values of each head' if site.cache else 'inputs of each channel'}"
            controls.append(
                dropdown("Groups", _GROUP_SIZES, current, site.id, "group_size", help=help, disabled=disabled)
            )
        if not site.is_weight and not (site.cache and scheme.group_size):
            current, help = (
                scheme.granularity if scheme.dynamic else "no",
                "Take the range from the tensor as the model runs",
            )
            kinds = {name: kind for name, kind in _DYNAMIC.items() if not (site.cache and kind == "tensor")}
            controls.append(dropdown("Dynamic", kinds, current, site.id, "dynamic", help=help, disabled=disabled))
        return join(controls)

    def _per_channel(self, site: Site, grid: Grid) -> Markup:
        plan, is_on, obstacle = self._session.plan, grid.axis is not None, ""
        edit = plan.edits.get(site) or Edit(*site.id)
        if not is_on and plan.statistics(site).channel_range is None:
            obstacle = "This tensor has no fixed channel axis."
        elif edit.scale is not None:
            obstacle = "A scale set by hand is one for all channels. Pick an observer first."
        elif not is_on and edit.range and _exceeds(edit.range, self._calibrated(site, grid)):
            obstacle = "Each channel would go back to its calibrated range, and clip again. Pick an observer first."
        disabled = bool(obstacle) or not self._session.editable
        unit = "head" if site.cache else "channel"
        help = obstacle or f"Give each {unit} a scale of its own"
        return checkbox(f"Per {unit}", is_on, site.id, "per_channel", help=help, disabled=disabled)

    def _dragged(self, row: int, low: float, high: float) -> None:
        site = self._session.layout.sites[row]
        ends = float(f"{low:.4g}"), float(f"{high:.4g}")  # a pixel is no finer, and the recipe stays readable
        if (grid := scaled_grid(self._session.plan, site)) is None or grid.axis is None:
            self._edit(site, range=ends)
        elif _exceeds(self._calibrated(site, grid), ends):
            self._edit(site, range=ends, per_channel=True)
        elif (edit := self._session.plan.edits.get(site)) and (edit.range or edit.observer):
            self._edit(site, observer="minmax", per_channel=True)  # dragged all the way out: no cap at all

    def _chosen(self, key: tuple[str, str], choice: str, value: object) -> None:
        (site,) = self._session.sites_of([key])
        if value is not None:
            self._edit(site, **{choice: value})
            return
        if self._session.plan.is_given(site):
            self._edit(site, **anew(site).changes)
            return
        self._session.select([key])
        with self._session.editing():
            self._session.revise(lambda plan: without_range(plan, site), f"{site.name} {site.stub}: no range set")

    def _edit(self, site: Site, **changes: Any) -> None:
        """The site is selected first: an unselected one would leave the inspector as it stops being the worst."""
        self._session.select([site.id])
        with self._session.editing():
            self._session.edit([Edit(*site.id, **changes)])


def _describe_given(plan: Plan, site: Site) -> dict[str, Any] | None:
    """A given weight's grids. Their codes are fixed, so there is no range to drag."""
    if (found := given_levels(plan, site)) is None:
        return None
    fixed = {"lines": found.lines, "step": found.top_step, "several": found.scales > 1}
    return {"low": found.low, "high": found.high, "levels": 0, "symmetric": False, "fixed": fixed}


def _picked(observer: Observer, usual: str) -> str:
    return f"keep {observer}" if str(observer) == usual else str(observer)


def _exceeds(outer: tuple[float, float], inner: tuple[float, float]) -> bool:
    """At either end, by more than the rounding of a dragged range."""
    slack = 1e-3 * (inner[1] - inner[0])
    return outer[0] < inner[0] - slack or outer[1] > inner[1] + slack
