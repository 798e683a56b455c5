import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget import QwidgetError


class Speller(nn.Module):
    def __init__(self, finish=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mix, self.lm_head = nn.Embedding(40, 12), nn.Linear(12, 12), nn.Linear(12, 40)
        self.finish = finish

    def forward(self, input_ids, attention_mask=None):
        hidden = self.mix(self.table(input_ids).cumsum(-2))
        return {"hidden": hidden, "logits": self.finish(self.lm_head(hidden))}


def ids(*shape):
    return torch.randint(40, shape, generator=torch.Generator().manual_seed(sum(shape)))


def sqnr(x, y, axes=-1):
    x, y = x.double(), y.double()
    return 10 * torch.log10(x.square().sum(axes) / (x - y).square().sum(axes))


def kl(x, y):
    return F.kl_div(y.double().log_softmax(-1), x.double().log_softmax(-1), log_target=True, reduction="none").sum(-1)


@torch.no_grad()
def test_each_real_position_of_one_op_by_hand():
    model, tokens = Speller(), ids(2, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]])
    analysis = qwidget.analyze(model, [{"input_ids": tokens, "attention_mask": mask}, {"input_ids": ids(1, 3)}])
    analysis.set_dtype("mix", "fp32", stub="weight")
    analysis.configure("mix", stub="output", scale=0.05)
    x = model(tokens)
    y = model.lm_head((x["hidden"] / 0.05).round().clamp(-128, 127) * 0.05)

    table = analysis.position_error(op="mix")
    assert list(table) == ["batch", "sample", "position", "SQNR", "KL", "token", "float_top1", "quantized_top1"]
    assert table.batch.tolist() == [0] * 9 + [1] * 3
    first, real = table[table.batch == 0], mask == 1
    assert first[["sample", "position"]].to_numpy().tolist() == real.nonzero().tolist()
    assert first.token.tolist() == tokens[real].tolist()
    assert first.float_top1.tolist() == x["logits"].argmax(-1)[real].tolist()
    assert first.quantized_top1.tolist() == y.argmax(-1)[real].tolist()
    np.testing.assert_allclose(first.KL, kl(x["logits"], y)[real], rtol=1e-3)
    np.testing.assert_allclose(first.SQNR, sqnr(x["logits"], y)[real], atol=1e-3)

    assert analysis.position_error().KL.mean() == pytest.approx(analysis.error().KL["logits"], rel=1e-4)
    assert list(analysis.position_error("hidden")) == ["batch", "sample", "position", "SQNR"]


@pytest.mark.parametrize(
    ("finish", "kept"),
    [
        (lambda logits: logits.flatten(0, 1), slice(None)),
        (lambda logits: logits.transpose(0, 1), slice(None)),
        (lambda logits: logits[:, -1], slice(-1, None)),
        (lambda logits: logits[:, -2:], slice(-2, None)),
        (lambda logits: logits.masked_fill(torch.arange(40) < 2, -torch.inf), slice(None)),
    ],
    ids=["flat", "time first", "last", "last two", "banned tokens"],
)
def test_logits_in_other_shapes_keep_their_tokens(finish, kept):
    tokens = ids(2, 5)
    model = Speller(finish)
    table = qwidget.analyze(model, tokens).position_error()
    assert table.token.tolist() == tokens[:, kept].flatten().tolist()
    assert table.position.tolist() == list(range(5))[kept] * 2
    assert np.isfinite(table.SQNR).all()
    assert np.isfinite(table.KL).all()


def test_a_convolution_has_its_positions_last():
    torch.manual_seed(0)
    model, x = nn.Conv1d(2, 3, 3), torch.randn(2, 2, 9)
    analysis = qwidget.analyze(model, x)
    with torch.no_grad():
        expected = sqnr(model(x), analysis.quantized_model()(x), 1)
    np.testing.assert_allclose(analysis.position_error().SQNR, expected.flatten(), atol=1e-6)


def test_what_has_no_positions_is_refused():
    analysis = qwidget.demo()
    for call, words in [
        (analysis.position_error, "axis of positions"),
        (lambda: analysis.position_error("logit"), "logits"),
        (lambda: analysis.position_error(["logits"]), "one output"),
        (lambda: analysis.position_error(op="stem.9"), "stem"),
    ]:
        with pytest.raises(QwidgetError, match=words):
            call()
