"""What a rule is given, and what it gives back. Rules only spot patterns; `ranking` decides which of them matter."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qwidget.backends.layout import Op, Site
from qwidget.cures.survey import Survey
from qwidget.graph import kinds
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Part
from qwidget.numerics.statistics import Statistics
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Edit
from qwidget.simulation.study import Study

ORDINARY_DB = 35.0
"""A sound 8-bit site, quantized alone, leaves the outputs at about 40 dB. Below this, it does real harm."""


class Severity(enum.Enum):
    """What it takes for a candidate to be reported."""

    FAULT = enum.auto()  # its fix gains a decibel, alone or with those that mask it
    BLEMISH = enum.auto()  # it causes a percent or more of the error; its gain may be lost in chance
    ALWAYS = enum.auto()  # nothing: the error at the outputs does not show its harm
    UNSIMULATED = enum.auto()  # nothing, and there is no gain to measure either


class Fix(NamedTuple):
    text: str
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True, eq=False)
class Candidate:
    cause: str
    name: str
    stub: str
    evidence: str
    fixes: Sequence[Fix]  # cheapest first; the first that cures it is offered
    sites: Sequence[Site] = ()  # those whose harm it is judged by
    part: Part = "both"
    severity: Severity = Severity.FAULT
    below_db: float = math.inf  # it counts only if its sites alone take an output below this
    explains: tuple[str, ...] = ()  # causes that only follow from this one

    @property
    def label(self) -> str:
        site = next((each for each in self.sites if each.id == (self.name, self.stub)), None)
        return self.name if site is None else named(site) if self.stub == "output" else called(site)

    @classmethod
    def at(cls, site: Site, cause: str, evidence: str, fixes: Sequence[Fix], **options: object) -> "Candidate":
        return cls(cause, site.name, site.stub, evidence, fixes, **{"sites": (site,), **options})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Evidence:
    study: Study
    plan: Plan
    survey: Survey

    def activations(self) -> Iterator[tuple[Site, Grid, Statistics]]:
        """Each activation site that has a scaled grid, with the float values of the evaluation data."""
        for site in self.plan.layout.sites:
            grid, seen = self.plan.grid(site), self.survey.statistics.get(site)
            if grid is not None and grid.dtype.scaled and seen is not None and seen.low <= seen.high:
                yield site, grid, seen

    def has_own_range(self, site: Site) -> bool:
        """Whether the recipe sets the site's range, so that calibration does not."""
        edit = self.plan.edits.get(site)
        return edit is not None and (edit.scale is not None or edit.range is not None)

    def weights(self) -> Iterator[tuple[Site, Grid]]:
        """Each weight that has a scaled grid; a tied one once."""
        for site, twins in self.plan.layout.tied.items():
            grid = self.plan.grid(site)
            if site.is_weight and site is twins[0] and grid is not None and grid.dtype.scaled:
                yield site, grid


def named(each: Op | Site) -> str:
    """The name, for a sentence. A bare "2" from a Sequential becomes "linear 2"."""
    op = each.op if isinstance(each, Site) else each
    return f"{op.op_type} {each.name}" if each.name[0].isdigit() else each.name


def called(site: Site) -> str:
    return site.name if site.op.op_type == kinds.MODEL_INPUT else f"the {site.stub} of {named(site)}"


def span(low: float, high: float) -> str:
    return f"{number(low)}..{number(high)}"


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def listing(names: Sequence[str], shown: int = 3) -> str:
    if len(names) > shown + 1:
        return f"{', '.join(names[:shown])} and {len(names) - shown} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def finer_dtypes(plan: Plan, sites: Sequence[Site], **changes: object) -> list[Fix]:
    """The sites at int16, if that is finer than they are, and in float."""
    names = listing([called(site) for site in sites])
    fixes = [Fix(f"Keep {names} in float.", tuple(Edit(*site.id, dtype="fp32") for site in sites))]
    if all(plan.dtype(site).bits < 16 for site in sites):
        edits = tuple(Edit(*site.id, dtype="qint16", **changes) for site in sites)  # type: ignore[arg-type]
        wider = f", with the range {span(*edits[0].range)}" if edits[0].range else ""
        fixes.insert(0, Fix(f"Raise {names} to int16{wider}.", edits))
    return fixes
