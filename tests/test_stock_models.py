"""Small configurations of stock architectures. The notebook tests run the pretrained models."""

import pytest
import torch
import transformers as hub

import qwidget

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def text():
    return {
        "input_ids": torch.randint(3, 50, (3, 6)),
        "attention_mask": (torch.arange(6) < torch.tensor([[6], [3], [4]])).long(),
    }


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def whisper():
    sides = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
    }
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hub.WhisperConfig(vocab_size=50, d_model=16, num_mel_bins=8, max_source_positions=10, **sides, **ids)
    batch = {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(50, (2, 4))}
    return hub.WhisperForConditionalGeneration(config), batch


SMALL = {
    "resnet": lambda: (
        hub.ResNetForImageClassification(hub.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])),
        image(),
    ),
    "vit": lambda: (hub.ViTForImageClassification(hub.ViTConfig(image_size=32, **ENCODER)), image()),
    "gpt2": lambda: (hub.GPT2LMHeadModel(hub.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)), text()),
    "bert": lambda: (hub.BertModel(hub.BertConfig(vocab_size=50, **ENCODER)), text()),
    "whisper": whisper,
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("expand", [(), ("attention", "layer_norm")])
def test_stock_architectures_replay_and_keep_their_function(name, expand):
    torch.manual_seed(0)
    model, batch = SMALL[name]()
    analysis = qwidget.analyze(model, batch, expand=expand)
    main = analysis.error().index[0]
    assert main in ("logits", "last_hidden_state")
    assert analysis.sensitivity(output_names=main, variants=[], method="auto").exact[:10].all()
    assert "Fallback" not in repr(analysis)
    expected = model.eval()(**batch)[main]
    error = (analysis.quantized_model()(**batch)[main] - expected).abs()
    error = (error[batch["attention_mask"] == 1] if name in ("gpt2", "bert") else error).mean().item()
    assert analysis.error().L1[main] == pytest.approx(error, rel=1e-3)
    analysis.set_dtype("*", "fp32")
    torch.testing.assert_close(analysis.quantized_model()(**batch)[main], expected)


def test_caches_stay_out_of_the_way_and_padding_can_be_left_out():
    torch.manual_seed(0)
    model, batch = SMALL["gpt2"]()
    plain, masked = qwidget.analyze(model, batch, padding_mask=False), qwidget.analyze(model, batch)
    assert len(plain.error()) == 3
    assert set(plain.worst_inputs().output) == {"logits"}
    assert "Padding is left out" in repr(masked)
    error = (masked.quantized_model()(**batch).logits - model.eval()(**batch).logits).abs()
    assert masked.error().L1["logits"] == pytest.approx(error[batch["attention_mask"] == 1].mean().item(), rel=1e-3)
    assert masked.worst_inputs().set_index("sample").L1[1] == pytest.approx(error[1, :3].mean().item(), rel=1e-3)


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="this torch has no grouped matmul")
def test_a_stack_of_experts_can_be_one_weight_and_its_routing_counts_stay_whole():
    torch.manual_seed(0)
    config = hub.MixtralConfig(
        vocab_size=50, num_key_value_heads=2, num_local_experts=4, experts_implementation="grouped_mm", **ENCODER
    )
    model, batch = hub.MixtralForCausalLM(config).eval(), text()
    analysis = qwidget.analyze(model, batch, recipe=qwidget.Recipe(stacked_experts=True))
    assert "histc" not in set(analysis.sites().op_type)
    assert not analysis.sensitivity(types="grouped_mm", output_names="logits", method="estimate").exact.any()
    table = analysis.sensitivity(types="grouped_mm", output_names="logits", variants=["qint4"])
    row = table.query("fake_stub_type == 'weight' and op_name.str.endswith('(1)')").iloc[0]
    assert row.flops == 18 * 2 * 32 * 16  # tokens, experts for each, and one expert's matrix
    with torch.no_grad():
        expected, weight = model(**batch).logits, model.model.layers[0].mlp.experts.down_proj
        scales = weight.abs().amax((0, 2)) / 7.5
        weight.copy_(torch.fake_quantize_per_channel_affine(weight, scales, torch.zeros(16).int(), 1, -8, 7))
        error = (model(**batch).logits - expected)[batch["attention_mask"] == 1]
        assert row.qint4_L1 == pytest.approx(error.abs().mean().item(), rel=1e-2)


def test_the_summary_ranks_each_output_by_what_is_known_of_it():
    torch.manual_seed(0)
    model, batch = SMALL["bert"]()
    analysis = qwidget.analyze(model, batch)
    analysis.sensitivity(output_names="last_hidden_state", variants=[], method="estimate")
    assert "Worst sites for output last_hidden_state, each quantized alone:" in repr(analysis)
    analysis.sensitivity("pooler", variants=[])
    assert "inf dB" not in repr(analysis)
