"""A config for torchao's `quantize_`, with an entry for each module."""

from typing import Any

import torch
from torchao import quantization as ao

from qwidget.export.configs.choices import range_objection
from qwidget.export.configs.modules import ModuleSchemes, module_schemes
from qwidget.export.layers import by_reason, refuse
from qwidget.numerics.dtypes import FP8, QINT8
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_FP8_TILE = 16  # torchao leaves a layer in float, and says nothing, unless this divides both of its sizes


def config(study: Study, plan: Plan) -> ao.FqnToConfig:
    model_dtype = study.simulator.float_model.float_dtype if study.has_model else None
    modules = module_schemes(plan, "torchao")
    reasons: list[tuple[Site, str | None]] = []
    for module in modules.values():
        if module.weights:
            reasons.append((module.weight, _weight_objection(module) or range_objection(plan, module.weight)))
        if module.source and module.inputs:
            reasons.append((module.source, _input_objection(module, module.inputs, model_dtype)))
    refuse("torchao cannot be told", by_reason(reasons))
    return ao.FqnToConfig({path: _module_config(plan, module) for path, module in modules.items()})


def _weight_objection(module: ModuleSchemes) -> str | None:
    assert module.weights is not None
    dtype, size, width = module.weights.dtype, module.weights.group_size, module.weight.width
    if not (dtype == FP8 and module.is_linear) and not (dtype.is_integer and dtype.bits <= 8):
        return f"it has no {dtype.name} there. What fits is an integer of up to 8 bits, fp8 in a linear layer, or fp32."
    if module.weights.tile_rows > 1 or (size and width % size):
        return f"its groups must lie in one row, and divide the {width} inputs. What fits is another group_size."
    if module.weights.granularity == "tensor" and not _is_a_byte(module):
        return "it has one scale for a whole weight only in symmetric qint8 and fp8. What fits is per_channel=True."
    return None


def _input_objection(module: ModuleSchemes, inputs: Scheme, model_dtype: torch.dtype | None) -> str | None:
    weights = module.weights
    if weights is None:
        return "it quantizes an input only together with its layer's weight. What fits is fp32 at both."
    if inputs.dtype == weights.dtype == FP8 and inputs.dynamic:
        if (inputs.granularity, weights.granularity) not in (("token", "channel"), ("tensor", "tensor")):
            return "its fp8 has scales per token and per channel, or one for each tensor."
        if any(size % _FP8_TILE for size in module.weight.shape):
            return f"its fp8 kernel needs sizes that {_FP8_TILE} divides. What fits is fp32 there."
        if inputs.granularity == "token" and model_dtype not in (None, torch.bfloat16):
            return "its fp8 per token needs a bfloat16 model. What fits is model.bfloat16()."
        return None
    if inputs.dtype.is_integer and inputs.dtype.bits == 8 and weights.dtype.is_integer:
        is_plain = _is_a_byte(module) and not weights.group_size and inputs.granularity in ("token", "tensor")
        if is_plain or (inputs.granularity == "token" and not inputs.symmetric and weights.granularity != "tensor"):
            return None
    return (
        f"it has no kernel for {inputs} on {weights}. What fits is qint8 or dynamic fp8 on weights of the same dtype, "
        "or qint8 with dynamic='token' and symmetric=False on any integer weights."
    )


def _is_a_byte(module: ModuleSchemes) -> bool:
    """Whether it is a linear layer with the weights that torchao's 8-bit kernels take."""
    weights = module.weights
    return module.is_linear and weights is not None and weights.dtype in (QINT8, FP8) and weights.symmetric


def _module_config(plan: Plan, module: ModuleSchemes) -> Any:
    weights, inputs = module.weights, module.inputs
    if weights is None:
        return None
    if not _is_a_byte(module) or (inputs and weights.group_size):
        dtype = getattr(torch, f"int{weights.dtype.bits}")
        rows = ao.PerGroup(weights.group_size) if weights.group_size else ao.PerAxis(0)
        narrow = ao.IntxWeightOnlyConfig if inputs is None else ao.Int8DynamicActivationIntxWeightConfig
        return narrow(dtype, rows, _mapping(weights))
    if inputs is None:
        alone = ao.Float8WeightOnlyConfig if weights.dtype == FP8 else ao.Int8WeightOnlyConfig
        return alone(granularity=_granularity(weights))
    both = [_granularity(inputs), _granularity(weights)]
    if weights.dtype == FP8:
        return ao.Float8DynamicActivationFloat8WeightConfig(granularity=both)
    if inputs.dynamic:
        return ao.Int8DynamicActivationInt8WeightConfig(granularity=both, act_mapping_type=_mapping(inputs))
    assert module.source is not None
    grid, shape = plan.grid(module.source), [1] * len(module.source.shape)  # it wants them in the input's rank
    assert grid is not None
    scale = torch.tensor(grid.scale).view(shape)
    zero_point = torch.tensor(grid.zero_point - grid.qmin + QINT8.qmin).to(torch.int8).view(shape)
    return ao.Int8StaticActivationInt8WeightConfig(scale, zero_point, both, _mapping(inputs))


def _granularity(scheme: Scheme) -> Any:
    if scheme.group_size:
        return ao.PerGroup(scheme.group_size)
    return ao.PerTensor() if scheme.granularity == "tensor" else ao.PerRow()


def _mapping(scheme: Scheme) -> ao.MappingType:
    return ao.MappingType.SYMMETRIC if scheme.symmetric else ao.MappingType.ASYMMETRIC
