"""Which constants a value was made from, so that one line of code that applies several weights is several ops."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from qwidget.model.constants import Constant
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.tape import Node, Tape


class Origin(NamedTuple):
    word: str
    is_learned: bool


class Origins:
    """For each slot that does not depend on the batch, a word that is the same in every run and process."""

    def __init__(self) -> None:
        self._words: dict[int, str] = {}
        self._learned: set[int] = set()

    def __contains__(self, slot: int) -> bool:
        return slot in self._words

    def get(self, slot: int | None) -> Origin | None:
        return Origin(self._words[slot], slot in self._learned) if slot is not None and slot in self._words else None

    def add(self, slot: int, origin: Origin) -> None:
        self._words[slot] = origin.word
        if origin.is_learned:
            self._learned.add(slot)

    def add_constant(self, slot: int, held: Constant | None) -> None:
        self.add(slot, Origin(_digest(held.name if held else "constant"), held is not None and held.is_parameter))

    def add_node(self, node: Node) -> None:
        call = node.call
        sources = () if node.kind is Kind.FILL else Tape.data_inputs(node)
        if kinds.makes_activation(call, node.kind) or not all(slot in self._words for slot in sources):
            return
        # A weight that is only spread over the batch is the same weight at every batch size.
        arguments = None if node.kind is Kind.FILL or call.op_type in kinds.RESIZINGS else (call.args, call.kwargs)
        word = _digest(f"{call.op_type}{[self._words[slot] for slot in sources]}{arguments}")
        self._words.update({slot: f"{word}.{position}" for position, slot in enumerate(node.outputs)})
        if not self._learned.isdisjoint(sources):
            self._learned.update(node.outputs)

    def of_weights(self, op_type: str, inputs: Sequence[int]) -> str:
        """A word for the weights among the operands of a call; empty if there are none."""
        if op_type in kinds.AFFINE:
            return "".join(self._words.get(slot, "") for slot in inputs[1:2])
        if op_type in kinds.RECURRENT:  # the state before them may be a parameter in the first step only
            inputs = inputs[kinds.first_recurrent_weight(op_type) :]
        return " ".join(self._words[slot] for slot in inputs if slot in self._learned)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
