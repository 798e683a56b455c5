"""The jobs that make a study's fits. Their results go into its `Fits`, where plans find them."""

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.fitting.batches import CalibrationBatches
from qwidget.fitting.inputs import LayerInputs
from qwidget.fitting.rescaling import rescaling, transformed_statistics
from qwidget.fitting.rules import RepairRules
from qwidget.jobs import Job, Progress, part_of, stepwise
from qwidget.model.environment import measuring
from qwidget.numerics.blocks import Blocks
from qwidget.numerics.dtypes import DType
from qwidget.numerics.fitted import Fit, Fitted
from qwidget.numerics.gptq import gptq_codes
from qwidget.numerics.stored import Stored
from qwidget.numerics.transforms import restored, transformed
from qwidget.recipes.fits import Fits, InputMoments
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.simulation.workers import Spread, Work, one_by_one
from qwidget.sites.layout import Site, SiteId


class Fitter:
    def __init__(self, simulator: Simulator, batches: CalibrationBatches) -> None:
        self._rules = RepairRules(simulator.graph, simulator.layout)
        self.fits = Fits(self._rules)
        self.inputs = LayerInputs(simulator, batches, self.fits)
        self.spread: weakref.WeakMethod[Spread] | None = None  # weak, since the executor's side holds this fitter
        self._simulator = simulator
        self._codes: dict[tuple[object, ...], Stored] = {}

    def obstacle(self, site: Site, choice: str) -> str | None:
        """Why the site cannot take the choice. Until `inputs.read_moments` has run, every layer counts as reached."""
        if (found := self._rules.obstacle(site, choice)) or self.fits.moments is None:
            return found
        readers = self._rules.group(site).readers if choice == "rescale" else [site.id]
        unreached = (each for each in readers if each not in self.fits.moments)
        return next((f"no calibration batch reaches {each.name}" for each in unreached), None)

    def fit_transforms(self, plans: Sequence[Plan]) -> Job[None]:
        """The plans' rescalings, and the statistics of the activations that those change."""
        simulator = self._simulator
        wanted = {(group.readers[0].name, exponent) for plan in plans for group, exponent in plan.groups.items()}
        for name, exponent in sorted(wanted - self.fits.transforms.keys()):
            yield from part_of(self.inputs.read_moments(), 0, 2)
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
        by_site: dict[Site, list[Fitted]] = {}
        for each in quantizers:
            by_site.setdefault(self._simulator.layout.by_id[SiteId(each.layer, "weight")], []).append(each)
        unrounded = [site for site, row in by_site.items() if any(self._lacks_codes(site, each) for each in row)]
        total, done = 2 * len(unrounded) + len(by_site), 0
        for wave in self.inputs.waves(unrounded):
            hessians = yield from part_of(self.inputs.hessians(wave), done, total, len(wave))
            done += len(wave)
            yield from part_of(
                self._round_all({site: by_site[site] for site in wave}, hessians), done, total, len(wave)
            )
            done += len(wave)
            del hessians
        if any(each.correct_bias for each in quantizers):
            yield from part_of(self.inputs.read_moments(), done, total, 0)
        for site, row in by_site.items():
            with measuring(self._simulator.float_model.device):
                self.fits.weights |= {each.key: self._finished(site, each) for each in row}
            yield Progress(done := done + 1, total)

    def _moments_for(self, site: Site, choice: str) -> Mapping[SiteId, InputMoments]:
        if obstacle := self.obstacle(site, choice):
            raise QwidgetError(f"{site.name} cannot take {choice}: {obstacle}.")
        return self.fits.moments or {}

    def _weight(self, site: Site, fitted: Fitted) -> Tensor:
        return transformed(self._simulator.weights.tensor(site), self.fits.at(site.port, fitted.rescales))

    def _lacks_codes(self, site: Site, fitted: Fitted) -> bool:
        key = self._codes_key(site, fitted)
        return key is not None and key not in self._codes

    def _codes_key(self, site: Site, fitted: Fitted) -> tuple[object, ...] | None:
        """Clipping alone rounds nothing. Rounding alone is the whole of it, unless the range cuts the weight."""
        quantizer = fitted.inner
        if not fitted.gptq or quantizer.part == "clip":
            return None
        if quantizer.part == "round" and not quantizer.clipped(self._weight(site, fitted)).any():
            quantizer = quantizer.only("both")
        return site, fitted.rescales, quantizer.key

    def _round_all(self, rows: dict[Site, list[Fitted]], hessians: Mapping[Site, Tensor]) -> Job[None]:
        """Layers are rounded apart from one another, so an executor's workers share them."""
        lacking = {
            key: (site, each)
            for site, row in rows.items()
            for each in row
            if (key := self._codes_key(site, each)) is not None and key not in self._codes
        }
        jobs = ((key, self._rounding(site, each, key, hessians[site])) for key, (site, each) in lacking.items())
        spread, done = (self.spread and self.spread()) or one_by_one, 0
        with contextlib.closing(spread(jobs)) as steps:
            for step in steps:
                if step is not None:
                    (site, fitted), done = lacking[step[0]], done + 1
                    self._codes[step[0]] = self._stored(site, fitted, step[1])
                yield Progress(done, len(lacking))

    def _rounding(self, site: Site, fitted: Fitted, key: tuple[object, ...], hessian: Tensor) -> Work[object, Tensor]:
        layer = self.inputs.layers[site]
        quantizer, device = fitted.inner, self._simulator.float_model.device
        with measuring(device):
            weight = self._weight(site, fitted)
            nearest, *parameters = quantizer.encode(weight)
            scale, zero_point = (
                layer.matrices(quantizer.shaped(quantizer.spread(each, nearest).expand_as(nearest), weight))
                for each in parameters
            )
            for transform in self.fits.at(site.port._replace(position=layer.input), fitted.rescales):
                hessian = layer.hessian_under(transform, hessian)
            matrices = layer.matrices(weight).nan_to_num(0, 0, 0)
        clip = key[-1] == quantizer.only("both").key
        return functools.partial(_rounded, (matrices, hessian, scale, zero_point), quantizer.dtype, clip)

    def _stored(self, site: Site, fitted: Fitted, codes: Tensor) -> Stored:
        plain = fitted.inner
        scale, zero_point = (
            each.reshape(-1, 1) if each.dim() < 2 else each for each in plain.parameters(self._weight(site, fitted))
        )
        size = plain.scheme.group_size if isinstance(plain, Blocks) else None
        return Stored.of(
            plain.dtype,
            codes.flatten(0, 1),
            scale,
            zero_point,
            digest=fitted.key,
            axes=site.block_axes,
            group_size=size,
        )

    def _finished(self, site: Site, fitted: Fitted) -> Fit:
        key, moments = self._codes_key(site, fitted), self._moments_for(site, "rounding")
        stored = None if key is None else self._codes[key]
        if not fitted.correct_bias:
            return Fit(stored, None)
        quantized = (stored or fitted.inner)(self._weight(site, fitted)).float()
        error = restored(quantized, self.fits.at(site.port, fitted.rescales)) - self._simulator.weights.tensor(site)
        error = self.inputs.layers[site].matrices(error).nan_to_num(0, 0, 0)
        return Fit(stored, (error @ torch.from_numpy(moments[site.id].mean).to(error)[:, :, None]).flatten())


def _rounded(tensors: tuple[Tensor, Tensor, Tensor, Tensor], dtype: DType, clip: bool, _: object) -> Job[Tensor]:
    return stepwise(gptq_codes(*tensors, dtype, clip=clip), lambda: measuring(tensors[0].device))
