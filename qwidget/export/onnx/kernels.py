"""Which kernel a runtime picks for each op in the whole graph.

A runtime renames and merges nodes, but builds the new names from the old. So each op's nodes and values get a tag in
their names, and the kernels that still show that tag are the op's.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import onnx

from qwidget.export.onnx.lowered import Lowered
from qwidget.export.onnx.runtime import INTEGER_KERNELS, QUANTIZERS, RuntimeSession, nested
from qwidget.ops import kinds
from qwidget.sites.layout import Layout, Op

_TAG = re.compile(r"@op(\d+)@")
_PRODUCT = re.compile(r"Conv(?!ert)|Gemm|MatMul|FullyConnected|Attention|Einsum|LSTM|GRU|RNN")
_PLUMBING = re.compile(r"Reorder|Transpose$|Identity|Shape$|Sum$|Cast$")  # a runtime or the export may have added it


class ChosenKernel(NamedTuple):
    name: str
    is_integer: bool


def tagged(lowered: Lowered, layout: Layout) -> Lowered:
    """A copy in which each node and inner value bears the number of the op that it belongs to."""
    model = onnx.ModelProto()
    model.CopyFrom(lowered.model)
    graph = model.graph
    nodes = list(nested(graph.node))
    graphs = [graph, *(attribute.g for node in nodes for attribute in node.attribute)]
    makers = {name: node for node in nodes for name in node.output if name}
    fixed = {value.name for each in graphs for value in each.output}
    renamed: dict[str, str] = {}
    for number, op in enumerate(layout.ops):  # in execution order, so what is left behind a result is that op's
        pending = [lowered.values[op.result]] if op.result and op.result in lowered.values else []
        while pending:
            if (name := pending.pop()) in makers and name not in renamed:
                node = makers[name]
                node.name = f"@op{number}@{node.name or name}"
                renamed |= {each: each if each in fixed else f"@op{number}@{each}" for each in node.output if each}
                pending += node.input
    for node in nodes:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    for value in (value for each in graphs for value in each.value_info):
        value.name = renamed.get(value.name, value.name)
    return lowered._replace(model=model)


def by_op(layout: Layout, kernels: Iterable[tuple[ChosenKernel, str]]) -> dict[Op, ChosenKernel]:
    """From each kernel that runs and the names that it goes by. An op that left no trace in them is left out."""
    found: dict[Op, list[ChosenKernel]] = {}
    for kernel, names in kernels:
        for number in set(_TAG.findall(names)):
            found.setdefault(layout.ops[int(number)], []).append(kernel)
    return {op: principal for op, each in found.items() if (principal := _principal(op, each))}


def _principal(op: Op, kernels: list[ChosenKernel]) -> ChosenKernel | None:
    """The kernels that do the op's own work, as one."""
    working = [each for each in kernels if each.name not in QUANTIZERS]
    products = [each for each in working if _PRODUCT.search(each.name)]
    if op.flops:
        chosen = products or working
    elif op.op_type == kinds.INPUT:
        chosen = [each for each in kernels if each.name in QUANTIZERS][:1]
    elif op.moves:  # those before the last work out its sizes
        chosen = ([each for each in working if not _PLUMBING.match(each.name)] or working)[-1:]
    else:
        chosen = [each for each in working if not _PLUMBING.match(each.name)]
    if not chosen:
        return None
    return ChosenKernel(
        " + ".join(dict.fromkeys(each.name for each in chosen)), all(each.is_integer for each in chosen)
    )


def onnxruntime_kernels(lowered: Lowered, layout: Layout) -> dict[Op, ChosenKernel]:
    """Under the default session options."""
    graph = RuntimeSession(tagged(lowered, layout), optimized=True, precise=False, inspect=True).kernels
    kernels = (
        (ChosenKernel(node.op_type, node.op_type.startswith(INTEGER_KERNELS)), " ".join([node.name, *node.output]))
        for node in nested(graph.node)
    )
    return by_op(layout, kernels)
