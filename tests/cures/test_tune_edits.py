"""Tuning beside other edits, and the task metric."""

import pytest
import torch

import qwidget
from qwidget import QwidgetError
from qwidget.cures.tune import Tuner, parse_request
from qwidget.jobs import finish
from tests.cures.advice_models import normal
from tests.cures.test_tune import edited, spiked, worst


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def tuned_during(analysis, edit):
    pending = [edit]

    def energy(x, y):
        while pending:
            pending.pop()()
        return (x - y).square().sum() / x.square().sum()

    return analysis.tune({energy: 1e-3})


def test_an_edit_made_meanwhile_stays_and_the_result_includes_it():
    analysis = qwidget.analyze(spiked(), normal(64, 16))
    result = tuned_during(analysis, lambda: analysis.set_dtype("4", "fp16", "weight"))
    assert edited(analysis) == {("0", "output"): "qint16", ("4", "weight"): "fp16"}
    assert result.met
    assert (result.recipe, result.cost) == (analysis.recipe, analysis.cost()["bits"])
    analysis.undo()
    assert edited(analysis) == {("4", "weight"): "fp16"}


def test_an_edit_that_spoils_the_target_is_said_to():
    analysis = qwidget.analyze(spiked(), normal(64, 16))
    result = tuned_during(analysis, lambda: analysis.set_dtype("4", "qint2", "weight"))
    assert not result.met
    assert "edits made while" in result.reason
    assert result.steps[result.steps.chosen].SQNR.item() == worst(analysis)


def test_an_edit_of_a_tuned_site_is_never_overwritten():
    analysis = qwidget.analyze(spiked(), normal(64, 16))
    with pytest.raises(QwidgetError, match="output of 0 was edited after tuning began"):
        tuned_during(analysis, lambda: analysis.set_dtype("0", "fp16", "output"))
    assert edited(analysis) == {("0", "output"): "fp16"}


def test_steps_can_be_applied_in_turn_over_a_later_edit():
    analysis = qwidget.analyze(spiked(), normal(64, 16))
    study = analysis._study
    tuner = Tuner(study, analysis._plan, parse_request(study, {"SQNR": 44}, skip_prefixes="input"))
    finish(tuner.run())
    analysis.set_dtype("input.input", "fp16")
    assert len(tuner.steps) > 2
    for step in [*reversed(tuner.steps), *tuner.steps]:
        analysis._history.edit(step.applied_to, "a click")
        assert edited(analysis) == {edit.site: edit.dtype for edit in step.plan.recipe.edits} | {
            ("input.input", "output"): "fp16"
        }


def test_prefixes_confine_the_search():
    analysis = qwidget.analyze(spiked(), normal(64, 16))
    assert "prefixes" in analysis.tune({"SQNR": 60}, prefixes=["0", "4"]).reason
    assert {op for op, _ in edited(analysis)} == {"0", "4"}


@pytest.mark.parametrize("higher_is_better", [False, True])
def test_a_task_metric_is_met_from_its_own_side(higher_is_better):
    model, x, sign = spiked(), torch.randn(64, 16), -1 if higher_is_better else 1
    exact = model(x).detach()
    analysis = qwidget.analyze(
        model, x, task_metric=lambda y, _: sign * (y - exact).abs().mean(), higher_is_better=higher_is_better
    )
    limit = analysis.error().task_metric.item() / 10
    assert analysis.tune({"task_metric": limit}).met
    assert abs(analysis.error().task_metric.item()) <= abs(limit)
    assert not analysis.tune({"task_metric": -sign}).met


def test_a_task_metric_that_raises_blocks_only_a_target_on_it():
    batches = [torch.randn(64, 16), torch.randn(1, 16)]
    analysis = qwidget.analyze(spiked(), batches, task_metric=lambda outputs, _: 1 / (len(outputs) - 1))
    with pytest.raises(QwidgetError, match=r"task_metric failed on.*ZeroDivisionError"):
        analysis.tune({"task_metric": 0.5})
    assert not analysis.recipe.edits
    assert analysis.tune({"SQNR": 30}).met
