"""Experts in a checkpoint: a tensor for each, under the names that the model has on disk."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import qwidget
from qwidget import Backend, QwidgetError
from qwidget.export.pretrained import obstacles
from qwidget.recipes.edit import Edit
from qwidget.recipes.partners import with_partners
from tests.sites.test_experts import BATCH, EXPERTS, IDS, mixture, routed

pytestmark = pytest.mark.filterwarnings("ignore")

ON_DISK = {
    "qwen3_moe": ("mlp.experts", ["gate_proj", "up_proj", "down_proj"]),
    "mixtral": ("block_sparse_moe.experts", ["w1", "w3", "w2"]),
}


def assert_loads_as_simulated(analysis, model, folder):
    analysis.export_pretrained(folder)
    found = type(model).from_pretrained(folder)(**BATCH).logits
    torch.testing.assert_close(found, analysis.quantized_model()(**BATCH).logits, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(found, model(**BATCH).logits, atol=1e-3)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("kind", "implementation"), [("qwen3_moe", "eager"), ("mixtral", "grouped_mm")])
def test_experts_leave_packed_and_a_float_layer_of_them_stays_a_stack(kind, implementation, tmp_path):
    model = mixture(kind, num_hidden_layers=2, experts_implementation=implementation)
    if kind == "mixtral":  # a loaded model remembers its names on disk
        model.save_pretrained(tmp_path / "float")
        model = type(model).from_pretrained(tmp_path / "float").requires_grad_(False)
    first = {"input_ids": IDS[:1, :1]}  # one token reaches half of the experts
    analysis = qwidget.analyze(model, first, backend="w4a16")
    analysis.configure(f"{EXPERTS}.{routed(model, first).index(1)}.down_proj", rounding="gptq")
    analysis.set_dtype("model.layers.1.mlp.*", "fp32")
    tensors = assert_loads_as_simulated(analysis, model, tmp_path / "out")
    stack, names = ON_DISK[kind]
    expected = {f"model.layers.0.{stack}.{expert}.{name}" for expert in range(4) for name in names}
    assert {name.removesuffix(".weight_packed") for name in tensors if re.search("experts.*packed", name)} == expected
    assert tensors[f"model.layers.1.{stack}.down_proj"].shape == (4, 64, 32)
    groups = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["config_groups"]
    (pattern,) = [target[3:] for group in groups.values() for target in group["targets"] if "experts" in target]
    assert all(re.match(pattern, name) and not re.match(pattern, name.replace("s.0.", "s.1.", 1)) for name in expected)


@pytest.mark.parametrize(("backend", "dtype"), [("w8a8", torch.int8), ("fp8_dynamic", torch.float8_e4m3fn)])
def test_experts_leave_unpacked_where_their_inputs_are_quantized(backend, dtype, tmp_path):
    model = mixture()
    analysis = qwidget.analyze(model, BATCH, backend=backend)
    analysis.set_dtype("*.self_attn.*", "fp32")
    analysis.export_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")[f"{EXPERTS}.3.up_proj.weight"].dtype == dtype
    theirs = qwidget.analyze(model, BATCH, quantized=tmp_path)
    assert theirs.error()["KL"].iloc[0] == pytest.approx(analysis.error()["KL"].iloc[0], rel=1e-3)
    analysis.set_dtype("*", "fp32", stub="input")  # transformers leaves the inputs of experts in float
    found = type(model).from_pretrained(tmp_path)(**BATCH).logits
    torch.testing.assert_close(found, analysis.quantized_model()(**BATCH).logits, rtol=1e-4, atol=1e-5)


def test_fp8_experts_are_never_left_on_float_inputs_which_vllm_refuses():
    analysis = qwidget.analyze(mixture(), BATCH, backend="fp8_dynamic")
    edits = with_partners(analysis._plan, [Edit(f"{EXPERTS}.1.down_proj", "input", dtype="fp32")])
    assert not obstacles(analysis._study, analysis._plan.with_edits(edits))
    analysis.set_dtype(f"{EXPERTS}.*", "fp32", stub="input")
    assert "no kernel for experts" in obstacles(analysis._study, analysis._plan)[0]


REFUSALS = {
    r"experts\.1\.down_proj.*one scheme": ("qwen3_moe", "w4a16", {"dtype": "qint8"}),
    "no stored scale": ("qwen3_moe", Backend.preset("w8a8", dynamic=False), {}),
    "symmetric integers": ("qwen3_moe", Backend.preset("w4a16", symmetric_weights=False), {}),
    "no form of this model": ("gpt_oss", "w4a16", {}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_experts_that_transformers_would_load_wrongly_are_refused(message, tmp_path):
    kind, backend, choices = REFUSALS[message]
    analysis = qwidget.analyze(mixture(kind), BATCH, backend=backend)
    if choices:
        analysis.configure(f"{EXPERTS}.1.down_proj", **choices)
    assert re.search(message, obstacles(analysis._study, analysis._plan)[0])
    with pytest.raises(QwidgetError, match=message):
        analysis.export_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", ["qint4", "fp32"])
def test_a_rescaling_is_folded_into_the_experts(dtype, tmp_path):
    model = mixture()
    analysis = qwidget.analyze(model, [BATCH, {"input_ids": IDS[:1, :1]}], backend="w4a16")
    analysis.set_dtype(f"{EXPERTS}.*", dtype)
    analysis.configure([f"{EXPERTS}.1.gate_up_proj", f"{EXPERTS}.1.down_proj"], rescale=0.5)
    tensors = assert_loads_as_simulated(analysis, model, tmp_path)
    assert tensors["model.layers.0.post_attention_layernorm.weight"].std() > 0
