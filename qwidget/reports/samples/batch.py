"""One batch under a few settings, read a sample at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qwidget.model.batches import sample_axis
from qwidget.numerics import metrics
from qwidget.numerics.divergence import divergences
from qwidget.numerics.metrics import Metric
from qwidget.reports.error import scores_classes
from qwidget.reports.positions import row_sqnr
from qwidget.reports.samples import pictures
from qwidget.reports.samples.views import Classes, Clues, Incomparable, Text, View, likeliest, view_of
from qwidget.reports.sequences import is_for_decoder, sequences_of, token_inputs
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.simulator import Outputs
from qwidget.sites.axes import channels_first
from qwidget.sites.layout import Output
from qwidget.study.study import Study


@dataclass(frozen=True)
class Input:
    """What can be shown of a sample's input."""

    picture: np.ndarray | None
    tokens: list[int]  # of an encoder-decoder, its source


class BatchOutput:
    """One output of one batch: the float model's answer, and that of each run."""

    def __init__(self, study: Study, example: Example, output: Output, runs: Sequence[Outputs]) -> None:
        self.output, self._study, self._example, self._runs = output, study, example, runs
        self._x = example.outputs[output.name]
        found = sequences_of(example, output)
        is_text = found and (output.is_vocabulary or found.tokens is not None)
        self._sequences = found if found and (is_text or not found.real.all()) else None
        self._is_text = bool(is_text)
        self._axis = sample_axis(self._x.shape, example.batch.size)
        self._divergences: dict[int, list[np.ndarray]] = {}

    @property
    def samples(self) -> int:
        """1 for an output that has no axis of samples."""
        return len(self._sequences.real) if self._sequences else 1 if self._axis is None else self._example.batch.size

    def errors(self, sample: int, metric: Metric) -> list[float]:
        """For each run. NaN where it cannot be compared with float."""
        if metric == metrics.KL and (found := self.divergences(sample)):
            return [float(each.mean()) if len(each) else 0.0 for each in found]
        x, name = self._part(self._x, sample), self.output.name
        return [
            math.nan if self._obstacle(run) else metrics.evaluate(metric, x, self._part(run[name], sample))
            for run in self._runs
        ]

    def divergences(self, sample: int) -> list[np.ndarray]:
        """For each run, the KL at each real position. Empty but for a vocabulary's logits."""
        if not (self._is_text and self.output.is_vocabulary) or any(map(self._obstacle, self._runs)):
            return []
        if sample not in self._divergences:
            x, *others = self._parts(sample)
            self._divergences[sample] = [divergences(x, y).cpu().numpy() for y in others]
        return self._divergences[sample]

    def view(self, sample: int, has_names: Callable[[int], bool]) -> View:
        if obstacle := next(filter(None, map(self._obstacle, self._runs)), None):
            return Incomparable(obstacle)
        parts, sequences = self._parts(sample), self._sequences
        if sequences is None or not self._is_text or not len(parts[0]):
            return view_of(parts, Clues(self._scores_classes, self._has_channels_first, self._shapes, has_names))
        own = min(sample, self.samples - 1)
        positions, tokens = sequences.positions(own).numpy(), sequences.tokens_of(own).numpy()
        if self.output.is_vocabulary:
            return Text(positions, tokens, self.divergences(sample), [likeliest(each) for each in parts])
        if self.output.is_logits and self._x.dim() == 2:  # such as where an answer starts
            chances = [each.flatten().float().softmax(0).cpu().numpy() for each in parts]
            return Classes(chances, list(zip(tokens.tolist(), positions.tolist(), strict=True)))
        return Text(positions, tokens, [row_sqnr(parts[0], each) for each in parts[1:]], [])

    def _obstacle(self, run: Outputs) -> str | None:
        if self._study.evaluator.is_broken(self._example.non_finite, self.output.name):
            return "The float model's own output is NaN or infinite on this batch."
        if (y := run.get(self.output.name)) is None:
            return "The quantized model fails on this batch, or lacks this output."
        if y.shape != self._x.shape:
            return f"Quantization changes its shape from {tuple(self._x.shape)} to {tuple(y.shape)}."
        return None

    def _parts(self, sample: int) -> list[Tensor]:
        return [self._part(each, sample) for each in (self._x, *(run[self.output.name] for run in self._runs))]

    def _part(self, x: Tensor, sample: int) -> Tensor:
        x = x.detach() if x.layout == torch.strided else x.to_dense()
        if self._sequences:
            return self._sequences.rows(x, min(sample, self.samples - 1))
        return x if self._axis is None else x.select(self._axis, min(sample, self.samples - 1))

    @cached_property
    def _scores_classes(self) -> bool:
        """Its name may say so, or the batch may have a whole number for each sample that the model is not given."""
        batch = self._example.batch
        labels = (each for index, each in enumerate(batch.tensors) if index not in batch.inputs.values())
        is_labelled = any(each.shape == (batch.size,) and each.dtype == torch.int64 for each in labels)
        return scores_classes(self._study.layout, self.output) or (self.output.is_logits and is_labelled)

    @cached_property
    def _has_channels_first(self) -> bool:
        tape = self._example.tape
        return self._x.dim() > 2 and tape.outputs[self.output.name] in channels_first(tape)

    @property
    def _shapes(self) -> list[torch.Size]:
        return [each.shape[1:] for each in _inputs(self._example).values() if each.is_floating_point()]


def input_of(example: Example, sample: int) -> Input:
    batch, inputs = example.batch, _inputs(example)
    tensors = [each for each in inputs.values() if each.is_floating_point() or each.dtype == torch.uint8]
    if batch.items is not None and len(batch.items.shapes) == batch.size:  # a list with a picture for each sample
        own = [each for each in tensors if each.dim() == 3][sample : sample + 1]
    else:
        own = [each[sample] for each in tensors if each.dim() == 4 and sample < len(each)]
    picture = next((found for each in own if (found := pictures.photo(each)) is not None), None)
    name = next((name for name in token_inputs(example) if not is_for_decoder(name)), None)
    if name is None or inputs[name].dim() != 2 or sample >= len(inputs[name]):
        return Input(picture, [])
    tokens, mask = inputs[name][sample], inputs.get(name.removesuffix("input_ids") + "attention_mask")
    has_mask = mask is not None and mask.shape == inputs[name].shape
    return Input(picture, (tokens[mask[sample] != 0] if has_mask and mask is not None else tokens).tolist())


def _inputs(example: Example) -> dict[str, Tensor]:
    return {name: example.batch.tensors[index] for name, index in example.batch.inputs.items()}
