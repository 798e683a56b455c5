"""Block formats by their makers' own code."""

import torch
import torch.nn.functional as F

BLOCK_SIZES = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16, "nf4": 64}


def padded(quantize, x, size):
    """The makers take whole blocks only. Zeros fill the last one, and change no scale."""
    rows = F.pad(x.reshape(-1, x.shape[-1]), (0, -x.shape[-1] % size))
    return quantize(rows)[:, : x.shape[-1]].reshape(x.shape)


def block_format(name, x):
    return padded(lambda rows: whole_blocks(name, rows), x, BLOCK_SIZES[name])


def whole_blocks(name, x):
    if name == "nf4":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        return dequantize_4bit(*quantize_4bit(x, blocksize=64, quant_type="nf4"))
    if name == "nvfp4":
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().max().float() / (448 * 6)).dequantize(x.dtype)
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(x, torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2, 32).dequantize(x.dtype)
