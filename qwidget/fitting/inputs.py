"""Passes over the calibration data that gather what goes into the layers: moments for all, Hessians on demand."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from qwidget.fitting.batches import CalibrationBatches
from qwidget.fitting.layers import MatrixLayer, Unfit, matrix_layer
from qwidget.fitting.moments import MomentSums
from qwidget.jobs import Job
from qwidget.recipes.fits import Fits
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site
from qwidget.tape.tape import Port

_HESSIANS = "hessians"


class LayerInputs:
    def __init__(self, simulator: Simulator, batches: CalibrationBatches, fits: Fits) -> None:
        self.batches, self._fits = batches, fits
        self._simulator = simulator

    @functools.cached_property
    def layers(self) -> dict[Site, MatrixLayer]:
        graph, layout, found = self._simulator.graph, self._simulator.layout, {}
        for site in (site for site in layout.sites if site.is_weight):
            with contextlib.suppress(Unfit):
                found[site] = matrix_layer(graph, layout, site)
        return found

    def read_moments(self) -> Job[None]:
        if self._fits.moments is None:
            yield from self._read({})

    def waves(self, sites: Sequence[Site]) -> Iterator[list[Site]]:
        """The sites in lots whose Hessians fit in the cache together. One Hessian always makes a lot."""
        by_input: dict[Site, list[Site]] = {}
        for site in sorted(sites, key=lambda each: self._cached(each) is None):
            by_input.setdefault(self._first_reader[site], []).append(site)
        wave: list[Site] = []
        room = 0
        for first, readers in by_input.items():
            size = self._hessian_shape(first).numel() * torch.float32.itemsize
            if wave and size > room:
                yield wave
                wave = []
            room = (room if wave else self._simulator.cache.limit // 2) - size
            wave += readers
        if wave:
            yield wave

    def hessians(self, sites: Sequence[Site]) -> Job[dict[Site, Tensor]]:
        """The sums of x x' over the patches x of each layer, for one of the `waves`. Never change them."""
        cache, device = self._simulator.cache, self._simulator.float_model.device
        found = {first: self._cached(first) for first in map(self._first_reader.__getitem__, sites)}
        shapes = {first: self._hessian_shape(first) for first, hessian in found.items() if hessian is None}
        size = sum(shape.numel() for shape in shapes.values()) * torch.float32.itemsize
        if shapes and not cache.has_room(_HESSIANS, None, size):
            cache.drop(_HESSIANS)
            cache.has_room(_HESSIANS, None, size)
        fresh = {first: torch.zeros(shape, dtype=torch.float32, device=device) for first, shape in shapes.items()}
        if fresh:
            yield from self._read(fresh)
        for first, hessian in fresh.items():
            cache.put(_HESSIANS, first, hessian, hessian.nbytes)
        ready = {first: hessian for first, hessian in found.items() if hessian is not None} | fresh
        return {site: ready[self._first_reader[site]] for site in sites}

    def _read(self, hessians: Mapping[Site, Tensor]) -> Job[None]:
        wanted = dict.fromkeys(self._first_reader.values()) if self._fits.moments is None else hessians
        sums = {
            site.port.key: (self.layers[site], MomentSums(self.layers[site].geometry, hessians.get(site)))
            for site in wanted
        }

        def look(example: Example, port: Port, x: Tensor) -> None:
            if port.key in sums and port == Port(port.key, sums[port.key][0].input, False):
                sums[port.key][1].add(x, example.padding.for_fit(port, x))

        yield from self.batches.run(self._simulator, look)
        if self._fits.moments is None:
            found = {site.id: sums[first.port.key][1].moments() for site, first in self._first_reader.items()}
            self._fits.moments = {site: moments for site, moments in found.items() if moments is not None}

    def _cached(self, site: Site) -> Tensor | None:
        hessian: Tensor | None = self._simulator.cache.get(_HESSIANS, self._first_reader[site])
        return hessian

    def _hessian_shape(self, site: Site) -> torch.Size:
        return torch.Size([self.layers[site].geometry.groups, site.width, site.width])

    @functools.cached_property
    def _first_reader(self) -> dict[Site, Site]:
        """Layers that read the same patches, such as a query, a key and a value, share their sums."""
        graph = self._simulator.graph
        first: dict[Hashable, Site] = {}

        def reads(site: Site, layer: MatrixLayer) -> Hashable:
            slots = ((id(tape), node.inputs[layer.input]) for tape, node in graph.appearances(site.port.key))
            return *slots, layer.geometry

        return {site: first.setdefault(reads(site, layer), site) for site, layer in self.layers.items()}
