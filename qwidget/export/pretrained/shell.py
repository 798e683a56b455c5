"""A model of the user's kind that has no values. The libraries write on it, and make the config from it."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    QuantizationStatus,
    is_cached_attention_module,
    preset_name_to_scheme,
)
from torch import nn

from qwidget.errors import QwidgetError, warn
from qwidget.export.layers import listed
from qwidget.export.pretrained import schemes
from qwidget.export.pretrained.initializers import takes_packed
from qwidget.export.pretrained.modules import FORMAT, QuantizedModule
from qwidget.numerics.scheme import Scheme

# vLLM takes int8 experts on int8 inputs only unpacked. transformers reads all experts by the first group that mentions
# them, and multiplies unpacked codes by their scales only if that group says fp8. So this one does, and names no layer.
_UNPACKED_EXPERTS = {
    "experts_are_unpacked": QuantizationScheme(
        targets=["re:^no layer: this has transformers read the int8 experts unpacked$"],
        weights=QuantizationArgs(num_bits=8, type="float", strategy="channel"),
        format=CompressionFormat.float_quantized,
    )
}


def shell_of(model: Any, dtype: torch.dtype, *, untie: bool) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    if untie:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        shell = type(model)(config).to(dtype)
    for name in ("generation_config", "_weight_conversions"):  # the second holds its tensors' names on disk
        if (held := getattr(model, name, None)) is not None:
            setattr(shell, name, copy.deepcopy(held))
    return shell


def put_schemes(shell: Any, modules: Mapping[str, QuantizedModule], *, for_vllm: bool) -> list[str]:
    """Returns the layers that are packed for vLLM, although the model's initializer asks for their weights."""
    awkward: list[str] = []
    groups: dict[tuple[Scheme | None, Scheme | None, type], list[str]] = {}
    present = dict(shell.named_modules())
    for path, module in modules.items():
        if module.site.op.is_stacked_expert:
            continue
        if not isinstance(present.get(path), nn.Linear | nn.Embedding):
            raise QwidgetError(
                f"{FORMAT} cannot hold {module.site.name}: the model's config does not build such a layer. "
                "Merge adapters and undo other changes to the model's modules first."
            )
        groups.setdefault((module.weights, module.inputs, type(present[path])), []).append(path)
    for (weights, inputs, kind), paths in groups.items():
        targets = ["Linear"] if len(groups) == 1 and _can_target_class(shell, paths) else paths
        described = describe_group(targets, weights, inputs, kind)
        is_packed = described.format == CompressionFormat.pack_quantized
        if weights and is_packed and not takes_packed(shell_of(shell, shell.dtype, untie=False), paths):
            if for_vllm and not shell.config.is_encoder_decoder:  # vLLM does not run T5 and its kin
                awkward += paths
            else:
                described.format = CompressionFormat.naive_quantized
        if weights and weights.dtype.is_integer and described.format == CompressionFormat.naive_quantized:
            warn(
                f"transformers cannot load {listed(paths)} packed, so each {weights.dtype.name} code "
                "takes a byte. vLLM refuses that form."
            )
        for path in paths:
            vars(present[path]).update(quantization_scheme=described, quantization_status=QuantizationStatus.COMPRESSED)
    return awkward


def describe_group(
    targets: list[str], weights: Scheme | None, inputs: Scheme | None, kind: type = nn.Linear
) -> QuantizationScheme:
    described = QuantizationScheme(
        targets=targets,
        weights=weights and arguments(weights, is_weight=True),
        input_activations=inputs and arguments(inputs, is_weight=False),
    )
    described.format = infer_module_format(kind, described)
    return described


def arguments(scheme: Scheme, *, is_weight: bool) -> QuantizationArgs:
    dtype = scheme.dtype
    if dtype.block is not None:
        preset = preset_name_to_scheme(schemes.BLOCK_PRESETS[dtype.name], [])
        return preset.weights if is_weight else preset.input_activations
    is_tiled, is_per_head = scheme.tile_rows > 1, scheme.granularity == "channel" and not is_weight
    return QuantizationArgs(
        num_bits=dtype.bits,
        type="int" if dtype.is_integer else "float",
        symmetric=scheme.symmetric,
        strategy="block" if is_tiled else "attn_head" if is_per_head else scheme.granularity,
        group_size=None if is_tiled else scheme.group_size,
        block_structure=[scheme.tile_rows, scheme.group_size] if is_tiled else None,
        dynamic=scheme.dynamic,
    )


def _can_target_class(shell: Any, paths: list[str]) -> bool:
    """Whether the target `Linear`, less the ignored layers, means just these to vLLM too.

    To vLLM the head is no linear layer, while routers, experts and any other matrices are.
    """
    if shell.get_output_embeddings() in map(shell.get_submodule, paths):
        return False
    holders = [each for each in shell.modules() if any(x.dim() > 1 for x in each.parameters(recurse=False))]
    others = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    is_plain = all(type(each) is nn.Linear or isinstance(each, others) for each in holders)
    return is_plain and all(type(shell.get_submodule(path)) is nn.Linear for path in paths)


def check_attention(shell: Any, cached: Collection[str]) -> None:
    """A checkpoint does not name the modules whose cache is quantized: the library picks them as it loads."""
    picked = {path for path, module in shell.named_modules() if is_cached_attention_module(module)}
    if differing := sorted(picked.symmetric_difference(cached)):
        raise QwidgetError(
            f"{FORMAT} cannot hold the key-value cache of this model: at {listed(differing)}, only one of "
            "compressed-tensors and the simulation quantizes keys and values. What fits is fp32 at every cache site."
        )


def compressor_for(
    shell: Any, of_experts: QuantizationScheme | None = None, of_cache: Scheme | None = None
) -> ModelCompressor:
    """Some modules have another name on disk. The library lists that one, and transformers matches the other."""
    compressor, unrenamed = ModelCompressor.from_pretrained_model(shell), copy.copy(shell)
    unrenamed._weight_conversions = None
    config, other = compressor.quantization_config, ModelCompressor.from_pretrained_model(unrenamed).quantization_config
    if config is not None:
        config.ignore = list(dict.fromkeys([*config.ignore, *other.ignore]))
        for name, group in config.config_groups.items():
            group.targets = list(dict.fromkeys([*group.targets, *other.config_groups[name].targets]))
    if of_experts is not None:
        config = config or QuantizationConfig(
            config_groups={}, format=of_experts.format, quantization_status=QuantizationStatus.COMPRESSED
        )
        config.config_groups[f"group_{len(config.config_groups)}"] = of_experts
        if of_experts.format == CompressionFormat.int_quantized:
            config.config_groups = _UNPACKED_EXPERTS | config.config_groups
        if config.format != of_experts.format:
            config.format = CompressionFormat.mixed_precision.value
    if of_cache is not None:
        config = config or QuantizationConfig(
            config_groups={}, format="dense", quantization_status=QuantizationStatus.FROZEN
        )
        config.kv_cache_scheme = arguments(of_cache, is_weight=False)
    compressor.quantization_config = config
    return compressor
