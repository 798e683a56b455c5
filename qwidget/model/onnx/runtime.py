"""Running a graph, or one node of it, in ONNX Runtime."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor

from qwidget.ops.decompositions import one_op

_NEWEST_IR = 10  # ONNX Runtime refuses a version that it does not know, even where the graph needs nothing of it


def to_tensor(array: np.ndarray) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C").view(array.dtype.str))


def open_session(
    model: bytes | Path, *, optimized: bool = False, settings: Mapping[str, str] = {}
) -> ort.InferenceSession:
    """Unless `optimized`, every node runs as it is written."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    for name, value in {"session.intra_op.allow_spinning": "0", **settings}.items():
        options.add_session_config_entry(name, value)
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session: ort.InferenceSession, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors in and out. What torch cannot hold, such as text, stays as the runtime has it."""

    def given(x: Any) -> Any:
        return x.numpy(force=True) if isinstance(x, Tensor) else list(map(given, x)) if isinstance(x, list) else x

    def taken(x: Any) -> Any:
        is_numeric = isinstance(x, np.ndarray) and x.dtype.kind in "biuf"
        return to_tensor(x) if is_numeric else list(map(taken, x)) if isinstance(x, list) else x

    results = session.run(None, {name: given(x) for name, x in feeds.items()})
    return {output.name: taken(x) for output, x in zip(session.get_outputs(), results, strict=True)}


def with_outputs(proto: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """A copy that also returns these tensors."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    known = {output.name for output in proto.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in known)
    return copy


@dataclass(frozen=True, repr=False)
class Kernel:
    """One node as a model of its own, which can be pickled for an executor's workers."""

    op_type: str
    model: bytes
    inputs: tuple[str, ...]
    device: torch.device = field(compare=False)

    @staticmethod
    def of(node: ir.Node, opsets: Mapping[str, int], feeds: Mapping[str, Any], device: torch.device) -> "Kernel":
        inputs = [onnx.helper.make_value_info(name, _type_of(x)) for name, x in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name]
        graph = onnx.helper.make_graph([ir.to_proto(node)], "node", inputs, outputs)
        imports = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
        model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=_NEWEST_IR)
        return Kernel(node.op_type, model.SerializeToString(), tuple(feeds), device)

    def __repr__(self) -> str:
        return f"{self.op_type} {hashlib.blake2b(self.model, digest_size=8).hexdigest()}"


def _type_of(x: Any) -> onnx.TypeProto:
    if isinstance(x, list):
        return onnx.helper.make_sequence_type_proto(_type_of(x[0] if x else np.float32(0)))
    dtype = np.dtype(str(x.dtype).removeprefix("torch.")) if isinstance(x, Tensor) else x.dtype
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), None)


_kernel_session = functools.lru_cache(maxsize=256)(open_session)


@one_op
def onnxruntime(kernel: Kernel, *inputs: Any) -> tuple[Any, ...]:
    """The call that stands on the tape for a node that has no torch form."""
    results = run_session(_kernel_session(kernel.model), dict(zip(kernel.inputs, inputs, strict=True)))
    return tuple(x.to(kernel.device) if isinstance(x, Tensor) else x for x in results.values())
