"""A second model that gives the float numbers, for a model whose weights were trained since."""

import math

from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch
from qwidget.model.environment import drawing_from
from qwidget.model.float_model import FloatModel
from qwidget.model.turns import turn
from qwidget.numerics import metrics
from qwidget.simulation.running.examples import Example
from qwidget.sites.counterparts import counterparts
from qwidget.sites.given.prepared.preparation import Preparation
from qwidget.sites.layout import Layout
from qwidget.tape.replay import observing, run_plainly
from qwidget.tape.tape import Interceptor, Port
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.tracer import ModelFailed, Trace, trace

_SAME_MODEL_DB = 100  # folding a batch norm changes the outputs by less than this


class Baseline:
    def __init__(self, model: nn.Module, float_model: FloatModel) -> None:
        if not isinstance(model, nn.Module):
            raise QwidgetError(f"baseline is the float model, a torch.nn.Module; got {type(model).__name__}.")
        try:
            self.float_model = FloatModel(
                model, float_model.forward, float_model.device, float_model.expand, float_model.copies_weights
            )
        except QwidgetError as error:
            raise QwidgetError(f"The baseline cannot be used. {error}") from error
        Preparation(self.float_model)  # a copy from before training may be prepared too

    def outputs(self, batch: Batch, own: dict[str, Tensor], memory: CarriedState | None) -> dict[str, Tensor]:
        """The baseline's answers, in place of the model's `own`."""
        found = self._trace(batch, run_plainly, memory).outputs
        mine, theirs = (
            {name: tuple(x.shape) if x.is_floating_point() else "integers" for name, x in outputs.items()}
            for outputs in (own, found)
        )
        if mine != theirs:
            raise QwidgetError(
                f"The baseline and the model return different things for {batch.label}: {theirs} against {mine}. "
                "Pass the float model that this one was prepared from."
            )
        return {name: found[name] for name in own}

    def tensors(self, example: Example) -> dict[Port, Tensor]:
        """The baseline's value for each result of the model that has a counterpart."""
        seen: dict[Port, Tensor] = {}

        def note(port: Port, x: Tensor) -> None:
            if port.is_result:
                seen[port] = x.clone()

        memory = example.place.baseline if example.place else None
        pairs = counterparts(example.tape, self._trace(example.batch, observing(note), memory and memory.copy()).tape)
        return {mine: seen[theirs] for mine, theirs in pairs.items() if theirs in seen}

    def notes(self, example: Example, layout: Layout) -> list[str]:
        """From the first batch: how far training alone moved the model, and which ops cannot be compared."""
        name = next((name for name in layout.main_outputs if name in example.outputs), None)
        drift = metrics.evaluate(metrics.SQNR, example.outputs[name], example.unquantized[name]) if name else math.inf
        notes = ["Float means the baseline."]
        if drift < _SAME_MODEL_DB:
            notes[0] += (
                f" With nothing quantized the model is at {drift:.1f} dB from it (output {name}, first batch), and "
                "every error includes that difference. To rank sites without it, leave baseline= out."
            )
        pairs = counterparts(example.tape, self._trace(example.batch, run_plainly).tape)
        if lost := [
            op.name for op in layout.ops if op.result and op.result.key in example.tape.index and op.result not in pairs
        ]:
            notes.append(
                f"The baseline has no counterpart for {len(lost)} of the ops, such as {lost[0]}; "
                "compare_per_layer leaves those out."
            )
        return notes

    def _trace(self, batch: Batch, intercept: Interceptor, memory: CarriedState | None = None) -> Trace:
        try:
            with turn(), drawing_from(None, self.float_model.device):
                return trace(self.float_model, batch, intercept, memory)
        except ModelFailed as error:
            cause = error.__cause__
            raise QwidgetError(
                f"The baseline rejected {batch.describe()}: {type(cause).__name__}: {cause}\n"
                "It must take the same arguments as the model."
            ) from cause
