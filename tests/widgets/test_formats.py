"""The choice of formats in a row, in Set, and in the inspector."""

import torch
from torch import nn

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
