"""The choice of formats in a row, in Set, and in the inspector."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize

import qwidget

WEIGHT, INPUT = ("0", "weight"), ("0", "input")


def analysed(backend):
    torch.manual_seed(0)
    return qwidget.analyze(nn.Sequential(nn.Linear(256, 8)), torch.randn(4, 256), backend=backend)


def test_the_inspector_gives_each_formats_error_and_bits_and_a_click_takes_it(show):
    analysis = analysed("w4a16")
    screen = show(analysis, selected=WEIGHT)
    listed = screen.text("qw-each-dtype")
    assert screen.buttons(*WEIGHT) == ["4", "8", "f32"]
    assert screen.part("qw-range").state.site["grid"] is None
    assert "qint4 in groups of 128" in screen.text("qw-site-name")
    for name in ("mxfp4", "int4/32"):
        screen.click("qw-each-dtype", name)
        screen.dashboard.wait()
        bits = analysis.cost()["weight_bytes"] * 8 / (256 * 8)
        assert f"{name} {analysis.error().SQNR.item():.1f} {bits:g} bits" in listed
        assert screen.table().what_if[WEIGHT] == (name == "mxfp4")
    screen.choose("group_size", 64)
    fresh = analysed("w4a16")
    exec(analysis.recipe.to_python(), {"analysis": fresh})
    assert fresh.sites().group_size.tolist() == [64]


def test_a_range_turns_dynamic_and_back_and_set_reaches_every_dtype(show):
    analysis = analysed("w8a8")
    screen = show(analysis, selected=INPUT)
    assert "Observer" not in screen.text("qw-choices")
    screen.choose("dynamic", False)
    assert not analysis.sites().dynamic.any()
    assert "Observer" in screen.text("qw-choices")
    screen.choose("dynamic", "token")
    assert not analysis.recipe.edits
    screen.dashboard.selected = None
    assert "mxfp8" in screen.text("qw-bulk")
    assert "nf4" not in screen.text("qw-bulk")
    screen.part("qw-bulk").receive({"action": ["mxfp8"], "input": True})
    assert set(analysis.sites().dtype) == {"mxfp8"}


@pytest.mark.parametrize("by", ["row", "set", "inspector"])
def test_a_site_prepared_with_16_levels_can_be_given_all_256(show, by):
    torch.manual_seed(0)
    x, model = torch.randn(5000, 4), nn.Sequential(FakeQuantize(quant_min=0, quant_max=15))
    model(x)
    analysis = qwidget.analyze(model, x)
    screen = show(analysis)
    (site,) = screen.table().index

    def levels():
        screen.dashboard.wait()
        return len(analysis.quantized_model()(torch.linspace(-6, 6, 20000).view(-1, 4)).unique()), screen.pressed(*site)

    assert levels() == (16, "4")
    analysis.set_dtype(site[0], "qint8")  # which keeps the codes
    assert levels() == (16, "4")
    if by == "row":
        screen.flip(*site, "qint8")
    else:
        screen.click(*(("qw-bulk", "8") if by == "set" else ("qw-each-dtype", "int8")))
    assert levels() == (256, "8")
    assert f"int8 {analysis.error().SQNR.item():.1f} 8 bits" in screen.text("qw-each-dtype")
    screen.flip(*site, "quint8")
    assert levels() == (16, "4")


def test_before_advice_the_sentence_offers_a_dtype_that_the_target_runs(show, monkeypatch):
    monkeypatch.setattr("qwidget.widgets.panels.advice.Findings.in_view", lambda self: [])
    analysis = analysed("w4a16")
    show(analysis).click("qw-cause", "Try int8")
    assert [(edit.site, edit.dtype) for edit in analysis.recipe.edits] == [(WEIGHT, "qint8")]


@pytest.mark.parametrize("backend", ["symmetric", "w4a16", "onnxruntime"])
def test_tune_offers_only_dtypes_that_it_takes(show, backend):
    screen = show(analysed(backend))
    screen.open("Tune")
    menu = screen.control("May use")
    for index in range(len(menu.options)):
        menu.index = index
        screen.control("Tune").click()
        screen.dashboard.wait()
        assert not screen.text("qw-notice")
        assert " dB for " in screen.text("qw-verdict")
    assert "Apply these changes:\n0 weight: " in screen.markup("qw-scroll") or backend != "w4a16"
