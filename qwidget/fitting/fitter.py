"""The fits of one study: made when a run first needs them, and kept."""

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qwidget.fitting.batches import CalibrationBatches
from qwidget.fitting.inputs import LayerInputs
from qwidget.fitting.layers import Unfit, check_bias, matrix_layer
from qwidget.fitting.rescaling import Rescaling
from qwidget.jobs import Job, Progress, part_of, stepwise
from qwidget.model.environment import measuring
from qwidget.numerics.dtypes import DType
from qwidget.numerics.gptq import gptq_codes
from qwidget.numerics.repaired import Fit, Fitted, scaled
from qwidget.simulation.running.simulator import Simulator
from qwidget.simulation.workers import Spread, Work, one_by_one
from qwidget.sites.layout import Site, SiteId

_CODE_TYPES = (torch.int8, torch.uint8, torch.int16, torch.bfloat16)


class Fitter:
    """Fitted codes stay outside the cache: losing one in the middle of a run would take another run to get it back."""

    def __init__(self, simulator: Simulator, batches: CalibrationBatches, padding_mask: str | None) -> None:
        self.inputs = LayerInputs(simulator, batches, padding_mask)
        self.rescaling = Rescaling(simulator, self.inputs)
        self.spread: weakref.WeakMethod[Spread] | None = None  # weak, since the executor's side holds this fitter
        self._simulator = simulator
        self._codes: dict[tuple[object, ...], Tensor] = {}
        self._fits: dict[bytes, Fit] = {}

    def obstacle(self, site: Site, choice: str, *, read_data: bool = True) -> str | None:
        """Why the site cannot take `"rounding"`, `"correct_bias"` or `"rescale"`.

        Without `read_data` the model does not run, and every layer is taken to be reached by calibration.
        """
        graph, layout, readers = self._simulator.graph, self._simulator.layout, [site]
        try:
            layer = matrix_layer(graph, layout, site)
            if choice == "correct_bias":
                check_bias(graph, layer)
            if choice == "rescale":
                readers = [layout.by_id[each] for each in self.rescaling.group(site).readers]
            if read_data and (choice == "rescale" or len(graph.tapes) > 1):  # one path reaches every layer
                self.inputs.check_reached(readers)
        except Unfit as unfit:
            return str(unfit)
        return None

    def known(self, quantizer: Fitted) -> Fit | None:
        return self._fits.get(quantizer.key)

    def fit(self, quantizers: Sequence[Fitted]) -> Job[None]:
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
                self._fits |= {each.key: self._finished(site, each) for each in row}
            yield Progress(done := done + 1, total)

    def _lacks_codes(self, site: Site, fitted: Fitted) -> bool:
        key = self._codes_key(site, fitted)
        return key is not None and key not in self._codes

    def _codes_key(self, site: Site, fitted: Fitted) -> tuple[object, ...] | None:
        """Clipping alone rounds nothing. Rounding alone is the whole of it, unless the range cuts the weight."""
        quantizer = fitted.inner
        if not fitted.gptq or quantizer.part == "clip":
            return None
        if quantizer.part == "round" and not quantizer.clipped(self.rescaling.weight(fitted.rescales, site)).any():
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
                    self._codes[step[0]] = _compact(fitted.inner.arranged(self.inputs.layers[site].weight(step[1])))
                yield Progress(done, len(lacking))

    def _rounding(self, site: Site, fitted: Fitted, key: tuple[object, ...], hessian: Tensor) -> Work[object, Tensor]:
        layer = self.inputs.layers[site]
        quantizer, device = fitted.inner, self._simulator.float_model.device
        with measuring(device):
            weight = self.rescaling.weight(fitted.rescales, site)
            nearest, *parameters = quantizer.encode(weight)
            scale, zero_point = (
                layer.matrices(quantizer.shaped(quantizer.spread(each, nearest).expand_as(nearest), weight))
                for each in parameters
            )
            for factor in self.rescaling.factors(fitted.rescales, site.port._replace(position=layer.input)):
                of_inputs = layer.matrices(layer.along_inputs(factor.flatten()).expand(site.shape))[:, :1]
                hessian = hessian * of_inputs * of_inputs.mT
            matrices = layer.matrices(weight).nan_to_num(0, 0, 0)
        clip = key[-1] == quantizer.only("both").key
        return functools.partial(_rounded, (matrices, hessian, scale, zero_point), quantizer.dtype, clip)

    def _finished(self, site: Site, fitted: Fitted) -> Fit:
        key = self._codes_key(site, fitted)
        fit = Fit(None if key is None else self._codes[key], None)
        if not fitted.correct_bias:
            return fit
        layer, factors = self.inputs.layers[site], self.rescaling.factors(fitted.rescales, site.port)
        weight = self._simulator.weights.tensor(site)
        quantized = replace(fitted, source=fit)(scaled(weight, factors)).float()
        error = layer.matrices(scaled(quantized, [1 / factor for factor in factors]) - weight).nan_to_num(0, 0, 0)
        mean = torch.from_numpy(self.inputs.moments(site).mean).to(error)
        return fit._replace(bias_error=(error @ mean[:, :, None]).flatten())


def _rounded(tensors: tuple[Tensor, Tensor, Tensor, Tensor], dtype: DType, clip: bool, _: object) -> Job[Tensor]:
    return stepwise(gptq_codes(*tensors, dtype, clip=clip), lambda: measuring(tensors[0].device))


def _compact(codes: Tensor) -> Tensor:
    return next((small for dtype in _CODE_TYPES if torch.equal((small := codes.to(dtype)).float(), codes)), codes)
