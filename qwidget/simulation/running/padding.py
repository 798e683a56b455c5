"""Which positions of a batch's tensors are real, and which are padding that no error or fit should count."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from qwidget.model.batches import Batch
from qwidget.model.decoders import DECODER_IDS, IGNORED, LABELS
from qwidget.model.masks import MASK, TORCH_MASKS, is_usual_mask, real_positions
from qwidget.ops import kinds
from qwidget.tape.positions import follow
from qwidget.tape.tape import Port, Tape
from qwidget.tape.tracing.recorder import input_key
from qwidget.tape.tracing.sequences import SequenceCall, feeds_a_decoder
from qwidget.trees import Hole, map_leaves

PaddingMask = str | Literal[False] | None
"""The argument of `analyze`: the name of an input, None for the usual names, or False to count padding."""

_DECODER = "decoder_"
_DECODER_NAMES = (_DECODER, "tgt", "target", LABELS)


class ByShape(str):
    """A mask that applies to whatever has its shape, as in the analyses that were saved before format version 3."""


@dataclass(frozen=True)
class Padding:
    """Masks by the name of an output or by a port. Each is true at real positions, and broadcasts to its tensor."""

    masks: Mapping[str | Port, Tensor] = field(default_factory=dict)
    fitted: Mapping[Port, Tensor] = field(default_factory=dict)  # more of them, for fits alone

    def positions(self, where: str | Port, x: Tensor) -> Tensor | None:
        """The index of `x`'s real part, over as few of its leading axes as will do; None if all of it is real."""
        return _as_index(self.masks.get(where), x)

    def real(self, where: str | Port, x: Tensor) -> Tensor:
        """`x` without its padding."""
        index = self.positions(where, x)
        return x if index is None else x[index]

    def for_fit(self, port: Port, x: Tensor) -> Tensor | None:
        """The mask of a layer's input, with its rank."""
        mask = self.fitted.get(port, self.masks.get(port))
        return None if mask is None or _as_index(mask, x) is None else mask.to(x.device)


def find_padding(
    rule: PaddingMask, batch: Batch, tape: Tape, calls: Sequence[SequenceCall], indices: Mapping[str, Sequence[Tensor]]
) -> Padding:
    """`calls` are those that the run noted, and `indices` the index tensors of its gathers."""
    if rule is False or (rule is not None and rule not in batch.inputs):
        return Padding()
    if isinstance(rule, ByShape):
        return _by_shape(tape, batch.tensors[batch.inputs[rule]].cpu() != 0)
    named = None if rule is None else real_positions(rule, batch.tensors[batch.inputs[rule]])
    is_usual = rule is None or is_usual_mask(rule)
    seeds = dict(_seeds(tape, batch_call(batch, tape), None if is_usual else named))
    for call in calls if is_usual else ():
        seeds |= dict(_seeds(tape, call, None))
    if named is not None and (named.dim() != 2 or not seeds):
        return _by_shape(tape, named)
    if all(mask.all() for mask in seeds.values()):
        return Padding()
    found = {slot: mask for slot, mask in follow(tape, seeds, indices).items() if not mask.all()}
    masks: dict[str | Port, Tensor] = {name: found[slot] for name, slot in tape.outputs.items() if slot in found}
    for node in tape.nodes:
        for is_result, slots in ((True, node.outputs), (False, node.inputs)):
            masks |= {Port(node.call.key, i, is_result): found[slot] for i, slot in enumerate(slots) if slot in found}
    return Padding(masks)


def batch_call(batch: Batch, tape: Tape) -> SequenceCall:
    """The batch as a call, with the labels that the model is not given."""
    values: dict[str, Tensor] = {}
    map_leaves(batch.skeleton, Hole, lambda path, hole: values.setdefault(".".join(path), batch.tensors[hole.index]))
    values |= {name: batch.tensors[index] for name, index in batch.inputs.items()}
    slots = {name: slot for name in batch.inputs if (slot := tape.slot(Port(input_key(name)))) is not None}
    return SequenceCall(slots, values, feeds_a_decoder(slots))


def decoder_targets(batch: Batch, tape: Tape, calls: Sequence[SequenceCall]) -> Tensor | None:
    """For an encoder-decoder, the token that each position of the decoder is to predict."""
    decoding = [call.values for call in (*calls, batch_call(batch, tape)) if call.has_decoder]
    for values in decoding:
        if LABELS in values:
            return values[LABELS]
    for values in decoding:
        if (ids := values.get(DECODER_IDS)) is not None:
            mask = values.get(_DECODER + MASK, ids.new_ones(ids.shape)) != 0
            targets = ids.long().roll(-1, -1).masked_fill(~(mask & mask.roll(-1, -1)), IGNORED)
            targets[..., -1:] = IGNORED
            return targets
    return None


def _seeds(tape: Tape, call: SequenceCall, named: Tensor | None) -> Iterator[tuple[int, Tensor]]:
    """The masks of a call's inputs. `query_attention_mask` is for the inputs whose names start with `query_`."""
    masks = {
        TORCH_MASKS.get(name, name).removesuffix(MASK): real
        for name, x in call.values.items()
        if is_usual_mask(name) and (real := real_positions(name, x)).dim() == 2 and real.any()
    }
    masks |= {} if named is None else {"": named}
    if call.has_decoder and _DECODER not in masks and (labels := call.values.get(LABELS)) is not None:
        masks[_DECODER] = labels.cpu() != IGNORED
    if not masks and (told := _told_by_labels(call.values)) is not None:
        masks[""] = told
    for name, slot in call.slots.items():
        if call.has_decoder and name.startswith(_DECODER_NAMES):
            prefix = _DECODER
        else:
            prefix = max((each for each in masks if name.startswith(each)), key=len, default="")
        if (mask := masks.get(prefix)) is None or mask.dim() != 2 or name.endswith("mask"):
            continue
        shape = tape.values[slot].shape
        is_read = prefix + MASK in call.slots and bool(tape.readers[call.slots[prefix + MASK]])
        if is_read and name.endswith("input_ids") and len(shape) == 2:  # the mask may also cover a cache
            mask = mask[:, -shape[1] :]
        if (rows := next((each for each in (mask, mask.T) if shape[:2] == each.shape), None)) is not None:
            yield slot, rows.reshape(*rows.shape, *[1] * (len(shape) - 2))
        elif is_read and len(shape) == 3 and shape[::2] == mask.shape:  # Whisper takes such a mask and ignores it
            yield slot, mask[:, None]


def _told_by_labels(values: Mapping[str, Tensor]) -> Tensor | None:
    """A language model's labels of -100 mark padding if they all hide one token, which a prompt's do not."""
    ids, labels = values.get("input_ids"), values.get(LABELS)
    if ids is None or labels is None or ids.shape != labels.shape:
        return None
    real = labels != IGNORED
    return real.cpu() if bool((ids == labels)[real].all()) and len(ids[~real].unique()) == 1 else None


def _by_shape(tape: Tape, mask: Tensor) -> Padding:
    """For the outputs that start with the mask's shape, and the linear layers with a row for each of its elements."""
    outputs: dict[str | Port, Tensor] = {}
    for name, slot in tape.outputs.items():
        shape = tape.values[slot].shape
        if len(shape) > mask.dim() and shape[: mask.dim()] == mask.shape:
            outputs[name] = mask.reshape(*mask.shape, *[1] * (len(shape) - mask.dim()))
    fitted = {}
    for node in (node for node in tape.nodes if node.call.op_type in kinds.LINEAR_LAYERS):
        for position, slot in enumerate(node.inputs):
            rows = tape.values[slot].shape[:-1]
            if slot in tape.activations and math.prod(rows) == mask.numel():
                is_time_first = rows == mask.shape[::-1] != mask.shape
                fitted[Port(node.call.key, position, False)] = (mask.T if is_time_first else mask).reshape(*rows, 1)
    return Padding(outputs, fitted)


def _as_index(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Under quantization a tensor may have another shape than in the float run, and then it counts whole."""
    if mask is None or mask.dim() != x.dim() or any(m not in (1, n) for m, n in zip(mask.shape, x.shape, strict=True)):
        return None
    rank = max((axis + 1 for axis, size in enumerate(mask.shape) if size > 1), default=1)
    return mask.reshape(mask.shape[:rank]).to(x.device).expand(x.shape[:rank])
