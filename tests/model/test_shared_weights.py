"""`copy_weights=False`."""

import pytest
import torch
from torch import nn

import qwidget
from qwidget import QwidgetError
from tests import zoo
from tests.zoo import Wired


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 33), nn.BatchNorm1d(33), nn.Tanh(), nn.Linear(33, 3)).eval()


def test_the_numbers_are_the_same_and_the_memory_is_the_models():
    model, x = build(), zoo.rows()
    shared, copied = (qwidget.analyze(model, x, copy_weights=flag) for flag in (False, True))
    assert shared.sensitivity(method="auto").equals(copied.sensitivity(method="auto"))
    places = [[each.data_ptr() for each in m.parameters()] for m in (model, shared.quantized_model())]
    assert places[0] == places[1]
    model(x).sum().backward()
    assert shared.error().equals(copied.error())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: nn.init.zeros_(m[0].weight), "0.weight"),
        (lambda m: m[0].weight.data[5, 2].add_(1e-3), "0.weight"),
        (lambda m: m[3].weight.data.copy_(m[3].weight.data.flip(0)), "3.weight"),
        (lambda m: m[3].bias.data.neg_(), "3.bias"),
        (lambda m: m.train()(zoo.rows()), "1.running_mean"),
        (lambda m: m.double(), "0.weight"),
    ],
)
def test_a_change_is_refused_by_the_next_call_that_needs_the_weights(change, name):
    model, x = build(), zoo.rows()
    analysis = qwidget.analyze(model, x, copy_weights=False)
    quantized, error = analysis.quantized_model(), analysis.error()
    change(model)
    assert analysis.error().equals(error)
    for call in (analysis.sensitivity, analysis.local_error, lambda: quantized(x)):
        with pytest.raises(QwidgetError, match=f"{name} has changed since"):
            call()


def test_a_model_that_writes_to_its_weights_gets_them_back():
    def run(m, ids):
        m.a.weight.data.clamp_(-0.1, 0.1)
        return m.a(m.table(ids))

    model = Wired(run, table=nn.Embedding(4, 6, max_norm=0.5), **zoo.linears())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    analysis = qwidget.analyze(model, [torch.arange(4)] * 2, copy_weights=False)
    assert analysis.error().SQNR["0"] > 30
    analysis.quantized_model()(torch.arange(4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
