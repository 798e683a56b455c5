"""Statistics of every site, gathered once and independent of dtypes, so that no edit needs the data again."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from qwidget.backends.layout import Layout, Site, SiteId
from qwidget.errors import QwidgetError
from qwidget.graph.tape import Tap
from qwidget.numerics.statistics import Reading, Statistics

WeightOf = Callable[[Site], Tensor]


class Calibration:
    """The statistics of each site. Those of weights are taken when they are first needed."""

    def __init__(self, known: Mapping[SiteId, Statistics], weights: WeightOf | None) -> None:
        self._known = dict(known)
        self._weights = weights

    @classmethod
    def of(cls, layout: Layout, seen: Mapping[Tap, Statistics], weights: WeightOf) -> "Calibration":
        known = {
            site.id: functools.reduce(Statistics.merge, (seen[tap] for tap in site.observes))
            for site in layout.sites
            if site.observes
        }
        return cls(known, weights)

    def statistics(self, site: Site, *, histogram: bool = False) -> Statistics:
        found = self._known.get(site.id)
        if self._weights and site.is_weight and (found is None or (histogram and not found.bins.size)):
            reading = Reading(self._weights(site), site.axis, histogram=histogram)
            found = self._known[site.id] = reading.statistics()
        if found is None:
            raise QwidgetError(f"There are no statistics for the {site.stub} of {site.name}. Call analyze again.")
        return found
