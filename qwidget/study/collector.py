"""Reading the statistics of activations while the calibration batches run."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qwidget.model.aliases import is_dense
from qwidget.model.environment import drawing_from
from qwidget.model.experts import expert_of
from qwidget.model.float_model import FloatModel
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.simulation.running.examples import Example
from qwidget.sites.backend import Backend
from qwidget.sites.cache import cache_entries
from qwidget.sites.fusion import fuse
from qwidget.sites.given.source import EVERY_RESULT
from qwidget.sites.layout import Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Call, Port, tensors_in
from qwidget.tape.tracing.tracer import trace

_READINGS_PER_TRANSFER = 256


class Collector:
    """An interceptor that reads every tensor that may turn out to be a site once the tapes are known.

    Without a backend the model is a prepared one, and its markers say which tensors those are.
    """

    def __init__(self, backend: Backend | None, float_model: FloatModel) -> None:
        self._weights = {id(held.frozen) for held in float_model.constants.values() if held.is_parameter}
        self._statistics: dict[Port, Statistics] = {}
        self._pending: list[tuple[Port, Reading]] = []
        self._placement = backend.placement if backend and backend.activations else None
        self._fusing = {family for chain in (backend.fusions if backend else ()) for family in chain[1:]}
        self._unread = (Kind.FILL,) if backend is EVERY_RESULT else (Kind.MOVE, Kind.FILL)
        self._channels_first = False
        self._fusions = backend.fusions if backend else ()
        self._skipped: set[str] = set()
        self.rows: Counter[str] = Counter()  # that each linear layer of an expert got, less padding, by its key
        self.cache_statistics: dict[Port, Statistics] = {}  # apart from the others, since their channels are heads
        self._float_model, self._has_cache = float_model, bool(backend and backend.kv_cache)
        self._heads: dict[Port, int | None] = {}

    def end_batch(self, example: Example) -> None:
        """Only a tape shows the padding, and where the caches are. So a batch that finds a new cache runs again."""
        for node in example.tape.nodes:
            if node.call.op_type in kinds.LINEAR_LAYERS and expert_of(node.scope.path):
                key, shape = node.call.key, example.tape.values[node.outputs[0]].shape[:-1]
                real = example.padding.masks.get(Port(key))
                self.rows[key] += math.prod(shape) if real is None else int(real.any(-1).expand(shape).sum())
        entries = cache_entries(example.tape)[0] if self._has_cache else []
        if new := {entry.port: entry.heads for entry in entries if entry.port not in self._heads}:
            with drawing_from(None, self._float_model.device):
                trace(self._float_model, example.batch, functools.partial(self._reading_caches, new))
            self._heads |= new

    def of_cache(self, site: Site) -> Statistics:
        return functools.reduce(Statistics.merge, (self.cache_statistics[port] for port in site.observes))

    def _reading_caches(self, heads: Mapping[Port, int | None], call: Call, operands: list[Tensor]) -> Any:
        result = call.run(operands)
        for position, tensor in enumerate(tensors_in(result) if heads else ()):
            if (port := Port(call.key, position)) in heads:
                seen = Reading(tensor, heads[port]).statistics()
                self.cache_statistics[port] = self.cache_statistics.get(port, Statistics()).merge(seen)
        return result

    def skip_insides(self, graph: Graph) -> bool:
        """Do not read inside the ops that fuse on `graph`. Whether there are any: a new path may then unfuse one."""
        self._skipped = {key for keys in fuse(graph, self._fusions) for key in keys[:-1]}
        return bool(self._skipped)

    def __call__(self, call: Call, operands: list[Tensor]) -> Any:
        if call.op_type in kinds.CHANNELS_FIRST | kinds.CHANNELS_LAST:
            self._channels_first = call.op_type in kinds.CHANNELS_FIRST
        kind = kinds.kind_of(call, len(operands))
        if kind is Kind.INPUT:
            self._channels_first = operands[0].dim() > 3
        if self._placement == "inputs" and call.op_type in kinds.GEMMS:
            for position in kinds.factors(call.op_type, len(operands)):
                if id(operands[position]) not in self._weights:
                    self._read(Port(call.key, position, False), operands[position])
        result = self._reading_caches(self._heads, call, operands)
        if kind is Kind.MARKER and id(operands[0]) not in self._weights:
            self._read(Port(call.key), result)
        if call.key in self._skipped:
            return result
        ends_fusion = any(kinds.in_family(call.op_type, family) for family in self._fusing)
        if self._placement in ("outputs", "kernels") and (kind not in self._unread or ends_fusion):
            for position, tensor in enumerate(tensors_in(result)):
                self._read(Port(call.key, position), tensor)
        return result

    def _read(self, port: Port, tensor: Tensor) -> None:
        if tensor.is_floating_point() and is_dense(tensor) and not tensor.is_meta:
            axis = None if tensor.dim() < 2 else 1 if self._channels_first else -1
            self._pending.append((port, Reading(tensor, axis)))
            if tensor.is_cpu or len(self._pending) >= _READINGS_PER_TRANSFER:
                self._flush()

    def _flush(self) -> None:
        for port, reading in self._pending:
            self._statistics[port] = self._statistics.get(port, Statistics()).merge(reading.statistics())
        self._pending.clear()

    @property
    def statistics(self) -> dict[Port, Statistics]:
        self._flush()
        return self._statistics
