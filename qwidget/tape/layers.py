"""Conv and linear layers with fixed weights. Their gradients need no forward pass, and zero rows need no work."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.grad import conv1d_input, conv2d_input, conv3d_input

from qwidget.ops import kinds
from qwidget.ops.calls import Call
from qwidget.tape.tape import Node, Tape

_CONV_GRADIENTS = {3: conv1d_input, 4: conv2d_input, 5: conv3d_input}  # by the rank of the input
_CONV_OPTIONS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_MOST_ROWS = 0.9  # beyond this share, picking rows costs more than it saves


def is_fixed_layer(tape: Tape, node: Node) -> bool:
    """Whether it is a plain conv or linear layer on a batch, whose only activation is its input."""
    call = node.call
    if call.op_type not in kinds.PLAIN_LAYERS or kinds.is_custom(call) or call.writes is not None:
        return False
    x, weight, *bias = (tape.values[slot] for slot in node.inputs)
    if not all(map(tape.is_float, node.inputs)) or not tape.activations.isdisjoint(node.inputs[1:]):
        return False
    if call.op_type == kinds.LINEAR:
        return len(weight.shape) == 2 and len(x.shape) > 1 and all(len(each.shape) < 2 for each in bias)
    return len(x.shape) == len(weight.shape) and not isinstance(call.argument(4, "padding"), str)


def input_gradients(
    call: Call, x: Tensor, weight: Tensor, gradients: Sequence[Tensor], rows: Tensor | None
) -> Sequence[Tensor]:
    """For each gradient at the result of a fixed layer, the one at its input `x`. They share one product.

    `rows` are the `live_rows` of a linear layer.
    """
    parts = [pick_rows(each, rows) for each in gradients]
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    if call.op_type == kinds.LINEAR:
        found = joined @ weight
    else:
        options = [call.argument(3 + at, *option) for at, option in enumerate(_CONV_OPTIONS.items())]
        found = _CONV_GRADIENTS[x.dim()]((len(joined), *x.shape[1:]), weight, joined, *options)
    return [spread_rows(each, rows, x.shape) for each in found.tensor_split(len(parts))]


def live_rows(gradients: Sequence[Tensor]) -> Tensor | None:
    """The rows along the last axis that are not zero in all of `gradients`; None for all, or nearly all.

    No output depends on the others: padding, or in a classifier's last block all tokens but the one that it reads.
    """
    if not gradients[0].is_cpu or not gradients[0].numel():  # elsewhere, counting would wait for the device
        return None
    peaks = torch.stack([each.abs().amax(-1) for each in gradients]).amax(0).flatten()
    rows = peaks.nonzero()[:, 0]
    return rows if len(rows) <= _MOST_ROWS * len(peaks) else None


def pick_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.flatten(0, -2).index_select(0, rows)


def spread_rows(picked: Tensor, rows: Tensor | None, shape: Sequence[int]) -> Tensor:
    """The way back from `pick_rows`, with zeros in the other rows."""
    return picked if rows is None else picked.new_zeros(shape).flatten(0, -2).index_copy_(0, rows, picked).view(shape)
