"""Telling a model that is already quantized, which must not be taken for the float one."""

import torch
from torch import nn

_POINTER = "Pass its float original as the model, and this one as quantized=."
_PACKAGES = ("bitsandbytes", "torchao", "gptqmodel", "auto_gptq", "awq", "hqq", "optimum.quanto", "auto_round")
_NARROW = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_CODES = ("qweight", "weight_packed", "W_q")
UNPACKED = "has_unpacked_weights"
"""In the config of an export that transformers unpacks as it loads, after which nothing else shows it as quantized."""


def refusal_as_quantized(module: nn.Module, where: str) -> str | None:
    tensors = {**module._parameters, **module._buffers} if isinstance(module._parameters, dict) else {}
    held = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    packages = type(module).__module__.split(".")
    targets = [str(node.target) for node in module.graph.nodes] if isinstance(module, torch.fx.GraphModule) else []
    if packages[:3] == ["qwidget", "simulation", "stand_in"]:
        return (
            f"The model is already quantized: {where} comes from quantized_model(). "
            "Pass the float model, with recipe=analysis.recipe."
        )
    if (
        (packages[0] == "torch" and "quantized" in packages and not type(module).__name__.endswith("FloatFunctional"))
        or any(tensor.is_quantized for tensor in held)
        or any("quantize_per_" in target and "fake" not in target for target in targets)
    ):
        return (
            f"The model is already converted to integer kernels, at {where}. "
            "Pass the float model, or the prepared model from before convert()."
        )
    # A buffer of bytes may be a table or a mask, so only its name tells that it holds codes.
    weights = [
        x for name, x in tensors.items() if "mask" not in name and ("weight" in name or isinstance(x, nn.Parameter))
    ]
    if (
        any(type(tensor).__module__.startswith(_PACKAGES) for tensor in held)
        or any(tensors.get(name) is not None for name in _CODES)
        or any(x is not None and x.dtype in _NARROW and x.dim() > 1 for x in weights)
        or "quantization_scheme" in vars(module)  # compressed-tensors leaves it on a layer that it has unpacked
        or type(module).__module__.startswith("optimum.quanto")  # until it is frozen, it rounds on each call
    ):
        return f"The model is already quantized, at {where}. {_POINTER}"
    if getattr(vars(module).get("config"), UNPACKED, None) is True:
        return "The model is already quantized. Pass its float original as the model, and its folder as quantized=."
    return None
