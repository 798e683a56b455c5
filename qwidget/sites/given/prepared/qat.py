"""The fake quantizers of torchao's `QATConfig`: the scheme of each, and a copy of its code to run at its site."""

import copy
import hashlib
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.numerics.blocks import Blocks
from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.dtypes import DTYPES, FP8, QINT4, DType
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.sites.given.prepared.quantizers import OwnQuantizer, State, derives_from
from qwidget.sites.layout import Site

_SMALLEST_INT4_RANGE = 1e-6  # as in `Int4WeightFakeQuantizer`
_MX_DTYPES = {"torch.float8_e4m3fn": "mxfp8", "torch.float4_e2m1fn_x2": "mxfp4"}


class _Foreign(Exception):
    pass


def is_qat_quantizer(module: object) -> bool:
    return derives_from(module, "FakeQuantizerBase")


def block_quantizers(module: Any) -> dict[str, nn.Module]:
    """Those of an MX or NVFP4 layer, which has no modules for them: its input's, then its weight's."""
    if not derives_from(module, "MXFakeQuantizedLinear", "NVFP4FakeQuantizedLinear"):
        return {}
    return {name: _BlockFakeQuantizer(getattr(module, name)) for name in ("activation_config", "weight_config")}


class _BlockFakeQuantizer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = copy.deepcopy(config)

    def forward(self, x: Tensor) -> Tensor:
        values: Tensor = self.packed(x).dequantize(x.dtype)
        return values.view(x.shape)

    def packed(self, x: Tensor) -> Any:
        # torchao is installed, since the model holds its layers.
        from torchao.prototype.mx_formats.mx_tensor import MXTensor
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        config, rows = self.config, x.reshape(-1, x.shape[-1]).contiguous()
        if derives_from(config, "MXFakeQuantizeConfig"):
            return MXTensor.to_mx(rows, config.dtype, config.block_size, config.scaling_mode)
        whole = per_tensor_amax_to_scale(rows.abs().max()) if config.use_per_tensor_scale else None
        return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=whole)


class _Rounding:
    """A fake quantizer, switched on. `scheme` is that of a weight: an activation's rows are tokens, not channels."""

    def __init__(self, module: Any) -> None:
        self.config = module.config
        self._module = module
        self.scheme = self._scheme()

    def _scheme(self) -> Scheme:
        raise NotImplementedError

    def parameters_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(x)[0]

    def _run(self, x: Tensor) -> tuple[Tensor, Any]:
        """Each call gets its own copy, since a call leaves its scales on the module."""
        twin = copy.copy(self._module)
        vars(twin).update({name: each.to(x.device) for name, each in vars(twin).items() if isinstance(each, Tensor)})
        return twin.forward(x.contiguous()), twin

    def _blocks(self, x: Tensor) -> Tensor:
        if self.scheme.granularity == "tensor":
            return x.reshape(1, 1, -1)
        size = self.scheme.group_size or x.shape[-1]
        return x.reshape(-1, x.shape[-1] // size, size)


class _Integer(_Rounding):
    def _scheme(self) -> Scheme:
        width = re.search(r"(u?int\d+)$", str(self.config.dtype).lower())
        if (dtype := DTYPES.get(f"q{width[1]}" if width else "")) is None:
            raise _Foreign(f"rounds to {self.config.dtype}")
        size = getattr(self.config.granularity, "group_size", None)
        if derives_from(self.config.granularity, "PerToken") and not self.config.is_dynamic:
            raise _Foreign("keeps a range for each token of the first batch that it saw")
        return Scheme(dtype, self.config.is_symmetric, "group" if size else "channel", size)

    def parameters_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        twin, dtype = self._run(x)[1], self.scheme.dtype
        scale, zero_point = (each.float().reshape(self._blocks(x).shape[:2]) for each in (twin.scale, twin.zero_point))
        if self.config.zero_point_domain.name == "FLOAT" and not derives_from(self.config.granularity, "PerToken"):
            zero_point = (dtype.qmin + dtype.qmax + 1) / 2 - zero_point / scale  # it held the middle code's value
        return scale, zero_point


class _Float8(_Rounding):
    def _scheme(self) -> Scheme:
        granularity = self.config.granularity
        if self.config.dtype != FP8.cast:
            raise _Foreign(f"rounds to {self.config.dtype}")
        if getattr(granularity, "dim", -1) != -1:
            raise _Foreign("has its scales along another axis than the last")
        return Scheme(FP8, True, "tensor" if derives_from(granularity, "PerTensor") else "channel")

    def parameters_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        peak = self._blocks(x).abs().amax(2).clamp(self.config.hp_value_lb or 0, self.config.hp_value_ub)
        return peak / FP8.qmax, torch.zeros_like(peak)


class _Int4(_Rounding):
    """Beside bfloat16 inputs a group's range need not hold zero. Beside fp8 inputs the weight is fp8 first."""

    def _scheme(self) -> Scheme:
        is_symmetric = self.config.activation_dtype != torch.bfloat16
        return Scheme(QINT4 if is_symmetric else DTYPES["quint4"], is_symmetric, "group", self.config.group_size)

    def parameters_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.scheme.symmetric:
            peak = self._blocks(Blocks(Scheme(FP8, True, "channel"), (-1,))(x)).abs().amax(2)
            return (peak / -QINT4.qmin).clamp_min(_SMALLEST_INT4_RANGE), torch.zeros_like(peak)
        low, high = self._blocks(x.float()).aminmax(dim=2)
        scale = (high - low).clamp_min(_SMALLEST_INT4_RANGE) / self.scheme.dtype.qmax
        return scale, -low / scale


class _Block(_Rounding):
    def _scheme(self) -> Scheme:
        name = "nvfp4"
        if derives_from(self.config, "MXFakeQuantizeConfig"):
            name = _MX_DTYPES.get(str(self.config.dtype), "")
        dtype: DType | None = DTYPES.get(name)
        if dtype is None or dtype.block is None:
            raise _Foreign(f"rounds to {self.config.dtype}")
        if getattr(self.config, "block_size", dtype.block.size) != dtype.block.size:
            raise _Foreign(f"has blocks of {self.config.block_size}, where {name} has {dtype.block.size}")
        return Scheme(dtype, True, "group", dtype.block.size)

    def parameters_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        packed = self._module.packed(x)
        scale = packed.get_hp_scales() if self.scheme.dtype.name == "nvfp4" else packed.scale
        scale = scale.float().reshape(self._blocks(x).shape[:2])
        return scale, torch.zeros_like(scale)


# By the class that defines `forward`, since a subclass that has its own may round in any way.
_KINDS: dict[str, type[_Rounding]] = {
    "IntxFakeQuantizer": _Integer,
    "Float8FakeQuantizer": _Float8,
    "Int4WeightFakeQuantizer": _Int4,
    _BlockFakeQuantizer.__name__: _Block,
}


def read_qat(module: Any, path: str) -> OwnQuantizer:
    twin, enabled = _switched_on(module), getattr(module, "enabled", True)
    config = getattr(twin, "config", None)
    if enabled and getattr(config, "range_learning", False) and twin.scale is None:
        raise QwidgetError(
            f"The quantizer {path} learns its range, and has none yet. "
            "Call torchao.quantization.qat.initialize_fake_quantizers(model, example_inputs) first."
        )
    try:
        owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        if owner.__name__ not in _KINDS or not owner.__module__.startswith(("torchao.", __name__)):
            raise _Foreign("has a forward pass of its own")
        rounding = _KINDS[owner.__name__](twin)
        scheme = rounding.scheme
        if "activation" in path.rpartition(".")[2] and scheme.group_size and not scheme.dtype.block:
            raise _Foreign("puts an activation in groups")
    except _Foreign as why:
        return OwnQuantizer(State.FOREIGN, why=str(why), frozen=twin) if enabled else OwnQuantizer(State.IDLE)
    described = f"{owner.__name__} {sorted(vars(config).items())}".encode()
    kept = [each.cpu().float().numpy().tobytes() for each in vars(twin).values() if isinstance(each, Tensor)]
    digest = hashlib.blake2b(described + b"".join(kept), digest_size=16).digest()
    borrowed = Borrowed(scheme.dtype, digest, rounding)
    return OwnQuantizer(State.ON if enabled else State.OFF, scheme.dtype, scheme=scheme, borrowed=borrowed)


def _switched_on(module: Any) -> Any:
    """A copy that holds its scales as plain tensors, and only where they outlast a call."""
    twin = copy.copy(module)
    vars(twin).update(enabled=True, _parameters={}, config=copy.deepcopy(getattr(module, "config", None)))
    if not derives_from(module, "IntxFakeQuantizer"):
        vars(twin).update(_parameters=copy.deepcopy(module._parameters))
        return twin
    for name in ("scale", "zero_point"):
        held = getattr(module, name)
        vars(twin)[name] = None if held is None or module.config.is_dynamic else held.detach().clone()
    vars(twin)["_initialized"] = True
    return twin


def with_scheme(site: Site, own: OwnQuantizer, weight: Tensor | None) -> Site:
    """The site of a QAT quantizer. A flip to another dtype keeps its groups, or its dynamic range."""
    scheme, borrowed = own.scheme, own.borrowed
    assert scheme is not None
    assert borrowed is not None
    assert site.given is not None
    by_row = scheme.granularity != "tensor"
    without_own = replace(site.given, quantizer=None)
    site = replace(site, symmetric=scheme.symmetric)
    if weight is None:
        return replace(site, dynamic="token" if by_row else "tensor")
    axis = 0 if weight.dim() > 1 else None
    site = replace(site, per_channel=by_row, axis=axis, group_size=None if scheme.dtype.block else scheme.group_size)
    plain = _plain(scheme, weight)
    return replace(site, given=without_own) if plain and torch.equal(plain(weight), borrowed(weight)) else site


def _plain(scheme: Scheme, weight: Tensor) -> Quantizer | None:
    """Our own quantizer for the scheme. Exports know it, so it stands in wherever it gives the same bits."""
    if weight.dim() != 2 or not scheme.dtype.is_integer or not scheme.symmetric:
        return None
    if scheme.group_size:
        return Blocks(scheme, (1,))
    low, high = (each.cpu().numpy() for each in weight.float().aminmax(dim=1))
    return Grid.from_range(scheme.dtype, low, high, symmetric=True, axis=0)
