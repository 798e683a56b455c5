"""Running the float model on batches for the first time."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.aliases import is_dense
from qwidget.model.batches import Batch, sample_axis
from qwidget.model.environment import RandomState, drawing_from
from qwidget.model.float_model import FloatModel
from qwidget.ops import kinds
from qwidget.simulation.running import streams
from qwidget.simulation.running.baseline import Baseline
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.padding import PaddingMask, decoder_targets, find_padding
from qwidget.simulation.running.streams import FloatStream, StateFinder
from qwidget.tape.layer_results import LayerResults
from qwidget.tape.tape import Call, Interceptor, Tape
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.recorder import input_name
from qwidget.tape.tracing.tracer import ModelFailed, Trace, trace

RANDOM = "the model is random in eval mode; every run repeats the float run's draws"


class FirstRun:
    """Traces batches and gathers their tapes. In a stream, each batch meets the state that the one before it left."""

    def __init__(
        self,
        float_model: FloatModel,
        baseline: Baseline | None,
        padding_mask: PaddingMask = None,
        *,
        is_stream: bool = False,
    ) -> None:
        self.tapes: list[Tape] = []
        self.state: list[str] = []  # the attributes that turned out to be state, outside a stream
        self.restarts: list[str] = []  # the batches of a stream that could not continue it
        self._float_model, self._baseline, self._is_stream = float_model, baseline, is_stream
        self._padding_mask = padding_mask

    def evaluate(
        self, batches: Iterable[Batch], intercept: Interceptor, layer_results: LayerResults | None = None
    ) -> Iterator[Example]:
        """`layer_results` notes those of the first batch, unless this is a stream, which is never replayed."""
        return (
            self._as_stream(batches, intercept) if self._is_stream else self._apart(batches, intercept, layer_results)
        )

    def calibrate(self, batches: Iterable[Batch], intercept: Interceptor) -> Iterator[Example]:
        """These are a stream of their own, if the model keeps state."""
        stream = FloatStream(self._float_model, None) if self._is_stream else None
        for batch in batches:
            place = stream.admit(batch) if stream else None
            memory = stream.memory if stream else CarriedState(self._float_model)
            yield replace(self._run(batch, intercept, memory, is_replayed=False), place=place)
        self.restarts += stream.restarts if stream else []

    def _apart(
        self, batches: Iterable[Batch], intercept: Interceptor, layer_results: LayerResults | None
    ) -> Iterator[Example]:
        finder, count = StateFinder(self._float_model), 0
        for batch in batches:
            run = layer_results.noting(intercept) if layer_results and not count else intercept
            example = self._run(batch, run, memory := CarriedState(self._float_model), is_replayed=True)
            finder.look(example, memory)
            count += 1
            yield self._against_baseline(example, None)
        if count == 1:
            finder.look(example)
        self.state = finder.names

    def _as_stream(self, batches: Iterable[Batch], intercept: Interceptor) -> Iterator[Example]:
        stream = FloatStream(self._float_model, self._baseline.float_model if self._baseline else None)
        self.restarts, first = stream.restarts, None
        for batch in batches:
            place = stream.admit(batch)
            example = self._run(batch, intercept, stream.memory, is_replayed=True)
            first = first or (batch, stream.memory.copy())
            yield self._against_baseline(replace(example, place=place), stream.baseline_memory)
        if first is not None:
            self._put_a_later_call_first(*first)

    def _put_a_later_call_first(self, batch: Batch, memory: CarriedState) -> None:
        """The first tape describes the ops, and in a stream's first call the state still looks like a constant."""
        with contextlib.suppress(ModelFailed), drawing_from(None, self._float_model.device):
            tape = trace(self._float_model, batch, memory=memory).tape
            tape.obstacle = tape.obstacle or streams.OBSTACLE
            self.tapes.insert(0, tape)

    def _against_baseline(self, example: Example, memory: CarriedState | None) -> Example:
        if self._baseline is not None:
            outputs = self._baseline.outputs(example.batch, example.outputs, memory)
            example = replace(example, outputs=outputs, own=example.outputs)
        shares = {name: _non_finite_share(example, name) for name in example.outputs}
        return replace(example, non_finite={name: share for name, share in shares.items() if share})

    def _run(self, batch: Batch, intercept: Interceptor, memory: CarriedState, *, is_replayed: bool) -> Example:
        """Trace a batch, and keep its tape unless a known one serves as well."""
        draws = RandomState(self._float_model.device)
        indices: dict[str, list[Tensor]] = {}

        def note_indices(call: Call, operands: list[Tensor]) -> Any:
            if call.op_type in kinds.REARRANGEMENTS:
                indices[call.key] = operands[1:]
            return intercept(call, operands)

        traced = _trace_without_nan(self._float_model, batch, note_indices, memory)
        tape = traced.tape
        batch = replace(batch, size=tape.samples, is_counted=True)
        is_random = draws.was_drawn_from()
        tape.obstacle = RANDOM if is_random else tape.obstacle or (streams.OBSTACLE if self._is_stream else None)
        twin = next((each for each in self.tapes if each.same_as(tape)), None)
        # The graph needs the tape of a calibration batch only for a new path.
        if twin is None and (is_replayed or not any(each.same_path(tape) for each in self.tapes)):
            self.tapes.append(tape)
        return Example(
            batch,
            twin or tape,
            traced.outputs,
            traced.skeleton,
            draws if is_random else None,
            padding=find_padding(self._padding_mask, batch, tape, traced.calls, indices),
            targets=decoder_targets(batch, tape, traced.calls),
        )


def _trace_without_nan(float_model: FloatModel, batch: Batch, intercept: Interceptor, memory: CarriedState) -> Trace:
    """Only a run shows what the user's `forward` takes from a batch: it may convert arrays, and skip the labels."""
    with_nan: list[str] = []

    def watch(call: Call, operands: list[Tensor]) -> Any:
        if call.op_type == kinds.INPUT and _holds_nan(operands[0]):
            if not batch.is_raw:
                raise _nan_in(batch, call.key)
            with_nan.append(call.key)
        return intercept(call, operands)

    traced = trace(float_model, batch, watch, memory)
    tape = traced.tape
    for key in with_nan:
        if tape.readers[tape.nodes[tape.index[key]].outputs[0]]:
            raise _nan_in(batch, key)
    return traced


def _non_finite_share(example: Example, name: str) -> float:
    """In the worst sample. Minus infinity beside finite values is a mask, as on banned tokens."""
    x = example.outputs[name]
    if not x.is_floating_point() or not is_dense(x) or not x.numel() or x.sum().isfinite():
        return 0.0
    is_real = torch.ones_like(x, dtype=torch.bool)
    if (index := example.padding.positions(name, x)) is not None:
        is_real[~index] = False
    is_broken = is_real & (x.isnan() | x.isposinf() if (x.isfinite() & is_real).any() else ~x.isfinite())
    axis = sample_axis(x.shape, example.batch.size) if x.dim() > 1 else None
    broken, real = (
        each.sum() if axis is None else each.movedim(axis, 0).flatten(1).sum(1) for each in (is_broken, is_real)
    )
    return float((broken / real.clamp(min=1)).max())


def _holds_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_dense(tensor) and bool(tensor.isnan().any())


def _nan_in(batch: Batch, key: str) -> QwidgetError:
    return QwidgetError(f"The input {input_name(key)!r} of {batch.label} holds NaN. Clean that batch or leave it out.")
