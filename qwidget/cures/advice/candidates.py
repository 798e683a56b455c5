"""What a rule is given, and what it gives back. Rules only spot patterns; `ranking` decides which of them matter."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from qwidget.cures.advice.wording import called, named
from qwidget.cures.survey import Survey
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Part
from qwidget.numerics.statistics import Statistics
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Op, Site
from qwidget.study.study import Study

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
    explains: tuple[str, ...] = ()  # causes that, at its sites, only follow from this one
    is_defect: bool = False  # a plain mistake of another tool, which comes first whatever else gains more
    otherwise: Fix | None = None  # what to do if the target can run none of `fixes`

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
    ops: frozenset[Op]  # those that feed the chosen outputs; no other is blamed

    def concerns(self, site: Site) -> bool:
        return any(twin.op in self.ops for twin in self.plan.layout.tied[site])

    def sites(self) -> Iterator[Site]:
        return filter(self.concerns, self.plan.layout.sites)

    def activations(self) -> Iterator[tuple[Site, Grid, Statistics]]:
        """Each activation site that has a scaled grid, with the float values of the evaluation data."""
        for site in self.sites():
            grid, seen = self.plan.grid(site), self.survey.statistics.get(site)
            if grid is not None and grid.dtype.scaled and seen is not None and seen.low <= seen.high:
                yield site, grid, seen

    def weight(self, site: Site) -> Tensor:
        """As its grid sees it."""
        return self.plan.as_deployed(site.port, self.study.weights.tensor(site))

    def weights(self) -> Iterator[tuple[Site, Grid]]:
        """Each weight that has a scaled grid; a tied one once."""
        for site in self.sites():
            grid = self.plan.grid(site)
            if site.is_weight and site is self.plan.layout.tied[site][0] and grid is not None and grid.dtype.scaled:
                yield site, grid
