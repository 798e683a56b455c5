"""The key-value cache in checkpoints, on the way out and on the way in, and where it is refused."""

import copy
import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file

import qwidget
from qwidget import Backend, QwidgetError
from tests.sites.checkpoints import BATCH, decibels, language_model, loaded, logits

SERVED = Backend.preset("w4a16", kv_cache="fp8")
ATTENTION = "model.layers.0.self_attn"
FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


@pytest.fixture(scope="module")
def model():
    return language_model()


@pytest.mark.filterwarnings("ignore:qwidget. this checkpoint is for transformers only")
@pytest.mark.parametrize(
    ("changes", "choices", "written", "shape"),
    [
        ({}, {}, FP8 | {"strategy": "tensor"}, (1,)),
        ({"weights": None}, {"per_channel": True}, FP8 | {"strategy": "attn_head"}, (2, 1, 1)),
        ({"kv_cache": "qint4", "joint_layers": False}, {"symmetric": False}, {"num_bits": 4, "type": "int"}, (1,)),
    ],
    ids=["fp8", "heads alone", "affine"],
)
def test_an_export_loads_with_its_cache_and_opens_again(model, changes, choices, written, shape, tmp_path):
    backend = Backend.preset(SERVED, **changes)
    analysis = qwidget.analyze(model, BATCH, backend=backend)
    if choices:
        analysis.configure("*_cache", **choices)
    analysis.export_pretrained(tmp_path / "first")
    scheme = json.loads((tmp_path / "first/config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert written.items() <= scheme.items()
    tensors = load_file(tmp_path / "first/model.safetensors")
    assert tensors[f"{ATTENTION}.v_scale"].shape == shape
    real = loaded(tmp_path / "first")
    expected = logits(real)
    assert decibels(expected, logits(analysis.quantized_model())) > 90

    for theirs in (real, tmp_path / "first"):
        given = qwidget.analyze(model, BATCH, quantized=theirs, backend=backend)
        assert given.sites().query("op_type == 'kv_cache'").given.tolist() == [True, True]
        assert decibels(expected, logits(given.quantized_model())) > 90
    given.export_pretrained(tmp_path / "second")
    torch.testing.assert_close(load_file(tmp_path / "second/model.safetensors"), tensors, rtol=0, atol=0)


def test_the_cache_holds_values_that_were_rescaled_on_their_way_to_the_output_projection(tmp_path):
    model = language_model()
    attention = model.get_submodule(ATTENTION)
    attention.v_proj.weight.data[5] *= 200
    attention.o_proj.weight.data[:, [5, 21]] /= 200
    backend = Backend.preset("w4a16", weights="qint8", kv_cache="qint8", joint_layers=False)
    analysis = qwidget.analyze(model, BATCH, backend=backend)
    before = analysis.sites().set_index("op_name").scale[f"{ATTENTION}.v_cache"]
    analysis.configure("*.o_proj", rescale=0.5)
    sites = analysis.sites().set_index("op_name")
    assert sites.repairs[f"{ATTENTION}.v_cache"] == "rescaled"
    assert sites.scale[f"{ATTENTION}.v_cache"] < before / 5
    with pytest.warns(UserWarning, match="for transformers only"):
        analysis.export_pretrained(tmp_path)
    expected = logits(loaded(tmp_path))
    assert decibels(logits(model), expected) > 30
    assert decibels(expected, logits(analysis.quantized_model())) > 90
    given = qwidget.analyze(model, BATCH, quantized=tmp_path)  # it finds the factors in the weights
    assert decibels(expected, logits(given.quantized_model())) > 45


def test_a_checkpoint_of_the_librarys_own_making_opens_with_its_scales(model, tmp_path):
    theirs = copy.deepcopy(model)
    config = QuantizationConfig(config_groups={}, kv_cache_scheme=QuantizationArgs(**FP8, strategy="tensor"))
    apply_quantization_config(theirs, config, show_progress=False)
    theirs.get_submodule(ATTENTION).k_scale.data.fill_(0.002)  # it clips
    theirs.get_submodule(ATTENTION).v_scale.data.fill_(0.01)
    theirs.save_pretrained(tmp_path)
    ModelCompressor.from_pretrained_model(theirs).update_config(tmp_path)
    analysis = qwidget.analyze(model, BATCH, quantized=tmp_path)
    assert analysis.sites().query("given").scale.tolist() == pytest.approx([0.01, 0.002])
    assert decibels(logits(theirs), logits(analysis.quantized_model())) > 90
    assert analysis.advice().op_name[0] == f"{ATTENTION}.k_cache"


@pytest.mark.parametrize(
    ("site", "choices", "reason"),
    [
        ("*.k_cache", {"dtype": "fp32"}, "k_cache: it has one scheme for the whole cache"),
        ("*_cache", {"dynamic": "token"}, "k_cache: its cache has calibrated scales"),
        ("*_cache", {"dtype": "qint8"}, "k_cache: vLLM loads no cache as qint8"),
        ("*_cache", {"dtype": "qint16"}, "k_cache: its integers have at most 8 bits"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused_by_site(model, site, choices, reason, tmp_path):
    analysis = qwidget.analyze(model, BATCH, backend=SERVED)
    analysis.configure(site, **choices)
    for call in (lambda: analysis.export_pretrained(tmp_path / "out"), lambda: analysis.config_for("llmcompressor")):
        with pytest.raises(QwidgetError, match=reason):
            call()
    assert not (tmp_path / "out").exists()


def test_only_llm_compressor_can_be_told_of_the_cache(model, tmp_path):
    analysis = qwidget.analyze(model, BATCH, backend=SERVED)
    told = QuantizationArgs(**analysis.config_for("llmcompressor")["kv_cache_scheme"])
    assert (told.type, told.num_bits, told.strategy, told.dynamic) == ("float", 8, "tensor", False)
    for call in (lambda: analysis.config_for("torchao"), lambda: analysis.export_onnx(tmp_path / "m.onnx")):
        with pytest.raises(QwidgetError, match=r"k_cache: .* key-value cache"):
            call()


def test_attention_that_the_library_would_leave_in_float_is_refused(tmp_path):
    backend = Backend.preset(SERVED, weights=None)
    with pytest.raises(QwidgetError, match=r"attn\.k_cache.*only of attention with a k_proj"):
        qwidget.analyze(language_model("gpt2"), BATCH, backend=backend).export_pretrained(tmp_path)
