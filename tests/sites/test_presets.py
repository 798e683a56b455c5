"""The presets for transformers, against the same models under torchao."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, IntxWeightOnlyConfig, PerGroup, quantize_

import qwidget
from qwidget import Backend, QwidgetError

TOKENS = {"input_ids": torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))}


def llama(tied):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, tie_word_embeddings=tied, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("backend", "config"),
    [("w8a8", Int8DynamicActivationInt8WeightConfig()), ("w4a16", IntxWeightOnlyConfig(torch.int4, PerGroup(128)))],
)
@pytest.mark.parametrize("tied", [True, False])
def test_a_preset_is_torchaos_model(backend, config, tied):
    model = llama(tied)
    theirs = copy.deepcopy(model)
    quantize_(theirs, config, lambda module, path: isinstance(module, nn.Linear) and path != "lm_head")
    analysis = qwidget.analyze(model, TOKENS, backend=backend)
    with torch.no_grad():
        exact, real, simulated = (each(**TOKENS).logits for each in (model, theirs, analysis.quantized_model()))
    assert torch.dist(exact, simulated).item() == pytest.approx(torch.dist(exact, real).item(), rel=0.02)
    # A row's peak lies halfway between two codes, so the last bit of a sum can move it. One layer has no such chaos.
    layer, x = nn.Sequential(model.model.layers[0].mlp.down_proj), torch.randn(3, 256)
    with torch.no_grad():
        expected = theirs.model.layers[0].mlp.down_proj(x)
    torch.testing.assert_close(qwidget.analyze(layer, x, backend=backend).quantized_model()(x), expected)
    in_float = analysis.sites().query("dtype == 'fp32'")
    assert set(in_float.op_name) == {"model.embed_tokens", "lm_head"}


def test_gpt2s_conv1d_is_a_linear_layer():
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, attn_implementation="eager")
    analysis = qwidget.analyze(transformers.GPT2LMHeadModel(config), TOKENS, backend="fp8_dynamic")
    sites = analysis.sites().query("dtype == 'fp8'")
    assert [name.split(".h.0.")[1].removesuffix(".addmm") for name in sites.op_name[::2]] == [
        "attn.c_attn",
        "attn.c_proj",
        "mlp.c_fc",
        "mlp.c_proj",
    ]
    assert list(sites.granularity) == ["token", "channel"] * 4
    analysis.configure("*.c_fc.addmm", group_size=8)
    assert analysis.sites().query("granularity == 'group'").scale.item().shape == (128, 32 // 8)


def test_a_head_is_found_by_its_tie_alone_and_convs_stay_float():
    model = nn.Sequential(nn.Embedding(100, 12), nn.Conv1d(12, 12, 1), nn.Linear(12, 12), nn.Linear(12, 100))
    model[3].weight = model[0].weight
    analysis = qwidget.analyze(model, TOKENS["input_ids"], backend="w8a8")
    assert analysis.sites().groupby("op_name").dtype.agg(set).to_dict() == {
        "0": {"fp32"},
        "2": {"qint8"},
        "3": {"fp32"},
    }
    assert list(analysis.coverage().op_name) == ["1"]
    analysis.set_dtype("3", "qint8")
    assert set(analysis.sites().dtype) == {"qint8"}


def test_a_flip_that_the_target_cannot_run_works_and_is_marked():
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8), backend="w4a16")
    analysis.configure("0", dtype="qint8", group_size=4)
    assert "what-if" not in analysis.summary()
    analysis.set_dtype("0", "mxfp4")
    assert "what-if: the w4a16 backend's target cannot run the weight of 0 as mxfp4." in analysis.summary()


def test_a_preset_can_be_varied():
    assert Backend.preset("symmetric") == Backend("symmetric")
    varied = Backend.preset(" W4A16", group_size=32, weight_dtypes="int8")
    assert (varied.name, varied.weights, varied.group_size, varied.weight_dtypes) == ("w4a16", "qint4", 32, ("qint8",))
    assert Backend.preset("w8a8", dynamic=False) == Backend.preset("w8a8", dynamic=None)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("w4a4", {}, "Unknown backend"),
        ("w4a16", {"groupsize": 32}, "group_size"),
        ("w4a16", {"group_size": 0}, "group_size is a positive"),
        ("w8a8", {"dynamic": True}, "'token', 'tensor'"),
        ("w8a8", {"activations": "nf4"}, "nf4 is a format for weights"),
        ("w8a8", {"granularities": ["row"]}, "Unknown granularity"),
        ("w8a8", {"weight_dtypes": ["int1"]}, "Unknown dtype"),
    ],
)
def test_a_bad_preset_is_refused(name, changes, cause):
    with pytest.raises(QwidgetError, match=cause):
        Backend.preset(name, **changes)
