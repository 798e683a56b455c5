"""The nodes and tensors of an ONNX file at which a plan's sites lie, where ONNX Runtime's quantizer reaches."""

from collections import Counter
from collections.abc import Collection, Iterable

import onnx_ir as ir

from qwidget.errors import QwidgetError
from qwidget.export.layers import by_reason, listed, outline, refuse
from qwidget.model.onnx.steps import Program
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site
from qwidget.tape.graph import Graph
from qwidget.tape.onnx_names import file_tensors, node_name
from qwidget.tape.tape import Port

OPENING = "ONNX Runtime's quantizer cannot be told"
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_PREPARE = "What fits is an analysis of the file that onnxruntime.quantization.quant_pre_process makes of this one."


class FileSites:
    """Making one refuses the quantized sites that are out of the quantizer's reach."""

    def __init__(self, program: Program, tapes: Graph, plan: Plan) -> None:
        self.graph, self.opset = program.file.model.graph, program.opsets.get("", 0)
        names = Counter(node.name for node in self.graph)
        # The types of which some node has no name of its own, so that it cannot be left out alone.
        self.mixed_up = {node.op_type for node in self.graph if not node.name or names[node.name] > 1}
        self._program, self._tapes = program, tapes
        self._values = ir.convenience.create_value_mapping(self.graph)
        self.dtypes = {
            name: tape.values[slot].dtype for tape in tapes.tapes for slot in tape.named for name in tape.named[slot]
        }
        refuse(OPENING, by_reason((site, self._objection(site)) for site in outline(plan).schemes))

    def node(self, site: Site) -> ir.Node:
        """That of a site which is not on an input of the graph."""
        return self.node_of(site.port.key)

    def node_of(self, key: str) -> ir.Node:
        return self._program.by_name[node_name(self._tapes, key)].node

    def values(self, port: Port) -> list[ir.Value]:
        """The tensor at a port, under each of its names."""
        return [self._values[each.name] for each in file_tensors(self._tapes, port) if each.name in self._values]

    def is_transposed(self, site: Site) -> bool:
        return file_tensors(self._tapes, site.port)[0].slot != self._tapes.find(site.port.key)[0].slot(site.port)

    def names_to_exclude(self, others: Iterable[ir.Node], chosen: Collection[ir.Node]) -> list[str]:
        names = dict.fromkeys(node.name or "" for node in others)
        if clashing := [str(node.outputs[0].name) for node in chosen if (node.name or "") in names]:
            raise QwidgetError(
                f"{OPENING} which nodes to leave in float: it knows them by name, and the nodes that make "
                f"{listed(sorted(clashing))} have none of their own. Give each node a name, and analyse that file."
            )
        return list(names)

    def _objection(self, site: Site) -> str | None:
        values = self.values(site.port)
        if not values or values[0].graph is not self.graph:
            return "it lies inside a node or a branch, where that tool does not go. What fits is fp32."
        if site.folds:
            return f"a batch norm is folded into it, which that tool does not do. {_PREPARE}"
        if site.is_weight and not any(value.is_initializer() for value in values):
            return f"that tool takes only an initializer for a weight, and a node makes this one. {_PREPARE}"
        return None
