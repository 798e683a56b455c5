"""`baseline=`: every float number comes from the other model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget import QwidgetError
from tests.sites.prepared_models import batches, float_net, frozen, l1, prepared, quantizers_off

pytestmark = pytest.mark.filterwarnings("ignore")

(X,) = batches(1, seed=1)


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in batches(3, seed=2):
        optimizer.zero_grad()
        F.cross_entropy(model(batch), torch.arange(4)).backward()
        optimizer.step()
    return model


def insides(model):
    """The float network's value after each op that a prepared one has."""
    block = model.block
    first = block.bn(block.conv(X)).relu()
    second = block.norm(block.project(first))
    pooled = model.pool(second + first)
    joined = torch.cat([pooled, pooled.sigmoid()], 1)
    return [X, first, second, second + first, pooled, pooled.sigmoid(), joined, joined, joined, model(X)]


@pytest.mark.parametrize("flow", ["eager_qat", "fx_qat", "pt2e_qat", "eager_ptq", "fx_ptq", "pt2e_ptq"])
def test_errors_and_layers_are_against_the_baseline(flow):
    model, baseline = trained(prepared(flow)), float_net()
    analysis = qwidget.analyze(model, X, baseline=baseline)
    expected, quantized = baseline(X), analysis.quantized_model()(X)
    assert analysis.error().L1["0"] == pytest.approx(l1(expected, quantized), rel=1e-9)
    assert analysis.error().L1["0"] > 3 * qwidget.analyze(model, X).error().L1["0"]
    layers = analysis.compare_per_layer()
    assert list(layers.base_model_mean) == pytest.approx([x.mean().item() for x in insides(baseline)], abs=1e-6)
    assert layers.L1.iloc[-1] == pytest.approx(analysis.error().L1["0"])
    assert "Float means the baseline" in analysis.summary()
    assert "no counterpart" not in analysis.summary()


@pytest.mark.parametrize("memory_limit", [None, 0])
def test_the_sweep_and_the_task_metric_use_it_too(memory_limit):
    model, baseline = trained(prepared("eager_qat")), float_net().train()
    analysis = qwidget.analyze(
        model, X, baseline=baseline, task_metric=lambda outputs, batch: outputs.sum(), memory_limit=memory_limit
    )
    assert baseline.training
    expected = baseline.eval()(X)
    error = analysis.error().loc["0"]
    assert (error.task_metric_float, error.task_metric) == (expected.sum().item(), frozen(model)(X).sum().item())
    assert analysis.worst_inputs(1).L1[0] == pytest.approx((expected - frozen(model)(X)).abs().mean(1).max().item())
    alone = quantizers_off(model)
    alone.fc.weight_fake_quant.enable_fake_quant()
    for method in ("estimate", "exact"):
        row = analysis.sensitivity("fc", variants=[], method=method).query("fake_stub_type == 'weight'").iloc[0]
        assert row.exact
        assert row.current_L1 == pytest.approx(l1(expected, alone(X)), rel=1e-9)
    analysis.set_dtype("*", "fp32")
    assert analysis.error().L1["0"] == pytest.approx(l1(expected, quantizers_off(model)(X)), rel=1e-9)
    assert "Fallback" not in analysis.summary()


def test_a_prepared_copy_from_before_training_runs_with_its_quantizers_off():
    before = prepared("eager_qat")
    model = trained(copy.deepcopy(before))
    analysis = qwidget.analyze(model, X, baseline=before)
    assert analysis.error().L1["0"] == pytest.approx(l1(quantizers_off(before)(X), frozen(model)(X)), rel=1e-9)
    assert len(analysis.compare_per_layer()) == 10


def test_it_works_for_a_model_that_is_not_prepared():
    model, baseline = trained(float_net()), float_net()
    analysis = qwidget.analyze(model, X, baseline=baseline)
    assert analysis.error().L1["0"] == pytest.approx(l1(baseline(X), analysis.quantized_model()(X)), rel=1e-9)
    means = analysis.compare_per_layer().base_model_mean
    assert list(means) == pytest.approx([x.mean().item() for x in insides(baseline)], abs=1e-6)


def test_ops_that_the_baseline_lacks_are_left_out_and_named():
    baseline = float_net()
    baseline.gate = nn.Tanh()
    analysis = qwidget.analyze(prepared("eager_qat"), X, baseline=baseline)
    assert "no counterpart for 4 of the ops, such as gate" in analysis.summary()
    assert list(analysis.compare_per_layer().op_name)[-2:] == ["pool", "fc"]


@pytest.mark.parametrize(
    ("baseline", "message"),
    [("float.pt", "torch.nn.Module"), (nn.Linear(3, 3), "baseline rejected batch 0"), (nn.ReLU(), "different things")],
)
def test_a_wrong_baseline_is_refused(baseline, message):
    with pytest.raises(QwidgetError, match=message):
        qwidget.analyze(prepared("eager_qat"), X, baseline=baseline)
