import re
import sys

import pytest
import torch
from markupsafe import escape
from torch import nn

import qwidget
from qwidget.widgets.panels.deploy import speed_text
from tests.export.running import quiet_openvino
from tests.widgets.screen import HOSTILE_NAME


@pytest.fixture
def analysis():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module(HOSTILE_NAME, nn.Linear(8, 24))
    model.add_module("last", nn.Linear(24, 24))
    analysis = qwidget.analyze(model, torch.randn(16, 8), backend="onnxruntime")
    analysis.set_dtype(HOSTILE_NAME, "fp32", "weight")
    return analysis


def measure(screen):
    screen.control("Measure").click()
    screen.dashboard.wait()


def test_one_click_measures_and_an_edit_outdates_it(analysis, screen):
    screen.open("Deploy")
    measure(screen)
    assert "Integer kernels do 75.0% of the multiplying; 1 op in float." in screen.text("qw-deploy-verdict")
    found = analysis.benchmark()
    assert f"{found.SQNR:.1f} dB{analysis.error().SQNR['0']:.1f} dB" in screen.text("qw-deploy-figures")
    assert f"{HOSTILE_NAME}Gemm25.0%its weight is not quantized" in screen.text("qw-fallbacks")
    assert "<img" not in screen.markup("qw-fallbacks")

    analysis.reset()
    screen.dashboard.wait()
    assert screen.text("qw-deploy-verdict").startswith("Out of date.")
    assert "qw-stale" in screen.markup("qw-deploy-figures")
    analysis.undo()
    screen.dashboard.wait()
    assert "qw-stale" not in screen.markup("qw-deploy-figures")

    screen.click("qw-fallbacks", escape(HOSTILE_NAME))
    assert list(screen.dashboard.selected) == [(HOSTILE_NAME, "weight")]

    screen.open("Deploy")
    analysis.reset()
    measure(screen)
    assert "all of the multiplying" in screen.text("qw-deploy-verdict")
    analysis.undo()
    screen.dashboard.wait()
    assert "1 op in float" in screen.text("qw-deploy-verdict")


def test_a_fallback_leads_to_the_site_that_is_in_the_way(analysis, screen):
    analysis.reset()
    analysis.set_dtype(HOSTILE_NAME, "fp32", "output")
    screen.open("Deploy")
    measure(screen)
    assert "its input is not quantized" in screen.text("qw-fallbacks")
    screen.dashboard.prefixes = "last"
    screen.click("qw-fallbacks", "last")
    assert list(screen.dashboard.selected) == [(HOSTILE_NAME, "output")]
    assert (HOSTILE_NAME, "output") in screen.table().index


def test_it_says_when_openvino_narrows_float(screen):
    openvino = quiet_openvino()
    is_narrow = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != openvino.Type.f32
    screen.open("Deploy")
    screen.control("Runtime").value = "openvino"
    measure(screen)
    assert "OpenVINO with its default options" in screen.text("qw-deploy-figures")
    assert ("compute float ops in" in screen.text("qw-deploy-figures")) == is_narrow


def test_without_the_runtime_it_names_the_extra(screen, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    screen.open("Deploy")
    measure(screen)
    assert "pip install 'qwidget[onnx]'" in screen.text("qw-notice")
    assert not screen.control("Measure").disabled
    screen.click("qw-notice", "Dismiss")


def test_a_kernel_that_is_worse_than_predicted_is_pointed_out(show, monkeypatch):
    monkeypatch.setattr("qwidget.export.onnx.optimizer._AMPLE_DB", -999)  # or the export would keep it in float
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    with torch.no_grad():
        model.weight[0], model.bias[0] = 1e-9, 500  # a bias beyond int32
    analysis = qwidget.analyze(model, torch.rand(16, 8), backend="onnxruntime")
    screen = show(analysis)
    screen.open("Deploy")
    measure(screen)
    found = analysis.benchmark()
    assert f"is {found.predicted_SQNR - found.SQNR:.1f} dB below the prediction" in screen.text("qw-deploy-verdict")


def test_under_kl_it_is_measured_on_the_runtime_too(show):
    torch.manual_seed(0)
    analysis = qwidget.analyze(nn.Linear(8, 8), torch.randn(16, 8), backend="onnxruntime", objective="KL")
    screen = show(analysis)
    screen.open("Deploy")
    measure(screen)
    row = re.search("<td>KL</td><td>(.*?)</td><td>(.*?)</td><td>(.*?)</td>", screen.markup("qw-deploy-figures"))
    assert list(map(float, row.groups())) == pytest.approx([0, *[analysis.error().KL.item()] * 2], rel=0.1)
    assert "in half of the rounds" in screen.text("qw-deploy-verdict")


def test_a_speed_is_called_faster_only_beyond_its_spread():
    assert speed_text(1.3, 0.9, 1.6)[0] == "About as fast as float"
    assert speed_text(1.3, 1.2, 1.6) == ("1.30× as fast as float", "1.20 to 1.60 in half of the rounds")
    assert speed_text(0.5, 0.4, 0.8) == ("2.00× as slow as float", "1.25 to 2.50 in half of the rounds")


def test_another_tool_s_call_is_offered_only_for_a_recipe_that_it_takes(show):
    torch.manual_seed(0)
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(32, 8)), torch.randn(4, 32), backend="w4a16")
    analysis.set_dtype("0", "qint8")
    screen = show(analysis)
    screen.open("Deploy")
    screen.click("qw-configs", "torchao")
    screen.dashboard.wait()
    assert screen.text("qw-configs").endswith('analysis.config_for("torchao"), filter_fn=None)Copy')
    analysis.configure("0", observer="mse")
    screen.dashboard.wait()
    assert "torchao cannot be told" in screen.text("qw-configs")
    assert screen.text("qw-configs").endswith("What fits is Observer: minmax.")
