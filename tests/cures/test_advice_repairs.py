"""Advice and tune offer repairs, and stay true on a repaired model."""

import copy

import pytest
import torch
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError
from tests.cures.test_repair import gated, unseen_sqnr
from tests.cures.test_repairs_by_hand import INT4, correlated, rescale_by_hand


def outlier_channel():
    """A norm whose gain makes one channel huge, and a layer whose weights make up for that."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 16)).requires_grad_(False)
    model[0].weight[3] = 300
    model[1].weight[:, 3] /= 300
    return model, torch.randn(256, 32), torch.randn(512, 32)


@pytest.mark.parametrize("backend", ["matmul", Backend.preset("w8a8", dynamic=False)], ids=["any", "served"])
def test_an_outlier_channel_is_rescaled_for_free(backend):
    model, x, calibration = outlier_channel()
    analysis = qwidget.analyze(model, x, calibration=calibration, backend=backend)
    before, cost, row = analysis.error().SQNR.iloc[0], analysis.cost(), analysis.advice().iloc[0]
    assert row.fix.startswith("Rescale the input channels of linear 1")
    assert "expect less" not in row.fix
    analysis.apply(row)
    assert analysis.error().SQNR.iloc[0] - before == pytest.approx(row.gain_db)
    assert row.gain_db > 20
    assert analysis.cost().equals(cost)


def test_under_kl_a_gain_is_told_in_kl():
    model, x, calibration = outlier_channel()
    model[0].weight[3], model[1].weight[:, 3] = 10, model[1].weight[:, 3] * 30
    analysis = qwidget.analyze(model, x, calibration=calibration, backend="w4a16", objective="KL")
    before, row = analysis.error().KL.iloc[0], analysis.advice().query("fix.str.contains('no bits')").iloc[0]
    analysis.apply(row)
    assert f"a {1 - analysis.error().KL.iloc[0] / before:.0%} lower KL" in row.fix
    assert "dB" not in row.fix


def test_advice_and_tune_see_a_rescaled_model_as_it_is():
    model, x, calibration = outlier_channel()
    by_hand, x = copy.deepcopy(model), x.index_fill(1, torch.tensor(7), 9.0)  # so that a channel is clipped
    rescale_by_hand(by_hand, calibration, ["1"], "0", 0.8, model)
    rescaled, other = (qwidget.analyze(each, x, calibration=calibration, backend="matmul") for each in (model, by_hand))
    rescaled.configure("1", rescale=0.8)
    assert list(rescaled.advice().cause) == list(other.advice().cause) == ["clipping"]
    assert rescaled.advice().fix[0] == other.advice().fix[0]
    for each in (rescaled, other):
        assert each.tune({"SQNR": 38}).met
    assert [edit.range for edit in rescaled.recipe.edits if edit.range] == [
        e.range for e in other.recipe.edits if e.range
    ]


def one_layer(x, **options):
    torch.manual_seed(0)
    backend = Backend(activations=None, weights="qint3", weight_dtypes=["qint3"], granularities=["channel"])
    return qwidget.analyze(nn.Sequential(nn.Linear(x.shape[1], 64)), x, backend=backend, **options)


def test_gptq_is_offered_where_the_target_has_nothing_wider():
    row = one_layer(correlated(64, 48)).advice().iloc[0]
    assert row.fix.startswith("Round the weights of linear 0 with GPTQ")
    assert "expect less on other data" in row.fix
    assert row.gain_db > 3


def test_a_fit_that_only_looks_good_is_not_advised():
    x = torch.randn(16, 256, generator=torch.Generator().manual_seed(1))
    assert "GPTQ" not in one_layer(x).advice().fix[0]


def test_without_its_calibration_data_a_resumed_analysis_advises_no_repair(tmp_path):
    model, x, calibration = outlier_channel()
    qwidget.analyze(model, x, calibration=calibration, backend="matmul").save(tmp_path / "a")
    assert "int16" in qwidget.load(tmp_path / "a", model, x).advice().fix[0]


def test_tune_repairs_first_only_when_asked():
    costs = {}
    for repair in (False, True):
        analysis, model = gated(INT4)
        target = analysis.error().SQNR.iloc[0] + 3
        result = analysis.tune({"SQNR": target}, dtypes="qint8", repair=repair)
        assert result.met
        assert result.recipe == analysis.recipe
        assert unseen_sqnr(analysis, model) > target - 1
        assert analysis.sites().repairs.any() == repair
        costs[repair] = result.cost
        analysis.undo()
        assert not analysis.recipe.edits
    assert costs[True] == analysis.cost()["bits"] < costs[False]
    with pytest.raises(QwidgetError, match="repair is True or False"):
        analysis.tune({"SQNR": 30}, repair="gptq")


def test_a_fault_and_its_group_do_not_repeat_one_repair():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3)).requires_grad_(False)
    spread = torch.logspace(-1, 1, 8)
    model[0].weight *= spread[:, None, None, None]
    model[0].bias *= spread
    model[2].weight /= spread[:, None, None]
    advice = qwidget.analyze(model, torch.randn(16, 3, 8, 8)).advice()
    assert advice.fix[0].startswith("Rescale")
    assert not advice.duplicated(["op_name", "cause", "gain_db"]).any()


@pytest.mark.parametrize("rescale", [False, 0.5])
def test_a_range_on_rescaled_values_goes_with_its_rescaling(rescale):
    model, x, calibration = outlier_channel()
    analysis, expected = (qwidget.analyze(model, x, calibration=calibration) for _ in range(2))
    analysis.configure("1", rescale=0.8)
    analysis.configure("0", range=0.7, dtype="qint6")
    analysis.configure("1", rescale=0.8, range=2)  # the same again, and a range beyond its reach
    assert len([edit for edit in analysis.recipe.edits if edit.range]) == 2
    analysis.configure("1", rescale=rescale)
    expected.configure("1", rescale=rescale, range=2)
    expected.set_dtype("0", "qint6")
    assert analysis.recipe == expected.recipe


def test_advice_does_not_mix_a_range_with_another_scale():
    model, x, calibration = outlier_channel()
    analysis = qwidget.analyze(model, x, calibration=calibration, backend="matmul")
    rescale = analysis.advice().iloc[0]
    analysis.configure("1", stub="input", range=900)
    with pytest.raises(QwidgetError, match="has been given a range since"):
        analysis.apply(rescale)

    clipped = qwidget.analyze(model, x.index_fill(1, torch.tensor(7), 9.0), calibration=calibration, backend="matmul")
    clipped.configure("1", rescale=0.8)
    widen = clipped.advice().query("cause == 'clipping'").iloc[0]
    clipped.apply(widen)
    clipped.reset()
    with pytest.raises(QwidgetError, match="rescaling of the input of 1 has changed since"):
        clipped.apply(widen)
