"""The tensors that a model holds, as they were when the analysis began."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Constant:
    """A parameter, buffer or other tensor that the model holds, as it was when the analysis began."""

    name: str
    original: Tensor
    frozen: Tensor
    version: tuple[int, int]

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.original, nn.Parameter)


def stamp(tensor: Tensor) -> tuple[int, int]:
    plain = tensor.layout == torch.strided and not tensor.is_inference()
    return (tensor._version, tensor.data_ptr()) if plain else (0, 0)
