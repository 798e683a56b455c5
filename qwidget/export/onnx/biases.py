"""Biases in an exported graph: those that absorb a batch norm, and those that a runtime would spoil."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwidget.backends.layout import Op, Site
from qwidget.graph import kinds
from qwidget.graph.replay import replay
from qwidget.recipes.plan import Plan
from qwidget.simulation.simulator import Simulator


class Fold(NamedTuple):
    """A layer runs with `bias`, and the calls under `keys` are left out."""

    keys: tuple[str, ...]
    bias: Tensor


def folds(simulator: Simulator) -> dict[str, Fold]:
    """By the key of the layer."""
    found = {}
    for site in simulator.layout.sites:
        if site.folds and (bias := simulator.weights.layer(site).folded_bias) is not None:
            found[site.tap.key] = Fold((site.folds,), bias)
    for op in simulator.layout.ops:
        if op.op_type in kinds.AFFINE and op.keys[0] not in found and (fold := _trained_fold(simulator, op)):
            found[op.keys[0]] = fold
    return found


def _trained_fold(simulator: Simulator, op: Op) -> Fold | None:
    """After quantization-aware training the weight holds the norm's factor, so the steps after it only add a bias."""
    tape, layer = simulator.graph.find(op.keys[0])
    steps = [simulator.graph.find(key)[1] for key in op.keys[1:]]
    types = tuple(node.call.op_type for node in steps)
    count = next((len(chain) for chain in kinds.UNFOLDINGS if types[: len(chain)] == chain), 0)
    if not count or not all(tape.activations.isdisjoint(node.inputs[1:]) for node in (layer, *steps)):
        return None
    first, last = layer.outputs[0], steps[count - 1].outputs[0]
    zeros = torch.zeros(tape.values[first].shape, dtype=tape.values[first].dtype, device=simulator.float_model.device)
    at_zero, at_one = (replay(tape, {first: zeros + x}, want=[last])[last] for x in (0, 1))
    if not at_zero.numel() or not torch.allclose(at_one, at_zero + 1, atol=1e-5):
        return None
    bias, own = at_zero.transpose(0, 1).flatten(1)[:, 0], _own_bias(simulator, op.keys[0])
    return Fold(op.keys[1 : count + 1], bias if own is None else bias + own)


def runtime_would_spoil(simulator: Simulator, plan: Plan, op: Op, folded: dict[str, Fold]) -> bool:
    """Whether ONNX Runtime would change this layer if it saw a quantizer right after it.

    It then quantizes a float weight, and rounds the bias to an int32 in steps of input scale x weight scale, which
    16-bit scales overflow. An 8-bit layer is left to it, since an integer kernel has no other way.
    """
    if op.op_type not in kinds.GEMMS or not op.products or op.products[0].left is None:
        return False
    weight: Site | None = next((site for site in plan.layout.sites_of[op] if site.is_weight), None)
    source = plan.grid(plan.layout.by_id[op.products[0].left])
    if source is None or not source.dtype.scaled:
        return False
    if weight is None:
        return op.op_type in kinds.AFFINE
    grid = plan.grid(weight)
    if grid is None or not grid.dtype.is_integer or not source.dtype.is_integer or source.axis is not None:
        return True
    if max(grid.dtype.bits, source.dtype.bits) <= 8:
        return False
    bias = folded[op.keys[0]].bias if op.keys[0] in folded else _own_bias(simulator, op.keys[0])
    if bias is None:
        return op.op_type not in kinds.AFFINE
    steps = float(source.scale) * np.resize(grid.scale.astype(np.float64), bias.numel())
    return bool((bias.abs().double().cpu().numpy().reshape(-1) >= 2**31 * steps).any())


def _own_bias(simulator: Simulator, key: str) -> Tensor | None:
    tape, node = simulator.graph.find(key)
    if node.call.op_type not in kinds.AFFINE or len(node.inputs) < 3 or node.inputs[2] in tape.activations:
        return None
    return replay(tape, {}, want=[node.inputs[2]])[node.inputs[2]]
