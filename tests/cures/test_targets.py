"""Advice and tuning under each format, within what a backend can run, and by KL."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError
from qwidget.cures.tune import parse_request
from qwidget.cures.tune.options import make_menu
from qwidget.cures.tune.solver import Solver
from qwidget.jobs import finish
from qwidget.reports.sites import cost
from tests.cures import advice_models as models
from tests.cures.advice_models import Net, mlp, normal
from tests.cures.test_tune import edited, spiked, worst

INT8_ONLY = Backend(activation_dtypes=["qint8"], weight_dtypes=["qint8"], granularities=["tensor", "channel"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def runs(analysis):
    return all(map(analysis._plan.can_run, analysis._plan.layout.sites))


def wide_spiked():
    model = mlp(64, 64, 64, 8)
    model[0].bias.data[5], model[2].weight.data[:, 5] = 100, 0
    return model


@pytest.mark.parametrize(
    "fields",
    [
        {"activations": None, "weights": "qint3", "group_size": 16, "symmetric_weights": False},
        {"weights": "nf4", "activations": "mxfp8"},
        {"weights": "mxfp4", "activations": "nvfp4"},
        {"weights": "fp8", "activations": "fp8"},
        {"activations": "quint6", "dynamic": "token"},
        {"activations": "qint8", "dynamic": "tensor"},
    ],
    ids=str,
)
def test_every_format_is_advised_and_tuned(fields):
    analysis = qwidget.analyze(wide_spiked(), normal(32, 64), backend=Backend(**fields))
    before, table = worst(analysis), analysis.advice()
    assert len(table) or before >= 25
    for row in table.dropna().itertuples():
        assert "step" not in row.message  # none of these has one step for the whole tensor
        analysis.apply(row)
        assert worst(analysis) - before == pytest.approx(row.gain_db)
        analysis.undo()
    result = analysis.tune({"SQNR": before + 8})
    assert result.met
    assert result.cost == analysis.cost()["bits"]
    assert analysis.sites().dynamic.any() or "dynamic" not in fields


@pytest.mark.parametrize("kind", ["bits", "weight_bytes"])
def test_prices_count_the_scales_of_groups_and_blocks(kind):
    backend = Backend(activations=None, weights="qint4", group_size=8, symmetric_weights=False)
    analysis = qwidget.analyze(mlp(40, 24, 72, 8), normal(16, 40), backend=backend)
    study, plan = analysis._study, analysis._plan
    menu = finish(make_menu(study, plan, parse_request(study, budget=1, dtypes=["qint5", "mxfp8", "nvfp4", "qint8"])))
    solver = Solver(plan, menu, kind)

    def price(choice):
        return cost(plan.with_edits(option.edit for option in choice.values() if option.edit))[kind]

    choices = [dict(zip(menu, each, strict=True)) for each in itertools.product(*menu.values())]
    table = np.array([(solver.predict(choice)[0], price(choice)) for choice in choices])
    for allowance in np.quantile(table[:, 0], [0.05, 0.2, 0.5, 0.9]) + 1e-3:
        best = table[table[:, 0] <= allowance, 1].min()
        assert price(solver.solve(np.array([allowance]))) == pytest.approx(best, rel=2e-3)


@pytest.mark.parametrize("backend", ["w8a8", "fp8_dynamic", "w4a16", "onnxruntime", "onnxruntime_dynamic", INT8_ONLY])
def test_nothing_is_offered_that_the_target_cannot_run(backend):
    analysis = qwidget.analyze(wide_spiked(), normal(32, 64), backend=backend)
    before, table = worst(analysis), analysis.advice()
    assert len(table) or before >= 25
    for row in table.dropna().itertuples():
        analysis.apply(row)
        assert runs(analysis)
        analysis.undo()
    assert analysis.tune({"SQNR": before + 6}).met == (backend is not INT8_ONLY)
    assert runs(analysis)
    assert not any(edit.symmetric is False for edit in analysis.recipe.edits)
    with pytest.raises(QwidgetError, match="cannot run qint16"):
        analysis.tune({"SQNR": 30}, dtypes="qint16")


@pytest.mark.parametrize("backend", ["w8a8", "onnxruntime_dynamic"])
def test_a_linear_layer_goes_to_float_whole(backend):
    analysis = qwidget.analyze(wide_spiked(), normal(32, 64), backend=backend)
    analysis.apply(analysis.advice().iloc[0])
    assert edited(analysis) == {("2", "input"): "fp32", ("2", "weight"): "fp32"}
    analysis.reset()
    assert analysis.tune({"SQNR": 30}).met
    assert edited(analysis) == {("2", "input"): "fp32", ("2", "weight"): "fp32"}


def convolutions():
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(5)))
    model[1].bias.data[5], model[2].weight.data[:, 5] = 100, 0
    return qwidget.analyze(model, normal(2, 8, 8, 8), backend="onnxruntime")


def test_an_activation_goes_to_float_only_with_the_kernels_on_both_sides():
    both = {("1", "weight"), ("1", "output"), ("2", "weight")}
    analysis = convolutions()
    row = analysis.advice().iloc[0]
    assert "conv2d 1 and conv2d 2 then run in float" in row.fix
    analysis.apply(row)
    assert edited(analysis) == dict.fromkeys(both, "fp32")
    analysis.reset()
    assert analysis.tune({"SQNR": worst(analysis) + 8}).met
    assert edited(analysis) == dict.fromkeys(both, "fp32")


@pytest.mark.parametrize("most", range(4))
def test_max_promoted_alone_finds_the_best_ops(most):
    analysis = qwidget.analyze(spiked(), normal(64, 16))
    reached = []
    for ops in itertools.combinations(analysis.sites().op_name.unique(), most):
        analysis.set_dtype(ops, "qint16") if ops else None
        reached.append(worst(analysis))
        analysis.reset()
    result = analysis.tune(max_promoted=most)
    assert result.met
    assert repr(result).startswith("Best found: ")
    assert len({op for (op, _), dtype in edited(analysis).items() if dtype}) <= most
    assert worst(analysis) > max(reached) - 1


def test_max_promoted_limits_a_target_and_whole_ops():
    analysis = convolutions()
    result = analysis.tune({"SQNR": 60}, max_promoted=2)
    assert "max_promoted=2" in result.reason
    assert {op for op, _ in edited(analysis)} == {"1", "2"}


def test_the_head_of_a_language_model_is_not_lowered_to_pay_for_other_layers():
    model = Net(
        lambda m, ids: {"logits": m.head(m.body(m.table(ids)))},
        table=nn.Embedding(64, 32),
        body=mlp(32, 32, 32, 32),
        head=nn.Linear(32, 64),
    )
    model.head.weight = model.table.weight
    analysis = qwidget.analyze(model, torch.randint(64, (4, 16)), backend="w4a16", objective="KL")
    before, budget = analysis.error().KL.item(), 1.07 * analysis.cost()["weight_bytes"]
    result = analysis.tune(budget=budget, cost="weight_bytes", dtypes="qint8")
    assert {op for op, _ in edited(analysis)} < {"body.0", "body.2", "body.4"}
    assert result.steps[result.steps.chosen].KL.item() == analysis.error().KL.item() < before


def common_offset():
    """One branch moves all logits together, which is most of their error and none of the softmax's."""
    model = Net(lambda m, x: {"logits": m.answer(x) + m.offset(x)}, answer=nn.Linear(32, 32), offset=nn.Linear(32, 32))
    model.offset.weight.data = 30 * model.offset.weight.data[:1].repeat(32, 1)
    model.answer.weight.data *= 8
    return model


@pytest.mark.parametrize(("objective", "op"), [("SQNR", "offset"), ("KL", "answer")])
def test_the_objective_decides_what_is_blamed_and_raised(objective, op):
    backend = Backend(activations=None, weights="qint3")
    analysis = qwidget.analyze(common_offset(), normal(64, 32), backend=backend, objective=objective)
    before, row = analysis.error()[objective].item(), analysis.advice().iloc[0]
    assert row.op_name == op
    analysis.apply(row)
    after = analysis.error()[objective].item()
    assert row.gain_db == pytest.approx(10 * math.log10(before / after) if objective == "KL" else after - before)
    analysis.reset()
    analysis.tune(budget=1.9 * analysis.cost()["bits"], dtypes="qint8")
    assert [site for site, dtype in edited(analysis).items() if dtype] == [(op, "weight")]


def long_tailed():
    return qwidget.analyze(mlp(16, 32, 4), [x**3 for x in normal(2048, 16)], backend=Backend(activations="qint5"))


@pytest.mark.parametrize(("build", "dtypes"), [(long_tailed, []), (models.unit_features, ["qint8"])])
def test_without_wider_dtypes_other_grids_are_tried(build, dtypes):
    analysis = build()
    before, bits = worst(analysis), analysis.cost()["bits"]
    assert analysis.tune({"SQNR": before + 1.5}, dtypes=dtypes).met
    assert analysis.cost()["bits"] == bits


def test_an_embedding_that_was_quantized_by_hand_is_named_as_the_users_to_raise():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 4))
    analysis = qwidget.analyze(model, torch.randint(20, (4, 8)), backend="w4a16")
    analysis.set_dtype("0", "qint4")
    assert "raise it with set_dtype" in analysis.tune({"SQNR": 40}).reason
    analysis.set_dtype("0", "fp32")
    assert analysis.tune({"SQNR": 40}).met
