"""Factors that another tool moved between a layer's input and its weight, as SmoothQuant does.

The float graph lacks them. So the export multiplies each such tensor by its factor before its quantizer, and divides
it again afterwards, except where a layer's two factors cancel.
"""

import torch
from torch import Tensor

from qwidget.export.layers import outline
from qwidget.numerics.transforms import Scaling
from qwidget.ops import kinds
from qwidget.recipes.fits import MOVED
from qwidget.recipes.plan import Plan
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Port


def moved_factors(plan: Plan) -> dict[Port, Tensor]:
    moved = plan.fits.transforms.get(MOVED, {})
    return {port: each.factor for port, each in moved.items() if isinstance(each, Scaling)}


def cancelling_layers(tapes: Graph, plan: Plan, factors: dict[Port, Tensor]) -> set[str]:
    """The keys of the layers that give the float model's result on an input and a weight with these factors."""
    found = set()
    for weight, source in outline(plan).layers:
        if source is None or not {weight.port, source.port} <= factors.keys() or weight.op.op_type not in kinds.AFFINE:
            continue
        tape, node = tapes.find(weight.port.key)
        if tape.slot(source.port) == node.inputs[0]:
            generator = torch.Generator().manual_seed(0)
            x, w, *rest = (torch.rand(tape.values[slot].shape, generator=generator) for slot in node.inputs)
            both = x * factors[source.port].cpu().float(), w * factors[weight.port].cpu().float()
            if torch.allclose(node.call.run([*both, *rest]), node.call.run([x, w, *rest]), rtol=1e-4):
                found.add(weight.port.key)
    return found
