"""From a capture and a plan to a QDQ model."""

import dataclasses
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from qwidget.backends.layout import Site
from qwidget.errors import QwidgetError
from qwidget.export.onnx.biases import runtime_would_spoil
from qwidget.export.onnx.capture import ACTIVATION, BEFORE_RELU, BIAS, DOMAIN, OUTPUT, WEIGHT, Capture
from qwidget.export.onnx.qdq import Writer
from qwidget.graph import kinds
from qwidget.graph.recorder import input_key
from qwidget.graph.tape import Tap
from qwidget.numerics.dtypes import FP8, QINT4, QINT8, QUINT8
from qwidget.numerics.grid import Grid
from qwidget.recipes.plan import Plan
from qwidget.simulation.simulator import Simulator

FORMAT_VERSION = 1
_MOVES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "Relu")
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
        elif node.op_type in _MOVES:
            lowering.carry_grid(node)
        elif node.op_type == "MatMul":
            lowering.unshare_factor(node)
            lowering.keep_bias_apart(node)
    graph.opset_imports.pop(DOMAIN, None)
    passes.RemoveUnusedNodesPass()(model)
    lowering.fence_shared_weights()
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of the user's files
    size = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value)
    if size > _LARGEST_FILE:
        raise QwidgetError(
            f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2 GiB. "
            "Lower their dtypes, or analyse and export the model in parts."
        )
    inputs = _name_inputs(simulator, captured, graph)
    _name_axes(graph)
    model.producer_name, model.producer_version = "qwidget", None
    model.metadata_props.update({"qwidget.format": str(FORMAT_VERSION), "qwidget.recipe": plan.recipe.to_json()})
    alive = {value for node in graph for value in node.outputs} | set(graph.inputs)
    values = {tap: str(value.name) for tap, value in lowering.values.items() if value in alive}
    return Lowered(ir.to_proto(model), inputs, values)


class _Lowering:
    def __init__(self, simulator: Simulator, plan: Plan, captured: Capture, graph: ir.Graph) -> None:
        self.values: dict[Tap, ir.Value] = {}
        self._simulator, self._plan, self._captured, self._graph = simulator, plan, captured, graph
        self._sites = {site.tap: site for site in plan.layout.sites}
        self._owners: dict[ir.Value | None, Site] = {}  # of the grids that values lie on
        self._taken = {value.name for node in graph for value in node.outputs} | set(graph.initializers)
        self._weights: dict[object, ir.Value] = {}
        self._signed_weights: dict[ir.Value, Site] = {}
        self._is_signed = any(plan.dtype(site) == QINT8 for site in plan.layout.sites if not site.is_weight)

    def replace(self, node: ir.Node) -> None:
        index, source, result = node.attributes["index"].as_int(), node.inputs[0], node.outputs[0]
        assert source is not None
        source.type, source.shape = source.type or result.type, source.shape or result.shape
        if node.op_type == OUTPUT:
            node.domain, node.op_type, node.version = "", "Identity", None
            node.attributes.clear()
            _rename(self._graph, result, self._captured.outputs[index])
            return
        tap = self._captured.taps[index]
        site = self._sites.get(tap)
        writer = (
            self._writer(site)
            if site
            else Writer(self._graph, self._simulator.graph.names.get(tap.key, ""), self._taken)
        )
        if site and node.op_type == WEIGHT:
            result, source = self._weight(writer, site, result)
        elif node.op_type == BIAS:
            bias = self._captured.folds[tap.key].bias.cpu().double().numpy()
            source = writer.constant("bias", bias, result.dtype or ir.DataType.FLOAT)
        elif site and node.op_type == BEFORE_RELU:
            # The same grid on both sides changes no value, and lets the op before run as an integer kernel.
            if (grid := self._byte_grid(site)) and grid.zero_point > grid.qmin and not self._needs_fence(site):
                source = writer.activation(source, grid)
        elif site and (grid := self._plan.grid(site)):
            source = self._activation(writer, site, grid, source)
            self._owners[source] = site
        self._graph.insert_before(node, writer.nodes)
        ir.convenience.replace_all_uses_with(result, source)
        if node.op_type == ACTIVATION:
            self.values[tap] = source

    def carry_grid(self, node: ir.Node) -> None:
        """Repeat an 8-bit quantizer after a node that only moves values, so that their reader can fuse with it.

        ONNX Runtime would do this itself, but at this opset it then rejects its own signed nodes.
        """
        site, moved = self._owners.get(node.inputs[0]), node.outputs[0]
        if site and (grid := self._byte_grid(site)) and moved.dtype == ir.DataType.FLOAT:
            self._owners[self._writer(site).splice_after(moved, lambda writer, x: writer.activation(x, grid))] = site

    def unshare_factor(self, node: ir.Node) -> None:
        """ONNX Runtime leaves an int8 value signed if it has several readers, and a product with it then saturates."""
        factor = node.inputs[1]
        site = self._owners.get(factor)
        grid = site and self._byte_grid(site)
        if factor and site and grid and grid.dtype == QINT8 and len(factor.uses()) > 1:
            writer = self._writer(site)
            node.replace_input_with(1, writer.activation(writer.fence(factor), grid))
            self._graph.insert_before(node, writer.nodes)

    def keep_bias_apart(self, node: ir.Node) -> None:
        """At fixed sizes ONNX Runtime puts reshapes around a product and its bias, and then rejects its own nodes."""
        left, product = node.inputs[0], node.outputs[0]
        shape = None if left is None else left.shape
        is_reshaped = shape is not None and shape.is_static() and len(shape) != 2
        if self._is_signed and is_reshaped and [reader.op_type for reader in product.consumers()] == ["Add"]:
            Writer(self._graph, str(product.name), self._taken).splice_after(product, Writer.fence)

    def fence_shared_weights(self) -> None:
        """With x64quantprecision on, ONNX Runtime cannot load int8 codes that have several readers."""
        for weight, site in self._signed_weights.items():
            if len(weight.uses()) > 1:
                self._writer(site).splice_after(weight, Writer.fence)

    def _writer(self, site: Site) -> Writer:
        return Writer(self._graph, f"{site.name}/{site.stub}", self._taken)

    def _activation(self, writer: Writer, site: Site, grid: Grid, x: ir.Value) -> ir.Value:
        # ONNX Runtime fuses 4-bit and fp8 quantizers into kernels that do not exist, or drops a relu before one.
        is_isolated = grid.dtype in (QINT4, FP8)
        # It also merges two quantizers in a row into a third.
        earlier = (owner := self._owners.get(x)) and self._plan.grid(owner)
        if is_isolated or (grid.dtype.scaled and ((earlier and earlier.key != grid.key) or self._needs_fence(site))):
            x = writer.fence(x)
        elif (byte_grid := self._byte_grid(site)) and byte_grid.key != grid.key and site.tap.is_result:
            x = writer.activation(x, byte_grid)  # an integer kernel first, and the narrower range after it
        x = writer.activation(x, grid, keep_non_finite=self._meets_non_finite(site))
        return writer.fence(x) if is_isolated else x

    def _weight(self, writer: Writer, site: Site, result: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The value to replace and its replacement. A transposition is done now, not in every run."""
        order = list(range(len(site.shape)))
        readers = result.consumers()
        if len(readers) == 1 and readers[0].op_type == "Transpose" and "perm" in readers[0].attributes:
            order, result = list(readers[0].attributes["perm"].as_ints()), readers[0].outputs[0]
        weight, grid = self._simulator.weights.tensor(site), self._plan.grid(site)
        is_int8 = grid is not None and grid.dtype == QINT8
        # Shared codes would need a fence, which keeps a product from its integer kernel.
        alone = site.folds or (is_int8 and site.op.op_type in kinds.GEMMS)
        shared = site if alone else (site.tie or site, weight.shape, weight.stride())
        key = shared, grid and grid.key, tuple(order)
        if key not in self._weights:
            assert result.dtype is not None
            self._weights[key] = writer.weight(weight, grid, result.dtype, order)
            if is_int8:
                self._signed_weights[self._weights[key]] = site
        # ONNX Runtime's MatMulNBits would round the other factor to 8 bits, whatever the recipe gives it.
        left = site.op.products[0].left if site.op.products else None
        is_raised = left is not None and self._byte_grid(self._plan.layout.by_id[left]) is None
        fused = (
            grid and grid.dtype.bits <= 8 and any(reader.op_type in ("MatMul", "Gemm") for reader in result.consumers())
        )
        return result, writer.fence(self._weights[key]) if is_raised and fused else self._weights[key]

    def _byte_grid(self, site: Site) -> Grid | None:
        """The site's grid with all 256 codes, if it is of the one kind that integer kernels take."""
        grid = self._plan.grid(site)
        if grid is None or grid.dtype not in (QINT8, QUINT8) or grid.axis is not None or self._meets_non_finite(site):
            return None
        return dataclasses.replace(grid, qmin=grid.dtype.qmin, qmax=grid.dtype.qmax)

    def _needs_fence(self, site: Site) -> bool:
        return site.tap.is_result and runtime_would_spoil(self._simulator, self._plan, site.op, self._captured.folds)

    def _meets_non_finite(self, site: Site) -> bool:
        """The simulation passes infinities and NaN through, as a mask needs; QuantizeLinear would not."""
        return bool(site.observes and self._plan.factory.calibration.statistics(site).non_finite)


def _name_inputs(simulator: Simulator, captured: Capture, graph: ir.Graph) -> dict[str, str]:
    own_names = simulator.examples.tape(0).input_names
    names: dict[str, str] = {}
    for given, value in zip(captured.inputs, list(graph.inputs), strict=True):
        if simulator.float_model.forward and not value.uses():  # labels
            graph.inputs.remove(value)
            continue
        name = own_names.get(given, given)
        while name in captured.outputs or name in names.values():
            name = f"input.{name}"
        _rename(graph, value, name)
        names[given] = name
    made = {tap.key for tap in captured.taps if simulator.graph.find(tap.key)[1].kind is kinds.Kind.INPUT}
    if not names or made - {input_key(given) for given in captured.inputs}:
        raise QwidgetError(
            "The model's inputs are not tensors in the batch (forward= makes them from arrays, lists or text), so the "
            "file would hold this batch as a constant. Convert the batches to tensors before analyze."
        )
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
