"""Experts that transformers holds in stacks, and a checkpoint one by one, with the gate apart from the up layer."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qwidget.model.experts import is_stack
from qwidget.model.float_model import FloatModel
from qwidget.numerics.codes import Codes
from qwidget.numerics.stored import Stored
from qwidget.sites.given.checkpoints.layers import Layer, Weight, unsupported

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def parts_of_stacks(float_model: FloatModel) -> dict[str, dict[str, Tensor]]:
    """For the path of each expert's layer, the weights that it has in a checkpoint, as views of the stack."""
    found = {}
    for module, path in float_model.modules.items():
        if is_stack(module) and module.is_concatenated and not module.is_transposed:
            for name, stack in module.named_parameters(recurse=False):
                for expert, weight in enumerate(float_model.frozen(stack) if name in _PARTS else ()):
                    pairs = zip(_PARTS[name], weight.chunk(len(_PARTS[name])), strict=True)
                    found[f"{path}.{expert}.{name}"] = {f"{path}.{expert}.{part}.weight": x for part, x in pairs}
    return found


def stack_of(layer: str) -> str:
    """The name of the parameter that holds this expert's layer."""
    path, _, name = layer.rsplit(".", 2)
    return f"{path}.{name}"


def joined(layers: Sequence[Layer]) -> Layer:
    """One layer with the rows of all."""
    first = layers[0]
    if len({_kind(layer) for layer in layers}) > 1:
        raise unsupported("an expert whose gate and up layers differ in their scheme, input scale or order of groups")
    weights = [layer.weight for layer in layers if layer.weight is not None]
    if len(weights) < 2:
        return first
    scheme, like, (rows, width) = weights[0].scheme, weights[0].stored, weights[0].shape
    if rows % scheme.tile_rows:
        raise unsupported(f"an expert whose {rows} rows do not fill tiles of {scheme.tile_rows}")
    if scheme.granularity == "tensor":  # each half has a scale of its own
        scheme = replace(scheme, granularity="channel")
    shape = rows // scheme.tile_rows, like.scale.shape[1]
    parts = [weight.stored for weight in weights]
    is_shared = len({part.global_scale for part in parts}) == 1
    scales = [part.scale if is_shared else part.scale.float() / part.global_scale for part in parts]
    stored = Stored.of(
        like.dtype,
        Codes.of(torch.cat([part.codes.values() for part in parts if part.codes is not None])),
        torch.cat([scale.expand(shape) for scale in scales]),
        torch.cat([part.zero_point.float().expand(shape) for part in parts]),
        group_size=like.group_size,
        tile_rows=like.tile_rows,
        groups=like.groups,
        global_scale=like.global_scale if is_shared else 1.0,
    )
    return first._replace(weight=Weight(scheme, stored, (rows * len(weights), width)))


def _kind(layer: Layer) -> object:
    weight, source = layer.weight, layer.input
    groups = None if weight is None or weight.stored.groups is None else tuple(weight.stored.groups.tolist())
    return weight and weight.scheme, groups, source and (source.scheme, source.quantizer and source.quantizer.key)
