"""Reading every value of a run without holding them all."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from qwidget.model.environment import measuring
from qwidget.tape.replay import Values, replay
from qwidget.tape.tape import Interceptor, Tape

K = TypeVar("K", bound=Hashable)

_WINDOWS = 64  # over a long tape; each replay first looks through the whole tape, so there must not be many
_LEAST_REACH = 4  # calls


class RunValues(Mapping[K, Tensor]):
    """The values of a run under any names. Those that are not `known` are made when they are asked for.

    It keeps a window of the tape: the values that are alive within a few calls of the one that was last made. Reading
    in execution order moves the window forward, and so runs each call once.
    """

    def __init__(
        self, tape: Tape, known: Values, intercept: Interceptor, slots: Mapping[K, int | None], device: torch.device
    ) -> None:
        self._tape, self._intercept, self._device = tape, intercept, device
        self._known = known | {slot: held.frozen for slot, held in tape.constants.items()}
        self._slots = {name: slot for name, slot in slots.items() if slot is not None}
        self._values = self._known

    def __getitem__(self, name: K) -> Tensor:
        slot = self._slots[name]
        return self.including([slot])[slot]

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def __iter__(self) -> Iterator[K]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def including(self, slots: Iterable[int]) -> Values:
        """The values at hand by slot, with these among them."""
        tape, needed = self._tape, set(slots)
        if missing := [slot for slot in needed if slot not in self._values]:
            position = max(tape.producer[slot] for slot in missing)
            reach = max(len(tape.nodes) // _WINDOWS, _LEAST_REACH)
            ahead = {slot for slot, first, last in self._lives if first < position + reach and last >= position}
            behind = {slot for slot, _, last in self._lives if last >= position - reach and slot in self._values}
            kept = needed | ahead | behind
            with measuring(self._device):
                found = replay(tape, self._values, self._intercept, want=kept)
            self._values = self._known | {slot: found[slot] for slot in kept}
        return self._values

    @cached_property
    def _lives(self) -> list[tuple[int, int, int]]:
        """Each slot that is not known, with the positions of the call that makes it and of the last that reads it."""
        made = (each for each in self._tape.producer.items() if each[0] not in self._known)
        return [(slot, first, max([first, *self._tape.readers[slot]])) for slot, first in made]
