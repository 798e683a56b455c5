"""The float tensors of a checkpoint: the frozen ones, under whatever the deployment puts in their place."""

import functools

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.layers import Deployment
from qwidget.export.pretrained.modules import FORMAT
from qwidget.model.experts import STACKED_EXPERT
from qwidget.ops import kinds
from qwidget.simulation.running.simulator import Simulator
from qwidget.tape.replay import replay
from qwidget.tape.tape import Tape


def float_state(simulator: Simulator, deployment: Deployment) -> dict[str, Tensor]:
    """The model's state dict on the CPU. Tied parameters stay one tensor."""
    float_model = simulator.float_model
    with float_model.borrowed(lambda _, forward: functools.partial(forward)):  # as it was when the analysis began
        own = float_model.root.state_dict(keep_vars=True)
    changed = _changed_parameters(simulator, deployment)
    tensors: dict[int, Tensor] = {}
    for tensor in own.values():
        if id(tensor) not in tensors:
            held = float_model.constants.get(id(tensor))
            frozen = tensor if held is None else changed.get(held.name, held.frozen).to(held.frozen.dtype)
            tensors[id(tensor)] = frozen.detach().cpu()
    return {name: tensors[id(tensor)] for name, tensor in own.items()}


def _changed_parameters(simulator: Simulator, deployment: Deployment) -> dict[str, Tensor]:
    """By name: the operands, and the weights of float layers, that are not the model's own."""
    floats = {site.port: layer.weight for site, layer in deployment.layers.items() if layer.quantizer is None}
    unfolded = {site.port.key for site in deployment.layers if site.folds}  # their batch norms stay modules
    changed = {}
    for port, tensor in {**floats, **deployment.constants}.items():
        if port.key in unfolded:
            continue
        tape, node = simulator.graph.find(port.key)
        slot = node.inputs[port.position] if port.position < len(node.inputs) else None
        if slot is not None and slot in tape.constants:
            changed[tape.constants[slot].name] = tensor
        elif slot is not None and torch.equal(tensor, replay(tape, {}, want=[slot])[slot]):
            continue
        elif slot is not None and (source := _viewed(tape, slot)) is not None:
            name = tape.constants[source].name  # a write to the same view of a copy puts the operand in place
            if name not in changed:
                changed[name] = tape.constants[source].frozen.clone()
            replay(tape, {source: changed[name]}, want=[slot])[slot].copy_(tensor)
        else:
            lacks = "it has no bias" if slot is None else "the model computes that operand, and does not store it"
            name = simulator.graph.names.get(port.key, node.scope.path)
            raise QwidgetError(f"{FORMAT} cannot hold the repair that changes {name}: {lacks}. Turn that repair off.")
    return changed


def _viewed(tape: Tape, slot: int) -> int | None:
    """The stored tensor of which this is a transpose, or an expert's part."""
    while slot in tape.producer:
        step = tape.nodes[tape.producer[slot]]
        if step.call.op_type not in kinds.PERMUTATIONS and STACKED_EXPERT not in step.scope.classes:
            return None
        slot = step.inputs[0]
    return slot if slot in tape.constants else None
