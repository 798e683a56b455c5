import dataclasses
import itertools
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qwidget
from qwidget import QwidgetError
from qwidget.cures.advice import Finding
from qwidget.numerics import observers
from qwidget.numerics.dtypes import QINT8
from qwidget.numerics.grid import Grid
from qwidget.recipes.setting import Setting
from qwidget.reports.detail import site_detail
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites import layout
from qwidget.storage.saved import schema
from qwidget.study.study import Description
from tests.sites import prepared_models

SAMPLES = Path(__file__).parents[1] / "samples"
TABLES = ["sites", "error", "sensitivity", "compare_per_layer", "local_error", "coverage"]


def assert_same_tables(one, other, names=TABLES):
    for name in names:
        assert_frame_equal(getattr(one, name)(), getattr(other, name)(), check_exact=True, obj=name)


def worked_on(analysis):
    analysis.set_dtype("first", "qint16")
    analysis.configure("conv", stub="weight", observer="entropy")
    analysis.configure("mean", range=2.0)
    analysis.undo()
    analysis.sensitivity()
    return analysis


@pytest.fixture(scope="module")
def saved(analyze_small, tmp_path_factory):
    analysis = worked_on(analyze_small(observer="mse"))
    path = tmp_path_factory.mktemp("saved") / "small.qwidget"
    analysis.save(path)
    return analysis, path


def test_it_opens_without_the_model(saved):
    analysis, path = saved
    opened = qwidget.load(path)
    assert_same_tables(opened, analysis)
    assert (opened.summary(), opened.recipe) == (analysis.summary(), analysis.recipe)
    assert opened.cost().equals(analysis.cost())
    filters = {"types": nn.Linear, "output_names": "gate", "metrics": "MSE", "reduce": "worst"}
    assert_frame_equal(opened.sensitivity(**filters), analysis.sensitivity(**filters))
    for ours, theirs in zip(opened._plan.layout.sites, analysis._plan.layout.sites, strict=True):
        found, expected = site_detail(opened._plan, ours), site_detail(analysis._plan, theirs)
        assert np.array_equal(found.histogram()[1], expected.histogram()[1])
        assert found.histogram()[1].sum() == pytest.approx(1)
        assert (found.sources, found.readers) == (expected.sources, expected.readers)


@pytest.mark.parametrize("backend", ["pytorch", "matmul", "weight_only", qwidget.Backend(float_ops="mean")])
def test_every_backend_saves_and_resumes(analyze_small, small, backend, tmp_path):
    analysis = analyze_small(backend=backend)
    analysis.set_dtype("conv", "qint4", stub="weight")
    analysis.save(tmp_path / "a")
    assert_same_tables(qwidget.load(tmp_path / "a"), analysis, [name for name in TABLES if name != "sensitivity"])
    assert_same_tables(qwidget.load(tmp_path / "a", small[0](), small[1]), analysis)


def test_the_history_can_be_walked_but_not_added_to(saved):
    opened = qwidget.load(saved[1])
    assert [entry.label for entry in opened._history.entries] == [entry.label for entry in saved[0]._history.entries]
    opened.redo()
    assert any(edit.range == (-2, 2) for edit in opened.recipe.edits)
    opened.undo(), opened.undo(), opened.undo()
    assert not opened.recipe.edits
    opened.redo(), opened.redo()
    for refused in (
        lambda: opened.set_dtype("conv", "qint16"),
        opened.reset,
        opened.worst_inputs,
        opened.quantized_model,
        lambda: opened.compare_per_layer(batch=1),
        lambda: opened.sensitivity(variants="qint4"),
        lambda: opened.sensitivity(metrics="KL"),
    ):
        with pytest.raises(QwidgetError, match=r"opened without it.*qwidget.load\(path, model, data\)"):
            refused()
    assert opened.recipe == saved[0].recipe


def test_saving_what_was_opened_loses_nothing(saved, small, tmp_path):
    qwidget.load(saved[1]).save(tmp_path / "again")
    assert_same_tables(qwidget.load(tmp_path / "again"), saved[0])
    assert qwidget.load(tmp_path / "again", small[0](), small[1]).recipe == saved[0].recipe


def test_a_part_of_a_sweep_shows_and_only_the_rest_is_run(analyze_small, small, tmp_path, monkeypatch):
    analysis = analyze_small()
    part = analysis.sensitivity(prefixes="conv", variants="clip")
    analysis.save(tmp_path / "part")
    with pytest.warns(UserWarning, match="only 2 of these 10 sites"):
        table = qwidget.load(tmp_path / "part").sensitivity(variants="clip")
    assert_frame_equal(table[table.exact].reset_index(drop=True), part)

    whole = analysis.sensitivity(variants="clip")
    resumed, run, outputs_alone = qwidget.load(tmp_path / "part", small[0](), small[1]), set(), Simulator.outputs_alone

    def watched(self, index, example, injectors):
        run.update(site.name for site in injectors[0].setting.quantizers)
        return outputs_alone(self, index, example, injectors)

    monkeypatch.setattr(Simulator, "outputs_alone", watched)
    assert_frame_equal(resumed.sensitivity(variants="clip"), whole, check_exact=True)
    assert run == set(whole.op_name) - {"conv"}
    assert whole.clip_L1.max() > 1e-3  # so the ranges are still those of the calibration data


def test_estimates_stay_estimates(analyze_small, tmp_path):
    analysis = analyze_small()
    table = analysis.sensitivity(method="estimate")
    analysis.save(tmp_path / "a")
    assert_frame_equal(qwidget.load(tmp_path / "a").sensitivity(method="estimate"), table)
    assert not qwidget.load(tmp_path / "a").sensitivity().exact.any()


def test_edits_after_resuming_equal_those_of_the_first_session(saved, analyze_small, small):
    resumed, twin = qwidget.load(saved[1], small[0](), iter(small[1])), worked_on(analyze_small(observer="mse"))
    for analysis in (resumed, twin):
        analysis.configure("mul", observer=("percentile", 95), per_channel=True)
    assert_same_tables(resumed, twin, ["sites", "error"])


def test_saved_results_outlive_a_change_to_an_observer(saved, monkeypatch):
    monkeypatch.setattr(observers.Observer, "choose", lambda self, statistics, **_: statistics.range)
    assert_same_tables(qwidget.load(saved[1]), saved[0], ["sites", "error"])


def nudged(model, layer="first"):
    model.get_submodule(layer).bias.data[0] += 1e-6
    return model


def retrained_norm(model):
    model.norm.running_mean[0] = 1e-6
    return model


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model, data: (nudged(model()), data), r"other weights \(first.bias"),
        (lambda model, data: (retrained_norm(model()), data), r"other weights \(norm.running_mean"),
        (lambda model, data: (nn.Conv1d(2, 4, 3), data), "another model"),
        (lambda model, data: (model(gain=1.01), data), "another output"),
        (lambda model, data: (model(), data[:2]), "3 batches, not 2"),
        (lambda model, data: (model(), [data[0], data[1].flip(0), data[2]]), "batch 1 differs"),
        (lambda model, data: (model(), None), "both the model and the data"),
    ],
)
def test_another_model_or_other_data_is_refused(saved, small, change, words):
    with pytest.raises(QwidgetError, match=words):
        qwidget.load(saved[1], *change(*small))


def test_a_change_that_keeps_the_sums_of_the_outputs_is_refused(small, tmp_path):
    def options(sharpness):
        return {"forward": lambda model, array: (model(torch.from_numpy(array)) * sharpness).softmax(-1)}

    model, data = nn.Tanh(), small[0].pattern(0, 16, 10).numpy()  # no digest sees an array that goes to `forward`
    qwidget.analyze(model, data, **options(1)).save(tmp_path / "a")
    qwidget.load(tmp_path / "a", model, data, **options(1 + 1e-5))  # as another machine's kernels might
    for other, sharpness in ((data, 1.2), (data[::-1], 1)):
        with pytest.raises(QwidgetError, match="another output"):
            qwidget.load(tmp_path / "a", model, other, **options(sharpness))


def test_the_signs_of_the_float_outputs_never_change(tmp_path):
    """Saved files hold sums under these signs. Each of the eight parts here is 1, 2, 4, ..., 2048."""
    powers = (2.0 ** torch.arange(12)).repeat(8)
    qwidget.analyze(nn.Identity(), powers, forward=lambda model, x: x * 1).save(tmp_path / "a")
    assert qwidget.load(tmp_path / "a")._study.fingerprint.signed_sums.tolist() == [[[2881] * 8]]


def test_wrong_keywords_are_refused(saved, small):
    for options, words in (
        ({"forwrd": print}, "forward"),
        ({"backend": "pytorch"}, "its own backend"),
        ({"padding_mask": "x"}, "padding_mask=None"),
        ({"forward": lambda model, batch: model(batch * 2)}, "differs at the op"),
    ):
        with pytest.raises(QwidgetError, match=words):
            qwidget.load(saved[1], small[0](), small[1], **options)


def test_the_same_data_may_come_another_way_and_the_code_may_move(saved, small):
    class Moved(small[0]):
        def forward(self, x):
            features = torch.relu(self.norm(self.conv(x)))
            features = features.mean(2) * self.gain
            return {"logits": self.second(self.first(features)), "gate": torch.sigmoid(features)}

    loader = DataLoader(TensorDataset(torch.cat(small[1]), torch.arange(12)), batch_size=4)
    for model, data in ((nn.DataParallel(Moved()), loader), (Moved(), itertools.cycle(small[1]))):
        assert_same_tables(qwidget.load(saved[1], model, data), saved[0], ["error", "worst_inputs"])


def test_a_task_metric_is_shown_but_never_taken_for_another(analyze_small, small, tmp_path):
    analysis = analyze_small(task_metric=lambda outputs, batch: 0.25)
    analysis.sensitivity(prefixes="conv", variants="clip", metrics=["SQNR", lambda x, y: 1.0])
    analysis.save(tmp_path / "a")
    assert_same_tables(qwidget.load(tmp_path / "a"), analysis, ["error"])
    resumed = qwidget.load(tmp_path / "a", small[0](), small[1], task_metric=lambda outputs, batch: 0.5)
    assert set(resumed.error()[["task_metric", "task_metric_float"]].to_numpy().flat) == {0.5}
    table = resumed.sensitivity(prefixes="conv", variants="clip", metrics=lambda x, y: 2.0)
    assert set(table.current_custom) == {2.0}
    without = qwidget.load(tmp_path / "a", small[0](), small[1])
    assert without.sensitivity(variants="tuned_cumulative", metrics="KL").tuned_cumulative_KL.notna().all()


def test_a_branch_that_only_calibration_took_needs_those_batches_again(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x.exp() if x.sum() > 0 else x.sin()

    data, calibration = torch.linspace(0, 1, 8), [torch.linspace(0, 1, 8), -torch.ones(8)]
    analysis = qwidget.analyze(Branching(), data, calibration=calibration)
    analysis.save(tmp_path / "a")
    with pytest.raises(QwidgetError, match="calibration= too"):
        qwidget.load(tmp_path / "a", Branching(), data)
    assert_same_tables(qwidget.load(tmp_path / "a", Branching(), data, calibration=calibration), analysis)


def test_odd_values_and_fallbacks_survive(tmp_path):
    class Odd(nn.Module):
        def forward(self, ids, x):
            x = torch.from_numpy(x.numpy() * 2) + ids
            return {"</script>\n\0": x.masked_fill(x > 1, -torch.inf), "none": x[:0] * 2, "ids": ids + 1}

    data = torch.arange(4), torch.linspace(-1, 1, 4)
    analysis = qwidget.analyze(Odd(), data)
    analysis.sensitivity()
    analysis.save(tmp_path / "a")
    assert len(analysis.coverage())
    for opened in (qwidget.load(tmp_path / "a"), qwidget.load(tmp_path / "a", Odd(), data)):
        assert_same_tables(opened, analysis)
        assert opened.summary() == analysis.summary()


def test_the_keys_of_results_never_change(saved):
    """Saved files hold their results under these keys."""
    sites = {site.id: site for site in saved[0]._plan.layout.sites}
    grid = Grid(QINT8, -128, 127, np.array([0.5, 0.25], np.float32), np.zeros(2, np.int64), 0)
    setting = {sites["conv", "weight"]: grid, sites["mean", "output"]: Grid(QINT8, -128, 127).only("clip")}
    assert f"{Setting(setting).key:032x}" == "5b482045cffd97b1f782d37669e0aa55"
    assert Setting(setting, freeze_indices=True).key == Setting(setting).key ^ 1


def test_the_sample_of_version_1_opens_and_resumes(small):
    """The file is never written again: it stands for the files that users have."""
    expected = pd.read_csv(SAMPLES / "analysis-v1-sensitivity.csv")
    with warnings.catch_warnings(action="error"):
        opened = qwidget.load(SAMPLES / "analysis-v1.qwidget")
        assert_frame_equal(opened.sensitivity()[expected.columns], expected, check_dtype=False)
    assert opened.error().SQNR["logits"] == pytest.approx(
        expected.tuned_cumulative_SQNR[expected.op_name == "sigmoid"].iloc[0]
    )
    assert len(opened.compare_per_layer()) == 7
    assert len(opened.local_error()) == 10
    assert len(opened.advice()) > 0
    resumed = qwidget.load(SAMPLES / "analysis-v1.qwidget", small[0](), small[1])
    assert_same_tables(resumed, opened)
    resumed.apply(opened.advice().iloc[0])
    assert resumed.error().SQNR.min() > opened.error().SQNR.min()


def test_advice_and_tuning_are_kept_and_can_be_applied_after_resuming(analyze_small, small, tmp_path):
    analysis = analyze_small(calibration=small[1][0] / 50)
    advice = analysis.advice()
    tuned = analysis.tune({"SQNR": 40})
    analysis.undo()
    analysis.save(tmp_path / "a")
    opened, resumed = qwidget.load(tmp_path / "a"), qwidget.load(tmp_path / "a", small[0](), small[1])
    assert_frame_equal(opened.advice(), advice)
    for kind, found in vars(analysis._study.reports).items():  # a new kind of report needs a record
        assert getattr(opened._study.reports, kind).keys() == found.keys()
    with pytest.raises(QwidgetError, match="without its model"):
        opened.apply(advice.iloc[0])
    with pytest.raises(QwidgetError, match="without it"):
        opened.tune({"SQNR": 45})
    opened.redo()
    assert opened.recipe == tuned.recipe
    assert opened.error().SQNR.min() >= 40
    for each in (analysis, resumed):
        each.apply(advice.iloc[0])
    assert_same_tables(resumed, analysis, ["sites", "error"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flow", ["eager_qat", "fx_ptq"])
def test_a_prepared_model_resumes_only_with_its_scales_and_its_baseline(flow, tmp_path):
    model, data, baseline = prepared_models.prepared(flow), prepared_models.batches(1), prepared_models.float_net()
    analysis = qwidget.analyze(model, data, baseline=baseline, task_metric=lambda outputs, batch: outputs.mean())
    analysis.set_dtype("fc", "qint16")
    analysis.sensitivity(prefixes="fc")
    analysis.save(tmp_path / "a")
    for opened in (qwidget.load(tmp_path / "a"), qwidget.load(tmp_path / "a", model, data, baseline=baseline)):
        assert_same_tables(opened, analysis, [name for name in TABLES if name != "sensitivity"])
        assert opened.summary() == analysis.summary()
    with pytest.raises(QwidgetError, match="made with baseline="):
        qwidget.load(tmp_path / "a", model, data)
    with pytest.raises(QwidgetError, match=r"baseline:fc\.bias differs"):
        qwidget.load(tmp_path / "a", model, data, baseline=nudged(prepared_models.float_net(), "fc"))
    prepared_models.calibrated(model.eval(), [data[0] * 3])
    with pytest.raises(QwidgetError, match="cannot be resumed"):
        qwidget.load(tmp_path / "a", model, data, baseline=baseline)


@pytest.mark.parametrize(
    ("working", "record", "not_stored"),
    [
        (layout.Op, schema.Op, {"keys", "result"}),
        (layout.Site, schema.Site, {"port", "observes", "is_pooled", "tie", "folds"}),
        (Description, schema.Subject, set()),
        (Finding, schema.Finding, set()),
    ],
)
def test_a_new_field_is_not_forgotten_by_the_file(working, record, not_stored):
    assert {field.name for field in dataclasses.fields(working)} - set(record.__struct_fields__) == not_stored


def test_the_sample_with_signed_sums_resumes(small):
    """Version 1 with its optional field. This file is never written again either."""
    path = SAMPLES / "analysis-v1-signed-sums.qwidget"
    opened, resumed = qwidget.load(path), qwidget.load(path, small[0](), small[1])
    assert opened._study.fingerprint.signed_sums.any()
    assert [edit.op for edit in opened.recipe.edits] == ["conv", "first", "first", "second"]
    assert_same_tables(resumed, opened)
    with pytest.raises(QwidgetError, match="another output 'logits'"):
        qwidget.load(path, small[0](gain=1.1), small[1])
