"""Telling a model that is already quantized, which must not be taken for the float one."""

import torch
from torch import nn

_POINTER = "Pass its float original as the model, and this one as quantized=."
_PACKAGES = ("bitsandbytes", "torchao", "gptqmodel", "auto_gptq", "awq", "hqq", "optimum.quanto", "auto_round")
_NARROW = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_CODES = ("qweight", "weight_packed", "W_q")


def refusal_as_quantized(module: nn.Module, where: str) -> str | None:
    tensors = {**module._parameters, **module._buffers} if isinstance(module._parameters, dict) else {}
    held = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    packages = type(module).__module__.split(".")
    targets = [str(node.target) for node in module.graph.nodes] if isinstance(module, torch.fx.GraphModule) else []
    if (
        (packages[0] == "torch" and "quantized" in packages and not type(module).__name__.endswith("FloatFunctional"))
        or any(tensor.is_quantized for tensor in held)
        or any("quantize_per_" in target and "fake" not in target for target in targets)
    ):
        return (
            f"The model is already converted to integer kernels, at {where}. "
            "Pass the float model, or the prepared model from before convert()."
        )
    weight = tensors.get("weight")
    if (
        any(type(tensor).__module__.startswith(_PACKAGES) for tensor in held)
        or any(tensors.get(name) is not None for name in _CODES)
        or (weight is not None and weight.dim() > 1 and weight.dtype in _NARROW)
        or "quantization_scheme" in vars(module)  # compressed-tensors leaves it on a layer that it has unpacked
    ):
        return f"The model is already quantized, at {where}. {_POINTER}"
    return None
