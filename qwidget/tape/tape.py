"""A recorded forward pass in functional form: every value has a slot, and no slot is written twice."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwidget.model.constants import Constant
from qwidget.ops import kinds
from qwidget.ops.calls import Call, map_arguments
from qwidget.ops.kinds import Kind, Shape


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    map_arguments(value, Tensor, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


Interceptor = Callable[[Call, list[Tensor]], Any]
"""Runs a call on its operands, perhaps quantized. The same one serves replay and the real model."""


class ModuleCall(NamedTuple):
    """One call of a module."""

    path: str = ""
    call: int = 0
    classes: tuple[str, ...] = ()  # its class and the bases
    is_leaf: bool = False
    node: str = ""  # in an ONNX graph, the name of the node


class Port(NamedTuple):
    """One of the results, or one of the operands, of a call."""

    key: str
    position: int = 0
    is_result: bool = True


class Value(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    is_dense: bool


@dataclass(frozen=True)
class Node:
    call: Call
    kind: Kind
    scope: ModuleCall
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    fresh: bool = True  # its results share no memory with its operands
    expected: Any = None  # what a guard returned


@dataclass
class Tape:
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    constants: dict[int, Constant] = field(default_factory=dict)
    inputs: dict[str, int] = field(default_factory=dict)  # the slots that a batch fills
    input_names: dict[str, str] = field(default_factory=dict)  # under `forward`, the model's own names for them
    outputs: dict[str, int] = field(default_factory=dict)
    callers: dict[tuple[str, int], tuple[str, int]] = field(default_factory=dict)  # of each call of a module
    names: dict[str, int] = field(default_factory=dict)  # the slots of an ONNX graph's computed tensors
    samples: int = 1
    obstacle: str | None = None  # why it cannot be replayed

    def same_as(self, other: "Tape") -> bool:
        try:
            return self == other
        except (ValueError, RuntimeError):  # an array among the arguments
            return False

    def same_path(self, other: "Tape") -> bool:
        """Whether the two make the same calls on the same values, whatever their sizes."""
        return self.outputs == other.outputs and [(node.call.key, node.inputs) for node in self.nodes] == [
            (node.call.key, node.inputs) for node in other.nodes
        ]

    @cached_property
    def index(self) -> dict[str, int]:
        """The position of each call, by key."""
        return {node.call.key: position for position, node in enumerate(self.nodes)}

    @cached_property
    def named(self) -> dict[int, list[str]]:
        """`names` the other way round."""
        found: dict[int, list[str]] = {}
        for name, slot in self.names.items():
            found.setdefault(slot, []).append(name)
        return found

    @cached_property
    def producer(self) -> dict[int, int]:
        return {slot: position for position, node in enumerate(self.nodes) for slot in node.outputs}

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each slot, the positions of the nodes that read it; a model output counts as read by -1."""
        readers: list[list[int]] = [[] for _ in self.values]
        for position, node in enumerate(self.nodes):
            for slot in node.inputs:
                readers[slot].append(position)
        for slot in self.outputs.values():
            readers[slot].append(-1)
        return readers

    @cached_property
    def activations(self) -> frozenset[int]:
        """The slots that are not merely computed from parameters and other constants."""
        found = {slot for slot in range(len(self.values)) if slot not in self.constants} - self.producer.keys()
        for node in self.nodes:
            reads_one = node.kind is not Kind.FILL and not found.isdisjoint(self.data_inputs(node))
            if reads_one or kinds.makes_activation(node.call, node.kind):
                found.update(node.outputs)
        return frozenset(found)

    @cached_property
    def parameters(self) -> dict[int, tuple[str, ...]]:
        """For each slot that is a parameter or is computed from parameters alone, their names."""
        found: dict[int, tuple[str, ...]] = {
            slot: (held.name,) for slot, held in self.constants.items() if held.is_parameter
        }
        for node in self.nodes:
            names = tuple(dict.fromkeys(name for slot in self.data_inputs(node) for name in found.get(slot, ())))
            if names and node.kind is not Kind.FILL:
                found |= {slot: names for slot in node.outputs if slot not in self.activations}
        return found

    @cached_property
    def counts(self) -> frozenset[int]:
        """The float slots that are made of integers and only used to make integers, as in `(n / 2).ceil().long()`."""
        from_integers: set[int] = set()
        for node in self.nodes:
            floats = [slot for slot in self.data_inputs(node) if self.values[slot].dtype.is_floating_point]
            if not kinds.makes_activation(node.call, node.kind) and all(
                slot in from_integers or not (slot in self.activations or slot in self.parameters) for slot in floats
            ):
                from_integers.update(slot for slot in node.outputs if self.is_float(slot))
        found: set[int] = set()
        for slot in sorted(from_integers, reverse=True):
            readers = self.readers[slot]
            made = (each for reader in readers for each in self.nodes[reader].outputs)
            is_handed_on = any(reader < 0 or self.nodes[reader].kind is Kind.OPAQUE for reader in readers)
            if readers and not is_handed_on and all(each in found or self.is_integer(each) for each in made):
                found.add(slot)
        return frozenset(found)

    @staticmethod
    def data_inputs(node: Node) -> tuple[int, ...]:
        return node.inputs[:1] if node.call.op_type in kinds.BORROWS_METADATA else node.inputs

    def read_outputs(self, values: Mapping[int, Tensor]) -> dict[str, Tensor]:
        return {name: values[slot] for name, slot in self.outputs.items()}

    def is_float(self, slot: int) -> bool:
        """Whether it can be quantized, which a sparse or nested tensor cannot."""
        return self.values[slot].dtype.is_floating_point and self.values[slot].is_dense

    def is_integer(self, slot: int) -> bool:
        """Booleans count too."""
        return not (self.values[slot].dtype.is_floating_point or self.values[slot].dtype.is_complex)

    def slot(self, port: Port) -> int | None:
        """The slot that `port` names, or None if this pass did not make the call."""
        if port.key not in self.index:
            return None
        node = self.nodes[self.index[port.key]]
        slots = node.outputs if port.is_result else node.inputs
        return slots[port.position] if port.position < len(slots) else None
