import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.ao.quantization import MinMaxObserver

from qwidget import QwidgetError
from qwidget.numerics.dtypes import BF16, FP8, FP16, QINT4, QINT8, QINT16, QUINT8, parse_dtype
from qwidget.numerics.grid import Grid

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
grids = st.sampled_from([QINT4, QINT8, QUINT8, QINT16])


def bits(x):
    return x.view(torch.int32)


@quick
@given(grids, st.booleans(), st.integers(0, 1000), st.integers(-20, 20))
def test_per_tensor_has_the_bits_of_torch(dtype, symmetric, seed, exponent):
    x = torch.randn(500, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    grid = Grid.from_range(dtype, x.min() * 0.5, x.max() * 0.8, symmetric=symmetric)
    x = torch.cat([x, (torch.arange(-9, 9) + 0.5) * float(grid.scale)])  # ties
    expected = torch.fake_quantize_per_tensor_affine(x, float(grid.scale), int(grid.zero_point), dtype.qmin, dtype.qmax)
    assert torch.equal(bits(grid(x)), bits(expected))


@quick
@given(grids, st.booleans(), st.integers(0, 1000), st.integers(0, 2))
def test_per_channel_has_the_bits_of_torch(dtype, symmetric, seed, axis):
    x = torch.randn(5, 6, 7, generator=torch.Generator().manual_seed(seed))
    flat = x.movedim(axis, 0).flatten(1)
    grid = Grid.from_range(dtype, flat.amin(1), flat.amax(1) * 0.9, symmetric=symmetric, axis=axis)
    scale, zero_point = torch.tensor(grid.scale), torch.tensor(grid.zero_point, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, dtype.qmin, dtype.qmax)
    assert torch.equal(bits(grid(x)), bits(expected))


@quick
@given(st.floats(-100, 100, width=32), st.floats(0.125, 100, width=32), st.booleans())
def test_ranges_give_the_parameters_of_torchs_observer(low, width, symmetric):
    x = torch.tensor([low, low + width])
    scheme = torch.per_tensor_symmetric if symmetric else torch.per_tensor_affine
    observer = MinMaxObserver(torch.quint8, scheme)
    observer(x)
    grid = Grid.from_range(QUINT8, x.min(), x.max(), symmetric=symmetric)
    assert (float(grid.scale), int(grid.zero_point)) == tuple(each.item() for each in observer.calculate_qparams())


@pytest.mark.parametrize("dtype", [QINT8, FP8, FP16, BF16])
@pytest.mark.parametrize("part", ["both", "clip", "round"])
def test_infinities_and_nan_pass_through(dtype, part):
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0])
    torch.testing.assert_close(Grid.from_range(dtype, -1, 1, symmetric=True).only(part)(x), x, equal_nan=True)


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("part", ["both", "clip", "round"])
def test_a_finite_value_saturates(kind, symmetric, part):
    info = torch.finfo(kind)
    grid = Grid.from_range(QINT8, info.min, info.max, symmetric=symmetric).only(part)
    assert grid(torch.tensor([info.min, 0, info.max], dtype=kind)).isfinite().all()


def test_clip_and_round_are_the_two_halves():
    grid = Grid.from_range(QINT8, -127.5, 127.5, symmetric=True)
    x = torch.tensor([-300.2, 0.4, 300.2])
    assert grid.only("clip")(x).tolist() == pytest.approx([-128, 0.4, 127])
    assert grid.only("round")(x).tolist() == [-300, 0, 300]
    assert grid.clipped(torch.tensor([127.5, 127.6, -128.5, -128.6, torch.inf])).tolist() == [0, 1, 0, 1, 0]


def test_float_formats():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Grid.from_range(FP16, 0, 0, symmetric=True)(x * 1e5), (x * 1e5).half().float())
    assert torch.equal(Grid.from_range(BF16, 0, 0, symmetric=True)(x), x.bfloat16().float())
    fp8 = Grid.from_range(FP8, -1.75, 0.5, symmetric=False)
    assert float(fp8.scale) == 1.75 / 448
    assert torch.equal(fp8(x), (x * 256).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 256)


def test_an_all_zero_range_has_a_positive_scale():
    for symmetric in (True, False):
        grid = Grid.from_range(QINT8, np.zeros(2), np.zeros(2), symmetric=symmetric, axis=0)
        assert (grid.scale > 0).all()
        assert not grid(torch.zeros(2, 3)).any()


def test_dtype_spellings():
    assert [parse_dtype(each).name for each in ("int8", "FP16", torch.qint8, torch.bfloat16, " Int16")] == [
        *("qint8", "fp16", "qint8", "bf16", "qint16")
    ]
    with pytest.raises(QwidgetError, match="qint16"):
        parse_dtype("int17")


@pytest.mark.parametrize("part", ["both", "clip", "round"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_a_large_tensor_is_quantized_in_parts(axis, symmetric, part):
    x = torch.randn(7, 90, 900, generator=torch.Generator().manual_seed(0))
    x[5, 0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    high = np.linspace(1, 2, 1 if axis is None else x.shape[axis])
    grid = Grid.from_range(QINT8, np.squeeze(high * 0 - 1), np.squeeze(high), symmetric=symmetric, axis=axis)
    shape = [-1 if axis is not None and dim == axis % 3 else 1 for dim in range(3)]
    scale, zero_point = (torch.tensor(each).view(shape) for each in (grid.scale, grid.zero_point))
    first, last = (end - zero_point for end in (-128, 127))
    codes = (x * (1 / scale)).round()
    expected = {"both": codes.clamp(first, last) * scale, "clip": x.clamp(first * scale, last * scale)}
    expected = torch.where(x.isinf(), x, expected.get(part, codes * scale))
    torch.testing.assert_close(grid.only(part)(x), expected, rtol=0, atol=0, equal_nan=True)
