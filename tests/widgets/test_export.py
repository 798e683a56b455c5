"""The Export button."""

import pytest
import torch
from torch import nn

import qwidget
from qwidget.extras import require_extra
from qwidget.jobs import Progress
from qwidget.widgets.panels import export as panel
from tests.export.test_pretrained import BATCH, gpt2, llama, loaded_logits

X = torch.linspace(-1, 1, 128).view(16, 8)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def analysis():
    torch.manual_seed(0)
    return qwidget.analyze(nn.Linear(8, 4), X, backend="onnxruntime")


def deploying(show, analysis, **options):
    screen = show(analysis, **options)
    screen.open("Deploy")
    return screen


def export(screen):
    screen.control("Export").click()
    screen.dashboard.wait()
    return screen.text("qw-export")


def test_it_writes_the_recipe_and_replaces_a_file_only_when_told_to(analysis, show, tmp_path):
    require_extra("onnx")
    import onnxruntime

    screen, path = deploying(show, analysis), tmp_path / "Linear-onnxruntime.onnx"
    path.write_text("mine")
    assert export(screen).startswith(f"{path} exists already.")
    screen.click("qw-export", "Cancel")
    screen.part("qw-export").receive({"action": ["replace"]})  # a click that came late
    screen.dashboard.wait()
    assert path.read_text() == "mine"

    export(screen)
    screen.click("qw-export", "Replace it")
    screen.dashboard.wait()
    assert screen.text("qw-export") == f"Wrote {path}."
    (real,) = onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(real), analysis.quantized_model()(X))
    analysis.set_dtype("linear", "fp32")
    screen.dashboard.wait()
    assert screen.text("qw-export").endswith("The recipe has changed since.")


def test_a_file_that_appears_meanwhile_stays_and_caveats_are_shown(analysis, show, tmp_path, monkeypatch):
    def write(study, plan, path):
        qwidget.errors.warn("mind the gap.")
        (tmp_path / "late.onnx").write_text("mine")
        yield Progress(1, 2)
        path.write_text("ours")

    monkeypatch.setattr(panel, "ONNX", panel.ONNX._replace(write=write))
    screen = deploying(show, analysis)
    for name, refusal in ((" ", "Type a name"), ("late.onnx", "has appeared meanwhile")):
        screen.control("Save as").value = name
        export(screen)
        assert refusal in screen.text("qw-notice")
    assert (tmp_path / "late.onnx").read_text() == "mine"
    screen.control("Save as").value = "other.onnx"
    assert export(screen).endswith("other.onnx.Note: mind the gap.")


def test_what_onnx_cannot_hold_is_said_beforehand(show):
    analysis = qwidget.analyze(nn.Linear(8, 4), X, backend="w8a8")
    screen = deploying(show, analysis)
    assert screen.text("qw-export").startswith("This recipe cannot leave as an ONNX file.")
    assert "the input of linear" in screen.text("qw-export")
    assert screen.control("Measure").disabled
    assert screen.control("Export").disabled
    analysis.configure("linear", stub="input", dynamic=False)
    screen.dashboard.wait()
    assert not screen.control("Measure").disabled
    assert not screen.control("Export").disabled


def test_a_served_language_model_leaves_as_a_checkpoint_or_says_why_not(show, tmp_path):
    analysis = qwidget.analyze(llama(), BATCH, backend="w4a16")
    screen = deploying(show, analysis, prefixes="lm_head")
    assert export(screen) == f"Wrote {tmp_path / 'LlamaForCausalLM-w4a16'}."
    expected = analysis.quantized_model()(**BATCH).logits
    torch.testing.assert_close(loaded_logits(tmp_path / "LlamaForCausalLM-w4a16"), expected)
    assert "exists already" in export(screen)

    theirs = qwidget.analyze(llama(), BATCH, quantized=tmp_path / "LlamaForCausalLM-w4a16")
    screen = deploying(show, theirs, prefixes="model.layers.0.mlp.down_proj")
    assert screen.control("Format").value == "checkpoint"
    for dtype in ("fp32", "own"):
        screen.tell_table("flip", *theirs.sites()[["op_name", "fake_stub_type"]].values, dtype=dtype)
        assert bool(theirs.recipe.edits) == (dtype == "fp32")  # own is the tool's own quantizer

    screen = deploying(show, qwidget.analyze(gpt2(), BATCH, backend="w8a8"), prefixes="lm_head")
    assert "cannot leave as a compressed-tensors checkpoint" in screen.text("qw-export")
    assert "this lies in a Conv1D" in screen.text("qw-export")
