"""The names that a user sees in the file: of inputs, outputs and free axes."""

from collections.abc import Sequence

import onnx_ir as ir

from qwidget.errors import QwidgetError
from qwidget.ops import kinds
from qwidget.simulation.running.simulator import Simulator
from qwidget.tape.tape import Port
from qwidget.tape.tracing.recorder import input_key


def name_exported(
    simulator: Simulator, ports: Sequence[Port], inputs: Sequence[str], outputs: Sequence[str], model: ir.Model
) -> dict[str, str]:
    """Name what torch exported. It returns the graph's name for each of the batch's `inputs` that it takes."""
    model.producer_name, model.producer_version, graph = "qwidget", None, model.graph
    own_names = simulator.examples.tape(0).input_names
    names: dict[str, str] = {}
    for given, value in zip(inputs, list(graph.inputs), strict=True):
        if simulator.float_model.forward and not value.uses():  # labels
            graph.inputs.remove(value)
            continue
        name = own_names.get(given, given)
        while name in outputs or name in names.values():
            name = f"input.{name}"
        rename(graph, value, name)
        names[given] = name
    made = {port.key for port in ports if simulator.graph.find(port.key)[1].kind is kinds.Kind.INPUT}
    if not names or made - {input_key(given) for given in inputs}:
        raise QwidgetError(
            "The model's inputs are not tensors in the batch (forward= makes them from arrays, lists or text), so the "
            "file would hold this batch as a constant. Convert the batches to tensors before analyze."
        )
    _name_axes(graph)
    return names


def rename(graph: ir.Graph, value: ir.Value, name: str) -> None:
    """Give `value` this name, and move any other value that has it out of the way."""
    results = (result for node in ir.traversal.RecursiveGraphIterator(graph) for result in node.outputs)
    for other in (*graph.inputs, *results):
        if other.name == name and other is not value:
            other.name = f"{name}/shadowed"
    value.name = name


def _name_axes(graph: ir.Graph) -> None:
    """`batch` and `input_ids_1` for the exporter's `s77` and `s31`."""
    names: dict[str | None, str] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim):
                names.setdefault(size.value, "batch" if axis == 0 and not names else f"{value.name}_{axis}")
    for value in (*graph.inputs, *(result for node in graph for result in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else names.get(size.value) for size in value.shape])


def names_in(graph: ir.Graph) -> set[str | None]:
    """Those of its nodes and of its tensors, which a new one must not take."""
    nodes = list(graph.all_nodes())
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in nodes for value in node.outputs))
    return {*(node.name for node in nodes), *(value.name for value in values)}
