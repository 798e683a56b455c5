"""Reading an output as sequences: which axis runs over positions, which of those are real, and their tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qwidget.model.batches import sample_axis
from qwidget.model.decoders import DECODER_IDS
from qwidget.ops import kinds
from qwidget.simulation.running.examples import Example
from qwidget.sites.axes import channels_first
from qwidget.sites.layout import Output

UNKNOWN = -1  # in place of a token that the batch does not hold
_NOT_TOKENS = ("mask", "position", "type", "segment", "length", "label")
_DECODER_INPUTS = (DECODER_IDS, "tgt", "target")


@dataclass(frozen=True)
class Sequences:
    arrange: Callable[[Tensor], Tensor]  # takes the output to [sample, position, ...]
    real: Tensor  # [sample, position]
    tokens: Tensor | None  # likewise: the token that the model read there
    first: int = 0  # the position of the first row, for a model that returns only its last logits

    def rows(self, x: Tensor, sample: int) -> Tensor:
        """A row for each real position of one sample."""
        own, real = self.arrange(x)[sample], self.real[sample]
        own = own if real.all() else own[real.to(own.device)]
        return own.reshape(len(own), math.prod(own.shape[1:]))

    def positions(self, sample: int) -> Tensor:
        return self.real[sample].nonzero()[:, 0] + self.first

    def tokens_of(self, sample: int) -> Tensor:
        real = self.real[sample]
        return torch.full((int(real.sum()),), UNKNOWN) if self.tokens is None else self.tokens[sample][real]


def token_inputs(example: Example) -> list[str]:
    """The names of the inputs that may hold token ids, the likeliest first."""
    batch = example.batch
    names = [
        name
        for name, index in batch.inputs.items()
        if batch.tensors[index].dtype in (torch.int64, torch.int32)
        and batch.tensors[index].dim() in (1, 2)
        and not any(word in name.lower() for word in _NOT_TOKENS)
    ]
    return sorted(names, key=lambda name: (not is_for_decoder(name), not name.endswith("input_ids")))


def is_for_decoder(name: str) -> bool:
    return name.rpartition(".")[2].startswith(_DECODER_INPUTS)


def sequences_of(example: Example, output: Output) -> Sequences | None:
    """None if the output has no axis of positions."""
    x, tokens = example.outputs[output.name], _tokens(example, output)
    if (arrange := _arrangement(example, output, tokens)) is None:
        return None
    samples, length = arrange(x).shape[:2]
    real = torch.ones(samples, length, dtype=torch.bool)
    if (index := example.padding.positions(output.name, x)) is not None:
        spread = arrange(index.cpu().reshape(*index.shape, *[1] * (x.dim() - index.dim())))
        real = real & spread.reshape(*spread.shape[:2], -1).any(2)
    tokens = None if tokens is None else torch.atleast_2d(tokens).cpu().long()
    if tokens is not None and tokens.shape == (length, samples) != (samples, length):
        tokens = tokens.T
    is_tail = output.is_vocabulary and tokens is not None and tokens.shape[1] > length
    if tokens is None or len(tokens) != samples or not (is_tail or tokens.shape[1] == length):
        return Sequences(arrange, real, None)
    first = tokens.shape[1] - length
    return Sequences(arrange, real, tokens[:, first:], first)


def _tokens(example: Example, output: Output) -> Tensor | None:
    names = token_inputs(example)
    if "encoder" in output.name or "cross_attention_cache" in output.name:
        names = [name for name in names if not is_for_decoder(name)]
    elif example.targets is not None and not any(map(is_for_decoder, names)):  # the model shifts its labels itself
        read = example.targets.roll(1, -1).clamp_min(UNKNOWN)
        read[..., :1] = UNKNOWN
        return read
    return example.batch.tensors[example.batch.inputs[names[0]]] if names else None


def _arrangement(example: Example, output: Output, tokens: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    shape = example.outputs[output.name].shape
    if not math.prod(shape):
        return None
    if len(shape) == 2 and output.is_vocabulary:
        if tokens is not None and tokens.numel() == shape[0]:  # one sequence, or several end to end
            return lambda x: x.unflatten(0, (len(torch.atleast_2d(tokens)), -1))
        return lambda x: x[:, None]
    if len(shape) == 2:  # a layer's result has classes there, even if they are as many as the positions
        tape = example.tape
        maker = tape.producer.get(tape.outputs[output.name])
        has_features = maker is not None and tape.nodes[maker].call.op_type in kinds.LINEAR_LAYERS
        return (lambda x: x) if tokens is not None and tokens.shape == shape and not has_features else None
    if len(shape) < 3:
        return None
    samples = sample_axis(shape, example.batch.size) or 0
    has_channels_first = not output.is_vocabulary and example.tape.outputs[output.name] in channels_first(example.tape)
    if len(shape) == 3:
        axis = 2 if has_channels_first else 1 - samples
    elif not output.is_main:  # a cache is [sample, head, position, feature]
        axis = len(shape) - 2
    else:
        fitting = [each for each in (len(shape) - 2, 1) if tokens is not None and shape[each] == tokens.shape[-1]]
        if has_channels_first or samples or not fitting:
            return None
        axis = fitting[0]
    return lambda x: x.movedim((samples, axis), (0, 1))
