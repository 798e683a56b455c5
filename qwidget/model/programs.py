"""Running an FX or exported graph as the model it was made from: with its module paths, and in eval mode."""

import copy
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import fx
from torch.overrides import handle_torch_function

from qwidget.ops import kinds
from qwidget.trees import printable

# Export writes the mode into each call: the position and name of the argument, and its value in eval mode.
_IN_EVAL_MODE: dict[str, tuple[int, str, Any]] = {
    kinds.BATCH_NORM: (5, "training", False),
    kinds.ATTENTION: (4, "dropout_p", 0.0),
    **dict.fromkeys(kinds.DROPOUTS, (2, "train", False)),
}

T = TypeVar("T")
Origin = tuple[str, str, tuple[str, ...]]
"""A module's path, a word for this call of it, and its classes."""


def enter_scope(*scope: Any) -> Any:
    """Tell the tracer which module the next calls came from. It gives the scope until now, if there is a tracer."""
    return handle_torch_function(enter_scope, (), *scope) if torch._C._is_torch_function_mode_enabled() else None


def name_tensors(tensors: Mapping[str, torch.Tensor]) -> None:
    """Tell the tracer what an ONNX file calls these tensors."""
    if torch._C._is_torch_function_mode_enabled():
        handle_torch_function(name_tensors, (), tensors)


def off_tape(work: Callable[[], T]) -> T:
    """Run `work` where the tracer does not see it. Nothing that it returns may change with quantization."""
    itself: Callable[..., T] = off_tape
    return handle_torch_function(itself, (), work) if torch._C._is_torch_function_mode_enabled() else work()


def traceable_forward(module: fx.GraphModule, path: str) -> Callable[..., Any]:
    """A forward method for `module`, which lies at `path`. Its own graph is not changed."""
    graph = copy.deepcopy(module.graph)
    origins = {node: _origin(node) for node in graph.nodes if node.op.startswith("call_")}
    paths = {name for name, _, _ in origins.values()} | {name for name, _ in module.named_modules()}
    parents = {name.rsplit(".", depth)[0] for name in paths for depth in range(1, name.count(".") + 1)}
    calls: dict[tuple[str, str], int] = {}
    for node, (name, call, classes) in origins.items():
        if node.op == "call_module":
            continue
        _leave_training(node)
        number = calls.setdefault((name, call), len(calls))
        with graph.inserting_before(node):
            scope = printable(f"{path}.{name}".strip(".")), number, classes, bool(name) and name not in parents
            graph.call_function(enter_scope, scope)
    return types.MethodType(type(fx.GraphModule(module, graph)).forward, module)


def _origin(node: fx.Node) -> Origin:
    call, (name, cls) = next(reversed(node.meta.get("nn_module_stack", {}).items()), ("", ("", "")))
    if name:
        return name, call, (cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__name__}",)
    # torchao's rewrites lose the origin of a batch norm, but its statistics still tell it.
    held = [str(source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    if held and _op_type(node) == kinds.BATCH_NORM:
        return held[0].rpartition(".")[0], node.name, ()
    return "", "", ()


def _op_type(node: fx.Node) -> str | None:
    return kinds.name_of(node.target)[0] if isinstance(node.target, torch._ops.OpOverload) else None


def _leave_training(node: fx.Node) -> None:
    op_type = _op_type(node)
    if op_type not in _IN_EVAL_MODE or (op_type == kinds.BATCH_NORM and node.args[3] is None):  # no statistics
        return
    position, name, value = _IN_EVAL_MODE[op_type]
    if position < len(node.args):
        node.update_arg(position, value)
    elif name in node.kwargs:
        node.update_kwarg(name, value)
