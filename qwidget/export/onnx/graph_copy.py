"""A copy of a user's graph: where the ports of the tapes lie in it, and how placeholders and nodes are added."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.layers import listed
from qwidget.export.onnx.lowered import DOMAIN
from qwidget.export.onnx.moved import cancelling_layers, moved_factors
from qwidget.export.onnx.naming import names_in
from qwidget.model.onnx.steps import Program
from qwidget.recipes.plan import Plan
from qwidget.tape.graph import Graph
from qwidget.tape.onnx_names import FileTensor, file_tensors, node_name
from qwidget.tape.tape import Port


class GraphCopy:
    """`ports` has the port of each placeholder, by its index."""

    def __init__(self, program: Program, tapes: Graph, plan: Plan) -> None:
        self.model = program.file.model.clone()
        self.ports: list[Port] = []
        self.tapes = tapes
        graph = self.model.graph
        twins = dict(zip(program.file.model.graph.all_nodes(), graph.all_nodes(), strict=True))
        self._nodes = {name: twins[step.node] for name, step in program.by_name.items()}
        self._operands = {node: [value and value.name for value in node.inputs] for node in twins.values()}
        self._fixed = {value.name for value in program.fixed}
        self._has_free_axes = not all(x.is_initializer() or (x.shape and x.shape.is_static()) for x in graph.inputs)
        self._ran = {self._nodes.get(node.scope.node) for tape in self.tapes.tapes for node in tape.nodes}
        loops = (node for node in graph.all_nodes() if node.op_type in ("Loop", "Scan"))
        self.looped = {node for loop in loops for node in loop.attributes["body"].as_graph().all_nodes()}
        self.factors = moved_factors(plan)
        self._cancelling = {self.node(Port(key)) for key in cancelling_layers(self.tapes, plan, self.factors)}
        self._add_types()

    def _add_types(self) -> None:
        """The tapes know each tensor's dtype and rank. Its sizes hold only if those of the inputs are fixed."""
        graph = self.model.graph
        seen = {
            name: tape.values[slot] for tape in self.tapes.tapes for slot in tape.named for name in tape.named[slot]
        }
        for value in (each for node in graph.all_nodes() for each in node.outputs if each.name in seen):
            shape, dtype, *_ = seen[str(value.name)]
            value.dtype = from_torch_dtype(dtype)
            if value.shape is None and not value.is_graph_output():
                value.shape = ir.Shape([None] * len(shape) if self._has_free_axes else shape)

    def node(self, port: Port) -> ir.Node | None:
        """None for an input."""
        return self._nodes.get(node_name(self.tapes, port.key))

    def follows_sizes(self, port: Port) -> bool:
        """Whether the graph computes this constant from the sizes of its inputs, as it cuts a table of positions."""
        names = [each.name for each in file_tensors(self.tapes, port)]
        return self._has_free_axes and bool(names) and self._fixed.isdisjoint(names)

    def position(self, node: ir.Node, port: Port, tensors: Sequence[FileTensor]) -> int:
        names = {each.name for each in tensors}
        positions = [position for position, name in enumerate(self._operands[node]) if name in names]
        return port.position if port.position in positions else positions[0]

    def mark(
        self, kind: str, port: Port, reader: ir.Node, source: ir.Value | None = None, *, like: Tensor | None = None
    ) -> ir.Value:
        """A placeholder before its reader: for the tensor `source`, or for a constant that is `like` this one."""
        node = self.placeholder(kind, port, source)
        if like is not None:
            node.outputs[0].dtype, node.outputs[0].shape = from_torch_dtype(like.dtype), ir.Shape(like.shape)
        reader.prepend(node)
        return node.outputs[0]

    def placeholder(self, kind: str, port: Port, source: ir.Value | None) -> ir.Node:
        self.ports.append(port)
        return self.new_node(kind, [source] if source else [], like=source, domain=DOMAIN, index=len(self.ports) - 1)

    def op(self, reader: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
        reader.prepend(node := self.new_node(op_type, inputs, **attributes))
        node.outputs[0].type = inputs[0].type if inputs else None
        return node.outputs[0]

    def literal(self, reader: ir.Node, values: Tensor) -> ir.Value:
        return self.op(reader, "Constant", [], value=ir.tensor(np.asarray(values)))

    def new_node(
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

    def restored(self, reader: ir.Node, port: Port, x: ir.Value) -> ir.Value:
        """On the float model's scale, unless its reader takes it with the factor that another tool moved into it."""
        if port not in self.factors or reader in self._cancelling:
            return x
        reader.prepend(steps := self.by_factor("Div", port, x))
        return steps[-1].outputs[0]

    def by_factor(self, op_type: str, port: Port, x: ir.Value | None) -> list[ir.Node]:
        assert x is not None
        assert x.dtype is not None
        factor = self.new_node(
            "Constant", [], value=ir.tensor(self.factors[port].numpy(force=True).astype(x.dtype.numpy()))
        )
        return [factor, self.new_node(op_type, [x, factor.outputs[0]], like=x)]

    def refuse_unseen_readers(self, value: ir.Value) -> None:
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

    def unreachable(self, what: str, port: Port) -> QwidgetError:
        node = self.node(port)
        assert node is not None
        where = "in the body of a loop" if node in self.looped else f"inside a {node.op_type} node"
        return QwidgetError(
            f"The ONNX graph cannot hold {what}, which lies {where} ({node_name(self.tapes, port.key)}). "
            "What fits is fp32 without repairs there, or the file from before its nodes were fused."
        )
