"""Models as people bring them."""

import copy
import dataclasses
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget import QwidgetError
from tests import zoo
from tests.zoo import Wired


def sweep(model, data, **options):
    return qwidget.analyze(model, data, **options).sensitivity(variants=["qint16"])


def names(case, stub=None, **options):
    sites = qwidget.analyze(*zoo.build(case), **options).sites()
    return list(sites.op_name if stub is None else sites.op_name[sites.fake_stub_type == stub])


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), zoo.trained_norm(8, nn.BatchNorm1d), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))


def test_names():
    assert names("in_place", "output") == ["input.x", "a", "add", "mul", "b"]
    assert names("reuses_a_module", "output") == ["input.x", "a", "mul", "a(1)"]
    assert names("computes_its_weights") == ["input.x", "a", "a", "b", "b"]
    assert names("embeds_tokens", "weight") == ["words", "places", "a"]
    assert names("embeds_tokens", "output") == ["words", "places", "add(1)", "a", "mul"]
    assert names("lstm", "weight")[:2] == ["rnn.weight_ih_l0", "rnn.weight_hh_l0"]
    assert names("self_attention", "weight") == ["attention.linear", "attention.linear(1)"]
    assert names("masks_with_infinity", "input", backend="matmul") == [
        "a",
        *(f"matmul{n}.{i}" for n in ("", "(1)") for i in "01"),
    ]


@pytest.mark.parametrize(
    ("case", "twin"),
    [
        ("in_place", lambda m, x: m.b(F.relu((m.a(x) + x) * 3))),
        ("write_through_view", lambda m, x: m.b(m.a(x) * 3)),
        ("changes_its_input", lambda m, x: m.a(x * 2 - 1)),
        ("out_argument", lambda m, x: m.b(m.a(x) + x)),
    ],
)
def test_in_place_ops_give_what_their_twins_give(case, twin):
    model, data = zoo.build(case)
    pd.testing.assert_frame_equal(sweep(model, data), sweep(Wired(twin, a=model.a, b=model.b), data))


def test_weights_are_quantized_along_their_output_channels():
    def channels(case):
        sites = qwidget.analyze(*zoo.build(case)).sites().query("fake_stub_type == 'weight'")
        return [len(scale) for scale in sites.scale]

    assert channels("convolutions") == [8, 3]
    assert channels("multiplies_parameters") == [3, 5]
    assert channels("lstm") == [16] * 8 + [2]


@pytest.mark.parametrize("case", ["convolutions", "linear_with_norm"])
def test_folding_keeps_the_function(case):
    analysis = qwidget.analyze(*zoo.build(case))
    assert any("norm" in fused for fused in analysis.sites().fused)
    analysis.set_dtype("*", "qint16")
    assert analysis.error().SQNR["0"] > 70


def test_a_norm_stays_apart_when_something_else_reads_the_conv():
    assert names("norm_that_cannot_fold", "output") == ["input.x", "conv", "norm", "add"]


@pytest.mark.parametrize("case", ["reuses_a_module", "ties_a_transpose"])
def test_a_tied_weight_flips_as_one(case):
    analysis = qwidget.analyze(*zoo.build(case))
    analysis.set_dtype("a", "qint16")
    sites = analysis.sites()
    assert list(sites.dtype[sites.fake_stub_type == "weight"]) == ["qint16"] * 2
    assert sites.dtype.iloc[-1] == "qint8"
    assert analysis.cost().weight_bytes == 36 * 2


def test_nested_outputs_are_named():
    class Cache:
        def __init__(self, keys):
            self.keys, self.length, self.me = [keys], 3, self

    @dataclasses.dataclass(frozen=True)
    class Result:
        cache: Cache
        logits: torch.Tensor
        extra: tuple
        loss: None = None

    def run(m, x):
        y = m.a(x)
        return Result(Cache(y * 2), y, (7, {"ids": y.argmax(1), "top": y.max(1)}))

    analysis = qwidget.analyze(Wired(run, **zoo.linears()), zoo.rows())
    table = analysis.error()
    assert list(table.index) == ["logits", "extra.1.ids", "extra.1.top.values", "extra.1.top.indices", "cache.keys.0"]
    assert list(table.mismatch.notna()) == list(table.L1.isna()) == [False, True, False, True, False]
    assert isinstance(analysis.quantized_model()(zoo.rows()).cache, Cache)


def test_a_training_model_is_analysed_in_eval_mode_and_handed_back():
    model, x = mlp(), zoo.rows(1)
    model[3].eval()
    model[0].weight.grad = gradient = torch.ones(8, 6)
    handle = model[0].register_forward_hook(lambda *_: None)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    analysis = qwidget.analyze(model, torch.utils.data.DataLoader(x, shuffle=True))
    analysis.sensitivity(method="estimate")
    analysis.quantized_model()(x)
    assert [module.training for module in model] == [True, True, True, False, True]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model[0].weight.grad is gradient
    assert model[4].weight.grad is None
    assert list(model[0]._forward_hooks) == [handle.id]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    pd.testing.assert_frame_equal(analysis.error(), qwidget.analyze(model.eval(), x).error())


def locked(model):
    model.lock = threading.Lock()
    return model


def compiled_part(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager"), compiled_part, locked]
)
def test_wrapped_models_are_the_plain_model(wrap):
    x = zoo.rows()
    pd.testing.assert_frame_equal(sweep(wrap(mlp()), x), sweep(mlp(), x))


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_context_changes_nothing(context):
    x = zoo.rows()
    expected = qwidget.analyze(mlp(), x).sensitivity(method="estimate")
    with context():
        found = qwidget.analyze(mlp(), x.clone()).sensitivity(method="estimate")
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_scales_of_other_float_types_are_float32(dtype):
    model = nn.Linear(6, 4).to(dtype)
    nn.init.normal_(model.weight, std=0.02)
    analysis = qwidget.analyze(model, zoo.rows().to(dtype))
    np.testing.assert_array_equal(analysis.sites().scale[1], model.weight.detach().abs().amax(1).float() / 127.5)
    assert analysis.sensitivity(method="auto").current_SQNR.between(30, 90).all()


@pytest.mark.parametrize("value", [0.0, 2.5, -1e-9])
def test_constant_tensors_are_within_half_a_step(value):
    analysis = qwidget.analyze(Wired(lambda m, x: x * 0 + value), zoo.rows())
    assert analysis.error().ATOL["0"] <= analysis.sites().scale.iloc[-1] * 0.5001


def test_what_cannot_be_seen_is_named():
    for case, name in [
        ("has_a_scripted_part", "scripted"),
        ("calls_a_custom_op", "cube"),
        ("goes_through_numpy", "(model)"),
    ]:
        analysis = qwidget.analyze(*zoo.build(case))
        assert name in list(analysis.coverage().op_name)
        assert name in repr(analysis)
        assert {"a", "b"} <= set(analysis.sites().op_name)


def test_a_branch_that_quantization_flips_is_really_taken():
    model = Wired(lambda m, x: x * 2 if x[0, 0] > 0 else x * -3)
    x = torch.tensor([[0.001, 1.0]])
    analysis = qwidget.analyze(model, x, calibration=[x, -x])
    assert list(analysis.sites().op_name) == ["input.x", "mul", "mul(1)"]
    assert analysis.error().ATOL["0"] == pytest.approx(5, abs=0.05)
    assert "Fallback" in repr(analysis)


def test_an_op_that_calibration_never_reached_is_reported():
    model = Wired(lambda m, x: x * 2 if x.sum() > 0 else x.exp())
    analysis = qwidget.analyze(model, -torch.ones(2, 2), calibration=torch.ones(2, 2))
    assert "no calibration batch" in analysis.coverage().set_index("op_name").reason["exp"]


def test_a_replay_that_disagrees_is_not_trusted():
    def run(m, x):
        y = m.a(x)
        worker = threading.Thread(target=y.mul_, args=(5,))  # no tracer sees another thread
        worker.start()
        worker.join()
        return m.b(y)

    model, x = Wired(run, **zoo.linears()).requires_grad_(False), zoo.rows()
    analysis = qwidget.analyze(model, x)
    assert analysis.error().L1["0"] == pytest.approx((analysis.quantized_model()(x) - model(x)).abs().mean().item())
    assert "disagreed" in repr(analysis)


def test_a_random_model_repeats_its_draws():
    model = Wired(lambda m, x: F.dropout(m.a(x) + np.random.rand(), 0.5, training=True), **zoo.linears())
    analysis = qwidget.analyze(model, [zoo.rows(), zoo.rows()])
    assert analysis.error().SQNR["0"] > 30
    assert "random" in repr(analysis)


def test_a_model_with_a_generator_of_its_own_gets_a_warning():
    generator = torch.Generator()
    analysis = qwidget.analyze(Wired(lambda m, x: x + torch.rand(6, generator=generator)), zoo.rows())
    with pytest.warns(UserWarning, match="differently from run to run"):
        analysis.error()


def test_a_model_that_quantization_breaks_gives_empty_cells_on_top():
    model = Wired(lambda m, x: x[(x > 0) & (x < 0.5)].max() * 2)
    analysis = qwidget.analyze(model, torch.tensor([[0.001, 1.0]]))
    table = analysis.sensitivity(variants=["qint16"])
    assert table.op_name[0] == "input.x"
    assert np.isnan(table.current_L1[0])
    assert table.qint16_L1[0] < 1e-4
    assert "the model fails" in repr(analysis)


@pytest.mark.parametrize("case", ["in_place", "goes_through_numpy", "has_a_scripted_part"])
def test_later_training_changes_no_number(case):
    model, data = zoo.build(case)
    expected, analysis = sweep(model, data), qwidget.analyze(model, data)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    model.b.weight = nn.Parameter(torch.ones(6, 6))
    nn.init.zeros_(model.a.bias)
    pd.testing.assert_frame_equal(analysis.sensitivity(variants=["qint16"]), expected)
    assert model.b.weight.eq(1).all()
    assert "have changed" in repr(analysis)


def test_expand_opens_layer_norm_and_attention():
    def run(m, x):
        y = m.norm(x)[:, None]
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)

    model, x = Wired(run, norm=nn.LayerNorm(6)), zoo.sequences()
    analysis = qwidget.analyze(model, x, expand=["layer_norm", "attention"])
    steps = ["mean", "sub", "mul", "mean(1)", "rsqrt", "mul(1)", "mul(2)", "add"]
    attention = ["matmul", "mul", "where", "softmax", "matmul(1)"]
    assert list(analysis.sites().op_name) == ["input.x", *(f"norm.{step}" for step in steps), *attention]
    analysis.set_dtype("*", "fp32")
    torch.testing.assert_close(analysis.quantized_model()(x), model(x))


def test_freeze_indices_keeps_the_float_order():
    x = torch.tensor([[1.0, 1.001, 0.0, 9.0]])
    model = Wired(lambda m, x: torch.tensor([10.0, 20.0, 30.0, 40.0])[x.sort(stable=True).indices] * x[:, 3])
    analysis = qwidget.analyze(model, x.flip(1).roll(-1, 1))

    def error(**options):
        return analysis.sensitivity("input", variants=["cumulative"], **options).iloc[0]

    assert error().current_ATOL > 50
    assert error(freeze_indices=True).current_ATOL == error(freeze_indices=True).cumulative_ATOL < 2


def test_unusable_models_are_refused():
    converted = torch.ao.quantization.quantize_dynamic(mlp().eval())
    by_hand, stacked = mlp(), mlp()
    by_hand.register_buffer("weight_int8", torch.ones(2, 2, dtype=torch.int8))
    stacked.down_proj = nn.Parameter(torch.ones(2, 2, 2).to(torch.float8_e4m3fn), requires_grad=False)
    for model, message in [
        (converted, "already converted"),
        (by_hand, "already quantized"),
        (stacked, "already quantized"),
        (Wired(lambda m, x: x.argmax(1)), "no float tensor"),
        (nn.LazyLinear(2), "no values yet"),
        (F.relu, "nn.Module"),
    ]:
        with pytest.raises(QwidgetError, match=message):
            qwidget.analyze(model, zoo.rows())
