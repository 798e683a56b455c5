"""Pickling tapes for another process: torch's functions go by name, and weights as their frozen copies."""

import functools
import pkgutil
import types
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.model.constants import Constant

_NAMESPACES = ("torch.nn.functional:", "torch:", "torch:Tensor", "torch:_C.TensorBase", "torch:_C._nn", "torch:_VF")


def reduce(value: Any) -> Any:
    """For `Pickler.reducer_override`: what pickle cannot do, or would do wrongly, with the parts of a tape."""
    if isinstance(value, Constant):
        return _constant, (value.name, value.frozen, value.is_parameter)
    if isinstance(value, torch._ops.OpOverload):
        return getattr, (value.overloadpacket, value._overloadname)
    if isinstance(value, torch._ops.OpOverloadPacket):
        return _operator, tuple(value._qualified_op_name.split("::"))
    if isinstance(value, types.FunctionType) and value.__module__ and value.__module__.startswith("torch"):
        for namespace in _NAMESPACES:  # many are wrapped, so their own names lead nowhere
            for name, member in vars(pkgutil.resolve_name(namespace)).items():
                if member is value:
                    return pkgutil.resolve_name, (f"{namespace}.{name}".replace(":.", ":"),)
    return NotImplemented


def _constant(name: str, frozen: Tensor, is_parameter: bool) -> Constant:
    return Constant(name, nn.Parameter(frozen, requires_grad=False) if is_parameter else frozen, frozen, (0, 0))


def _operator(namespace: str, name: str) -> Any:
    return functools.reduce(getattr, (namespace, name), torch.ops)
