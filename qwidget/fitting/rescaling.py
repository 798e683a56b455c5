"""The factors of a rescaling (Xiao et al., 2022), and the statistics of the activations that it changes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qwidget.fitting.batches import CalibrationBatches
from qwidget.fitting.producers import Own
from qwidget.fitting.regions import Region
from qwidget.jobs import Job
from qwidget.numerics.fitted import RMS, Exponent, Rescales
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.numerics.transforms import OffsetScaling, Scaling, Transform, transformed
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.fits import InputMoments, rescale_name
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site, SiteId
from qwidget.tape.tape import Port

_REACH = 1e4  # no channel's factor is further than this from the median, so that 16-bit weights stay finite

Activation = tuple[Site, Rescales]


def rescaling(
    simulator: Simulator, region: Region, exponent: Exponent, moments: Mapping[SiteId, InputMoments]
) -> dict[Port, Transform]:
    """What each tensor of the region is multiplied by: activations, weights, biases and gains."""
    s, device = _smoothing(simulator, region, exponent, moments), simulator.float_model.device
    shifted = [own for own in region.own if own.offset]
    if shifted or region.is_pinned.any():  # factors near 1 suit what stays as it is: the offset, or the other channels
        s = torch.where(region.is_pinned, 1, s / s[~region.is_pinned].median())
    if shifted:
        s = _storable(s, simulator, shifted[0])
    factors = {port: 1 / s[channels] for port, channels in region.divided.items()}
    factors |= {layer.site.port: layer.along_inputs(s[channels]) for layer, channels in region.readers.items()}
    name = rescale_name(next(iter(region.readers)).site.name, exponent)
    found: dict[Port, Transform] = {port: Scaling(name, factor.to(device)) for port, factor in factors.items()}
    return found | {own.port: OffsetScaling(name, factors[own.port].to(device), own.offset) for own in shifted}


def _storable(s: Tensor, simulator: Simulator, gain: Own) -> Tensor:
    """The nearest factors under which the new w of a gain 1 + w is exact. In 16 bits, a w near -1 is far from it."""
    tape, node = simulator.graph.find(gain.port.key)
    stored = tape.constants[node.inputs[gain.port.position]].frozen.cpu().flatten()
    before = stored.double() + gain.offset
    after = (before / s - gain.offset).to(stored.dtype).double() + gain.offset
    return torch.where(before == 0, s, (before / after).nan_to_num(1, 1, 1).clamp_min(1 / _REACH)).float()


def _smoothing(
    simulator: Simulator, region: Region, exponent: Exponent, moments: Mapping[SiteId, InputMoments]
) -> Tensor:
    """amax(x)^a / amax(W)^(1 - a), or (rms(x) / amax(W))^(1/4). A channel dead on either side gets the median."""
    activations, weights = torch.zeros(2, len(region.is_pinned), dtype=torch.float64, device="cpu")
    for layer, channels in region.readers.items():
        seen = moments[layer.site.id]
        sizes = torch.as_tensor(seen.rms if exponent == RMS else seen.peak, device="cpu").nan_to_num(0, 0, 0)
        columns = layer.matrices(simulator.weights.tensor(layer.site)).abs().amax(1).nan_to_num(0, 0, 0)
        activations.scatter_reduce_(0, channels, sizes.double(), "amax")
        weights.scatter_reduce_(0, channels, columns.reshape(len(channels), -1).amax(1).cpu().double(), "amax")
    s = (activations / weights) ** 0.25 if exponent == RMS else activations**exponent / weights ** (1 - exponent)
    is_live = (activations > 0) & (weights > 0)
    median = float(s[is_live].median()) if is_live.any() else 1.0
    return torch.where(is_live, s, median).clamp(median / _REACH, median * _REACH).float()


def transformed_statistics(
    simulator: Simulator, batches: CalibrationBatches, calibration: Calibration, wanted: Sequence[Activation]
) -> Job[dict[Activation, Statistics]]:
    """What calibration sees at these activations once they are transformed, all in one pass."""
    at: dict[Port, list[Activation]] = {}
    for site, rescales in wanted:
        for port in site.observes:
            at.setdefault(port, []).append((site, rescales))
    found = dict.fromkeys(wanted, Statistics())

    def look(_: Example, port: Port, x: Tensor) -> None:
        for site, rescales in at.get(port, ()):
            if site.is_pooled and x.shape[-1:] != site.shape[-1:]:
                continue  # the factors do not fit an expert of another width
            transforms = calibration.fits.at(site.port if site.is_pooled else port, rescales)
            reading = Reading(transformed(x, transforms), calibration.statistics(site).axis)
            found[site, rescales] = found[site, rescales].merge(reading.statistics())

    yield from batches.run(simulator, look)
    return found
