"""Fits are explicit jobs: plans and injectors read their results, and every public call makes those that it needs."""

import contextlib

import pytest
import torch

import qwidget
from qwidget import compat
from qwidget.fitting.batches import CalibrationBatches
from qwidget.jobs import finish
from qwidget.numerics.fitted import NotFitted
from qwidget.simulation.running.injector import Injector
from tests.cures.test_repairs_by_hand import correlated, repair_all, repaired_analysis


@pytest.fixture(scope="module")
def recipe():
    analysis, *_ = repaired_analysis()
    repair_all(analysis)
    return analysis.recipe


def test_reading_a_plan_or_building_an_injector_never_runs_the_model(recipe, monkeypatch):
    analysis, model, _ = repaired_analysis()
    study, start = analysis._study, analysis._plan

    @contextlib.contextmanager
    def no_runs():
        with monkeypatch.context() as patch:
            patch.setattr(CalibrationBatches, "run", None)
            patch.setattr(model, "forward", None)
            yield

    with no_runs():
        plan = start.with_recipe(recipe)
        assert len(plan.groups) == 2
        with pytest.raises(NotFitted, match="rescaling"):
            _ = plan.setting
    finish(study.fit_transforms(plan))
    site = plan.layout.by_id["down", "weight"]
    with no_runs():
        key, injector = plan.setting.key, Injector(study.weights, plan.setting)
        assert all(plan.statistics(each).range[1] > 0 for each in plan.layout.sites)
        with pytest.raises(NotFitted, match="weight of down"):
            injector.layer(site)
    finish(study.fit(plan))
    with no_runs():
        assert not torch.equal(injector.layer(site).weight, study.weights.tensor(site))
        assert start.with_recipe(recipe).setting.key == key


CALLS = {
    "sites": lambda analysis, _: analysis.sites(),
    "local_error": lambda analysis, _: analysis.local_error(),
    "compare_per_layer": lambda analysis, _: analysis.compare_per_layer(),
    "estimate": lambda analysis, _: analysis.sensitivity(method="estimate"),
    "advice": lambda analysis, _: analysis.advice(),
    "quantized_model": lambda analysis, _: analysis.quantized_model()(torch.ones(1, 5, 16)),
    "ppq": lambda analysis, _: compat.layerwise_error_analyse(analysis, [correlated(4, 5, 16)], verbose=False),
    "save": lambda analysis, folder: (analysis.reset(), analysis.save(folder / "a")),
}


@pytest.mark.parametrize("call", CALLS)
def test_any_call_may_be_the_first_on_a_recipe_with_repairs(recipe, call, tmp_path):
    analysis, *_ = repaired_analysis(recipe=recipe)
    found = CALLS[call](analysis, tmp_path)
    if call == "save":
        found = qwidget.load(tmp_path / "a")
        found.undo()
        assert "rescale 0.5, gptq, bias" in set(found.sites().repairs)
    else:
        assert str(found) == str(CALLS[call](analysis, tmp_path))
