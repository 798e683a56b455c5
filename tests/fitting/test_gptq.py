"""GPTQ at scale: few kernels, bounded memory, and layers that it has to pass over."""

import copy
from collections import Counter

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qwidget
from qwidget import Backend, QwidgetError
from qwidget.jobs import finish
from qwidget.numerics.dtypes import QINT4
from qwidget.numerics.gptq import Problem, gptq_codes
from qwidget.recipes.edit import Edit
from tests.cures.advice_models import Net
from tests.cures.test_repairs_by_hand import INT4, assert_same_model, correlated, gptq_by_hand, nearest
from tests.export.running import sqnr
from tests.fitting.test_folds import BATCH, language_model


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += not func.is_view
        return func(*args, **kwargs or {})


def test_a_llama_takes_few_kernels_for_each_input_column():
    model = language_model("llama", num_hidden_layers=8, hidden_size=128, intermediate_size=256, head_dim=32)
    analysis = qwidget.analyze(model, BATCH, backend=Backend.preset("w4a16", group_size=32))
    with Kernels() as kernels:
        analysis.configure("*", rounding="gptq")
    columns = sum(layer.in_features for layer in model.model.modules() if isinstance(layer, nn.Linear))
    assert (analysis.sites().repairs == "gptq").sum() == 56
    assert kernels.counts.total() <= 1.5 * columns


def test_a_layers_codes_do_not_depend_on_the_layers_that_are_rounded_with_it():
    def step(net, x):
        return net.d(net.c(net.a(x) * net.b(x)))

    torch.manual_seed(0)
    model, x = Net(step, **{name: nn.Linear(100, 100) for name in "abcd"}), correlated(64, 100)
    together, apart = (qwidget.analyze(model, x, backend=INT4) for _ in range(2))
    together.configure("*", rounding="gptq", symmetric=False, stub="weight")
    for name in "abcd":
        apart.configure(name, rounding="gptq", symmetric=False, stub="weight")
    assert torch.equal(together.quantized_model()(x), apart.quantized_model()(x))


@pytest.mark.parametrize("corner", [3.0, torch.inf, torch.nan])
def test_a_hessian_that_is_not_definite_still_gives_codes_near_the_weights(corner):
    weight, hessian = torch.randn(1, 5, 6, generator=torch.Generator().manual_seed(0)), torch.eye(6)[None]
    hessian[0, 0, 1] = hessian[0, 1, 0] = corner
    problem = Problem(weight, torch.full((1, 5, 1), 0.5), torch.zeros(1, 5, 1), [5], hessian)
    (codes,) = finish(gptq_codes([problem], QINT4, 6))
    assert (codes * 0.5 - weight).abs().max() <= 0.5


def wide():
    return nn.Sequential(nn.Linear(40_000, 16), nn.Linear(16, 4)), 40_000, "0", "GPTQ would take 19.2 GB"


def starved():
    def step(net, x):
        return (y := net.a(x)), net.b(y[y[:, 0] > 1e3])

    return Net(step, a=nn.Linear(16, 6), b=nn.Linear(6, 6)), 16, "b", "no calibration batch reaches b"


@pytest.mark.parametrize("case", [wide, starved])
def test_a_layer_that_gptq_cannot_fit_is_passed_over_or_refused_by_name(case):
    torch.manual_seed(0)
    model, width, name, reason = case()
    data, calibration = torch.randn(2, 8, width)
    analysis = qwidget.analyze(model, data, calibration=calibration, backend=INT4, memory_limit="100MB")
    with pytest.raises(QwidgetError, match=reason):
        analysis.configure(name, rounding="gptq")
    assert not analysis.recipe.edits
    assert reason in analysis.repair().skipped.query("op_name == @name and method == 'gptq'").reason.item()
    analysis.reset()
    analysis.configure("*", rounding="gptq")
    assert {edit.op for edit in analysis.recipe.edits} == set(analysis.sites().op_name) - {name}
    recipe = qwidget.Recipe(INT4, edits=[Edit(name, "weight", rounding="gptq")])
    with pytest.raises(QwidgetError, match=reason):
        qwidget.analyze(model, data, recipe=recipe, memory_limit="100MB").error()


def in_groups(dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(72, 24)).to(dtype)
    data, calibration = (torch.randn(2, 256, 72) * torch.randn(72).exp()).to(dtype)
    backend = Backend(activations=None, weights="qint4", group_size=16)
    return qwidget.analyze(model, data, calibration=calibration, backend=backend, **options), model, data, calibration


@pytest.mark.parametrize(("dtype", "symmetric"), [(torch.float32, False), (torch.bfloat16, True)])
def test_the_search_for_clipping_gains_and_its_scales_are_the_ones_shown(dtype, symmetric):
    analysis, model, *_ = in_groups(dtype)
    analysis.configure("0", stub="weight", rounding="gptq", symmetric=symmetric)
    before, cost, widest = analysis.error().SQNR.item(), analysis.cost(), analysis.sites().scale[0]
    analysis.configure("0", rounding="gptq+clip")
    assert analysis.error().SQNR.item() > before + 0.2
    assert analysis.cost().equals(cost)
    row = in_groups(dtype, recipe=analysis.recipe)[0].sites().iloc[0]
    assert row.repairs == "gptq+clip"
    assert 0.74 < (row.scale / widest).min() < 0.9
    scale = torch.tensor(row.scale)
    assert torch.equal(scale.to(dtype).float(), scale)
    weight = analysis.quantized_model()(torch.eye(72, dtype=dtype)).float() - model[0].bias.float()
    steps = weight.T / scale.repeat_interleave(16, 1)[:, :72]
    assert (steps - steps.round()).abs().max() < (0.2 if dtype.itemsize == 2 else 1e-3)
    parts = analysis.sensitivity(variants=["clip", "round"]).iloc[0]
    assert parts.round_SQNR < parts.clip_SQNR < 60


def test_repair_searches_for_clipping_only_where_that_helps():
    analysis, model, *_ = in_groups()
    analysis.repair("gptq")
    assert analysis.sites().repairs.item() == "gptq+clip"
    data, calibration = (correlated(256, 72, seed=seed) for seed in (1, 0))
    analysis = qwidget.analyze(model, data, calibration=calibration, backend=analysis.recipe.backend)
    analysis.repair("gptq")
    assert analysis.sites().repairs.item() == "gptq"


def test_the_search_damps_by_the_median_input_and_by_how_few_the_rows_are():
    torch.manual_seed(0)
    model, data, calibration = nn.Sequential(nn.Linear(64, 8)), correlated(99, 64, seed=1), correlated(160, 64)
    calibration[0, 5] = 3000  # as on a language model's first token
    analysis = qwidget.analyze(model, data, calibration=calibration, backend=Backend.preset(INT4, group_size=16))
    analysis.configure("0", rounding="gptq+clip")
    scale = torch.tensor(analysis.sites().scale[0]).repeat_interleave(16, 1)
    by_hand = copy.deepcopy(model).requires_grad_(False)
    weight = by_hand[0].weight
    weight.copy_(gptq_by_hand(weight, calibration, scale, lambda energy: (0.1 + 64 / 160) * energy.quantile(0.5)))
    assert_same_model(analysis, by_hand, data)


def test_the_mild_rescaling_goes_by_the_rms_of_each_channel(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 8)).requires_grad_(False)
    model[1].weight.abs_()  # a negative peak lies on a tie
    data, calibration = correlated(64, 32, seed=1), correlated(64, 32)
    analysis = qwidget.analyze(model, data, calibration=list(calibration.split(40)), backend=INT4)
    analysis.configure("1", rescale="rms")
    assert analysis.sites().repairs.item() == "rescale rms"
    by_hand = copy.deepcopy(model)
    factors = (model[0](calibration).square().mean(0).sqrt() / model[1].weight.abs().amax(0)) ** 0.25
    weight = model[1].weight * factors
    by_hand[1].weight.copy_(nearest(weight, weight.abs().amax(1, keepdim=True) / 7.5) / factors)
    assert_same_model(analysis, by_hand, data)
    analysis.save(tmp_path / "saved")
    assert_same_model(qwidget.load(tmp_path / "saved", model, data), by_hand, data)
    assert qwidget.Recipe.from_json(analysis.recipe.to_json()) == analysis.recipe


def test_padding_counts_neither_in_the_rms_nor_among_the_rows():
    ids, found = BATCH["input_ids"], []
    for batch in ({"input_ids": ids, "attention_mask": (torch.arange(10) < 6).long().expand(3, -1)}, ids[:, :6]):
        analysis = qwidget.analyze(language_model("llama"), batch, backend="w4a16")
        analysis.configure("*.down_proj", rescale="rms")
        found += [each for site, each in analysis._plan.fits.moments.items() if "down_proj" in site.name]
    assert found[0].rows == found[1].rows == 18
    assert found[0].rms == pytest.approx(found[1].rms, rel=1e-4)


def test_repair_keeps_the_rescaling_that_is_best_once_gptq_has_followed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256)).requires_grad_(False)
    model[0].weight.copy_((torch.randn(64) * 1.2).exp())
    model[1].weight.normal_().div_(model[0].weight ** 0.3)
    data, calibration = torch.randn(2, 512, 16) @ torch.randn(16, 64) / 4 + 0.3 * torch.randn(2, 512, 64)
    analysis = qwidget.analyze(model, data, calibration=calibration, backend=Backend.preset(INT4, group_size=32))
    analysis.repair("rescale")
    assert analysis.sites().repairs.item() == "rescale 0.5"
    analysis.repair("gptq")
    in_turn = analysis.error().SQNR.item()
    analysis.reset()
    analysis.repair()
    assert analysis.sites().repairs.item().startswith("rescale rms, gptq")
    assert analysis.error().SQNR.item() > in_turn + 0.5


def test_searched_scales_are_saved_and_exported(tmp_path):
    model = language_model("llama", intermediate_size=64)
    analysis = qwidget.analyze(model, BATCH, backend=Backend.preset("w4a16", group_size=32))
    analysis.configure("*", rounding="gptq+clip", rescale=0.5)
    analysis.save(tmp_path / "saved")
    for other in (qwidget.load(tmp_path / "saved"), qwidget.load(tmp_path / "saved", model, BATCH)):
        pd.testing.assert_frame_equal(other.sites(), analysis.sites())
    analysis.export_pretrained(tmp_path / "checkpoint")
    loaded = type(model).from_pretrained(tmp_path / "checkpoint").requires_grad_(False)
    assert sqnr(analysis.quantized_model()(**BATCH).logits, loaded(**BATCH).logits) > 80
