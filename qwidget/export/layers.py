"""The one description of a quantized model that every export reads, and how an export refuses a part of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.backends.layout import Op, Site
from qwidget.errors import QwidgetError
from qwidget.graph import kinds
from qwidget.graph.environment import measuring
from qwidget.graph.replay import replay
from qwidget.graph.tape import Tap
from qwidget.numerics.quantizer import Encoded, Quantizer
from qwidget.recipes.plan import Plan
from qwidget.simulation.simulator import Simulator

_NAMED = 5


class QuantizedLayer(NamedTuple):
    """A weight site as it is deployed. None stands for float."""

    weight: Tensor  # before quantization, with its batch norm folded in
    quantizer: Quantizer | None
    bias: Tensor | None  # of a conv or linear layer, unless it has none or computes it from the batch
    input_quantizer: Quantizer | None

    def encode(self) -> Encoded:
        """The weight's codes, scales and zero points."""
        assert self.quantizer is not None
        return self.quantizer.encode(self.weight)


@dataclass(frozen=True)
class Deployment:
    """Exports take every tensor and quantizer from here, so each of them writes what was simulated."""

    layers: Mapping[Site, QuantizedLayer]  # by weight site
    quantizers: Mapping[Site, Quantizer]  # of the sites that are not float
    constants: Mapping[Tap, Tensor]  # operands to use in place of the model's own, such as a folded bias
    folded: frozenset[str]  # the keys of calls that are left out, since a layer has absorbed them

    def require(self, format_name: str, objection: Callable[[Site, Quantizer], str | None]) -> None:
        """Refuse the sites that a format cannot hold. An objection says why, and what would fit."""
        if found := self.objections(objection):
            raise QwidgetError(f"{format_name} cannot hold " + "\nNor can it hold ".join(found))

    def objections(self, objection: Callable[[Site, Quantizer], str | None]) -> list[str]:
        """Each different objection, after the sites that it applies to."""
        sites: dict[str, list[str]] = {}
        for site, quantizer in self.quantizers.items():
            if reason := objection(site, quantizer):
                sites.setdefault(reason, []).append(f"the {site.stub} of {site.name}")
        return [f"{listed(names)}: {reason}" for reason, names in sites.items()]


def listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def describe(simulator: Simulator, plan: Plan) -> Deployment:
    quantizers, layout = plan.setting.quantizers, plan.layout
    layers: dict[Site, QuantizedLayer] = {}
    constants: dict[Tap, Tensor] = {}
    folded = {site.folds for site in layout.sites if site.folds}
    with measuring(simulator.float_model.device):
        for site in (site for site in layout.sites if site.is_weight):
            weight, bias = simulator.weights.layer(site)
            if site in quantizers:
                _, bias = simulator.weights.quantized(site, quantizers[site], keep=False)
            if bias is None:
                bias = _own_bias(simulator, site.tap.key)
            if site.folds is None and (steps := _trained_fold(simulator, site.op)):
                folded.update(steps.keys)
                bias = steps.shift if bias is None else bias + steps.shift
            if bias is not None:
                constants[Tap(site.tap.key, 2, False)] = bias
            factors = (each for product in site.op.products[:1] for each in (product.left, product.right))
            source = next((quantizers.get(layout.by_id[each]) for each in factors if each and each != site.id), None)
            layers[site] = QuantizedLayer(weight, quantizers.get(site), bias, source)
    return Deployment(layers, quantizers, constants, frozenset(folded))


def _own_bias(simulator: Simulator, key: str) -> Tensor | None:
    tape, node = simulator.graph.find(key)
    if node.call.op_type not in kinds.AFFINE or len(node.inputs) < 3 or node.inputs[2] in tape.activations:
        return None
    held = tape.constants.get(slot := node.inputs[2])
    return held.frozen if held else replay(tape, {}, want=[slot])[slot]


class _Steps(NamedTuple):
    keys: tuple[str, ...]
    shift: Tensor


def _trained_fold(simulator: Simulator, op: Op) -> _Steps | None:
    """After quantization-aware training the weight holds the norm's factor, so the steps after it only add a bias."""
    tape, layer = simulator.graph.find(op.keys[0])
    steps = [simulator.graph.find(key)[1] for key in op.keys[1:]]
    types = tuple(node.call.op_type for node in steps)
    count = next((len(chain) for chain in kinds.UNFOLDINGS if types[: len(chain)] == chain), 0)
    is_layer = op.op_type in kinds.AFFINE and count > 0
    if not is_layer or not all(tape.activations.isdisjoint(node.inputs[1:]) for node in (layer, *steps)):
        return None
    first, last = layer.outputs[0], steps[count - 1].outputs[0]
    zeros = torch.zeros(tape.values[first].shape, dtype=tape.values[first].dtype, device=simulator.float_model.device)
    at_zero, at_one = (replay(tape, {first: zeros + x}, want=[last])[last] for x in (0, 1))
    if not at_zero.numel() or not torch.allclose(at_one, at_zero + 1, atol=1e-5):
        return None
    return _Steps(op.keys[1 : count + 1], at_zero.transpose(0, 1).flatten(1)[:, 0])
