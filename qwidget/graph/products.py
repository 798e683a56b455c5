"""The results of a real run's conv and linear layers, which spare a replay most of its work."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwidget.graph import kinds
from qwidget.graph.aliases import is_dense
from qwidget.graph.tape import Call, Interceptor


class _Product(NamedTuple):
    x: Tensor
    weights: Sequence[Tensor]
    result: Tensor


class Products:
    """Those that come first are kept, up to `limit` bytes."""

    def __init__(self, limit: int = 0) -> None:
        self.size = 0
        self._limit = limit
        self._noted: dict[str, _Product] = {}

    def noting(self, intercept: Interceptor) -> Interceptor:
        """`intercept` must run each call plainly."""

        def run(call: Call, operands: list[Tensor]) -> Any:
            result = intercept(call, operands)
            self._note(call, operands, result)
            return result

        return run

    def _note(self, call: Call, operands: Sequence[Tensor], result: Any) -> None:
        if call.op_type not in kinds.PLAIN_LAYERS or not all(map(is_dense, operands)):
            return
        x, *weights = operands
        size = x.nbytes + result.nbytes
        if self.size + size <= self._limit and not torch.is_autocast_enabled(x.device.type):
            self._noted[call.key] = _Product(x.detach().clone(), weights, result.detach().clone())
            self.size += size

    def run(self, call: Call, operands: Sequence[Tensor]) -> Any:
        """A noted result serves only the very same operands, so a replay that strays from the real run still shows."""
        noted = self._noted.get(call.key)
        if noted and all(map(operator.is_, noted.weights, operands[1:])) and torch.equal(noted.x, operands[0]):
            return noted.result
        return call.run(operands)
