"""Rescaling in stock transformers: wherever it is allowed, folding it in leaves the float model as it was."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError
from qwidget.export.layers import describe
from qwidget.export.pretrained.state import float_state
from tests.cures.advice_models import Net
from tests.export.running import run, sqnr

pytestmark = pytest.mark.filterwarnings("ignore")

STATIC = Backend.preset("w8a8", dynamic=False)
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32, "pad_token_id": 0}
BATCH = {"input_ids": torch.randint(3, 32, (3, 10), generator=torch.Generator().manual_seed(0))}
GATED = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
ARCHITECTURES = {  # the layers that take a rescaling, and changes to the config
    "llama": (GATED, {"attention_bias": True}),
    "mistral": (GATED, {"sliding_window": 4, "_attn_implementation": "eager"}),
    "qwen3": (GATED, {"num_key_value_heads": 1}),
    "gemma2": (GATED, {"_attn_implementation": "eager"}),
    "gemma3_text": (GATED, {}),
    "cohere": (GATED, {}),
    "phi3": ("qkv_proj o_proj gate_up_proj down_proj", {}),
    "nemotron": ("q_proj k_proj v_proj o_proj up_proj", {}),
    "olmo2": ("o_proj down_proj", {}),
    "phi": ("q_proj k_proj v_proj dense fc1", {}),
    "gpt_neox": ("query_key_value dense dense_h_to_4h", {}),
    "falcon": ("query_key_value dense dense_h_to_4h", {"head_dim": None}),
    "gpt2": ("c_attn c_proj c_fc", {}),
    "opt": ("q_proj k_proj v_proj out_proj fc1 fc2", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bert": ("dense", {"is_decoder": True}),
}


def language_model(kind, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes = {name: size for name, size in (SIZES | changes).items() if size is not None}
    config = hf.AutoConfig.for_model(kind, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for parameter in model.parameters():  # gains and biases start as ones and zeros, which would hide a fault
        parameter += torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else 0.1)
    return model


def rescale_all(analysis, exponent=0.5):
    """Gives the last words of the paths of the layers that took it, but for the head."""
    plan = analysis._plan
    sites = [site for site in plan.layout.sites if site.is_weight and not plan.fits.obstacle(site, "rescale")]
    analysis.configure([site.name for site in sites], rescale=exponent)
    return {site.op.module.split(".")[-1] for site in sites} - {"lm_head", "embed_out"}


def folded(analysis, model):
    """A float copy of the model with the tensors that an export would store."""
    analysis.set_dtype("*", "fp32")
    simulator, other = analysis._study.simulator, copy.deepcopy(model)
    other.load_state_dict(float_state(simulator, describe(simulator, analysis._plan)))
    return other


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_float_model_is_unchanged(kind):
    layers, changes = ARCHITECTURES[kind]
    model = language_model(kind, **changes)
    analysis = qwidget.analyze(model, BATCH, backend=STATIC)
    assert rescale_all(analysis) == set(layers.split())
    other = folded(analysis, model)
    assert sum(not torch.equal(*pair) for pair in zip(model.parameters(), other.parameters(), strict=True)) >= 2
    ids = BATCH["input_ids"].flip(0)[:2, :7]
    assert sqnr(model(ids).logits, other(ids).logits) > 100


def test_a_gain_of_one_plus_a_16_bit_weight_stays_exact():
    model = language_model("gemma3_text", torch.bfloat16)
    layer = model.model.layers[0]
    layer.input_layernorm.weight[:3] = torch.tensor([500, -1, -0.99])
    analysis = qwidget.analyze(model, BATCH, backend=STATIC)
    analysis.configure("*.q_proj", rescale=1)

    def product(model):
        layer = model.model.layers[0]
        return (1 + layer.input_layernorm.weight.double()) * layer.self_attn.q_proj.weight.double()

    torch.testing.assert_close(product(folded(analysis, model)), product(model), rtol=2**-8, atol=0)


def loud_gain(layer):
    layer.input_layernorm.weight[3] = 79
    for name in ("q_proj", "k_proj", "v_proj"):
        layer.self_attn.get_submodule(name).weight[:, 3] /= 80


def loud_value_and_up(layer):
    layer.self_attn.qkv_proj.weight[48 + 5] *= 200
    layer.self_attn.o_proj.weight[:, [5, 13]] /= 200
    layer.mlp.gate_up_proj.weight[48 + 9] *= 200
    layer.mlp.down_proj.weight[:, 9] /= 200


@pytest.mark.parametrize(("kind", "plant"), [("gemma3_text", loud_gain), ("phi3", loud_value_and_up)])
def test_a_checkpoint_gains_what_the_simulation_does(kind, plant, tmp_path):
    model = language_model(kind)
    plant(model.model.layers[0])
    analysis = qwidget.analyze(model, BATCH, backend=STATIC)
    exact = model(**BATCH).logits
    before = sqnr(exact, analysis.quantized_model()(**BATCH).logits)
    rescale_all(analysis)
    after = sqnr(exact, analysis.quantized_model()(**BATCH).logits)
    assert after > before + 8
    analysis.export_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sqnr(exact, loaded(**BATCH).logits) == pytest.approx(after, abs=1.5)


def test_an_onnx_file_gains_what_the_simulation_does(tmp_path):
    def step(net, x):
        q, k, v = attend(net, x * (1 + net.gain.weight.float()))
        v = torch.cat([torch.zeros(0), v], 2)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return {"out": net.b(mixed.transpose(1, 2).flatten(2)), "cache": v}

    torch.manual_seed(0)
    model = Net(step, gain=nn.LayerNorm(8), a=nn.Linear(8, 24), b=nn.Linear(8, 8)).requires_grad_(False)
    model.gain.weight[3], model.a.weight[:, 3] = 99, model.a.weight[:, 3] / 100
    model.a.weight[21], model.b.weight[:, 5] = model.a.weight[21] * 100, model.b.weight[:, 5] / 100
    x = torch.randn(3, 5, 8)
    analysis = qwidget.analyze(model, x, backend=STATIC)
    before = analysis.error().SQNR["out"]
    assert rescale_all(analysis) == {"a", "b"}
    assert analysis.error().SQNR["out"] > before + 15
    analysis.export_onnx(tmp_path / "model.onnx")
    found = run(tmp_path / "model.onnx", x=x)["out"]
    assert sqnr(model(x)["out"], found) == pytest.approx(analysis.error().SQNR["out"], abs=1)


def test_sites_between_values_and_output_follow_a_batch_of_another_shape():
    model = language_model("llama", _attn_implementation="eager")
    analysis = qwidget.analyze(model, BATCH, backend=Backend(activations="qint16", weights="qint16"))
    analysis.set_dtype("*.self_attn.add*", "fp32")  # they hold the mask
    analysis.configure("*.o_proj", rescale=0.5)
    ids = BATCH["input_ids"][:1, :6]
    assert sqnr(model(ids).logits, analysis.quantized_model()(ids).logits) > 40


def attend(net, x):
    q, k, v = (each.unflatten(2, (2, 4)).transpose(1, 2) for each in net.a(x).chunk(3, -1))
    return q, k, v


def heads_among_samples(net, x):
    q, k, v = (each.flatten(0, 1) for each in attend(net, x))
    return net.b((q @ k.mT).softmax(-1).bmm(v).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2))


def values_as_keys(net, x):
    q, _, v = attend(net, x)
    return net.b(nn.functional.scaled_dot_product_attention(q, v, v).transpose(1, 2).flatten(2))


def a_cache_that_is_read_elsewhere(net, x):
    h = net.a(x)[..., :8]
    return {"logits": net.b(h), "cache": h}


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (heads_among_samples, "flatten.* reads the same tensor"),
        (values_as_keys, "attention reads the same tensor"),
        (a_cache_that_is_read_elsewhere, "returns what a makes"),
    ],
)
def test_what_would_change_the_model_is_refused(step, reason):
    analysis = qwidget.analyze(Net(step, a=nn.Linear(8, 24), b=nn.Linear(8, 8)), torch.randn(2, 5, 8))
    with pytest.raises(QwidgetError, match=reason):
        analysis.configure("b", rescale=0.5)


def test_a_weight_that_the_model_transposes_takes_its_factors_into_an_onnx_file(tmp_path):
    torch.manual_seed(0)
    model = Net(lambda net, x: (x @ net.a.weight.T).relu() @ net.b.weight.t(), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    model.requires_grad_(False).a.weight[3] *= 100
    model.b.weight[:, 3] /= 100
    x = torch.randn(32, 8)
    analysis = qwidget.analyze(model, x, backend=STATIC)
    before = analysis.error().SQNR.item()
    rescale_all(analysis)
    analysis.export_onnx(tmp_path / "model.onnx")
    (found,) = run(tmp_path / "model.onnx", x=x).values()
    assert sqnr(model(x), found) > before + 10
