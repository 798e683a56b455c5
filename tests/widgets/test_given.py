"""The dashboard and the report of another tool's model."""

import copy
import html
import json
import re

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import qwidget
from tests.sites.checkpoints import BATCH, INT4, INT8, LAYER, STATIC, altered, compressed, decibels, language_model

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
OUT, QUERY, KEY = (f"{LAYER}.self_attn.{each}_proj" for each in "oqk")


@pytest.fixture
def pair():
    """A float model, and torchao's int4 version of it, whose first layer has scales that are three times too large."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
    theirs = copy.deepcopy(model)
    ao.quantize_(theirs, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16)))
    theirs[0].weight.scale.mul_(3)
    return model, theirs


@pytest.fixture
def analysis(pair):
    return qwidget.analyze(pair[0], X, quantized=pair[1])


@pytest.fixture(scope="module")
def llama():
    return language_model()


def copied(screen, **variables):
    """The analysis that Copy as Python makes."""
    code = html.unescape(re.search('data-copy="([^"]*)"', screen.markup("qw-copy"))[1])
    exec(code.removeprefix("# "), variables := {"qwidget": qwidget, **variables})
    return variables["analysis"]


def test_the_inspector_sets_their_error_beside_nearest_rounding(pair, analysis, show):
    def alone(weight):
        swapped = copy.deepcopy(model)
        swapped[0].weight.data = weight
        return decibels(model(X).detach(), swapped(X).detach())

    (model, theirs), screen = pair, show(analysis)
    groups = model[0].weight.data.view(-1, 16)
    scale = groups.abs().amax(1, keepdim=True) / 7.5
    given, nearest = (
        alone(theirs[0].weight.dequantize()),
        alone(((groups / scale).round().clamp(-8, 7) * scale).view(32, 32)),
    )
    assert screen.text("qw-provenance") == (
        "◆ Given by the quantized Sequential · torchao · weights as qint4 in groups of 16"
    )
    assert screen.text("qw-cause").startswith("The main cause is codes that are worse than nearest rounding at 0.")
    shown = [float(each.replace("−", "-")) for each in re.findall(r"(−?[\d.]+) dB", screen.text("qw-given-choice"))]
    assert shown == pytest.approx([given, nearest, nearest - given], abs=0.3)
    assert screen.text("qw-given-choice").endswith("more harm than nearest rounding.")
    # Every format in the list is a new quantization, and theirs is none of them.
    assert "aria-current" not in screen.markup("qw-each-dtype")
    assert re.search('selected="True"[^>]*>given<', screen.markup("qw-repair-choices"))

    histogram, step = screen.part("qw-range").state.site, theirs[0].weight.scale.max().item()
    assert histogram["grid"]["fixed"]["lines"] == pytest.approx([code * step for code in range(-8, 8)])
    assert (histogram["grid"]["low"], histogram["grid"]["high"]) == pytest.approx((-8 * step, 7 * step))
    assert histogram["given"]
    assert not histogram["movable"]


def test_one_click_quantizes_anew_and_one_gives_back(pair, analysis, show):
    screen, start = show(analysis, background=False), analysis.error().SQNR["0"]
    screen.click("qw-given-choice", "Anew")
    anew = analysis.error().SQNR["0"]
    assert anew > start + 10
    assert screen.table().given.tolist() == [0, 1]
    assert copied(screen, model=pair[0], data=X, quantized=pair[1]).recipe == analysis.recipe
    screen.flip("0", "weight", "qint8")
    assert copied(screen, model=pair[0], data=X, quantized=pair[1]).recipe == analysis.recipe
    screen.click("qw-given-choice", "Anew")  # which is in their scheme, as its number is
    assert analysis.error().SQNR["0"] == anew
    screen.click("qw-given-choice", "◆ As given")
    assert not analysis.recipe.edits

    screen.flip("0", "weight", "qint8")
    screen.dashboard.selected = None
    screen.click("qw-bulk", "Anew")
    assert analysis.sites().dtype.tolist() == ["qint8", "qint4"]
    assert not analysis.sites().given.any()
    assert "Anew" not in screen.text("qw-bulk")
    screen.dashboard.selected = "2"
    screen.click("qw-bulk", "Give back")
    screen.open("Graph")
    assert json.loads(screen.part("qw-graph-view").state.recipe)["given"] == [1]
    screen.control("Undo").click()
    assert not analysis.sites().given.any()


def test_giving_back_ends_a_rescaling_that_reaches_the_site(analysis, show):
    start = analysis.error().SQNR["0"]
    analysis.configure("2", rescale=0.5)  # which divides the rows of the layer before it
    screen = show(analysis, background=False)
    assert screen.table().given.tolist() == [0, 0]
    screen.dashboard.selected = "0"
    screen.click("qw-given-choice", "◆ As given")
    assert analysis.sites().given.all()
    assert analysis.error().SQNR["0"] == start


def test_the_report_and_a_saved_analysis_show_what_is_given(analysis, show, tmp_path):
    analysis.configure("2", given=False)
    live = show(analysis, background=False)
    analysis.save(tmp_path / "saved.qwidget")
    opened = qwidget.load(tmp_path / "saved.qwidget")
    screen = show(opened, background=False)
    for part in ("qw-provenance", "qw-given-choice"):
        assert screen.text(part) == live.text(part)
    assert screen.markup("qw-given-choice").count("disabled") == 2
    assert screen.part("qw-range").state.site["grid"] == live.part("qw-range").state.site["grid"]
    opened.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    data = json.loads(re.search("<script[^>]*application/json[^>]*>(.*?)</script>", page, re.S)[1])
    cells = data["tables"]["sensitivity"]["cells"]
    assert dict(zip(cells["op_name"], cells["given"], strict=True)) == {"0": "◆", "2": ""}
    assert data["graph"]["recipe"]["given"] == [0]


def test_a_static_input_shows_their_range_and_moves_with_its_joint_layers(llama, show, tmp_path):
    folder = altered(
        compressed(llama, tmp_path / "whole", INT8, STATIC),
        tmp_path / "w8a8",
        lambda tensors: tensors[f"{QUERY}.input_scale"].fill_(0.002),
    )
    analysis = qwidget.analyze(llama, BATCH, quantized=folder)
    screen = show(analysis, background=False, prefixes=QUERY)
    screen.dashboard.selected = (QUERY, "input")
    histogram = screen.part("qw-range").state.site
    assert histogram["grid"]["high"] == pytest.approx(127 * 0.002)
    assert histogram["given"]
    assert histogram["movable"]
    assert screen.text("qw-given-choice").endswith("more harm than a range calibrated here.")
    assert re.search('selected="True"[^>]*>given<', screen.markup("qw-choices"))
    screen.open("Advice")
    assert "Widen the range of" in screen.text("qw-findings")
    assert "will not help" not in screen.text("qw-findings")  # since a flip would give it a new range
    screen.choose("observer", None)
    assert {edit.op for edit in analysis.recipe.edits} == {QUERY, KEY, f"{LAYER}.self_attn.v_proj"}
    screen.open("Deploy")
    assert screen.control("Save as").value == "w8a8-edited"
    assert screen.text("qw-export").startswith("Export writes a copy of w8a8, with your edits, as a compressed-tensors")
    assert screen.text("qw-configs").endswith("torchaollm-compressor")


def test_copy_as_python_keeps_joint_layers_apart(llama, show, tmp_path):
    folder, apart = compressed(llama, tmp_path, INT4), qwidget.Backend.preset("w4a16", joint_layers=False)
    analysis = qwidget.analyze(llama, BATCH, quantized=folder, backend=apart)
    analysis.set_dtype(QUERY, "qint8")
    screen = show(analysis, wait=False, prefixes=QUERY)
    screen.control("Stop").click()
    assert copied(screen, model=llama, data=BATCH, quantized=folder).recipe == analysis.recipe
