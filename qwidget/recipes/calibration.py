"""Statistics of every site, gathered once and independent of dtypes, so that no edit needs the data again."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.repaired import FitSource, Rescales
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.sites.layout import Layout, Site, SiteId
from qwidget.tape.tape import Port

WeightOf = Callable[[Site], Tensor]
BlockScales = tuple[np.ndarray, np.ndarray]
"""Scales and zero points, as `[rows, blocks]`."""


class InputMoments(NamedTuple):
    """Of what a layer reads."""

    peak: np.ndarray  # the largest magnitude of each channel, padding included, since a static range must hold it
    mean: np.ndarray  # `[group, input]`


class RescaleGroup(NamedTuple):
    readers: tuple[SiteId, ...]  # the weights of the layers that share the factors; the first names the group
    sites: tuple[SiteId, ...]  # all whose tensor or range changes


class Rescaler(Protocol):
    def group(self, site: Site) -> RescaleGroup: ...

    def factors(self, rescales: Rescales, port: Port) -> tuple[Tensor, ...]: ...

    def all_factors(self, name: str, exponent: float) -> Mapping[Port, Tensor]: ...

    def weight(self, rescales: Rescales, site: Site) -> Tensor: ...

    def expect(self, site: Site, rescales: Rescales, axis: int | None) -> None: ...

    def statistics(self, rescales: Rescales, site: Site) -> Statistics | None: ...


class RepairFitter(FitSource, Protocol):
    """What a plan needs of the model and the calibration data, for its repairs."""

    @property
    def rescaling(self) -> Rescaler: ...

    def obstacle(self, site: Site, choice: str) -> str | None: ...


class Calibration:
    """The statistics of each site. Those of weights are taken when they are first needed."""

    def __init__(self, known: Mapping[SiteId, Statistics], weights: WeightOf | None) -> None:
        self.known = dict(known)
        self._weights = weights
        self.saved_scales: dict[tuple[SiteId, bytes], BlockScales] = {}  # by the quantizer's key, for want of weights
        self.fitter: RepairFitter | None = None
        self.groups: dict[SiteId, RescaleGroup] = {}  # by each of its readers
        self.saved_moments: dict[SiteId, InputMoments] = {}
        self._rescaled: dict[Rescales, Calibration] = {}
        self._activations: Callable[[Site], Statistics | None] = lambda _: None

    @classmethod
    def of(cls, layout: Layout, seen: Mapping[Port, Statistics], weights: WeightOf) -> "Calibration":
        known = {
            site.id: functools.reduce(Statistics.merge, (seen[port] for port in site.observes))
            for site in layout.sites
            if site.observes
        }
        return cls(known, weights)

    def under(self, rescales: Rescales) -> "Calibration":
        """The statistics of the sites that just these rescalings reach, in the rescaled model."""
        if not rescales:
            return self
        found = self._rescaled.setdefault(rescales, Calibration({}, None))
        if self.fitter is not None:
            found._weights = functools.partial(self.fitter.rescaling.weight, rescales)
            found._activations = functools.partial(self.fitter.rescaling.statistics, rescales)
        return found

    def group(self, site: Site) -> RescaleGroup | None:
        """The rescaling that this weight's layer takes part in, as a reader; None if it cannot."""
        if site.id not in self.groups and self.fitter is not None and not self.fitter.obstacle(site, "rescale"):
            group = self.fitter.rescaling.group(site)
            self.groups |= dict.fromkeys(group.readers, group)
        return self.groups.get(site.id)

    def expect(self, site: Site, rescales: Rescales) -> None:
        """Have a rescaled activation read in the same pass as the next one that is asked for."""
        if self.fitter is not None and site.observes and site.id not in self.under(rescales).known:
            self.fitter.rescaling.expect(site, rescales, self.statistics(site).axis)

    def block_scales(self, site: Site, quantizer: Quantizer) -> BlockScales | None:
        """Those of a weight under a quantizer that takes its scales from the tensor."""
        if self._weights is None:
            return self.saved_scales.get((site.id, quantizer.key))
        scale, zero_point = quantizer.parameters(self._weights(site))
        return scale.cpu().numpy(), zero_point.cpu().numpy()

    def statistics(self, site: Site, *, histogram: bool = False) -> Statistics:
        found = self.known.get(site.id)
        if self._weights and site.is_weight and (found is None or (histogram and not found.bins.size)):
            reading = Reading(self._weights(site), site.axis, histogram=histogram)
            found = self.known[site.id] = reading.statistics()
        if found is None and (found := self._activations(site)) is not None:
            self.known[site.id] = found
        if found is None:
            raise QwidgetError(f"There are no statistics for the {site.stub} of {site.name}. Call analyze again.")
        return found
