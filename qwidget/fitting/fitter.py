"""The jobs that make a study's fits. Their results go into its `Fits`, where plans find them."""

import weakref
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.fitting.batches import CalibrationBatches
from qwidget.fitting.inputs import LayerInputs
from qwidget.fitting.rescaling import rescaling, transformed_statistics
from qwidget.fitting.rounding import Rounding, round_weights
from qwidget.fitting.rules import RepairRules
from qwidget.jobs import Job, Progress, part_of
from qwidget.model.environment import measuring
from qwidget.numerics.fitted import RMS, Fit, Fitted
from qwidget.numerics.stored import Stored
from qwidget.numerics.transforms import restored, transformed
from qwidget.recipes.fits import Fits, InputMoments
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.simulation.workers import Spread, one_by_one
from qwidget.sites.layout import Site, SiteId


class Fitter:
    def __init__(self, simulator: Simulator, batches: CalibrationBatches) -> None:
        self._rules = RepairRules(simulator.graph, simulator.layout)
        self.fits = Fits(self._rules)
        self.inputs = LayerInputs(simulator, batches, self.fits)
        self.spread: weakref.WeakMethod[Spread] | None = None  # weak, since the executor's side holds this fitter
        self._simulator = simulator
        self._roundings: dict[Hashable, Rounding] = {}
        self._rounded: dict[Rounding, Stored] = {}

    def obstacle(self, site: Site, choice: str) -> str | None:
        """Why the site cannot take the choice. Until `inputs.read_moments` has run, every layer counts as reached."""
        found = self._rules.obstacle(site, choice) or (self.inputs.too_wide(site) if choice == "rounding" else None)
        if found or self.fits.moments is None:
            return found
        readers = self._rules.group(site).readers if choice == "rescale" else [site.id]
        unreached = (each for each in readers if each not in self.fits.moments)
        return next((f"no calibration batch reaches {each.name} with any rows" for each in unreached), None)

    def fit_transforms(self, plans: Sequence[Plan]) -> Job[None]:
        """The plans' rescalings, and the statistics of the activations that those change."""
        simulator = self._simulator
        wanted = {(group.readers[0].name, exponent) for plan in plans for group, exponent in plan.groups.items()}
        for name, exponent in sorted(wanted - self.fits.transforms.keys(), key=str):
            yield from part_of(self.inputs.read_moments(whole=exponent == RMS), 0, 2)
            site = simulator.layout.by_id[SiteId(name, "weight")]
            moments = self._moments_for(site, "rescale")
            self.fits.transforms[name, exponent] = rescaling(simulator, self._rules.regions.of(site), exponent, moments)
        lacking = [
            (site, rescales)
            for plan in plans
            for site, rescales in plan.rescaled.items()
            if site.observes and site.id not in plan.factory.calibration.under(rescales).known
        ]
        if lacking:
            calibration = plans[0].factory.calibration
            job = transformed_statistics(simulator, self.inputs.batches, calibration, list(dict.fromkeys(lacking)))
            for (site, rescales), statistics in (yield from part_of(job, 1, 2)).items():
                calibration.under(rescales).known[site.id] = statistics

    def fit_weights(self, quantizers: Sequence[Fitted]) -> Job[None]:
        """All together, since they share their passes over the calibration data."""
        device, by_id = self._simulator.float_model.device, self._simulator.layout.by_id
        sites = {each: by_id[SiteId(each.layer, "weight")] for each in quantizers}
        with measuring(device):
            roundings = {each: self._rounding(site, each) for each, site in sites.items()}
        lacking = [each for each in dict.fromkeys(roundings.values()) if each and each not in self._rounded]
        yield from part_of(self._round(lacking), 0, 10, 9)
        if any(each.correct_bias for each in quantizers):
            yield from part_of(self.inputs.read_moments(), 9, 10, 0)
        for done, (fitted, site) in enumerate(sites.items(), 1):
            stored = self._rounded[rounding] if (rounding := roundings[fitted]) else None
            if stored is not None and fitted.has_own_scales:
                stored = stored.only(fitted.part)
            with measuring(device):
                bias_error = self._bias_error(site, fitted, stored) if fitted.correct_bias else None
            self.fits.weights[fitted.key] = Fit(stored, bias_error)
            yield Progress(9 + done / len(sites), 10)

    def _moments_for(self, site: Site, choice: str) -> Mapping[SiteId, InputMoments]:
        if obstacle := self.obstacle(site, choice):
            raise QwidgetError(f"{site.name} cannot take {choice}: {obstacle}.")
        return self.fits.moments or {}

    def _weight(self, site: Site, fitted: Fitted) -> Tensor:
        return transformed(self._simulator.weights.tensor(site), self.fits.at(site.port, fitted.rescales))

    def _rounding(self, site: Site, fitted: Fitted) -> Rounding | None:
        """Clipping alone rounds nothing. Rounding alone is the whole of it, unless the range cuts the weight.

        Where the fit chooses the scales, it is always made whole, and the result is split into the two parts.
        """
        plain, layer, rescales = fitted.inner, self.inputs.layers[site], fitted.rescales
        if not fitted.gptq or (plain.part == "clip" and not fitted.has_own_scales):
            return None
        if fitted.has_own_scales or (plain.part == "round" and not plain.clipped(self._weight(site, fitted)).any()):
            plain = plain.only("both")
        of_weight, of_input = (self.fits.at(port, rescales) for port in (site.port, layer.input_port))
        rounding = Rounding(layer, plain, of_weight, of_input, fitted.has_own_scales)
        return self._roundings.setdefault((site, rescales, plain.key, fitted.has_own_scales), rounding)

    def _round(self, roundings: Sequence[Rounding]) -> Job[None]:
        simulator, sites = self._simulator, list(dict.fromkeys(each.layer.site for each in roundings))
        for site in sites:
            self._moments_for(site, "rounding")
        spread, done = (self.spread and self.spread()) or one_by_one, 0
        for wave in self.inputs.waves(sites):
            by_site = yield from part_of(self.inputs.hessians(wave), done, len(sites), len(wave) / 2)
            # The first pass also tells which layers calibration reaches.
            rows = {site: self._moments_for(site, "rounding")[site.id].rows for site in wave}
            hessians = {each: by_site[each.layer.site] for each in roundings if each.layer.site in by_site}
            job = round_weights(hessians, rows, simulator.weights, simulator.cache.limit // 2, spread, self._rounded)
            yield from part_of(job, done + len(wave) / 2, len(sites), len(wave) / 2)
            done += len(wave)
            del by_site, hessians, job

    def _bias_error(self, site: Site, fitted: Fitted, stored: Stored | None) -> Tensor:
        mean = torch.from_numpy(self._moments_for(site, "correct_bias")[site.id].mean)
        quantized = (stored or fitted.inner)(self._weight(site, fitted)).float()
        error = restored(quantized, self.fits.at(site.port, fitted.rescales)) - self._simulator.weights.tensor(site)
        error = self.inputs.layers[site].matrices(error).nan_to_num(0, 0, 0)
        return (error @ mean.to(error)[:, :, None]).flatten()
