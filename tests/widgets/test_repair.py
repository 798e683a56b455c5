"""The Repair button, and the inspector's choices of repairs."""

import html
import json
import re
import threading
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget.cures.repair import METHODS
from qwidget.fitting.batches import CalibrationBatches
from qwidget.jobs import Progress
from qwidget.widgets.work.pauses import PAUSES
from tests.browser.jupyter import until

BETWEEN, WEIGHT = ("first", "output"), ("last", "weight")


def planted():
    """One channel between the two layers is far larger than the rest, and the second layer makes up for it."""
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(first=nn.Linear(8, 8), last=nn.Linear(8, 4)))
    with torch.no_grad():
        model.first.weight[0] *= 50
        model.last.weight[:, 0] /= 50
    return model, torch.randn(64, 8), torch.randn(256, 8)


def analysed():
    model, data, calibration = planted()
    return qwidget.analyze(model, data, calibration=calibration)


def disabled(screen, css_class="qw-repair-choices"):
    """The reason that each disabled control gives, by its label."""
    controls = re.findall(r'<label title="([^"]*)">(.*?)</label>', screen.markup(css_class))
    return {
        re.sub("<select.*|<[^>]*>", "", inside).strip(): html.unescape(reason)
        for reason, inside in controls
        if " disabled=" in inside
    }


@pytest.fixture
def at_gptq(monkeypatch):
    """Holds a search as it comes to GPTQ. Gives the events that it has got there, and that it may go on."""
    reached, go_on, propose = threading.Event(), threading.Event(), METHODS["gptq"]

    def held(scope):
        while not go_on.wait(0.01):
            reached.set()
            yield Progress(0, 1)
        return (yield from propose(scope))

    monkeypatch.setitem(METHODS, "gptq", held)
    with PAUSES.waiting():  # as between cells, when the worker may run the model
        yield reached, go_on
    go_on.set()


def test_the_button_repairs_as_python_does_in_one_undo_step(show):
    analysis, fresh = analysed(), analysed()
    screen = show(analysis)
    screen.click("qw-repair", "Repair")
    screen.dashboard.wait()
    first = fresh.repair().steps.iloc[0]
    assert analysis.recipe == fresh.recipe
    assert f"Rescale +{first.after - first.before:.1f} dB" in screen.text("qw-repair-report")
    assert "rescale" in screen.table().repairs[WEIGHT]
    analysis.undo()
    screen.dashboard.wait()
    assert (analysis.recipe.edits, screen.text("qw-repair-report")) == ((), "")


def test_a_rescale_leaves_no_old_row_or_histogram(show):
    analysis, fresh = analysed(), analysed()
    screen = show(analysis, selected=BETWEEN)
    before = screen.part("qw-range").state.site["edges"][-1]
    screen.dashboard.selected = WEIGHT
    screen.choose("rescale", 0.5)
    screen.choose("rounding", "gptq")
    screen.dashboard.selected = BETWEEN
    screen.dashboard.wait()
    fresh.configure("last", rescale=0.5, rounding="gptq")
    expected = fresh.sensitivity().set_index(["op_name", "fake_stub_type"]).current_SQNR
    np.testing.assert_allclose(screen.table().current, expected[screen.table().index])
    shown = screen.part("qw-range").state.site
    assert shown["edges"][-1] < before / 10
    assert np.abs(shown["edges"]).max() == pytest.approx(shown["grid"]["high"], rel=0.5)


def test_gains_stream_in_and_a_stop_leaves_the_recipe_as_it_was(show, at_gptq):
    analysis, fresh = analysed(), analysed()
    screen = show(analysis)
    (step,) = fresh.repair("rescale").steps.itertuples()
    screen.click("qw-repair", "Repair")
    until(lambda: "GPTQ trying… Correct bias waiting" in screen.text("qw-repair-report"))
    assert f"Rescale +{step.after - step.before:.1f} dB at {step.sites} site" in screen.text("qw-repair-report")
    screen.click("qw-repair-report", "Stop")
    screen.dashboard.wait()
    assert screen.text("qw-repair-report").startswith("Stopped, and nothing was changed.")
    assert not analysis.recipe.edits
    screen.click("qw-repair-report", "Apply what helps")
    screen.dashboard.wait()
    assert analysis.recipe == fresh.recipe


def test_an_edit_during_the_search_stays_and_dates_its_gains(show, at_gptq):
    analysis, (reached, go_on) = analysed(), at_gptq
    screen = show(analysis)
    screen.click("qw-repair", "Repair")
    until(reached.is_set)
    screen.flip("last", "output", "qint16")
    go_on.set()
    screen.dashboard.wait()
    assert "for the recipe as it was when you pressed Repair" in screen.text("qw-repair-report")
    table = screen.table()
    assert (table.dtype["last", "output"], table.repairs[BETWEEN]) == ("qint16", "rescaled")


def test_the_button_keeps_to_the_filters_and_says_what_it_skipped(show):
    analysis, fresh = analysed(), analysed()
    screen = show(analysis, prefixes="first")
    screen.click("qw-repair", "Repair")
    screen.dashboard.wait()
    (skipped,) = fresh.repair(prefixes="first").skipped.itertuples()
    assert analysis.recipe == fresh.recipe
    assert {edit.op for edit in analysis.recipe.edits} <= {"first"}
    assert "the 2 sites of 5 that passed the filters" in screen.text("qw-repair-report")
    assert f"Rescale on first: {skipped.reason}" in screen.text("qw-repair-report")


def test_a_choice_that_the_layer_cannot_take_is_disabled_with_the_reason_of_python(show):
    analysis = analysed()
    screen = show(analysis, selected=("first", "weight"))
    (reason,) = disabled(screen).values()
    assert list(disabled(screen)) == ["Rescale"]
    with pytest.raises(qwidget.QwidgetError, match=re.escape(reason.removeprefix("Not for this layer: "))):
        analysis.configure("first", rescale=0.5)
    screen.dashboard.selected = WEIGHT
    screen.dashboard.wait()
    assert not disabled(screen)


def test_the_channels_of_the_input_level_out_beside_the_control(show):
    model, _, calibration = planted()
    screen = show(analysed(), selected=WEIGHT)

    def peaks():
        outline = np.abs(screen.channel_band().y)
        return np.maximum(outline[:16:2], outline[:15:-2])

    seen, weights = model.first(calibration).abs().amax(0), model.last.weight.abs().amax(0)
    np.testing.assert_allclose(peaks(), seen.detach(), rtol=1e-5)
    screen.choose("rescale", 0.5)
    screen.dashboard.wait()
    np.testing.assert_allclose(peaks(), (seen * weights).sqrt().detach(), rtol=1e-5)


@pytest.fixture
def threads(monkeypatch):
    """Those that have run the model on the calibration data."""
    found, run = set(), CalibrationBatches.run

    def noted(*arguments):
        for step in run(*arguments):
            found.add(threading.current_thread())
            yield step

    monkeypatch.setattr(CalibrationBatches, "run", noted)
    return found


def test_a_rescale_that_advice_offers_is_ready_before_the_click(show, threads):
    model, data, calibration = planted()
    analysis = qwidget.analyze(model, data, calibration=calibration, backend="w8a8")
    screen = show(analysis)
    screen.click("qw-cause", "Apply fix")
    screen.dashboard.wait()
    assert "rescale" in screen.table().repairs[WEIGHT]
    assert {thread.name for thread in threads} == {"qwidget-worker"}


@pytest.mark.parametrize("backend", ["symmetric", "w8a8"])
def test_choices_are_fitted_by_the_worker_and_only_while_the_user_waits(show, backend, threads):
    model, data, calibration = planted()
    analysis, fresh = (qwidget.analyze(model, data, calibration=calibration, backend=backend) for _ in range(2))
    fresh.configure("last", rescale=0.25, rounding="gptq", correct_bias=True)  # advice has not tried this exponent
    screen = show(analysis, selected=WEIGHT)
    threads.clear()
    screen.choose("rescale", 0.25)
    screen.choose("rounding", "gptq")
    screen.choose("correct_bias", True)
    until(lambda: "Waiting for the cell" in screen.text("qw-progress"))
    assert "Fitting…" in screen.text("qw-repair-choices")
    assert (analysis.recipe.edits, threads) == ((), set())
    screen.dashboard.wait()
    screen.dashboard.selected = ("last", "input") if backend == "w8a8" else BETWEEN
    screen.dashboard.wait()
    assert analysis.recipe == fresh.recipe
    assert {thread.name for thread in threads} == {"qwidget-worker"}


def test_a_stop_drops_a_choice_that_is_not_fitted_yet(show):
    analysis = analysed()
    screen = show(analysis, selected=WEIGHT)
    before = screen.markup("qw-repair-choices")
    screen.choose("rescale", 0.25)
    screen.control("Stop").click()
    screen.dashboard.wait()
    assert (analysis.recipe.edits, screen.markup("qw-repair-choices")) == ((), before)
    screen.choose("correct_bias", True)
    screen.dashboard.wait()
    assert screen.table().repairs[WEIGHT] == "bias"


def test_history_the_graph_and_the_copied_code_cover_repairs(show):
    analysis, fresh = analysed(), analysed()
    screen = show(analysis, selected=WEIGHT)
    screen.choose("correct_bias", True)
    screen.dashboard.wait()
    screen.click("qw-repair", "Repair")
    screen.open("History")
    assert re.search("last weight: correct_bias True.*Repair: rescale", screen.text("qw-history"))
    exec(html.unescape(re.search('data-copy="([^"]*)"', screen.markup("qw-copy"))[1]), {"analysis": fresh})
    assert fresh.recipe == analysis.recipe
    screen.open("Graph")
    assert json.loads(screen.part("qw-graph-view").state.recipe)["repairs"] == list(fresh.sites().repairs)


@pytest.fixture
def saved(tmp_path):
    analysis = analysed()
    analysis.configure("last", rescale=0.5, correct_bias=True)
    analysis.sensitivity()
    analysis.save(tmp_path / "repaired.qwidget")
    return analysis, tmp_path / "repaired.qwidget"


def test_without_its_model_a_repaired_analysis_shows_the_rescaled_one(show, saved):
    analysis, path = saved
    live, screen = show(analysis, selected=BETWEEN), show(qwidget.load(path), selected=BETWEEN)
    assert screen.table().repairs.equals(live.table().repairs)
    np.testing.assert_allclose(screen.table().current, live.table().current)
    assert screen.part("qw-range").state.site["grid"] == live.part("qw-range").state.site["grid"]
    assert np.abs(screen.channel_band().y).max() == pytest.approx(np.abs(live.channel_band().y).max(), rel=0.5)
    screen.dashboard.selected = WEIGHT
    screen.dashboard.wait()
    assert (len(disabled(screen)), screen.markup("qw-repair")) == (3, "")


def test_without_calibration_data_a_repair_can_be_seen_and_taken_back_but_not_made(show, saved):
    analysis, path = saved
    resumed = qwidget.load(path, *planted()[:2])
    screen = show(resumed, selected=WEIGHT)
    np.testing.assert_allclose(screen.table().current, show(analysis).table().current)
    assert re.search("resumed without it.* disabled=", screen.markup("qw-repair"))
    assert list(disabled(screen)) == ["Rounding"]
    screen.choose("rescale", None)
    screen.dashboard.wait()
    assert [edit.changes for edit in resumed.recipe.edits] == [{"correct_bias": True}]
    assert "Pass calibration=" in disabled(screen)["Rescale"]


def test_without_calibration_data_gptq_shows_what_was_saved_and_asks_for_the_rest(show, tmp_path):
    analysis = analysed()
    analysis.configure("last", rounding="gptq")
    analysis.sensitivity()
    analysis.save(tmp_path / "gptq.qwidget")
    screen = show(qwidget.load(tmp_path / "gptq.qwidget", *planted()[:2]), selected=WEIGHT)
    np.testing.assert_allclose(screen.table().current, show(analysis).table().current)
    assert f"{analysis.error().SQNR['0']:.1f} dB" in screen.text("qw-headline")
    assert "needs the calibration data" in screen.text("qw-notice")
    screen.choose("rounding", "nearest")
    screen.dashboard.wait()
    assert not screen.table().repairs.any()


def test_the_gains_name_their_outputs_when_the_headline_shows_another(show, analysis):
    screen = show(analysis, output_names="boxes", prefixes="class_head.hidden")
    screen.click("qw-repair", "Repair")
    screen.dashboard.wait()
    assert "at the worst of logits and boxes, whatever Output says" in screen.text("qw-repair-report")
