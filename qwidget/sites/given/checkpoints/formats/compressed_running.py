"""Running compressed-tensors layers by that library's own code, with one layer unpacked at a time."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.sites.given.checkpoints.contents import Contents

NOT_YET_ROUNDED = ("initialized", "calibration", "frozen")  # the statuses under which `weight` is the float one


def unpack_as_it_runs(model: nn.Module) -> None:
    """A loaded model unpacks all its weights in its first run. Here each layer does so for one call."""
    if (hook := getattr(model, "ct_decompress_hook", None)) is None:
        return
    hook.remove()
    for module in model.modules():
        status = getattr(getattr(module, "quantization_status", None), "value", None)
        if status == "compressed" and not hasattr(module, "kv_cache"):
            module.forward = functools.partial(_run_unpacked, module, module.forward.__func__)  # type: ignore[attr-defined]


def _run_unpacked(layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    from compressed_tensors.compressors import decompress_module

    twin = _with_parameters(layer, layer._parameters)
    decompress_module(twin)
    return forward(twin, *args, **kwargs)


def folder_runner(contents: Contents, groups: Mapping[str, Mapping[str, Any]]) -> Callable[..., Tensor] | None:
    """For `Checkpoint.run_layer`. None if the library is not installed, or has no code for one of the layers."""
    ours = contents.float_modules(groups)
    is_plain = len(ours) == len(groups) and all(isinstance(each, nn.Linear | nn.Embedding) for _, each in ours.values())
    if not is_plain or contents.holding("weight_g_idx"):
        return None
    try:
        import compressed_tensors  # noqa: F401
    except ImportError:
        return None
    return functools.partial(_run_stored, contents, groups)


def _run_stored(
    contents: Contents, groups: Mapping[str, Mapping[str, Any]], path: str, module: nn.Linear, x: Tensor
) -> Tensor:
    """As after `from_pretrained` with the float model's dtype."""
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.quantization import QuantizationScheme, QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import set_forward_quantized

    group, like = groups[path], module.weight
    held = {name.rpartition(".")[2]: name for name in contents.tensors if name.rpartition(".")[0] == path}
    stored = {leaf: _as_loaded(leaf, contents.tensors[name], like) for leaf, name in held.items()}
    layer: Any = _with_parameters(module, {"bias": None} | stored)
    del layer.forward
    packing = group.get("format") or contents.settings.get("format")
    layer.quantization_scheme = QuantizationScheme(
        targets=[path], weights=group.get("weights"), input_activations=group.get("input_activations")
    )
    is_float = "weight" in stored and stored["weight"].dtype == like.dtype
    layer.quantization_status = QuantizationStatus(
        "frozen" if is_float and group["status"] in NOT_YET_ROUNDED else "compressed"
    )
    if not is_float:
        decompress_module(layer, None if packing == "mixed-precision" else packing)
        layer.weight = nn.Parameter(layer.weight.to(like.dtype), requires_grad=False)
    set_forward_quantized(layer)
    result: Tensor = vars(layer).pop("forward")(x)  # left on the layer, it would keep the weight in a reference cycle
    return result


def _as_loaded(leaf: str, tensor: Tensor, like: Tensor) -> nn.Parameter:
    dtype = tensor.dtype
    if tensor.is_floating_point() and tensor.itemsize > 1:
        is_exact = leaf.endswith(("weight_scale", "global_scale"))
        dtype = torch.promote_types(dtype, like.dtype) if is_exact else like.dtype
    return nn.Parameter(tensor.to(like.device, dtype), requires_grad=False)


def _with_parameters(layer: nn.Module, parameters: Mapping[str, nn.Parameter | None]) -> nn.Module:
    twin = copy.copy(layer)
    twin._parameters, twin._buffers = dict(parameters), dict(layer._buffers)
    return twin
