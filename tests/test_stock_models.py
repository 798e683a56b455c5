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
    error = (analysis.quantized_model()(**batch)[main] - expected).abs().mean().item()
    assert analysis.error().L1[main] == pytest.approx(error, rel=1e-3)
    analysis.set_dtype("*", "fp32")
    torch.testing.assert_close(analysis.quantized_model()(**batch)[main], expected)


def test_caches_stay_out_of_the_way_and_padding_can_be_left_out():
    torch.manual_seed(0)
    model, batch = SMALL["gpt2"]()
    plain, masked = qwidget.analyze(model, batch), qwidget.analyze(model, batch, padding_mask="attention_mask")
    assert len(plain.error()) == 3
    assert set(plain.worst_inputs().output) == {"logits"}
    assert "Padded positions count" in repr(plain)
    error = (masked.quantized_model()(**batch).logits - model.eval()(**batch).logits).abs()
    assert masked.error().L1["logits"] == pytest.approx(error[batch["attention_mask"] == 1].mean().item(), rel=1e-3)
    assert masked.worst_inputs().set_index("sample").L1[1] == pytest.approx(error[1, :3].mean().item(), rel=1e-3)
