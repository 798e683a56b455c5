"""The layout of their model: its sites where they have quantizers, and float sites where the target could."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qwidget.numerics.dtypes import FP32, QUINT8
from qwidget.numerics.transforms import Scaling, Transform
from qwidget.ops import kinds
from qwidget.sites.assembly import assemble, weight_identity, weight_operands
from qwidget.sites.backend import Backend
from qwidget.sites.fusion import fuse
from qwidget.sites.given.onnx.coded import Mark
from qwidget.sites.given.onnx.layers import Pair, over_weight
from qwidget.sites.given.onnx.matching import Matching
from qwidget.sites.given.onnx.weights import in_its_own_bits, with_codes
from qwidget.sites.layout import Given, Layout, Op, Origin, Site
from qwidget.sites.placement import place
from qwidget.tape.graph import Graph, producer_of
from qwidget.tape.tape import Port

_MOVED = "moved"


class Placing:
    """There is a matching for each path that the batches took through the graph."""

    def __init__(self, graph: Graph, matchings: Sequence[Matching], *, any_width: bool) -> None:
        self.transforms: dict[Port, Transform] = {}
        self.marks: dict[Port, Mark] = {}
        self.pairs: dict[Port, tuple[Pair, Matching]] = {}
        self.lone_marks = [name for matching in matchings for name in matching.lone_marks]
        self._graph, self._any_width = graph, any_width
        self._absorbed = {key: before for matching in matchings for key, before in matching.absorbed.items()}
        for matching in reversed(matchings):
            self.pairs |= {port: (pair, matching) for port, pair in matching.pairs.items()}
            for slot in matching.uses:
                self._place_marks(matching, slot)

    def _place_marks(self, matching: Matching, slot: int) -> None:
        """A quantizer that all readers share goes on the result. Any other goes on the operand of its reader."""
        tape, uses = matching.run.tape, matching.uses[slot]
        result = producer_of(tape, slot)
        first = next((held.marks[0] for held in uses.values() if held.marks), None)
        is_shared = (
            first is not None
            and first[0].grid is not None
            and result is not None
            and result.key in self._graph.names
            and all(held.marks and held.marks[0][0].key == first[0].key for held in uses.values())
            and not any(held.is_multiplied for held in uses.values())
        )
        if is_shared and result is not None and first is not None:
            self._add(result, *first)
        for at, held in uses.items():
            rest = held.marks[is_shared:]
            if at < 0 or tape.nodes[at].call.key not in self._graph.names:
                self.lone_marks += [mark.name for mark, _ in rest]
            elif rest:
                self.lone_marks += [mark.name for mark, _ in rest[:-1]]
                for position in (position for position, each in enumerate(tape.nodes[at].inputs) if each == slot):
                    self._add(Port(tape.nodes[at].call.key, position, False), *rest[-1])

    def _add(self, port: Port, mark: Mark, factor: Tensor | None) -> None:
        self.marks[port] = mark
        if factor is not None:
            self.transforms[port] = Scaling(_MOVED, factor)

    def layout(self, backend: Backend, calibrated: Container[Port]) -> Layout:
        graph = self._graph
        ours = place(graph, backend, calibrated, groups=list(self._groups(backend)))
        op_of = {key: op for op in ours.ops for key in op.keys}
        sites = {site.port: replace(site, dtype=FP32) for site in ours.sites}
        for port, (pair, matching) in self.pairs.items():
            if port.key in op_of and (
                port in sites or any(each is not None for each in (pair.coded, pair.rows, pair.columns))
            ):
                sites[port] = self._weight_site(sites.get(port), op_of[port.key], port, pair, matching)
        for port, mark in self.marks.items():
            sites[port] = self._activation_site(op_of[port.key], port, mark, calibrated)
        order = {key: index for index, key in enumerate(key for op in ours.ops for key in op.keys)}
        listed = sorted(sites.values(), key=lambda site: (order[site.port.key], site.port.is_result, site.is_weight))
        quantized = {site.op.name for site in listed if site.is_given}
        gaps = [gap for gap in ours.gaps if gap.op_name not in quantized]
        layout = assemble(
            graph, ours.ops, _named_apart([replace(s, is_moved=s.port in self.transforms) for s in listed])
        )
        return replace(layout, gaps=tuple(gaps))

    def _groups(self, backend: Backend) -> Iterator[tuple[str, ...]]:
        """The backend's fusions and theirs, but none across a quantizer or into a norm that they did not fold."""
        chains: dict[str, tuple[str, ...]] = {}
        for key in (key for key in self._graph.names if self._absorbed.get(key) in self._graph.names):
            chains[key] = (*chains.pop(self._absorbed[key], (self._absorbed[key],)), key)
        ends = {port.key for port in self.marks if port.is_result}
        starts = {port.key for port in (*self.marks, *self.pairs) if not port.is_result}
        groups = []
        for keys in fuse(self._graph, backend.fusions, {chain[0]: chain for chain in chains.values()}):
            groups.append(keys[:1])
            for before, key in itertools.pairwise(keys):
                is_unfolded = self._graph.find(key)[1].call.op_type == kinds.BATCH_NORM and key not in self._absorbed
                if before in ends or key in starts or is_unfolded:
                    groups.append(())
                groups[-1] += (key,)
        order = {key: index for index, key in enumerate(self._graph.names)}
        yield from sorted(groups, key=lambda keys: order[keys[-1]])

    def _activation_site(self, op: Op, port: Port, mark: Mark, calibrated: Container[Port]) -> Site:
        tape, node = self._graph.find(port.key)
        seen = port if port in calibrated else self._graph.source(port.key, port.position)
        grid = mark.grid
        return Site(
            name=op.name if port == op.result or not port.is_result else f"{op.name}.{port.position}",
            stub="output" if port.is_result else "input",
            op=op,
            port=port,
            shape=tape.values[(node.outputs if port.is_result else node.inputs)[port.position]].shape,
            dtype=grid.dtype if grid else QUINT8,
            symmetric=grid is not None and grid.qmin < 0 and not grid.zero_point.any(),
            per_channel=grid is not None and grid.axis is not None,
            observes=(seen,) if seen is not None and seen in calibrated else (),
            given=Given(Origin.TOOL, grid),
            dynamic=None if grid else "tensor",
        )

    def _weight_site(self, site: Site | None, op: Op, port: Port, pair: Pair, matching: Matching) -> Site:
        tape, node = self._graph.find(port.key)
        slot = node.inputs[port.position]
        if site is None:
            shape, axis = tape.values[slot].shape, weight_operands(tape, node).get(port.position)
            site = Site(op.name, "weight", op, port, shape, FP32, axis=axis, tie=weight_identity(tape, slot))
        values, own = matching.run.values, matching.run.node(port.key)
        weight, gain, shift = values[own.inputs[port.position]], pair.gain, pair.bias_error
        norm = self._graph.find(pair.folded[0])[1] if pair.folded else None
        folds = norm is not None and norm.call.op_type == kinds.BATCH_NORM and op.keys[1:2] == pair.folded[:1]
        if (
            folds and gain is not None and pair.norm_gain is not None
        ):  # the site's own weight has the norm folded in, so only the rest is left
            gain = None if len(pair.folded) == 1 else (gain / pair.norm_gain).nan_to_num(1, 1, 1)
        if shift is not None and gain is not None:
            shift = (shift / gain).nan_to_num(0, 0, 0)
        site = replace(site, folds=pair.folded[0] if folds else None)
        rows = None if pair.rows is None else over_weight(own, pair.rows, weight)
        if rows is not None or pair.columns is not None:
            factor = (1 if rows is None else rows) / (1 if pair.columns is None else pair.columns)
            self.transforms[port] = Scaling(_MOVED, torch.as_tensor(factor))
        if pair.coded is None:
            return site
        coded = in_its_own_bits(pair.coded, any_width=self._any_width) if op.op_type in kinds.WEIGHTED else pair.coded
        over = None if gain is None else over_weight(own, gain, weight)
        return with_codes(site, coded, weight, over, shift if shift is not None and bool(shift.any()) else None)


def _named_apart(sites: list[Site]) -> list[Site]:
    counts = Counter(site.id for site in sites)
    return [replace(s, name=f"{s.name}.{s.port.position}") if counts[s.id] > 1 else s for s in sites]
