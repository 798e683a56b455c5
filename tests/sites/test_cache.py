"""The key-value cache's sites, held to a transformers cache that quantizes by hand."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError
from tests.sites.checkpoints import language_model

IDS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}

# Older transformers know the cache by this name alone.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def cache_only(dtype):
    return Backend("cache", activations=None, weights=None, kv_cache=dtype)


def integers(x, peak, bits=4):
    scale = peak / (2 ** (bits - 1) - 0.5)
    return (x * scale.reciprocal()).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scale


def fp8(x, peak):
    return (x / (peak / 448)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * (peak / 448)


def in_groups(x, _):
    groups = x.unflatten(-1, (-1, 8))
    return integers(groups, groups.abs().amax(-1, keepdim=True)).flatten(-2)


def per_tensor(x, seen):
    return integers(x, seen.abs().max())


class ByHand(hf.DynamicCache):
    """`quantize(x, seen)` also gets the same layer's keys or values from the float run that `seen` noted."""

    def __init__(self, config=None, quantize=None, seen=None):
        super().__init__(config=config)
        self.quantize, self.seen = quantize, seen or {}

    def update(self, keys, values, layer, *args, **kwargs):
        seen = self.seen.setdefault(layer, (keys, values))
        if self.quantize:
            keys, values = map(self.quantize, (keys, values), seen)
        return super().update(keys, values, layer, *args, **kwargs)


@torch.no_grad()
def assert_as_by_hand(analysis, model, quantize):
    model(IDS, past_key_values=(noted := ByHand(model.config)))
    expected = model(IDS, past_key_values=ByHand(model.config, quantize, noted.seen)).logits
    quantized, exact = analysis.quantized_model(), model(IDS).logits
    decibels = 10 * torch.log10(exact.square().sum() / (exact - expected).square().sum())
    assert decibels < 60
    assert analysis.error().loc["logits", "SQNR"] == pytest.approx(float(decibels), abs=0.01)
    for use_cache in (True, False):
        torch.testing.assert_close(quantized(IDS, use_cache=use_cache).logits, expected)
    mask = torch.ones_like(IDS[:, :5])
    mask[0, 0] = 0
    options = GREEDY | {"attention_mask": mask, "use_cache": True}
    by_hand = model.generate(IDS[:, :5], past_key_values=ByHand(model.config, quantize, noted.seen), **options)
    torch.testing.assert_close(quantized.generate(IDS[:, :5], **options).logits, by_hand.logits)


@pytest.mark.parametrize(
    ("kind", "attention", "use_cache", "changes"),
    [
        ("llama", "sdpa", True, {}),
        ("llama", "eager", False, {}),
        ("mistral", "sdpa", False, {"sliding_window": 4}),
        ("gemma3_text", "eager", True, {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", "sdpa", False, {}),
        ("gpt2", "eager", False, {}),
        ("phi3", "sdpa", True, {}),
    ],
)
def test_one_pass_and_generate_are_those_of_a_cache_quantized_by_hand(kind, attention, use_cache, changes):
    model = language_model(kind, num_hidden_layers=2, use_cache=use_cache, **changes)
    model.set_attn_implementation(attention)
    analysis = qwidget.analyze(model, IDS, backend=cache_only("qint4"))
    module = "transformer.h.{}.attn" if kind == "gpt2" else "model.layers.{}.self_attn"
    sites = analysis.sites()
    assert set(sites.op_name) == {f"{module.format(layer)}.{letter}_cache" for layer in (0, 1) for letter in "kv"}
    heads = 4 if kind == "gpt2" else 2
    assert set(zip(sites.fake_stub_type, sites["shape"], strict=True)) == {("output", (2, heads, 9, 16))}
    assert analysis.cost()["cache_bytes"] == 4 * heads * 16 / 2
    assert_as_by_hand(analysis, model, per_tensor)


@pytest.fixture(scope="module")
def llama():
    return language_model(num_hidden_layers=2)


@pytest.mark.parametrize(
    ("choices", "quantize", "bytes_each"),
    [
        ({"dtype": "fp8"}, lambda x, seen: fp8(x, seen.abs().max()), 32),
        ({"per_channel": True}, lambda x, seen: integers(x, seen.abs().amax((0, 2, 3), keepdim=True)), 16),
        ({"dynamic": "token"}, lambda x, _: integers(x, x.abs().amax(-1, keepdim=True)), 16),
        ({"group_size": 8}, in_groups, 16 + 4 * 2),
    ],
    ids=["fp8", "heads", "tokens", "groups"],
)
def test_each_scheme_is_right_and_outlasts_a_recipe_and_a_file(llama, choices, quantize, bytes_each, tmp_path):
    analysis = qwidget.analyze(llama, IDS, backend=cache_only("qint4"))
    analysis.configure("*_cache", **choices)
    assert analysis.cost()["cache_bytes"] == 4 * bytes_each
    assert_as_by_hand(analysis, llama, quantize)
    analysis.save(tmp_path / "saved.qwidget")
    for loaded in (qwidget.load(tmp_path / "saved.qwidget"), qwidget.load(tmp_path / "saved.qwidget", llama, IDS)):
        assert loaded.recipe == analysis.recipe
        assert loaded.cost().equals(analysis.cost())
        assert loaded.error().equals(analysis.error())


@pytest.mark.parametrize("use_cache", [True, False])
@torch.no_grad()
def test_an_encoder_decoder_caches_in_the_decoder_alone(use_cache):
    torch.manual_seed(0)
    config = hf.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, use_cache=use_cache)
    config.decoder_start_token_id = 0
    model, batch = hf.T5ForConditionalGeneration(config).eval(), {"input_ids": IDS, "decoder_input_ids": IDS[:, :5]}
    analysis = qwidget.analyze(model, batch, backend=cache_only("qint4"))
    modules = {name.rpartition(".")[0] for name in analysis.sites().op_name}
    assert modules == {"decoder.block.0.layer.0.SelfAttention", "decoder.block.0.layer.1.EncDecAttention"}
    noted = ByHand(), ByHand()
    model(**batch, past_key_values=hf.EncoderDecoderCache(*noted), use_cache=True)
    cache = hf.EncoderDecoderCache(*(ByHand(None, per_tensor, each.seen) for each in noted))
    expected = model.generate(IDS, past_key_values=cache, use_cache=True, **GREEDY).logits
    torch.testing.assert_close(analysis.quantized_model().generate(IDS, use_cache=True, **GREEDY).logits, expected)


def test_the_steps_of_one_forward_function_fill_one_cache(llama):
    def two_steps(model, ids):
        cache = ByHand(model.config)
        return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(6, 1)], 1)

    stepped, whole = (
        qwidget.analyze(llama, IDS, backend=cache_only("qint4"), forward=forward)
        for forward in (two_steps, lambda model, ids: model(ids).logits)
    )
    for analysis in (stepped, whole):
        analysis.set_dtype("model.layers.0.self_attn.k_cache", "qint8")
    assert stepped.cost()["cache_bytes"] == whole.cost()["cache_bytes"] == 3 * 16 + 32
    assert stepped.error().SQNR.item() == pytest.approx(whole.error().SQNR.item(), abs=0.01)
    assert len(stepped.sensitivity()) == 8


class Attends(nn.Module):
    def __init__(self, *, shares=False):
        super().__init__()
        self.project, self.shares = nn.Linear(8, 24), shares

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k * k.sigmoid() if not self.shares else v, v, is_causal=True)


def test_a_cache_site_acts_after_the_site_of_the_op_that_makes_its_tensor():
    torch.manual_seed(0)
    model, x = Attends(), torch.randn(2, 5, 8)
    backend = Backend("both", activations="qint6", weights=None, float_ops=["input", "linear", "sigmoid"])
    analysis = qwidget.analyze(model, x, backend=Backend.preset(backend, kv_cache="qint4"))
    analysis.set_dtype(["v_cache", "scaled_dot_product_attention"], "fp32")
    with torch.no_grad():
        q, k, v = model.project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        keys, exact = k * k.sigmoid(), model(x)
    peak = keys.abs().max()
    for dtype, held in (("fp32", keys), ("qint6", integers(keys, peak, 6))):
        analysis.set_dtype("mul", dtype, stub="output")
        found = F.scaled_dot_product_attention(q, integers(held, peak), v, is_causal=True)
        decibels = 10 * torch.log10(exact.square().sum() / (exact - found).square().sum())
        assert analysis.error().SQNR.item() == pytest.approx(float(decibels), abs=0.01)


def test_a_cache_in_float_leaves_the_other_site_on_its_tensor_to_an_onnx_file(tmp_path):
    torch.manual_seed(0)
    analysis = qwidget.analyze(Attends(), torch.randn(2, 5, 8), backend=Backend(kv_cache="fp32"))
    analysis.export_onnx(tmp_path / "model.onnx")
    assert b"mul/output" in (tmp_path / "model.onnx").read_bytes()


def test_a_model_whose_keys_and_values_cannot_be_found_is_refused():
    with pytest.raises(QwidgetError, match="runs none that can be seen"):
        qwidget.analyze(nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), torch.randn(2, 8), backend=cache_only("fp8"))
    with pytest.raises(QwidgetError, match="serve another purpose"):
        qwidget.analyze(Attends(shares=True), torch.randn(2, 5, 8), backend=cache_only("fp8"))


def test_attention_that_is_expanded_keeps_its_cache_and_latent_attention_is_refused(llama):
    assert_as_by_hand(qwidget.analyze(llama, IDS, backend=cache_only("qint4"), expand="attention"), llama, per_tensor)
    ranks = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    latent = language_model("deepseek_v3", num_key_value_heads=4, head_dim=8, **ranks)
    with pytest.raises(QwidgetError, match="caches a latent vector"):
        qwidget.analyze(latent, IDS, backend=cache_only("fp8"))


def test_a_glob_that_reaches_weights_leaves_the_caches_scheme_alone(llama):
    analysis = qwidget.analyze(llama, IDS, backend=Backend.preset("w4a16", kv_cache="fp8"))
    analysis.configure("*self_attn*", group_size=16)
    caches = analysis.sites().query("op_type == 'kv_cache'")
    assert (len(caches), set(caches.granularity), set(caches.dtype)) == (4, {"tensor"}, {"fp8"})
    analysis.configure("*_cache", group_size=8)
    analysis.configure("*_cache", dynamic=False)
    assert not [edit for edit in analysis.recipe.edits if edit.stub == "output"]
    with pytest.raises(QwidgetError, match="token by token"):
        analysis.configure("*.k_cache", dynamic="tensor")
