"""Running the stacked experts of a transformers model one by one, so that each has layers of its own.

transformers keeps a layer's experts in two parameters, and applies them in one grouped product or in a loop over those
that got a token. Here every expert runs on its own rows, even if it has none. So each batch makes the same calls, and
Python never reads how the tokens were routed, which lets a tape be replayed when quantization routes them another way.
"""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwidget.model.programs import enter_scope

STACKED_EXPERT = "qwidget.StackedExpert"
"""Among the classes of the calls whose rows depend on the routing, in their number and their order."""

_LINEAR = "torch.nn.modules.linear.Linear"
_BLOCK = re.compile(r"(|.*?\.)(?:\w*experts|router)(?:\.|$)")
_EXPERT = re.compile(r"(?:.*\.)?\w*experts\.(?:expert_)?\d+(?=\.|$)")


def expert_of(path: str) -> str | None:
    """The path of the expert that a module lies in, such as `mlp.experts.3`."""
    found = _EXPERT.match(path)
    return found[0] if found else None


def block_of(path: str) -> str | None:
    """For a module among a layer's experts or in its router, how the paths in that layer's mixture begin."""
    found = _BLOCK.match(path)
    return found[1] if found else None


def has_experts(modules: Mapping[nn.Module, str]) -> bool:
    return any(is_stack(module) or block_of(path) is not None for module, path in modules.items())


def is_stack(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` decides how the module runs, so that we know what it does."""
    if not {"has_gate", "has_bias", "is_transposed", "is_concatenated"} <= vars(module).keys():
        return False  # first, since the class of a scripted module has no `forward` to read
    is_unpatched = hasattr(type(module).forward, "__wrapped__") and "forward" not in vars(module)
    return is_unpatched and not getattr(module, "_is_expert_parallel", False)


def one_by_one(stack: Any, path: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """A forward method for a stack of experts, which lies at `path`."""
    count, per_token = stack.down_proj.shape[0], top_k_index.shape[-1]
    outer = enter_scope(path, 0, (STACKED_EXPERT,))
    chosen, order = top_k_index.reshape(-1).sort(stable=True)
    starts = torch.searchsorted(chosen, torch.arange(1, count, device=chosen.device)).cpu()
    rows = hidden_states[order // per_token]
    first, activate = "gate_up_proj" if stack.has_gate else "up_proj", _activation(stack)
    results = []
    for expert, x in enumerate(rows.tensor_split(starts)):
        x = _project(stack, first, expert, x, path)
        enter_scope(f"{path}.{expert}", 0, (STACKED_EXPERT,))
        results.append(_project(stack, "down_proj", expert, activate(x), path))
    enter_scope(path, 0, (STACKED_EXPERT,))
    rows = torch.cat(results)
    if getattr(stack, "has_post_expert_norm", False):
        rows = stack._apply_post_expert_norm(rows, chosen)
    enter_scope(*outer or ())
    by_token = rows[order.argsort()].unflatten(0, (-1, per_token))
    return (by_token * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _project(stack: Any, name: str, expert: int, x: Tensor, path: str) -> Tensor:
    enter_scope(f"{path}.{expert}.{name}", 0, (_LINEAR, STACKED_EXPERT), True)
    weight = getattr(stack, name)[expert]
    bias = getattr(stack, f"{name}_bias")[expert] if stack.has_bias else None
    return F.linear(x, weight.t() if stack.is_transposed else weight, bias)


def _activation(stack: Any) -> Callable[[Tensor], Tensor]:
    """The step between an expert's two layers. It does not enter the `act_fn` module, which all experts share."""
    plain = copy.copy(stack)
    if isinstance(module := getattr(stack, "act_fn", None), nn.Module):
        vars(plain)["act_fn"] = functools.partial(type(module).forward, module)
    activate: Callable[[Tensor], Tensor] = plain._apply_gate if stack.has_gate else plain.act_fn
    return activate
