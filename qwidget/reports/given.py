"""Another tool's model: what is said of it, and its quantizers beside our own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from qwidget.jobs import Job
from qwidget.numerics.metrics import Metric
from qwidget.numerics.stored import Stored
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import Setting
from qwidget.simulation.scoring.scores import Score
from qwidget.sites.given.source import GAP_DB
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_MOST_LINES = 32


class BesideNearest(NamedTuple):
    """The error with one site alone quantized."""

    theirs: Score
    nearest: Score  # by nearest rounding in the same scheme, under a range of our own


class Levels(NamedTuple):
    """The grids of a given weight, on the scale that their model holds it."""

    low: float  # the outermost ends of them all
    high: float
    scales: int  # each has a grid
    lines: list[float]  # the values of the widest grid; none if they are too many to draw
    top_step: float  # between its last two values


def anew(site: Site) -> Edit:
    """Quantizes a given site from the float tensor, in the scheme that it has."""
    return Edit(*site.id, given=False)


def given_back(site: Site) -> Edit:
    """Drops the site's edits, so that it has the other tool's quantizer again."""
    return Edit(*site.id, given=True)


def beside_nearest(study: Study, plan: Plan, site: Site, metrics: Sequence[Metric] = ()) -> Job[BesideNearest]:
    """For a site that `is_given`, whatever its edits are by now."""
    settings = _both_ways(plan, site)
    yield from study.measure_alone(settings, metrics)
    return BesideNearest(*(study.scores[each.key] for each in settings))


def known_beside_nearest(study: Study, plan: Plan, site: Site, metrics: Sequence[Metric] = ()) -> BesideNearest | None:
    """The same, if it has been measured. It runs nothing."""
    theirs, nearest = (study.known(each.key, metrics) for each in _both_ways(plan, site))
    return BesideNearest(theirs, nearest) if theirs and nearest else None


def _both_ways(plan: Plan, site: Site) -> list[Setting]:
    return [plan.start.alone([site]), plan.start.alone_after(site, anew(site))]


def given_levels(plan: Plan, site: Site) -> Levels | None:
    """None unless the site is a weight that still has the tool's codes, and their scales are at hand."""
    is_coded = site.given is not None and isinstance(site.given.quantizer, Stored) and plan.is_given(site)
    if not is_coded or (found := plan.parameters(site)) is None:
        return None
    dtype, (scale, zero_point) = site.dtype, (each.ravel() for each in np.broadcast_arrays(*found))
    ends = (np.array([[dtype.qmin], [dtype.qmax]]) - zero_point) * scale
    if not np.isfinite(ends).all():
        return None
    widest = np.abs(scale).argmax()
    codes = dtype.round_(torch.linspace(dtype.qmin, dtype.qmax, 4 * _MOST_LINES**2)).unique().numpy()
    lines = (codes - zero_point[widest]) * scale[widest] if len(codes) <= _MOST_LINES else np.empty(0)
    step = float(dtype.top_step * abs(scale[widest]))
    return Levels(float(ends.min()), float(ends.max()), scale.size, lines.tolist(), step)


def provenance_lines(study: Study) -> list[str]:
    """For the summary: the tool's scheme, and how the simulation held up against the real model."""
    provenance, check = study.description.provenance, study.description.check
    if provenance is None:
        return []
    lines = [f"Given, in the {provenance.format} format: {provenance.scheme}"]
    if moved := sum(site.is_moved and site.is_weight for site in study.layout.sites):
        lines.append(f"The factors that the tool moved into {moved} weights are recovered, and count as no error")
    if check is not None and check.failure is None:
        apart = "they are equal" if check.apart_db == math.inf else f"they agree to {check.apart_db:.1f} dB"
        lines.append(
            f"On the first batch, the real model is at {check.real_db:.1f} dB and the simulation at "
            f"{check.simulated_db:.1f} dB; {apart}"
        )
    return lines


def check_notes(study: Study) -> list[str]:
    check = study.description.check
    if check is None:
        return []
    if check.failure is not None:
        return [f"The simulation could not be checked against the quantized model itself: {check.failure}"]
    if check.has_gap:
        where = f", from {check.op} on" if check.op else ""
        return [f"The real model is worse than its quantizers imply{where}. No number includes that; see advice()."]
    if check.simulated_db < check.real_db - GAP_DB:
        return ["The real model is better than its quantizers imply: it may run some of them in float."]
    return []
