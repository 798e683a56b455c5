"""Which calls run as one op, and folding a batch norm into the weight before it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qwidget.ops import kinds
from qwidget.tape.graph import Graph, producer_of
from qwidget.tape.tape import Call, Node, Tape


def fuse(
    graph: Graph, chains: Sequence[Sequence[str]], begun: Mapping[str, tuple[str, ...]] | None = None
) -> list[tuple[str, ...]]:
    """The keys of every op's calls, in the order in which the ops finish.

    `begun` holds groups that are settled already, by their first key. A chain may go on from their last call.
    """
    longest_first = sorted(chains, key=len, reverse=True)
    groups: dict[str, tuple[str, ...]] = {}
    members: set[str] = set()
    for key in graph.names:
        if key not in members:
            *start, last = (begun or {}).get(key, (key,))
            matches = (_match(graph, last, chain) for chain in longest_first)
            group = (*start, *next((match for match in matches if match and members.isdisjoint(match)), (last,)))
            groups[group[-1]] = group
            members.update(group)
    return [groups[key] for key in graph.names if key in groups]


def unfolding_steps(graph: Graph) -> dict[str, tuple[str, ...]]:
    """The calls of each layer that is trained with its batch norm folded in, by the layer's key.

    Such a layer scales its weight by the norm's factor, so it divides its result by that factor and adds its
    bias before the norm runs.
    """
    found = {}
    for key in graph.names:
        if graph.find(key)[1].call.op_type in kinds.AFFINE:
            for steps in kinds.UNFOLDINGS:
                keys = _match(graph, key, (graph.find(key)[1].call.op_type, *steps))
                later = map(graph.find, keys[1:]) if keys else ()
                if keys and all(tape.activations.isdisjoint(node.inputs[1:]) for tape, node in later):
                    found[key] = keys
    return found


def _match(graph: Graph, key: str, chain: Sequence[str]) -> tuple[str, ...] | None:
    tape, node = graph.find(key)
    if not kinds.in_family(node.call.op_type, chain[0]) or not tape.is_float(node.outputs[0]):
        return None
    keys = [key]
    for family in chain[1:]:
        follower = sole_reader(graph, keys[-1])
        if follower is None or follower not in graph.names:
            return None
        op_type = graph.find(follower)[1].call.op_type
        if not kinds.in_family(op_type, family):
            return None
        folds = op_type == kinds.BATCH_NORM and len(keys) == 1 and node.call.op_type in kinds.AFFINE
        if folds and not _can_fold(tape, node, tape.nodes[tape.index[follower]]):
            return None
        keys.append(follower)
    return tuple(keys)


def sole_reader(graph: Graph, key: str) -> str | None:
    """The one call that reads this call's result, and is fed by it, on every tape."""
    found = set()
    for tape, node in graph.appearances(key):
        readers = tape.readers[node.outputs[0]]
        if len(node.outputs) != 1 or len(readers) != 1 or readers[0] < 0:
            return None
        found.add(tape.nodes[readers[0]].call.key)
    if len(found) != 1:
        return None
    follower = found.pop()
    fed = all(
        any(source.key == key for slot in node.inputs if (source := producer_of(tape, slot)))
        for tape, node in graph.appearances(follower)
    )
    return follower if fed else None


def _can_fold(tape: Tape, layer: Node, norm: Node) -> bool:
    rank = len(tape.values[layer.outputs[0]].shape)
    channels_on_axis_one = rank == len(tape.values[layer.inputs[1]].shape)
    return (
        channels_on_axis_one
        and tape.activations.isdisjoint((*layer.inputs[1:], *norm.inputs[1:]))
        and getattr(norm.call.func, "__module__", None) == "torch.nn.functional"
        and not kinds.is_training(norm.call)
    )


def fold(
    layer: Call, weight: Tensor, bias: Tensor | None, norm: Call, operands: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a layer with its batch norm inside, in the arithmetic of torch's own fusion."""
    args, kwargs = norm.fill(operands)
    named = dict(zip(("input", "running_mean", "running_var", "weight", "bias"), args, strict=False)) | kwargs
    wide = torch.promote_types(weight.dtype, torch.float32)
    mean, variance = named["running_mean"].to(wide), named["running_var"].to(wide)
    gain = torch.ones_like(mean) if named.get("weight") is None else named["weight"].to(wide)
    shift = torch.zeros_like(mean) if named.get("bias") is None else named["bias"].to(wide)
    centred = (torch.zeros_like(mean) if bias is None else bias.to(wide)) - mean
    inverse_deviation = torch.rsqrt(variance + norm.argument(7, "eps", 1e-5))
    factor = gain * inverse_deviation
    if layer.op_type in kinds.TRANSPOSED_CONVOLUTIONS:  # the weight is (groups x inputs, outputs per group, ...)
        per_group = factor.view(-1, weight.shape[1])
        spread = per_group.repeat_interleave(len(weight) // len(per_group), 0)
    else:
        spread = factor
    folded = weight * spread.view(*spread.shape, *[1] * (weight.dim() - spread.dim()))
    scaled = centred * factor if layer.op_type == kinds.LINEAR else centred * inverse_deviation * gain
    return folded.to(weight.dtype), (scaled + shift).to(weight.dtype)
