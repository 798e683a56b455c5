"""Attention and rotary embeddings, in ONNX's own form and in those of ONNX Runtime's optimizer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.onnx.ops.table import Ints, op, require
from qwidget.ops.decompositions import one_op


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.dim() == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else torch.cat((past, x), 2)


def _causal(q: Tensor, k: Tensor, past: int) -> Tensor:
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(past)


def _attend(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor | None], scale: float | None) -> Tensor:
    """Boolean `masks` say which keys count, and a float one is added to the scores."""
    mask = None
    for each in sorted((each for each in masks if each is not None), key=lambda each: each.dtype == torch.bool):
        mask = each if mask is None else mask & each if mask.dtype == torch.bool else mask.masked_fill(~each, -math.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale or None, enable_gqa=q.shape[1] != k.shape[1])


@op("Attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    past = 0 if past_key is None else past_key.shape[2]
    require(not softcap and outputs < 4 and (attn_mask is None or attn_mask.shape[-1] == past + k.shape[-2]))
    heads = _split_heads(q, q_num_heads)
    k, v = _after(past_key, _split_heads(k, kv_num_heads)), _after(past_value, _split_heads(v, kv_num_heads))
    y = _attend(heads, k, v, [attn_mask, _causal(heads, k, past) if is_causal else None], scale)
    return y if q.dim() == 4 else _join_heads(y), k, v


def _real_keys(mask: Tensor | None, k: Tensor) -> Tensor | None:
    """ONNX Runtime takes each sample's length, a mask of the keys, or a mask for each query."""
    if mask is None:
        return None
    require(len(mask) == len(k) and mask.dim() < 4)
    if mask.dim() == 1:
        return torch.arange(k.shape[2], device=k.device) < mask.view(-1, 1, 1, 1)
    return (mask[:, None, None] if mask.dim() == 2 else mask[:, None]) > 0


@op("com.microsoft.Attention")
def _packed_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Ints | None = None,
    scale: float | None = None,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    packed = F.linear(x, weight.t(), bias).split(qkv_hidden_sizes or weight.shape[1] // 3, -1)
    q, k, v = (_split_heads(each, num_heads) for each in packed)
    if past is not None:
        k, v = _after(past[0], k), _after(past[1], v)
    causal = _causal(q, k, k.shape[2] - q.shape[2]) if unidirectional else None
    y = _join_heads(_attend(q, k, v, [attention_bias, _real_keys(mask_index, k), causal], scale))
    return (y,) if outputs == 1 else (y, torch.stack((k, v)))


@op("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    require(q.dim() == 3 and k.dim() == v.dim() < 5 and outputs < 4)
    if bias is not None:
        size = q.shape[2]
        q = q + bias[:size]
        if k.dim() == 3:
            k, v = k + bias[size : 2 * size], v + bias[2 * size :]
    q, k, v = (_split_heads(each, num_heads) for each in (q, k, v))
    k, v = _after(past_key, k), _after(past_value, v)
    causal = _causal(q, k, 0 if past_key is None else past_key.shape[2]) if unidirectional else None
    return _join_heads(_attend(q, k, v, [attention_bias, _real_keys(key_padding_mask, k), causal], scale)), k, v


@op("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Any,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, ...]:
    past = 0 if past_key is None else past_key.shape[2]
    total = past + q.shape[1]
    require(total_sequence_length in (total, [total]) and local_window_size < 0 and smooth_softmax < 1 and not softcap)
    require(not past or set(seqlens_k.flatten().tolist()) == {total - 1})  # the cache holds no padding
    if k is None or v is None:
        q, k, v = _split_heads(q, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    q, k, v = _split_heads(q, num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    if do_rotary and cos_cache is not None and sin_cache is not None:
        cos, sin = cos_cache[None, past:total], sin_cache[None, past:total]
        q, k = (rotary_embedding(each, cos, sin, rotary_interleaved) for each in (q, k))
    k, v = _after(past_key, k), _after(past_value, v)
    masks = [_causal(q, k, past), _real_keys(seqlens_k.flatten() + 1, k)]
    return _join_heads(_attend(q, k, v, masks, scale)), k, v


@one_op
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is [batch, heads, positions, size], and the tables are [batch, positions, half of what is turned]."""
    cos, sin, width = cos[:, None], sin[:, None], 2 * cos.shape[-1]
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1 if interleaved else -2).flatten(-2)
    return torch.cat((turned, x[..., width:]), -1)


@op("RotaryEmbedding")
def _rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    if rotary_embedding_dim:
        cos, sin = cos[..., : rotary_embedding_dim // 2], sin[..., : rotary_embedding_dim // 2]
    y = rotary_embedding(_split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1])), cos, sin, interleaved)
    return y if x.dim() == 4 else _join_heads(y)


@op("com.microsoft.RotaryEmbedding")
def _runtime_rotary(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if position_ids.numel() == 1:  # that of the first token
        position_ids = position_ids.view(1, 1) + torch.arange(x.shape[-2], device=x.device)
    options = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return _rotary(x, cos, sin, position_ids, **options)
