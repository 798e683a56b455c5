"""All that is on screen at once speaks of the same sites, output and recipe, and each click does what it says."""

import re

import ipywidgets
import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget.widgets.panels.tune import TuneTab

ROUNDS, CLIPS = ("class_head.hidden", "output"), ("box_head.mul", "output")
WEIGHT = ("block.conv1", "weight")


class Heads(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 4) for _ in names)
        self.names = names

    def forward(self, x):
        return {name: head(x) for name, head in zip(self.names, self.heads, strict=True)}


def small(*names, **options):
    torch.manual_seed(0)
    return qwidget.analyze(Heads(*names), torch.randn(16, 8), **options)


def edited(analysis):
    return {edit.site for edit in analysis.recipe.edits}


def test_set_flips_the_selection_that_can_be_seen(analysis, screen):
    screen.control("Stop").click()
    screen.tell_table("select", CLIPS)
    assert screen.text("qw-bulk").startswith("Set 1 selected")
    screen.click("qw-bulk", "16")
    assert edited(analysis) == {CLIPS}
    screen.tell_table("select", ROUNDS, WEIGHT)
    screen.dashboard.prefixes = "block."
    screen.click("qw-bulk", "4")
    assert edited(analysis) == {CLIPS, WEIGHT}
    screen.dashboard.prefixes, screen.dashboard.selected = None, "flatten"
    assert screen.text("qw-bulk") == ""
    assert screen.text("qw-site-name").startswith("flattenNo site")


def test_the_sentence_and_advice_follow_the_output(show, analysis):
    screen = show(analysis, output_names="boxes")
    assert re.match("The main cause at boxes is clipping.* box_head.mul ", screen.text("qw-cause"))
    screen.open("Advice")
    cards, before = screen.text("qw-findings"), analysis.error().SQNR["boxes"]
    assert "class_head" not in cards
    screen.click("qw-findings", "Apply")
    assert f"+{analysis.error().SQNR['boxes'] - before:.1f} dB at boxes" in cards


def test_the_inspector_follows_the_filters_the_selection_and_the_ranking(screen):
    dashboard = screen.dashboard
    dashboard.selected = CLIPS
    dashboard.prefixes = "block."
    assert screen.text("qw-site-name").startswith("block.add")
    dashboard.types = "linear"
    assert screen.text("qw-site-name").startswith("Select a site")
    dashboard.types = None
    assert screen.text("qw-site-name").startswith("block.add")
    screen.click("qw-neighbours", "stem.0")
    assert (dashboard.prefixes, dashboard.selected) == ([], [("stem.0", "output")])
    screen.click("qw-site-name", "×")
    assert dashboard.selected == []

    screen.widgets(ipywidgets.ToggleButtons)[0].value = "gain"
    dashboard.wait()
    for site, row in screen.table().iterrows():
        dashboard.selected = site
        assert f"SQNR at {row.output}," in screen.text("qw-facts")
        assert f"rounding {row['round']:.1f} dB" in screen.text("qw-facts")


def test_the_inspector_keeps_its_site_under_the_pointer(analysis, screen):
    presence, choices = screen.part("qw-presence"), screen.markup("qw-choices")
    presence._handle_custom_msg({"aiming": True}, [])
    analysis.set_dtype(ROUNDS[0], "fp32", stub="output")
    screen.dashboard.wait()
    assert screen.text("qw-site-name").startswith(ROUNDS[0])
    presence._handle_custom_msg({"aiming": False}, [])
    assert screen.text("qw-site-name").startswith(CLIPS[0])
    screen.part("qw-choices").state.html = choices  # the page is a moment behind
    screen.choose("observer", "mse")
    assert edited(analysis) == {ROUNDS}


def test_a_range_on_many_channels_only_caps_them(analysis, screen):
    screen.dashboard.selected = WEIGHT
    histogram = screen.part("qw-range")
    row, (low, high) = histogram.state.site["name"], histogram.state.site["grid"]["widest"]
    histogram.receive({"name": row, "range": [2 * low, 2 * high]})
    assert not analysis.recipe.edits
    before = analysis.sites()
    histogram.receive({"name": row, "range": [low / 2, high / 2]})
    assert analysis.local_error(prefixes=WEIGHT[0]).clipped_share.max() > 0.01
    histogram.receive({"name": row, "range": [low, high]})
    assert analysis.sites().scale.map(str).equals(before.scale.map(str))


def test_per_channel_is_not_offered_where_it_would_undo_a_wider_range(analysis, screen):
    screen.dashboard.selected = CLIPS
    assert "disabled" not in screen.markup("qw-choices")
    analysis.configure(CLIPS[0], range=5)
    screen.dashboard.wait()
    assert re.search('clip again[^>]*><input[^>]* disabled="', screen.markup("qw-choices"))


def test_a_change_is_that_of_the_step_just_taken_at_each_output(analysis, screen):
    steps = [analysis.error().SQNR]
    for site, change in ((ROUNDS, {"dtype": "qint16"}), (CLIPS, {"range": 5})):
        analysis.configure(site[0], stub=site[1], **change)
        steps.append(analysis.error().SQNR)
    screen.control("Undo").click()
    screen.open("History")
    loss = steps[2].boxes - steps[1].boxes
    assert f"boxes · SQNR {steps[1].boxes:.1f} dB −{loss:.1f} " in screen.text("qw-headline")
    assert f"logits · SQNR {steps[1].logits:.1f} dB no change" in screen.text("qw-headline")
    gain = steps[1].logits - steps[0].logits
    assert f"{steps[1].logits:.1f} dB+{gain:.1f}{steps[1].boxes:.1f} dBno change" in screen.text("qw-history")
    assert f"dBno change{steps[2].boxes:.1f} dB+{loss:.1f}" in screen.text("qw-history")


def test_top_1_is_for_class_scores_and_no_output_is_dropped_in_silence(show):
    analysis = small("a", "b", "c", "d", "logits")
    text, table = show(analysis).text("qw-headline"), analysis.error()
    assert f"logits · top-1 agreement {table.top1_agreement['logits']:.1%} on 16 samples" in text
    assert f"2 more outputs ≥ {table.SQNR.sort_values().iloc[3]:.1f} dB" in text
    assert "top-1" not in show(small("price")).text("qw-headline")


@pytest.mark.parametrize(("higher_is_better", "colour"), [(True, "qw-better"), (False, "qw-worse")])
def test_the_colour_of_a_task_metrics_change_follows_its_direction(show, higher_is_better, colour):
    def coarseness(outputs, batch):
        return 1 / len(outputs["a"].unique())

    screen = show(small("a", task_metric=coarseness, higher_is_better=higher_is_better))
    screen.flip("heads.0", "output", "qint4")
    screen.dashboard.wait()
    assert colour in screen.markup("qw-headline").partition("task metric")[2]


def test_kl_is_the_first_metric_where_it_is_the_objective(show):
    analysis = small("logits", objective="KL")
    screen = show(analysis)
    expected = analysis.sensitivity().set_index(["op_name", "fake_stub_type"]).current_KL
    np.testing.assert_allclose(screen.table().current, expected[screen.table().index])
    assert screen.text("qw-headline").startswith("KL ")
    for tab in ("Per layer", "Advice", "Tune", "History"):
        screen.open(tab)


def test_kl_comes_back_with_an_output_that_has_it(show):
    screen = show(small("logits", "boxes", objective="KL"))
    screen.dashboard.output_names = "boxes"
    assert screen.dashboard.metric == "SQNR"
    screen.dashboard.output_names = None
    assert screen.dashboard.metric == screen.control("Metric").value == "KL"
    screen.dashboard.metric = "L1"
    screen.dashboard.output_names = "logits"
    assert screen.dashboard.metric == "L1"


def test_an_edit_and_its_undo_are_judged_by_the_same_noise(analysis, screen, monkeypatch):
    def noisy_once_edited(study, plan, metric):
        yield
        return np.full(2, 99.0 if plan.edits else 0.0)

    monkeypatch.setattr("qwidget.reports.error.noise", noisy_once_edited)
    for step in (lambda: screen.flip(*ROUNDS, "qint4"), analysis.undo):
        step()
        screen.dashboard.wait()
        assert "within noise" in screen.text("qw-headline")


def test_a_fix_does_not_overwrite_a_range_unseen(analysis, show):
    analysis.configure(CLIPS[0], range=2.2)
    screen = show(analysis)
    if "Apply fix" in screen.text("qw-cause") and CLIPS[0] not in screen.text("qw-cause"):
        screen.click("qw-cause", "Apply fix")
        assert [edit.range for edit in analysis.recipe.edits if edit.site == CLIPS] == [(-2.2, 2.2)]
        analysis.undo()
    screen.open("Advice")
    assert "in place of the recipe's range -2.2..2.2" in screen.text("qw-findings")


def test_tune_keeps_to_the_filters_and_to_later_edits(analysis, show):
    screen = show(analysis, prefixes="class_head", output_names="logits")
    screen.open(TuneTab.title)
    screen.control("Tune").click()
    screen.dashboard.wait()
    assert "that passed the filters" in screen.text("qw-verdict")
    analysis.set_dtype(CLIPS[0], "fp16")
    screen.dashboard.wait()
    assert "edited since" in screen.text("qw-verdict")
    screen.click("qw-verdict", "Apply")
    assert {op.partition(".")[0] for op, _ in edited(analysis) - {CLIPS}} == {"class_head"}
    assert CLIPS in edited(analysis)


def test_without_its_model_an_analysis_walks_its_history_and_leaves_nothing_pending(show, tmp_path):
    analysis = small("a")
    analysis.error()
    analysis.configure("heads.0", range=0.1)
    analysis.configure("heads.0", range=0.5)
    show(analysis).dashboard.close()
    analysis.configure("heads.0", range=0.7)
    analysis.undo()
    analysis.save(tmp_path / "small.qwidget")
    loaded = qwidget.load(tmp_path / "small.qwidget")
    screen = show(loaded, selected=("heads.0", "output"))
    assert screen.part("qw-range").state.site["grid"]["high"] == pytest.approx(0.5, rel=0.01)
    screen.control("Redo").click()
    screen.dashboard.wait()
    assert screen.part("qw-range").state.site["grid"]["high"] == pytest.approx(0.7, rel=0.01)
    assert screen.text("qw-headline").startswith("SQNR not saved")
    assert screen.table().current_state["heads.0", "output"] == "EMPTY"
    screen.open("History")
    assert "…" not in screen.text("qw-history") + screen.text("qw-cause")
    assert not screen.control("Undo").disabled
    screen.click("qw-history", "Start")
    assert not loaded.recipe.edits


def test_without_its_model_the_histogram_shows_the_values_that_clip(show, tmp_path):
    torch.manual_seed(0)
    x = torch.randn(64, 8)
    qwidget.analyze(nn.Identity(), 3 * x, calibration=x).save(tmp_path / "loud.qwidget")
    screen = show(qwidget.load(tmp_path / "loud.qwidget"), selected="input.input")
    shown = screen.part("qw-range").state.site
    assert shown["source"] == "evaluation"
    assert shown["edges"][-1] == pytest.approx(3 * x.max().item())
    assert shown["grid"]["high"] == pytest.approx(x.abs().max().item(), rel=0.01)
    assert "not saved" not in screen.text("qw-facts")


def test_the_sentence_names_each_site_of_its_fix_once(screen):
    assert screen.text("qw-cause").endswith("give a new range to box_head.mul. Why?Apply fix")


def test_the_sentence_counts_the_sites_that_share_the_blame(show):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False))
    analysis = qwidget.analyze(model, torch.randn(64, 128), backend=qwidget.Backend("w4", weights="int4"))
    assert re.match(r"The main cause is rounding at \d and 1 more site\. ", show(analysis).text("qw-cause"))
