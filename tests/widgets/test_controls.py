"""Each control does what it says, and none leads to a dead end."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize

import qwidget
from tests.widgets.test_repair import BETWEEN, WEIGHT, analysed, planted

INT4 = qwidget.Backend("tiny", activations="int4", weights="int4")
PYTHON_NAMES = re.compile(r"\w\(\)|prefixes|set_dtype|\bdtypes\b")


def two_layers(backend, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 4))
    return qwidget.analyze(model, torch.randn(32, 128), backend=backend, **options)


def tune(screen, target):
    screen.open("Tune")
    screen.part("qw-target").value = target
    screen.control("Tune").click()
    screen.dashboard.wait()


def test_own_gives_each_site_its_dtype_back(show):
    analysis = two_layers("onnxruntime")
    before, screen = list(analysis.sites().dtype), show(analysis)
    assert {"qint7", "quint8"} == set(before)
    assert screen.text("qw-bulk").startswith(f"Set all {len(before)} toownf32")
    screen.click("qw-bulk", "f32")
    screen.click("qw-bulk", "own")
    assert (list(analysis.sites().dtype), analysis.recipe.edits) == (before, ())
    screen.dashboard.selected = ("0", "weight")
    assert "own" not in screen.text("qw-bulk")


@pytest.mark.parametrize(
    ("site", "choice", "on", "label"),
    [
        (WEIGHT, "rescale", 0.5, "no"),
        (WEIGHT, "rounding", "gptq", "nearest"),
        (WEIGHT, "correct_bias", True, "no"),
        (BETWEEN, "observer", "mse", "minmax"),
    ],
)
def test_a_choice_that_is_set_back_is_left_to_repair_again(show, site, choice, on, label):
    analysis = analysed()
    screen = show(analysis, selected=site)
    screen.choose(choice, on)
    screen.dashboard.wait()
    assert analysis.recipe.edits
    screen.choose(choice, screen.options(choice)[label])
    screen.dashboard.wait()
    assert not analysis.recipe.edits


def test_a_forbidden_repair_shows_as_such_and_repair_says_that_it_left_it(show):
    analysis = analysed()
    screen = show(analysis, selected=WEIGHT)
    screen.choose("rescale", screen.options("rescale")["never"])
    screen.dashboard.wait()
    assert 'selected="True">never<' in screen.markup("qw-repair-choices")
    screen.click("qw-repair", "Repair")
    screen.dashboard.wait()
    assert "Rescale on last: the recipe rules it out" in screen.text("qw-repair-report")


def test_a_site_that_was_made_static_stays_so_when_its_observer_is_set_back(show):
    analysis = two_layers("w8a8")
    screen = show(analysis, selected=("0", "input"))
    for choice in (("dynamic", False), ("observer", "mse"), ("observer", None)):
        screen.choose(*choice)
    assert [edit.changes for edit in analysis.recipe.edits] == [{"dynamic": False}]


def test_under_kl_a_bare_tensor_shows_kl_and_repair_gives_its_total(show):
    model, data, calibration = planted()
    analysis = qwidget.analyze(model, data.view(8, 8, 8), calibration=calibration.view(32, 8, 8), objective="KL")
    screen, before = show(analysis), analysis.error().KL.item()
    assert screen.dashboard.metric == "KL"
    screen.click("qw-repair", "Repair")
    screen.dashboard.wait()
    report = screen.text("qw-repair-report")
    total = re.match(r"Repaired, with no more bits: KL (\S+) → (\S+)\. ", report).groups()
    np.testing.assert_allclose(np.array(total, float), [before, analysis.error().KL.item()], rtol=0.01)
    assert "dB" not in report


def test_tune_offers_int8_to_an_int4_backend(show):
    analysis = two_layers(INT4)
    screen, start = show(analysis), analysis.cost()["bits"]
    tune(screen, 30)
    menu = screen.control("May use")
    assert (menu.label, menu.value) == ("int8, int16", ())  # the page shows a value of None as blank
    screen.click("qw-verdict", "Apply")
    assert analysis.error().SQNR.item() >= 30
    assert analysis.cost()["bits"] <= 2 * start


def test_tune_promises_no_apply_that_it_would_refuse(show):
    analysis = two_layers(INT4)
    screen = show(analysis)
    tune(screen, 30)
    analysis.set_dtype("0", "nf4", stub="weight")
    screen.dashboard.wait()
    assert "The weight of 0 has been edited since" in screen.text("qw-verdict")
    assert "Apply" not in screen.text("qw-verdict")
    screen.click("qw-verdict", "Tune again")
    screen.dashboard.wait()
    screen.click("qw-verdict", "Apply")
    assert analysis.error().SQNR.item() >= 30


@pytest.mark.parametrize("text", ["", "thirty", "0,5"])
def test_tune_does_not_run_without_a_number(show, text):
    screen = show(two_layers(INT4))
    tune(screen, text)
    assert "Type a number beside “SQNR (dB) ≥”" in screen.text("qw-notice")
    assert screen.text("qw-verdict").startswith("Tune looks for")
    screen.click("qw-notice", "Dismiss")


@pytest.mark.parametrize(("backend", "prefix"), [(INT4, None), (INT4, "2"), (qwidget.Backend(weight_dtypes=()), None)])
def test_a_missed_target_is_explained_by_the_controls(show, backend, prefix):
    screen = show(two_layers(backend), prefixes=prefix)
    tune(screen, 200)
    assert "The largest error left comes from" in screen.text("qw-verdict")
    assert not PYTHON_NAMES.search(screen.text("qw-verdict"))


def test_the_worst_batch_is_that_of_the_chosen_output(show):
    class Apart(nn.Module):
        def forward(self, a, b):
            return {"a": 100 * a, "b": 2 * b}

    torch.manual_seed(0)
    a, b = torch.randn(2, 8, 8)
    analysis = qwidget.analyze(Apart(), [(3 * a, b), (a, 3 * b)], calibration=[(a, b)])
    screen = show(analysis)
    screen.open("Per layer")
    for batch, name in enumerate("ab"):
        screen.dashboard.output_names = name
        screen.dashboard.wait()
        assert f"by L1 at {name}, is {batch}" in screen.text("qw-worst-input")


@pytest.fixture
def analysis():
    """The output of `0` clips, and `1` has no site. There are more sites than a flip measures again at once."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.SiLU(), nn.Flatten(), *(nn.Tanh() for _ in range(10))), torch.randn(16, 4, 2)
    analysis = qwidget.analyze(model, x)
    analysis.configure("0", range=0.1)
    return analysis


def test_per_layer_gives_no_unmeasured_advice_unasked(screen):
    screen.open("Per layer")
    assert screen.text("qw-layer-advice") == ""
    screen.dashboard.selected = "0"
    assert re.match("0: Clipping.*may be harmless", screen.text("qw-layer-advice"))


def test_after_stop_and_a_bulk_flip_no_bar_shows_clipping_as_rounding(analysis, screen):
    screen.control("Stop").click()
    screen.dashboard.selected = "2"  # or the inspector would measure the worst site again
    screen.tell_table("flip", *screen.table().index, dtype="qint16")
    screen.dashboard.wait()
    worst = screen.markup("qw-worst").partition("</button>")[0]
    assert "0 · output" in worst
    assert "qw-tone-round" not in worst
    screen.control("Re-run").click()
    screen.dashboard.wait()
    assert 'qw-tone-clip" style="width: 100%' in screen.markup("qw-worst").partition("</button>")[0]


def test_a_selection_is_counted_in_sites_and_escape_clears_it(analysis, screen):
    screen.dashboard.selected = list(analysis.compare_per_layer().op_name)
    count = len(analysis.sites())
    assert len(screen.dashboard.selected) > count
    assert f"1 of {count} selected" in screen.text("qw-site-name")
    assert f"Set {count} selected" in screen.text("qw-bulk")
    screen.part("qw-presence")._handle_custom_msg({"escape": True}, [])
    assert not screen.dashboard.selected


def test_a_format_keeps_its_name_whatever_was_clicked_before(show):
    analysis = two_layers("w4a16")
    screen = show(analysis, selected=("0", "weight"))
    for size in (32, 128):
        screen.click("qw-each-dtype", f"int4/{size}")
        assert analysis.sites().group_size[0] == size
        assert "<b>int4</b>" not in screen.markup("qw-each-dtype")
    assert not analysis.recipe.edits


@pytest.mark.parametrize("prepared", [False, True])
def test_the_sentence_takes_sites_of_4_bits_to_8_before_it_tries_more(show, prepared):
    torch.manual_seed(0)
    x = torch.randn(256, 16)
    x[0, 0] = 60 if not prepared else 1
    quantizers = [FakeQuantize(quant_min=0, quant_max=15) if prepared else nn.Identity() for _ in range(2)]
    model = nn.Sequential(quantizers[0], nn.Linear(16, 16), quantizers[1])
    model(x)
    analysis = qwidget.analyze(model, x, **({} if prepared else {"backend": INT4}))
    screen, before = show(analysis), analysis.error().SQNR.item()
    screen.click("qw-cause", "Apply fix")
    assert {edit.dtype for edit in analysis.recipe.edits} == {"qint8"}
    assert analysis.error().SQNR.item() > before + 3


def test_the_notes_say_why_an_op_is_in_float_and_name_no_python(show):
    torch.manual_seed(0)
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(8, 8), nn.Softplus()), torch.randn(16, 8), backend="matmul")
    text, gaps = show(analysis).text("qw-notes"), analysis.coverage()
    assert len(gaps)
    for reason, names in gaps.groupby("reason").op_name:
        assert f"{' and '.join(names)}: {reason}." in text
    assert not re.search(r"=|\(\)", text)
