"""From a capture and a plan to a QDQ model."""

import importlib.metadata
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from qwidget.backends.layout import Site, SiteId
from qwidget.errors import QwidgetError
from qwidget.graph.tape import Tap
from qwidget.numerics.quantizer import Quantizer
from qwidget.simulation.plan import Plan
from qwidget.simulation.simulator import Simulator
from qwidget.storage.onnx.capture import ACTIVATION, BEFORE_RELU, BIAS, DOMAIN, OUTPUT, WEIGHT, Capture
from qwidget.storage.onnx.qdq import Writer

FORMAT_VERSION = 1
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes


class Lowered(NamedTuple):
    model: onnx.ModelProto
    inputs: dict[str, str]  # the graph's name for each of the batch's inputs that it takes
    values: dict[Tap, str]  # and for each activation, after its quantizer


def lower(simulator: Simulator, plan: Plan, captured: Capture) -> Lowered:
    model = ir.from_proto(captured.model)
    graph = model.graph
    lowering = _Lowering(simulator, plan, captured, graph)
    for node in list(graph):
        if node.domain == DOMAIN:
            lowering.replace(node)
    graph.opset_imports.pop(DOMAIN, None)
    passes.RemoveUnusedNodesPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of the user's files
    size = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value)
    if size > _LARGEST_FILE:
        raise QwidgetError(
            f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2 GiB. "
            "Lower their dtypes, or analyse and export the model in parts."
        )
    inputs = _name_inputs(simulator, captured, graph)
    _name_axes(graph)
    model.producer_name, model.producer_version = "qwidget", importlib.metadata.version("qwidget")
    model.metadata_props.update({"qwidget.format": str(FORMAT_VERSION), "qwidget.recipe": plan.recipe.to_json()})
    alive = {value for node in graph for value in node.outputs} | set(graph.inputs)
    values = {tap: str(value.name) for tap, value in lowering.values.items() if value in alive}
    return Lowered(ir.to_proto(model), inputs, values)


class _Lowering:
    def __init__(self, simulator: Simulator, plan: Plan, captured: Capture, graph: ir.Graph) -> None:
        self.values: dict[Tap, ir.Value] = {}
        self._simulator, self._plan, self._captured, self._graph = simulator, plan, captured, graph
        self._sites = {site.tap: site for site in plan.layout.sites}
        self._ops = {op.result: op for op in plan.layout.ops}
        self._taken = {value.name for node in graph for value in node.outputs} | set(graph.initializers)
        self._weights: dict[object, ir.Value] = {}

    def replace(self, node: ir.Node) -> None:
        index, source, result = node.attributes["index"].as_int(), node.inputs[0], node.outputs[0]
        assert source is not None
        source.dtype, source.shape = source.dtype or result.dtype, source.shape or result.shape
        if node.op_type == OUTPUT:
            node.domain, node.op_type, node.version = "", "Identity", None
            node.attributes.clear()
            _rename(self._graph, result, self._captured.outputs[index])
            return
        tap = self._captured.taps[index]
        site, op = self._sites.get(tap), self._ops.get(tap)
        writer = Writer(self._graph, f"{site.name}/{site.stub}" if site else op.name if op else "", self._taken)
        if site and node.op_type == WEIGHT:
            result, source = self._weight(writer, site, result)
        elif site and node.op_type == BIAS:
            bias = self._simulator.weights.layer(site).folded_bias
            assert bias is not None
            source = writer.constant("bias", bias.cpu().double().numpy(), result.dtype or ir.DataType.FLOAT)
        elif site and node.op_type == BEFORE_RELU:
            # The same grid on both sides changes no value, and lets the op before run as an integer kernel.
            if (grid := self._byte_grid(site.id)) and grid.zero_point > grid.qmin:
                source = writer.activation(source, grid)
        elif site and (grid := self._plan.quantizer(site)):
            source = writer.activation(source, grid, keep_infinities=self._meets_infinities(site))
        elif op and op.moves and source not in self.values.values() and (grid := self._byte_grid(op.grid)):
            # Runtimes look for a DequantizeLinear right before the op that reads a moved value.
            source = writer.activation(source, grid)
        self._graph.insert_before(node, writer.nodes)
        ir.convenience.replace_all_uses_with(result, source)
        if node.op_type == ACTIVATION:
            self.values[tap] = source

    def _weight(self, writer: Writer, site: Site, result: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The value to replace and its replacement. A transposition is done now, not in every run."""
        order = list(range(len(site.shape)))
        readers = result.consumers()
        if len(readers) == 1 and readers[0].op_type == "Transpose" and "perm" in readers[0].attributes:
            order, result = list(readers[0].attributes["perm"].as_ints()), readers[0].outputs[0]
        weight, grid = self._simulator.weights.tensor(site), self._plan.quantizer(site)
        shared = site if site.folds else (site.tie or site, weight.shape, weight.stride())
        key = shared, grid and grid.key, tuple(order)
        if key not in self._weights:
            assert result.dtype is not None
            self._weights[key] = writer.weight(weight, grid, result.dtype, order)
        return result, self._weights[key]

    def _byte_grid(self, owner: SiteId | None) -> Quantizer | None:
        """The site's grid, if it is of the one kind that integer kernels take."""
        if owner is None:
            return None
        site = self._plan.layout.by_id[owner]
        grid = self._plan.quantizer(site)
        if grid is None or not grid.dtype.is_integer or grid.axis is not None or self._meets_infinities(site):
            return None
        return grid if (grid.qmin, grid.qmax) == (grid.dtype.qmin, grid.dtype.qmax) and grid.dtype.bits == 8 else None

    def _meets_infinities(self, site: Site) -> bool:
        """The simulation passes them through, as a mask needs; QuantizeLinear would saturate them."""
        return bool(site.observes and self._plan.grids.calibration.statistics(site).non_finite)


def _name_inputs(simulator: Simulator, captured: Capture, graph: ir.Graph) -> dict[str, str]:
    own_names = simulator.examples.tape(0).input_names
    names: dict[str, str] = {}
    for given, value in zip(captured.inputs, list(graph.inputs), strict=True):
        if simulator.subject.forward and not value.uses():  # labels
            graph.inputs.remove(value)
            continue
        name = own_names.get(given, given)
        while name in captured.outputs or name in names.values():
            name = f"input.{name}"
        _rename(graph, value, name)
        names[given] = name
    return names


def _rename(graph: ir.Graph, value: ir.Value, name: str) -> None:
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
