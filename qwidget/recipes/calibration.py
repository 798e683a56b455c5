"""Statistics of every site, gathered once and independent of dtypes, so that no edit needs the data again."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.fitted import Rescales, lacks_scales
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.numerics.transforms import transformed
from qwidget.recipes.fits import Fits
from qwidget.sites.layout import Layout, Site, SiteId
from qwidget.tape.tape import Port

WeightOf = Callable[[Site], Tensor]
BlockScales = tuple[np.ndarray, np.ndarray]
"""Scales and zero points, as `[rows, blocks]`."""


class Calibration:
    """The statistics of each site. Those of weights are taken when they are first needed."""

    def __init__(self, known: Mapping[SiteId, Statistics], weights: WeightOf | None, fits: Fits | None = None) -> None:
        self.known = dict(known)
        self._weights = weights
        self.saved_scales: dict[tuple[SiteId, bytes], BlockScales] = {}  # by the quantizer's key, for want of weights
        self.fits = fits or Fits()
        self._rescaled: dict[Rescales, Calibration] = {}

    @classmethod
    def of(cls, layout: Layout, seen: Mapping[Port, Statistics], weights: WeightOf, fits: Fits) -> "Calibration":
        sites = [site for site in layout.sites if site.observes and not site.cache]
        shared = {site.observes for site in sites}
        merged = {ports: functools.reduce(Statistics.merge, (seen[port] for port in ports)) for ports in shared}
        known = {site.id: merged[site.observes] for site in sites}
        return cls(known, weights, fits)

    def under(self, rescales: Rescales) -> "Calibration":
        """The statistics of the sites that just these rescalings reach, in the rescaled model."""
        if not rescales:
            return self
        if rescales not in self._rescaled:
            weights = self._weights and functools.partial(_transformed_weight, self._weights, self.fits, rescales)
            self._rescaled.setdefault(rescales, Calibration({}, weights))
        return self._rescaled[rescales]

    def block_scales(self, site: Site, quantizer: Quantizer) -> BlockScales | None:
        """Those of a weight under a quantizer that takes its scales from the tensor."""
        if self._weights is None or lacks_scales(quantizer):
            return self.saved_scales.get((site.id, quantizer.key))
        scale, zero_point = quantizer.parameters(self._weights(site))
        return scale.cpu().numpy(), zero_point.cpu().numpy()

    def statistics(self, site: Site, *, histogram: bool = False) -> Statistics:
        found = self.known.get(site.id)
        if self._weights and site.is_weight and (found is None or (histogram and not found.bins.size)):
            reading = Reading(self._weights(site), site.axis, histogram=histogram)
            found = self.known[site.id] = reading.statistics()
        if found is None:
            raise QwidgetError(f"There are no statistics for the {site.stub} of {site.name}. Call analyze again.")
        return found


def _transformed_weight(weights: WeightOf, fits: Fits, rescales: Rescales, site: Site) -> Tensor:
    return transformed(weights(site), fits.at(site.port, rescales))
