"""The advice table, its groups, and `apply`."""

import json
import math

import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from qwidget import QwidgetError
from qwidget.cures.advice import advice, known_advice
from qwidget.jobs import finish
from tests.cures import advice_models as models
from tests.cures.advice_models import Net, mlp, normal

COLUMNS = ["op_name", "fake_stub_type", "cause", "message", "fix", "gain_db"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def worst(analysis):
    return analysis.error().SQNR.min()


def test_an_empty_table_has_the_columns():
    table = models.small_mlp().advice()
    assert list(table.columns) == COLUMNS
    assert table.gain_db.dtype == float


def test_advice_changes_nothing_and_puts_the_best_first():
    analysis = models.depthwise_undone_by_a_pointwise()
    recipe = analysis.recipe
    table = analysis.advice()
    assert analysis.recipe == recipe
    assert len(table) > 2
    assert table.gain_db.is_monotonic_decreasing


def test_faults_that_mask_each_other_come_as_a_group():
    analysis = models.large_row_on_a_residual()
    group, *singles = analysis.advice().itertuples()
    assert "mask each other" in group.message
    assert group.gain_db > 2 * sum(single.gain_db for single in singles)
    analysis.apply(group)
    assert {edit.op for edit in analysis.recipe.edits} == {"up", "add"}
    analysis.undo()
    assert not analysis.recipe.edits


def test_a_fault_that_another_kind_masks_says_so():
    table = models.depthwise_undone_by_a_pointwise().advice()
    row = table[table.cause == "channel_spread"].iloc[0]
    assert row.gain_db < 1
    assert "Other faults mask it" in row.message
    assert table.gain_db[0] > 25


def test_a_fault_before_an_output_that_is_not_the_worst_is_reported():
    analysis = qwidget.demo()
    table = analysis.advice()
    assert {("box_head.mul", "clipping"), ("class_head.hidden", "outliers")} <= set(
        zip(table.op_name, table.cause, strict=True)
    )
    analysis.apply(table.iloc[0])
    assert worst(analysis) > 30


def test_many_faults_make_few_rows():
    model = mlp(*[16] * 12, activation=nn.Identity)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
    analysis = qwidget.analyze(model, normal(256, 16), observer=("percentile", 99.8))
    table = analysis.advice()
    assert len(table) <= 4
    analysis.apply(table.iloc[0])
    assert len(analysis.recipe.edits) > 8


@pytest.mark.parametrize(
    "pick",
    [
        lambda table: table.iloc[1],
        lambda table: table.iloc[[1]],
        lambda table: table.iloc[1].to_dict(),
        lambda table: table.round(1).iloc[1],
        lambda table: table.loc[1, ["op_name", "fix"]],
        lambda table: table.sort_values("gain_db").reset_index(drop=True).iloc[-2],
        lambda table: next(table[table.index == 1].itertuples()),
        lambda table: list(table.itertuples(index=False))[1],
        lambda table: list(table.itertuples(name=None))[1],
    ],
)
def test_apply_knows_a_row_by_its_content(pick):
    analysis = models.large_row_on_a_residual()
    table = analysis.advice()
    analysis.apply(pick(table))
    assert [(edit.op, edit.dtype) for edit in analysis.recipe.edits] == [(table.op_name[1], "qint16")]


def test_all_rows_of_one_table_can_be_applied_in_turn():
    analysis = models.clipped_mlp()
    for row in reversed(list(analysis.advice().itertuples())):
        analysis.apply(row)
    assert worst(analysis) > 35


def test_a_stale_row_never_overwrites_a_later_choice():
    analysis = models.large_row_on_a_residual()
    row = analysis.advice().iloc[0]
    analysis.set_dtype("add", "fp32")
    recipe = analysis.recipe
    with pytest.raises(QwidgetError, match=r"out of date.*add.*fp32.*advice\(\) again"):
        analysis.apply(row)
    assert analysis.recipe == recipe
    analysis.undo()
    analysis.set_dtype("head", "fp32")
    analysis.apply(row)
    assert {edit.op for edit in analysis.recipe.edits} == {"head", "up", "add"}


def test_fresh_advice_applies_after_an_edit_that_changed_no_grid():
    analysis = models.clipped_linear()
    row, before = analysis.advice().iloc[0], worst(analysis)
    analysis.configure(row.op_name, observer=models.percentile(True))
    assert worst(analysis) == before
    analysis.apply(analysis.advice().iloc[0])
    assert worst(analysis) == pytest.approx(before + row.gain_db)


def test_a_row_without_an_edit_says_what_to_change():
    analysis = models.skip_from_before_the_norm()
    with pytest.raises(QwidgetError, match=r"No edit.*Change the model"):
        analysis.apply(analysis.advice().iloc[0])


@pytest.mark.parametrize("row", [0, "add", None, pd.Series({"op_name": "add"}), (1, 2)])
def test_apply_refuses_what_is_no_row(row):
    with pytest.raises(QwidgetError, match="one row of advice"):
        models.small_mlp().apply(row)


def test_apply_refuses_a_whole_table_an_ambiguous_row_and_a_foreign_one():
    analysis = models.large_row_on_a_residual()
    table = analysis.advice()
    for row, words in (
        (table, "got 3 rows"),
        (table.loc[0, ["cause"]], "Several findings"),
        (models.clipped_mlp().advice().iloc[0], "not from this analysis"),
    ):
        with pytest.raises(QwidgetError, match=words):
            analysis.apply(row)
    assert not analysis.recipe.edits


def test_findings_are_cached_as_plain_data_and_need_no_model():
    analysis = models.clipped_mlp()
    study, plan = analysis._study, analysis._plan
    assert known_advice(study, plan) is None
    findings = finish(advice(study, plan))
    study.reports.advice = {key: json.loads(json.dumps(value)) for key, value in study.reports.advice.items()}
    study.live = None
    assert finish(advice(study, plan)) == findings


def test_a_dropped_job_leaves_no_half_result():
    analysis, steps = models.large_row_on_a_residual(), 12
    job = advice(analysis._study, analysis._plan)
    assert all(0 <= next(job).done <= 10 for _ in range(steps))
    job.close()
    assert known_advice(analysis._study, analysis._plan) is None
    torch.manual_seed(0)
    pd.testing.assert_frame_equal(analysis.advice(), models.large_row_on_a_residual().advice())


def test_a_model_without_gradients_or_a_replay_gets_advice_too():
    def forward(m, x):
        hidden = m.up(x)
        return m.head(torch.from_numpy(hidden.detach().numpy() * 2))

    model = Net(forward, up=nn.Linear(16, 32), head=nn.Linear(32, 4))
    model.up.bias.data[5], model.head.weight.data[:, 5] = 100, 0
    row = qwidget.analyze(model, normal(32, 16)).advice().iloc[0]
    assert (row.op_name, row.cause) == ("up", "outliers")


@pytest.mark.parametrize("backend", ["pytorch", "matmul", "weight_only"])
def test_every_backend_gets_advice(backend):
    model = mlp(16, 32, 4)
    model[0].bias.data[5], model[2].weight.data[:, 5] = 200, 0
    table = qwidget.analyze(model, normal(32, 16), backend=backend).advice()
    assert list(table.cause) == ["outliers"] * (backend != "weight_only")
    assert not table.gain_db.map(math.isnan).any()


def test_findings_and_gains_follow_the_chosen_outputs():
    analysis = qwidget.demo()
    table, before = analysis.advice("boxes"), analysis.error().SQNR["boxes"]
    assert not table.op_name.str.startswith("class_head").any()
    assert not analysis.advice("logits").op_name.str.startswith("box_head").any()
    assert (table.gain_db >= 0.05).all()
    analysis.apply(table.iloc[0])
    assert analysis.error().SQNR["boxes"] - before == pytest.approx(table.gain_db[0])
    with pytest.raises(QwidgetError, match="Unknown float output"):
        analysis.advice("masks")


def test_a_fault_that_no_gain_shows_follows_the_chosen_outputs_too():
    model = Net(lambda m, x: (m.first(x), m.second(x)), first=nn.Linear(16, 8), second=nn.Linear(16, 8))
    model.first.weight.data[3] *= 4e-7
    model.first.bias.data[3] = 1
    analysis = qwidget.analyze(model, normal(32, 16))
    assert list(analysis.advice("0").cause) == ["bias_overflow"]
    assert analysis.advice("1").empty


def test_each_choice_of_outputs_is_saved(tmp_path):
    analysis = qwidget.demo()
    tables = {outputs: analysis.advice(outputs) for outputs in (None, "boxes")}
    analysis.save(tmp_path / "demo.qwidget")
    opened = qwidget.load(tmp_path / "demo.qwidget")
    for outputs, table in tables.items():
        pd.testing.assert_frame_equal(opened.advice(outputs), table)
    with pytest.raises(QwidgetError, match="needs the model"):
        opened.advice("logits")


@pytest.mark.parametrize("build", [models.clipped_mlp, models.calibrated_on_uniform_features])
@pytest.mark.parametrize("choice", [{"range": 0.9}, {"observer": ("percentile", 98)}])
def test_only_a_row_that_names_it_changes_a_range_set_by_hand(build, choice):
    analysis = build()
    analysis.configure("0", **choice)
    (own,) = analysis.recipe.edits
    table = analysis.advice()
    assert len(table)
    for row in table.itertuples():
        analysis.apply(row)
        (now,) = (edit for edit in analysis.recipe.edits if edit.site == own.site)
        assert (now.range, now.observer) == (own.range, own.observer) or analysis.recipe.edits == (now,)
        analysis.undo()


def test_advice_is_not_shared_with_a_recipe_that_only_quantizes_alike():
    analysis = models.clipped_mlp()
    analysis.advice()
    key, scale = analysis._plan.setting.key, analysis.sites().set_index(["op_name", "fake_stub_type"]).scale
    analysis.configure("0", scale=scale["0", "output"])
    assert analysis._plan.setting.key == key
    (own,) = analysis.recipe.edits
    analysis.apply(analysis.advice().query("op_name != '0'").iloc[0])
    assert own in analysis.recipe.edits


def test_a_task_metric_that_raises_does_not_block_advice():
    model = mlp(16, 32, 4)
    model[0].bias.data[5], model[2].weight.data[:, 5] = 200, 0
    batches = [torch.randn(32, 16), torch.randn(1, 16)]
    analysis = qwidget.analyze(model, batches, task_metric=lambda outputs, _: 1 / (len(outputs) - 1))
    assert analysis.advice().cause[0] == "outliers"
