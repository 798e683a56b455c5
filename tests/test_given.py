"""Working on another tool's model: blame, edits, advice, saving and exports."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import nn
from torchao import quantization as ao

import qwidget
from qwidget import QwidgetError, Recipe
from qwidget.cli import main
from qwidget.jobs import finish
from qwidget.numerics.metrics import SQNR
from qwidget.recipes.partners import with_partners
from qwidget.reports.given import anew, beside_nearest
from qwidget.sites.given.checkpoints import factors
from tests.sites.checkpoints import (
    BATCH,
    INT4,
    INT8,
    LAYER,
    STATIC,
    altered,
    compressed,
    decibels,
    in_layout,
    language_model,
    loaded,
    logits,
    smoothed,
    tensors_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")

DOWN, UP, GATE, OUT = (f"{LAYER}.{each}_proj" for each in ("mlp.down", "mlp.up", "mlp.gate", "self_attn.o"))


@pytest.fixture(scope="module")
def llama():
    return language_model()


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    root, affine = tmp_path_factory.mktemp("checkpoints"), INT4 | {"symmetric": False}
    return {
        "w4": compressed(llama, root / "w4", affine),
        "awq": compressed(smoothed(llama), root / "awq", affine),
        "static": compressed(smoothed(llama), root / "static", INT8, STATIC),
    }


def analyze(model, quantized, **options):
    return qwidget.analyze(model, BATCH, quantized=quantized, objective="SQNR", **options)


def sqnr(analysis):
    return analysis.error().SQNR["logits"]


def given(analysis):
    return analysis.sites().set_index(["op_name", "fake_stub_type"]).given


def differing(folder, other):
    """The modules in which two checkpoints are not the same, bit for bit."""
    ours, theirs = tensors_of(folder), tensors_of(other)

    def is_same(name):
        x, y = ours.get(name), theirs.get(name)
        return x is not None and y is not None and x.dtype == y.dtype and torch.equal(x.double(), y.double())

    return {name.rpartition(".")[0] for name in {*ours, *theirs} if not is_same(name)}


def test_a_layer_alone_is_the_float_model_with_their_weight_swapped_in(llama, folders):
    real, analysis = loaded(folders["w4"]), analyze(llama, folders["w4"])
    logits(real)
    options = {"variants": ["clip", "round", "qint8"], "prefixes": LAYER, "output_names": "logits"}
    estimated, table = (
        analysis.sensitivity(**options, method=each).set_index("op_name") for each in ("estimate", "exact")
    )
    for name, row in table.iterrows():
        alone = copy.deepcopy(llama)
        alone.get_submodule(name).weight.data = real.get_submodule(name).weight.data
        assert row.current_SQNR == pytest.approx(decibels(logits(llama), logits(alone)), abs=0.01)
        assert estimated.current_SQNR[name] == pytest.approx(row.current_SQNR, abs=2)
        assert row.clip_SQNR > row.round_SQNR + 5
        assert row.qint8_SQNR == pytest.approx(row.current_SQNR + 24, abs=3)
    assert analysis.compare_per_layer().SQNR.notna().any()
    assert "bad_codes" not in set(analysis.advice().cause)


def test_any_edit_quantizes_anew_and_theirs_can_come_back(llama, folders, tmp_path):
    analysis = analyze(llama, altered(folders["awq"], tmp_path, lambda x: x[f"{OUT}.weight_scale"].mul_(3)))
    theirs, plan = sqnr(analysis), analysis._plan
    pair = finish(beside_nearest(analysis._study, plan, plan.layout.by_id[OUT, "weight"]))
    assert pair.nearest.of(SQNR)[0] > pair.theirs.of(SQNR)[0] + 5
    analysis.set_dtype(OUT, "qint4")
    assert not given(analysis)[OUT, "weight"]
    assert given(analysis).sum() == 6
    assert sqnr(analysis) == pytest.approx(sqnr(analyze(llama, folders["awq"])), abs=1)
    recipe = Recipe.from_json(analysis.recipe.to_json())
    assert sqnr(analyze(llama, tmp_path, recipe=recipe)) == sqnr(analysis)
    with pytest.raises(QwidgetError, match="quantized="):
        qwidget.analyze(llama, BATCH, recipe=recipe)
    analysis.undo()
    assert given(analysis).sum() == 7
    analysis.configure(OUT, rounding="gptq")
    analysis.configure("*", given=True)
    assert (sqnr(analysis), analysis.recipe.edits) == (theirs, ())
    with pytest.raises(QwidgetError, match="already moved factors"):
        analysis.configure(DOWN, rescale=0.5)


def raise_zero_points(tensors):
    name = f"{DOWN}.weight_zero_point"
    zero_point = unpack_from_int32(tensors[name], 4, (64, 4), packed_dim=0)
    tensors[name] = pack_to_int32((zero_point + 1).clamp_max(7), 4, packed_dim=0)


def swap(tensors):
    for name in [name for name in tensors if name.startswith(UP)]:
        tensors[name], tensors[name.replace(UP, GATE)] = tensors[name.replace(UP, GATE)], tensors[name]


@pytest.mark.parametrize(
    ("kind", "plant", "faulty", "cause", "words"),
    [
        ("w4", lambda x: x[f"{UP}.weight_scale"].mul_(2), {UP}, "bad_codes", "wrong scale"),
        ("awq", lambda x: x[f"{UP}.weight_scale"].mul_(4), {UP}, "bad_codes", "wrong scale"),
        ("w4", lambda x: x[f"{UP}.weight_scale"][3].mul_(30), {UP}, "bad_codes", "In 2 of its 256 groups"),
        ("w4", lambda x: x[f"{UP}.weight_scale"][3].fill_(torch.nan), {UP}, "bad_codes", "not finite"),
        ("awq", raise_zero_points, {DOWN}, "bad_codes", "wrong zero point"),
        ("awq", swap, {UP, GATE}, "bad_codes", "They are those of"),
        ("static", lambda x: x[f"{DOWN}.input_scale"].div_(20), {DOWN}, "clipping", "are clipped"),
    ],
)
def test_a_planted_fault_comes_first_and_the_export_mends_it_alone(
    llama, folders, tmp_path, kind, plant, faulty, cause, words
):
    broken = altered(folders[kind], tmp_path / "broken", plant)
    analysis = analyze(llama, broken)
    row = analysis.advice().iloc[0]
    assert (row.op_name in faulty, row.cause) == (True, cause)
    assert words in row.message
    analysis.apply(row)
    analysis.export_pretrained(tmp_path / "mended")
    assert differing(broken, tmp_path / "mended") == faulty
    sound, mended = (decibels(logits(llama), logits(loaded(each))) for each in (folders[kind], tmp_path / "mended"))
    assert mended > sound - 1


def test_a_range_from_too_little_data_comes_before_a_larger_gain(llama, tmp_path):
    model = copy.deepcopy(llama)
    model.model.layers[0].post_attention_layernorm.weight.data[7] *= 100
    model.get_submodule(GATE).weight.data[:, 7] /= 100
    model.get_submodule(UP).weight.data[:, 7] /= 100
    sound = compressed(model, tmp_path / "sound", INT8, STATIC)
    table = analyze(model, altered(sound, tmp_path, lambda x: x[f"{OUT}.input_scale"].div_(2))).advice()
    assert (table.op_name[0], table.cause[0]) == (OUT, "clipping")
    assert table.gain_db[0] < table.gain_db[table.cause == "outliers"].max()


def test_the_estimate_blames_a_weight_that_holds_nan(llama, folders, tmp_path):
    analysis = analyze(llama, altered(folders["w4"], tmp_path, lambda x: x[f"{UP}.weight_scale"][3].fill_(torch.nan)))
    worst = analysis.sensitivity(method="estimate", variants=[]).iloc[0]
    assert (worst.op_name, worst.current_SQNR) == (UP, -np.inf)
    assert "non_finite" not in set(analysis.advice().cause)


def test_a_smoothed_layer_leaves_in_float_with_its_factors(llama, folders, tmp_path):
    analysis = analyze(llama, folders["awq"])
    analysis.set_dtype(DOWN, "fp32")
    analysis.export_pretrained(tmp_path / "out")
    assert differing(folders["awq"], tmp_path / "out") == {DOWN}
    assert decibels(logits(analysis.quantized_model()), logits(loaded(tmp_path / "out"))) > 80
    assert sqnr(analyze(llama, tmp_path / "out")) == pytest.approx(sqnr(analysis), abs=0.01)
    analysis.set_dtype(UP, "fp32")
    assert "quantized=" in analysis.recipe.to_python()
    with pytest.raises(QwidgetError, match=f"{GATE} and {UP}"):
        analysis.export_pretrained(tmp_path / "split")


def test_joint_layers_change_hands_together_where_they_share_a_scale(llama, folders, tmp_path):
    analysis = analyze(llama, altered(folders["static"], tmp_path / "copy"))
    plan = analysis._plan
    assert [edit.op for edit in with_partners(plan, [anew(plan.layout.by_id[UP, "weight"])])] == [UP]
    assert [edit.op for edit in with_partners(plan, [anew(plan.layout.by_id[UP, "input"])])] == [UP, GATE]
    altered(folders["w4"], tmp_path / "copy")
    with pytest.raises(QwidgetError, match="has changed since"):
        analysis.export_pretrained(tmp_path / "out")
    analysis.configure(UP, stub="input", given=False)
    assert "what-if" in analysis.summary()


def test_tiles_stay_tiles_when_quantized_anew(llama, tmp_path):
    tiles = {"type": "float", "strategy": "block", "block_structure": [16, 32]}
    groups = {"type": "float", "strategy": "group", "group_size": 32, "dynamic": True}
    folder = compressed(llama, tmp_path / "theirs", tiles, groups)
    analysis = analyze(llama, folder)
    analysis.configure(DOWN, given=False)
    analysis.export_pretrained(tmp_path / "ours")
    assert differing(folder, tmp_path / "ours") <= {DOWN}
    name = f"{DOWN}.weight_scale"
    torch.testing.assert_close(tensors_of(tmp_path / "ours")[name], tensors_of(folder)[name])


def test_the_gptq_layout_leaves_as_compressed_tensors_unless_its_groups_are_shuffled(llama, tmp_path):
    meant = in_layout(llama, tmp_path / "plain", "gptq")
    analyze(llama, tmp_path / "plain").export_pretrained(tmp_path / "out")
    assert torch.equal(logits(loaded(tmp_path / "out")), logits(meant))
    in_layout(llama, tmp_path / "shuffled", "gptq", shuffled=True)
    with pytest.raises(QwidgetError, match="desc_act"):
        analyze(llama, tmp_path / "shuffled").export_pretrained(tmp_path / "refused")


def test_repair_and_tune_keep_to_what_the_target_runs(llama, folders):
    analysis = analyze(llama, folders["awq"])
    before = sqnr(analysis)
    analysis.repair("gptq", prefixes=DOWN)
    assert sqnr(analysis) >= before
    assert analysis.tune({"SQNR": before + 5}).met
    assert set(analysis.sites().dtype) <= {"qint4", "qint8", "fp32"}
    assert "what-if" not in analysis.summary()


@pytest.mark.parametrize("kind", ["awq", "static"])
def test_a_saved_analysis_opens_alone_and_resumes_with_the_same_checkpoint(llama, folders, tmp_path, kind):
    analysis, path = analyze(llama, folders[kind]), tmp_path / "saved.qwidget"
    analysis.configure(OUT, given=False)
    options = {"variants": ["clip", "qint16"], "prefixes": f"{LAYER}.mlp"}
    table = analysis.sensitivity(**options)
    analysis.save(path)
    saved = qwidget.load(path)
    assert saved.sensitivity(**options).equals(table)
    assert saved.summary().splitlines()[:4] == analysis.summary().splitlines()[:4]
    assert given(saved).equals(given(analysis))
    assert all(map(np.array_equal, saved.sites().dropna().scale, analysis.sites().dropna().scale))
    resumed = qwidget.load(path, llama, BATCH, quantized=folders[kind])
    resumed.undo()
    assert sqnr(resumed) == sqnr(analyze(llama, folders[kind]))
    for other, words in ((None, "as quantized="), (folders["w4"], "another quantized model")):
        with pytest.raises(QwidgetError, match=words):
            qwidget.load(path, llama, BATCH, quantized=other)


def test_an_analysis_resumes_where_the_fitted_factors_differ_in_their_last_bits(tmp_path, monkeypatch):
    model = language_model(attention_bias=True)
    folder = compressed(smoothed(model), tmp_path / "awq", INT4)
    analysis, fit = analyze(model, folder), factors._agreed
    analysis.save(tmp_path / "saved.qwidget")
    monkeypatch.setattr(factors, "_agreed", lambda *sides: fit(*sides) * (1 + 1e-6))  # as on another CPU
    assert sqnr(qwidget.load(tmp_path / "saved.qwidget", model, BATCH, quantized=folder)) == sqnr(analysis)


def test_an_executor_gives_the_same_sweep(llama, folders):
    with ThreadPoolExecutor(1) as pool:
        spread = analyze(llama, folders["awq"], executor=pool).sensitivity(UP, variants="round")
    assert spread.equals(analyze(llama, folders["awq"]).sensitivity(UP, variants="round"))


def float_model_and_data():
    return language_model(), BATCH


def test_the_command_line_writes_a_report_that_names_the_checkpoint(folders, tmp_path, capsys):
    report = tmp_path / "report.html"
    function = "tests.test_given:float_model_and_data"
    assert main(["report", function, "--quantized", str(folders["w4"]), "--method", "estimate", "-o", str(report)]) == 0
    assert "against w4" in capsys.readouterr().out
    assert "w4 · compressed-tensors · weights as affine qint4 in groups of 32" in report.read_text(encoding="utf-8")


def test_a_kernel_that_saturates_is_a_runtime_gap():
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), torch.randn(16, 32)
    real = copy.deepcopy(model)
    ao.quantize_(real, ao.Int8WeightOnlyConfig())
    assert qwidget.analyze(model, x, quantized=real).advice().empty
    real[1].register_forward_hook(lambda _, __, y: y.clamp(-0.3, 0.3))
    analysis = qwidget.analyze(model, x, quantized=real)
    row = analysis.advice().iloc[0]
    assert (row.op_name, row.cause) == ("1", "runtime_gap")
    assert f"{decibels(model(x), real(x)):.1f} dB" in row.message
    assert "worse than its quantizers imply, from 1 on" in analysis.summary()
    analysis.apply(row)
    assert analysis.sites().dtype.tolist() == ["qint8", "fp32", "qint8"]
