"""Values that depend on no activation: shapes, indices and single numbers, and all that is computed from them.

An exported graph spends about half of its nodes on these. They are worked out apart from the tape, so that it holds
only what a torch model's would.
"""

import hashlib
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qwidget.model.programs import off_tape
from qwidget.ops.decompositions import one_op


class Known:
    """Only code that runs `off_tape` may touch its `tensor`, which is on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, tuple(tensor.shape)

    @staticmethod
    def of(integers: int | list[int]) -> "Known":
        return off_tape(lambda: Known(torch.tensor(integers, dtype=torch.int64, device="cpu")))

    @cached_property
    def numbers(self) -> Any:
        return off_tape(lambda: self.tensor.tolist())

    @cached_property
    def _digest(self) -> str:
        data = off_tape(lambda: self.tensor.flatten().clone().view(torch.uint8).numpy().tobytes())
        return f"{self.dtype}{self.shape}{hashlib.blake2b(data, digest_size=8).hexdigest()}"

    def __repr__(self) -> str:
        """The keys of calls are made from the text of their arguments."""
        return self._digest

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Known) and self._digest == other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)


@one_op
def constant(value: Known, device: torch.device) -> Tensor:
    """The call by which a known value enters the tape."""
    return value.tensor.to(device, copy=True)
