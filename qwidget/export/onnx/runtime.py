"""Running a QDQ model in ONNX Runtime, whole or with every op cut off from the ops before it."""

import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from qwidget.errors import QwidgetError, is_out_of_memory
from qwidget.export.onnx.external import disk_fault, loadable, using_the_disk
from qwidget.export.onnx.lowered import Inexpressible, Lowered

PRECISE = "session.x64quantprecision"
INTEGER_KERNELS = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulNBits")
DEQUANTIZE = "DequantizeLinear"
QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", DEQUANTIZE)


class RuntimeSession:
    """Unless `optimized`, every node runs as written. With `inspect`, `kernels` is the graph that really runs."""

    def __init__(
        self,
        lowered: Lowered,
        *,
        optimized: bool,
        precise: bool = True,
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
        with loadable(lowered) as model:
            if inspect:
                self._session, self.kernels = _inspected(model, options)
            else:
                self._session, self.kernels = _session(model, options), lowered.model.graph
        self._inputs = input_types(lowered.model)

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        try:
            results = self._session.run(None, arrays_for(self._inputs, feed))
        except Exception as error:
            raise _rejected(error) from error
        names = (output.name for output in self._session.get_outputs())
        return {name: torch.from_numpy(np.asarray(x)) for name, x in zip(names, results, strict=True)}


def _session(model: bytes | str, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise _rejected(error) from error


def _inspected(
    model: bytes | str, options: onnxruntime.SessionOptions
) -> tuple[onnxruntime.InferenceSession, onnx.GraphProto]:
    """The runtime tells which kernels it chose only by writing its optimized graph to a file."""
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with using_the_disk(), tempfile.TemporaryDirectory(prefix="qwidget-") as folder:
        path = options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        try:
            return _session(model, options), onnx.load(path, load_external_data=False).graph
        except (Inexpressible, DecodeError) as error:
            options.optimized_model_filepath = ""
            _session(model, options)  # this raises too, if the graph is at fault
            raise disk_fault(f"ONNX Runtime could not save its graph in {tempfile.gettempdir()}") from error


def input_types(model: onnx.ModelProto) -> dict[str, int]:
    return {value.name: value.type.tensor_type.elem_type for value in model.graph.input}


def arrays_for(types: Mapping[str, int], feed: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    tensors = {
        name: feed[name].float() if kind == onnx.TensorProto.FLOAT else feed[name] for name, kind in types.items()
    }
    return {name: x.detach().cpu().contiguous().numpy() for name, x in tensors.items()}


def _rejected(error: Exception) -> QwidgetError:
    if is_out_of_memory(RuntimeError(error)) or "Failed to allocate memory" in str(error):
        return QwidgetError("ONNX Runtime ran out of memory on the exported graph. Free some, or pass smaller batches.")
    return Inexpressible(
        f"ONNX Runtime cannot run the exported graph: {str(error).strip()[:600]}\n"
        "Give the site at that node another dtype, or rewrite the op."
    )


def cut(model: onnx.ModelProto, names: Collection[str], *, requantize: bool) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy in which these values are outputs, and the value that each of its new inputs stands for.

    Every reader gets an input of its own. With `requantize` it also gets the value's quantizer, without which ONNX
    Runtime would not pick an integer kernel.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, wanted = result.graph, set(names)
    del graph.node[:]
    nodes = list(_with_branches_taken(model.graph, wanted, graph))
    types = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    makers = {name: node for node in nodes for name in node.output}
    cuts = dict.fromkeys(name for name in names if name in makers)
    outputs = {value.name for value in graph.output}
    graph.output.extend(
        onnx.helper.make_tensor_value_info(name, types[name].tensor_type.elem_type, None)
        for name in cuts
        if name not in outputs
    )
    stands_for: dict[str, str] = {}

    def stand_in(name: str) -> str:
        value = f"{name}/fed_{len(stands_for)}"
        stands_for[value] = name
        graph.input.append(onnx.helper.make_value_info(value, types[name]))
        quantize = makers.get(makers[name].input[0]) if makers[name].op_type == DEQUANTIZE else None
        if not requantize or quantize is None or quantize.op_type not in QUANTIZERS:
            return value
        renamed = {each: f"{value}/{each}" for each in (*quantize.output, name)} | {quantize.input[0]: value}
        for maker in (quantize, makers[name]):
            graph.node.append(maker)
            twin = graph.node[-1]
            twin.input[:] = [renamed.get(each, each) for each in maker.input]
            twin.output[:] = [renamed[each] for each in maker.output]
            twin.name = twin.output[0]
        return renamed[name]

    for node in nodes:
        reads = [[stand_in(name) if name in cuts else name for name in each.input] for each in nested([node])]
        graph.node.append(node)
        for each, inputs in zip(nested([graph.node[-1]]), reads, strict=True):
            each.input[:] = inputs
    return result, stands_for


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their branches and bodies."""
    for node in nodes:
        yield node
        yield from nested(each for attribute in node.attribute for each in attribute.g.node)


def _with_branches_taken(graph: onnx.GraphProto, wanted: set[str], outer: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes, with each `If` replaced by the one branch that makes a wanted value. `outer` gets its tensors."""
    for node in graph.node:
        branches = [each.g for each in node.attribute if node.op_type == "If"]
        made = [
            wanted.intersection(name for each in nested(branch.node) for name in each.output) for branch in branches
        ]
        taken = [branch for branch, own, other in zip(branches, made, made[::-1], strict=True) if own - other]
        if len(taken) != 1:
            yield node
            continue
        outer.initializer.extend(taken[0].initializer)
        outer.value_info.extend([*taken[0].value_info, *taken[0].output])
        yield from _with_branches_taken(taken[0], wanted, outer)
        for inner, name in zip(taken[0].output, node.output, strict=True):
            yield onnx.helper.make_node("Identity", [inner.name], [name])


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
