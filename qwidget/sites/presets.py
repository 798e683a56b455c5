"""The built-in backends: for each name, the fields that differ from `Backend`'s defaults."""

from typing import Any

from qwidget.numerics.grid import EPSILON
from qwidget.ops import kinds

# What FX graph mode does under qnnpack's settings.
_PYTORCH_SHARED = (
    *kinds.AVERAGE_POOLS,
    *("cat", "stack", "mean", "relu6", "hardtanh", "clamp", "interpolate", "add_scalar", "mul_scalar"),
)
_PYTORCH_FIXED = {**dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), (1 / 256, 0)), "tanh": (1 / 128, 128)}
_PYTORCH: dict[str, Any] = {
    "activations": "quint8",
    "symmetric": False,
    "fusions": (
        *((layer, "batch_norm", "plain_relu") for layer in (*sorted(kinds.CONVOLUTIONS), "linear")),
        *((layer, "batch_norm") for layer in ("conv", "linear")),
        *((head, "plain_relu") for head in (*sorted(kinds.CONVOLUTIONS), "linear", "batch_norm", "add", "mul")),
    ),
    "integer_ops": (
        *_PYTORCH_SHARED,
        *_PYTORCH_FIXED,
        *("conv", "linear", "matmul", "add", "mul", "relu", "max_pool1d", "max_pool2d", "max_pool3d"),
        *("hardswish", "elu", "leaky_relu", "prelu", "batch_norm", "layer_norm", "group_norm", "instance_norm"),
    ),
    "shared_ops": _PYTORCH_SHARED,
    "fixed": _PYTORCH_FIXED,
    "min_scale": EPSILON,
}

# What vLLM and torchao run: linear layers alone, each on a kernel of its own or in float.
_SERVED: dict[str, Any] = {"placement": "inputs", "linear_only": True, "float_head": True, "joint_layers": True}


def _per_token(dtype: str) -> dict[str, Any]:
    return _SERVED | {
        "activations": dtype,
        "weights": dtype,
        "dynamic": "token",
        "activation_dtypes": (dtype, "fp32"),
        "weight_dtypes": (dtype, "fp32"),
        "granularities": ("tensor", "channel", "token"),
    }


# ONNX Runtime's kernels on a CPU. With seven bits, two products fit the 16-bit sums of x86 without VNNI.
_ONNXRUNTIME: dict[str, Any] = {
    "activations": "quint8",
    "symmetric": False,
    "weights": "qint7",
    "activation_dtypes": ("quint8", "fp32"),
    "weight_dtypes": ("qint7", "fp32"),
    "granularities": ("tensor", "channel"),
}
# The ops that its QDQ selectors replace. A transposed conv, an einsum and a lookup are not among them.
_ONNXRUNTIME_KERNELS = (
    *kinds.CONVOLUTIONS,
    *kinds.AVERAGE_POOLS,
    *("linear", "matmul", "mm", "bmm", "addmm", "add", "mul", "cat", "sigmoid", "leaky_relu"),
)

PRESETS: dict[str, dict[str, Any]] = {
    "symmetric": {},
    "pytorch": _PYTORCH,
    "matmul": {"placement": "inputs"},
    "weight_only": {"activations": None},
    "w8a8": _per_token("qint8"),
    "fp8_dynamic": _per_token("fp8"),
    "w4a16": _SERVED
    | {
        "activations": None,
        "weights": "qint4",
        "group_size": (128, 64, 32),  # those that vLLM's Marlin kernel takes
        "activation_dtypes": ("fp32",),
        "weight_dtypes": ("qint4", "qint8", "fp32"),
        "granularities": ("channel", "group"),
    },
    # The floor keeps the bias of a dead channel within an int32.
    "onnxruntime": _ONNXRUNTIME | {"placement": "kernels", "integer_ops": _ONNXRUNTIME_KERNELS, "min_scale": EPSILON},
    "onnxruntime_dynamic": _ONNXRUNTIME | {"placement": "inputs", "linear_only": True, "dynamic": "tensor"},
}
