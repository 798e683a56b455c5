"""From sites to the modules of a transformers model, which are what a checkpoint quantizes."""

from typing import NamedTuple

import torch
from torch import nn

from qwidget.export.layers import Deployment, QuantizedLayer
from qwidget.export.pretrained import schemes
from qwidget.model.float_model import FloatModel
from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

FORMAT = "A compressed-tensors checkpoint"


class QuantizedModule(NamedTuple):
    """A linear layer or an embedding. A scheme of None stands for float."""

    site: Site  # of its weight
    layer: QuantizedLayer
    weights: Scheme | None
    inputs: Scheme | None


def quantized_modules(float_model: FloatModel, plan: Plan, deployment: Deployment) -> dict[str, QuantizedModule]:
    """By path. It refuses the sites that a checkpoint cannot hold."""
    layout = plan.layout
    modules = {path: module for module, path in float_model.modules.items()}
    calls: dict[str, list[QuantizedModule]] = {}
    homes: dict[Site, str] = {}

    def scheme_at(site: Site | None) -> Scheme | None:
        if site is None or site not in deployment.quantizers:
            return None
        scheme = plan.scheme(site)
        return None if scheme.dtype.cast == float_model.float_dtype else scheme

    for site, layer in deployment.layers.items():
        if _is_own_weight(float_model, modules.get(site.op.module), site):
            source = next((each for each in layout.sites_of[site.op] if each.stub == "input"), None)
            calls.setdefault(site.op.module, []).append(
                QuantizedModule(site, layer, scheme_at(site), scheme_at(source))
            )
            homes |= {each: site.op.module for each in (site, source) if each is not None}

    def objection(site: Site, quantizer: Quantizer) -> str | None:
        if (scheme := scheme_at(site)) is None:
            return None
        if site not in homes:
            return _homeless(site, modules.get(site.op.module))
        if site.folds:
            return "a batch norm is folded into it. What fits is fp32, or a backend with fusions=[]."
        keys = {each.layer.input_quantizer and each.layer.input_quantizer.key for each in calls[homes[site]]}
        if not site.is_weight and len(keys) > 1:
            return (
                "one module runs several times here, and its calls differ. "
                "What fits is dynamic='token' at each of them, or one dtype and range for all."
            )
        if isinstance(quantizer, Borrowed) and not _can_stand_in(site, scheme, deployment):
            return "it runs torchao's own arithmetic. What fits is an integer dtype with observer='minmax'."
        return schemes.objection(site, scheme, quantizer, float_model.float_dtype)

    deployment.require(FORMAT, objection)
    return {path: first for path, (first, *_) in calls.items() if first.weights or first.inputs}


def _is_own_weight(float_model: FloatModel, module: nn.Module | None, site: Site) -> bool:
    if not isinstance(module, nn.Linear | nn.Embedding):
        return False
    held = float_model.constants.get(id(module.weight))
    return held is not None and held.name == site.tie and held.frozen.shape[1] == site.width


def _homeless(site: Site, module: nn.Module | None) -> str:
    if site.stub == "output" or (not any(product.flops for product in site.op.products) and not site.is_weight):
        return (
            "it quantizes only the weights and inputs of layers. "
            "What fits is a backend such as w4a16, w8a8 or fp8_dynamic."
        )
    kind = "this is no module's own weight"
    if module is not None and not isinstance(module, nn.Linear | nn.Embedding):
        kind = f"this lies in a {type(module).__name__}"
    return f"it quantizes only nn.Linear and nn.Embedding modules, and {kind}. What fits is fp32."


def _can_stand_in(site: Site, scheme: Scheme, deployment: Deployment) -> bool:
    """Whether codes, scales and whole zero points describe what torchao does."""
    if scheme.dtype.block or not site.is_weight:
        return not scheme.dtype.block
    zero_point, dtype = deployment.layers[site].encode().zero_point, scheme.dtype
    return not zero_point.is_floating_point() and torch.equal(zero_point, zero_point.clamp(dtype.qmin, dtype.qmax))
