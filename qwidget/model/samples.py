"""Counting the samples of a batch that comes as a list: one item for each sample, or several inputs for all."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qwidget.trees import take_apart

_IMAGE_CHANNELS = (1, 3)


class Items(NamedTuple):
    """The shape of the first tensor in each item of a list."""

    shapes: tuple[tuple[int, ...], ...]
    are_records: bool

    def samples(self, returned: Any, outputs: Sequence[Tensor]) -> int:
        """Only the model's answer tells four images from four inputs that each hold the whole batch."""
        count, first = len(self.shapes), self.shapes[0]
        if len({shape[:1] for shape in self.shapes}) > 1 or not first:
            return count
        looks_single = self.are_records or (len(first) == 3 and first[0] in _IMAGE_CHANNELS)
        if isinstance(returned, list | tuple) and len(returned) == count:
            return count if looks_single else first[0]
        leading = next((len(output) for output in outputs if output.dim()), None)
        return count if leading == count or (looks_single and leading != first[0]) else first[0]


def items_in(arguments: Iterable[Any]) -> Items | None:
    """The list among `arguments` that holds their first tensor, if its items are alike."""
    for argument in arguments:
        if not take_apart(argument)[2]:
            continue
        if isinstance(argument, Mapping):
            return items_in(argument.values())
        if not isinstance(argument, list | tuple) or hasattr(argument, "_fields"):
            return None
        _, paths, tensors = zip(*map(take_apart, argument), strict=True)
        if not all(tensors) or any(tensor.is_nested for each in tensors for tensor in each):
            return None
        if len({(path[0], each[0].dim(), each[0].dtype) for path, each in zip(paths, tensors, strict=True)}) > 1:
            return items_in(argument[:1])  # such as (images, targets)
        if isinstance(argument[0], list):
            return items_in(argument[:1])
        return Items(tuple(tuple(each[0].shape) for each in tensors), isinstance(argument[0], Mapping))
    return None
