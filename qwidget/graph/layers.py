"""Conv and linear layers with fixed weights. Their gradients need no forward pass, and zero rows need no work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qwidget.graph import kinds
from qwidget.graph.calls import Call
from qwidget.graph.tape import Node, Tape

_CONV_GRADIENTS = {3: torch.nn.grad.conv1d_input, 4: torch.nn.grad.conv2d_input, 5: torch.nn.grad.conv3d_input}
_CONV_OPTIONS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_MOST_ROWS = 0.9  # beyond this share, picking rows costs more than it saves


def is_fixed_layer(tape: Tape, node: Node) -> bool:
    """Whether it is a plain conv or linear layer on a batch, whose only activation is its input."""
    call = node.call
    if call.op_type not in kinds.PLAIN_LAYERS or kinds.is_custom(call) or call.writes is not None:
        return False
    x, weight = (tape.values[slot] for slot in node.inputs[:2])
    if not all(map(tape.is_float, node.inputs)) or not tape.activations.isdisjoint(node.inputs[1:]):
        return False
    if call.op_type == kinds.LINEAR:
        return len(weight.shape) == 2 and len(x.shape) > 1
    return len(x.shape) == len(weight.shape) and not isinstance(call.argument(4, "padding"), str)


def input_gradients(call: Call, x: Tensor, weight: Tensor, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    """For each gradient at the result of a fixed layer, the one at its input `x`. They share one product."""
    joined = torch.cat(list(gradients)) if len(gradients) > 1 else gradients[0]
    shape = (len(joined), *x.shape[1:])
    if call.op_type != kinds.LINEAR:
        options = [call.argument(3 + at, *option) for at, option in enumerate(_CONV_OPTIONS.items())]
        return _CONV_GRADIENTS[x.dim()](shape, weight, joined, *options).tensor_split(len(gradients))
    flat = joined.flatten(0, -2)
    if (rows := live_rows([flat])) is None:
        return (flat @ weight).view(shape).tensor_split(len(gradients))
    found = flat.new_zeros(len(flat), x.shape[-1]).index_copy_(0, rows, flat.index_select(0, rows) @ weight)
    return found.view(shape).tensor_split(len(gradients))


def live_rows(gradients: Sequence[Tensor]) -> Tensor | None:
    """The rows along the last axis that are not zero in all of `gradients`; None for all, or nearly all.

    No output depends on the others: padding, or in a classifier's last block all tokens but the one that it reads.
    """
    if not gradients[0].is_cpu or not gradients[0].numel():  # elsewhere, counting would wait for the device
        return None
    is_live = torch.stack([end(-1) for each in gradients for end in (each.amin, each.amax)]).any(0)
    rows = is_live.flatten().nonzero()[:, 0]
    return rows if len(rows) <= _MOST_ROWS * is_live.numel() else None
