"""The one description of a quantized model that every export reads, and how an export refuses a part of it.

An `Outline` has the schemes and needs no model. A `Deployment` has the tensors too.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.environment import measuring
from qwidget.numerics.dtypes import FP32
from qwidget.numerics.quantizer import Encoded, Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Op, Site
from qwidget.tape.replay import replay
from qwidget.tape.tape import Port

_NAMED = 5


class LayerSites(NamedTuple):
    """The sites around one weight."""

    weight: Site
    source: Site | None  # the one on whose grid the layer's input lies, which may be an earlier op's


class Outline(NamedTuple):
    schemes: Mapping[Site, Scheme]  # of the sites that are not float
    layers: list[LayerSites]


def outline(plan: Plan) -> Outline:
    layout, layers = plan.layout, []
    for site in (site for site in layout.sites if site.is_weight):
        factors = (each for product in site.op.products[:1] for each in (product.left, product.right))
        layers.append(
            LayerSites(site, next((layout.by_id[each] for each in factors if each and each != site.id), None))
        )
    return Outline({site: plan.scheme(site) for site in layout.sites if plan.dtype(site) != FP32}, layers)


def is_onnx_model(plan: Plan) -> bool:
    return any(op.is_onnx_node for op in plan.layout.ops)


class QuantizedLayer(NamedTuple):
    """A weight site as it is deployed. None stands for float."""

    weight: Tensor  # before quantization, with its batch norm and any rescaling folded in
    quantizer: Quantizer | None  # without its repairs
    bias: Tensor | None  # of a conv or linear layer, unless it has none or computes it from the batch
    input_quantizer: Quantizer | None
    rounding: Quantizer | None  # with them, which may give other codes

    def encode(self) -> Encoded:
        """The weight's codes, scales and zero points."""
        assert self.rounding is not None
        return self.rounding.encode(self.weight)


@dataclass(frozen=True)
class Deployment:
    """Exports take every tensor and quantizer from here, so each of them writes what was simulated."""

    layers: Mapping[Site, QuantizedLayer]  # by weight site
    quantizers: Mapping[Site, Quantizer]  # of the sites that are not float
    constants: Mapping[Port, Tensor]  # operands to use in place of the model's own, such as a folded bias
    folded: frozenset[str]  # the keys of calls that are left out, since a layer has absorbed them

    def require(self, format_name: str, objection: Callable[[Site, Quantizer], str | None]) -> None:
        """Refuse the sites that a format cannot hold. An objection says why, and what would fit."""
        refuse(f"{format_name} cannot hold", self.objections(objection))

    def objections(self, objection: Callable[[Site, Quantizer], str | None]) -> list[str]:
        return by_reason((site, objection(site, quantizer)) for site, quantizer in self.quantizers.items())


def by_reason(reasons: Iterable[tuple[Site, str | None]]) -> list[str]:
    """Each different reason, after the sites that it applies to."""
    sites: dict[str, dict[str, None]] = {}
    for site, reason in reasons:
        if reason:
            sites.setdefault(reason, {})[f"the {site.stub} of {site.name}"] = None
    return [f"{listed(list(names))}: {reason}" for reason, names in sites.items()]


def refuse(opening: str, objections: Iterable[str]) -> None:
    """Raise with a line for each objection, if there is any."""
    if lines := [f"{opening} {each}" for each in objections]:
        raise QwidgetError("\n".join(lines))


def listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def describe(simulator: Simulator, plan: Plan) -> Deployment:
    """The plan must be fitted. Its transforms are folded in here: only the simulation undoes them at each site."""
    simulated, layout = plan.setting.quantizers, plan.layout
    quantizers = {site: each.plain for site, each in simulated.items()}
    layers: dict[Site, QuantizedLayer] = {}
    folded = {site.folds for site in layout.sites if site.folds}
    with measuring(simulator.float_model.device):
        constants = _transformed_constants(simulator, plan)
        for site, source in outline(plan).layers:
            weight, bias = simulator.weights.tensor(site), simulator.weights.bias(site, simulated.get(site))
            if site.folds is None and (steps := _trained_fold(simulator, site.op)):
                folded.update(steps.keys)
                bias = steps.shift if bias is None else bias + steps.shift
            if bias is not None:
                port = Port(site.port.key, kinds.bias_position(site.op.op_type) or 0, False)
                bias = constants[port] = plan.as_deployed(port, bias)
            layers[site] = QuantizedLayer(
                plan.as_deployed(site.port, weight),
                quantizers.get(site),
                bias,
                quantizers.get(source) if source else None,
                simulated[site].deployed if site in simulated else None,
            )
    return Deployment(layers, quantizers, constants, frozenset(folded))


def _transformed_constants(simulator: Simulator, plan: Plan) -> dict[Port, Tensor]:
    """The gains and shifts of norms, and whatever else takes a factor and has no site."""
    weights, found = {site.port for site in plan.layout.sites if site.is_weight}, {}
    for port in plan.transforms.keys() - weights:
        tape, _ = simulator.graph.find(port.key)
        if (held := tape.constants.get(tape.slot(port))) is not None:  # type: ignore[arg-type]
            found[port] = plan.as_deployed(port, held.frozen)
    return found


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
