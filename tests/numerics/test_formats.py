"""Each format against its maker's own code, through the public interface where a layer can show it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Float8Tensor, Int8Tensor, IntxWeightOnlyConfig, PerGroup, PerRow, PerTensor, quantize_
from torchao.quantization.quant_primitives import MappingType

import qwidget
from qwidget.numerics.blocks import Blocks, from_rows, to_rows
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.scheme import Scheme
from tests.references import BLOCK_SIZES, block_format, padded

PRECISIONS = [torch.float32, torch.bfloat16]


def awkward(rows=12, width=192, dtype=torch.float32):
    """Rows of very different sizes, with an outlier, a row of zeros and a block of zeros."""
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 2, rows)[:, None]
    x[1], x[2, :64], x[3, 5] = 0, 0, 70
    return x.to(dtype)


def quantized_weight(weight, **choices):
    layer = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.weight.data = weight
    eye = torch.eye(weight.shape[1], dtype=weight.dtype)
    analysis = qwidget.analyze(nn.Sequential(layer), eye, backend="weight_only")
    analysis.configure("0", **choices)
    return analysis.quantized_model()(eye).T


class Copy(nn.Module):
    def forward(self, x):
        return x.clone()


def quantized_activation(x, **choices):
    analysis = qwidget.analyze(Copy(), x)
    analysis.configure("input.x", **choices)
    return analysis.quantized_model()(x)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("width", [192, 75])
@pytest.mark.parametrize("name", BLOCK_SIZES)
def test_a_block_format_has_its_makers_bits(name, width, precision):
    x = awkward(width=width, dtype=precision)
    assert torch.equal(quantized_weight(x, dtype=name), block_format(name, x))
    if name != "nf4":
        assert torch.equal(quantized_activation(x, dtype=name), block_format(name, x))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_ties_go_to_the_even_element(name):
    x = torch.arange(-512, 512).view(32, 32).T.contiguous() / 64
    x[:, 0] = x[:, 16] = 7
    assert torch.equal(quantized_activation(x, dtype=name), block_format(name, x))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "width"), [(2, 192), (3, 75), (4, 192), (4, 75), (8, 192)])
def test_groups_have_torchaos_bits(bits, width, symmetric, precision):
    def reference(x):
        layer = nn.Linear(*x.shape[::-1], bias=False, dtype=x.dtype)
        layer.weight.data = x
        mapping = MappingType.SYMMETRIC if symmetric else MappingType.ASYMMETRIC
        quantize_(layer, IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), PerGroup(32), mapping))
        return layer.weight.dequantize()

    x = awkward(width=width, dtype=precision)
    found = quantized_weight(x, dtype=f"qint{bits}", group_size=32, symmetric=symmetric)
    assert torch.equal(found, padded(reference, x, 32))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("dynamic", "granularity"), [("token", PerRow()), ("tensor", PerTensor())])
def test_dynamic_ranges_have_torchaos_bits(dynamic, granularity, precision):
    x = awkward(dtype=precision).view(3, 4, -1)
    assert torch.equal(quantized_activation(x, dynamic=dynamic), Int8Tensor.from_hp(x, granularity).dequantize())
    fp8 = Float8Tensor.from_hp(x, granularity=granularity).dequantize().nan_to_num()  # it divides a zero row by zero
    assert torch.equal(quantized_activation(x, dtype="fp8", dynamic=dynamic), fp8)


@pytest.mark.parametrize("x", [awkward(), awkward().abs() + 1, awkward() * 1e-9, torch.zeros(2, 3)])
def test_a_dynamic_affine_tensor_is_onnxs_operator(x):
    from onnx.reference.ops.op_dynamic_quantize_linear import DynamicQuantizeLinear

    codes, scale, zero_point = DynamicQuantizeLinear._run(None, x.numpy())
    expected = (torch.from_numpy(codes).float() - float(zero_point)) * float(scale)
    assert torch.equal(quantized_activation(x, dtype="quint8", symmetric=False, dynamic="tensor"), expected)


@pytest.mark.parametrize("bits", range(2, 17))
@pytest.mark.parametrize("signed", [True, False])
def test_every_width_has_torchs_bits(bits, signed):
    x = awkward()[4:7]
    analysis = qwidget.analyze(Copy(), x)
    analysis.configure("input.x", dtype=f"{'' if signed else 'u'}int{bits}", symmetric=signed)
    (site,) = analysis.sites().itertuples()
    first = -(2 ** (bits - 1)) if signed else 0
    expected = torch.fake_quantize_per_tensor_affine(x, site.scale, site.zero_point, first, first + 2**bits - 1)
    span = 2 * x.abs().max() if signed else x.max() - x.min()
    assert site.scale == pytest.approx(span.item() / (2**bits - 1))
    assert torch.equal(analysis.quantized_model()(x), expected)


def blocks(name, symmetric=True, size=32, axes=(-1,)):
    dtype = DTYPES[name]
    return Blocks(Scheme(dtype, symmetric, "group", dtype.block.size if dtype.block else size), axes, tensor_peak=300)


KINDS = [*map(blocks, [*BLOCK_SIZES, "qint4", "fp8"]), blocks("quint3", symmetric=False)]


@pytest.mark.parametrize("quantizer", KINDS, ids=lambda each: each.dtype.name)
@pytest.mark.parametrize("part", ["both", "clip", "round"])
def test_infinities_pass_through_and_set_no_scale(quantizer, part):
    x, quantizer = awkward(), quantizer.only(part)
    x[5, 3] = x[6, 40] = x[7, 100] = 0
    expected = quantizer(x)
    for each in (x, expected):
        each[5, 3], each[6, 40], each[7, 100] = math.inf, -math.inf, math.nan
    torch.testing.assert_close(quantizer(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("quantizer", KINDS, ids=lambda each: each.dtype.name)
@pytest.mark.parametrize("precision", [*PRECISIONS, torch.float16, torch.float64])
def test_finite_values_stay_finite(quantizer, precision):
    info = torch.finfo(torch.float32 if precision == torch.float64 else precision)
    x = torch.tensor([[info.min, 1, info.max], [info.tiny, 0, -info.tiny], [0, 0, 0]], dtype=precision)
    for part in ("both", "clip", "round"):
        assert quantizer.only(part)(x).isfinite().all()
    assert quantizer(x[:0]).shape == (0, 3)
    assert quantizer(x[0, 1]).shape == ()


@pytest.mark.parametrize("quantizer", KINDS, ids=lambda each: each.dtype.name)
def test_codes_and_scales_give_the_values_back(quantizer):
    x = awkward(width=75)
    codes, *parameters = quantizer.encode(x)
    scale, zero_point = (each.repeat_interleave(quantizer.scheme.group_size, 1)[:, :75] for each in parameters)
    assert torch.equal((codes - zero_point) * scale, quantizer(x))
    assert quantizer.dtype.qmin <= codes.min() < codes.max() <= quantizer.dtype.qmax


def test_mx_clips_a_peak_just_below_a_power_of_two():
    x, mx = torch.tensor([[7.9, 1.2, -6.9]]), blocks("mxfp4")
    assert mx.only("clip")(x).tolist() == [[6, x[0, 1], -6]]
    assert mx.only("round")(x).tolist() == [[8, 1, -6]]
    assert mx.clipped(x).tolist() == [[True, False, False]]
    assert not blocks("qint4").clipped(awkward()).any()


def test_the_memory_layout_is_kept():
    x = torch.randn(2, 40, 3, 5).contiguous(memory_format=torch.channels_last)
    assert blocks("mxfp4", axes=(1,))(x).stride() == x.stride()
    assert torch.equal(from_rows(to_rows(x, (0, 2)), (0, 2), x.shape), x)


def test_blocks_run_along_a_convs_channels_and_its_flattened_inputs():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(40, 48, 3), nn.GELU(), nn.ConvTranspose2d(48, 6, 2))
    x = torch.randn(2, 40, 5, 5)
    analysis = qwidget.analyze(model, x)
    analysis.set_dtype("*", "mxfp4")

    def activation(x):
        return block_format("mxfp4", x.movedim(1, -1).contiguous()).movedim(-1, 1).contiguous()

    def weight(w):
        return block_format("mxfp4", w.detach().flatten(1)).view(w.shape)

    y = activation(F.gelu(activation(F.conv2d(activation(x), weight(model[0].weight), model[0].bias))))
    transposed = weight(model[2].weight.transpose(0, 1).contiguous()).transpose(0, 1).contiguous()
    assert torch.equal(analysis.quantized_model()(x), activation(F.conv_transpose2d(y, transposed, model[2].bias)))


def test_nvfp4_takes_an_activations_tensor_scale_from_calibration():
    x = awkward()
    analysis = qwidget.analyze(Copy(), x, calibration=x / 4)
    analysis.set_dtype("input.x", "nvfp4")
    expected = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().max() / 4 / (448 * 6)).dequantize(x.dtype)
    assert torch.equal(analysis.quantized_model()(x), expected)
    assert analysis.local_error().clipped_share[0] > 0
