"""Putting a layout together: ops from fused groups, and the grid that each value lies on."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from qwidget.model.onnx import FOREIGN
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.axes import with_axes
from qwidget.sites.layout import Gap, Layout, Op, Output, Product, Site, SiteId
from qwidget.tape.graph import Graph, producer_of
from qwidget.tape.tape import Node, Port, Tape

T = TypeVar("T")

_CACHE = re.compile(r"past_key_values|cache|layers\.\d+\.(keys|values)$")
_LOGIT_WORDS = ("logit", "prob", "score")
_FEATURE_WORDS = ("hidden", "pool", "embed", "feature", "box")


def describe_ops(graph: Graph, groups: Sequence[tuple[str, ...]]) -> list[Op]:
    """An op for each group of keys. `assemble` adds what depends on the sites."""
    name_of = {key: graph.names[group[0]] for group in groups for key in group}
    ops = []
    for keys in groups:
        nodes = [graph.find(key)[1] for key in keys]
        tape, last = graph.find(keys[-1])
        position = next((i for i, slot in enumerate(last.outputs) if tape.is_float(slot)), None)
        sources = (
            source
            for key in keys
            for home, node in graph.appearances(key)
            for slot in home.data_inputs(node)
            for source in _feeding_ops(home, slot, name_of)
        )
        name = graph.names[keys[0]]
        members = [node.call for node in nodes[1:] if node.call.key in graph.names]
        owners = [node for node in nodes if node.scope.path and node.scope.is_leaf]
        ops.append(
            Op(
                name=name,
                op_type=nodes[0].call.op_type,
                keys=keys,
                fused=tuple(graph.names[call.key] for call in members),
                fused_types=tuple(call.op_type for call in members),
                module=nodes[0].scope.path,
                classes=tuple(dict.fromkeys(cls for node in (nodes[0], *owners) for cls in node.scope.classes)),
                result=None if position is None else Port(keys[-1], position),
                shape=tape.values[last.outputs[position or 0]].shape,
                samples=tape.samples,
                moves=all(node.kind is Kind.MOVE for node in nodes),
                sources=tuple(source for source in dict.fromkeys(sources) if source != name),
            )
        )
    return ops


def _feeding_ops(tape: Tape, slot: int, name_of: Mapping[str, str]) -> Iterator[str]:
    pending, seen = [slot], set()
    while pending:
        slot = pending.pop()
        if slot in tape.producer and slot in tape.activations and slot not in seen:
            seen.add(slot)
            node = tape.nodes[tape.producer[slot]]
            if node.call.key in name_of:
                yield name_of[node.call.key]
            else:
                pending.extend(node.inputs)


def weight_operands(tape: Tape, node: Node) -> dict[int, int | None]:
    """The operands of a call that are weights, each with its output channel axis."""
    axes = kinds.weight_axes(node.call, [tape.values[slot].shape for slot in node.inputs])
    needs_parameter = node.call.op_type in kinds.MATMULS | kinds.LOOKUPS
    return {
        position: axis
        for position, axis in axes.items()
        if tape.is_float(slot := node.inputs[position])
        and slot not in tape.activations
        and (slot in tape.parameters or not needs_parameter)
    }


def weight_identity(tape: Tape, slot: int) -> str:
    """Equal for two uses of one weight, even if one of them is transposed; not for two slices of it."""
    if slot in tape.constants:
        name = tape.constants[slot].name
        return f"{name} {id(tape.constants[slot])}" if name == "constant" else name
    node = tape.nodes[tape.producer[slot]]
    inputs = [weight_identity(tape, source) for source in tape.data_inputs(node) if source not in tape.activations]
    sizes = {math.prod(tape.values[each].shape) for each in (slot, *node.inputs[:1])}
    if node.kind is Kind.MOVE and len(inputs) == 1 and len(sizes) == 1:
        return inputs[0]
    origin = node.call.op_type if inputs else node.call.key
    return f"{origin}{inputs}{node.call.args}{node.call.kwargs}[{node.outputs.index(slot)}]"


def grid_owner(graph: Graph, port: Port | None, sites: Mapping[Port, T]) -> T | None:
    """The site whose grid this result or operand lies on, looking back through ops that only move values."""
    while port is not None and port not in sites:
        tape, node = graph.find(port.key)
        if not port.is_result:
            port = graph.source(port.key, port.position)
            continue
        whole = len({math.prod(tape.values[slot].shape) for slot in (*node.inputs, *node.outputs)}) == 1
        if node.kind not in (Kind.MOVE, Kind.MARKER) and not (node.kind is Kind.ALIAS and whole):
            return None
        port = Port(port.key, 0, False) if node.inputs else None
    return None if port is None else sites[port]


def assemble(graph: Graph, ops: Sequence[Op], sites: Sequence[Site], gaps: Iterable[Gap] = ()) -> Layout:
    by_port = {site.port: site for site in sites}

    def owner(port: Port | None) -> SiteId | None:
        site = grid_owner(graph, port, by_port)
        return None if site is None else site.id

    finished = {}
    for op in ops:
        tape, node = graph.find(op.keys[0])
        products = (
            Product(flops, owner(Port(op.keys[0], left, False)), owner(Port(op.keys[0], right, False)))
            for flops, left, right in _products(tape, node)
        )
        finished[op] = dataclasses.replace(op, grid=owner(op.result), products=tuple(products))
    return Layout(
        ops=tuple(finished.values()),
        sites=tuple(dataclasses.replace(site, op=finished[site.op]) for site in with_axes(graph, sites)),
        outputs=tuple(_outputs(graph, ops)),
        gaps=(*gaps, *_hidden_parts(graph)),
    )


def _products(tape: Tape, node: Node) -> list[tuple[int, int, int]]:
    """Multiply-accumulates, with the positions of their two operands."""
    shapes = [tape.values[slot].shape for slot in node.inputs]
    result = tape.values[node.outputs[0]].shape
    op_type = node.call.op_type
    if not tape.values[node.outputs[0]].is_dense and not result:  # a nested tensor has no shape to count by
        return []
    if op_type in kinds.RECURRENT:
        weights = weight_operands(tape, node)
        return [(kinds.multiply_accumulates(node.call, shapes, result, [each]), 0, each) for each in weights]
    flops = kinds.multiply_accumulates(node.call, shapes, result, ())
    left, right, *_ = [*kinds.factors(op_type, len(shapes)), 0, 0]
    return [(flops, left, right)] if flops else []


def _outputs(graph: Graph, ops: Sequence[Op]) -> list[Output]:
    name_of = {key: op.name for op in ops for key in op.keys}
    found: dict[str, Output] = {}
    for tape in graph.tapes:
        for name, slot in tape.outputs.items():
            shape, words = tape.values[slot].shape, name.lower()
            named_so = any(word in words for word in _LOGIT_WORDS)
            shaped_so = len(shape) == 2 and not any(word in words for word in _FEATURE_WORDS)
            is_main = not _CACHE.search(words)
            is_logits = tape.is_float(slot) and len(shape) > 1 and shape[-1] > 1 and (named_so or shaped_so)
            op = next(_feeding_ops(tape, slot, name_of), None) if producer_of(tape, slot) else None
            found.setdefault(name, Output(name, op, tape.is_float(slot), is_main, is_logits))
    return sorted(found.values(), key=lambda output: not output.is_main)


def _hidden_parts(graph: Graph) -> list[Gap]:
    """TorchScript, extensions and custom ops."""
    gaps = []
    unseen: dict[str, dict[str, None]] = {}
    for key in graph.keys:
        _, node = graph.find(key)
        if node.kind is Kind.OPAQUE:
            unseen.setdefault(node.scope.path, {})[node.call.op_type] = None
        elif key in graph.names and node.call.op_type == FOREIGN:
            reason = f"qwidget has no torch form of this {node.call.args[0].op_type}, so it runs in ONNX Runtime"
            gaps.append(Gap(graph.names[key], node.call.op_type, f"{reason} and stays float"))
        elif key in graph.names and kinds.is_custom(node.call):
            reason = "a custom op: its output can be quantized, its inner steps and weights cannot"
            gaps.append(Gap(graph.names[key], node.call.op_type, reason))
    for path, steps in unseen.items():
        reason = "runs code that cannot be seen into (TorchScript, an extension or numpy), which stays float"
        gaps.append(Gap(path or "(model)", "opaque", f"{reason}: {', '.join(steps)}"))
    return gaps
