"""The factors of a rescaling (Xiao et al., 2022), and the statistics of the activations that it changes."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from qwidget.fitting.inputs import LayerInputs
from qwidget.fitting.layers import Unfit
from qwidget.fitting.regions import Region, Regions
from qwidget.jobs import Job, finish
from qwidget.numerics.repaired import Rescales, scaled
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.recipes.calibration import RescaleGroup
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site, SiteId
from qwidget.tape.tape import Port

_REACH = 1e4  # no channel's factor is further than this from the median, so that 16-bit weights stay finite


class Rescaling:
    def __init__(self, simulator: Simulator, inputs: LayerInputs) -> None:
        self._simulator, self._inputs = simulator, inputs
        self._regions = Regions(simulator.graph, simulator.layout)
        self._named: dict[str, Region] = {}
        self._factors: dict[tuple[str, float], dict[Port, Tensor]] = {}
        self._statistics: dict[tuple[Site, Rescales], Statistics] = {}
        self._expected: dict[tuple[Site, Rescales], int | None] = {}

    def group(self, site: Site) -> RescaleGroup:
        """Raises `Unfit`."""
        region = self._regions.of(site)
        readers = [layer.site for layer in region.readers]
        self._named[readers[0].name] = region
        touched = dict.fromkeys(each for port in region.divided for each in self._sites_at.get(port, ()))
        if fixed := next((each for each in touched if each.preset is not None), None):
            raise Unfit(f"the {fixed.stub} of {fixed.name} has a fixed grid")
        return RescaleGroup(tuple(each.id for each in readers), tuple(each.id for each in (*readers, *touched)))

    def factors(self, rescales: Rescales, port: Port) -> tuple[Tensor, ...]:
        """What the tensor at `port` is multiplied by."""
        found = (self.all_factors(name, exponent).get(port) for name, exponent in rescales)
        return tuple(each for each in found if each is not None)

    def all_factors(self, name: str, exponent: float) -> Mapping[Port, Tensor]:
        if (name, exponent) not in self._factors:
            if name not in self._named:
                self.group(self._simulator.layout.by_id[SiteId(name, "weight")])
            region = self._named[name]
            s = self._smoothing(region, exponent)
            factors = {port: 1 / s[channels] for port, channels in region.divided.items()}
            factors |= {layer.site.port: layer.along_inputs(s[channels]) for layer, channels in region.readers.items()}
            device = self._simulator.float_model.device
            self._factors[name, exponent] = {port: factor.to(device) for port, factor in factors.items()}
        return self._factors[name, exponent]

    def weight(self, rescales: Rescales, site: Site) -> Tensor:
        return scaled(self._simulator.weights.tensor(site), self.factors(rescales, site.port))

    def expect(self, site: Site, rescales: Rescales, axis: int | None) -> None:
        """The next pass over the calibration data reads this activation too."""
        if (site, rescales) not in self._statistics:
            self._expected[site, rescales] = axis

    def statistics(self, rescales: Rescales, site: Site) -> Statistics | None:
        if (site, rescales) in self._expected:
            finish(self.read_expected(), "Calibrating")
        return self._statistics.get((site, rescales))

    def read_expected(self) -> Job[None]:
        expected = dict(self._expected)
        at: dict[Port, list[tuple[tuple[Site, Rescales], tuple[Tensor, ...]]]] = {}
        for site, rescales in expected:
            for port in site.observes:
                at.setdefault(port, []).append(((site, rescales), self.factors(rescales, port)))
        found = dict.fromkeys(expected, Statistics())

        def look(_: Example, port: Port, x: Tensor) -> None:
            for key, factors in at.get(port, ()):
                found[key] = found[key].merge(Reading(scaled(x, factors), expected[key]).statistics())

        if expected:
            yield from self._inputs.batches.run(self._simulator, look)
        self._statistics |= found
        for key in expected:
            self._expected.pop(key, None)

    def _smoothing(self, region: Region, exponent: float) -> Tensor:
        """amax(x)^a / amax(W)^(1 - a) for each channel. One that is dead on either side gets the median."""
        activations, weights = torch.zeros(2, region.count, dtype=torch.float64, device="cpu")
        for layer, channels in region.readers.items():
            peaks = torch.from_numpy(self._inputs.moments(layer.site).peak)
            columns = layer.matrices(self._simulator.weights.tensor(layer.site)).abs().amax(1).nan_to_num(0, 0, 0)
            activations.scatter_reduce_(0, channels, peaks.double(), "amax")
            weights.scatter_reduce_(0, channels, columns.reshape(len(channels), -1).amax(1).cpu().double(), "amax")
        s, is_live = activations**exponent / weights ** (1 - exponent), (activations > 0) & (weights > 0)
        median = float(s[is_live].median()) if is_live.any() else 1.0
        return torch.where(is_live, s, median).clamp(median / _REACH, median * _REACH).float()

    @functools.cached_property
    def _sites_at(self) -> dict[Port, list[Site]]:
        """The sites that act on each tensor, or whose range covers it."""
        found: dict[Port, list[Site]] = {}
        for site in self._simulator.layout.sites:
            for port in dict.fromkeys((site.port, *site.observes)):
                found.setdefault(port, []).append(site)
        return found
