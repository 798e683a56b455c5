"""Telling a vocabulary's logits from other outputs by how the model computes them, whatever they are called."""

import dataclasses
import re
from collections.abc import Collection

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.assembly import weight_identity, weight_operands
from qwidget.sites.layout import Layout, Output
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Tape

# What may follow a language model's head: a bias, a temperature, a soft cap, or banned tokens.
_KEEP_LOGITS = kinds.ARITHMETIC | {"tanh", "log_softmax", "masked_fill", "clamp", "where", "setitem", "cat", "stack"}
_OTHER_HEADS = re.compile("classif|score|pool|hidden|embeds|embedding|feature")
_SMALLEST_TABLE = 16  # of tokens; a smaller one beside it holds segment types
_SMALLEST_VOCABULARY = 1000  # where no table tells its size


def with_vocabularies(layout: Layout, graph: Graph, heads: Collection[str]) -> Layout:
    """`heads` are the paths of the modules that the model declares as its output embeddings."""

    def marked(output: Output) -> Output:
        tape = next(tape for tape in graph.tapes if output.name in tape.outputs)
        is_vocabulary = output.is_float and output.is_main and _scores_tokens(tape, output, heads)
        return output._replace(is_vocabulary=is_vocabulary, is_logits=is_vocabulary or output.is_logits)

    return dataclasses.replace(layout, outputs=tuple(map(marked, layout.outputs)))


def _scores_tokens(tape: Tape, output: Output, heads: Collection[str]) -> bool:
    shape = tape.values[tape.outputs[output.name]].shape
    head = _last_layer(tape, tape.outputs[output.name])
    if head is None or not shape or shape[-1] < 2:
        return False
    made = tape.values[head.outputs[0]].shape
    if not made[-1] // 2 < shape[-1] <= made[-1]:  # a head may be padded to a round size, and its logits cut
        return False
    if head.scope.path in heads:
        return True
    tables = _token_tables(tape)
    weights = {weight_identity(tape, head.inputs[position]) for position in weight_operands(tape, head)}
    if any(weight_identity(tape, table) in weights for table in tables):
        return True
    if heads or _OTHER_HEADS.search(f"{output.name} {head.scope.path.rpartition('.')[2]}".lower()):
        return False
    sizes = {tape.values[table].shape[0] for table in tables}
    if shape[-1] in sizes and shape[-1] >= min(_SMALLEST_TABLE, max(sizes)):
        return True
    is_named = re.search("logit|lm_head", f"{output.name} {head.scope.path}".lower()) is not None
    return is_named and len(made) == 3 and shape[-1] >= _SMALLEST_VOCABULARY


def _last_layer(tape: Tape, slot: int) -> Node | None:
    """The layer whose result this is, but for steps that leave logits logits."""
    while slot in tape.producer:
        node = tape.nodes[tape.producer[slot]]
        if node.call.op_type in kinds.MATMULS | {kinds.LINEAR}:
            return node if weight_operands(tape, node) else None
        sources = [each for each in tape.data_inputs(node) if each in tape.activations and tape.is_float(each)]
        is_moved = node.kind in (Kind.MOVE, Kind.MARKER, Kind.ALIAS) and node.call.op_type not in kinds.RELUS
        is_residual = len(sources) > 1 and node.call.op_type in kinds.ARITHMETIC
        if not sources or is_residual or not (is_moved or node.call.op_type in _KEEP_LOGITS):
            return None
        slot = sources[0]
    return None


def _token_tables(tape: Tape) -> list[int]:
    """The embedding tables that the data indexes, which those of positions are not."""
    tables = []
    for node in (node for node in tape.nodes if node.call.op_type == "embedding"):
        for position in weight_operands(tape, node):
            if _is_data(tape, node.inputs[1 - position]):
                tables.append(node.inputs[position])
    return tables


def _is_data(tape: Tape, slot: int) -> bool:
    while slot in tape.producer:
        node = tape.nodes[tape.producer[slot]]
        if node.kind is Kind.INPUT or (node.call.op_type in kinds.FROM_PYTHON and not node.inputs):
            return True
        if not node.inputs or not (node.kind is Kind.MOVE or node.call.op_type in kinds.JOINS):
            return False
        slot = next((each for each in node.inputs if each in tape.activations), node.inputs[0])
    return False
