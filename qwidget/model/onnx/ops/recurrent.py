"""LSTM, GRU and plain recurrent layers, as single torch calls."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from qwidget.model.onnx.ops.table import Ints, op, require
from qwidget.ops.decompositions import one_op

# For each of torch's gates, where ONNX keeps it; and the activations that torch's kernel has.
_GATES = {"lstm": [0, 2, 3, 1], "gru": [1, 0, 2], "rnn": [0]}
_ACTIVATIONS = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"], "rnn": ["tanh"]}


def _recurrent(
    kind: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Ints | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    directions, size = r.shape[0], r.shape[2]
    named = [name.lower() for name in activations or _ACTIVATIONS[kind] * directions]
    is_relu = kind == "rnn" and set(named) == {"relu"}
    require(is_relu or named in (_ACTIVATIONS[kind] * directions, _ACTIVATIONS[kind] * 2))
    resets_first = kind == "gru" and not linear_before_reset
    require(not input_forget)
    states = [initial_h, initial_c][: 1 + (kind == "lstm")]
    if layout:
        x, states = x.transpose(0, 1), [None if each is None else each.transpose(0, 1) for each in states]
    steps, batch = x.shape[:2]
    is_ragged = sequence_lens is not None and set(sequence_lens) != {steps}
    require(not is_ragged or (direction != "reverse" and not resets_first and min(sequence_lens or ())))
    start = [x.new_zeros(directions, batch, size) if each is None else each.contiguous() for each in states]

    rows = [gate * size + row for gate in _GATES[kind] for row in range(size)]
    order = torch.tensor(rows, device=x.device)
    tensors = [w, r, *(() if b is None else b.chunk(2, 1))]
    weights = [tensor[way].index_select(0, order) for way in range(directions) for tensor in tensors]
    kernel = getattr(torch, kind if kind != "rnn" else "rnn_relu" if is_relu else "rnn_tanh")
    kernel = gru if resets_first else kernel
    options = weights, b is not None, 1, 0.0, False, directions == 2

    if is_ragged:
        packed = pack_padded_sequence(x, sequence_lens or [], enforce_sorted=False)
        start = [each[:, packed.sorted_indices] for each in start]
        y, *last = kernel(packed.data, packed.batch_sizes, start if kind == "lstm" else start[0], *options)
        y = pad_packed_sequence(PackedSequence(y, *packed[1:]), total_length=steps)[0]
        last = [each[:, packed.unsorted_indices] for each in last]
    else:
        x = x.flip(0) if direction == "reverse" else x
        y, *last = kernel(x, start if kind == "lstm" else start[0], *options, False)
        y = y.flip(0) if direction == "reverse" else y
    y = y.unflatten(2, (directions, size))
    return (y.transpose(0, 1), *(each.transpose(0, 1) for each in last)) if layout else (y.transpose(1, 2), *last)


@one_op
def gru(x: Tensor, start: Tensor, weights: list[Tensor], has_biases: bool, *_: Any) -> tuple[Tensor, Tensor]:
    """Called like torch's, but it resets the state before the product, as ONNX does by default."""
    ys, states, size = [], [], start.shape[2]
    for way, state in enumerate(start):
        w, r, *biases = weights[way * (4 if has_biases else 2) :][: 4 if has_biases else 2]
        steps = F.linear(x.flip(0) if way else x, w, biases[0] + biases[1] if has_biases else None)
        history = []
        for step in steps:
            reset, update = (step[:, : 2 * size] + F.linear(state, r[: 2 * size])).sigmoid().chunk(2, 1)
            new = (step[:, 2 * size :] + F.linear(reset * state, r[2 * size :])).tanh()
            history.append(state := torch.lerp(new, state, update))
        ys.append(torch.stack(history[::-1] if way else history))
        states.append(state)
    return torch.cat(ys, 2), torch.stack(states)


for _kind in _GATES:
    op(_kind.upper())(functools.partial(_recurrent, _kind))
