"""Noting the calls that hand sequences to the model or to a part of it, since their keywords say what is padding."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from qwidget.model.decoders import DECODER_IDS, LABELS
from qwidget.model.masks import MASK, is_usual_mask


class SequenceCall(NamedTuple):
    """The tensors of one call, by the names of its parameters."""

    slots: Mapping[str, int]
    values: Mapping[str, Tensor]  # at least the masks, the labels and a decoder's ids
    has_decoder: bool  # the labels are then the tokens of a second sequence


def gives_tokens(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call of a submodule starts from tokens. Further inside, a mask may belong to another sequence."""
    return "input_ids" in kwargs or LABELS in kwargs or (bool(args) and MASK in kwargs and _is_ids(args[0]))


def sequence_call(module: nn.Module, named: Mapping[str, Any], find: Callable[[Tensor], int | None]) -> SequenceCall:
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor) and not value.is_nested}
    return SequenceCall(
        {name: slot for name, tensor in tensors.items() if (slot := find(tensor)) is not None},
        {
            name: x.clone()
            for name, x in tensors.items()
            if is_usual_mask(name) or (x.dim() == 2 and name.endswith((LABELS, DECODER_IDS)))
        },
        feeds_a_decoder(tensors) or (LABELS in tensors and DECODER_IDS in inspect.signature(module.forward).parameters),
    )


def feeds_a_decoder(names: Iterable[str]) -> bool:
    return any(name.startswith(("decoder_input", "tgt")) for name in names)


def _is_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()
