"""What the file calls the node and the tensor at a port, where the model is an ONNX graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.ops.kinds import Kind
from qwidget.tape.graph import Graph
from qwidget.tape.replay import replay
from qwidget.tape.tape import Port, Tape


class FileTensor(NamedTuple):
    name: str
    slot: int  # that of the port, unless calls within the node move values between the two


def node_name(graph: Graph, key: str) -> str:
    """The key of `Program.by_name` for the node that made this call; empty for an input."""
    return graph.find(key)[1].scope.node


def file_tensors(graph: Graph, port: Port) -> list[FileTensor]:
    """The names of the tensor that the node reads at this operand, or makes of this result, in the graph's order.

    There are several where a node such as `Identity` makes no call, and none for a step inside a fused node.
    """
    tape, node = graph.find(port.key)
    slot = (node.outputs if port.is_result else node.inputs)[port.position]
    while not (names := names_of(tape, slot)):
        steps = tape.readers[slot] if port.is_result else [tape.producer.get(slot, -1)]
        if len(steps) != 1 or steps[0] < 0:
            return []
        step = tape.nodes[steps[0]]
        if step.kind is not Kind.MOVE or step.scope != node.scope:
            return []
        slot = step.outputs[0] if port.is_result else step.inputs[0]
    return [FileTensor(name, slot) for name in names]


def names_of(tape: Tape, slot: int) -> list[str]:
    held = [tape.constants[slot].name] if slot in tape.constants else []
    return held + tape.named.get(slot, [])


def as_at_port(graph: Graph, port: Port, slot: int, values: Tensor) -> Tensor:
    """`values`, laid out like the constant in `slot`, after the moves that take that constant to the operand `port`."""
    tape, node = graph.find(port.key)
    operand = node.inputs[port.position]
    if operand == slot:
        return values
    with torch.no_grad():
        return replay(tape, {slot: values}, want=[operand])[operand]
