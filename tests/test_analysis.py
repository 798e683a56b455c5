"""The facade: filters, edits and history."""

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget import QwidgetError
from tests import zoo


@pytest.fixture
def analysis():
    return qwidget.demo()


def site(analysis, name, stub="output"):
    return analysis.sites().set_index(["op_name", "fake_stub_type"]).loc[name, stub]


def test_the_demo_has_one_op_that_clips_and_one_that_rounds(analysis):
    worst = analysis.sensitivity().groupby("output").head(1).set_index("output")
    assert worst.op_name.to_dict() == {"logits": "class_head.hidden", "boxes": "box_head.mul"}
    assert worst.round_SQNR["logits"] + 20 < min(worst.clip_SQNR["logits"], worst.qint16_SQNR["logits"])
    assert max(worst.clip_SQNR["boxes"], worst.qint16_SQNR["boxes"]) + 20 < worst.round_SQNR["boxes"]


def test_filters_add_up_within_and_narrow_each_other(analysis):
    def ops(*filters):
        return set(analysis.sensitivity(*filters, variants=[]).op_name)

    assert ops(["stem", "block.conv"]) == {"stem.0", "block.conv1", "block.conv2"}
    assert ops("b", nn.Linear) == ops("b", "LINEAR") == {"box_head.size"}
    assert ops(None, ["BatchNorm2d", "mul"]) == {"stem.0", "box_head.mul"}
    assert ops("stem", "linear") == set()
    assert ops("stem.1") == {"stem.0"}
    assert set(analysis.sensitivity(output_names="boxes", variants=[]).output) == {"boxes"}
    assert list(analysis.compare_per_layer("flat").op_name) == ["flatten"]
    assert list(analysis.local_error(types="add").op_name) == ["block.add"]
    assert list(analysis.local_error(types=torch.add).op_name) == ["block.add"]


def test_columns_and_order_follow_what_was_asked(analysis):
    table = analysis.sensitivity(output_names="boxes", variants=["int4", "clip-round"], metrics=["kl", "L1"])
    head = ["output", "op_name", "op_type", "fake_stub_type", "dtype", "flops", "flops_share", "exact"]
    assert list(table) == head + [f"{v}_{m}" for m in ("KL", "L1") for v in ("current", "qint4", "clip-round")]
    assert table.current_KL.is_monotonic_decreasing
    assert list(table.op_name[-4:]) == ["class_head.hidden"] * 2 + ["class_head.out"] * 2  # ties keep their order


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.set_dtype("blok.conv1", "int16"), "Nearest: block.conv1"),
        (lambda a: a.set_dtype(["block.conv1", "nothing*"], "int16"), "Unknown op"),
        (lambda a: a.set_dtype("block.conv1", "int17"), "qint16"),
        (lambda a: a.set_dtype("flatten", "int16"), "grid of adaptive_avg_pool2d"),
        (lambda a: a.set_dtype("block.add", "int16", "weight"), "no weight site"),
        (lambda a: a.set_dtype("block.add", "int16", "bias"), "Unknown stub"),
        (lambda a: a.configure("block.add"), "Nothing to change"),
        (lambda a: a.configure("block.add", range=(2, 1)), "low below high"),
        (lambda a: a.configure("block.add", scale=float("nan")), "finite"),
        (lambda a: a.configure("block.add", scale=1, range=2), "one of them"),
        (lambda a: a.sensitivity("blok"), "Unknown prefix"),
        (lambda a: a.sensitivity(types="conv"), "conv2d"),
        (lambda a: a.sensitivity(output_names="logit"), "logits"),
        (lambda a: a.sensitivity(metrics="L2"), "L1"),
        (lambda a: a.sensitivity(metrics="task_metric"), "no task metric"),
        (lambda a: a.sensitivity(metrics=lambda x: 0), "must take"),
        (lambda a: a.sensitivity(variants="clamp"), "clip"),
        (lambda a: a.sensitivity(reduce="max"), "worst"),
        (lambda a: a.sensitivity(method="fast"), "estimate"),
        (lambda a: a.compare_per_layer(batch=9), "0 to 3"),
        (lambda a: a.worst_inputs(-1), "number of rows"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(analysis, call, message):
    with pytest.raises(QwidgetError, match=message):
        call(analysis)
    assert analysis.recipe == qwidget.Recipe()
    assert analysis.error().SQNR.notna().all()


def test_history(analysis):
    start = analysis.error()
    analysis.set_dtype("block.*", torch.float16)
    flipped = analysis.recipe
    assert len(flipped.edits) == 5
    analysis.set_dtype("stem.1", "int16", "weight")  # a fused member's name
    assert site(analysis, "stem.0", "weight")["dtype"] == "qint16"
    analysis.undo()
    assert analysis.recipe == flipped
    analysis.reset()
    assert analysis.error().equals(start)
    analysis.undo(), analysis.undo(), analysis.undo(), analysis.redo()
    assert analysis.recipe == flipped
    analysis.set_dtype("*", "int8")
    analysis.redo()
    assert analysis.recipe == qwidget.Recipe()


def test_a_flip_keeps_the_range(analysis):
    analysis.configure("block.add", range=(-1, 2))
    assert site(analysis, "block.add").scale == np.float32(2) / np.float32(127.5)
    analysis.configure("block.add", scale=0.01)
    assert site(analysis, "block.add").scale == np.float32(0.01)
    analysis.set_dtype("block.add", "qint16")
    assert site(analysis, "block.add").scale == pytest.approx(1.275 / 32767.5)
    analysis.set_dtype("block.add", "quint8")
    assert list(site(analysis, "block.add")[["scale", "zero_point"]]) == [np.float32(0.01), 128]


def test_configure_needs_no_second_pass():
    model, data = zoo.build("norm_that_cannot_fold", batches=4)
    analysis = qwidget.analyze(model, data[0], calibration=iter(data))
    analysis.configure("input.x", observer=("percentile", 90))
    assert site(analysis, "input.x").scale * 127.5 == pytest.approx(np.percentile(torch.cat(data).abs(), 90), rel=0.01)
    analysis.configure("conv", per_channel=False)
    assert site(analysis, "conv", "weight").scale == model.conv.weight.abs().max().item() / np.float32(127.5)
    analysis.configure("conv", stub="output", per_channel=True)
    np.testing.assert_allclose(
        site(analysis, "conv").scale * 127.5, model.conv(torch.cat(data)).detach().abs().amax((0, 2, 3)), rtol=1e-5
    )
    analysis.configure("add", range=(0, 2.55), symmetric=False)
    assert list(site(analysis, "add")[["scale", "zero_point"]]) == pytest.approx([0.01, -128])


def test_a_flip_runs_nothing_twice(analysis):
    analysis.sensitivity(variants=["qint16"])
    known = len(analysis._study.scores)
    analysis.set_dtype("class_head.hidden", "qint16")
    table = analysis.sensitivity(variants=["qint16"]).query("op_name == 'class_head.hidden'")
    assert len(analysis._study.scores) == known
    assert (table.current_L1 == table.qint16_L1).all()


def test_a_recipe_brings_its_own_backend():
    model, data = zoo.build("in_place")
    recipe = qwidget.Recipe("pytorch", "mse")
    assert qwidget.analyze(model, data, recipe=recipe, observer="mse").sites().dtype[0] == "quint8"
    with pytest.raises(QwidgetError, match="brings its own backend"):
        qwidget.analyze(model, data, recipe=recipe, backend="symmetric")
