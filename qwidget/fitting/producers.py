"""What can take a rescaling's factor for free: a layer's weight and bias, or a norm's gain and shift."""

from numbers import Real
from typing import NamedTuple

from qwidget.fitting.layers import Unfit, check_own, check_weight, matrix_layer
from qwidget.ops import kinds
from qwidget.sites.layout import Layout, Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Port, Tape


class Own(NamedTuple):
    """A stored tensor of the producer, where the model first reads it."""

    port: Port
    axis: int  # of its channels, counted from the end
    offset: float = 0.0  # what the model adds to it, as in a gain of 1 + w


class Producer(NamedTuple):
    axis: int  # of the channels in its result, counted from the end
    tensors: list[Own]


def layer_producer(graph: Graph, layout: Layout, tape: Tape, site: Site) -> Producer:
    node = tape.nodes[tape.index[site.port.key]]
    tensors = [Own(site.port, (site.axis or 0) - len(site.shape))]
    try:
        layer = matrix_layer(graph, layout, site)
        check_weight(tape, node.inputs[site.port.position])
        position = kinds.bias_position(node.call.op_type)
        if position is not None and position < len(node.inputs):
            check_own(tape, node.inputs[position], "its bias")
            if tape.values[node.inputs[position]].shape != (site.shape[site.axis or 0],):
                raise Unfit("its bias is not one value for each output")
        if position is not None:  # a correction may give a bias to a layer that has none
            tensors.append(Own(Port(site.port.key, position, False), -1))
    except Unfit as unfit:
        raise Unfit(f"{site.name} makes its input, and {unfit}") from None
    return Producer(layer.geometry.channel_axis, tensors)


def norm_producer(tape: Tape, node: Node, name: str) -> Producer:
    """A norm, or the product with its gain where the model writes a norm out."""
    if (position := gain_position(tape, node)) is not None:
        shape = tape.values[node.inputs[position]].shape
        axis = shape.index(max(shape)) - len(shape)
        return Producer(axis, [_stored(tape, node, position, axis, f"the gain of {name}")])
    positions = kinds.gain_and_shift(node.call)
    if not positions or len(tape.values[node.inputs[positions[0]]].shape) != 1:
        raise Unfit(f"{name} makes its input, and has no gain or weight to take the factor")
    axis = 1 - len(tape.values[node.outputs[0]].shape) if node.call.op_type in kinds.CHANNELS_FIRST else -1
    return Producer(axis, [_stored(tape, node, each, -1, f"the gain or shift of {name}") for each in positions])


def gain_position(tape: Tape, node: Node) -> int | None:
    """The operand of a product that is a value for each channel, and that does not depend on the batch."""
    if node.call.op_type != kinds.MUL or len(node.inputs) != 2 or node.call.writes is not None:
        return None
    for position, slot in enumerate(node.inputs):
        is_stored = slot in tape.constants or slot in tape.parameters
        if is_stored and sum(size > 1 for size in tape.values[slot].shape) == 1:
            return position
    return None


def shift_position(tape: Tape, node: Node) -> int | None:
    """The operand of an ONNX `Add` that is a value for each channel. A file writes a bias or a norm's shift so."""
    if node.call.op_type != kinds.ADD or not node.scope.node or len(node.inputs) != 2:
        return None
    for position, slot in enumerate(node.inputs):
        if slot in tape.constants and sum(size > 1 for size in tape.values[slot].shape) == 1:
            return position
    return None


def _stored(tape: Tape, node: Node, position: int, axis: int, what: str) -> Own:
    """Follow an operand back to the tensor that the model stores, through casts and added numbers."""
    offset = 0.0
    while (slot := node.inputs[position]) in tape.producer:
        maker = tape.nodes[tape.producer[slot]]
        added = _added_number(maker) if len(tape.data_inputs(maker)) == 1 and tape.is_float(maker.inputs[0]) else None
        if added is None or len(tape.readers[slot]) > 1 or not tape.is_float(slot):
            break
        node, position, offset = maker, 0, offset + added
    check_own(tape, slot, what)
    return Own(Port(node.call.key, position, False), axis, offset)


def _added_number(node: Node) -> float | None:
    """What a call on one tensor adds to it; None if it does anything else but change the dtype."""
    call = node.call
    if call.op_type in kinds.CASTS:
        return 0.0
    numbers = [each for each in call.args if isinstance(each, Real)]
    is_sum = call.op_type == kinds.ADD and len(numbers) == 1 and not call.kwargs and call.writes is None
    return float(numbers[0]) if is_sum else None
