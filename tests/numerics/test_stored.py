import pickle

import pytest
import torch

from qwidget.errors import QwidgetError
from qwidget.numerics.blocks import Blocks
from qwidget.numerics.codes import Codes
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.scheme import Scheme
from qwidget.numerics.stored import Stored


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "symmetric", "size", "shape", "axes", "bits"),
    [
        ("qint4", True, 32, (8, 64), (1,), 4),
        ("quint4", False, 32, (3000, 96), (1,), 4),
        ("qint3", False, 16, (41, 6), (0,), 4.1),
        ("qint8", False, 8, (4, 3, 3, 3), (1, 2, 3), 8),
        ("quint16", False, 8, (4, 16), (1,), 32),
        ("fp8", True, 16, (8, 64), (1,), 8),
        ("nf4", True, 64, (5, 40), None, 4),
        ("mxfp4", True, 32, (8, 64), (1,), 4),
    ],
)
def test_stored_codes_do_what_the_quantizer_that_made_them_does(name, symmetric, size, shape, axes, bits):
    x = randn(*shape)
    limits = None if DTYPES[name].block else (-1.5, 1.5)
    blocks = Blocks(Scheme(DTYPES[name], symmetric, "group", size), axes, limits)
    stored = Stored.of(blocks.dtype, *blocks.encode(x), axes=axes, group_size=size)
    assert torch.equal(stored(x), blocks(x))
    assert torch.equal(stored.decode(stored.encode(x), x), blocks(x))
    assert torch.equal(stored.clipped(x), blocks.clipped(x))
    for part in ("clip", "round"):
        assert (stored.only(part)(x) - blocks.only(part)(x)).abs().gt(1e-4).float().mean() < 1e-3
    assert stored.codes.data.nbytes * 8 <= bits * x.numel()
    assert pickle.loads(pickle.dumps(stored)).key == stored.key != stored.only("clip").key


def test_unsorted_groups_negative_scales_and_fractional_zero_points():
    codes, groups = (randn(3, 6) * 3).round().clamp(-8, 7), torch.tensor([1, 0, 1, 1, 0, 0])
    scale, zero_point = randn(3, 2), randn(3, 2).flip(0)
    expected = (codes - zero_point[:, groups]) * scale[:, groups]
    stored = Stored.of(DTYPES["qint4"], codes, scale, zero_point, group_size=3, groups=groups)
    assert torch.equal(stored(torch.zeros(3, 6)), expected)
    assert not stored.clipped(expected).any()
    torch.testing.assert_close(stored.only("clip")(expected), expected)
    assert torch.equal(stored.for_rows(torch.tensor([2, 2]))(torch.zeros(2, 6)), expected[[2, 2]])


def test_tiles_with_short_edges_under_a_global_scale():
    codes, scale = randn(1000, 300).to(torch.float8_e4m3fn), randn(8, 3).abs()
    stored = Stored.of(DTYPES["fp8"], codes, scale, group_size=128, tile_rows=128, global_scale=4.0)
    expected = codes.float() * torch.kron(scale / 4, torch.ones(128, 128))[:1000, :300]
    assert torch.equal(stored(torch.zeros(1000, 300)), expected)


def test_a_codebook_whose_first_levels_go_unused():
    levels, positions = randn(16), torch.tensor([[3, 15, 4]], dtype=torch.uint8)
    assert torch.equal(Codes.of(positions, levels).values(), levels[positions.long()])


def test_the_key_follows_the_codes_and_outlives_them():
    one, other = (Stored.of(DTYPES["qint4"], torch.tensor([[1, n]]), torch.ones(1, 1)) for n in (2, 3))
    absent = Stored.absent(one.dtype, one.digest)
    assert absent.key == one.key != other.key
    with pytest.raises(QwidgetError, match="quantized="):
        absent(torch.ones(1, 2))
