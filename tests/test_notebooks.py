"""Each notebook runs in an empty namespace, and added cells check what its prose claims."""

import os
import re
import subprocess
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
MARKS = {
    **dict.fromkeys(("quantized-already", "minilm-onnx"), (pytest.mark.pretrained,)),
    **dict.fromkeys(("resnet18", "distilbert", "smollm2"), (pytest.mark.pretrained, pytest.mark.slow)),
}
WIDGET = "application/vnd.jupyter.widget-view+json"
# A dashboard that stays open would go on sweeping beside the checks and the next notebook.
CLOSE_DASHBOARDS = "__import__('ipywidgets').Widget.close_all()"
START_ANEW = CLOSE_DASHBOARDS + "\n%reset -f\n__import__('os').chdir({!r})\n__import__('torch').seed();"

CLAIMS = {
    "quickstart": """
assert analysis.error().SQNR.between(10, 12).all() and not analysis.recipe.edits
hidden, mul = ranking.groupby("output", sort=False).head(1).itertuples()
assert hidden.op_name == "class_head.hidden" and hidden.round_SQNR + 20 < min(hidden.clip_SQNR, hidden.qint16_SQNR)
assert mul.op_name == "box_head.mul" and mul.clip_SQNR + 20 < mul.round_SQNR
assert abs(mul.qint16_SQNR - mul.current_SQNR) < 0.2
assert scripted.error().SQNR.min() > 30
""",
    "resnet18": """
assert len(analysis.sites()) == 52 and 26 < before < 28
assert (ranking.op_name[0], ranking.fake_stub_type[0]) == ("layer1.0.conv1", "weight") and ranking.exact[:8].all()
assert ranking.current_SQNR[0] > before + 4 and after > before + 4
assert not analysis.recipe.edits and not analysis.local_error().clipped_share.any()
""",
    "distilbert": """
assert abs(sqnr[0]) < 2 and max(sqnr.values()) > 20
assert ranking.op_name[0] == "distilbert.transformer.layer.4.add(1)"
assert shares.zeroed_share.item() > 0.95 and shares.clipped_share.item() == 0
assert 200 < 127 * analysis.sites().set_index("op_name").scale[ranking.op_name[0]] < 1000
""",
    "smollm2": """
counts = analysis.sites().dtype.value_counts()
assert counts["qint4"] + counts["qint8"] == 210 and counts["qint8"] < 210 / 5 and counts["fp32"] == 2
assert model.config.hidden_size == 576 and ranking.current_KL[:21].sum() > 0.4 * ranking.current_KL.sum()
assert 0.4 < mixed / at_int4 < 0.6 and 0.025 < extra_bytes < 0.04 and "Paris" in answer
with torch.no_grad():
    exact, rough = (each(**text).logits.float().log_softmax(-1) for each in (model, loaded))
assert abs((exact.exp() * (exact - rough)).sum(-1).mean() / mixed - 1) < 0.02
""",
    "quantized-already": """
sites = analysis.sites()
assert (sites.dtype != "fp32").sum() == sites.given.sum() == 420 - 10
with torch.no_grad():
    exact, rough = (each(**text).logits.log_softmax(-1) for each in (model, quantized))
assert abs((exact.exp() * (exact - rough)).sum(-1).mean() / as_given - 1) < 0.25 and as_given > 0.5
assert (ranking.fake_stub_type[:5] == "input").all() and ranking.op_name[:5].str.contains(".mlp.").all()
assert worst.endswith("down_proj") and shares.zeroed_share > 0.9 and shares.clipped_share < 0.005
assert as_mended < as_given / 2 and after < before / 2 and analysis.cost()["weight_bytes"] == given_bytes
""",
    "minilm-onnx": """
sites = analysis.sites()
assert sites.groupby(["op_type", "fake_stub_type"]).size().tolist() == [3, 36, 36]
assert 16 < published < 18.5 and 16 < 10 * np.log10(
    ((x := onnxruntime.InferenceSession(float_file).run(None, batch)[0][batch["attention_mask"] == 1]) ** 2).sum()
    / ((x - onnxruntime.InferenceSession(int8_file).run(None, batch)[0][batch["attention_mask"] == 1]) ** 2).sum()
) < 18.5
worst = ranking.head(10)
assert worst.exact.all() and worst.current_SQNR[0] > 24
feed_forward = worst.op_name.str.match(r"/encoder/layer.[0-5]/(intermediate|output)/")
assert (feed_forward & (worst.fake_stub_type == "input")).sum() > 5
assert analysis.error().SQNR.item() >= 24 and 0 < sites.given.sum() < len(sites)
assert sqnr["mended"] > sqnr["published"] + 5 and share["published"] < share["mended"] < 0.55
analysis.reset()
assert analysis.sites().given.all()
""",
    "1-clipping-and-rounding": """
assert at_4_bits["clipping alone"].is_monotonic_increasing and at_4_bits["clipping alone"][12] == float("inf")
assert at_4_bits["rounding alone"].is_monotonic_decreasing
assert (at_4_bits.both.idxmax(), at_8_bits.both.idxmax()) == (5, 10) and 10 < values.abs().max() < 12
assert (at_8_bits - at_4_bits)["rounding alone"].between(22, 26).all()
assert by_observer["mse"] > max(at_4_bits.both.max() - 0.2, by_observer["minmax"] + 4)
""",
    "2-int16-and-clipping": """
assert abs(at_int16 - at_int8) < 0.1
assert (ranking.clip_SQNR + 30 < ranking.round_SQNR)[:2].all() and shares.clipped_share.between(0.75, 0.85).all()
assert table.int8["calibrated on loud"] > table.int16["calibrated on quiet"] + 30
assert table.int16["calibrated on loud"] > table.int8["calibrated on loud"] + 30
""",
    "3-digits-accuracy": """
assert abs(start.task_metric_float - accuracy(model(x_test), (x_test, y_test))) < 1e-6
assert 0.95 < start.task_metric_float < 0.975 and start.task_metric < 0.4
assert ranking.op_name[0] == "input.input" and ranking.round_SQNR[0] + 20 < ranking.clip_SQNR[0] and zeroed > 0.9
assert ranking.current_task_metric[0] < 0.4 < 0.9 < ranking.current_task_metric[1:].min()
assert x_train.abs().amax(0).argmax() % 8 in (0, 7)
assert steps[0][0] > 0.9 and steps[2][0] > start.task_metric_float - 0.015 and steps[4][0] < steps[2][0] + 0.015
assert steps[2][1] == analysis.cost()["weight_bytes"] == steps[4][1] / 2
""",
    "4-detector-concat": """
assert healthy_looking.SQNR > 40 and in_float > 50 and at_int8 == 0 and 4.9 < step < 5.1
assert (finding.op_name, finding.cause) == ("cat", "mixed_range_concat") and abs(at_int16 - in_float) <= 5
assert split_error.SQNR.min() > 35 and analysis.sensitivity().op_name[0] != "cat"
""",
    "5-transformer-outliers": """
assert 28 < healthy < 33 and 1 < broken < 5 and 0.5 < model.eval()(tokens).std() < 1.5
assert set(worst.op_name[:6]) == {"layers.0.linear2", *analysis.sites().query("op_type == 'add'").op_name[1:]}
assert worst.current_SQNR[5] + 20 < worst.current_SQNR[6] and (worst.zeroed_share[:6] > 0.5).all()
assert (worst.SQNR[:6] > 30).all() and max(gains[:4]) < 1.5 and broken + gains[5] > healthy
assert 0.03 < extra_bits < 0.05 and "group of 6" in analysis.advice().message[0]
""",
    "6-after-qat": """
assert abs(after.task_metric - accuracy(prepared.eval().apply(tq.disable_observer)(x_test), (x_test, y_test))) < 1e-6
assert before.task_metric + 0.08 < after.task_metric < after.task_metric_float - 0.04
assert ranking.op_name[0] == "input.input" and ranking.current_SQNR[0] + 6 < ranking.current_SQNR[1]
assert ranking.round_SQNR[0] + 20 < ranking.clip_SQNR[0]
assert mended > (after.task_metric + after.task_metric_float) / 2
""",
    "7-groups-blocks-and-tokens": """
assert (scales.SQNR.diff()[1:] > 1).all() and scales.bits.tolist() == [4, 4, 4.125, 4.5, 8]
of_32 = scales.loc["groups of 32"]
assert (formats.SQNR[["nf4", "nvfp4"]] > of_32.SQNR + 1).all() and (formats.bits[["nf4", "nvfp4"]] == 4.5).all()
assert abs(formats.SQNR["mxfp4"] - of_32.SQNR) < 0.5 and formats.bits["mxfp4"] < 4.5
assert formats.SQNR["int8"] > scales.SQNR["groups of 4"] + 10 and formats.bits["int8"] == 8
lost = inputs.loc["nothing loud"] - inputs
assert abs(lost["per token"]["a loud token"]) < 1 and lost["one range"]["a loud token"] > 10
assert lost["per token"]["a loud channel"] > 10
""",
    "8-cures-that-cost-no-bits": """
assert (ranking.op_name[0], ranking.fake_stub_type[0]) == ("up", "input")
start, rescaled, corrected, rounded = sqnr.values()
assert 9 < rescaled - start < 11 and 0.5 < corrected - rescaled < 1.5 and rounded > corrected + 7
assert (fitted < nearest).all() and result.steps.query("kept").method.tolist() == ["rescale", "gptq"]
analysis.configure("up", rescale=0.5)
left = analysis.sensitivity(variants=[], metrics="SQNR")
assert left.fake_stub_type.tolist() == ["weight", "weight", "input", "input"]
analysis.configure(["up", "down"], rounding="gptq", correct_bias=True)
assert analysis.cost().equals(cost)
analysis.set_dtype("*", "fp32")
torch.testing.assert_close(analysis.quantized_model()(data), model(data))
analysis.reset()
""",
}

# A student does what "Your turn" says, and the screen must agree with the lesson.
AT_THE_SCREEN = f"""
import sys
sys.path.insert(0, {str(FOLDER.parent)!r})
from tests.widgets.screen import Screen
screen = Screen(analysis.widget(background=False))
screen.dashboard.wait()
"""
TURNS = {
    "quickstart": """
screen.flip("class_head.hidden", "output", "qint16")
screen.flip("box_head.mul", "output", "qint16")
assert analysis.error().SQNR["logits"] > 30 and analysis.error().SQNR["boxes"] < 12
screen.drag(("box_head.mul", "output"), 5)
assert analysis.error().SQNR["boxes"] > 30
""",
    "1-clipping-and-rounding": """
rows = []
for limit, cause in ((8, "rounding"), (3, "clipping")):
    screen.drag("input.input", limit)
    assert f"main cause is {cause} " in screen.text("qw-cause")
    assert ("clipping" in analysis.advice().cause.tolist()) == (cause == "clipping")
    rows.append(screen.table().iloc[0])
assert rows[1]["clip"] < rows[0]["clip"] and rows[1]["round"] > rows[0]["round"]
screen.open("Samples")
assert 'data-view="scatter"' in screen.markup("qw-sample")
""",
    "2-int16-and-clipping": """
screen.open("Samples")
assert 'data-view="signals"' in screen.markup("qw-sample")
screen.open("Sensitivity")
two_worst, weight = screen.table().current.nsmallest(2).index, ("conv1d", "weight")
for site in two_worst:
    screen.flip(*site, "qint16")
for site in two_worst:
    assert abs(analysis.error().SQNR["0"] - at_int8) < 0.2
    assert " 1 activations" not in screen.text("qw-cause")
    screen.drag(site, 3)
assert analysis.error().SQNR["0"] > at_int8 + 40
assert "the weight of conv1d" in screen.text("qw-cause") and "will not help" not in screen.text("qw-cause")
screen.dashboard.selected = weight
assert all(abs(edge - 0.2) < 1e-6 for edge in screen.part("qw-range").state.site["edges"])
screen.click("qw-cause", "Try int16")
assert analysis.error().SQNR["0"] > 90
""",
    "3-digits-accuracy": """
assert screen.text("qw-grade").endswith("Ruined") and "to int8" in screen.text("qw-cause")
screen.drag("input.input", 3)
assert analysis.error().task_metric["0"] > 0.9
analysis.reset()
screen.dashboard.selected = None
screen.click("qw-bulk", "8")
assert analysis.error().task_metric["0"] > start.task_metric_float - 0.015
screen.open("Samples")
assert 'alt="The input"' in screen.markup("qw-sample") and 'data-view="classes"' in screen.markup("qw-sample")
""",
    "4-detector-concat": """
assert screen.text("qw-grade").endswith(("Suspect", "Ruined"))
assert screen.text("qw-cause").startswith("The figures above hide a fault: a concat")
screen.click("qw-cause", "Apply fix")
assert abs(detections(analysis.quantized_model()) - in_float) <= 5
assert abs(analysis.error().SQNR["0"] - healthy_looking.SQNR) < 2
""",
    "5-transformer-outliers": """
screen.dashboard.selected = ranking.op_name[0]
band = screen.channel_band()
assert band.y.max() > 290 and abs(band.x[band.y.argmax()] - 5) <= 0.5
screen.open("Advice")
screen.click("qw-findings", "Apply")
assert len(analysis.recipe.edits) == 6 and analysis.error().SQNR["0"] > healthy
""",
    "6-after-qat": """
assert screen.table().current.idxmin() == ("input.input", "output") and "to int8" in screen.text("qw-cause")
assert screen.table()["clip"]["input.input", "output"] < screen.table()["round"]["input.input", "output"]
assert screen.pressed("input.input", "output") == "4" and screen.pressed("hidden", "weight") == "8"
at_4 = screen.table().loc["input.input", "output"]
screen.flip("input.input", "output", "qint8")
screen.dashboard.wait()
at_8 = screen.table().loc["input.input", "output"]
assert screen.pressed("input.input", "output") == "8"
assert 21 < at_8["round"] - at_4["round"] < 27 and abs(at_8["clip"] - at_4["clip"]) < 1, (at_4, at_8)
""",
    "7-groups-blocks-and-tokens": """
screen.choose("group_size", 32)
assert abs(analysis.error().SQNR["0"] - of_32.SQNR) < 1e-6
assert f"{formats.SQNR['nvfp4']:.1f}" in screen.text("qw-each-dtype")
screen.click("qw-each-dtype", "nvfp4")
assert abs(analysis.error().SQNR["0"] - formats.SQNR["nvfp4"]) < 1e-6
""",
    "8-cures-that-cost-no-bits": """
def unevenness(stub="input"):
    screen.dashboard.selected = ("up", stub)
    peaks = torch.tensor(screen.channel_band().y).abs()
    return peaks.max() / peaks.median()

assert unevenness() > 25
screen.click("qw-repair", "Repair")
assert analysis.recipe == result.recipe and unevenness() < 3
screen.control("Undo").click()
assert unevenness("weight") > 25
screen.choose("rescale", 0.5)
assert abs(analysis.error().SQNR["0"] - rescaled) < 1e-6 and unevenness("weight") < 3
""",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all notebooks, since the imports take longer than a lesson does."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(env=os.environ | {"IPYTHONDIR": str(tmp_path_factory.mktemp("ipython"))})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in CLAIMS])
def test_a_notebook_shows_what_it_says(name, tmp_path, kernel):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    turn = [AT_THE_SCREEN + TURNS[name]] if name in TURNS else []
    start, *checks = map(nbformat.v4.new_code_cell, [START_ANEW.format(str(tmp_path)), CLAIMS[name], *turn])
    notebook.cells = [start, *notebook.cells, nbformat.v4.new_code_cell(CLOSE_DASHBOARDS), *checks]
    client = NotebookClient(notebook, km=kernel, timeout=600, store_widget_state=False)
    client.execute()
    client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(WIDGET in output.get("data", {}) for output in outputs)


def test_every_notebook_is_checked_and_uses_only_what_is_public():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == CLAIMS.keys()
    for name in CLAIMS:
        text = "\n".join(cell.source for cell in nbformat.read(FOLDER / f"{name}.ipynb", as_version=4).cells)
        assert not re.search(r"\._[a-z]|qwidget\.(?!demos\.)\w+\.\w+ import", text), name
        assert set(re.findall(r"\]\((\S+)\.ipynb\)", text)) <= CLAIMS.keys()


@pytest.mark.skipif(not (FOLDER.parent / ".git").exists(), reason="not a git checkout")
def test_notebooks_are_committed_without_outputs():
    """The files themselves may have some: `qwidget demo` opens one, and JupyterLab saves it."""
    for name in CLAIMS:
        staged = subprocess.check_output(["git", "show", f":./{name}.ipynb"], cwd=FOLDER, encoding="utf-8")
        assert not any(cell.get("outputs") for cell in nbformat.reads(staged, as_version=4).cells), name
