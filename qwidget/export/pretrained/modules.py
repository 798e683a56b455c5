"""From sites to the modules of a transformers model, which are what a checkpoint quantizes."""

from typing import NamedTuple

import torch
from torch import nn

from qwidget.export.layers import Deployment, QuantizedLayer
from qwidget.model.float_model import FloatModel
from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.partners import operands
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Layout, Site

FORMAT = "A compressed-tensors checkpoint"


class LayerCall(NamedTuple):
    """The sites of one call of a linear layer or an embedding."""

    weight: Site
    source: Site | None


class QuantizedModule(NamedTuple):
    """A linear layer, an embedding, or a layer of a stacked expert. A scheme of None stands for float."""

    site: Site  # of its weight
    layer: QuantizedLayer
    weights: Scheme | None
    inputs: Scheme | None


def layer_calls(float_model: FloatModel, layout: Layout) -> dict[str, list[LayerCall]]:
    """The calls of each module that a checkpoint can quantize, by its path."""
    paths = {path for module, path in float_model.modules.items() if isinstance(module, nn.Linear | nn.Embedding)}
    # By name, since the model may have been given new parameters since.
    shapes = {held.name: held.frozen.shape for held in float_model.constants.values() if held.name.endswith("weight")}
    calls: dict[str, list[LayerCall]] = {}
    for site in layout.sites:
        is_own = site.op.module in paths and site.tie in shapes and shapes[site.tie][1:] == (site.width,)
        if is_own or (site.is_weight and site.op.is_stacked_expert):
            calls.setdefault(site.op.module, []).append(LayerCall(site, operands(layout, site.op)[1]))
    return calls


def stored_scheme(float_model: FloatModel, plan: Plan, site: Site | None) -> Scheme | None:
    """None where the site stays in the model's own dtype."""
    if site is None or plan.dtype(site).cast in (torch.float32, float_model.float_dtype):
        return None
    return plan.scheme(site)


def quantized_modules(float_model: FloatModel, plan: Plan, deployment: Deployment) -> dict[str, QuantizedModule]:
    """By path, for a plan that `refusals` has passed."""

    def objection(site: Site, quantizer: Quantizer) -> str | None:
        if isinstance(quantizer, Borrowed) and not _can_stand_in(site, plan.scheme(site), deployment):
            return "it runs torchao's own arithmetic. What fits is an integer dtype with observer='minmax'."
        return None

    deployment.require(FORMAT, objection)
    modules = {}
    for path, (call, *_) in layer_calls(float_model, plan.layout).items():
        weights, inputs = (stored_scheme(float_model, plan, site) for site in call)
        if weights or inputs:
            modules[path] = QuantizedModule(call.weight, deployment.layers[call.weight], weights, inputs)
    return modules


def _can_stand_in(site: Site, scheme: Scheme, deployment: Deployment) -> bool:
    """Whether codes, scales and whole zero points describe what torchao does."""
    if scheme.dtype.block or not site.is_weight:
        return not scheme.dtype.block
    zero_point, dtype = deployment.layers[site].encode().zero_point, scheme.dtype
    return not zero_point.is_floating_point() and torch.equal(zero_point, zero_point.clamp(dtype.qmin, dtype.qmax))
