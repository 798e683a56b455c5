"""A tensor that is filled piece by piece has a version for each write. Holding all would take quadratic memory."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from qwidget.model.environment import measuring
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.replay import Values, replay
from qwidget.tape.tape import Interceptor, Tape

K = TypeVar("K", bound=Hashable)

_MANY = 8  # writes to one tensor
_RECENT = 4  # versions at hand, so that reading them in order makes each once


def passing_versions(tape: Tape) -> frozenset[int]:
    """The slots of the versions that a later one replaces, in long runs of writes, and of the views of them."""
    previous: dict[int, int] = {}
    for node in tape.nodes:
        if node.kind is Kind.ALIAS:
            previous[node.outputs[0]] = node.inputs[1]
        elif node.call.op_type in kinds.WRITES and node.inputs and node.outputs:
            previous[node.outputs[0]] = node.inputs[node.call.writes or 0]
    found: set[int] = set()
    for slot in previous.keys() - previous.values():
        chain = []
        while (slot := previous[slot]) in previous:
            chain.append(slot)
        found.update(chain if len(chain) >= _MANY else ())
    for node in tape.nodes if found else ():
        if not node.fresh and node.call.writes is None and not found.isdisjoint(node.inputs[:1]):
            found.update(node.outputs)
    return frozenset(found - set(tape.outputs.values()))


class RunValues(Mapping[K, Tensor]):
    """The values of a run under any names. The passing versions, which it did not keep, are made when asked for."""

    def __init__(
        self, tape: Tape, values: Values, intercept: Interceptor, slots: Mapping[K, int | None], device: torch.device
    ) -> None:
        self._tape, self._intercept, self._device = tape, intercept, device
        self._values = values | {slot: held.frozen for slot, held in tape.constants.items()}
        passing = passing_versions(tape)
        self._slots = {name: slot for name, slot in slots.items() if slot in self._values or slot in passing}
        self._recent: Values = {}

    def __getitem__(self, name: K) -> Tensor:
        slot = self._slots[name]
        assert slot is not None
        return self._values[slot] if slot in self._values else self.including([slot])[slot]

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def __iter__(self) -> Iterator[K]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def including(self, slots: Iterable[int]) -> Values:
        """The kept values by slot, with these among them."""
        if not (missing := [slot for slot in slots if slot not in self._values]):
            return self._values
        with measuring(self._device):
            found = replay(self._tape, self._values | self._recent, self._intercept, want=missing, keep=self._recent)
        self._recent = dict([*self._recent.items(), *((slot, found[slot]) for slot in missing)][-_RECENT:])
        return self._values | {slot: found[slot] for slot in missing}
