"""Prepared models against their own forward passes, and against what `convert` makes of them."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.ao.quantization as tq
from torch import nn
from torch.ao.quantization import quantize_fx

import qwidget
from qwidget import QwidgetError
from tests.sites import prepared_models as models
from tests.sites.prepared_models import batches, frozen, l1, prepared, quantizers_off

pytestmark = pytest.mark.filterwarnings("ignore")

TRAINED = ["eager_qat", "eager_qat_unfused_observers", "fx_qat", "pt2e_qat"]
CALIBRATED = ["eager_ptq", "fx_ptq", "pt2e_ptq"]
DATA = [1.3 * batch for batch in batches(2, seed=1)]  # wider than calibration saw, so that something clips


def run(model):
    with torch.no_grad():
        return torch.cat([model(batch) for batch in DATA])


@pytest.mark.parametrize("flow", TRAINED)
def test_without_edits_the_simulation_is_the_models_own_forward(flow):
    model = prepared(flow)
    analysis = qwidget.analyze(model, DATA)
    own = run(frozen(model))
    assert torch.equal(run(analysis.quantized_model()), own)
    assert analysis.error().L1["0"] == pytest.approx(l1(run(quantizers_off(model)), own), rel=1e-9)
    assert "prepared" in analysis.summary().splitlines()[0]
    assert "backend" not in analysis.summary()
    assert "Fallback" not in analysis.summary()


def converted_to_reference(flow):
    if flow == "fx_ptq":
        return quantize_fx.convert_to_reference_fx(prepared(flow))
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    return convert_pt2e(prepared(flow))


@pytest.mark.parametrize("flow", ["fx_ptq", "pt2e_ptq"])
def test_observers_alone_simulate_the_converted_model(flow):
    analysis = qwidget.analyze(prepared(flow), DATA)
    ours, theirs = run(analysis.quantized_model()), run(converted_to_reference(flow))
    step = analysis.sites().scale.iloc[-1]
    assert (ours - theirs).abs().max() <= 1.001 * step
    assert torch.isclose(ours, theirs, atol=step / 100).float().mean() > 0.9


def test_eager_observers_give_the_parameters_that_convert_does():
    model = prepared("eager_ptq")
    sites = qwidget.analyze(model, DATA).sites().set_index(["op_name", "fake_stub_type"])
    converted = tq.convert(model)
    for name in ("block.conv", "block.project", "fc"):
        layer = converted.get_submodule(name)
        np.testing.assert_array_equal(sites.scale[name, "weight"], layer.weight().q_per_channel_scales())
        assert (sites.scale[name, "output"], sites.zero_point[name, "output"]) == (layer.scale, layer.zero_point)


@pytest.mark.parametrize("flow", TRAINED + CALIBRATED)
def test_every_call_works_and_the_model_is_untouched(flow):
    model = prepared(flow)
    state, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    analysis = qwidget.analyze(model, DATA)
    names = analysis.sites().query("fake_stub_type == 'weight'").op_name
    assert list(names) == ["block.conv", "block.project", "fc"]
    assert list(analysis.sensitivity(types=nn.Linear, variants=[]).op_name) == ["fc", "fc"]

    sweep = analysis.sensitivity().set_index(["op_name", "fake_stub_type"])
    assert sweep.tuned_cumulative_L1["fc", "output"] == analysis.error().L1["0"]
    assert analysis.compare_per_layer().L1.iloc[-1] == pytest.approx(analysis.error().L1["0"])
    assert analysis.local_error().SQNR.min() > 10
    estimate = qwidget.analyze(model, DATA).sensitivity(method="estimate").set_index(["op_name", "fake_stub_type"])
    assert not estimate.exact.any()
    assert (estimate.current_SQNR - sweep.current_SQNR).abs().max() < 3

    before = analysis.error().SQNR["0"]
    analysis.set_dtype("*", "qint16")
    for stub in ("output", "weight"):  # the model's own ranges clip
        analysis.configure("*", stub=stub, observer="minmax")
    assert analysis.error().SQNR["0"] > before + 25
    again = qwidget.analyze(model, DATA, recipe=qwidget.Recipe.from_json(analysis.recipe.to_json()))
    pd.testing.assert_frame_equal(again.error(), analysis.error())

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes


def test_each_site_alone_is_the_model_with_only_that_quantizer_on():
    model = prepared("eager_qat")
    expected = run(quantizers_off(model))
    for row in qwidget.analyze(model, DATA).sensitivity(variants=[]).itertuples():
        alone = quantizers_off(model)
        holder = alone.get_submodule(row.op_name.replace("input.x", "quant"))
        (
            holder.weight_fake_quant if row.fake_stub_type == "weight" else holder.activation_post_process
        ).enable_fake_quant()
        assert row.current_L1 == pytest.approx(l1(expected, run(alone)), rel=1e-9), row.op_name


def test_a_flip_reaches_through_the_quantizers_that_fx_repeats():
    model = prepared("fx_qat")
    analysis = qwidget.analyze(model, DATA)
    assert {"pool", "flatten"}.isdisjoint(analysis.sites().op_name)
    shared = analysis.sites().set_index("op_name").scale[["block.add", "gate", "cat"]]
    assert shared.nunique() == 1
    analysis.set_dtype(["block.add", "gate", "cat"], "fp32")
    oracle = frozen(model)
    cat = next(node for node in oracle.graph.nodes if node.name == "cat")
    oracle.get_submodule(next(iter(cat.users)).target).disable_fake_quant()
    assert torch.equal(run(analysis.quantized_model()), run(oracle))


def test_reduced_code_ranges_and_fixed_grids_are_kept():
    analysis = qwidget.analyze(prepared("eager_qat"), 10 * DATA[0])
    assert analysis.quantized_model()(10 * DATA[0]).unique().numel() <= 128
    row = analysis.compare_per_layer().set_index("op_name").loc["input.x"]
    assert (row.analy_model_max - row.analy_model_min) / row.qscale == pytest.approx(127)
    analysis.set_dtype("quant", "qint16")  # the stub's name works too
    wide = analysis.compare_per_layer().set_index("op_name").loc["input.x"]
    assert wide["dtype"] == "qint16"
    assert wide.analy_model_max == pytest.approx(row.analy_model_max, rel=1e-4)

    model = models.calibrated(models.eager_qat())
    model.gate.activation_post_process = tq.default_fixed_qparams_range_0to1_fake_quant()
    gate = qwidget.analyze(model, DATA).sites().set_index("op_name").loc["gate"]
    assert (gate.scale, gate.zero_point) == (1 / 256, 0)


def test_a_disabled_quantizer_starts_in_float_and_a_flip_turns_it_on():
    model = prepared("eager_qat")
    everything_on = run(frozen(model))
    model.block.conv.weight_fake_quant.disable_fake_quant()
    analysis = qwidget.analyze(model, DATA)
    assert list(analysis.sites().query("dtype == 'fp32'").op_name) == ["block.conv"]
    assert "off at 1 of 10 sites" in analysis.summary()
    assert torch.equal(run(analysis.quantized_model()), run(frozen(model)))
    analysis.set_dtype("block.conv", "qint8", "weight")
    assert torch.equal(run(analysis.quantized_model()), everything_on)


def test_fused_quantizers_that_were_calibrated_while_disabled_have_their_real_scales():
    model = models.eager_qat()
    models.calibrated(model.apply(tq.disable_fake_quant)).apply(tq.enable_fake_quant)
    assert torch.equal(run(qwidget.analyze(model, DATA).quantized_model()), run(frozen(model)))


def test_data_parallel_is_the_plain_model():
    model = prepared("eager_qat")
    plain, wrapped = (qwidget.analyze(each, DATA) for each in (model, nn.DataParallel(model)))
    pd.testing.assert_frame_equal(wrapped.sensitivity(variants=[]), plain.sensitivity(variants=[]))


@pytest.mark.parametrize("make", [models.eager_qat, models.eager_ptq, models.fx_qat, models.fx_ptq])
def test_a_model_that_never_saw_data_is_refused(make):
    with pytest.raises(QwidgetError, match=r"not calibrated: the quantizer \S*activation_post_process"):
        qwidget.analyze(make(), DATA)


@pytest.mark.parametrize(
    "convert",
    [
        lambda: tq.convert(prepared("eager_ptq")),
        lambda: quantize_fx.convert_fx(prepared("fx_ptq")),
        lambda: converted_to_reference("fx_ptq"),
        lambda: converted_to_reference("pt2e_ptq"),
        lambda: tq.quantize_dynamic(models.float_net()),
    ],
)
def test_a_converted_model_is_refused(convert):
    with pytest.raises(QwidgetError, match="already converted"):
        qwidget.analyze(convert(), DATA)


def test_a_backend_that_has_no_say_is_pointed_out():
    assert "backend= and observer= do not set" in qwidget.analyze(prepared("fx_qat"), DATA, backend="matmul").summary()
