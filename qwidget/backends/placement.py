"""Where a backend puts its sites."""

import dataclasses
from collections.abc import Container, Iterator

import numpy as np

from qwidget.backends.assembly import assemble, describe_ops, grid_owner, weight_identity, weight_operands
from qwidget.backends.backend import Backend
from qwidget.backends.fusion import fuse
from qwidget.backends.layout import Gap, Layout, Op, Site
from qwidget.graph import kinds
from qwidget.graph.graph import Graph
from qwidget.graph.tape import Tap
from qwidget.numerics.dtypes import parse_dtype
from qwidget.numerics.quantizer import Quantizer


def place(graph: Graph, backend: Backend, calibrated: Container[Tap]) -> Layout:
    """The layout of `graph` under `backend`. An activation that is not among `calibrated` stays float."""
    ops = describe_ops(graph, fuse(graph, backend.fusions))
    sites: list[Site] = []
    gaps: list[Gap] = []
    for op in ops:
        if op.result is None or op.moves:
            continue
        if any(kinds.in_family(op.op_type, family) for family in backend.float_ops):
            gaps.append(Gap(op.name, op.op_type, f"the {backend.name} backend runs it in float"))
            continue
        wanted = [
            *_input_sites(graph, op, backend),
            *_weight_sites(graph, op, backend),
            *_output_sites(graph, op, backend),
        ]
        placed = [site for site in wanted if site.is_weight or site.tap in calibrated]
        sites += placed
        if reason := _what_stays_float(graph, op, backend, wanted, placed):
            gaps.append(Gap(op.name, op.op_type, reason))
    return assemble(graph, ops, _share_ranges(graph, sites, backend), gaps)


def _activation_site(graph: Graph, op: Op, backend: Backend, name: str, tap: Tap) -> Site:
    tape, node = graph.find(tap.key)
    return Site(
        name=name,
        stub="output" if tap.is_result else "input",
        op=op,
        tap=tap,
        shape=tape.values[(node.outputs if tap.is_result else node.inputs)[tap.position]].shape,
        dtype=parse_dtype(backend.activations),
        symmetric=backend.symmetric,
        min_scale=backend.min_scale,
        observes=(tap,),
    )


def _output_sites(graph: Graph, op: Op, backend: Backend) -> Iterator[Site]:
    if backend.activations is None or backend.placement != "outputs" or op.result is None:
        return
    site = _activation_site(graph, op, backend, op.name, op.result)
    if op.op_type in backend.fixed and not op.fused and site.dtype.is_integer:
        scale, zero_point = backend.fixed[op.op_type]
        grid = Quantizer(
            site.dtype, site.dtype.qmin, site.dtype.qmax, np.array(scale, np.float32), np.array(zero_point)
        )
        site = dataclasses.replace(site, preset=grid, symmetric=site.symmetric and zero_point == 0 and grid.qmin < 0)
    yield site
    tape, node = graph.find(op.result.key)
    for position, slot in enumerate(node.outputs):  # such as an LSTM's final state, if it is used
        if position > op.result.position and tape.is_float(slot) and tape.readers[slot]:
            yield _activation_site(graph, op, backend, f"{op.name}.{position}", Tap(op.result.key, position))


def _input_sites(graph: Graph, op: Op, backend: Backend) -> Iterator[Site]:
    if backend.activations is None or backend.placement != "inputs" or op.op_type not in kinds.GEMMS:
        return
    tape, node = graph.find(op.keys[0])
    weights = weight_operands(tape, node)
    factors = kinds.factors(op.op_type, len(node.inputs))
    positions = [each for each in factors if each not in weights and tape.is_float(node.inputs[each])]
    for number, position in enumerate(positions):
        name = f"{op.name}.{number}" if len(positions) > 1 else op.name
        yield _activation_site(graph, op, backend, name, Tap(op.keys[0], position, False))


def _weight_sites(graph: Graph, op: Op, backend: Backend) -> Iterator[Site]:
    if backend.weights is None:
        return
    tape, node = graph.find(op.keys[0])
    weights = weight_operands(tape, node)
    folds = op.op_type in kinds.AFFINE and op.fused_types[:1] == (kinds.BATCH_NORM,)
    parameters = {each: tape.parameters.get(node.inputs[each], ("",))[0].rpartition(".")[2] for each in weights}
    distinct = len(set(parameters.values()) - {""}) == len(weights)
    for position, axis in weights.items():
        slot = node.inputs[position]
        yield Site(
            name=f"{op.name}.{parameters[position] if distinct else position}" if len(weights) > 1 else op.name,
            stub="weight",
            op=op,
            tap=Tap(op.keys[0], position, False),
            shape=tape.values[slot].shape,
            dtype=parse_dtype(backend.weights),
            symmetric=backend.symmetric_weights,
            per_channel=backend.per_channel and axis is not None,
            axis=axis,
            min_scale=backend.min_scale,
            tie=weight_identity(tape, slot),
            folds=op.keys[1] if folds else None,
        )


def _what_stays_float(graph: Graph, op: Op, backend: Backend, wanted: list[Site], placed: list[Site]) -> str | None:
    if len(placed) < len(wanted):
        return "no calibration batch reached it, so it stays float; calibrate on data that takes this path"
    if not wanted:
        return f"the {backend.name} backend has no site for it, so it stays float"
    tape, node = graph.find(op.keys[0])
    weights = weight_operands(tape, node)
    names = [
        name
        for position, slot in enumerate(node.inputs)
        if position not in weights and sum(size > 1 for size in tape.values[slot].shape) > 1
        for name in tape.parameters.get(slot, ())
    ]
    return f"it uses {', '.join(names)} as a float constant, not as a weight" if names else None


def _share_ranges(graph: Graph, sites: list[Site], backend: Backend) -> list[Site]:
    """Give the output of each sharing op, and the sites that feed it, one range over all their values."""
    by_tap = {site.tap: site for site in sites if site.tap.is_result}
    groups = {site: [site] for site in by_tap.values()}
    for site in by_tap.values():
        if site.op.op_type in backend.shared_ops and not site.op.fused:
            operands = range(len(graph.find(site.tap.key)[1].inputs))
            for position in operands:
                owner = grid_owner(graph, Tap(site.tap.key, position, False), by_tap)
                if owner is not None and groups[owner] is not groups[site]:
                    joined = groups[owner] + groups[site]
                    groups |= dict.fromkeys(joined, joined)

    def shared(site: Site) -> Site:
        group = groups.get(site, [site])
        if len(group) == 1:
            return site
        # A fixed grid spreads only if all that feeds the group has it.
        presets = [member.preset for member in group if member.op.op_type not in backend.shared_ops]
        same = len({preset and preset.key for preset in presets}) == 1
        preset = site.preset or (presets[0] if same else None)
        return dataclasses.replace(site, observes=tuple(member.tap for member in group), preset=preset)

    return [shared(site) for site in sites]
