"""Padding is no part of any error or fit, wherever the batch says what is padding."""

import pytest
import torch
import transformers as hub
from torch import nn

import qwidget

INT4 = qwidget.Backend.preset("w4a16", group_size=32)
RIGHT = (torch.arange(8) < torch.tensor([[8], [3], [6], [2]])).long()
LEFT = RIGHT.flip(1)


def decibels(x, y):
    return (10 * torch.log10(x.double().square().sum() / (x - y).double().square().sum())).item()


class Tokens(nn.Module):
    """As wide as its sequences are long, so that shapes say nothing."""

    def __init__(self, then=lambda h: h):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.then = nn.Linear(8, 8), nn.Linear(8, 8), then
        self.requires_grad_(False)

    def forward(self, x, attention_mask):
        return self.then(self.second(self.first(x).flatten(0, 1).tanh()).view(x.shape))


def padded(mask, garbage=30.0):
    x = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(1))
    return {"x": torch.where(mask[..., None] == 1, x, garbage * x), "attention_mask": mask}


def ids(seed):
    return torch.randint(3, 40, (4, 8), generator=torch.Generator().manual_seed(seed))


def translator(kind):
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        sizes |= {"num_mel_bins": 4, "max_source_positions": 8} if kind == "whisper" else {}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hub.AutoConfig.for_model(kind, vocab_size=40, d_model=32, use_cache=False, **tokens, **sizes)
    auto = hub.AutoModelForSpeechSeq2Seq if kind == "whisper" else hub.AutoModelForSeq2SeqLM
    source = {"input_ids": ids(0), "attention_mask": RIGHT}
    source = {"input_features": torch.randn(4, 4, 16)} if kind == "whisper" else source
    labels = ids(1).masked_fill(RIGHT.roll(1, 0) == 0, -100)
    return auto.from_config(config).eval().requires_grad_(False), source | {"labels": labels}


@pytest.mark.parametrize(
    ("kind", "forward"), [("t5", None), ("bart", None), ("whisper", None), ("t5", lambda model, batch: model(**batch))]
)
def test_an_encoder_decoder_takes_its_usual_batch_and_has_its_own_perplexity(kind, forward):
    model, batch = translator(kind)
    analysis = qwidget.analyze(model, [batch], backend=INT4, task_metric="perplexity", forward=forward)
    table, exact = analysis.error(), model(**batch)
    assert table.task_metric_float.iloc[0] == pytest.approx(exact.loss.exp().item(), rel=1e-4)
