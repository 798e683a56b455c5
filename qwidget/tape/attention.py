"""Finding attention on a tape, and the way that its keys and values take to it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind, Shape
from qwidget.tape.tape import Node, Tape

_FUSED = (kinds.ATTENTION, "flex_attention")
_COPIES = kinds.CASTS | kinds.DETACHES | {"contiguous", "clone", "expand_as"}
_KEEPS_VALUES = kinds.RESHAPES | kinds.REARRANGEMENTS | _COPIES
_MASKINGS = kinds.CHOICES | {"add", "masked_fill", "baddbmm"}


class Held(NamedTuple):
    """Keys or values in one slot. The axes count from the end."""

    slot: int
    tokens: int
    features: int


class Attention(NamedTuple):
    position: int  # of its last step on the tape
    queries: int
    keys: Held
    values: Held
    is_masked: bool


class Route(NamedTuple):
    """How keys or values get from the op that computes them to an attention."""

    new: list[Held]  # the forms that they take before a cache stores them or their heads are repeated, in order
    slots: set[int]  # all that hold them on the way
    past: list[int]  # where the cache that this pass put them in came from; empty if it put them in none


def attentions(tape: Tape) -> Iterator[Attention]:
    """Fused calls, and each softmax between two products of activations."""
    for position, node in enumerate(tape.nodes):
        call = node.call
        if call.op_type in _FUSED and len(node.inputs) > 2 and tape.values[node.inputs[1]].shape:
            queries, keys, values, *masks = node.inputs
            is_masked = bool(masks) or bool(call.argument(5, "is_causal"))
            yield Attention(position, queries, Held(keys, -2, -1), Held(values, -2, -1), is_masked)
        elif call.op_type in kinds.SOFTMAXES and (found := _around_softmax(tape, node)):
            yield found


def _around_softmax(tape: Tape, softmax: Node) -> Attention | None:
    rank = len(tape.values[softmax.outputs[0]].shape)
    if softmax.call.argument(1, "dim", -1) not in (-1, rank - 1):
        return None
    before, after = _to_product(tape, softmax, forward=False), _to_product(tape, softmax, forward=True)
    if not before or not after:
        return None
    scores, mix = before[-1], after[-1]
    left, right = kinds.factors(scores.call.op_type, len(scores.inputs))
    factors = kinds.factors(mix.call.op_type, len(mix.inputs))
    value = next((each for each in factors if mix.inputs[each] not in after[-2].outputs), factors[1])
    key_axes, value_axes = _summed_and_own(tape, scores, right), _summed_and_own(tape, mix, value)
    if key_axes is None or value_axes is None:
        return None
    keys, values = Held(scores.inputs[right], *key_axes[::-1]), Held(mix.inputs[value], *value_axes)
    if len({tape.values[each.slot].shape[each.tokens] for each in (keys, values)}) > 1:
        return None
    is_masked = any(node.call.op_type in _MASKINGS for node in before)
    return Attention(tape.producer[mix.outputs[0]], scores.inputs[left], keys, values, is_masked)


def _to_product(tape: Tape, start: Node, *, forward: bool) -> list[Node]:
    """The shortest way from `start` to a product of two activations that passes no layer; empty if there is none."""
    ways, seen = [[start]], {start.call.key}
    for way in ways:  # it grows as it is read
        if forward:
            positions = [each for slot in way[-1].outputs for each in tape.readers[slot] if each >= 0]
        else:
            positions = [tape.producer[slot] for slot in tape.data_inputs(way[-1]) if slot in tape.producer]
        for node in map(tape.nodes.__getitem__, positions):
            op_type = node.call.op_type
            if node.call.key in seen or not any(tape.is_float(slot) for slot in node.outputs):
                continue
            seen.add(node.call.key)
            factors = kinds.factors(op_type, len(node.inputs)) if op_type in kinds.MATMULS else ()
            if len(factors) == 2 and all(node.inputs[each] in tape.activations for each in factors):
                return [*way, node]
            if op_type not in kinds.WEIGHTED | kinds.SOFTMAXES | kinds.NORMS and len(way) < 16:
                ways.append([*way, node])
    return []


def _summed_and_own(tape: Tape, product: Node, position: int) -> tuple[int, int] | None:
    shapes = [tape.values[slot].shape for slot in product.inputs]
    summed, own = kinds.matmul_axes(product.call, position, shapes)
    rank = len(shapes[position])
    return (summed[-1] - rank, own[-1] - rank) if summed and own else None


def route(tape: Tape, end: Held, earlier: int) -> Route:
    """Follow keys or values back from an attention. What was computed up to the position `earlier` is the past."""
    steps, slots, past = [end], {end.slot}, list[int]()
    unscaled: list[Held] | None = None
    while (held := steps[-1]).slot in tape.producer:
        node = tape.nodes[tape.producer[held.slot]]
        if stored := _past_and_new(tape, node, held, earlier):
            steps, unscaled, past = [held._replace(slot=stored[-1])], None, past + stored[:-1]
        elif not past and _only_scales(tape, node):  # part of attention if a cache lies before it
            unscaled, steps = unscaled or steps, [held._replace(slot=node.inputs[0])]
        elif (source := _before_move(tape, node, held)) is not None:
            is_repeated = _size(tape, source.slot) < _size(tape, held.slot)
            steps = [source] if is_repeated else [*steps, source]
        else:
            break
        slots.add(steps[-1].slot)
    return Route((unscaled or steps)[::-1], slots, past)


def _size(tape: Tape, slot: int) -> int:
    return math.prod(tape.values[slot].shape)


def _only_scales(tape: Tape, node: Node) -> bool:
    is_product = node.call.op_type in (kinds.MUL, kinds.DIV) and node.inputs[0] in tape.activations
    return is_product and all(_size(tape, slot) == 1 for slot in node.inputs[1:])


def _past_and_new(tape: Tape, node: Node, held: Held, earlier: int) -> list[int] | None:
    """The origins of the past and then the new tokens' operand, if this call joins the two."""
    floats = [slot for slot in node.inputs if tape.is_float(slot)]
    shape = tape.values[held.slot].shape
    if node.call.op_type == "cat":
        if node.call.argument(1, "dim", node.call.kwargs.get("axis", 0)) % len(shape) != held.tokens % len(shape):
            return None
    elif node.kind is Kind.ALIAS:
        floats.reverse()
    elif node.call.op_type not in kinds.WRITES | {"copy"}:
        return None
    if len(floats) < 2 or floats[-1] not in tape.activations:
        return None
    new = tape.values[floats[-1]].shape
    fits = len(new) == len(shape) and new[held.features] == shape[held.features]
    past = [_origin(tape, slot) for slot in floats[:-1]]
    return [*past, floats[-1]] if fits and all(_is_past(tape, slot, earlier) for slot in past) else None


def _is_past(tape: Tape, slot: int, earlier: int) -> bool:
    position = tape.producer.get(slot, -1)
    return slot not in tape.activations or position <= earlier or tape.nodes[position].kind is Kind.INPUT


def _origin(tape: Tape, slot: int) -> int:
    while slot in tape.producer and (node := tape.nodes[tape.producer[slot]]).kind is Kind.MOVE and node.inputs:
        slot = node.inputs[0]
    return slot


def _before_move(tape: Tape, node: Node, held: Held) -> Held | None:
    """The same keys or values in the call's operand. None if it makes them, or parts them from other values."""
    op_type = node.call.op_type
    if node.kind is not Kind.MOVE or op_type not in _KEEPS_VALUES:
        return None
    slot = node.inputs[0]
    old, new = tape.values[slot].shape, tape.values[held.slot].shape
    if op_type in kinds.PERMUTATIONS:
        order = node.call.run([torch.empty(tuple(range(len(old))), device="meta")]).shape
        return Held(slot, order[held.tokens] - len(old), order[held.features] - len(old))
    if math.prod(old) == math.prod(new):
        tokens, features = (_axis_before_reshape(old, new, axis) for axis in (held.tokens, held.features))
        return Held(slot, tokens, features) if tokens and features and tokens != features else None
    if not -min(held.tokens, held.features) <= len(old) <= len(new):
        return None
    has_others = any(old[axis] > new[axis] for axis in range(-len(old), 0) if axis != held.tokens)
    return None if has_others else held._replace(slot=slot)


def _axis_before_reshape(old: Shape, new: Shape, axis: int) -> int | None:
    same = (each for each in range(-len(old), 0) if old[each] == new[axis])
    kept = (each for each in same if math.prod(old[each:]) == math.prod(new[axis:]))
    return min(kept, key=lambda each: abs(each - axis), default=None)
