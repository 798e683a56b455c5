"""The nodes of a graph, made ready to run: each with its name, its module and its entry in the table."""

import ast
import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.model.onnx.known import Known
from qwidget.model.onnx.ops import TABLE
from qwidget.model.onnx.ops.table import CONTEXT
from qwidget.model.onnx.reading import OnnxFile
from qwidget.model.onnx.runtime import to_tensor
from qwidget.trees import printable

Form = Literal["tensor", "operand", "numbers"]

CONTROL_FLOW = ("If", "Loop")
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "Normalization")  # with one channel, their vectors hold one value
MARK = "Mark"  # stands for a quantizer in another tool's graph, and has to be on the tape to be seen


@dataclass(eq=False)
class Step:
    name: str
    module: str
    node: ir.Node
    inputs: list[ir.Value | None]
    function: Callable[..., Any] | None = None  # with the attributes filled in; None to run in ONNX Runtime
    forms: tuple[Form, ...] = ()  # how the function takes each input
    takes_device: bool = False
    frees: tuple[ir.Value, ...] = ()  # the values that no later step reads


class Program:
    """A file's graph and subgraphs as steps, and its constants as tensors."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.opsets = dict(file.model.opset_imports)
        self.steps: dict[ir.Graph, list[Step]] = {}
        self.by_name: dict[str, Step] = {}
        self.constants: dict[ir.Value, Any] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.fixed: set[ir.Value] = set()  # the values that depend on no input
        self.feeds: dict[tuple[bool, ...], dict[str, Tensor]] = {}  # the first for each way through its `If` nodes
        self.notes: list[str] | None = None  # what the check against ONNX Runtime found; None until it has run
        self._add(file.model.graph)

    def _add(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            self._hold(value, value.const_value)
        self.steps[graph] = steps = []
        for node in _needed(graph):
            if node.op_type == "Constant" and not node.domain and "sparse_value" not in node.attributes:
                self._hold(node.outputs[0], ir.convenience.get_const_tensor(node.outputs[0]))
                continue
            inputs = list(node.inputs)
            while inputs and inputs[-1] is None:
                inputs.pop()
            step = Step(self._name(node), _module(node), node, inputs)
            self.by_name[step.name] = step
            steps.append(step)
            if node.op_type in CONTROL_FLOW:
                for subgraph in subgraphs(node):
                    self._add(subgraph)
            else:
                self._look_up(step)
                if node.op_type not in RANDOM and self.fixed.issuperset(reads(node)):
                    self.fixed.update(node.outputs)
        last_reader = {value: step for step in steps for value in reads(step.node)}
        for value, step in last_reader.items():
            if value.graph is graph and value not in self.constants and not value.is_graph_output():
                step.frees += (value,)

    def _name(self, node: ir.Node) -> str:
        first_output = next((value.name for value in node.outputs if value.name), node.op_type)
        name = printable(node.name if node.name and node.name not in self.by_name else first_output)
        while name in self.by_name:
            name += "'"
        return name

    def _hold(self, value: ir.Value, tensor: Any) -> None:
        try:
            array = tensor.numpy()
        except Exception as error:
            raise QwidgetError(
                f"{self.file.name} is damaged: the data of {value.name!r} do not fit its shape and type ({error}). "
                "Download or export it again."
            ) from error
        self.fixed.add(value)
        held = _constant(array)
        is_of_a_layer = any(node.op_type.endswith(_LAYERS) for node in value.consumers())
        is_number = array.size <= 1 and array.ndim <= 1 and not is_of_a_layer
        if isinstance(held, Known) and held.dtype.is_floating_point and not is_number:
            name = value.name or ""
            while name in self.parameters:  # two branches may use one name
                name += "'"
            held = self.parameters[name] = nn.Parameter(held.tensor, requires_grad=False)
        self.constants[value] = held

    def _look_up(self, step: Step) -> None:
        node = step.node
        entry = TABLE.get(f"{node.domain}.{node.op_type}".lstrip("."))
        if entry is None or subgraphs(node):
            return
        function, signature = entry
        outputs = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=1)
        constant = tuple(value in self.fixed for value in step.inputs)
        context = dict(zip(CONTEXT, (self.opsets.get(node.domain, 1), outputs, constant, None), strict=True))
        keywords = attributes(node) | {name: x for name, x in context.items() if name in signature.parameters}
        with contextlib.suppress(TypeError):  # an input or an attribute that the function does not know
            signature.bind(*step.inputs, **keywords)
            step.function, step.takes_device = functools.partial(function, **keywords), "device" in keywords
            step.forms = _forms(function, len(step.inputs))


@functools.lru_cache(maxsize=512)
def _forms(function: Callable[..., Any], count: int) -> tuple[Form, ...]:
    forms: list[Form] = []
    for parameter in inspect.signature(function).parameters.values():
        types = {parameter.annotation, *typing.get_args(parameter.annotation)}
        form: Form = "numbers" if Tensor not in types else "operand" if float in types else "tensor"
        forms += [form] * (count if parameter.kind is parameter.VAR_POSITIONAL else 1)
    return tuple(forms[:count])


def _constant(array: np.ndarray) -> Any:
    """Text stays an array, which only ONNX Runtime reads."""
    return Known(to_tensor(array)) if array.dtype.kind in "biuf" or array.dtype.name == "bfloat16" else array


def attributes(node: ir.Node) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(value)
        return _constant(value.numpy()) if hasattr(value, "numpy") else value

    return {name: plain(attribute.value) for name, attribute in node.attributes.items()}


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from the graphs around them."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        inner = [*(value for each in graph for value in reads(each)), *graph.outputs]
        found += [value for value in inner if value.graph is not graph]
    return list(dict.fromkeys(found))


def _needed(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that some output depends on."""
    wanted, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def _module(node: ir.Node) -> str:
    """`/layer1/layer1.0/conv1/Conv` is in `layer1.0.conv1`. Torch's newer exporter keeps that in the metadata."""
    parts = [part for part in (node.name or node.outputs[0].name or "").split("/")[:-1] if part]
    kept = [part for part, after in zip(parts, [*parts[1:], ""], strict=False) if not after.startswith(f"{part}.")]
    return printable(".".join(kept) or _exported_from(node.metadata_props))


def _exported_from(metadata: Mapping[str, str]) -> str:
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError, SyntaxError):
        return str(ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"])[-2])
    return ""
