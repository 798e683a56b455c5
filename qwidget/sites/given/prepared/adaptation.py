"""From the markers on a prepared model's tapes to a layout."""

import dataclasses
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import FP32
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.assembly import assemble, describe_ops, grid_owner, weight_identity, weight_operands
from qwidget.sites.fusion import sole_reader
from qwidget.sites.given.prepared.naming import fused_module, group_calls, marker_path, parent_of
from qwidget.sites.given.prepared.preparation import Preparation
from qwidget.sites.given.prepared.qat import with_scheme
from qwidget.sites.given.prepared.quantizers import (
    OwnQuantizer,
    State,
    derives_from,
    is_fake_quantizer,
    read_for_weight,
)
from qwidget.sites.layout import Gap, Given, Layout, Op, Origin, Site
from qwidget.tape.graph import Graph
from qwidget.tape.replay import replay
from qwidget.tape.tape import Port

_QUANTIZE = "quantize"  # the op type of a quantizer that belongs to no other op
_SIMULATED = (State.ON, State.OFF)
_STUB_ORDER = ("input", "weight", "output")


class _Place(NamedTuple):
    """Where a quantizer acts. `head` is the first call of the op that the site belongs to."""

    head: str
    stub: str
    port: Port
    own: OwnQuantizer
    path: str | None = None  # of the quantizer; None for a weight that only has a qconfig
    marker: str | None = None

    @property
    def holder(self) -> str | None:
        return parent_of(self.path or "") or None


def adapt(graph: Graph, preparation: Preparation, calibrated: Container[Port]) -> tuple[Layout, list[str]]:
    """The layout of a prepared model, and what its summary must say. It renames the calls of `graph`."""
    groups, names = group_calls(graph, preparation.modules)
    markers = {key: marker_path(graph, key) for key in graph.keys if graph.find(key)[1].kind is Kind.MARKER}
    _refuse_uncalibrated(
        [path for path in markers.values() if preparation.quantizers[path].state is State.UNCALIBRATED]
    )
    places = _marked_places(graph, groups, markers, preparation)
    for place in places:
        if place.head == place.marker:
            groups.append((place.head,))
            source = graph.source(place.head, 0)
            module = graph.find(source.key)[1].scope.path if source else ""
            names[place.head] = place.holder or f"{module}.{_QUANTIZE}".lstrip(".")
    position = {key: index for index, key in enumerate(graph.keys)}
    groups.sort(key=lambda keys: position[keys[-1]])
    graph.rename(names)
    ops = _finished(graph, describe_ops(graph, groups), places)
    places += [place for op in ops for place in _configured_weights(graph, op, preparation)]
    places = _as_in_own_forward(places, preparation)
    sites = _sites(graph, ops, [place for place in places if place.own.state in _SIMULATED], markers, calibrated)
    gaps = [*_gaps(graph, ops, places, preparation)]
    return assemble(graph, ops, sites, gaps), _notes(places, preparation)


def _refuse_uncalibrated(paths: list[str]) -> None:
    if paths := list(dict.fromkeys(paths)):
        others = f" and {len(paths) - 1} more" * (len(paths) > 1)
        raise QwidgetError(
            f"The model is prepared but not calibrated: the quantizer {paths[0]}{others} never saw data. "
            "Run a few batches through the prepared model with its observers on, then analyse it; "
            "or pass the float model, and qwidget calibrates it."
        )


def _marked_places(
    graph: Graph, groups: list[tuple[str, ...]], markers: dict[str, str], preparation: Preparation
) -> list[_Place]:
    head_of = {key: keys[0] for keys in groups for key in keys}
    outputs: dict[Port, _Place] = {}
    places = []
    for marker, path in markers.items():
        own = preparation.quantizers[path]
        tape, node = graph.find(marker)
        earlier = grid_owner(graph, Port(marker, 0, False), outputs)
        if own.state is State.IDLE or (earlier is not None and earlier.path == path and not own.borrowed):
            continue  # FX repeats a quantizer after each op that only moves values; it changes nothing there
        source, readers = graph.source(marker, 0), _readers(graph, marker)
        if own.borrowed:  # it belongs to the layer that reads it
            source = None
        if node.outputs[0] not in tape.activations and (user := _first_user(graph, marker, head_of)):
            if all(port is not None and port.key in head_of for port in readers):
                found = [(head_of[port.key], "weight", port) for port in readers if port]
            else:  # it is reshaped or the like on its way to an op
                found = [(head_of[user], "weight", Port(marker, 0, False))]
        elif source is not None and source.key in head_of and sole_reader(graph, source.key) == marker:
            found = [(head_of[source.key], "output", source)]
        elif len(readers) == 1 and readers[0] and head_of.get(readers[0].key) == readers[0].key:
            found = [(readers[0].key, "input", readers[0])] if sole_reader(graph, marker) else []
        else:
            found = []
        for head, stub, port in found or [(marker, "output", Port(marker))] * bool(readers):
            places.append(_Place(head, stub, port, own, path, marker))
            if stub != "weight":
                outputs[port] = places[-1]
    return places


def _readers(graph: Graph, key: str) -> list[Port | None]:
    """The operands that are this call's result, on any tape. None stands for a model output."""
    found: dict[Port | None, None] = {}
    for tape, node in graph.appearances(key):
        for reader in tape.readers[node.outputs[0]]:
            if reader < 0:
                found[None] = None
                continue
            user = tape.nodes[reader]
            positions = (each for each, slot in enumerate(user.inputs) if slot == node.outputs[0])
            found |= {Port(user.call.key, position, False): None for position in positions}
    return list(found)


def _first_user(graph: Graph, key: str, ops: Container[str]) -> str | None:
    """The first call of an op that depends on this call."""
    tape, node = graph.find(key)
    reached = set(node.outputs)
    for later in tape.nodes[tape.index[key] + 1 :]:
        if not reached.isdisjoint(later.inputs):
            if later.call.key in ops:
                return later.call.key
            reached.update(later.outputs)
    return None


def _finished(graph: Graph, ops: list[Op], places: list[_Place]) -> list[Op]:
    """An op also answers to the name of a stub that holds its quantizer, and no other op's."""
    activations = [place for place in places if place.stub != "weight"]
    quantized = {place.head for place in activations if place.own.state in _SIMULATED}
    uses = Counter(place.holder for place in activations)
    stubs = {place.head: (place.holder,) for place in activations if place.holder and uses[place.holder] == 1}
    return [
        dataclasses.replace(
            op,
            op_type=_QUANTIZE if graph.find(op.keys[0])[1].kind is Kind.MARKER else op.op_type,
            moves=op.moves and op.keys[0] not in quantized,
            aliases=tuple(stub for stub in stubs.get(op.keys[0], ()) if stub != op.name),
        )
        for op in ops
    ]


def _configured_weights(graph: Graph, op: Op, preparation: Preparation) -> Iterator[_Place]:
    """After calibration alone, eager and FX layers have no weight quantizer: `convert` makes one from the qconfig."""
    tape, node = graph.find(op.keys[0])
    module = preparation.modules.get(op.module)
    if module is None or not type(module).__module__.startswith("torch.nn.") or op.op_type not in kinds.AFFINE:
        return
    fused = fused_module(op.module, preparation.modules)  # its qconfig rules its parts
    if (qconfig := getattr(preparation.modules[fused or op.module], "qconfig", None)) is not None:
        for position in weight_operands(tape, node):
            slot = node.inputs[position]
            own = read_for_weight(qconfig, replay(tape, {}, want=[slot])[slot])
            if own.state is not State.IDLE:
                yield _Place(op.keys[0], "weight", Port(op.keys[0], position, False), own)


def _as_in_own_forward(places: list[_Place], preparation: Preparation) -> list[_Place]:
    """Beside fake quantizers, a plain observer starts off: it changes nothing in the forward pass that was trained.

    Fixed fake quantizers are no sign of that, since preparing for calibration puts them after sigmoid and tanh too.
    """
    fakes = {path: module for path, module in preparation.modules.items() if is_fake_quantizer(module)}
    enabled = [fakes[place.path] for place in places if place.path in fakes and place.own.state is State.ON]
    has_qat = any(place.own.borrowed and place.own.state is State.ON for place in places)
    if not has_qat and all(derives_from(module, "FixedQParamsFakeQuantize") for module in enabled):
        return places
    return [
        place._replace(own=dataclasses.replace(place.own, state=State.OFF))
        if place.own.state is State.ON and place.path not in fakes and not place.own.borrowed
        else place
        for place in places
    ]


def _sites(
    graph: Graph, ops: list[Op], places: list[_Place], markers: dict[str, str], calibrated: Container[Port]
) -> list[Site]:
    rank = {op.keys[0]: index for index, op in enumerate(ops)}
    alike = Counter((place.head, place.stub) for place in places)
    seen: dict[str, list[Port]] = {}
    for marker, path in markers.items():
        seen.setdefault(path, []).extend([Port(marker)] * (Port(marker) in calibrated))
    numbers: Counter[tuple[str, str]] = Counter()
    sites = []
    for place in sorted(places, key=lambda each: (rank[each.head], _STUB_ORDER.index(each.stub), each.port.position)):
        op, own, kind = ops[rank[place.head]], place.own, (place.head, place.stub)
        tape, node = graph.find(place.port.key)
        slot = (node.outputs if place.port.is_result else node.inputs)[place.port.position]
        is_weight = place.stub == "weight"
        own_axis = None if own.grid is None else own.grid.axis
        axis = weight_operands(tape, node).get(place.port.position) if is_weight else None
        sites.append(
            Site(
                name=f"{op.name}.{numbers[kind]}" if alike[kind] > 1 else op.name,
                stub=place.stub,
                op=op,
                port=place.port,
                shape=tape.values[slot].shape,
                dtype=own.dtype if own.state is State.ON else FP32,
                symmetric=own.symmetric,
                per_channel=own_axis is not None,
                axis=axis if own_axis is None else own_axis,
                observes=() if is_weight else tuple(seen[place.path or ""]),
                given=Given(Origin.PREPARED, own.borrowed or own.grid, place.holder),
                tie=_tie(graph, place) if is_weight else None,
            )
        )
        if own.borrowed:
            sites[-1] = with_scheme(sites[-1], own, replay(tape, {}, want=[slot])[slot] if is_weight else None)
        numbers[kind] += 1
    return sites


def _tie(graph: Graph, place: _Place) -> str:
    """One weight flips as one, wherever it is used and however many quantizers it has."""
    tape, node = graph.find(place.marker or place.port.key)
    return weight_identity(tape, node.inputs[0 if place.marker else place.port.position])


def _gaps(graph: Graph, ops: list[Op], places: list[_Place], preparation: Preparation) -> Iterator[Gap]:
    at: dict[str, list[_Place]] = {}
    for place in places:
        at.setdefault(place.head, []).append(place)
    for op in ops:
        mine = at.get(op.keys[0], [])
        for place in mine:
            if place.own.state not in _SIMULATED:
                reason = f"its {place.stub} quantizer {place.own.why}, which cannot be simulated, so that stays float"
                yield Gap(op.name, op.op_type, reason)
        stubs = {place.stub for place in mine}
        stubs.update("output" for place in mine if place.own.borrowed)  # such a layer's kernel writes floats
        lacking = ["weight"] * bool(weight_operands(*graph.find(op.keys[0]))) + ["output"]
        is_float_op = op.result and not op.moves and op.op_type != kinds.FAKE_QUANTIZE
        if is_float_op and (lacking := [stub for stub in lacking if stub not in stubs]):
            yield Gap(
                op.name, op.op_type, f"the prepared model has no quantizer to analyse on its {' or '.join(lacking)}"
            )
    for path, own in preparation.foreign.items():
        yield Gap(path, "fake_quantize", f"it {own.why}, so it has no site, and it stays on in the float run too")


def _notes(places: list[_Place], preparation: Preparation) -> list[str]:
    notes = []
    if off := sum(place.own.state is State.OFF for place in places):
        notes.append(
            f"Fake quantization is off at {off} of {len(places)} sites. Those start as fp32; a flip turns one on."
        )
    if foreign := preparation.foreign:
        notes.append(
            f"The error leaves out {len(foreign)} of the model's quantizers, such as {next(iter(foreign))}: "
            "they cannot be simulated, so they stay on in the float run too. Pass baseline= to count them."
        )
    return notes
