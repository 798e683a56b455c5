"""What vLLM makes of a checkpoint: which layers it runs as one matrix, and which schemes it runs as they are written.

The facts are those of its compressed-tensors loader and of its models' `packed_modules_mapping`, in version 0.36.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from qwidget.numerics.dtypes import FP8
from qwidget.numerics.scheme import Scheme
from qwidget.ops import kinds
from qwidget.sites.backend import Backend
from qwidget.sites.layout import Op

# vLLM joins the children of one module by name, so it is not enough that they read the same tensor.
_JOINED_NAMES = (
    "q_a_proj kv_a_proj_with_mqa g_proj",
    "q_proj k_proj v_proj g_proj b_proj f_a_proj g_a_proj output_gate_proj",
    "query key value",
    "q k v",
    "wq wk wv",
    "linear_q linear_k linear_v",
    "query_net key_net value_net",
    "key_proj value_proj",
    "wq_du wk_dv wv_dv wr_du",
    "wq_a wkv",
    "wkv wgate",
    "wk weights_proj",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
    "gate_proj up_proj dense_h_to_4h",
    "w1 w3",
    "fc1 fc3",
)


def with_joints(ops: Sequence[Op]) -> list[Op]:
    """The ops, with a mark on the linear layers that vLLM runs as one matrix."""
    by_name = {op.name: op for op in ops}
    siblings: dict[tuple[str, tuple[str, ...]], list[Op]] = {}
    for op in ops:
        if op.op_type == kinds.LINEAR and op.module:
            siblings.setdefault((op.module.rpartition(".")[0], _reads(op, by_name)), []).append(op)
    firsts = {
        op: joint[0] for layers in siblings.values() if len(layers) > 1 for joint in _joined(layers) for op in joint
    }
    return [dataclasses.replace(op, joint=firsts[op].name) if op in firsts else op for op in ops]


def _reads(op: Op, by_name: Mapping[str, Op]) -> tuple[str, ...]:
    """The ops whose result it reads, looking through casts and copies, which each layer may make for itself."""
    sources = op.sources
    while len(sources) == 1 and (step := by_name[sources[0]]).moves and len(step.sources) == 1:
        if step.shape != by_name[step.sources[0]].shape:
            break
        sources = step.sources
    return sources


def _joined(layers: list[Op]) -> Iterable[list[Op]]:
    for names in map(str.split, _JOINED_NAMES):
        joint = [op for op in layers if op.module.rpartition(".")[2] in names]
        if len({op.module for op in joint}) > 1:
            layers = [op for op in layers if op not in joint]
            yield joint


def has_joint_scale(scheme: Scheme) -> bool:
    """Whether weights under this scheme have a scale for the whole tensor, of which a joint matrix has only one."""
    if scheme.dtype.block is not None:
        return scheme.dtype.block.has_tensor_scale
    return scheme.dtype.scaled and not scheme.dtype.is_integer and scheme.granularity == "tensor"


def objection(op: Op, weights: Scheme, inputs: Scheme | None) -> str | None:
    """Why vLLM would refuse a layer with these schemes, or run it in another way, and what would fit."""
    inputs = inputs if inputs is not None and inputs.dtype.scaled else None
    if not weights.dtype.scaled:
        reason = "vLLM refuses a quantized input on float weights. What fits is fp32 at both, or at neither."
        return reason if inputs else None
    if op.op_type in kinds.LOOKUPS:
        return "vLLM reads a quantized embedding only packed, and transformers only unpacked. What fits is fp32."
    if weights.dtype.name in ("mxfp4", "mxfp8"):
        return f"under {weights.dtype.name} weights, vLLM quantizes the inputs too, in its own way. What fits is nvfp4."
    if _has_kernel(weights, inputs) and (not op.expert or _has_kernel_for_experts(weights, inputs)):
        return None
    pair = f"{'affine ' * (not weights.symmetric)}weights in {weights} with inputs in {inputs or 'float'}"
    if op.expert:
        cure = "What fits is integers on float inputs, or int8 or fp8 per channel on the same per token, or fp32."
        return f"vLLM has no kernel for experts that have {pair}. {cure}"
    return f"vLLM has no kernel for {pair}. What fits is the backend's own scheme, or fp32."


def cache_objection(scheme: Scheme) -> str | None:
    """Why vLLM would refuse a checkpoint whose key-value cache has this scheme."""
    is_static = scheme.granularity in ("tensor", "channel") and not scheme.dynamic
    if not scheme.dtype.scaled or (scheme.dtype == FP8 and is_static):
        return None
    return f"vLLM loads no cache as {scheme}. What fits is fp8 with a scale for the tensor or for each head."


def serves_cache(backend: Backend) -> bool:
    """Whether the cache is meant for vLLM. One that starts in a dtype which vLLM lacks is free of its rules."""
    return backend.joint_layers and backend.kv_cache == FP8.name


def _has_kernel_for_experts(weights: Scheme, inputs: Scheme | None) -> bool:
    """Of the pairs that a plain layer takes. It refuses static integer inputs, and merges the ranges of fp8 ones."""
    if weights.dtype.block is not None or (weights.tile_rows > 1 and inputs is not None):
        return True
    if inputs is None:
        return weights.dtype.is_integer
    is_per_token = inputs.granularity == "token" and inputs.symmetric and inputs.dtype.bits == 8
    fits = weights.dtype.bits == 4 or (weights.dtype.bits == 8 and weights.granularity == "channel")
    return is_per_token and weights.symmetric and fits


def _has_kernel(weights: Scheme, inputs: Scheme | None) -> bool:
    dtype, is_grouped = weights.dtype, weights.granularity == "group"
    if dtype.name == "nvfp4":
        return inputs is None or inputs.dtype == dtype
    if dtype.block is not None or dtype.bits > 8:
        return False
    if weights.tile_rows > 1:
        return not dtype.is_integer and (inputs is None or (inputs.dtype == dtype and inputs.granularity == "group"))
    if inputs is None:
        return weights.granularity != "tensor" if dtype.is_integer else not is_grouped
    is_per_token = inputs.granularity == "token"
    is_static = inputs.granularity == "tensor" and not inputs.dynamic
    if dtype.is_integer != inputs.dtype.is_integer or not (is_per_token or is_static):
        return False
    if dtype.bits == inputs.dtype.bits == 8:
        return weights.symmetric and not is_grouped
    has_kernel_for_inputs = is_per_token and inputs.symmetric and inputs.dtype.bits in (4, 8)
    return dtype.is_integer and has_kernel_for_inputs and weights.granularity != "tensor"
