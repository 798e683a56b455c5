"""From a capture and a plan to a QDQ model."""

import dataclasses
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from qwidget.errors import QwidgetError
from qwidget.export.layers import Deployment, QuantizedLayer
from qwidget.export.onnx import patterns
from qwidget.export.onnx.capture import Capture
from qwidget.export.onnx.marker import ACTIVATION, BEFORE_RELU, CONSTANT, DOMAIN, OUTPUT, WEIGHT
from qwidget.export.onnx.naming import name_axes, name_inputs, rename
from qwidget.export.onnx.qdq import Writer
from qwidget.export.onnx.schemes import BYTES, ISOLATED, storage, stored_codes
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site, SiteId
from qwidget.tape.tape import Port

FORMAT_VERSION = 1
_MOVES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "Relu")
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes


class Lowered(NamedTuple):
    model: onnx.ModelProto
    inputs: dict[str, str]  # the graph's name for each of the batch's inputs that it takes
    values: dict[Port, str]  # and for each activation, after its quantizer


def lower(
    simulator: Simulator, plan: Plan, deployment: Deployment, captured: Capture, *, portable: bool = False
) -> Lowered:
    """With `portable`, the graph gets quantizers and no other node."""
    model = ir.from_proto(captured.model)
    graph = model.graph
    lowering = _Lowering(simulator, plan, deployment, captured, graph, portable)
    for node in list(graph):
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
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of the user's files
    size = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value)
    if size > _LARGEST_FILE:
        raise QwidgetError(
            f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2 GiB. "
            "Lower their dtypes, or analyse and export the model in parts."
        )
    inputs = name_inputs(simulator, captured, graph)
    name_axes(graph)
    model.producer_name, model.producer_version = "qwidget", None
    model.metadata_props.update({"qwidget.format": str(FORMAT_VERSION), "qwidget.recipe": plan.recipe.to_json()})
    alive = {value for node in graph for value in node.outputs} | set(graph.inputs)
    values = {port: str(value.name) for port, value in lowering.values.items() if value in alive}
    return Lowered(ir.to_proto(model), inputs, values)


def meets_non_finite(plan: Plan, site: Site) -> bool:
    """The simulation passes infinities and NaN through, as a mask needs; QuantizeLinear would not."""
    return bool(site.observes and plan.factory.calibration.statistics(site).non_finite)


def _has_several_zero_points(layer: QuantizedLayer) -> bool:
    zero_point = layer.quantizer.zero_point if isinstance(layer.quantizer, Grid) else layer.encode().zero_point
    return bool(zero_point.min() != zero_point.max())


class _Lowering:
    def __init__(
        self,
        simulator: Simulator,
        plan: Plan,
        deployment: Deployment,
        captured: Capture,
        graph: ir.Graph,
        portable: bool,
    ) -> None:
        self.values: dict[Port, ir.Value] = {}
        self._plan, self._deployment, self._captured, self._graph = plan, deployment, captured, graph
        self._names, self._portable = simulator.graph.names, portable
        self._sites = {site.port: site for site in plan.layout.sites}
        self._grids = {op.result: op.grid for op in plan.layout.ops if op.moves}
        self._owners: dict[ir.Value | None, Site] = {}  # of the quantizers that values come straight from
        self._moved: dict[ir.Value | None, Site] = {}  # and of the grids that moved values still lie on
        self._taken = {value.name for node in graph for value in node.outputs} | set(graph.initializers)
        self._weights: dict[object, ir.Value] = {}
        self._signed_weights: dict[ir.Value, Site] = {}

    def replace(self, node: ir.Node) -> None:
        index, source, result = node.attributes["index"].as_int(), node.inputs[0], node.outputs[0]
        assert source is not None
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
            result, source = self._weight(writer, site, result)
        elif node.op_type == CONSTANT:
            values = self._deployment.constants[port].detach().cpu().double().numpy()
            source = writer.constant("bias", values, result.dtype or ir.DataType.FLOAT)
        elif site and node.op_type == BEFORE_RELU:
            # The same grid on both sides changes no value, and lets the op before run as an integer kernel.
            if (grid := self._byte_grid(site)) and grid.zero_point > grid.qmin and not self._would_be_spoilt(site):
                source = writer.activation(source, grid)
        elif site and (quantizer := self._deployment.quantizers.get(site)):
            source = self._activation(writer, site, quantizer, source)
            self._owners[source] = site
        elif owner := self._site(self._grids.get(port)):
            self._moved[source] = owner
        self._graph.insert_before(node, writer.nodes)
        ir.convenience.replace_all_uses_with(result, source)
        if node.op_type == ACTIVATION:
            self.values[port] = source

    def carry_grid(self, node: ir.Node) -> None:
        """Repeat an 8-bit quantizer after a node that only moves values, so that their reader can fuse with it.

        ONNX Runtime would do this itself, but at this opset it then rejects its own signed nodes.
        """
        site, moved = self._owners.get(node.inputs[0]), node.outputs[0]
        if site and (grid := self._byte_grid(site)) and moved.dtype == ir.DataType.FLOAT:
            self._owners[self._writer(site).splice_after(moved, lambda writer, x: writer.activation(x, grid))] = site

    def prepare_factors(self, node: ir.Node) -> None:
        """Give a product's factors a quantizer of their own, where it would otherwise run in float or saturate."""
        for position, factor in enumerate(node.inputs[:2]):
            site = self._owners.get(factor) or self._moved.get(factor)
            if not factor or not site or factor.dtype != ir.DataType.FLOAT or not (grid := self._byte_grid(site)):
                continue
            writer = self._writer(site)
            if factor not in self._owners:  # it came through a pad, a split or the like
                node.replace_input_with(position, writer.activation(factor, grid))
            elif (node.op_type, position) == ("MatMul", 1) and grid.qmin < 0 and len(factor.uses()) > 1:
                # ONNX Runtime leaves an int8 value signed if it has several readers.
                node.replace_input_with(1, factor if self._portable else writer.activation(writer.fence(factor), grid))
            self._graph.insert_before(node, writer.nodes)

    def suit_the_runtime(self) -> None:
        has_activation_sites = any(not site.is_weight for site in self._deployment.quantizers)
        for node in list(self._graph):
            writer = self._writer(str(node.name))
            if node.op_type == "MatMul" and has_activation_sites:
                if self._portable or not patterns.multiply_codes(node, writer):
                    patterns.keep_bias_apart(node, writer)
            elif node.op_type == "Gemm" and not self._portable:
                patterns.split_gemm(node, writer)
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
        is_isolated = storage(quantizer.dtype) in ISOLATED
        # ONNX Runtime merges two quantizers in a row into a third.
        earlier = self._deployment.quantizers[self._owners[x]] if x in self._owners else None
        is_second = earlier is not None and earlier.key != quantizer.key
        if is_isolated or (quantizer.dtype.scaled and (is_second or self._would_be_spoilt(site))):
            x = writer.fence(x)
        elif (byte_grid := self._byte_grid(site)) and byte_grid.key != quantizer.key and site.port.is_result:
            x = writer.activation(x, byte_grid)  # an integer kernel first, and the narrower range after it
        x = writer.activation(x, quantizer, keep_non_finite=meets_non_finite(self._plan, site))
        return writer.fence(x) if is_isolated else x

    def _weight(self, writer: Writer, site: Site, result: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The value to replace and its replacement. A transposition is done now, not in every run."""
        order = list(range(len(site.shape)))
        readers = result.consumers()
        if len(readers) == 1 and readers[0].op_type == "Transpose" and "perm" in readers[0].attributes:
            order, result = list(readers[0].attributes["perm"].as_ints()), readers[0].outputs[0]
        layer = self._deployment.layers[site]
        weight, quantizer = layer.weight, layer.quantizer
        is_int8 = quantizer is not None and storage(quantizer.dtype) == ir.DataType.INT8
        # Shared codes would need a fence, which keeps a product from its integer kernel.
        alone = site.folds or (is_int8 and site.op.op_type in kinds.GEMMS)
        shared = site if alone else (site.tie or site, weight.shape, weight.stride())
        key = shared, quantizer and quantizer.key, tuple(order)
        if key not in self._weights:
            assert result.dtype is not None
            self._weights[key] = writer.weight(layer, result.dtype, order)
            if is_int8:
                self._signed_weights[self._weights[key]] = site
        # ONNX Runtime's MatMulNBits would round the other factor to 8 bits, whatever the recipe gives it.
        left = self._site(site.op.products[0].left) if site.op.products else None
        is_raised = left is not None and not self._has_byte_codes(left)
        is_product = any(reader.op_type in ("MatMul", "Gemm") for reader in result.consumers())
        is_fused = is_product and quantizer is not None and quantizer.dtype.bits <= 8
        return result, writer.fence(self._weights[key]) if is_raised and is_fused else self._weights[key]

    def _has_byte_codes(self, site: Site) -> bool:
        """Whether the site is of the one kind that integer kernels take."""
        quantizer = self._deployment.quantizers.get(site)
        if quantizer is None or (isinstance(quantizer, Grid) and quantizer.axis is not None):
            return False
        return storage(quantizer.dtype) in BYTES and not meets_non_finite(self._plan, site)

    def _byte_grid(self, site: Site) -> Grid | None:
        """If that kind is static too, its grid with all 256 codes."""
        grid = self._deployment.quantizers.get(site)
        if site.is_weight or not isinstance(grid, Grid) or not self._has_byte_codes(site):
            return None
        qmin, qmax = stored_codes(grid.dtype)
        return dataclasses.replace(grid, qmin=qmin, qmax=qmax)

    def _would_be_spoilt(self, site: Site) -> bool:
        """Whether ONNX Runtime would change the site's layer if it saw a quantizer right after it.

        It then quantizes a float weight, and rounds the bias to an int32 in steps of input scale x weight scale,
        which 16-bit scales overflow. An 8-bit layer is left to it, since an integer kernel has no other way.
        """
        op = site.op
        if not site.port.is_result or op.op_type not in kinds.GEMMS or not op.products:
            return False
        left = self._site(op.products[0].left)
        source = left and self._deployment.quantizers.get(left)
        if source is None or not source.dtype.scaled:
            return False
        layer = next((self._deployment.layers[each] for each in self._plan.layout.sites_of[op] if each.is_weight), None)
        if layer is None:
            return op.op_type in kinds.AFFINE
        weights = layer.quantizer
        is_per_channel = isinstance(source, Grid) and source.axis is not None
        if weights is None or not weights.dtype.is_integer or not source.dtype.is_integer or is_per_channel:
            return True
        if op.op_type in kinds.CONVOLUTIONS and _has_several_zero_points(layer):  # QLinearConv raises as it runs
            return True
        if max(weights.dtype.bits, source.dtype.bits) <= 8:
            return False
        if layer.bias is None:
            return op.op_type not in kinds.AFFINE
        if not isinstance(source, Grid):
            return True
        steps = float(source.scale) * np.resize(layer.encode().scale.cpu().double().numpy(), layer.bias.numel())
        return bool((layer.bias.abs().cpu().double().numpy().reshape(-1) >= 2**31 * steps).any())
