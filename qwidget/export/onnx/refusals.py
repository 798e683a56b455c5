"""What cannot leave as an ONNX file. It is told from the plan alone, so the dashboard can say it beforehand."""

from qwidget.export.layers import by_reason, is_onnx_model, outline
from qwidget.numerics.dtypes import QUINT8
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

STATE = (
    "The model keeps state between calls, and an ONNX file cannot: each of its runs would be a first call. "
    "Make the state an input and an output of the model, or reset it in forward= if the batches are independent."
)
_MOVED = "the tool that quantized the model moved factors into it. Use export_pretrained."
DYNAMIC = Scheme(QUINT8, symmetric=False, granularity="tensor", dynamic=True)


def refused_schemes(plan: Plan) -> list[str]:
    if stack := next((op.siblings for op in plan.layout.ops if op.is_stacked_expert), None):
        return [f"ONNX cannot express how {stack} routes tokens to its experts. Use export_pretrained."]
    reasons = [(site, _objection(site, scheme)) for site, scheme in outline(plan).schemes.items()]
    reasons += [(site, _MOVED) for site in plan.layout.sites if site.is_moved and not is_onnx_model(plan)]
    return [f"ONNX cannot hold {each}" for each in by_reason(reasons)]


def _objection(site: Site, scheme: Scheme) -> str | None:
    """Why opset 21 has no form for this site, and what would fit."""
    dtype = scheme.dtype
    if site.cache:
        return "the operators of opset 21 keep no key-value cache. What fits is fp32, or export_pretrained."
    if dtype.block is not None:
        element = "fp8" if dtype.bits == 8 else "qint4"
        fit = f"{element} with group_size={scheme.group_size}" if site.is_weight else "qint8 or fp8"
        return f"opset 21 has no {dtype.name}. What fits is {fit}."
    if scheme.tile_rows > 1:
        return "its blocks run along one axis, and these are tiles. What fits is per_channel=True."
    if site.is_weight or not dtype.scaled or scheme == DYNAMIC or not (scheme.dynamic or scheme.group_size):
        return None
    return (
        f"DynamicQuantizeLinear has no form for {scheme}. What fits is dtype='quint8' with symmetric=False "
        "and dynamic='tensor', as in the onnxruntime_dynamic backend, or a calibrated range with dynamic=False."
    )
