"""Pairing one of their conv or linear layers with a float one, into which they may have folded the ops after it."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qwidget.ops import kinds
from qwidget.sites.given.onnx.coded import Coded
from qwidget.sites.given.onnx.float_run import FloatRun, Held
from qwidget.sites.given.onnx.likeness import best_factor, distance, scaled
from qwidget.tape.tape import Call, Node, Port

NEAR = 0.3
"""The relative distance within which two tensors are taken for the same one, rounded."""

_FOLDABLE = (kinds.BATCH_NORM, "add", "sub", "mul", "div")
_FAR_BETTER = 0.4


@dataclass
class Pair:
    """A constant of theirs, and the operand of the float model that it stands for."""

    port: Port
    coded: Coded | None  # None if they left it in float
    error: float  # relative, after all that explains a difference
    folded: tuple[str, ...] = ()  # the calls after the layer that they folded into it
    gain: Tensor | None = None  # what those multiply each output channel by
    norm_gain: Tensor | None = None  # what the first of them does
    rows: Tensor | None = None  # factors that they moved to the layers that follow
    columns: Tensor | None = None  # the factors by which their input differs, laid out like the weight
    bias_error: Tensor | None = None  # the float bias less theirs, after the folded calls
    bias: Tensor | None = None  # theirs
    lacks_bias: bool = False  # they add it with a node of its own


def channel_axis(node: Node) -> int:
    return -1 if node.call.op_type == kinds.LINEAR else 1


def along_channels(node: Node, vector: Tensor, like: Tensor) -> Tensor:
    """A value for each channel, shaped to broadcast against the layer's input or result."""
    return vector if channel_axis(node) == -1 else vector.view(-1, *[1] * (like.dim() - 2))


def over_weight(node: Node, vector: Tensor, weight: Tensor, *, of_inputs: bool = False) -> Tensor:
    """A value for each output channel, or for each input channel, shaped to broadcast against the weight."""
    if of_inputs == (node.call.op_type in kinds.TRANSPOSED_CONVOLUTIONS):
        return vector.view(-1, *[1] * (weight.dim() - 1))
    per_group = vector.view(-1, weight.shape[1])
    spread = per_group if len(per_group) == 1 else per_group.repeat_interleave(len(weight) // len(per_group), 0)
    return spread.view(*spread.shape, *[1] * (weight.dim() - 2))


def pair_layer(
    run: FloatRun,
    call: Call,
    operands: list[Tensor],
    held: Sequence[Held | None],
    y: Tensor,
    taken: Container[Port],
    factor: Tensor | None,
    *,
    may_move_factors: bool,
) -> Pair | None:
    """Among the float layers that read the same input, the one with the nearest weight."""

    def fits(node: Node) -> bool:
        is_like = node.call.op_type == call.op_type and run.tape.activations.isdisjoint(node.inputs[1:])
        return is_like and run.values[node.inputs[1]].shape == operands[1].shape and run.has_sizes(node, [y])

    near = list(filter(fits, run.partners(call, operands, held)))
    free = (node for node in run.tape.nodes if Port(node.call.key, 1, False) not in taken and fits(node))
    pairs = [_pair(run, node, operands, factor, may_move_factors) for node in near or free]
    if not near:  # their input is not the float one, so only the weight can tell
        pairs = [pair for pair in pairs if pair.error < NEAR]
    elif min(pair.error for pair in pairs) > NEAR:  # a damaged weight cannot tell, so its name or the order does
        pairs = [pair for pair in pairs if pair.port not in taken][:1]
    elif pairs[0].port not in taken and near[0].scope.node in call.key.split("|"):  # so two swapped weights show
        pairs = pairs[:1]
    return min(pairs, key=lambda pair: (pair.error, pair.port in taken), default=None)


def _pair(run: FloatRun, node: Node, operands: list[Tensor], factor: Tensor | None, may_move_factors: bool) -> Pair:
    """`operands` are those of their layer, whose input is the float one times `factor`."""
    weight, theirs = run.values[node.inputs[1]].float(), operands[1].float()
    columns, width = None, operands[0].shape[channel_axis(node)]
    if factor is not None and factor.numel() in (1, width):
        columns = over_weight(node, factor.flatten().expand(width), weight, of_inputs=True)
        theirs = theirs * columns
    their_bias = operands[2].float() if len(operands) > 2 else None
    fits: list[Pair] = []
    for folded, gain, bias in _foldings(run, node):
        ours = weight * over_weight(node, gain, weight) if folded else weight
        pair = Pair(
            Port(node.call.key, 1, False),
            None,
            distance(theirs, ours),
            folded,
            gain if folded else None,
            columns=columns,
            bias=their_bias,
        )
        pair.norm_gain = fits[1].gain if len(fits) > 1 else pair.gain
        if may_move_factors and node.call.op_type in kinds.PLAIN_LAYERS:
            rows = best_factor(theirs, ours, (0,))
            if (error := distance(theirs / rows, ours)) < _FAR_BETTER * pair.error:
                pair = replace(pair, error=error, rows=rows.flatten())
        if their_bias is None:
            pair.lacks_bias = len(node.inputs) > 2
            pair.bias_error = bias if folded else None
        else:
            pair.bias_error = bias - scaled(their_bias, None if pair.rows is None else 1 / pair.rows)
        fits.append(pair)
    # The weight tells whether a factor was folded in, and only the bias whether a shift was.
    least = min(pair.error for pair in fits)
    likely = [pair for pair in fits if pair.error <= 1.02 * least + 1e-5]
    misses = [0.0 if pair.bias_error is None else float(pair.bias_error.norm()) for pair in likely]
    return next((pair for pair, miss in zip(likely, misses, strict=True) if miss <= 1.02 * min(misses) + 1e-5), fits[0])


def _foldings(run: FloatRun, node: Node) -> Iterator[tuple[tuple[str, ...], Tensor, Tensor]]:
    """The calls that could be folded into a layer, from none to all, with the gain and the bias that they give it."""
    slot, axis = node.outputs[0], channel_axis(node)
    values = run.values
    result = values[slot]
    size = result.shape[axis]
    bias = values[node.inputs[2]].float().expand(size) if len(node.inputs) > 2 else result.new_zeros(size).float()
    folded: tuple[str, ...] = ()
    yield folded, torch.ones_like(bias), bias
    shape = [size if each == axis % result.dim() else 1 for each in range(result.dim())]
    # So large a step keeps the gain's digits beside a large shift.
    step = 1.0 if result.element_size() < 4 else 2.0**20
    probes = [each.view(shape).to(result.dtype) for each in (bias, bias + step)]
    while (after := run.sole_reader(slot)) is not None and after.call.op_type in _FOLDABLE:
        if after.call.op_type == "div" and after.inputs[0] != slot:
            return
        probes = [after.call.run([x if each == slot else values[each] for each in after.inputs]) for x in probes]
        if list(probes[0].shape) != shape:
            return
        folded, slot = (*folded, after.call.key), after.outputs[0]
        yield folded, (probes[1].float() - probes[0]).flatten() / step, probes[0].flatten().float()
