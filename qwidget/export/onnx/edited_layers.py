"""Placeholders for the weights, biases and gains of a user's graph. One that the recipe leaves as it is gets none."""

from collections.abc import Collection, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from qwidget.export.layers import Deployment
from qwidget.export.onnx.graph_copy import GraphCopy
from qwidget.export.onnx.lowered import CONSTANT, WEIGHT
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site
from qwidget.tape.onnx_names import as_at_port, file_tensors
from qwidget.tape.replay import replay
from qwidget.tape.tape import Port

_TAKES_A_BIAS = ("Conv", "ConvTranspose", "FusedConv")


def mark_layers(copy: GraphCopy, plan: Plan, deployment: Deployment, sized: Collection[Site]) -> None:
    transformed = plan.transforms
    by_tensor: dict[tuple[ir.Node, int], list[Site]] = {}
    unfolded = set()
    for site in (site for site in deployment.layers if site not in sized):
        is_changed = site in deployment.quantizers or site.port in transformed
        node, tensors = copy.node(site.port), file_tensors(copy.tapes, site.port)
        if node is not None and tensors and node not in copy.looped:
            by_tensor.setdefault((node, copy.position(node, site.port, tensors)), []).append(site)
        elif is_changed:
            raise copy.unreachable(f"the weight of {site.name}", site.port)
        if site.folds and is_changed:
            _leave_out(copy, Port(site.folds))
        elif site.folds:
            unfolded.add(site.port.key)
    for (node, position), sites in by_tensor.items():
        if any(site in deployment.quantizers or site.port in transformed for site in sites):
            node.replace_input_with(position, _weight(copy, deployment, node, sites))
    for port, values in deployment.constants.items():
        if port.key not in unfolded:
            _constant(copy, deployment, port, values)


def _leave_out(copy: GraphCopy, port: Port) -> None:
    """A batch norm that its layer has absorbed."""
    node = copy.node(port)
    assert node is not None
    assert node.graph is not None
    assert node.inputs[0] is not None
    ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[0], replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def _weight(copy: GraphCopy, deployment: Deployment, node: ir.Node, sites: Sequence[Site]) -> ir.Value:
    """One tensor of the file, from the weights that it holds. A recurrent layer has one for each direction."""
    parts = [copy.mark(WEIGHT, site.port, node, like=deployment.layers[site].weight) for site in sites]
    parts = [copy.restored(node, site.port, part) for site, part in zip(sites, parts, strict=True)]
    places, shape = zip(*(_places(copy, site.port) for site in sites), strict=True)
    whole = torch.arange(shape[0].numel()).view(shape[0])
    if len(sites) == 1 and torch.equal(places[0], whole):
        return parts[0]
    if len(sites) == 1 and whole.dim() == 2 and torch.equal(places[0], whole.T):
        return copy.op(node, "Transpose", parts, perm=[1, 0])
    rows = torch.cat(places)
    order = rows[:, 0].argsort() if rows.dim() == 2 else None
    if order is None or not torch.equal(rows[order].flatten(), whole.flatten()):
        raise copy.unreachable(f"the weight of {sites[0].name}", sites[0].port)
    gathered = copy.op(node, "Gather", [copy.op(node, "Concat", parts, axis=0), copy.literal(node, order)])
    return copy.op(node, "Reshape", [gathered, copy.literal(node, torch.tensor(whole.shape))])


def _constant(copy: GraphCopy, deployment: Deployment, port: Port, values: Tensor) -> None:
    """A bias, or the gain of a norm."""
    (tape, call), node = copy.tapes.find(port.key), copy.node(port)
    assert node is not None
    if port.position >= len(call.inputs):
        _add_bias(copy, node, port, values)
        return
    slot = call.inputs[port.position]
    # A Gemm gets an integer kernel only if its bias has one axis.
    is_flat = node.op_type == "Gemm" and any(site.port.key == port.key for site in deployment.quantizers)
    if torch.equal(values, replay(tape, {}, want=[slot])[slot]) and not (is_flat and slot not in tape.constants):
        return
    tensors = file_tensors(copy.tapes, port)
    places, shape = _places(copy, port) if tensors and node not in copy.looped else (None, torch.Size())
    if places is None or not torch.equal(places.flatten(), torch.arange(shape.numel())):
        raise copy.unreachable("a repair", port)
    arranged = copy.mark(CONSTANT, port, node, like=values if is_flat else values.view(shape))
    node.replace_input_with(copy.position(node, port, tensors), arranged)


def _add_bias(copy: GraphCopy, node: ir.Node, port: Port, values: Tensor) -> None:
    bias = copy.mark(CONSTANT, port, node, like=values)
    is_plain = node.attributes.get_float("alpha", 1.0) == 1 and not any(node.inputs[2:])
    if node.op_type in _TAKES_A_BIAS or (node.op_type in ("Gemm", "FusedGemm") and is_plain):
        node.resize_inputs(max(len(node.inputs), 3))
        node.replace_input_with(2, bias)
        node.attributes.pop("beta", None)
    elif node.op_type in ("MatMul", "Gemm") and node.attributes.get_float("alpha", 1.0) == 1:
        product = node.outputs[0]
        readers, add = list(product.uses()), copy.new_node("Add", [product, bias], like=product)
        node.append(add)
        for reader, position in readers:
            reader.replace_input_with(position, add.outputs[0])
    else:
        raise copy.unreachable("a repair", port)


def _places(copy: GraphCopy, port: Port) -> tuple[Tensor, torch.Size]:
    """For each value at an operand, its place in the file's tensor; and that tensor's shape."""
    slot = file_tensors(copy.tapes, port)[0].slot
    held = copy.tapes.find(port.key)[0].values[slot]
    shape = torch.Size(held.shape)
    places = torch.arange(shape.numel(), device=held.device).view(shape)
    return as_at_port(copy.tapes, port, slot, places).cpu(), shape
