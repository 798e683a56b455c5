"""Where the model is an ONNX file, its own graph gets the placeholders, and torch exports nothing."""

import functools
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from qwidget.export.layers import Deployment, by_reason, refuse
from qwidget.export.onnx.edited_layers import mark_layers
from qwidget.export.onnx.graph_copy import GraphCopy
from qwidget.export.onnx.lowered import ACTIVATION, BEFORE_RELU, DOMAIN, Capture
from qwidget.export.onnx.naming import rename
from qwidget.export.onnx.opsets import needed_opset, upgrade
from qwidget.model.onnx.steps import Program
from qwidget.numerics.grid import Grid
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site
from qwidget.tape.onnx_names import file_tensors
from qwidget.tape.tape import Port

_SIZED = (
    "the graph computes it from the sizes of its inputs, and its codes or scales hold for one size. "
    "What fits is fp32, or given=False with per_channel=False and no repairs."
)


def marked(simulator: Simulator, program: Program, plan: Plan, deployment: Deployment, *, portable: bool) -> Capture:
    copy = GraphCopy(program, simulator.graph, plan)
    sized = [] if portable else [site for site in deployment.layers if copy.follows_sizes(site.port)]
    refuse("ONNX cannot hold", by_reason((site, _SIZED) for site in sized if not _suits_any_size(plan, site)))
    unchecked = _mark_activations(copy, plan, deployment, sized)
    mark_layers(copy, plan, deployment, sized)
    model = copy.model
    passes.RemoveInitializersFromInputsPass()(model)  # a runtime takes such a tensor for one that may change
    model.opset_imports[DOMAIN] = 1
    upgrade(model, needed_opset(deployment), program.file.name)
    outputs = list(program.file.model.graph.outputs)
    shapes = {str(value.name): value.shape for value in outputs}
    if portable:
        first = simulator.examples[0]
        shapes = {name: ir.Shape(first.outputs[name].shape) for name in shapes}
        for value in model.graph.inputs:
            value.shape = ir.Shape(first.batch.tensors[first.batch.inputs[str(value.name)]].shape)
    return Capture(model, copy.ports, list(shapes), functools.partial(_restore_outputs, outputs, shapes), unchecked)


def _suits_any_size(plan: Plan, site: Site) -> bool:
    quantizer = plan.setting.quantizers.get(site)
    return site.port not in plan.transforms and (
        quantizer is None or (isinstance(quantizer, Grid) and quantizer.axis is None)
    )


def _restore_outputs(
    originals: Sequence[ir.Value], shapes: Mapping[str, ir.Shape | None], model: ir.Model
) -> dict[str, str]:
    for original, value in zip(originals, model.graph.outputs, strict=True):
        rename(model.graph, value, str(original.name))
        value.shape, value.doc_string = shapes[str(original.name)] or value.shape, original.doc_string
        value.metadata_props.update(original.metadata_props)
    return {str(value.name): str(value.name) for value in model.graph.inputs}


def _mark_activations(copy: GraphCopy, plan: Plan, deployment: Deployment, sized: Collection[Site]) -> set[Port]:
    """It returns the ports at which the file's tensor is arranged otherwise than the simulation's.

    The `sized` weights are quantized as the file runs, like activations.
    """
    layout = plan.layout
    quantized = {site.port: site for site in deployment.quantizers}
    for op in layout.ops:
        result = op.result and quantized.get(op.result)
        if result and not result.is_moved and op.fused and op.fused_types[-1] in kinds.RELUS:
            _before_relu(copy, result)
    indices = (op.keys[0] for op in layout.ops if op.op_type in kinds.ORDERINGS)
    ports = [op.result for op in layout.ops if op.result]
    ports += [site.port for site in layout.sites if not site.is_weight or site in sized]
    ports += [Port(key, len(copy.tapes.find(key)[1].outputs) - 1) for key in indices]
    for port in reversed(dict.fromkeys(ports)):  # where two share a tensor, the earlier ends up first
        _activation(copy, plan, port, quantized.get(port))
    slots = ((port, each.slot) for port in ports for each in file_tensors(copy.tapes, port))
    return {port for port, slot in slots if slot != copy.tapes.find(port.key)[0].slot(port)}


def _activation(copy: GraphCopy, plan: Plan, port: Port, site: Site | None) -> None:
    node, tensors = copy.node(port), file_tensors(copy.tapes, port)
    if not tensors or node in copy.looped:
        if site:
            raise copy.unreachable(f"the {site.stub} of {site.name}", port)
        return
    graph = copy.model.graph if node is None else node.graph
    assert graph is not None
    if node is not None and not port.is_result:
        position = copy.position(node, port, tensors)
        steps = _quantizing(copy, port, node.inputs[position])
        node.prepend(steps)
        node.replace_input_with(position, copy.restored(node, port, steps[-1].outputs[0]))
        return
    names = [each.name for each in tensors]
    value = next(each for each in (graph.inputs if node is None else node.outputs) if each.name in names)
    readers, steps = list(value.uses()), _quantizing(copy, port, value)
    if port in plan.transforms and port not in copy.factors:
        copy.refuse_unseen_readers(value)
    graph.insert_before(graph[0], steps) if node is None else graph.insert_after(node, steps)
    for reader, position in readers:
        reader.replace_input_with(position, copy.restored(reader, port, steps[-1].outputs[0]))
    for position, output in enumerate(graph.outputs):
        if output is value and node is not None:
            graph.outputs[position] = steps[-1].outputs[0]


def _quantizing(copy: GraphCopy, port: Port, x: ir.Value | None) -> list[ir.Node]:
    steps = copy.by_factor("Mul", port, x) if port in copy.factors else []
    return [*steps, copy.placeholder(ACTIVATION, port, steps[-1].outputs[0] if steps else x)]


def _before_relu(copy: GraphCopy, site: Site) -> None:
    node = copy.node(site.port)
    if node is not None and node.op_type in ("Relu", "Clip") and node not in copy.looped:
        node.replace_input_with(0, copy.mark(BEFORE_RELU, site.port, node, node.inputs[0]))
