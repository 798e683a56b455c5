"""Composite ops written as their steps, for the tracer to record one by one."""

import functools
import inspect
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from qwidget.ops import kinds

EXPANDABLE = ("attention", "layer_norm")


def one_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have the tracer record `function` as a single op, under its name."""

    @functools.wraps(function)
    def recorded(*args: Any) -> Any:
        if has_torch_function(args[:1]):
            return handle_torch_function(recorded, args[:1], *args)
        return function(*args)

    return recorded


@one_op
def quantizer_marker(x: Tensor, path: str) -> Tensor:
    """Stands where the quantizer module at `path` of a prepared model would run."""
    return x.clone()


@one_op
def rsqrt(variance: Tensor, eps: float) -> Tensor:
    # One op, because an epsilon added before a quantizer would be rounded away.
    return torch.rsqrt(variance + eps)


@one_op
def softmax(scores: Tensor) -> Tensor:
    """Like the fused attention kernel, this gives zeros for a fully masked row."""
    masked = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(masked, 0).softmax(-1).masked_fill(masked, 0)


@one_op
def scaled_dot_product_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attention that also returns its weights, as `MultiheadAttention` does by default."""
    return _attention_steps(q, k, v, mask, 1 / math.sqrt(q.shape[-1]), lambda scores: scores.softmax(-1))


def _attention_steps(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, normalise: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    scores = torch.matmul(q, k.transpose(-2, -1)) * scale
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = normalise(scores)
    return torch.matmul(weights, v), weights


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    normalise = (lambda scores: F.dropout(softmax(scores), dropout_p)) if dropout_p else softmax
    return _attention_steps(query, key, value, attn_mask, scale, normalise)[0]


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    dims = tuple(range(-len(normalized_shape), 0))
    centred = input - input.mean(dims, keepdim=True)
    result = centred * rsqrt((centred * centred).mean(dims, keepdim=True), eps)
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias


def _multi_head_attention(expand: bool, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Torch's own implementation, opened up, with its attention step always a single call."""
    original = F.multi_head_attention_forward
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    found: list[Tensor] = []

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> Tensor:
        if expand:
            steps = _attention_steps(q, k, v, mask, 1 / math.sqrt(q.shape[-1]), lambda scores: scores.softmax(-1))
        else:
            steps = scaled_dot_product_attention(q, k, v, mask)
        found.append(steps[1])
        return steps[0]

    names = {**original.__globals__, "has_torch_function": lambda _: False}
    if options["need_weights"]:
        names[kinds.ATTENTION] = attend
        options.update(need_weights=False, is_causal=options["is_causal"] and options["attn_mask"] is None)
    output, _ = types.FunctionType(original.__code__, names)(**options)
    if not found:
        return output, None
    weights = found[0].mean(dim=1) if options["average_attn_weights"] else found[0]
    return output, weights if options["query"].dim() == 3 else weights.squeeze(0)


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return (true_fn if pred else false_fn)(*operands)


def _while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Sequence[Any], fixed: Sequence[Any]
) -> tuple[Any, ...]:
    while cond_fn(*carried, *fixed):
        carried = body_fn(*carried, *fixed)
    return tuple(carried)


def _zeros(*args: Any, memory_format: torch.memory_format | None = None, **kwargs: Any) -> Tensor:
    zeros: Tensor = torch.zeros(*args, **kwargs)
    return zeros if memory_format is None else zeros.contiguous(memory_format=memory_format)


def decompositions(expand: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    """What to run in place of each op type that is opened or replaced."""
    table: dict[str, Callable[..., Any]] = {
        "multi_head_attention_forward": functools.partial(_multi_head_attention, "attention" in expand),
        "deepcopy": lambda tensor, memo: tensor.clone(),
        "cond": _cond,
        "while_loop": _while_loop,
        # A tensor that is filled piece by piece would otherwise be calibrated on what its memory held before.
        "empty": _zeros,
        "empty_like": torch.zeros_like,
        "new_empty": Tensor.new_zeros,
    }
    if "attention" in expand:
        table[kinds.ATTENTION] = _attention
    if "layer_norm" in expand:
        table["layer_norm"] = _layer_norm
    return table
