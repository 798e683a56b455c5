"""compressed-tensors, which llm-compressor and `export_pretrained` write."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.numerics.blocks import Blocks
from qwidget.numerics.dtypes import DTYPES, FP8
from qwidget.numerics.formats.mx import MXFP4, MXFP8
from qwidget.numerics.formats.nvfp4 import NVFP4
from qwidget.numerics.scheme import Scheme
from qwidget.sites.given.checkpoints.bits import signed, unpack
from qwidget.sites.given.checkpoints.contents import Contents
from qwidget.sites.given.checkpoints.formats.compressed_running import NOT_YET_ROUNDED, folder_runner, unpack_as_it_runs
from qwidget.sites.given.checkpoints.layers import (
    Checkpoint,
    Input,
    Layer,
    Refused,
    Weight,
    static_input,
    unsupported,
    weight_of,
)

FORMAT = "compressed-tensors"
Arguments = Mapping[str, Any]
_E2M1 = (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)
_DYNAMIC_CACHE = "a key-value cache whose scales are taken as the model runs"


def read(contents: Contents) -> Checkpoint | None:
    if contents.model is not None:
        groups, settings = _groups_of_model(contents), _settings_of_model(contents.model)
        if not groups:
            return None
        attention = [path for path in groups if hasattr(contents.model.get_submodule(path), "kv_cache")]
        cached = {path: groups.pop(path)["input_activations"] for path in attention}
    elif contents.method in (FORMAT, "compressed_tensors", "sparseml"):
        groups, settings = _groups_of_folder(contents), contents.settings
        cached = dict.fromkeys(_attention_of_folder(contents), settings.get("kv_cache_scheme"))
    else:
        return None
    _refuse_extras(contents, settings)
    layers = contents.layers(groups, lambda path: _layer(contents, path, groups[path]))
    caches = {path: _cache(contents, path, arguments) for path, arguments in cached.items()}
    runner = (
        None
        if contents.model is not None or caches
        else folder_runner(contents, {path: groups[path] for path in layers})
    )
    return Checkpoint(FORMAT, layers, prepare=unpack_as_it_runs, caches=caches, run_layer=runner)


def _attention_of_folder(contents: Contents) -> list[str]:
    scheme, paths = contents.settings.get("kv_cache_scheme"), contents.holding("k_scale", "v_scale")
    if scheme and scheme.get("dynamic"):
        raise unsupported(_DYNAMIC_CACHE)
    if bool(scheme) != bool(paths):
        raise ValueError("it has a kv_cache_scheme and no scales for it, or the other way round")
    return paths


def _cache(contents: Contents, path: str, arguments: Arguments) -> tuple[Input, Input]:
    with contents.reading(path):
        is_per_head = arguments.get("strategy") == "attn_head"
        scheme = _scheme({**arguments, "strategy": "tensor"} if is_per_head else arguments, is_weight=False)
        if scheme.dynamic:
            raise unsupported(_DYNAMIC_CACHE)
        scheme = replace(scheme, granularity="channel") if is_per_head else scheme
        keys, values = (
            static_input(
                scheme,
                contents.tensor(path, f"{letter}_scale"),
                None if scheme.symmetric else contents.tensor(path, f"{letter}_zero_point"),
            )
            for letter in "kv"
        )
        return keys, values


def _refuse_extras(contents: Contents, settings: Arguments) -> None:
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise Refused(
            "It is rotated (it has a transform_config, as after SpinQuant or QuIP), so its layers no longer match "
            "those of the float model, and qwidget cannot tell which of them is to blame."
        )
    if contents.holding("q_scale"):
        raise unsupported("the quantized queries of its attention")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("weights that are stored as sparse")


def _settings_of_model(model: nn.Module) -> Arguments:
    """llm-compressor leaves its transforms on the model. transformers drops them, and then only the values tell."""
    transforms = getattr(model, "transform_config", None)
    return {"transform_config": {"config_groups": getattr(transforms, "config_groups", None)}}


def _groups_of_model(contents: Contents) -> dict[str, Arguments]:
    return {
        path: module.quantization_scheme.model_dump(mode="json", include={"weights", *_ACTIVATIONS})  # type: ignore[operator,union-attr]
        | {"status": str(getattr(getattr(module, "quantization_status", None), "value", ""))}
        for path, module in contents.modules.items()
        if getattr(module, "quantization_scheme", None) is not None
    }


_ACTIVATIONS = ("input_activations", "output_activations")


def _groups_of_folder(contents: Contents) -> dict[str, Arguments]:
    """A path as a target wins over a pattern, and a pattern over a class."""
    settings, paths = contents.settings, contents.holding("weight", "weight_packed")
    by_target = {target: group for group in (settings["config_groups"] or {}).values() for target in group["targets"]}
    targets = sorted(by_target, key=lambda target: (target.startswith("re:"), target))
    ours, scaled, found = contents.float_modules(paths), set(contents.holding("weight_scale", "input_scale")), {}
    for path in paths:
        alias, module = ours.get(path, (path, None))
        classes = [cls.__name__ for cls in (type(module) if module is not None else nn.Linear).__mro__]
        named = [target for name in (path, alias) for target in targets if _names(target, name)]
        target = next(iter([*named, *(each for each in targets if each in classes)]), None)
        is_ignored = any(_names(each, path) or each in classes for each in settings.get("ignore") or ())
        if target is None and path in scaled:
            raise ValueError(f"{path} has scales, and no group of config_groups names it")
        is_layer = "Linear" in classes and module is not None
        if target is not None and (path in scaled or (is_layer and not is_ignored)):
            found[path] = by_target[target] | {"status": settings.get("quantization_status")}
    return found


def _names(target: str, path: str) -> bool:
    try:
        return re.match(target[3:], path) is not None if target.startswith("re:") else target == path
    except re.error as error:
        raise ValueError(f"the target {target!r} is no pattern") from error


def _layer(contents: Contents, path: str, group: Arguments) -> Layer | None:
    if group.get("output_activations"):
        raise unsupported("a layer whose output is quantized")
    plain = contents.optional(path, "weight")
    is_float = plain is not None and plain.is_floating_point() and plain.itemsize > 1
    if group.get("weights") and is_float and contents.optional(path, "weight_scale") is None:
        return None  # the tool passed it over, whatever its targets say
    weight = _weight(contents, path, group) if group.get("weights") else None
    source = _input(contents, path, group["input_activations"]) if group.get("input_activations") else None
    return Layer(weight, source) if weight or source else None


def _scheme(arguments: Arguments, *, is_weight: bool) -> Scheme:
    bits, kind, size = arguments.get("num_bits", 8), arguments.get("type", "int"), arguments.get("group_size") or 0
    strategy: Any = arguments.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
    dynamic, is_mx = bool(arguments.get("dynamic")), size == 32 and "uint8" in str(arguments.get("scale_dtype"))
    if kind == "float" and (bits, size, strategy) == (4, 16, "tensor_group"):
        return Scheme(NVFP4, True, "group", size, dynamic)
    if kind == "float" and is_weight and ((bits, size) == (4, 32) or (bits == 8 and is_mx)):
        return Scheme(MXFP4 if bits == 4 else MXFP8, True, "group", size)
    dtype = DTYPES.get(f"qint{bits}") if kind == "int" else FP8 if (kind, bits) == ("float", 8) else None
    if is_weight:
        strategies = () if dynamic else ("tensor", "channel", "group", "block")
    else:
        strategies = ("tensor", "token", "group") if dynamic else ("tensor",)  # type: ignore[assignment]
    if dtype is None or is_mx or strategy not in strategies:
        role = "weights" if is_weight else "inputs"
        raise unsupported(
            f"{'dynamic ' * dynamic}{role} of type {'mx' * is_mx}{kind}{bits} with the strategy {strategy}"
        )
    symmetric = bool(arguments.get("symmetric", True))
    if strategy == "block":
        tile = arguments["block_structure"]
        rows, size = map(int, tile.split("x") if isinstance(tile, str) else tile)
        return Scheme(dtype, symmetric, "group", size, tile_rows=rows)
    return Scheme(dtype, symmetric, strategy, size if strategy == "group" else None, dynamic)


def _input(contents: Contents, path: str, arguments: Arguments) -> Input:
    scheme = _scheme(arguments, is_weight=False)
    if scheme.dtype == NVFP4:
        peak = FP8.qmax * NVFP4.qmax / contents.tensor(path, "input_global_scale").item()
        return Input(scheme, Blocks(scheme, (-1,), tensor_peak=peak))
    if scheme.dynamic:
        return Input(scheme)
    zero_point = None if scheme.symmetric else contents.tensor(path, "input_zero_point")
    return static_input(scheme, contents.tensor(path, "input_scale"), zero_point)


def _weight(contents: Contents, path: str, group: Arguments) -> Weight:
    scheme = _scheme(group["weights"], is_weight=True)
    dtype, scale = scheme.dtype, contents.tensor(path, "weight_scale")
    packed, order = contents.optional(path, "weight_packed"), contents.optional(path, "weight_g_idx")
    zero_point = None if scheme.symmetric else contents.tensor(path, "weight_zero_point")
    if scale.dtype == torch.uint8:  # the exponents of an MX format
        scale = torch.exp2(scale.float() - 127).bfloat16()
    if packed is None:
        codes = contents.tensor(path, "weight")
    elif dtype.is_integer:
        _, width = contents.tensor(path, "weight_shape").tolist()
        codes = signed(unpack(packed, dtype.bits, width), dtype.bits)
    else:
        codes = unpack(packed, 4, 2 * packed.shape[1])
    if zero_point is not None and zero_point.dtype == torch.int32 and packed is not None and zero_point.dim() == 2:
        zero_point = signed(unpack(zero_point.T, dtype.bits, len(codes)), dtype.bits).T
    more: dict[str, Any] = {}
    if order is not None and int(order.min()) >= 0:  # -1 stands for columns in their own order
        more["groups"] = order
    if dtype == NVFP4:
        more["global_scale"] = contents.tensor(path, "weight_global_scale").item()
    if packed is not None and not dtype.is_integer:
        more["levels"] = torch.tensor([*_E2M1, *(-each for each in _E2M1)], dtype=torch.float32, device=codes.device)
    if codes.is_floating_point() and codes.itemsize > 1:
        codes = _rounded(codes, scheme, scale, zero_point, more, is_exact=group["status"] not in NOT_YET_ROUNDED)
    return weight_of(codes, scale, zero_point, scheme, **more)


def _rounded(
    weight: Tensor, scheme: Scheme, scale: Tensor, zero_point: Tensor | None, more: dict[str, Any], *, is_exact: bool
) -> Tensor:
    """The codes of a weight that is held as floats: one that was unpacked, or one that is rounded as the model runs."""
    stored = weight_of(torch.zeros_like(weight, dtype=torch.int8), scale, zero_point, scheme, **more).stored
    scale, zero_point = (stored.spread(each, weight) for each in stored.parameters(weight))
    steps = weight.float() / scale
    if not is_exact:  # the library then works in the weight's own dtype
        steps = steps.to(weight.dtype) + zero_point.to(weight.dtype)
    steps = (steps + zero_point if is_exact else steps).float().nan_to_num_(0).contiguous()
    return scheme.dtype.round_(steps.clamp_(scheme.dtype.qmin, scheme.dtype.qmax))
