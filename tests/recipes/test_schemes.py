"""Groups, dynamic ranges and block formats as choices: how they combine, what they cost, and where they travel."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError, Recipe


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(80, 48), nn.GELU(), nn.Linear(48, 8))


DATA = torch.randn(4, 5, 80, generator=torch.Generator().manual_seed(1))


def analyze(backend="symmetric", **options):
    return qwidget.analyze(mlp(), DATA, backend=backend, **options)


def row(analysis, name, stub):
    return analysis.sites().set_index(["op_name", "fake_stub_type"]).loc[name, stub]


def sqnr(x, y):
    return 10 * math.log10(x.double().square().sum() / (x.double() - y.double()).square().sum())


def test_sites_show_the_scheme():
    analysis = analyze()
    analysis.configure("0", group_size=32, dynamic="token")
    analysis.set_dtype("2", "mxfp4")
    weight, output = row(analysis, "0", "weight"), row(analysis, "0", "output")
    assert (weight.granularity, weight.group_size, weight.dynamic) == ("group", 32, False)
    peaks = torch.stack([part.abs().amax(1) for part in mlp()[0].weight.detach().split(32, 1)], 1)
    np.testing.assert_array_equal(weight.scale, peaks / 127.5)
    assert (output.granularity, output.dynamic, pd.isna(output.group_size), pd.isna(output.scale)) == (
        "token",
        *[True] * 3,
    )
    assert tuple(row(analysis, "2", "output")[["granularity", "group_size", "dynamic"]]) == ("group", 32, True)
    assert row(analysis, "2", "weight").scale.shape == (8, 2)
    assert row(analysis, "input.input", "output").granularity == "tensor"


@pytest.mark.parametrize(
    ("choices", "bits_per_row"),
    [
        ({"dtype": "qint3"}, 80 * 3),
        ({"dtype": "qint4", "group_size": 32}, 80 * 4 + 3 * 16),
        ({"dtype": "quint4", "group_size": 16, "symmetric": False}, 80 * 4 + 5 * 20),
        ({"dtype": "fp8", "group_size": 128, "symmetric": False}, 80 * 8 + 16),
        ({"dtype": "mxfp8"}, 80 * 8 + 3 * 8),
        ({"dtype": "nvfp4"}, 80 * 4 + 5 * 8),
        ({"dtype": "nf4"}, 80 * 4 + 2 * 32),
    ],
)
def test_the_scales_of_groups_and_blocks_are_counted(choices, bits_per_row):
    analysis = analyze("weight_only")
    analysis.configure("0", **choices)
    assert analysis.cost()["weight_bytes"] == 48 * bits_per_row / 8 + 8 * 48
    assert analysis.cost()["bits"] == 8 * analysis.cost()["weight_bytes"]


def test_an_activations_blocks_are_counted_per_sample_and_its_tokens_are_not():
    analysis = analyze()
    before = analysis.cost()["bits"]
    analysis.configure("1", dynamic="token")
    assert analysis.cost()["bits"] == before
    analysis.set_dtype("1", "mxfp8")
    assert analysis.cost()["bits"] == before + 5 * 2 * 8


@pytest.mark.parametrize("static", [{"dynamic": False}, {"range": 3}, {"scale": 0.1}, {"observer": "mse"}])
@pytest.mark.parametrize("backend", ["matmul", "w8a8"])
def test_a_range_makes_a_site_static_again(backend, static):
    analysis, plain = analyze(backend), analyze("matmul")
    analysis.configure("0", dynamic="tensor")
    assert "depend on the batching" in analysis.summary()
    for each in (analysis, plain):
        each.configure("0", **static)
    assert row(analysis, "0", "input").scale == row(plain, "0", "input").scale
    assert "batching" not in analysis.summary()
    analysis.configure("0", dynamic="token")
    assert row(analysis, "0", "input").dynamic


def test_groups_give_way_and_come_back():
    analysis = analyze(Backend.preset("w4a16", group_size=128))
    for choices, granularity in [
        ({"group_size": False}, "channel"),
        ({"group_size": 16}, "group"),
        ({"range": 0.1}, "tensor"),
        ({"observer": "minmax"}, "group"),
        ({"per_channel": False}, "tensor"),
        ({"per_channel": True}, "channel"),
        ({"scale": 0.01}, "tensor"),
        ({"group_size": 128}, "group"),
    ]:
        analysis.configure("0", **choices)
        assert row(analysis, "0", "weight").granularity == granularity, choices
    analysis.configure("0", range=0.05, group_size=16)
    assert row(analysis, "0", "weight").scale.max() == pytest.approx(0.05 / 7.5)


def test_a_group_size_outlasts_a_flip_to_a_block_format():
    analysis = analyze("weight_only")
    analysis.configure("0", dtype="qint4", group_size=8)
    analysis.set_dtype("0", "nf4")
    assert row(analysis, "0", "weight").group_size == 64
    analysis.set_dtype("0", "qint4")
    assert row(analysis, "0", "weight").group_size == 8


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"stub": "output", "group_size": 32}, "group_size is for weights, so the output of 0"),
        ({"op": "1", "group_size": 32}, "group_size is for weights"),
        ({"stub": "weight", "dynamic": "token"}, "dynamic is for activations"),
        ({"stub": "output", "dtype": "nf4"}, "nf4 is a format for weights, so the output of 0"),
        ({"op": "*", "dtype": "nf4"}, "nf4 is a format for weights"),
        *(({"group_size": size}, "group_size is a positive") for size in (0, -32, 2.5, True, "32", math.inf)),
        *(({"dynamic": kind}, "dynamic is 'token', 'tensor'") for kind in (True, "channel", 1)),
        ({"dynamic": "token", "range": 2}, "goes with no range"),
        ({"group_size": 8, "per_channel": False}, "goes with no scale or per_channel"),
        ({"dtype": "mxfp4", "group_size": 16}, "mxfp4, which sets the scale of each block of 32"),
        ({"dtype": "mxfp8", "range": 2}, "takes no range"),
        ({"dtype": "nvfp4", "dynamic": False}, "takes no dynamic"),
        *(({"dtype": name}, "qint2 to qint16") for name in ("qint1", "qint17", "mxfp6")),
    ],
)
def test_a_senseless_choice_is_refused_by_name(choices, cause):
    analysis = analyze()
    with pytest.raises(QwidgetError, match=cause):
        analysis.configure(**{"op": "0", **choices})
    assert analysis.recipe == Recipe()


def test_every_format_is_a_variant_of_the_sweep():
    data = DATA.flatten(0, 1)  # so few outputs to a sample that each has a probe
    analysis = qwidget.analyze(mlp(), data)
    names = ["qint5", "mxfp8", "mxfp4", "nvfp4", "nf4"]
    exact, estimated = (
        analysis.sensitivity(variants=names, method=method).set_index(["op_name", "fake_stub_type"]).sort_index()
        for method in ("exact", "estimate")
    )
    assert exact.nf4_SQNR.isna().tolist() == [stub != "weight" for _, stub in exact.index]
    analysis.set_dtype("*", "fp32")
    for name in names:
        np.testing.assert_allclose(estimated[f"{name}_SQNR"], exact[f"{name}_SQNR"], atol=0.5)
        analysis.set_dtype("0", name, stub="weight")
        with torch.no_grad():
            real = sqnr(mlp()(data), analysis.quantized_model()(data))
        assert exact.loc[("0", "weight"), f"{name}_SQNR"] == pytest.approx(real)


def test_per_layer_error_names_a_dynamic_sites_dtype():
    analysis = analyze()
    analysis.configure("1", dynamic="token")
    layers = analysis.compare_per_layer().set_index("op_name")
    assert layers.dtype["1"] == "qint8"
    assert math.isnan(layers.qscale["1"])


CHOICES = [
    *({"dtype": name} for name in ("qint3", "qint8", "fp8", "mxfp4", "nvfp4", "fp32")),
    *({"group_size": size} for size in (False, 16, 128)),
    *({"dynamic": kind} for kind in (False, "token", "tensor")),
    *({"per_channel": flag} for flag in (True, False)),
    *({"range": 0.5}, {"scale": 0.02}, {"observer": "mse"}, {"symmetric": False}, {"range": 0.1, "group_size": 128}),
]
BACKENDS = ["matmul", "w8a8", "w4a16", Backend.preset("matmul", weights="mxfp4", activations="nvfp4", group_size=16)]
ANALYSES = {}


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.sampled_from(BACKENDS),
    st.lists(st.tuples(st.sampled_from(["weight", "input"]), st.sampled_from(CHOICES)), max_size=6),
)
def test_json_and_python_repeat_any_choices(backend, steps):
    if backend not in ANALYSES:
        ANALYSES[backend] = analyze(backend), analyze(backend)
    analysis, again = ANALYSES[backend]
    for each in (analysis, again):
        each.reset()
    for stub, choices in steps:
        before = analysis.recipe
        try:
            analysis.configure("0", stub=stub, **choices)
        except QwidgetError:
            assert analysis.recipe == before
    recipe = analysis.recipe
    assert analysis._plan.with_recipe(Recipe.from_json(recipe.to_json())).setting.key == analysis._plan.setting.key
    exec(recipe.to_python(), {"analysis": again})
    assert again.recipe == recipe
    assert again._plan.setting.key == analysis._plan.setting.key


@pytest.mark.parametrize("name", ["w8a8", "w4a16", "fp8_dynamic"])
def test_a_users_backend_keeps_its_meaning_under_a_presets_name(name):
    own = Backend(name, per_channel=False)
    old = {"format": "qwidget-recipe", "version": 1, "backend": {"name": name, "per_channel": False}}
    assert Recipe.from_json(json.dumps(old)).backend == own
    for backend in (own, Backend(name), Backend(name, group_size=8), Backend.preset(name, weights="qint3")):
        assert Recipe.from_json(Recipe(backend).to_json()).backend == backend
        spelled = Recipe(backend).to_python().partition("backend=")[2].rpartition(", observer")[0]
        assert eval(spelled, {"qwidget": qwidget}) == backend


def test_a_saved_analysis_shows_every_step_without_its_model(tmp_path):
    analysis = analyze(Backend.preset("w8a8", group_size=32, symmetric_weights=False))
    tables = []
    for choices in ({"dtype": "nvfp4"}, {"dtype": "quint3", "group_size": 7}, {"dtype": "mxfp8"}):
        analysis.configure("0", **choices)
        tables.append((analysis.sites(), analysis.error(), analysis.cost().to_frame(), analysis.sensitivity()))
    analysis.save(tmp_path / "a")
    for opened in (qwidget.load(tmp_path / "a"), qwidget.load(tmp_path / "a", mlp(), DATA)):
        for expected in reversed(tables):
            found = opened.sites(), opened.error(), opened.cost().to_frame(), opened.sensitivity()
            for pair in zip(found, expected, strict=True):
                pd.testing.assert_frame_equal(*pair)
            opened.undo()


def test_keys_are_part_of_the_file_format():
    analysis = analyze(Backend.preset("w4a16", group_size=128))
    assert f"{analysis._plan.setting.key:032x}" == "35a9cf3b917f22316f1f701fadb5a4be"


class Product(nn.Module):
    def __init__(self, shape, multiply):
        super().__init__()
        self.w = nn.Parameter(torch.randn(shape) * torch.logspace(-2, 1, math.prod(shape)).view(shape))
        self.multiply = multiply

    def forward(self, x):
        return self.multiply(x, self.w)


@pytest.mark.parametrize(
    ("shape", "multiply", "summed"),
    [
        ((4, 16, 8), lambda x, w: torch.einsum("btd,ndh->btnh", x, w), (1,)),
        ((16, 4, 8), lambda x, w: torch.einsum("...d,dnh->...nh", x, w), (0,)),
        ((3, 5, 6, 16), lambda x, w: torch.einsum("nhtd,btd->bnh", w, x), (2, 3)),
        ((4, 16, 8), lambda x, w: x[:, None] @ w, (1,)),
        ((4, 8, 16), lambda x, w: w @ x[:, None].mT, (2,)),
    ],
)
def test_each_output_channel_has_a_scale_over_however_many_axes(shape, multiply, summed):
    torch.manual_seed(0)
    model, x = Product(shape, multiply), torch.randn(2, 6, 16)
    analysis = qwidget.analyze(model, x, backend="weight_only")
    scale = model.w.detach().abs().amax(summed, keepdim=True) / 127.5
    np.testing.assert_array_equal(analysis.sites().scale[0].ravel(), scale.ravel())
    by_hand = (model.w.detach() * (1 / scale)).round().clamp(-128, 127) * scale
    assert torch.equal(analysis.quantized_model()(x), multiply(x, by_hand))
    analysis.configure("*", stub="weight", scale=0.5)
    assert analysis.sites().scale[0] == 0.5


def test_a_group_size_from_the_table_can_be_given_back():
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 8)), torch.randn(4, 64))
    analysis.configure("0", group_size=4)
    analysis.configure("1", group_size=analysis.sites().group_size.max())
    assert analysis.recipe.to_json().count('"group_size": 4}') == 2
