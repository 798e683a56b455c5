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
_COPIES = 3  # of a Hessian, while it is factored
_ALWAYS_GRANTED = 1 << 30  # bytes for those, however small the memory limit is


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

    def read_moments(self, *, whole: bool = False) -> Job[None]:
        """Those from an older file will do, unless they must be `whole`."""
        if self._fits.moments is None or (whole and self._lacks_moments):
            yield from self._read({})

    @property
    def _lacks_moments(self) -> bool:
        return self._fits.moments is None or any(each.rms is None for each in self._fits.moments.values())

    def too_wide(self, site: Site) -> str | None:
        """Why there is no memory for the layer's Hessian, if that is so."""
        needed = _COPIES * self._hessian_bytes(site)
        if needed <= max(self._simulator.cache.limit, _ALWAYS_GRANTED):
            return None
        return (
            f"with {site.width:,} inputs, GPTQ would take {needed / 1e9:.1f} GB for it, "
            "which is more than memory_limit leaves"
        )

    def waves(self, sites: Sequence[Site]) -> Iterator[list[Site]]:
        """The sites in lots whose Hessians fit in the cache together. One Hessian always makes a lot.

        Layers of one shape come together, so that they can share GPTQ's loop.
        """
        by_input: dict[Site, list[Site]] = {}
        for site in sorted(
            sites, key=lambda each: (self._cached(each) is None, each.width, self._first_reader[each].elements)
        ):
            by_input.setdefault(self._first_reader[site], []).append(site)
        wave: list[Site] = []
        room = 0
        for first, readers in by_input.items():
            size = self._hessian_bytes(first)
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
        size = sum(map(self._hessian_bytes, shapes))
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
        is_first = self._lacks_moments
        sums = {
            self.layers[site].input_port: MomentSums(self.layers[site].geometry, hessians.get(site), moments=is_first)
            for site in (dict.fromkeys(self._first_reader.values()) if is_first else hessians)
        }

        # A calibrated range holds the padding, so a rescaling that ignored it could widen that range.
        activations = (site for site in self._simulator.layout.sites if not site.is_weight and not site.cache)
        has_ranges = any(site.dtype.scaled and not site.dynamic for site in activations)

        def look(example: Example, port: Port, x: Tensor) -> None:
            if port in sums:
                sums[port].add(x, example.padding.for_fit(port, x), pads_peaks=has_ranges)

        yield from self.batches.run(self._simulator, look)
        if is_first:
            read = {port: each.moments() for port, each in sums.items()}
            found = {site.id: read[self.layers[first].input_port] for site, first in self._first_reader.items()}
            self._fits.moments = {site: moments for site, moments in found.items() if moments is not None}

    def _cached(self, site: Site) -> Tensor | None:
        hessian: Tensor | None = self._simulator.cache.get(_HESSIANS, self._first_reader[site])
        return hessian

    def _hessian_bytes(self, site: Site) -> int:
        return self._hessian_shape(site).numel() * torch.float32.itemsize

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
