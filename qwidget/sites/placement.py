"""Where a backend puts its sites."""

import dataclasses
import math
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

import numpy as np

from qwidget.model.onnx import FOREIGN
from qwidget.numerics.dtypes import FP32, parse_dtype
from qwidget.numerics.grid import Grid
from qwidget.ops import kinds
from qwidget.sites.assembly import assemble, describe_ops, grid_owner, weight_identity, weight_operands
from qwidget.sites.backend import Backend
from qwidget.sites.cache import with_cache_sites
from qwidget.sites.experts import routers
from qwidget.sites.fusion import fuse
from qwidget.sites.heads import with_float_ends
from qwidget.sites.layout import Gap, Given, Layout, Op, Origin, Site
from qwidget.sites.vllm import with_joints
from qwidget.tape.graph import Graph
from qwidget.tape.onnx_names import file_tensors
from qwidget.tape.tape import Port


def place(
    graph: Graph,
    backend: Backend,
    calibrated: Container[Port],
    heads: Collection[str] = (),
    *,
    float_routers: bool = True,
    groups: Sequence[tuple[str, ...]] = (),
) -> Layout:
    """The layout of `graph` under `backend`. An activation that is not among `calibrated` stays float.

    `heads` are the paths of the modules that the model names as its language-model head.
    `groups` are the keys of each op's calls, where another tool has settled what fuses.
    """
    ops = with_joints(describe_ops(graph, groups or fuse(graph, backend.fusions)))
    with_output = _around_kernels(graph, ops, backend) if backend.placement == "kernels" else _with_output(ops, backend)
    sites: list[Site] = []
    gaps: list[Gap] = []
    for op in ops:
        if op.op_type == FOREIGN:  # `assemble` names it
            continue
        if op.result is None or op.moves:
            if reason := _what_cannot_have_a_site(graph, op):
                gaps.append(Gap(op.name, op.op_type, reason))
            continue
        if all(node.outputs[op.result.position] in tape.counts for tape, node in graph.appearances(op.result.key)):
            gaps.append(Gap(op.name, op.op_type, "it only computes integers from integers, so it is not quantized"))
            continue
        if _is_among(op.op_type, backend.float_ops):
            gaps.append(Gap(op.name, op.op_type, f"the {backend.name} backend runs it in float"))
            continue
        wanted = [
            *_input_sites(graph, op, backend),
            *_weight_sites(graph, op, backend),
            *(_output_sites(graph, op, backend) if op.name in with_output else ()),
        ]
        if backend.linear_only and not _is_linear(graph, op):
            is_table = backend.float_head and op.op_type in kinds.LOOKUPS
            wanted = [site for site in wanted if is_table and site.is_weight]
        placed = [site for site in wanted if site.is_weight or site.port in calibrated]
        sites += placed
        if reason := _what_stays_float(graph, op, backend, wanted, placed):
            gaps.append(Gap(op.name, op.op_type, reason))
    if backend.float_head:
        sites = with_float_ends(sites, {*heads, *(routers(ops) if float_routers else ())})
    layout = _with_groups(assemble(graph, ops, _share_ranges(graph, sites, backend), gaps), backend)
    return with_cache_sites(layout, graph, backend, calibrated)


def with_float_insides(layout: Layout, graph: Graph) -> Layout:
    """An ONNX file can only quantize what passes between its nodes, so a site inside a fused node starts at fp32."""
    inside = dict.fromkeys(site for site in layout.sites if not site.cache and not file_tensors(graph, site.port))
    sites = tuple(dataclasses.replace(site, dtype=FP32) if site in inside else site for site in layout.sites)
    reason = "it is a step inside an ONNX node, where no file can hold a quantizer, so it starts in float"
    gaps = dict.fromkeys(Gap(site.op.name, site.op.op_type, reason) for site in inside)
    return dataclasses.replace(layout, sites=sites, gaps=(*layout.gaps, *gaps))


def _with_groups(layout: Layout, backend: Backend) -> Layout:
    """One group size goes to every weight. Of several, each takes the largest that suits it and its partners."""

    def size(site: Site) -> int | None:
        if backend.group_size is None or isinstance(backend.group_size, int):
            return backend.group_size
        width = math.gcd(*(each.width for each in (layout.partners[site] if backend.joint_layers else [site])))
        return next((each for each in backend.group_size if not width % each), None)

    sites = (dataclasses.replace(site, group_size=size(site)) if site.is_weight else site for site in layout.sites)
    return dataclasses.replace(layout, sites=tuple(sites)) if backend.group_size else layout


def _is_linear(graph: Graph, op: Op) -> bool:
    """A product of an activation and a weight, however it is written: GPT-2's layers call `addmm`."""
    return op.op_type in kinds.MATMULS | {kinds.LINEAR} and len(weight_operands(*graph.find(op.keys[0]))) == 1


def _activation_site(graph: Graph, op: Op, backend: Backend, name: str, port: Port) -> Site:
    tape, node = graph.find(port.key)
    return Site(
        name=name,
        stub="output" if port.is_result else "input",
        op=op,
        port=port,
        shape=tape.values[(node.outputs if port.is_result else node.inputs)[port.position]].shape,
        dtype=parse_dtype(backend.activations),
        symmetric=backend.symmetric,
        min_scale=backend.min_scale,
        observes=(port,),
        dynamic=backend.dynamic or None,
    )


def _output_sites(graph: Graph, op: Op, backend: Backend) -> Iterator[Site]:
    if backend.activations is None or backend.placement == "inputs" or op.result is None:
        return
    site = _activation_site(graph, op, backend, op.name, op.result)
    if fixed := backend.fixed.get((op.op_type, *op.fused_types)[-1]):
        scale, zero_point = fixed
        grid = Grid(site.dtype, site.dtype.qmin, site.dtype.qmax, np.array(scale, np.float32), np.array(zero_point))
        is_symmetric = site.symmetric and zero_point == 0 and grid.qmin < 0
        site = dataclasses.replace(site, given=Given(Origin.KERNEL, grid), symmetric=is_symmetric, dynamic=None)
    yield site
    tape, node = graph.find(op.result.key)
    for position, slot in enumerate(node.outputs):  # such as an LSTM's final state, if it is used
        if position > op.result.position and tape.is_float(slot) and tape.readers[slot]:
            yield _activation_site(graph, op, backend, f"{op.name}.{position}", Port(op.result.key, position))


def _input_sites(graph: Graph, op: Op, backend: Backend) -> Iterator[Site]:
    if backend.activations is None or backend.placement != "inputs" or op.op_type not in kinds.GEMMS:
        return
    tape, node = graph.find(op.keys[0])
    weights = weight_operands(tape, node)
    factors = kinds.factors(op.op_type, len(node.inputs))
    positions = [each for each in factors if each not in weights and tape.is_float(node.inputs[each])]
    for number, position in enumerate(positions):
        name = f"{op.name}.{number}" if len(positions) > 1 else op.name
        yield _activation_site(graph, op, backend, name, Port(op.keys[0], position, False))


def _weight_sites(graph: Graph, op: Op, backend: Backend) -> Iterator[Site]:
    if backend.weights is None or (backend.placement == "kernels" and not runs_on_integers(op, backend)):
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
            port=Port(op.keys[0], position, False),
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


def _what_cannot_have_a_site(graph: Graph, op: Op) -> str | None:
    tape, node = graph.find(op.keys[0])
    if op.result is not None:
        names = ", ".join(tape.parameters.get(node.inputs[0], ())) if node.inputs else ""
        return f"it picks values from {names}, which is not a weight and stays float" if names else None
    dtype = tape.values[node.outputs[0]].dtype
    if not op.moves and (dtype.is_complex or dtype.is_floating_point):
        return f"its result is {'complex' if dtype.is_complex else 'sparse or nested'}, so it stays float"
    return None


def _is_among(op_type: str, families: Iterable[str]) -> bool:
    return any(kinds.in_family(op_type, family) for family in families)


def runs_on_integers(op: Op, backend: Backend) -> bool:
    is_listed = backend.integer_ops is None or _is_among(op.op_type, backend.integer_ops)
    return is_listed and not _is_among(op.op_type, backend.float_ops)


def _around_kernels(graph: Graph, ops: list[Op], backend: Backend) -> set[str]:
    """The names of the ops whose results an integer kernel reads or writes.

    A sum or a pool gains nothing from integers but that it spares two conversions. So it only gets them between
    products, and the residual stream of a transformer stays float.
    """

    def has_kernel(op: Op) -> bool:
        tape, node = graph.find(op.keys[0])
        operands = set(range(len(node.inputs)))
        if op.op_type in kinds.GEMMS:
            operands = set(kinds.factors(op.op_type, len(operands))) - weight_operands(tape, node).keys()
        slots = [node.inputs[position] for position in operands]
        has_number = op.op_type in kinds.ARITHMETIC and len(slots) < 2
        is_quantizable = all(slot in tape.activations and tape.is_float(slot) for slot in slots)
        return runs_on_integers(op, backend) and is_quantizable and not has_number

    def reaching(found: set[str], through: set[str]) -> set[str]:
        for op in reversed(ops):
            if op.name in found and (op.moves or op.name in through):
                found.update(op.sources)
        return found

    integer = {op.name for op in ops if op.op_type in kinds.GEMMS and has_kernel(op)}
    products = set(integer)
    on_grid = reaching(set(products), products)
    for op in ops:
        if op.moves and not on_grid.isdisjoint(op.sources[:1]):
            on_grid.add(op.name)
        elif op.sources and on_grid.issuperset(op.sources) and has_kernel(op):
            on_grid.add(op.name)
            integer.add(op.name)
    return reaching(products, integer)


def _with_output(ops: list[Op], backend: Backend) -> set[str]:
    """The names of the ops that run on integers, or whose result reaches one that does."""
    if backend.integer_ops is None:
        return {op.name for op in ops}
    found: set[str] = set()
    for op in reversed(ops):
        if runs_on_integers(op, backend) or (op.moves and op.name in found):
            found.update((op.name, *op.sources))
    return found


def _shares_range(graph: Graph, op: Op, backend: Backend) -> bool:
    takes_number = len(graph.find(op.keys[0])[1].inputs) == 1
    return _is_among(op.op_type, backend.shared_ops) or (takes_number and f"{op.op_type}_scalar" in backend.shared_ops)


def _share_ranges(graph: Graph, sites: list[Site], backend: Backend) -> list[Site]:
    """As in PyTorch, a sharing op hands the range of its first input to its output and its other inputs."""
    by_port = {site.port: site for site in sites if site.port.is_result}
    leader = {site: site for site in by_port.values()}
    for site in by_port.values():
        if _shares_range(graph, site.op, backend):
            key = site.op.keys[0]
            if (first := grid_owner(graph, Port(key, 0, False), by_port)) is not None:
                if leader[first].given is not None and not _is_among(site.op.op_type, backend.shared_ops):
                    continue  # as in `sigmoid(x) * 640`, whose kernel moves the fixed grid along with the values
                # An input that was moved on its way here is quantized again; the output's range covers that.
                others = (graph.source(key, position) for position in range(len(graph.find(key)[1].inputs)))
                leader |= dict.fromkeys([site, *(by_port[port] for port in others if port in by_port)], leader[first])
    groups: dict[Site, list[Port]] = {}
    for site, first in leader.items():
        groups.setdefault(first, []).append(site.port)

    def shared(site: Site) -> Site:
        first = leader.get(site)
        if first is None or site.given is not None:  # a kernel with a fixed grid ignores its observer
            return site
        return dataclasses.replace(site, observes=tuple(groups[first]), given=first.given, symmetric=first.symmetric)

    return [shared(site) for site in sites]
