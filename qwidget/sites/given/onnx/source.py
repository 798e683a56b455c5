"""A quantized ONNX file as the source of an analysis's sites."""

from collections.abc import Callable, Collection, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch, bound_batch
from qwidget.model.float_model import FloatModel
from qwidget.model.onnx.reading import read
from qwidget.numerics.stored import Stored
from qwidget.ops import kinds
from qwidget.sites.backend import Backend
from qwidget.sites.given.onnx import targets
from qwidget.sites.given.onnx.float_run import FloatRun
from qwidget.sites.given.onnx.lowering import lower
from qwidget.sites.given.onnx.matching import Matching
from qwidget.sites.given.onnx.placing import Placing
from qwidget.sites.given.onnx.running import RealModel
from qwidget.sites.given.onnx.weights import is_misfit, overflowing_biases
from qwidget.sites.given.source import EVERY_RESULT, Provenance, RealRun, Source
from qwidget.sites.layout import Layout, Op, Site
from qwidget.tape.graph import Graph
from qwidget.tape.replay import observing
from qwidget.tape.tape import Port
from qwidget.tape.tracing.tracer import trace
from qwidget.trees import take_apart

_LISTED = 5
_UNSIGNED_WEIGHTS = {"session.x64quantprecision": "1"}  # products of two unsigned bytes do not saturate


class OnnxSource(Source):
    """`file` is their file."""

    def __init__(self, float_model: FloatModel, quantized: Any) -> None:
        assert float_model.onnx is not None
        self._float_model, self._program = float_model, float_model.onnx
        self.file = read(quantized)
        self._lowered = lower(self.file)
        if not self._lowered.marks and not self._lowered.coded:
            raise QwidgetError(f"{self.file.name} holds no quantizer. Pass the file that the quantizer wrote.")
        self._check_interface()
        self._any_width = any(entry.key.startswith("qwidget") for entry in self.file.proto.metadata_props)
        self.backend, scheme = targets.target_of(self._lowered, any_width=self._any_width)
        self.provenance = Provenance(self.file.name, targets.format_of(self.file), scheme)
        self._real = RealModel(self.file)
        self._is_partial = False  # whether the simulation lacks a part of their model
        self._overflowing: set[str] = set()

    @property
    def calibrates_as(self) -> Backend | None:
        is_static = any(mark.grid is not None for mark in self._lowered.marks.values())
        return EVERY_RESULT if is_static or self._lowered.notes else self.backend

    def layout(self, graph: Graph, calibrated: Container[Port]) -> tuple[Layout, list[str]]:
        theirs = FloatModel(self._lowered.module, None, self._float_model.device, self._float_model.expand)
        with torch.random.fork_rng([]):
            matchings = [self._match(theirs, feeds) for feeds in list(self._program.feeds.values())]
        self._check_weights(graph, matchings)
        placing = Placing(graph, matchings, any_width=self._any_width)
        layout = placing.layout(self.backend, calibrated)
        self.transforms = placing.transforms
        self._real.note_marks(placing.marks, placing.transforms)
        self._lowered = self._lowered._replace(module=None, coded={})  # type: ignore[arg-type]
        lone = [name for matching in matchings for name in matching.lone_weights]
        differing = [graph.names[key] for matching in matchings for key in matching.differing if key in graph.names]
        notes = [
            f"{text} {_listed(names)}."
            for text, names in (
                ("These quantized weights found no partner in the float model, and are not simulated:", lone),
                (
                    "These quantized tensors found no partner in the float model, and are not simulated:",
                    placing.lone_marks,
                ),
                ("These ops differ in the two files by more than a quantizer, which is not simulated:", differing),
                (
                    "For all sizes but the first batch's, the rounded steps that compute the constants of these ops "
                    "are not simulated:",
                    [site.op.name for site in layout.sites if _has_codes_for_one_size(graph, site)],
                ),
            )
            if names
        ]
        self._is_partial = bool(notes)
        self._overflowing = overflowing_biases(layout, {port: pair for port, (pair, _) in placing.pairs.items()})
        return layout, [*notes, *self._lowered.notes]

    def run(self, batch: Batch, results: Collection[Port] = ()) -> RealRun | None:
        return self._real.run(self._first_feeds(batch), results)

    def cause_of_gap(self, batch: Batch, op: Op | None, is_better: Callable[[RealRun], bool]) -> str | None:
        if self._is_partial:
            return "unpaired"
        if op is not None and op.name in self._overflowing:
            return "bias"
        if op is not None and op.op_type in kinds.SOFTMAXES:
            return "fixed_output"
        return "saturation" if is_better(self._real.run(self._first_feeds(batch), (), _UNSIGNED_WEIGHTS)) else None

    def _first_feeds(self, batch: Batch) -> Mapping[str, Tensor]:
        """Under `forward=`, only the float model's first run has shown what the graph is fed."""
        if batch.is_raw:
            return next(iter(self._program.feeds.values()))
        return {name: batch.tensors[index] for name, index in batch.inputs.items()}

    def _match(self, theirs: FloatModel, feeds: dict[str, Tensor]) -> Matching:
        """Factors between layers are only believed if they leave fewer weights unexplained."""
        skeleton, _, tensors = take_apart(feeds)
        seen: dict[Port, Tensor] = {}
        batch = bound_batch(self._float_model, "the batch", tensors, skeleton, (), skeleton)
        tape = trace(self._float_model, batch, observing(seen.__setitem__)).tape
        values = {slot: x for port, x in seen.items() if (slot := tape.slot(port)) is not None}
        coded = {
            id(held.frozen): self._lowered.coded[held.name].moved(lambda x: x.to(theirs.device))
            for held in theirs.constants.values()
            if held.name in self._lowered.coded
        }
        tries = []
        for may_move_factors in (False, True):
            matching = Matching(FloatRun(tape, values), self._lowered.marks, coded, may_move_factors=may_move_factors)
            their_tape = trace(theirs, batch, matching).tape
            matching.finish(their_tape)
            tries.append((sum(map(is_misfit, matching.pairs.values())) + len(matching.differing), matching, their_tape))
            if not tries[-1][0]:
                break
        _, matching, their_tape = min(tries, key=lambda each: each[0])
        self._real.note_results(matching, their_tape)
        return matching

    def _check_interface(self) -> None:
        ours, theirs = self._program.file.model.graph, self.file.model.graph
        inputs = [[each.name for each in graph.inputs if not each.is_initializer()] for graph in (ours, theirs)]
        outputs = [[each.name for each in graph.outputs] for graph in (ours, theirs)]
        for kind, (mine, other) in (("inputs", inputs), ("outputs", outputs)):
            if set(mine) != set(other):
                raise self._strangers(
                    f"its {kind} are {_listed(other)}, and those of the float model are {_listed(mine)}"
                )

    def _check_weights(self, graph: Graph, matchings: list[Matching]) -> None:
        pairs = [pair for matching in matchings for pair in matching.pairs.values()]
        misfits = [graph.names.get(pair.port.key, pair.port.key) for pair in pairs if is_misfit(pair)]
        lone = [name for matching in matchings for name in matching.lone_weights]
        if len(misfits) + len(lone) > len(pairs) - len(misfits):
            first = f"the weight of {misfits[0]} differs by more than rounding explains" if misfits else ""
            count = f"{len(misfits) + len(lone)} of its {len(pairs) + len(lone)} weights do not fit"
            raise self._strangers(f"{first or f'its weight {lone[0]!r} has no partner'}, and {count}")

    def _strangers(self, reason: str) -> QwidgetError:
        return QwidgetError(
            f"{self.file.name} was not made from {self._program.file.name}: {reason}. "
            "Pass the float file that the quantizer was given."
        )


def _has_codes_for_one_size(graph: Graph, site: Site) -> bool:
    """As for the table of a rotary embedding, which their graph computes from quantized positions."""
    if site.given is None or not isinstance(site.given.quantizer, Stored):
        return False
    return any(
        tape.values[tape.slot(site.port) or 0].shape != site.shape for tape, _ in graph.appearances(site.port.key)
    )


def _listed(names: list[Any]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(map(str, names[:_LISTED])) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
