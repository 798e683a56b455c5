"""A user's graph keeps its opset, unless a quantizer needs a later one."""

import contextlib
from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnxscript import version_converter

from qwidget.errors import QwidgetError
from qwidget.export.layers import Deployment
from qwidget.export.onnx.capture import OPSET, quietly
from qwidget.export.onnx.lowered import DOMAIN
from qwidget.export.onnx.schemes import BYTES, storage
from qwidget.numerics.blocks import Blocks
from qwidget.numerics.stored import Stored

_PER_AXIS = 13  # the first opset with a scale for each channel


def needed_opset(deployment: Deployment) -> int:
    def needed(quantizer: object, stored: ir.DataType) -> int:
        has_groups = isinstance(quantizer, Blocks) and quantizer.scheme.group_size
        has_groups = has_groups or (isinstance(quantizer, Stored) and quantizer.scale.shape[1] > 1)
        is_plain = stored in (*BYTES, ir.DataType.FLOAT16, ir.DataType.BFLOAT16) and not has_groups
        return _PER_AXIS if is_plain else OPSET

    return max((needed(each, storage(each.dtype)) for each in deployment.quantizers.values()), default=0)


def upgrade(model: ir.Model, opset: int, file_name: str) -> None:
    """In place. ONNX's converter drops metadata and names free axes anew, so those are put back."""
    old, present = model.graph, model.opset_imports.get("", opset)
    if present < opset:
        nodes = {node.outputs[0].name: node for node in old.all_nodes()}
        with quietly(), _runtimes_ops_aside(model, present):
            version_converter.convert_version(model, opset, fallback=True)
        if model.opset_imports.get("") != opset:
            raise QwidgetError(
                f"These quantizers need opset {opset}, and ONNX cannot convert {file_name} from its opset {present}. "
                f"Export the float model again at opset {opset}."
            )
        new = model.graph
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
        for mine, theirs in zip((*new.inputs, *new.outputs), (*old.inputs, *old.outputs), strict=True):
            mine.shape, mine.doc_string = theirs.shape or mine.shape, theirs.doc_string
        for node in (each for each in new.all_nodes() if each.outputs[0].name in nodes):
            node.metadata_props.update(nodes[node.outputs[0].name].metadata_props)
    least = onnx.helper.find_min_ir_version_for(
        [onnx.helper.make_opsetid("", max(present, opset))], ignore_unknown=True
    )
    model.ir_version = max(model.ir_version, least, 4)  # before 4, every initializer had to be an input


@contextlib.contextmanager
def _runtimes_ops_aside(model: ir.Model, opset: int) -> Iterator[None]:
    """ONNX Runtime's optimizer writes its own norms into ONNX's domain, where the converter would stop at them."""
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, opset):
            node.domain = DOMAIN
    yield
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN and "index" not in node.attributes:  # it is no placeholder
            node.domain = ""
