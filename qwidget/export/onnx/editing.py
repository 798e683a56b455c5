"""Where the model is an ONNX file, its own graph gets the placeholders, and torch exports nothing.

A weight or a bias that the recipe leaves as it is gets none, so it stays the file's own tensor.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.layers import Deployment, listed
from qwidget.export.onnx.lowered import ACTIVATION, BEFORE_RELU, CONSTANT, DOMAIN, WEIGHT, Capture
from qwidget.export.onnx.moved import cancelling_layers, moved_factors
from qwidget.export.onnx.naming import names_in, rename
from qwidget.export.onnx.opsets import needed_opset, upgrade
from qwidget.model.onnx.steps import Program
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site
from qwidget.tape.onnx_names import FileTensor, as_at_port, file_tensors, node_name
from qwidget.tape.replay import replay
from qwidget.tape.tape import Port

_TAKES_A_BIAS = ("Conv", "ConvTranspose", "FusedConv")


def marked(simulator: Simulator, program: Program, plan: Plan, deployment: Deployment, *, portable: bool) -> Capture:
    editor = _Editor(simulator, program, plan, deployment)
    editor.mark_activations()
    editor.mark_layers()
    model = editor.model
    passes.RemoveInitializersFromInputsPass()(model)  # a runtime takes such a tensor for one that may change
    model.opset_imports[DOMAIN] = 1
    upgrade(model, needed_opset(deployment), program.file.name)
    shapes = {str(value.name): value.shape for value in program.file.model.graph.outputs}
    if portable:
        first = simulator.examples[0]
        shapes = {name: ir.Shape(first.outputs[name].shape) for name in shapes}
        for value in model.graph.inputs:
            value.shape = ir.Shape(first.batch.tensors[first.batch.inputs[str(value.name)]].shape)
    return Capture(model, editor.ports, list(shapes), functools.partial(_restore_outputs, shapes), editor.unchecked)


def _restore_outputs(shapes: Mapping[str, ir.Shape | None], model: ir.Model) -> dict[str, str]:
    for (name, shape), value in zip(shapes.items(), model.graph.outputs, strict=True):
        rename(model.graph, value, name)
        value.shape = shape or value.shape
    return {str(value.name): str(value.name) for value in model.graph.inputs}


class _Editor:
    def __init__(self, simulator: Simulator, program: Program, plan: Plan, deployment: Deployment) -> None:
        self.model = program.file.model.clone()
        self.ports: list[Port] = []
        self.unchecked: set[Port] = set()  # the file's tensor is arranged otherwise than the simulation's
        self._tapes, self._plan, self._deployment = simulator.graph, plan, deployment
        graph = self.model.graph
        twins = dict(zip(program.file.model.graph.all_nodes(), graph.all_nodes(), strict=True))
        self._nodes = {name: twins[step.node] for name, step in program.by_name.items()}
        self._operands = {node: [value and value.name for value in node.inputs] for node in twins.values()}
        self._ran = {self._nodes.get(node.scope.node) for tape in self._tapes.tapes for node in tape.nodes}
        loops = (node for node in graph.all_nodes() if node.op_type in ("Loop", "Scan"))
        self._looped = {node for loop in loops for node in loop.attributes["body"].as_graph().all_nodes()}
        self._factors = moved_factors(plan)
        self._cancelling = {self._node(Port(key)) for key in cancelling_layers(self._tapes, plan, self._factors)}
        self._add_types()

    def _add_types(self) -> None:
        """The tapes know each tensor's dtype and rank. Its sizes hold only if those of the inputs are fixed."""
        graph = self.model.graph
        is_fixed = all(each.is_initializer() or (each.shape and each.shape.is_static()) for each in graph.inputs)
        seen = {
            name: tape.values[slot] for tape in self._tapes.tapes for slot in tape.named for name in tape.named[slot]
        }
        for value in (each for node in graph.all_nodes() for each in node.outputs if each.name in seen):
            shape, dtype, *_ = seen[str(value.name)]
            value.dtype = from_torch_dtype(dtype)
            if value.shape is None and not value.is_graph_output():
                value.shape = ir.Shape(shape if is_fixed else [None] * len(shape))

    def mark_activations(self) -> None:
        layout = self._plan.layout
        quantized = {site.port: site for site in self._deployment.quantizers}
        for op in layout.ops:
            result = op.result and quantized.get(op.result)
            if result and op.fused and op.fused_types[-1] in kinds.RELUS:
                self._before_relu(result)
        indices = (op.keys[0] for op in layout.ops if op.op_type in kinds.ORDERINGS)
        ports = [op.result for op in layout.ops if op.result] + [
            site.port for site in layout.sites if not site.is_weight
        ]
        ports += [Port(key, len(self._tapes.find(key)[1].outputs) - 1) for key in indices]
        for port in dict.fromkeys(ports):
            self._activation(port, quantized.get(port))

    def _activation(self, port: Port, site: Site | None) -> None:
        node, tensors = self._node(port), file_tensors(self._tapes, port)
        if not tensors or node in self._looped:
            if site:
                raise self._unreachable(f"the {site.stub} of {site.name}", port)
            return
        if tensors[0].slot != self._tapes.find(port.key)[0].slot(port):
            self.unchecked.add(port)
        graph = self.model.graph if node is None else node.graph
        assert graph is not None
        if node is not None and not port.is_result:
            position = self._position(node, port, tensors)
            steps = self._quantizing(port, node.inputs[position])
            node.prepend(steps)
            self._read(node, position, port, steps[-1].outputs[0])
            return
        names = [each.name for each in tensors]
        value = next(each for each in (graph.inputs if node is None else node.outputs) if each.name in names)
        readers, steps = list(value.uses()), self._quantizing(port, value)
        if port in self._plan.transforms and port not in self._factors:
            self._refuse_unseen_readers(value)
        graph.insert_before(graph[0], steps) if node is None else graph.insert_after(node, steps)
        for reader, position in readers:
            self._read(reader, position, port, steps[-1].outputs[0])
        for position, output in enumerate(graph.outputs):
            if output is value and node is not None:
                graph.outputs[position] = steps[-1].outputs[0]

    def _quantizing(self, port: Port, x: ir.Value | None) -> list[ir.Node]:
        steps = self._by_factor("Mul", port, x) if port in self._factors else []
        return [*steps, self._placeholder(ACTIVATION, port, steps[-1].outputs[0] if steps else x)]

    def _read(self, reader: ir.Node, position: int, port: Port, x: ir.Value) -> None:
        reader.replace_input_with(position, self._restored(reader, port, x))

    def _restored(self, reader: ir.Node, port: Port, x: ir.Value) -> ir.Value:
        """On the float model's scale, unless its reader takes it with the factor that another tool moved into it."""
        if port not in self._factors or reader in self._cancelling:
            return x
        reader.prepend(steps := self._by_factor("Div", port, x))
        return steps[-1].outputs[0]

    def _by_factor(self, op_type: str, port: Port, x: ir.Value | None) -> list[ir.Node]:
        assert x is not None
        assert x.dtype is not None
        factor = self._new_node(
            "Constant", [], value=ir.tensor(self._factors[port].numpy(force=True).astype(x.dtype.numpy()))
        )
        return [factor, self._new_node(op_type, [x, factor.outputs[0]], like=x)]

    def _before_relu(self, site: Site) -> None:
        node = self._node(site.port)
        if node is not None and node.op_type in ("Relu", "Clip") and node not in self._looped:
            node.replace_input_with(0, self._mark(BEFORE_RELU, site.port, node, node.inputs[0]))

    def mark_layers(self) -> None:
        deployment, transformed = self._deployment, self._plan.transforms
        by_tensor: dict[tuple[ir.Node, int], list[Site]] = {}
        unfolded = set()
        for site in deployment.layers:
            is_changed = site in deployment.quantizers or site.port in transformed
            node, tensors = self._node(site.port), file_tensors(self._tapes, site.port)
            if node is not None and tensors and node not in self._looped:
                by_tensor.setdefault((node, self._position(node, site.port, tensors)), []).append(site)
            elif is_changed:
                raise self._unreachable(f"the weight of {site.name}", site.port)
            if site.folds and is_changed:
                self._leave_out(Port(site.folds))
            elif site.folds:
                unfolded.add(site.port.key)
        for (node, position), sites in by_tensor.items():
            if any(site in deployment.quantizers or site.port in transformed for site in sites):
                node.replace_input_with(position, self._weight(node, sites))
        for port, values in deployment.constants.items():
            if port.key not in unfolded:
                self._constant(port, values)

    def _leave_out(self, port: Port) -> None:
        """A batch norm that its layer has absorbed."""
        node = self._node(port)
        assert node is not None
        assert node.graph is not None
        assert node.inputs[0] is not None
        ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[0], replace_graph_outputs=True)
        node.graph.remove(node, safe=True)

    def _weight(self, node: ir.Node, sites: Sequence[Site]) -> ir.Value:
        """One tensor of the file, from the weights that it holds. A recurrent layer has one for each direction."""
        parts = [self._mark(WEIGHT, site.port, node, like=self._deployment.layers[site].weight) for site in sites]
        parts = [self._restored(node, site.port, part) for site, part in zip(sites, parts, strict=True)]
        places, shape = zip(*(self._places(site.port) for site in sites), strict=True)
        whole = torch.arange(shape[0].numel()).view(shape[0])
        if len(sites) == 1 and torch.equal(places[0], whole):
            return parts[0]
        if len(sites) == 1 and whole.dim() == 2 and torch.equal(places[0], whole.T):
            return self._op(node, "Transpose", parts, perm=[1, 0])
        rows = torch.cat(places)
        order = rows[:, 0].argsort() if rows.dim() == 2 else None
        if order is None or not torch.equal(rows[order].flatten(), whole.flatten()):
            raise self._unreachable(f"the weight of {sites[0].name}", sites[0].port)
        gathered = self._op(node, "Gather", [self._op(node, "Concat", parts, axis=0), self._literal(node, order)])
        return self._op(node, "Reshape", [gathered, self._literal(node, torch.tensor(whole.shape))])

    def _constant(self, port: Port, values: Tensor) -> None:
        """A bias, or the gain of a norm."""
        (tape, call), node = self._tapes.find(port.key), self._node(port)
        assert node is not None
        if port.position >= len(call.inputs):
            self._add_bias(node, port, values)
            return
        slot = call.inputs[port.position]
        # A Gemm gets an integer kernel only if its bias has one axis.
        is_flat = node.op_type == "Gemm" and any(site.port.key == port.key for site in self._deployment.quantizers)
        if torch.equal(values, replay(tape, {}, want=[slot])[slot]) and not (is_flat and slot not in tape.constants):
            return
        tensors = file_tensors(self._tapes, port)
        places, shape = self._places(port) if tensors and node not in self._looped else (None, torch.Size())
        if places is None or not torch.equal(places.flatten(), torch.arange(shape.numel())):
            raise self._unreachable("a repair", port)
        arranged = self._mark(CONSTANT, port, node, like=values if is_flat else values.view(shape))
        node.replace_input_with(self._position(node, port, tensors), arranged)

    def _add_bias(self, node: ir.Node, port: Port, values: Tensor) -> None:
        bias = self._mark(CONSTANT, port, node, like=values)
        is_plain = node.attributes.get_float("alpha", 1.0) == 1 and not any(node.inputs[2:])
        if node.op_type in _TAKES_A_BIAS or (node.op_type in ("Gemm", "FusedGemm") and is_plain):
            node.resize_inputs(max(len(node.inputs), 3))
            node.replace_input_with(2, bias)
            node.attributes.pop("beta", None)
        elif node.op_type in ("MatMul", "Gemm") and node.attributes.get_float("alpha", 1.0) == 1:
            product = node.outputs[0]
            readers, add = list(product.uses()), self._new_node("Add", [product, bias], like=product)
            node.append(add)
            for reader, position in readers:
                reader.replace_input_with(position, add.outputs[0])
        else:
            raise self._unreachable("a repair", port)

    def _places(self, port: Port) -> tuple[Tensor, torch.Size]:
        """For each value at an operand, its place in the file's tensor; and that tensor's shape."""
        slot = file_tensors(self._tapes, port)[0].slot
        held = self._tapes.find(port.key)[0].values[slot]
        shape = torch.Size(held.shape)
        return as_at_port(
            self._tapes, port, slot, torch.arange(shape.numel(), device=held.device).view(shape)
        ).cpu(), shape

    def _node(self, port: Port) -> ir.Node | None:
        """None for an input."""
        return self._nodes.get(node_name(self._tapes, port.key))

    def _position(self, node: ir.Node, port: Port, tensors: Sequence[FileTensor]) -> int:
        names = {each.name for each in tensors}
        positions = [position for position, name in enumerate(self._operands[node]) if name in names]
        return port.position if port.position in positions else positions[0]

    def _mark(
        self, kind: str, port: Port, reader: ir.Node, source: ir.Value | None = None, *, like: Tensor | None = None
    ) -> ir.Value:
        """A placeholder before its reader: for the tensor `source`, or for a constant that is `like` this one."""
        node = self._placeholder(kind, port, source)
        if like is not None:
            node.outputs[0].dtype, node.outputs[0].shape = from_torch_dtype(like.dtype), ir.Shape(like.shape)
        reader.prepend(node)
        return node.outputs[0]

    def _placeholder(self, kind: str, port: Port, source: ir.Value | None) -> ir.Node:
        self.ports.append(port)
        return self._new_node(kind, [source] if source else [], like=source, domain=DOMAIN, index=len(self.ports) - 1)

    def _op(self, reader: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
        reader.prepend(node := self._new_node(op_type, inputs, **attributes))
        node.outputs[0].type = inputs[0].type if inputs else None
        return node.outputs[0]

    def _literal(self, reader: ir.Node, values: Tensor) -> ir.Value:
        return self._op(reader, "Constant", [], value=ir.tensor(np.asarray(values)))

    def _new_node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        like: ir.Value | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        name = next(self._fresh_names)
        result = ir.Value(name=name, type=like.type if like else None, shape=like.shape if like else None)
        return ir.node(op_type, inputs, attributes, domain=domain, outputs=[result], name=name)

    @functools.cached_property
    def _fresh_names(self) -> Iterator[str]:
        taken = names_in(self.model.graph)
        return (name for number in range(1 << 30) if (name := f"qwidget/{number}") not in taken)

    def _refuse_unseen_readers(self, value: ir.Value) -> None:
        readers = (
            node for node in value.consumers() if node.domain != DOMAIN and node.op_type not in ("Shape", "Size")
        )
        unseen = [
            str(node.name or node.op_type)
            for node in readers
            if node not in self._ran and node.graph is not value.graph
        ]
        if unseen:
            raise QwidgetError(
                f"The tensor {value.name} is rescaled, and {listed(unseen)} reads it in a branch that no batch took. "
                "Analyse a batch that takes that branch too, or turn the rescaling off."
            )

    def _unreachable(self, what: str, port: Port) -> QwidgetError:
        node = self._node(port)
        assert node is not None
        where = "in the body of a loop" if node in self._looped else f"inside a {node.op_type} node"
        return QwidgetError(
            f"The ONNX graph cannot hold {what}, which lies {where} ({node_name(self._tapes, port.key)}). "
            "What fits is fp32 without repairs there, or the file from before its nodes were fused."
        )
