"""Each rule on planted faults and their healthy twins, and all rules on ordinary models."""

import math

import pytest
import torch
from torch import nn

import qwidget
from tests.cures import advice_models as models
from tests.cures.advice_models import HEALTHY, PLANTED, Net, mlp, normal

CASES = [
    pytest.param(cause, build, names, id=build.__name__) for cause, each in PLANTED.items() for build, names in each
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def first(analysis, cause):
    table = analysis.advice()
    return table[table.cause == cause].iloc[0]


def worst(analysis):
    return analysis.error().SQNR.min()


@pytest.mark.parametrize(("cause", "build", "names"), CASES)
def test_a_planted_fault_is_named_and_its_fix_gains_what_it_says(cause, build, names):
    analysis = build()
    row, before = first(analysis, cause), worst(analysis)
    assert row.op_name in names
    assert any(character.isdigit() for character in row.message) or cause == "unfused"
    if math.isnan(row.gain_db):
        assert cause in ("bias_overflow", "unfused", "non_finite")
        return
    analysis.apply(row)
    assert worst(analysis) - before == pytest.approx(row.gain_db)
    left = analysis.advice()
    assert not ((left.cause == cause) & (left.op_name == row.op_name)).any()


@pytest.mark.parametrize(("cause", "build", "names"), CASES)
def test_the_healthy_twin_is_not_accused(cause, build, names):
    assert cause not in set(build(faulty=False).advice().cause)


@pytest.mark.parametrize("build", HEALTHY)
@pytest.mark.parametrize("seed", range(2))
def test_an_ordinary_model_gets_no_finding(build, seed):
    torch.manual_seed(seed)
    assert build().advice().empty


def test_a_trained_classifier_gets_no_finding():
    centres = torch.randn(5, 16) * 1.5
    labels = torch.randint(5, (768,))
    x = centres[labels] + torch.randn(768, 16)
    model = mlp(16, 32, 32, 5)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[:512]), labels[:512]).backward()
        optimizer.step()
    assert qwidget.analyze(model, x[512:], calibration=x[:512]).advice().empty


def test_clipping_is_mended_by_the_range_where_int16_does_nothing():
    analysis = models.clipped_linear()
    row, before = first(analysis, "clipping"), worst(analysis)
    analysis.set_dtype("*", "qint16")
    assert worst(analysis) < before + 1
    analysis.undo()
    analysis.apply(row)
    assert set(analysis.sites().dtype) == {"qint8"}
    assert worst(analysis) > before + 10


def test_the_clipped_share_is_the_one_that_local_error_counts():
    analysis = models.clipped_mlp()
    row = first(analysis, "clipping")
    share = analysis.local_error().set_index(["op_name", "fake_stub_type"]).clipped_share[row.op_name, "output"]
    assert row.message.startswith(f"{100 * share:.2g}% ")


def test_a_clipped_weight_gets_its_whole_range_back():
    analysis = qwidget.analyze(mlp(16, 32, 4), normal(32, 16))
    analysis.configure("0", stub="weight", range=0.1)
    row = first(analysis, "clipping")
    assert (row.op_name, row.fake_stub_type) == ("0", "weight")
    analysis.apply(row)
    assert analysis.local_error().clipped_share.max() == 0


def test_the_outlier_channel_is_named():
    assert "Channel 5 " in first(models.large_row_on_a_residual(), "outliers").message


def test_outliers_in_a_weight_are_found():
    model = mlp(16, 32, 4)
    model[0].weight.data[:, 3] = 20
    batches = [x * (torch.arange(16) != 3) for x in normal(32, 16)]
    row = first(qwidget.analyze(model, batches), "outliers")
    assert (row.op_name, row.fake_stub_type) == ("0", "weight")
    assert row.gain_db > 10


def test_a_fault_that_reaches_no_output_is_not_reported():
    def forward(m, x):
        return m.head(x) + 1e-7 * m.side(x)

    model = Net(forward, head=nn.Linear(16, 4), side=mlp(16, 32, 4))
    model.side[0].bias.data[5] = 100
    assert qwidget.analyze(model, normal(32, 16)).advice().empty


def test_the_erased_branch_is_named_and_comes_back():
    analysis = models.boxes_and_scores()
    assert worst(analysis) > 35
    row = first(analysis, "mixed_range_concat")
    assert "branch 1 (sigmoid(1))" in row.message
    x = torch.randn(8, 16)
    assert not analysis.quantized_model()(x)[:, 4:].any()
    analysis.apply(row)
    assert analysis.quantized_model()(x)[:, 4:].min() > 0.05


def test_the_mask_range_ends_ten_below_the_scores_and_leaks_nothing():
    analysis = models.bare_scores()
    analysis.apply(first(analysis, "mask_constant"))
    (edit,) = analysis.recipe.edits
    assert edit.dtype is None
    assert edit.range[0] == pytest.approx(-13, abs=0.2)
    assert not analysis.quantized_model()(torch.rand(4, 12) * 6 - 3)[:, 9:].any()


def test_the_floor_brings_the_bias_into_int32():
    def largest_code():
        scales = analysis.sites().set_index(["op_name", "fake_stub_type"]).scale
        return 5 / (scales["input.input", "output"] * float(scales["0", "weight"][3]))

    analysis = models.faint_row()
    row, before = first(analysis, "bias_overflow"), worst(analysis)
    assert "Channel 3 " in row.message
    assert largest_code() > 2**31
    analysis.apply(row)
    assert 2**28 < largest_code() < 2**31
    assert worst(analysis) == pytest.approx(before, abs=0.5)
    assert "bias_overflow" not in set(analysis.advice().cause)


def test_a_mismatch_is_one_finding_and_not_one_for_each_site_that_clips():
    table = models.calibrated_on_noise().advice()
    assert list(table.cause) == ["calibration_mismatch"]
    assert "real data" in table.fix[0]


@pytest.mark.parametrize(
    ("build", "blocker"),
    [(models.skip_from_before_the_norm, "add also reads"), (models.features_returned_too, "as output 1")],
)
def test_what_blocks_a_fold_is_named(build, blocker):
    assert blocker in first(build(), "unfused").message


def test_a_norm_that_cannot_fold_is_no_fault_where_no_result_is_rounded():
    model = Net(lambda m, x: m.norm(y := m.conv(x)) + y, conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8))
    batches = normal(4, 3, 8, 8)
    assert list(qwidget.analyze(model, batches).advice().cause) == ["unfused"]
    assert qwidget.analyze(model, batches, backend="matmul").advice().empty


def test_nan_is_reported_although_the_model_hides_it():
    model = Net(lambda m, x: m.fc(x.log_().nan_to_num()), fc=nn.Linear(8, 4))
    assert first(qwidget.analyze(model, normal(16, 8)), "non_finite").op_name == "log"
