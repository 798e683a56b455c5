"""What a portable file cannot hold, and what the documentation of two NPU compilers rules out."""

import functools

from qwidget.export.layers import Deployment, listed
from qwidget.export.onnx.hazards import meets_non_finite
from qwidget.export.onnx.schemes import is_narrow, storage, stored_codes
from qwidget.numerics.blocks import Blocks
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

_TENSORRT_BLOCKS = (64, 128)
_QNN_PRODUCTS = {("UINT8", "UINT8"), ("UINT8", "UINT16"), ("UINT16", "UINT8")}


def needs_another_op(plan: Plan, site: Site, quantizer: Quantizer) -> str | None:
    """Why a quantizer alone would not compute this site, and what would fit."""
    if site.is_weight:
        is_grouped = isinstance(quantizer, Blocks) and quantizer.scheme.group_size is not None
        if is_grouped and site.op.op_type in kinds.AFFINE and len(site.shape) > 2:
            return "the groups of a conv need a Reshape. What fits is group_size=False."
    elif quantizer.dtype.scaled and meets_non_finite(plan, site):
        return "its infinities or NaN need a Where to pass the quantizer. What fits is fp32 there, or a finite mask."
    elif isinstance(quantizer, Grid) and is_narrow(quantizer):
        fit = f"q{storage(quantizer.dtype).name.lower()}"
        low, high = stored_codes(quantizer.dtype)
        return (
            f"the codes {quantizer.qmin:g} to {quantizer.qmax:g} need a Clip. "
            f"What fits is {fit} with all of its codes, {low:g} to {high:g}."
        )
    return None


def caveats(plan: Plan, deployment: Deployment) -> list[str]:
    found = [f"TensorRT rules out {each}" for each in deployment.objections(functools.partial(_tensorrt, deployment))]
    found += [f"QNN rules out {each}" for each in deployment.objections(_qnn)]
    if products := _qnn_products(plan, deployment):
        found.append(
            f"QNN rules out the factors of {listed(products)}: its NPU's MatMul takes quint8 with quint8 or quint16."
        )
    return found


def _tensorrt(deployment: Deployment, site: Site, quantizer: Quantizer) -> str | None:
    dtype = quantizer.dtype
    if not dtype.scaled:
        return None
    if not site.is_weight and not isinstance(quantizer, Grid):
        return "it has no DynamicQuantizeLinear. Use dynamic=False."
    if dtype.bits > 8:
        return "it has no int16. Use qint8, fp16 or fp32."
    zero_point = quantizer.zero_point if isinstance(quantizer, Grid) else deployment.layers[site].encode().zero_point
    if dtype.qmin >= 0 or zero_point.any():
        return "it takes signed codes with a zero point of 0 only. Use qint8 with symmetric=True."
    if not site.is_weight and dtype.bits <= 4:
        return "its int4 is for weights only. Use qint8."
    group_size = quantizer.scheme.group_size if isinstance(quantizer, Blocks) else None
    if dtype.bits <= 4 and group_size not in _TENSORRT_BLOCKS:
        return "it takes int4 only in blocks of 64 or 128. Use group_size=64 or 128, or qint8."
    if not site.is_weight and isinstance(quantizer, Grid) and quantizer.axis is not None:
        return "its scales per channel are for weights only. Use per_channel=False."
    return None


def _qnn(site: Site, quantizer: Quantizer) -> str | None:
    if not site.is_weight and not isinstance(quantizer, Grid):
        return "it has no dynamic ranges, and skips such a quantizer or leaves it to the CPU. Use dynamic=False."
    return None


def _qnn_products(plan: Plan, deployment: Deployment) -> list[str]:
    """Products of two quantized activations. One with a weight becomes a fully connected layer, with more types."""
    found = []
    for op in (op for op in plan.layout.ops if op.op_type in kinds.MATMULS and op.products):
        sites = [plan.layout.by_id[each] for each in (op.products[0].left, op.products[0].right) if each]
        dtypes = [deployment.quantizers[site].dtype for site in sites if site in deployment.quantizers]
        types = tuple(storage(dtype).name for dtype in dtypes if dtype.scaled)
        if len(types) == 2 and not any(site.is_weight for site in sites) and types not in _QNN_PRODUCTS:
            found.append(op.name)
    return found
