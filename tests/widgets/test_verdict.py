"""The verdict in words, the comparison of two recipes, and the code that the dashboard copies."""

import html
import re

import pytest
import torch
from torch import nn

import qwidget
from qwidget.reports.verdict import RULE
from tests.widgets.test_repair import analysed, planted


def by_the_rule(name, value):
    """The word that the rule, as the user reads it, gives a figure."""
    limits = [float(each) for each in re.findall(r"[\d.]*\d", re.search(rf"{name} ([^;]*);", RULE)[1])]
    is_met = [value >= limit if name == "SQNR" else value <= limit for limit in limits]
    return ["Excellent", "Good", "Fair", "Poor", "Ruined"][[*is_met, True].index(True)]


def word(analysis):
    return re.search(r"verdict by these figures: (\w+)", analysis.summary())[1]


@pytest.mark.parametrize("objective", ["SQNR", "KL"])
def test_each_word_is_given_by_the_stated_rule(objective):
    torch.manual_seed(0)
    analysis, words = qwidget.analyze(nn.Identity(), 4 * torch.randn(64, 8), objective=objective), set()
    for power in range(-6, 6):
        analysis.configure("input.input", scale=2.0**power, dtype="qint16")
        assert word(analysis) == by_the_rule(objective, analysis.error()[objective].item())
        words.add(word(analysis))
    assert len(words) == 5
    analysis.set_dtype("*", "fp32")
    assert word(analysis) == "Float"


def test_a_fine_sqnr_is_no_praise_when_the_task_suffers_or_has_no_number():
    def small_values_kept(outputs, batch):
        return (outputs[:, 1] != 0).float().mean()

    torch.manual_seed(0)
    x = torch.rand(64, 2) * torch.tensor([1000, 1])
    assert word(qwidget.analyze(nn.Identity(), x)) == "Excellent"
    assert word(qwidget.analyze(nn.Identity(), x, task_metric=small_values_kept)) == "Ruined"
    assert word(qwidget.analyze(nn.Identity(), x, forward=lambda model, x: x[x[:, 1] > 0.5])) == "Unknown"


def test_a_tiny_kl_does_not_get_a_ruined_models_sentence(show, tmp_path):
    torch.manual_seed(0)
    analysis = qwidget.analyze(nn.Linear(8, 8), torch.randn(32, 8), objective="KL")
    screen = show(analysis)
    assert analysis.error().KL.item() < 1e-4
    assert screen.text("qw-grade") == "KL ≤ 0.001 Excellent"
    assert screen.text("qw-cause").startswith("Nothing needs mending.")
    analysis.configure("linear", scale=1000.0)
    screen.dashboard.wait()
    assert screen.text("qw-grade").endswith(by_the_rule("KL", analysis.error().KL.item()))
    assert "Nothing needs mending" not in screen.text("qw-cause")
    analysis.to_html(tmp_path / "report.html")
    assert f"<b>{word(analysis)}</b>: KL &gt; " in (tmp_path / "report.html").read_text("utf-8")


def test_the_copied_code_makes_the_same_analysis(show):
    model, data, calibration = planted()
    names = {"qwidget": qwidget, "model": model, "data": data, "calibration": calibration}
    analysis = qwidget.analyze(model, data, calibration=calibration, objective="KL")
    analysis.set_dtype("last", "qint4")
    code = html.unescape(re.search('data-copy="([^"]*)"', show(analysis).markup("qw-copy"))[1])
    exec(code.removeprefix("# "), names)
    assert names["analysis"].error().equals(analysis.error())


def test_two_entries_of_the_history_are_compared(show):
    analysis, fresh = analysed(), analysed()
    analysis.set_dtype("first", "qint16", stub="output")
    analysis.configure("last", stub="weight", dtype="qint4")
    screen = show(analysis)
    screen.open("History")

    def tick(position, is_on=True):
        screen.part("qw-history").receive({"action": [position, is_on], "input": True})
        screen.dashboard.wait()
        return screen.text("qw-comparison")

    def own_error(each):
        return each.sensitivity().set_index(["op_name", "fake_stub_type"]).current_SQNR["last", "weight"]

    assert tick(2) == "Tick two entries to compare them."
    text = tick(0)
    for letter, each in (("A", fresh), ("B", analysis)):
        error, top1 = each.error().SQNR.item(), r"([\d.]+%)?"
        assert re.search(f"{letter}{word(each)}{error:.1f} dB{top1}{each.cost().weight_bytes:.0f} B", text)
    assert "2 sites differ" in text
    assert f"last weightqint8 per channelqint4 per channel{own_error(fresh):.1f}{own_error(analysis):.1f}" in text
    assert "first outputqint8qint16" in tick(1)  # in place of the first tick
    screen.dashboard.prefixes = "last"
    assert "The filters hide 1 site." in screen.text("qw-comparison")
    assert len(analysis.recipe.edits) == 2

    screen.click("qw-history", "Start")
    analysis.set_dtype("last", "fp16")  # which drops the ticked entry
    screen.dashboard.wait()
    assert screen.text("qw-comparison") == "Tick two entries to compare them."
