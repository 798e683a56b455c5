"""Statistics of every site, gathered once and independent of dtypes, so that no edit needs the data again."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from qwidget.backends.layout import Layout, Site, SiteId
from qwidget.errors import QwidgetError
from qwidget.graph.tape import Tap
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.statistics import Reading, Statistics

WeightOf = Callable[[Site], Tensor]
BlockScales = tuple[np.ndarray, np.ndarray]
"""Scales and zero points, as `[rows, blocks]`."""


class Calibration:
    """The statistics of each site. Those of weights are taken when they are first needed."""

    def __init__(self, known: Mapping[SiteId, Statistics], weights: WeightOf | None) -> None:
        self._known = dict(known)
        self._weights = weights
        self.saved_scales: dict[tuple[SiteId, bytes], BlockScales] = {}  # by the quantizer's key, for want of weights

    @classmethod
    def of(cls, layout: Layout, seen: Mapping[Tap, Statistics], weights: WeightOf) -> "Calibration":
        known = {
            site.id: functools.reduce(Statistics.merge, (seen[tap] for tap in site.observes))
            for site in layout.sites
            if site.observes
        }
        return cls(known, weights)

    def block_scales(self, site: Site, quantizer: Quantizer) -> BlockScales | None:
        """Those of a weight under a quantizer that takes its scales from the tensor."""
        if self._weights is None:
            return self.saved_scales.get((site.id, quantizer.key))
        scale, zero_point = quantizer.parameters(self._weights(site))
        return scale.cpu().numpy(), zero_point.cpu().numpy()

    def statistics(self, site: Site, *, histogram: bool = False) -> Statistics:
        found = self._known.get(site.id)
        if self._weights and site.is_weight and (found is None or (histogram and not found.bins.size)):
            reading = Reading(self._weights(site), site.axis, histogram=histogram)
            found = self._known[site.id] = reading.statistics()
        if found is None:
            raise QwidgetError(f"There are no statistics for the {site.stub} of {site.name}. Call analyze again.")
        return found
