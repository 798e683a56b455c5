"""The interceptor that applies a setting. Replay and the real model share it, so they cannot disagree."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.stored import Stored
from qwidget.ops import kinds
from qwidget.recipes.setting import Setting
from qwidget.simulation.running.weights import Layer, Weights
from qwidget.sites.layout import Site
from qwidget.tape.tape import Call, map_arguments


class Injector:
    """With `passing`, quantized weights live only as long as the injector, and stay out of the cache."""

    def __init__(self, weights: Weights, setting: Setting, *, passing: bool = False) -> None:
        self.setting = setting
        self.indices: Mapping[str, Tensor] = {}  # the float run's, for the calls that are to reuse them
        self._weights = weights
        self._own: dict[Site, Layer] | None = {} if passing else None
        self._folded = {site.folds for site in setting.quantizers}
        self._at: dict[str, list[tuple[Site, Quantizer]]] = {}
        for site, quantizer in sorted(setting.quantizers.items(), key=lambda each: each[0].cache is not None):
            self._at.setdefault(site.port.key, []).append((site, quantizer))

    def __call__(self, call: Call, operands: list[Tensor]) -> Any:
        sites = self._at.get(call.key, ())
        if call.key in self._folded:
            result = operands[0]
        elif call.key in self.indices:
            result = _with_indices(call, operands, self.indices[call.key])
        else:
            result = self._run(call, operands, sites) if sites else call.run(operands)
        for site, quantizer in sites:
            if site.port.is_result:
                result = _with_quantized(result, site.port.position, quantizer)
        return result

    def layer(self, site: Site) -> Layer:
        quantizer = self.setting.quantizers[site]
        if self._own is None:
            return self._weights.quantized(site, quantizer, keep=True)
        if site not in self._own:
            self._own[site] = self._weights.quantized(site, quantizer, keep=False)
        return self._own[site]

    def _run(self, call: Call, operands: list[Tensor], sites: Any) -> Any:
        bias = None
        for site, quantizer in sites:
            if site.port.is_result:
                continue
            if not site.is_weight:
                operands[site.port.position] = _quantize(quantizer, operands[site.port.position])
            elif (for_rows := _for_looked_up_rows(call, operands, quantizer)) is not None:
                rows = call.run(operands)
                return for_rows(rows.reshape(-1, rows.shape[-1])).view(rows.shape)
            elif operands[site.port.position].shape != site.shape:  # it is spread over a batch of another size
                without_codes = quantizer.stretched(0) if isinstance(quantizer, Stored) else quantizer
                operands[site.port.position] = without_codes(operands[site.port.position])
            else:
                operands[site.port.position], bias = self.layer(site)
        if bias is None:
            return call.run(operands)
        args, kwargs = call.fill(operands)
        position = kinds.bias_position(call.op_type) or 0
        return call.func(*args[:position], bias, *args[position + 1 :], **kwargs)


def looks_up_rows(call: Call) -> bool:
    return call.func is F.embedding and call.argument(3, "max_norm") is None


def _with_quantized(result: Any, position: int, quantizer: Quantizer) -> Any:
    positions = itertools.count()
    return map_arguments(result, Tensor, lambda x: _quantize(quantizer if next(positions) == position else None, x))


def _quantize(quantizer: Quantizer | None, x: Tensor) -> Tensor:
    if quantizer is None or not x.is_floating_point():
        return x
    if (
        isinstance(quantizer, Grid)
        and quantizer.axis is not None
        and quantizer.scale.size not in (1, x.shape[quantizer.axis])
    ):
        raise QwidgetError(
            f"A site has scales for {quantizer.scale.size} channels on axis {quantizer.axis}, but this batch gives it "
            f"the shape {tuple(x.shape)}. Configure it with per_channel=False."
        )
    if x.requires_grad and torch.is_grad_enabled():  # the model takes gradients itself; they pass straight through
        return quantizer(x.detach()) + (x - x.detach()).nan_to_num()
    return quantizer(x)


def _for_looked_up_rows(call: Call, operands: list[Tensor], quantizer: Quantizer) -> Quantizer | None:
    """Quantizing the few rows that are looked up gives the same bits as quantizing the whole table."""
    return quantizer.for_rows(operands[0].reshape(-1)) if looks_up_rows(call) else None


def _with_indices(call: Call, operands: list[Tensor], indices: Tensor) -> Any:
    result = call.run(operands)
    if isinstance(result, Tensor):
        return indices.clone() if result.shape == indices.shape else result
    if result[1].shape != indices.shape:
        return result
    x, dim = operands[0], kinds.ordering_dim(call)
    values = torch.gather(x, dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim))
    return type(result)((values.view(indices.shape), indices.clone()))
