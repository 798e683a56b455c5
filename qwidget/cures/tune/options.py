"""What each site may become, and the error that it would then cause alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qwidget.backends.layout import Site
from qwidget.cures.harm import Meter
from qwidget.cures.ranges import mask_range, wider_range
from qwidget.cures.survey import float_survey
from qwidget.cures.tune.request import Request
from qwidget.jobs import Job, part_of
from qwidget.numerics.dtypes import DTYPES, DType
from qwidget.numerics.observers import Observer
from qwidget.numerics.statistics import Statistics
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Edit
from qwidget.reports.patterns import clips
from qwidget.simulation.study import Study


@dataclass(frozen=True, eq=False)
class Option:
    edit: Edit | None  # None leaves the site as it is
    dtype: DType
    noise: np.ndarray  # over signal, at each chosen output


Menu = dict[Site, list[Option]]
"""The options of every site; the first of several tied weights stands for them all."""


def make_menu(study: Study, plan: Plan, request: Request) -> Job[Menu]:
    seen = (yield from part_of(float_survey(study), 0, 10)).statistics
    edits = {
        site: [None, *(() if site in request.skipped else _edits(plan, site, request.dtypes, seen.get(site)))]
        for site, twins in plan.layout.tied.items()
        if site is twins[0]
    }
    cells = {site: [plan.alone_after(site, edit) for edit in row] for site, row in edits.items()}
    noise = yield from part_of(Meter(study, request.outputs, study.objective).harms(cells), 1, 10, 9)
    return {
        site: _worthwhile(
            [
                Option(edit, DTYPES[edit.dtype] if edit and edit.dtype else plan.dtype(site), each)
                for edit, each in zip(row, noise[site], strict=True)
            ]
        )
        for site, row in edits.items()
    }


def _edits(plan: Plan, site: Site, dtypes: Sequence[DType], seen: Statistics | None) -> Iterator[Edit]:
    """A mended range comes before the one it has, and so wins a tie."""
    now = plan.dtype(site)
    for dtype in dict.fromkeys([now, *_allowed(site, now, dtypes)]):
        name = None if dtype == now else dtype.name
        if mend := _mend(plan, site, dtype, seen):
            yield Edit(*site.id, dtype=name, **mend)
        if name is not None:
            yield Edit(*site.id, dtype=name)


def _mend(plan: Plan, site: Site, dtype: DType, seen: Statistics | None) -> dict[str, Any]:
    """The change that gives the site a better range at `dtype`, if its own clips or is set by a mask."""
    grid = plan.grid(site, dtype)
    if grid is None or not dtype.scaled:
        return {}
    if site.is_weight:
        is_chosen = site in plan.edits or site.preset is not None  # any other weight has its whole range
        is_cut = is_chosen and clips(grid, *plan.factory.calibration.statistics(site).range)
        return {"observer": Observer()} if is_cut else {}
    if seen is None:
        return {}
    if narrow := mask_range(plan.layout, site, seen):
        return {"range": narrow}
    return {"range": wider_range(plan, site, seen, dtype)} if clips(grid, seen.low, seen.high) else {}


def _allowed(site: Site, now: DType, dtypes: Sequence[DType]) -> Iterator[DType]:
    """A site that the user raised comes down only to the backend's width or below, which must be asked for."""
    for dtype in dtypes:
        if dtype.is_integer and site.dtype.is_integer and dtype.bits == site.dtype.bits:
            dtype = site.dtype  # the backend's own grid, signed or not
        if dtype.bits >= now.bits or dtype.bits <= site.dtype.bits:
            yield dtype


def _worthwhile(options: list[Option]) -> list[Option]:
    """Without the edits that another option of no more bits beats at every output."""

    def beats(one: Option, other: Option) -> bool:
        return one.dtype.bits <= other.dtype.bits and bool((one.noise <= other.noise).all())

    kept = options[:1]
    for option in options[1:]:
        if not any(beats(other, option) for other in kept):
            kept = [kept[0], *(other for other in kept[1:] if not beats(option, other)), option]
    return kept
