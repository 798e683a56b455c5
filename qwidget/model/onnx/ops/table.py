"""The table from ONNX ops to the functions that run them in torch.

A function takes the node's inputs by position and its attributes by name, so an attribute that a later opset made an
input is one parameter. Annotations say what it gets: a `Tensor`, an `Operand`, or else plain numbers. It may also ask
for any of `CONTEXT`. A node runs in ONNX Runtime instead if it does not fit the signature, or if the function raises
`NotImplementedError`.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = list[int]
Operand = Tensor | float | int
"""A tensor, or a number where the graph has a constant with one value."""

CONTEXT = ("opset", "outputs", "constant", "device")
"""The version of the node's domain, its number of outputs, which of its inputs are constants, and where it runs."""

TABLE: dict[str, tuple[Callable[..., Any], inspect.Signature]] = {}
"""By op type, with the domain in front if it is not ONNX's own."""

_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    12: torch.uint32,
    13: torch.uint64,
    16: torch.bfloat16,
}


def op(*names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        TABLE.update(dict.fromkeys(names, (function, inspect.signature(function))))
        return function

    return enter


def require(condition: object) -> None:
    """Leave the node to ONNX Runtime unless `condition` holds."""
    if not condition:
        raise NotImplementedError


def torch_dtype(onnx_type: int) -> torch.dtype:
    require(onnx_type in _DTYPES)
    return _DTYPES[onnx_type]


def scalar(value: Any) -> Any:
    """Exporters write a single number as a tensor of any rank."""
    while isinstance(value, list):
        (value,) = value
    return value


def torch_pads(pads: Ints) -> Ints:
    """ONNX lists all the beginnings and then all the ends. Torch lists pairs, from the last axis backwards."""
    rank = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
