"""A poor model always gets a row that says where to look."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget import QwidgetError
from tests.cures.advice_models import Net, mlp, normal


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def worst(analysis):
    return analysis.error().SQNR.min()


def rows(analysis, cause):
    return analysis.advice().query("cause == @cause")


SATURATIONS = {
    "tanh": torch.tanh,
    "sigmoid_after_a_move": lambda x: x.view(-1, 4, 6).transpose(1, 2).sigmoid(),
    "sigmoid_of_a_multiple": lambda x: (1.7 * x).sigmoid(),
    "clamp": lambda x: x.clamp(-2, 2),
    "clamp_by_keyword": lambda x: x.clamp(min=-2),
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
}


def saturated(function, low):
    model = Net(lambda m, x: function(m.fc(x)), fc=nn.Linear(16, 24))
    model.fc.weight.data *= 2
    model.fc.bias.data = torch.cat([torch.linspace(low, 0, 12), torch.zeros(12)])
    return qwidget.analyze(model, normal(128, 16))


@pytest.mark.parametrize("name", SATURATIONS)
def test_a_range_that_no_reader_needs_is_narrowed_at_the_same_bits(name):
    analysis = saturated(SATURATIONS[name], -150)
    before, bits, row = worst(analysis), analysis.cost()["bits"], analysis.advice().iloc[0]
    assert row.cause == "wasted_range"
    analysis.apply(row)
    assert worst(analysis) - before == pytest.approx(row.gain_db)
    assert row.gain_db > 12
    assert analysis.cost()["bits"] == bits
    assert not {"wasted_range", "clipping"} & set(analysis.advice().cause)


@pytest.mark.parametrize("name", SATURATIONS)
def test_a_range_that_fits_its_readers_is_no_fault(name):
    assert rows(saturated(SATURATIONS[name], -1), "wasted_range").empty


def test_no_range_is_wasted_while_one_reader_needs_it_all():
    assert rows(saturated(lambda x: x.sigmoid() + 0.001 * x, -150), "wasted_range").empty


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 8)

    def forward(self, x, state):
        return self.cell(x, state)


def test_each_zero_state_of_a_tuple_is_named_and_a_real_one_is_not():
    x, zeros = torch.randn(32, 8), torch.zeros(32, 8)
    both = rows(qwidget.analyze(Step(), [(x, (zeros, zeros.clone()))]), "zero_input")
    assert len(set(both.op_name)) == 2
    assert both.gain_db.isna().all()
    analysis = qwidget.analyze(Step(), [(x, (torch.randn(32, 8), zeros))])
    (row,) = rows(analysis, "zero_input").itertuples()
    with pytest.raises(QwidgetError, match="Calibrate with real"):
        analysis.apply(row)
    analysis.configure(row.op_name, range=3)
    assert rows(analysis, "zero_input").empty


def test_a_zero_state_is_found_where_only_layers_have_sites():
    model = Net(lambda m, x, state: m.fc(x) + m.back(state.flatten(1)), fc=nn.Linear(8, 8), back=nn.Linear(8, 8))
    batch = torch.randn(32, 8), torch.zeros(32, 2, 4)
    assert list(rows(qwidget.analyze(model, [batch], backend="matmul"), "zero_input").op_name) == ["back"]
    assert qwidget.analyze(model, [batch], backend="weight_only").advice().empty


def suppress(scores, boxes):
    order = scores.argsort(descending=True)[:40]
    return boxes[order[scores[order] > scores[order[0]] - 0.6]]


PICKS = {
    "topk": lambda scores, boxes: boxes[scores.topk(100).indices],
    "sort": lambda scores, boxes: boxes[scores.sort().indices],
    "argsort": suppress,
    "argmax": lambda scores, boxes: boxes[scores.view(-1, 8).argmax(1) + torch.arange(0, len(boxes), 8)],
    "gt": lambda scores, boxes: boxes[scores > 0.1],
    "lt": lambda scores, boxes: boxes * (scores < 0.1)[:, None],
}


def picking(pick):
    model = Net(lambda m, x: pick(m.score(x)[:, 0], m.box(x)), score=nn.Linear(16, 1), box=nn.Linear(16, 4))
    return qwidget.analyze(model, normal(4000, 16))


@pytest.mark.parametrize("op", PICKS)
def test_other_picks_are_told_apart_from_wrong_values(op):
    analysis = picking(PICKS[op])
    assert not worst(analysis) > 25
    (row,) = rows(analysis, "index_change").itertuples()
    assert row.op_name == op
    assert "freeze_indices" in row.message
    assert float(re.search(r"it is at ([\d.]+) dB", row.message)[1]) > 33


def test_the_error_with_frozen_indices_is_that_of_the_sweep():
    analysis = picking(PICKS["topk"])
    sweep = analysis.sensitivity(variants="tuned_cumulative", metrics="SQNR", freeze_indices=True)
    whole = sweep.query("op_name == 'box' and fake_stub_type == 'output'").tuned_cumulative_SQNR.item()
    assert f"it is at {whole:.1f} dB" in rows(analysis, "index_change").message.item()


def shifted(function=lambda y: y):
    model = Net(lambda m, x: function(m.fc(x) - 40), fc=nn.Linear(16, 16))
    model.fc.bias.data += 40
    return model


def test_a_dominant_site_gets_the_cheapest_edit_that_does_about_as_well_as_any():
    analysis = qwidget.analyze(shifted(), normal(128, 16))
    before, row = worst(analysis), analysis.advice().iloc[0]
    assert (row.op_name, row.cause) == ("fc", "dominant_site")
    analysis.apply(row)
    assert [edit.dtype for edit in analysis.recipe.edits] == ["qint16"]
    assert worst(analysis) - before == pytest.approx(row.gain_db)
    assert analysis.advice().empty


def test_many_small_errors_point_to_repair_and_tune():
    model = mlp(*[16] * 12, activation=nn.Identity)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
    analysis = qwidget.analyze(model, normal(64, 16), backend=qwidget.Backend(weights="qint4"))
    (row,) = analysis.advice().itertuples()
    assert row.cause == "spread"
    assert math.isnan(row.gain_db)
    assert "repair()" in row.fix
    assert "tune()" in row.fix


def checked(y):
    if (y.flatten()[1:] == y.flatten()[:-1]).float().mean() > 0.08:
        raise ValueError("too many ties")
    return y


def test_a_model_that_raises_is_told_which_site_breaks_it():
    analysis = qwidget.analyze(shifted(checked), normal(128, 16))
    row = analysis.advice().iloc[0]
    assert row.op_name == "fc"
    assert "raises ValueError: too many ties" in row.message
    analysis.apply(row)
    assert worst(analysis) > 30


def test_a_shape_that_python_decides_is_explained():
    analysis = qwidget.analyze(shifted(lambda y: y[: len(set(y[:, 0].tolist()))]), normal(32, 16))
    assert math.isnan(worst(analysis))
    assert "changes shape from (32, 16)" in " ".join(analysis.advice().message)


def test_error_that_no_site_causes_is_not_blamed_on_one():
    calls = itertools.count()
    model = Net(lambda m, x: torch.from_numpy(m.fc(x).detach().numpy() + next(calls)), fc=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="run to run"):
        table = qwidget.analyze(model, normal(16, 8)).advice()
    assert "not the main cause" in table.message.item()


@pytest.mark.parametrize("seed", range(8))
def test_any_poor_model_gets_a_row(seed):
    torch.manual_seed(seed)
    activation = [nn.ReLU, nn.Tanh, nn.GELU, nn.Softsign][seed % 4]
    backend = qwidget.Backend(**{["weights", "activations"][seed // 4]: "qint4"})
    analysis = qwidget.analyze(mlp(*[12] * (2 + seed), activation=activation), normal(32, 12), backend=backend)
    assert len(analysis.advice()) or worst(analysis) >= 25


@pytest.mark.parametrize("limit", [3, 5, 8])
def test_clipping_is_blamed_only_where_it_outweighs_rounding(limit):
    values = torch.distributions.Laplace(0, 1).sample((100, 1000))
    analysis = qwidget.analyze(nn.Identity(), values, backend=qwidget.Backend("4 bits", activations="int4"))
    analysis.configure("input.input", range=limit)
    clamped = values.clamp(-limit, limit)
    clipping, rounding = (values - clamped).square().mean(), (2 * limit / 15) ** 2 / 12
    (cause,) = analysis.advice().cause
    assert (cause == "clipping") == (clipping > rounding)
