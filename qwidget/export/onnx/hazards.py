"""What ONNX Runtime's optimizer would make of a site: an integer kernel, or other values than the recipe's."""

import dataclasses

import numpy as np

from qwidget.export.layers import Deployment, QuantizedLayer
from qwidget.export.onnx.schemes import BYTES, ISOLATED, storage, stored_codes
from qwidget.numerics.grid import Grid
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site


def meets_non_finite(plan: Plan, site: Site) -> bool:
    """The simulation passes infinities and NaN through, as a mask needs; QuantizeLinear would not."""
    return bool(site.observes and plan.factory.calibration.statistics(site).non_finite)


class Hazards:
    def __init__(self, plan: Plan, deployment: Deployment, fenced: frozenset[Site]) -> None:
        self._plan, self._deployment, self._fenced = plan, deployment, fenced

    def is_isolated(self, site: Site) -> bool:
        """Whether an activation's quantizer needs a fence on both sides."""
        return site in self._fenced or storage(self._deployment.quantizers[site].dtype) in ISOLATED

    def byte_grid(self, site: Site) -> Grid | None:
        """For a static activation that integer kernels take, its grid with all 256 codes."""
        grid = self._deployment.quantizers.get(site)
        if site.is_weight or not isinstance(grid, Grid) or not self._has_byte_codes(site):
            return None
        qmin, qmax = stored_codes(grid.dtype)
        return dataclasses.replace(grid, qmin=qmin, qmax=qmax)

    def rounds_the_input(self, weight: Site) -> bool:
        """Whether a matrix product with this weight would become MatMulNBits, which rounds its input to 8 bits."""
        quantizer, source = self._deployment.quantizers.get(weight), self._input_of(weight)
        if quantizer is None or not quantizer.dtype.is_integer or quantizer.dtype.bits > 8:
            return False
        return source is None or not self._has_byte_codes(source)

    def stays_signed(self, weight: Site) -> bool:
        """Another tool's int8 codes are kept bit for bit, unless a kernel could saturate on them."""
        if not self._plan.is_given(weight) or weight not in self._deployment.quantizers:
            return False
        return self.rounds_the_input(weight) or float(self._deployment.layers[weight].encode().codes.abs().max()) <= 64

    def would_be_spoilt(self, site: Site) -> bool:
        """Whether ONNX Runtime would change the site's layer if it saw a quantizer right after it.

        It then quantizes a float weight, and rounds the bias to an int32 in steps of input scale x weight scale,
        which 16-bit scales overflow. An 8-bit layer is left to it, since an integer kernel has no other way.
        """
        op, left = site.op, self._input_of(site)
        source = left and self._deployment.quantizers.get(left)
        if not site.port.is_result or op.op_type not in kinds.GEMMS or source is None or not source.dtype.scaled:
            return False
        layer = next((self._deployment.layers[each] for each in self._plan.layout.sites_of[op] if each.is_weight), None)
        if layer is None:
            return op.op_type in kinds.AFFINE
        weights = layer.quantizer
        is_per_channel = isinstance(source, Grid) and source.axis is not None
        if weights is None or not weights.dtype.is_integer or not source.dtype.is_integer or is_per_channel:
            return True
        if op.op_type in kinds.CONVOLUTIONS and _has_several_zero_points(layer):  # QLinearConv raises as it runs
            return True
        if max(weights.dtype.bits, source.dtype.bits) <= 8:
            return False
        if layer.bias is None:
            return op.op_type not in kinds.AFFINE
        if not isinstance(source, Grid):
            return True
        steps = float(source.scale) * np.resize(layer.encode().scale.cpu().double().numpy(), layer.bias.numel())
        return bool((layer.bias.abs().cpu().double().numpy().reshape(-1) >= 2**31 * steps).any())

    def _input_of(self, site: Site) -> Site | None:
        left = site.op.products[0].left if site.op.products else None
        return left and self._plan.layout.by_id[left]

    def _has_byte_codes(self, site: Site) -> bool:
        """Whether the site is of the one kind that integer kernels take."""
        quantizer = self._deployment.quantizers.get(site)
        if quantizer is None or site in self._fenced or (isinstance(quantizer, Grid) and quantizer.axis is not None):
            return False
        return storage(quantizer.dtype) in BYTES and not meets_non_finite(self._plan, site)


def _has_several_zero_points(layer: QuantizedLayer) -> bool:
    zero_point = layer.quantizer.zero_point if isinstance(layer.quantizer, Grid) else layer.encode().zero_point
    return bool(zero_point.min() != zero_point.max())
