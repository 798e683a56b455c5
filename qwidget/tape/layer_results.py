"""The results of a real run's conv and linear layers, which spare a replay most of its work."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwidget.model.aliases import is_dense
from qwidget.ops import kinds
from qwidget.tape.tape import Call, Interceptor


class _Product(NamedTuple):
    margins: Tensor  # of the input
    weights: Sequence[weakref.ref[Tensor]]  # one that the model computed at this call must not outlive it
    result: Tensor


class LayerResults:
    """Those that come first are kept, up to `limit` bytes."""

    def __init__(self, limit: int = 0) -> None:
        self.size = 0
        self._limit = limit
        self._noted: dict[str, _Product] = {}

    def noting(self, intercept: Interceptor) -> Interceptor:
        """`intercept` must run each call plainly."""

        def run(call: Call, operands: list[Tensor]) -> Any:
            result = intercept(call, operands)
            if _is_worth_noting(call, operands) and self.size + result.nbytes <= self._limit:
                self._note(call, operands, result)
            return result

        return run

    @torch.inference_mode(False)  # or autograd would refuse the copy
    def _note(self, call: Call, operands: Sequence[Tensor], result: Tensor) -> None:
        margins = _margins(operands[0])
        if (size := self.size + margins.nbytes + result.nbytes) <= self._limit:
            self._noted[call.key] = _Product(margins, [weakref.ref(each) for each in operands[1:]], result.clone())
            self.size = size

    def run(self, call: Call, operands: Sequence[Tensor]) -> Any:
        """A noted result serves only the same operands, so a replay that strays from the real run still shows."""
        noted = self._noted.get(call.key)
        has_weights = noted and all(was() is now for was, now in zip(noted.weights, operands[1:], strict=True))
        return (
            noted.result if noted and has_weights and noted.margins.equal(_margins(operands[0])) else call.run(operands)
        )


def _is_worth_noting(call: Call, operands: Sequence[Tensor]) -> bool:
    """A replay does not repeat the model's autocast, and on an accelerator each comparison would wait for it."""
    if call.op_type not in kinds.PLAIN_LAYERS or kinds.is_custom(call) or torch.is_autocast_enabled("cpu"):
        return False
    return all(is_dense(each) and each.is_cpu and not each.requires_grad for each in operands) and operands[0].dim() > 1


def _margins(x: Tensor) -> Tensor:
    """The sums of its rows and of its columns, which tell it from another tensor without a copy of it."""
    matrix = x.flatten(0, 1).flatten(1) if x.dim() > 2 else x
    return torch.cat([matrix.sum(0), matrix.sum(1)])
