"""From a capture and a plan to a QDQ model."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from qwidget.export.layers import Deployment
from qwidget.export.onnx import patterns
from qwidget.export.onnx.external import set_weights_aside
from qwidget.export.onnx.hazards import Hazards, meets_non_finite
from qwidget.export.onnx.lowered import (
    ACTIVATION,
    BEFORE_RELU,
    CONSTANT,
    DOMAIN,
    OUTPUT,
    WEIGHT,
    Capture,
    Lowered,
    Style,
)
from qwidget.export.onnx.naming import names_in, rename
from qwidget.export.onnx.qdq import Writer
from qwidget.export.onnx.schemes import weight_storage
from qwidget.numerics.quantizer import Quantizer
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site, SiteId
from qwidget.tape.tape import Port

FORMAT_VERSION = 1
_MOVES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "Relu")
_PRODUCTS = ("Conv", "Gemm", "MatMul")


def lower(simulator: Simulator, plan: Plan, deployment: Deployment, captured: Capture, style: Style) -> Lowered:
    model = captured.model.clone()
    graph = model.graph
    lowering = _Lowering(simulator, plan, deployment, captured, graph, style)
    for node in list(graph.all_nodes()):
        if node.domain == DOMAIN:
            lowering.replace(node)
        elif node.op_type in _MOVES:
            lowering.carry_grid(node)
        elif node.op_type in _PRODUCTS:
            lowering.prepare_factors(node)
    graph.opset_imports.pop(DOMAIN, None)
    passes.RemoveUnusedNodesPass()(model)
    lowering.suit_the_runtime()
    passes.RemoveUnusedNodesPass()(model)
    inputs = captured.name(model)
    model.metadata_props.update({"qwidget.format": str(FORMAT_VERSION), "qwidget.recipe": plan.recipe.to_json()})
    alive = {value for node in graph.all_nodes() for value in node.outputs} | set(graph.inputs)
    values = {port: str(value.name) for port, value in lowering.values.items() if value in alive}
    folder = set_weights_aside(model)
    return Lowered(ir.to_proto(model), inputs, values, captured.unchecked, folder)


class _Lowering:
    def __init__(
        self,
        simulator: Simulator,
        plan: Plan,
        deployment: Deployment,
        captured: Capture,
        graph: ir.Graph,
        style: Style,
    ) -> None:
        self.values: dict[Port, ir.Value] = {}
        self._plan, self._deployment, self._captured, self._graph = plan, deployment, captured, graph
        self._names, self._style, self._portable = simulator.graph.names, style, style.portable
        self._hazards = Hazards(plan, deployment, style.fenced)
        self._sites = {site.port: site for site in plan.layout.sites if not site.cache}  # a cache leaves in float
        # A tensor that another tool gave a factor is divided by it again, and so has left its grid.
        moved = {site.id for site in plan.layout.sites if site.is_moved}
        self._grids = {op.result: op.grid for op in plan.layout.ops if op.moves and op.grid not in moved}
        self._owners: dict[ir.Value | None, Site] = {}  # of the quantizers that values come straight from
        self._moved: dict[ir.Value | None, Site] = {}  # and of the grids that moved values still lie on
        self._taken = names_in(graph)
        self._weights: dict[object, ir.Value] = {}
        self._signed_weights: dict[ir.Value, Site] = {}

    def replace(self, node: ir.Node) -> None:
        index, result = node.attributes["index"].as_int(), node.outputs[0]
        source = (node.inputs[0] if node.inputs else None) or result
        source.type, source.shape = source.type or result.type, source.shape or result.shape
        if node.op_type == OUTPUT:
            node.domain, node.op_type, node.version = "", "Identity", None
            node.attributes.clear()
            rename(self._graph, result, self._captured.outputs[index])
            return
        port = self._captured.ports[index]
        site = self._sites.get(port)
        writer = self._writer(site or self._names.get(port.key, ""))
        if site and node.op_type == WEIGHT:
            result, source = self._weight(writer, site, result, node.graph)
        elif node.op_type == CONSTANT:
            values = self._deployment.constants[port].detach().cpu().double().numpy()
            values = values if result.shape is None else values.reshape(result.shape.numpy())
            source = writer.constant("bias", values, result.dtype or ir.DataType.FLOAT)
        elif site and node.op_type == BEFORE_RELU:
            # The same grid on both sides changes no value, and lets the op before run as an integer kernel.
            if (
                (grid := self._hazards.byte_grid(site))
                and grid.zero_point > grid.qmin
                and not self._hazards.would_be_spoilt(site)
            ):
                source = writer.activation(source, grid)
        elif site and (quantizer := self._deployment.quantizers.get(site)):
            source = self._activation(writer, site, quantizer, source)
            self._owners[source] = site
        elif owner := self._site(self._grids.get(port)):
            self._moved[source] = owner
        node.prepend(writer.nodes)
        ir.convenience.replace_all_uses_with(result, source, replace_graph_outputs=True)
        if node.op_type == ACTIVATION:
            self.values[port] = source

    def carry_grid(self, node: ir.Node) -> None:
        """Repeat an 8-bit quantizer after a node that only moves values, so that their reader can fuse with it.

        ONNX Runtime would do this itself, but at this opset it then rejects its own signed nodes.
        """
        site, moved = self._owners.get(node.inputs[0]), node.outputs[0]
        if site and (grid := self._hazards.byte_grid(site)) and moved.dtype == ir.DataType.FLOAT:
            self._owners[self._writer(site).splice_after(moved, lambda writer, x: writer.activation(x, grid))] = site

    def prepare_factors(self, node: ir.Node) -> None:
        """Give a product's factors a quantizer of their own, where it would otherwise run in float or saturate."""
        for position, factor in enumerate(node.inputs[:2]):
            site = self._owners.get(factor) or self._moved.get(factor)
            if (
                not factor
                or not site
                or factor.dtype != ir.DataType.FLOAT
                or not (grid := self._hazards.byte_grid(site))
            ):
                continue
            writer = self._writer(site)
            if factor not in self._owners or factor.graph is not node.graph:  # as after a pad, or inside a branch
                node.replace_input_with(position, writer.activation(factor, grid))
            elif (node.op_type, position) == ("MatMul", 1) and grid.qmin < 0 and len(factor.uses()) > 1:
                # ONNX Runtime leaves an int8 value signed if it has several readers.
                node.replace_input_with(1, factor if self._portable else writer.activation(writer.fence(factor), grid))
            node.prepend(writer.nodes)

    def suit_the_runtime(self) -> None:
        has_activation_sites = any(not site.is_weight for site in self._deployment.quantizers)
        has_given_sites = any(site.is_given for site in self._plan.layout.sites)
        for node in list(self._graph.all_nodes()):
            writer = self._writer(str(node.name or node.outputs[0].name))
            if node.op_type == "MatMul" and self._style.packs_blocks and patterns.multiply_blocks(node, writer):
                self._graph.opset_imports.setdefault(patterns.RUNTIME_DOMAIN, 1)
            elif node.op_type == "MatMul" and has_activation_sites:
                if self._portable or not patterns.multiply_codes(node, writer):
                    patterns.keep_bias_apart(node, writer)
            elif node.op_type == "Gemm" and not self._portable:
                patterns.split_gemm(node, writer)
            elif node.op_type in ("Add", "Mul") and has_given_sites and not self._portable:
                patterns.quantize_number(node, writer)
            elif node.op_type == "Gather" and not self._portable:
                patterns.look_up_codes(node, writer)
            elif node.op_type == "ReduceMean" and not self._portable:
                patterns.pool_globally(node)
        # With x64quantprecision on, ONNX Runtime cannot load int8 codes that have several readers.
        for weight, site in self._signed_weights.items():
            if len(weight.uses()) > 1 and not self._portable:
                self._writer(site).splice_after(weight, Writer.fence)

    def _writer(self, owner: Site | str) -> Writer:
        name = owner if isinstance(owner, str) else f"{owner.name}/{owner.stub}"
        return Writer(self._graph, name, self._taken, portable=self._portable)

    def _site(self, site: SiteId | None) -> Site | None:
        return site and self._plan.layout.by_id[site]

    def _activation(self, writer: Writer, site: Site, quantizer: Quantizer, x: ir.Value) -> ir.Value:
        is_isolated = self._hazards.is_isolated(site)
        # ONNX Runtime merges two quantizers in a row into a third.
        earlier = self._deployment.quantizers[self._owners[x]] if x in self._owners else None
        is_second = earlier is not None and earlier.key != quantizer.key
        if is_isolated or (quantizer.dtype.scaled and (is_second or self._hazards.would_be_spoilt(site))):
            x = writer.fence(x)
        elif (byte_grid := self._hazards.byte_grid(site)) and byte_grid.key != quantizer.key and site.port.is_result:
            x = writer.activation(x, byte_grid)  # an integer kernel first, and the narrower range after it
        x = writer.activation(x, quantizer, keep_non_finite=meets_non_finite(self._plan, site))
        return writer.fence(x) if is_isolated else x

    def _weight(self, writer: Writer, site: Site, result: ir.Value, home: object) -> tuple[ir.Value, ir.Value]:
        """The value to replace and its replacement. A transposition is done now, not in every run."""
        order = list(range(len(site.shape)))
        readers = result.consumers()
        if len(readers) == 1 and readers[0].op_type == "Transpose" and "perm" in readers[0].attributes:
            order, result = list(readers[0].attributes["perm"].as_ints()), readers[0].outputs[0]
        layer = self._deployment.layers[site]
        weight, quantizer = layer.weight, layer.quantizer
        is_signed = self._style.signed_weights or self._hazards.stays_signed(site)
        stored = quantizer and weight_storage(quantizer.dtype, signed=is_signed)
        is_int8 = stored == ir.DataType.INT8
        # Shared codes would need a fence, which keeps a product from its integer kernel.
        alone = site.folds or (is_int8 and site.op.op_type in kinds.GEMMS)
        shared = site if alone else (site.tie or site, weight.shape, weight.stride())
        key = shared, quantizer and quantizer.key, tuple(order), is_signed, home
        if key not in self._weights:
            assert result.dtype is not None
            self._weights[key] = writer.weight(layer, result.dtype, order, is_signed)
            if is_int8:
                self._signed_weights[self._weights[key]] = site
        is_product = any(reader.op_type in ("MatMul", "Gemm") for reader in result.consumers())
        is_fenced = site in self._style.fenced or (is_product and self._hazards.rounds_the_input(site))
        return result, writer.fence(self._weights[key]) if is_fenced and quantizer else self._weights[key]
