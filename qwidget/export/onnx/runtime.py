"""Running a QDQ model in ONNX Runtime, whole or with every op cut off from the ops before it."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from qwidget.export.onnx.capture import Inexpressible
from qwidget.export.onnx.lowering import Lowered
from qwidget.model.batches import Batch

PRECISE = "session.x64quantprecision"
FLOAT_PRODUCTS = "session.qdq_matmulnbits_accuracy_level"  # at 1, float activations meet integer weights unrounded
INTEGER_KERNELS = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulNBits")
DEQUANTIZE = "DequantizeLinear"
QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", DEQUANTIZE)


class RuntimeSession:
    """Unless `optimized`, every node runs as written. With `inspect`, `kernels` is the graph that really runs."""

    def __init__(
        self,
        model: onnx.ModelProto,
        *,
        optimized: bool,
        precise: bool = True,
        float_products: bool = False,
        inspect: bool = False,
        threads: int | None = None,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or torch.get_num_threads()
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if precise:
            options.add_session_config_entry(PRECISE, "1")
        if float_products:
            options.add_session_config_entry(FLOAT_PRODUCTS, "1")
        with tempfile.TemporaryDirectory(prefix="qwidget-") as folder:
            if inspect:
                options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            try:
                self._session = onnxruntime.InferenceSession(
                    model.SerializeToString(), options, providers=["CPUExecutionProvider"]
                )
            except Exception as error:
                raise _rejected(error) from error
            self.kernels = onnx.load(options.optimized_model_filepath).graph if inspect else model.graph
        self._inputs = input_types(model)

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        try:
            results = self._session.run(None, arrays_for(self._inputs, feed))
        except Exception as error:
            raise _rejected(error) from error
        names = (output.name for output in self._session.get_outputs())
        return {name: torch.from_numpy(np.asarray(x)) for name, x in zip(names, results, strict=True)}


def input_types(model: onnx.ModelProto) -> dict[str, int]:
    return {value.name: value.type.tensor_type.elem_type for value in model.graph.input}


def arrays_for(types: Mapping[str, int], feed: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    tensors = {
        name: feed[name].float() if kind == onnx.TensorProto.FLOAT else feed[name] for name, kind in types.items()
    }
    return {name: x.detach().cpu().contiguous().numpy() for name, x in tensors.items()}


def _rejected(error: Exception) -> Inexpressible:
    return Inexpressible(
        f"ONNX Runtime cannot run the exported graph: {str(error).strip()[:600]}\n"
        "Give the site at that node another dtype, or rewrite the op."
    )


def feed_for(lowered: Lowered, batch: Batch) -> dict[str, Tensor] | None:
    """The batch under the graph's names; None if it does not fit the graph's fixed sizes."""
    if not lowered.inputs.keys() <= batch.inputs.keys():
        return None
    feed = {name: batch.tensors[batch.inputs[given]] for given, name in lowered.inputs.items()}
    for value in lowered.model.graph.input:
        dims, shape = value.type.tensor_type.shape.dim, feed[value.name].shape
        if len(dims) != len(shape) or any(
            dim.HasField("dim_value") and dim.dim_value != size for dim, size in zip(dims, shape, strict=True)
        ):
            return None
    return feed


def cut(model: onnx.ModelProto, names: Collection[str], *, requantize: bool) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy in which these values are outputs, and the value that each of its new inputs stands for.

    Every reader gets an input of its own. With `requantize` it also gets the value's quantizer, without which ONNX
    Runtime would not pick an integer kernel.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    del graph.node[:]
    types = {value.name: value.type for value in model.graph.value_info}
    makers = {name: node for node in model.graph.node for name in node.output}
    cuts = dict.fromkeys(name for name in names if name in makers)
    graph.output.extend(
        onnx.helper.make_tensor_value_info(name, types[name].tensor_type.elem_type, None) for name in cuts
    )
    stands_for: dict[str, str] = {}

    def stand_in(name: str) -> str:
        value = f"{name}/fed_{len(stands_for)}"
        stands_for[value] = name
        graph.input.append(onnx.helper.make_value_info(value, types[name]))
        if not requantize or makers[name].op_type != DEQUANTIZE:
            return value
        quantize = makers[makers[name].input[0]]
        renamed = {each: f"{value}/{each}" for each in (*quantize.output, name)} | {quantize.input[0]: value}
        for maker in (quantize, makers[name]):
            graph.node.append(maker)
            twin = graph.node[-1]
            twin.input[:] = [renamed.get(each, each) for each in maker.input]
            twin.output[:] = [renamed[each] for each in maker.output]
            twin.name = twin.output[0]
        return renamed[name]

    for node in model.graph.node:
        inputs = [stand_in(name) if name in cuts else name for name in node.input]
        graph.node.append(node)
        graph.node[-1].input[:] = inputs
    return result, stands_for


def has_integer_kernel(makers: Mapping[str, onnx.NodeProto], name: str, *, moves: bool) -> bool:
    """Whether a cut graph makes this output with integer arithmetic or, if it `moves` values, from the codes alone."""
    nodes, pending = {}, [name]
    while pending:
        node = makers.get(pending.pop())
        if node is not None and node.output[0] not in nodes and node.op_type != "Shape":
            nodes[node.output[0]] = node
            pending += node.input
    kernels = [node for node in nodes.values() if node.op_type not in QUANTIZERS]
    if not moves:
        return any(node.op_type.startswith(INTEGER_KERNELS) for node in kernels)
    return bool(kernels) and [key for key, node in nodes.items() if node.op_type == DEQUANTIZE] == [name]
