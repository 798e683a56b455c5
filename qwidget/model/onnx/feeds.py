"""Matching a user's batch to the inputs of a graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwidget.errors import QwidgetError


class Input(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | str, ...] | None  # a word stands for any size

    def __str__(self) -> str:
        shape = "any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{_word(self.dtype)} {shape}"


def by_name(inputs: Mapping[str, Input], batch: Any) -> tuple[dict[str, Any], list[str]]:
    """The part of a batch for each input, and a word for each part that is left over as a label."""
    if _is_labelled_mapping(batch):
        feeds, left_over = by_name(inputs, batch[0])
        return feeds, [*left_over, *(f"item {index}" for index in range(1, len(batch)))]
    if isinstance(batch, Mapping):
        return {name: batch[name] for name in inputs if name in batch}, [
            repr(key) for key in batch if key not in inputs
        ]
    items = batch if isinstance(batch, tuple | list) else [batch]
    return dict(zip(inputs, items, strict=False)), [f"item {index}" for index in range(len(inputs), len(items))]


def fitted(inputs: Mapping[str, Input], batch: Any, label: str) -> Any:
    """The batch in its own form, with each input checked and made a tensor of the graph's type."""
    feeds, left_over = by_name(inputs, batch)
    if missing := [name for name in inputs if name not in feeds]:
        takes = ", ".join(f"{name!r} ({each})" for name, each in inputs.items())
        has = f", though it has {', '.join(left_over)}" if left_over else ""
        raise QwidgetError(
            f"There is no input {missing[0]!r} in {label}{has}. A batch maps the graph's inputs to arrays: {takes}."
        )
    tensors = {name: _tensor(inputs[name], x, f"The input {name!r} of {label}") for name, x in feeds.items()}
    if _is_labelled_mapping(batch):
        return {**batch[0], **tensors}, *batch[1:]
    if isinstance(batch, Mapping):
        return {**batch, **tensors}
    return (*tensors.values(), *batch[len(tensors) :]) if isinstance(batch, tuple | list) else tensors.popitem()[1]


def _is_labelled_mapping(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and bool(batch) and isinstance(batch[0], Mapping)


def _tensor(wanted: Input, x: Any, subject: str) -> Tensor:
    if not isinstance(x, Tensor):
        try:
            array = np.asarray(x)
            x = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
        except (TypeError, ValueError) as error:
            raise QwidgetError(f"{subject} is no array of numbers. The graph takes {wanted}.") from error
    fits = wanted.shape is None or (
        x.dim() == len(wanted.shape)
        and all(isinstance(size, str) or size == given for size, given in zip(wanted.shape, x.shape, strict=True))
    )
    if not fits:
        raise QwidgetError(f"{subject} has the shape {list(x.shape)}, but the graph takes {wanted}.")
    if x.dtype == wanted.dtype:
        return x
    converted = x.to(wanted.dtype)
    is_float = wanted.dtype.is_floating_point
    if x.is_complex() or x.is_floating_point() != is_float or not (is_float or torch.equal(converted.to(x.dtype), x)):
        raise QwidgetError(f"{subject} has the dtype {_word(x.dtype)}, but the graph takes {wanted}. Convert it.")
    return converted


def _word(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
