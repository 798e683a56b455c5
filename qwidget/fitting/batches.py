"""The calibration batches, kept for fitting: in memory, and on disk beyond that."""

import dataclasses
import functools
from collections.abc import Callable

from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.jobs import Job, Progress
from qwidget.model.environment import measuring
from qwidget.simulation.fingerprint import batch_digest
from qwidget.simulation.running.examples import Example, Examples
from qwidget.simulation.running.simulator import Simulator
from qwidget.simulation.running.streams import FloatStream
from qwidget.tape.replay import observing, replay
from qwidget.tape.tape import Port

Look = Callable[[Example, Port, Tensor], None]
"""Sees the operands of each call, and then its results."""


class CalibrationBatches:
    def __init__(self, examples: Examples, *, is_evaluation: bool) -> None:
        self.examples, self.is_evaluation = examples, is_evaluation
        self.refusal: str | None = None  # why these are not the batches that calibrated the analysis

    def append(self, example: Example) -> None:
        self.examples.append(dataclasses.replace(example, outputs={}, own={}))

    def digests(self) -> tuple[str, ...]:
        """Empty if they are the evaluation batches."""
        return () if self.is_evaluation else _digests(self.examples)

    def overlaps(self, evaluation: Examples) -> bool:
        """Whether the evaluation data holds a batch that calibrates too."""
        if self.is_evaluation or not evaluation[0].batch.inputs:
            return self.is_evaluation
        return not set(self.digests()).isdisjoint(_digests(evaluation))

    def check(self) -> None:
        if self.refusal is not None:
            raise QwidgetError(
                f"Fitting a repair needs the calibration data, and {self.refusal}. Pass it as in "
                "qwidget.load(path, model, data, calibration=...)."
            )

    def run(self, simulator: Simulator, look: Look) -> Job[None]:
        """One float pass: a replay where the batch shares a tape that has proved true, and else the real model."""
        self.check()
        stream = FloatStream(simulator.float_model, None) if self.examples[0].place else None
        for index in range(len(self.examples)):
            example = self.examples[index]
            watch = observing(functools.partial(look, example))
            with measuring(simulator.float_model.device):
                if stream is not None:
                    stream.admit(example.batch)
                if simulator.replayer.verdict(example.tape):
                    replay(example.tape, example.inputs, watch, redo=range(len(example.tape.nodes)))
                else:
                    simulator.run_from(example, watch, stream.memory if stream else None)
            yield Progress(index + 1, len(self.examples))


def _digests(examples: Examples) -> tuple[str, ...]:
    return tuple(batch_digest(examples[index]) for index in range(len(examples)))
