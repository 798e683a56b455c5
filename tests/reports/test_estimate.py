import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn

import qwidget
from qwidget.jobs import finish
from qwidget.numerics.metrics import SQNR
from qwidget.reports import projection
from qwidget.reports.sweep import Sweep
from qwidget.tape import gradients
from tests import zoo

KEY = ["output", "op_name", "fake_stub_type"]


def deep(outputs):
    torch.manual_seed(0)
    layers = [layer for _ in range(14) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(32, outputs)), [torch.randn(32, 32) for _ in range(3)]


@pytest.mark.parametrize("outputs", [2, 100])
def test_estimates_rank_like_measurements(outputs):
    model, data = deep(outputs)
    analysis = qwidget.analyze(model, data)
    both = analysis.sensitivity(variants="qint8", method="estimate").merge(
        analysis.sensitivity(variants="qint8"), on=KEY
    )
    assert spearmanr(both.qint8_L1_x, both.qint8_L1_y).statistic > 0.95
    assert np.abs(both.qint8_SQNR_x - both.qint8_SQNR_y).max() < 1.5


@pytest.mark.parametrize("observer", ["minmax", ("percentile", 99)])
def test_auto_has_the_exact_top_ten(observer):
    model, data = deep(100)

    def sweep(method):
        return qwidget.analyze(model, data, observer=observer).sensitivity(variants=["clip", "round"], method=method)

    auto = sweep("auto")
    assert auto[:10].equals(sweep("exact")[:10])
    assert not auto.exact.all()


def test_without_gradients_it_measures():
    table = qwidget.analyze(*zoo.build("goes_through_numpy")).sensitivity(method="estimate")
    assert table.exact.all()
    table = qwidget.analyze(*zoo.build("rounds_straight_through")).sensitivity(method="estimate")
    assert set(table.op_name[~table.exact]) == {"round", "div", "b"}
    assert qwidget.demo().sensitivity(metrics="top1_agreement", method="estimate").exact.all()


@pytest.mark.parametrize("case", ["write_to_slice", "reuses_a_module", "lstm", "padded_encoder", "masks_with_infinity"])
def test_gradients_pass_through_awkward_models(case):
    analysis = qwidget.analyze(*zoo.build(case, batches=6))
    both = analysis.sensitivity(variants=[], method="estimate").merge(analysis.sensitivity(variants=[]), on=KEY)
    assert not both.exact_x.any()
    float32_noise = 140  # dB; an LSTM has another kernel when it needs gradients
    np.testing.assert_allclose(*(both[f"current_SQNR_{side}"].clip(upper=float32_noise) for side in "xy"), atol=3)


def test_a_draft_comes_after_one_probe_and_is_never_kept():
    analysis = qwidget.analyze(*deep(100))
    sweep, drafts = Sweep(analysis._study, analysis._plan, variants=["qint4"]), []
    job = sweep.estimate(on_draft=drafts.append)
    while not drafts:
        next(job)
    assert not analysis._study.estimates
    finish(job)
    keys = [sweep.settings.key(site, "current") for site in sweep.sites]
    assert set(drafts[0]) == set(keys)
    final = [analysis._study.estimates[key].of(SQNR)[0] for key in keys]
    misses = [np.std([draft[key].of(SQNR)[0] for key in keys] - np.array(final)) for draft in drafts]
    assert 2 > misses[0] > misses[-1]
    plain = qwidget.analyze(*deep(100)).sensitivity(variants=["qint4"], method="estimate")
    assert plain.equals(analysis.sensitivity(variants=["qint4"], method="estimate"))


def test_channels_that_all_err_alike_are_not_taken_for_independent():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64, bias=False), nn.Linear(64, 32, bias=False))
    model[0].weight.data[:] = torch.randn(16)
    model[1].weight.data += torch.randn(32, 1)
    analysis = qwidget.analyze(model, torch.randn(32, 16) + 3, forward=lambda m, x: m(x) + torch.arange(32) * 1e3)
    both = analysis.sensitivity(variants=[], method="estimate").merge(analysis.sensitivity(variants=[]), on=KEY)
    np.testing.assert_allclose(both.current_SQNR_x, both.current_SQNR_y, atol=2)


@pytest.mark.parametrize("backend", ["w8a8", "fp8_dynamic", "w4a16"])
def test_groups_blocks_and_dynamic_ranges_are_estimated(backend):
    model, data = deep(100)
    analysis = qwidget.analyze(model[-10:], data, backend=backend)
    options = {"variants": ["mxfp8", "nvfp4"], "metrics": "SQNR"}
    both = analysis.sensitivity(method="estimate", **options).merge(analysis.sensitivity(**options), on=KEY)
    assert not both.exact_x.any()
    for variant in ("current", "mxfp8", "nvfp4"):
        np.testing.assert_allclose(both[f"{variant}_SQNR_x"], both[f"{variant}_SQNR_y"], atol=1.5)


def test_probes_that_take_turns_give_the_same(monkeypatch):
    model, data = deep(100)
    together = qwidget.analyze(model[-4:], data).sensitivity(variants=[], method="estimate")
    monkeypatch.setattr(projection, "_SMALL_ROUND", 0)
    monkeypatch.setattr(gradients, "_SMALL_BYTES", 0)
    assert qwidget.analyze(model[-4:], data).sensitivity(variants=[], method="estimate").equals(together)


def test_repairs_count_in_an_estimate():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 4))
    analysis = qwidget.analyze(model, torch.randn(64, 32) + 3)
    analysis.set_dtype("2", "qint5", stub="weight")
    plain = analysis.sensitivity("2", variants=[]).current_SQNR[0]
    analysis.configure("2", rounding="gptq", correct_bias=True, rescale=0.5)
    both = analysis.sensitivity(variants=[], method="estimate").merge(analysis.sensitivity(variants=[]), on=KEY)
    assert both.current_SQNR_y[both.dtype_y == "qint5"].item() > plain + 3
    np.testing.assert_allclose(both.current_SQNR_x, both.current_SQNR_y, atol=1)


def reads_its_first_token(m, x):
    x = m.b(m.a(x).softmax(1).transpose(1, 2) @ x @ x.transpose(1, 2)).transpose(1, 2) + x
    return m.head(m.d(m.c(x).tanh())[:, 0])


@pytest.mark.parametrize("backend", ["symmetric", "w8a8", "onnxruntime_dynamic", "w4a16"])
def test_rows_that_no_output_depends_on_change_nothing(backend, monkeypatch):
    torch.manual_seed(0)
    widths = {"a": (32, 32), "b": (6, 6), "c": (32, 48), "d": (48, 32), "head": (32, 2)}
    model = zoo.Wired(reads_its_first_token, **{name: nn.Linear(*each) for name, each in widths.items()})
    x = torch.randn(8, 6, 32)

    def estimates():
        return qwidget.analyze(model, x, backend=backend).sensitivity(variants=[], metrics="SQNR", method="estimate")

    skipping = estimates()
    both = skipping.merge(qwidget.analyze(model, x, backend=backend).sensitivity(variants=[]), on=KEY)
    np.testing.assert_allclose(both.current_SQNR_x, both.current_SQNR_y, atol=1.5)
    assert not skipping.exact.any()
    monkeypatch.setattr(gradients, "live_rows", lambda _: None)
    both = skipping.merge(estimates(), on=KEY)
    np.testing.assert_allclose(both.current_SQNR_x, both.current_SQNR_y, atol=0.01)


def test_the_first_batch_runs_its_layers_only_with_changed_weights():
    model, data = deep(100)

    def estimates(**options):
        analysis = qwidget.analyze(model[-7:], data[0], **options)
        with torch.profiler.profile() as profile:
            table = analysis.sensitivity(variants=[], method="estimate")
        return table, sum(event.name == "aten::linear" for event in profile.events())

    (table, calls), (without_room, more_calls) = estimates(), estimates(memory_limit=0)
    assert (calls, more_calls) == (3, 6)
    assert table.equals(without_room)


def with_a_bias_for_each_token():
    def run(m, x):
        return m.head(F.linear(x, m.layer.weight, m.positions.weight)[:, 0])

    return zoo.Wired(run, layer=nn.Linear(32, 32), positions=nn.Embedding(6, 32), head=nn.Linear(32, 4))


def with_a_fake_quantized_weight_transposed():
    def run(m, x):
        return m.head(F.linear(x, m.fake(m.layer.weight).t())[:, 0])

    fake = torch.ao.quantization.default_weight_fake_quant()
    model = zoo.Wired(run, layer=nn.Linear(32, 32), fake=fake, head=nn.Linear(32, 4))
    model(torch.randn(6, 6, 32))
    return model.eval()


def with_tiny_gradients():
    return zoo.Wired(lambda m, x: m.head(m.layer(x * 1e25) * 1e-25), layer=nn.Linear(32, 32), head=nn.Linear(32, 4))


def in_inference_mode():
    run = torch.inference_mode()(lambda m, x: m.head(m.layer(x).tanh()[:, 0]))
    return zoo.Wired(run, layer=nn.Linear(32, 32), head=nn.Linear(32, 4))


@pytest.mark.parametrize(
    "make",
    [with_a_bias_for_each_token, with_a_fake_quantized_weight_transposed, with_tiny_gradients, in_inference_mode],
)
def test_an_unusual_linear_layer_is_estimated(make):
    torch.manual_seed(0)
    analysis = qwidget.analyze(make(), torch.randn(6, 6, 32))
    estimates = analysis.sensitivity(variants=[], metrics="SQNR", method="estimate")
    both = estimates.merge(analysis.sensitivity(variants=[], metrics="SQNR"), on=KEY)
    assert not estimates.exact.any()
    np.testing.assert_allclose(both.current_SQNR_x, both.current_SQNR_y, atol=1.5)
