"""What the dashboard shows, checked against the tables of an analysis that no dashboard has touched."""

import re

import ipywidgets
import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget.widgets.controls.markup import MarkupView
from tests.widgets.screen import HOSTILE_NAME, hostile_analysis

ROUNDS, CLIPS = ("class_head.hidden", "output"), ("box_head.mul", "output")
VARIANTS = ["current", "clip", "round", "qint8", "qint16", "qint8-qint16", "fp16", "cumulative", "tuned_cumulative"]


def sensitivity(analysis, output, **options):
    return analysis.sensitivity(output_names=output, **options).set_index(["op_name", "fake_stub_type"])


@pytest.mark.parametrize("metric", ["SQNR", "L1", "COSINE"])
def test_every_column_matches_the_report_after_a_flip(screen, metric):
    screen.flip(*ROUNDS, "qint16")
    screen.dashboard.metric, screen.dashboard.output_names = metric, "logits"
    screen.dashboard.wait()
    fresh = qwidget.demo()
    fresh.set_dtype(ROUNDS[0], "qint16", stub="output")
    shown, expected = screen.table(), sensitivity(fresh, "logits")
    for variant in VARIANTS:
        np.testing.assert_allclose(shown[variant], expected.loc[shown.index, f"{variant}_{metric}"], rtol=1e-9)
        assert set(shown[f"{variant}_state"]) == {"MEASURED"}
    assert shown.dtype.tolist() == expected.loc[shown.index, "dtype"].tolist()


def test_each_row_is_read_at_its_worst_output(screen):
    assert screen.table().nsmallest(2, "current").output.to_dict() == {ROUNDS: "logits", CLIPS: "boxes"}
    screen.flip(*CLIPS, "fp32")
    screen.dashboard.wait()
    assert screen.table().output[CLIPS] == "boxes"


def test_the_headline_gives_the_error_and_its_change(analysis, screen):
    before = analysis.error().SQNR["logits"]
    screen.click("qw-cause", "Apply fix")
    screen.dashboard.wait()
    after = analysis.error().SQNR["logits"]
    assert f"logits · SQNR {after:.1f} dB +{after - before:.1f} " in screen.text("qw-headline")
    assert "qw-better" in screen.part("qw-headline").state.html


def test_a_change_that_chance_could_make_is_called_noise(screen, monkeypatch):
    def a_decibel(study, plan, metric):
        yield
        return np.ones(2)

    monkeypatch.setattr("qwidget.reports.error.noise", a_decibel)
    screen.flip("block.conv2", "weight", "qint16")
    screen.dashboard.wait()
    assert "within noise" in screen.text("qw-headline")
    assert not re.search(r"qw-better|qw-worse|[+−]0\.0\b", screen.markup("qw-headline"))


def test_gain_is_what_making_the_site_float_gives(analysis, show):
    screen = show(analysis, output_names="logits")
    screen.widgets(ipywidgets.ToggleButtons)[0].value = "gain"
    screen.dashboard.wait()
    fresh = qwidget.demo()
    before = fresh.error().SQNR["logits"]
    fresh.set_dtype(ROUNDS[0], "fp32", stub="output")
    assert screen.table().gain.idxmax() == ROUNDS
    assert screen.table().gain.max() == pytest.approx(fresh.error().SQNR["logits"] - before)


def test_filters_act_on_both_tables_from_either_side(screen):
    screen.control("Prefix").value = "block., stem"
    screen.dashboard.types = nn.Conv2d
    assert (screen.dashboard.prefixes, screen.control("Type").label) == (["block.", "stem"], "Conv2d")
    for tab, table in (("Sensitivity", "qw-sites"), ("Per layer", "qw-layers")):
        screen.open(tab)
        assert set(screen.table(table).index.get_level_values("op")) == {"stem.0", "block.conv1", "block.conv2"}


def test_a_mistyped_prefix_shows_no_rows_and_the_nearest_names(screen):
    screen.control("Prefix").value = "blok"
    assert "block." in screen.text("qw-hint")
    assert screen.table().empty
    screen.dashboard.prefixes = None
    assert (len(screen.table()), screen.text("qw-hint"), screen.control("Prefix").value) == (17, "", "")


def test_filters_that_leave_nothing_are_no_failure(screen):
    screen.dashboard.prefixes, screen.dashboard.types = "stem", "linear"
    for tab in ("Per layer", "Advice", "Tune", "History", "Sensitivity"):
        screen.open(tab)
    assert screen.table().empty


@pytest.mark.parametrize("name", ["prefixes", "types", "output_names", "metric", "selected", "colour"])
def test_unknown_names_are_refused(analysis, name):
    with pytest.raises(qwidget.QwidgetError, match="Unknown"):
        analysis.widget(**{name: "nonesuch"})


def test_a_refused_trait_keeps_its_value(screen):
    with pytest.raises(qwidget.QwidgetError, match="SQNR"):
        screen.dashboard.metric = "SNQR"
    with pytest.raises(qwidget.QwidgetError, match="sensitivity"):
        screen.dashboard.metric = "kl"
    assert screen.dashboard.metric == "SQNR"


def test_the_selection_is_shared_with_python(screen):
    seen = []
    screen.dashboard.observe(lambda change: seen.append(change["new"]), "selected")
    screen.tell_table("select", CLIPS)
    screen.dashboard.selected = "block.conv1"
    assert seen == [[CLIPS], [("block.conv1", "weight"), ("block.conv1", "output")]]
    assert screen.text("qw-site-name").startswith("block.conv1")
    screen.dashboard.selected = None
    assert screen.dashboard.selected == []


def test_flipping_all_that_is_filtered_is_one_undo_step(analysis, show):
    screen = show(analysis, prefixes="block.")
    screen.click("qw-bulk", "16")
    assert set(analysis.sites().query("dtype == 'qint16'").op_name) == {"block.conv1", "block.conv2", "block.add"}
    screen.control("Undo").click()
    assert not analysis.recipe.edits


def test_the_8_button_returns_to_the_backends_own_grid(show):
    analysis = qwidget.analyze(nn.Linear(4, 4), torch.randn(8, 4), backend="pytorch")
    screen = show(analysis)
    site = screen.table().query("dtype == 'quint8'").index[0]
    screen.flip(*site, "qint16")
    screen.flip(*site, "qint8")
    assert not analysis.recipe.edits


def test_the_inspector_shows_clipping_and_a_drag_cures_it(analysis, screen):
    screen.dashboard.selected = CLIPS
    screen.dashboard.wait()
    share = analysis.local_error(prefixes=CLIPS[0]).clipped_share.item()
    assert f"{share:.1%} clipped" in screen.text("qw-facts")
    histogram = screen.part("qw-range")
    reach = max(np.abs(histogram.state.site["edges"]))
    assert reach > 2 * histogram.state.site["grid"]["high"]
    histogram.receive({"name": histogram.state.site["name"], "range": [-5, 5]})
    screen.dashboard.wait()
    assert analysis.recipe.edits[0].range == (-5, 5)
    assert "0.0% clipped" in screen.text("qw-facts")
    screen.choose("observer", "mse")
    assert str(analysis.recipe.edits[0].observer) == "mse"


def test_a_dtype_in_the_inspector_goes_to_the_site_that_was_on_show(analysis, screen):
    dtypes = screen.part("qw-each-dtype")
    seen = dtypes.state.html
    screen.flip(*ROUNDS, "fp32")
    screen.dashboard.wait()
    assert screen.text("qw-site-name").startswith(CLIPS[0])
    dtypes.state.html = seen
    screen.click("qw-each-dtype", "int16")
    assert [(edit.op, edit.dtype) for edit in analysis.recipe.edits] == [(ROUNDS[0], "qint16")]


def test_the_per_layer_tab_jumps_to_the_worst_batch(analysis, screen):
    screen.open("Per layer")
    screen.click("qw-worst-input", "Show this batch")
    screen.dashboard.wait()
    np.testing.assert_allclose(screen.table("qw-layers").L1, qwidget.demo().compare_per_layer(batch="worst").L1)
    assert screen.table("qw-layers").new_SQNR.notna().all()


def test_the_worst_input_of_another_output_is_not_left_on_show(analysis, screen):
    screen.open("Per layer")
    worst = re.search(r"dB at (\w+)\.", screen.text("qw-worst-input"))[1]
    screen.control("Stop").click()
    screen.dashboard.output_names = {"logits", "boxes"} - {worst}
    assert screen.text("qw-worst-input") == ""


def test_advice_is_applied_and_history_goes_back(analysis, screen):
    screen.open("Advice")
    screen.click("qw-findings", "Apply")
    fresh = qwidget.demo()
    fresh.apply(fresh.advice().iloc[0])
    assert analysis.recipe == fresh.recipe
    screen.open("History")
    screen.click("qw-history", "Start")
    assert not analysis.recipe.edits


def test_tuning_changes_nothing_until_a_recipe_is_picked(analysis, screen):
    screen.open("Tune")
    screen.part("qw-target").value = 25
    screen.control("Tune").click()
    screen.dashboard.wait()
    assert screen.text("qw-verdict").startswith("Target met")
    assert not analysis.recipe.edits
    screen.click("qw-verdict", "Apply")
    assert analysis.error().SQNR.min() >= 25


def tune_to_budget(screen, percent):
    screen.open("Tune")
    screen.control("Tune to").value = "budget"
    screen.part("qw-budget").value = percent
    screen.control("Tune").click()
    screen.dashboard.wait()


def test_a_budget_is_a_share_of_the_current_cost(analysis, screen):
    screen.flip("stem.0", "output", "qint16")
    start = analysis.cost()["bits"]
    tune_to_budget(screen, 5)
    screen.click("qw-verdict", "Apply")
    bits, sqnr = analysis.cost()["bits"], analysis.error().SQNR.min()
    assert bits <= 1.05 * start
    assert sqnr > 25
    assert f"The best within the budget: {sqnr:.1f} dB for {bits / start - 1:+.1%} bits" in screen.text("qw-verdict")


def test_a_budget_that_cannot_be_kept_says_why(screen):
    tune_to_budget(screen, -20)
    assert screen.text("qw-verdict").startswith("Nothing is within the budget")
    assert "Allow int4" in screen.text("qw-verdict")
    tune_to_budget(screen, -100)
    assert "leaves no bits" in screen.text("qw-notice")
    screen.click("qw-notice", "Dismiss")


def test_a_saved_analysis_opens_read_only(analysis, screen, show, tmp_path):
    analysis.save(tmp_path / "demo.qwidget")
    loaded = qwidget.load(tmp_path / "demo.qwidget")
    saved = show(loaded)
    assert saved.text("qw-headline") == screen.text("qw-headline")
    np.testing.assert_array_equal(saved.table().current, screen.table().current)
    for tab in ("Per layer", "Advice", "Tune", "History"):
        saved.open(tab)
    assert "outliers" in saved.text("qw-findings")
    assert "Apply" not in saved.text("qw-findings")
    saved.open("Sensitivity")
    for site in saved.table().index:
        saved.dashboard.selected = site
    saved.flip(*ROUNDS, "qint16")
    assert "no model" in saved.text("qw-notice")
    assert not loaded.recipe.edits
    saved.click("qw-notice", "Dismiss")


def test_a_file_saved_before_any_work_opens_too(analysis, show, tmp_path):
    analysis.save(tmp_path / "demo.qwidget")
    saved = show(qwidget.load(tmp_path / "demo.qwidget"), selected=("block.conv1", "weight"))
    assert saved.table().current.isna().all()


def test_cache_outputs_are_left_out_until_asked_for(show):
    class Decoder(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return {"logits": logits, "past_key_values": (logits * 2, logits.tanh())}

    screen = show(qwidget.analyze(Decoder(4, 4), torch.randn(8, 4)))
    assert set(screen.table().output) == {"logits"}
    screen.dashboard.output_names = "past_key_values.1"
    screen.dashboard.wait()
    assert set(screen.table().output) == {"past_key_values.1"}
    assert set(screen.table().current_state) == {"MEASURED"}


def test_a_site_that_changes_the_outputs_shape_is_named(show):
    class Threshold(nn.Module):
        def forward(self, x):
            return x[x > 0]

    screen = show(qwidget.analyze(Threshold(), torch.tensor([[100.0, 0.01, 50.0]])))
    assert screen.table().current_state["input.x", "output"] == "FAILED"
    assert "input.x" in screen.text("qw-cause")


def test_names_are_escaped_everywhere(show):
    screen = show(hostile_analysis(), selected=HOSTILE_NAME)
    screen.flip(HOSTILE_NAME, "weight", "qint4")
    for tab in ("Advice", "History"):
        screen.open(tab)
    pages = [widget.state.html for widget in screen.widgets(MarkupView)]
    pages.append(screen.dashboard._repr_mimebundle_()["text/html"])
    assert sum("&lt;img" in page for page in pages) >= 4
    assert not any("<img" in page for page in pages)


@pytest.mark.parametrize(("output", "fix"), [("logits", "Try int16"), ("boxes", "Try a wider range")])
def test_the_sweep_alone_offers_a_fix_that_works(analysis, show, monkeypatch, output, fix):
    monkeypatch.setattr("qwidget.widgets.panels.cause.Cause._main_finding", lambda *_: None)
    show(analysis, output_names=output).click("qw-cause", fix)
    assert analysis.error().SQNR[output] > 30
