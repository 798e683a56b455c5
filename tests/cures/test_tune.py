import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget import QwidgetError
from qwidget.cures.tune import Tuner, parse_request
from qwidget.cures.tune.options import make_menu
from qwidget.cures.tune.solver import Solver
from qwidget.jobs import finish
from qwidget.reports.sites import cost
from tests.cures import advice_models as models
from tests.cures.advice_models import Net, mlp, normal
from tests.sites import prepared_models


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def spiked():
    """The output of layer 0 alone is at fault."""
    model = mlp(16, 64, 64, 4)
    model[0].bias.data[5], model[2].weight.data[:, 5] = 100, 0
    return model


@pytest.fixture
def analysis():
    return qwidget.analyze(spiked(), normal(64, 16))


def worst(analysis):
    return analysis.error().SQNR.min()


def edited(analysis):
    return {(edit.op, edit.stub): edit.dtype for edit in analysis.recipe.edits}


def test_it_raises_the_culprit_alone_as_one_undo_step(analysis):
    before, bits = worst(analysis), analysis.cost()["bits"]
    result = analysis.tune({"SQNR": 30})
    assert result.met
    assert result.reason is None
    assert result.recipe == analysis.recipe
    assert edited(analysis) == {("0", "output"): "qint16"}
    assert result.cost == analysis.cost()["bits"] == bits + 64 * 8
    steps = result.steps
    assert steps.cost.is_monotonic_increasing
    assert (steps.cost[0], steps.SQNR[0]) == (bits, before)
    assert steps[steps.chosen].SQNR.item() == worst(analysis) >= 30
    assert repr(result).startswith("Met: SQNR")
    analysis.undo()
    assert not analysis.recipe.edits


def test_a_target_that_is_met_already_changes_nothing(analysis):
    result = analysis.tune({"SQNR": -20})
    assert result.met
    assert len(result.steps) == 1
    assert not analysis.recipe.edits


@pytest.mark.parametrize("kind", ["bits", "weight_bytes", "bops"])
def test_it_is_near_the_cheapest_of_all_recipes(kind):
    analysis = qwidget.analyze(mlp(16, 32, 8), normal(128, 16))
    sites = list(analysis.sites().itertuples())
    tried = []
    for flips in itertools.product(["qint8", "qint16"], repeat=len(sites)):
        for site, dtype in zip(sites, flips, strict=True):
            analysis.set_dtype(site.op_name, dtype, site.fake_stub_type)
        tried.append((worst(analysis), analysis.cost()[kind]))
    analysis.reset()
    start = worst(analysis)
    for target in (start + 2, start + 5, start + 9):
        analysis.reset()
        assert analysis.tune({"SQNR": target}, cost=kind).met
        assert worst(analysis) >= target
        assert analysis.cost()[kind] <= min(price for sqnr, price in tried if sqnr >= target + 0.75)


@pytest.mark.parametrize("kind", ["bits", "weight_bytes", "bops"])
def test_the_solver_finds_the_optimum_of_its_own_model(kind):
    model = Net(lambda m, x: (y := m.fc(x)) @ y.T @ m.fc(x), fc=nn.Linear(6, 6))  # tied, and squared
    analysis = qwidget.analyze(model, normal(8, 6))
    study, plan = analysis._study, analysis._plan
    menu = finish(make_menu(study, plan, parse_request(study, {"SQNR": 0}, dtypes=["qint16"])))
    solver = Solver(plan, menu, kind)

    def price(choice):
        return cost(plan.with_edits(option.edit for option in choice.values() if option.edit))[kind]

    choices = [dict(zip(menu, each, strict=True)) for each in itertools.product(*menu.values())]
    table = np.array([(solver.predict(choice)[0], price(choice)) for choice in choices])
    for allowance in np.quantile(table[:, 0], [0.02, 0.2, 0.5, 0.9]) + 1e-3:
        choice = solver.solve(np.array([allowance]))
        assert solver.predict(choice)[0] <= allowance + 1e-4
        assert price(choice) == pytest.approx(table[table[:, 0] <= allowance, 1].min(), rel=2e-3)


def test_a_large_menu_is_solved_about_as_cheaply_from_its_close_calls(monkeypatch):
    model = mlp(8, *torch.randint(4, 64, (40,)).tolist(), activation=nn.Identity)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
    analysis = qwidget.analyze(model, torch.randn(32, 8))
    study, plan = analysis._study, analysis._plan
    menu = finish(make_menu(study, plan, parse_request(study, {"SQNR": 0})))

    def price(kind):
        solver = Solver(plan, menu, kind)
        allowance = solver.predict(solver.unchanged) - 6
        choice = solver.solve(allowance)
        assert solver.predict(choice) <= allowance + 1e-4
        return cost(plan.with_edits(option.edit for option in choice.values() if option.edit))[kind]

    found = [price("bits"), price("bops")]
    monkeypatch.setattr("qwidget.cures.tune.solver._CLOSE_CALLS", len(menu))
    assert found == pytest.approx([price("bits"), price("bops")], rel=0.01)


def relative_peak(x, y):
    return (x - y).abs().max() / x.abs().max()


@pytest.mark.parametrize(
    ("metric", "limit"),
    [
        ("l1", 1e-3),
        ("ATOL", 2e-3),
        ("MSE", 1e-6),
        ("NSR", 1e-4),
        ("COSINE", 0.99995),
        ("KL", 1e-6),
        (relative_peak, 0.01),
    ],
)
def test_any_metric_is_a_target(analysis, metric, limit):
    result = analysis.tune({metric: limit})
    table = analysis.sensitivity(variants="tuned_cumulative", metrics=metric)
    value = table.query("op_name == '4' and fake_stub_type == 'output'").filter(like="tuned_").squeeze()
    assert result.met
    assert value >= limit if metric == "COSINE" else value <= limit
    assert result.cost < 1.99 * result.steps.cost[0]


def labelled():
    model, x = spiked(), torch.randn(256, 16)
    model[4].bias.data -= model(x).mean(0).detach()

    def accuracy(outputs, batch):
        return (outputs.argmax(1) == batch["labels"]).float().mean()

    return qwidget.analyze(model, {"input": x, "labels": model(x).argmax(1)}, task_metric=accuracy)


@pytest.mark.parametrize("metric", ["task_metric", "top1_agreement"])
def test_accuracy_is_a_target(metric):
    analysis = labelled()
    assert analysis.error()[metric].item() < 0.8
    result = analysis.tune({metric: 0.93})
    assert result.met
    assert analysis.error()[metric].item() >= 0.93
    assert result.cost < 1.1 * result.steps.cost[0]


def test_a_task_target_beyond_the_float_model_says_so():
    result = labelled().tune({"task_metric": 1.01})
    assert not result.met
    assert "float model" in result.reason


@pytest.mark.parametrize(
    "target",
    [
        {"logits": {"SQNR": 30}, "boxes": {"SQNR": 5}},
        {"SQNR": {"logits": 30, "boxes": 5}},
        {"SQNR": 5, "logits": {"L1": 0.01}},
    ],
)
def test_each_output_may_have_its_own_target(target):
    analysis = qwidget.demo()
    assert analysis.tune(target).met
    assert analysis.error().SQNR["logits"] >= 30
    assert edited(analysis) == {("class_head.hidden", "output"): "qint16"}


def test_every_chosen_output_meets_the_target():
    analysis = qwidget.demo()
    analysis.tune({"SQNR": 28}, output_names="boxes")
    assert analysis.error().SQNR["boxes"] >= 28 > analysis.error().SQNR["logits"]
    result = analysis.tune({"SQNR": 36})
    assert worst(analysis) >= 36
    assert {"logits_SQNR", "boxes_SQNR"} < set(result.steps)


def test_a_budget_is_kept_and_more_of_it_buys_more(analysis):
    bits, reached = analysis.cost()["bits"], []
    for share in (1.001, 1.02, 1.5):
        analysis.reset()
        assert analysis.tune(budget=share * bits).met
        assert analysis.cost()["bits"] <= share * bits
        reached.append(worst(analysis))
    assert reached[0] + 15 < reached[1] < reached[2] - 2


def test_a_target_over_the_budget_gives_the_best_within_it(analysis):
    budget = 1.05 * analysis.cost()["bits"]
    result = analysis.tune({"SQNR": 52}, budget=budget)
    assert not result.met
    assert "over the budget" in result.reason
    assert analysis.cost()["bits"] <= budget
    assert worst(analysis) > 35


def test_a_budget_below_every_recipe_says_so(analysis):
    result = analysis.tune(budget=1.1)
    assert not result.met
    assert "units of cost()" in result.reason
    assert not analysis.recipe.edits


def test_the_hint_for_a_small_budget_names_a_dtype_that_helps(analysis):
    bits = analysis.cost()["bits"]
    analysis.set_dtype("*", "qint16")
    assert "'qint8'" in analysis.tune(budget=bits).reason
    assert analysis.tune(budget=bits, dtypes="qint8").met
    assert "qint4" not in analysis.tune(budget=1, dtypes="qint4").reason


def test_a_near_miss_is_given_with_enough_digits(analysis):
    assert "COSINE 0.9999" in analysis.tune({"COSINE": 1}).reason


@pytest.mark.parametrize("limit", [200, math.inf])
def test_an_unreachable_target_gives_the_best_recipe_and_the_reason(analysis, limit):
    result = analysis.tune({"SQNR": limit})
    assert not result.met
    assert "output of 0, even at qint16" in result.reason
    assert worst(analysis) == result.steps.SQNR.max() > 55
    assert analysis.tune({"SQNR": 200}, dtypes="fp32").met


def test_skipped_sites_stay_as_they_are(analysis):
    result = analysis.tune({"SQNR": 30}, skip_prefixes="0")
    assert not result.met
    assert "skip_prefixes" in result.reason
    assert "0" not in {op for op, _ in edited(analysis)}


def test_earlier_edits_stay_unless_the_backends_dtype_is_allowed(analysis):
    analysis.set_dtype("4", "fp32")
    analysis.tune({"SQNR": 30})
    assert edited(analysis) == {("0", "output"): "qint16", ("4", "output"): "fp32", ("4", "weight"): "fp32"}
    analysis.tune({"SQNR": 30}, dtypes=["int8", "int16"])
    assert edited(analysis) == {("0", "output"): "qint16"}


def test_harmless_sites_go_down_to_int4():
    model = Net(lambda m, x: m.main(x) + 1e-3 * m.side(x), main=nn.Linear(16, 4), side=mlp(16, 128, 4))
    analysis = qwidget.analyze(model, normal(32, 16))
    before = analysis.cost()["weight_bytes"]
    assert analysis.tune({"SQNR": 33}, dtypes=["qint4", "qint16"], cost="weight_bytes").met
    assert worst(analysis) >= 33
    assert analysis.cost()["weight_bytes"] == before - (16 * 128 + 128 * 4) / 2


@pytest.mark.parametrize("build", [models.clipped_mlp, models.calibrated_on_uniform_features, models.additive_mask])
def test_ranges_are_mended_for_free(build):
    analysis = build()
    bits = analysis.cost()["bits"]
    assert worst(analysis) < 22
    assert analysis.tune({"SQNR": 29}).met
    assert analysis.cost()["bits"] == bits


def test_a_clipped_weight_is_mended_too(analysis):
    analysis.configure("2", stub="weight", range=0.05)
    assert analysis.tune({"SQNR": 30}).met


def test_a_prepared_models_clipped_weight_is_mended():
    model = prepared_models.frozen(prepared_models.prepared("eager_qat"))
    model.fc.weight.data[:, ::4] *= 4  # beyond the range that its observer has kept
    analysis = qwidget.analyze(model, prepared_models.batches())
    assert worst(analysis) < 10
    assert analysis.tune({"SQNR": 20}).met
    assert analysis.local_error("fc").set_index("fake_stub_type").clipped_share["weight"] == 0


def test_the_recipe_holds_on_unseen_data():
    model, calibration = spiked(), normal(256, 16)
    result = qwidget.analyze(model, normal(128, 16), calibration=calibration).tune({"SQNR": 42})
    assert result.met
    assert worst(qwidget.analyze(model, normal(128, 16), calibration=calibration, recipe=result.recipe)) > 38


def test_a_margin_is_taken_only_where_it_is_nearly_free():
    def tuned(ballast):
        main = mlp(*[4] * 8, activation=nn.Identity)
        for layer in main[::2]:
            nn.init.orthogonal_(layer.weight)
        model = Net(lambda m, x: m.main(x) + 1e-6 * m.side(x), main=main, side=mlp(4, ballast, ballast, 4))
        analysis = qwidget.analyze(model, normal(128, 4))
        steps = analysis.tune({"SQNR": worst(analysis) + 7}).steps
        return steps[steps.met & ~steps.lucky].iloc[0], steps[steps.chosen].iloc[0]

    cheapest, chosen = tuned(4)
    assert chosen.cost == cheapest.cost
    cheapest, chosen = tuned(256)
    assert cheapest.cost < chosen.cost <= 1.0025 * cheapest.cost
    assert chosen.SQNR > cheapest.SQNR + 1.5


def test_a_recipe_that_meets_the_target_by_luck_is_passed_over():
    """One time in five, the recipe's own roll of the rounding is the worst of its five, and so not lucky."""
    passed_over = []
    for _ in range(8):
        analysis = qwidget.analyze(spiked(), normal(64, 16))
        first = analysis.tune({"SQNR": 30})
        reached = worst(analysis)
        analysis.reset()
        result = analysis.tune({"SQNR": reached - 1e-6})
        assert result.met
        assert not result.steps[result.steps.chosen].lucky.item()
        passed_over.append(result.cost > first.cost)
    assert any(passed_over)


def test_a_model_without_gradients_is_measured_instead():
    model = Net(lambda m, x: (m.body(x) * 1000).round(), body=spiked())
    analysis = qwidget.analyze(model, normal(32, 16))
    assert analysis.tune({"SQNR": 30}).met
    assert edited(analysis) == {("body.0", "output"): "qint16"}


def test_an_overflow_is_cured():
    analysis = models.beyond_half_precision()
    assert analysis.tune({"SQNR": 40}, dtypes=["bf16", "fp32"]).met
    assert math.isfinite(worst(analysis))


def test_steps_stream_in_and_the_job_leaves_the_history_alone(analysis):
    study = analysis._study
    tuner = Tuner(study, analysis._plan, parse_request(study, {"SQNR": 48}))
    counts = {len(tuner.steps) for _ in tuner.run()}
    assert counts >= set(range(1, len(tuner.steps) + 1))
    assert not analysis.recipe.edits
    for step in tuner.steps:
        analysis._history.edit(lambda _, step=step: step.plan, "a click")
        assert (worst(analysis), analysis.cost()["bits"]) == (step.sqnr, step.cost)


def test_an_interrupt_changes_nothing(analysis):
    calls = itertools.count()

    def impatient(x, y):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return relative_peak(x, y)

    before = worst(analysis)
    with pytest.raises(KeyboardInterrupt):
        analysis.tune({impatient: 0.02})
    assert worst(analysis) == before
    assert analysis.tune({impatient: 0.02}).met


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "Give a target"),
        ({"target": 30}, "A target is a dict"),
        ({"target": {}}, "A target is a dict"),
        ({"target": {"SQRN": 30}}, "Unknown metric 'SQRN'"),
        ({"target": {"SQNR": "high"}}, "must be a number"),
        ({"target": {"SQNR": math.nan}}, "must be a number"),
        ({"target": {"0": 30}}, "Name a metric"),
        ({"target": {"0": {}}}, "is empty"),
        ({"target": {"logits": {"SQNR": 30}}}, "Unknown float output 'logits'"),
        ({"target": {"task_metric": 0.9}}, "no task metric"),
        ({"target": {"SQNR": 30}, "dtypes": ["int17"]}, "Unknown dtype"),
        ({"target": {"SQNR": 30}, "cost": "joules"}, "Unknown cost"),
        ({"target": {"SQNR": 30}, "skip_prefixes": "head"}, "Unknown prefix"),
        ({"target": {"SQNR": 30}, "output_names": "boxes"}, "Unknown float output"),
        ({"target": {"top1_agreement": 99}}, "from 0 to 1.*write 0.99"),
        ({"target": {"COSINE": 1.5}}, "from -1 to 1"),
        ({"target": {"0": {"KL": -0.1}}}, "KL is always 0 or more"),
        ({"target": {"SQNR": 30}, "prefixes": "head"}, "Unknown prefix"),
        ({"max_promoted": -1}, "max_promoted"),
        ({"max_promoted": 1.5}, "max_promoted"),
        ({"max_promoted": True}, "max_promoted"),
        ({"budget": -1}, "positive number"),
        ({"budget": "10%"}, "positive number"),
    ],
)
def test_bad_arguments_are_refused(analysis, arguments, words):
    with pytest.raises(QwidgetError, match=words):
        analysis.tune(**arguments)
    assert not analysis.recipe.edits
