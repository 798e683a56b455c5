"""The four calls against hand computations with torch's own ops."""

import itertools

import pytest
import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qwidget
from qwidget import QwidgetError, compat
from qwidget.compat.measures import TORCH_COSINE
from tests.sites.prepared_models import batches, frozen, prepared, quantizers_off

pytestmark = pytest.mark.filterwarnings("ignore")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.side = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2)

    def forward(self, x):
        h = self.first(x).relu()
        return {"main": self.second(h) + h, "side": self.side(x)}


MODEL = Residual().requires_grad_(False)
X = torch.randn(9, 6) * torch.logspace(-1, 0, 9)[:, None]  # so that a mean over samples is not the pooled value
BATCHES = list(X.split(4))
H = MODEL.first(X).relu()
FLOAT = MODEL(X)
BY_HAND = {
    "snr": lambda x, y: ((x - y).square().sum(1) / (x.square().sum(1) + 1e-7)).mean().item(),
    "mse": lambda x, y: (x - y).square().mean().item(),
    "cosine": lambda x, y: F.cosine_similarity(x.double().flatten(1), y.double().flatten(1)).mean().item(),
    "sqnr": lambda x, y: 20 * torch.log10(x.norm() / (x - y).norm()).item(),
}


def close(expected, metric):
    return pytest.approx(expected, abs=1e-9) if metric == "cosine" else pytest.approx(expected, rel=1e-3)


def int8(x, like):
    return torch.fake_quantize_per_tensor_affine(x, (like.abs().max() / 127.5).item(), 0, -128, 127)


def linear(x, layer):
    scale = layer.weight.abs().amax(1) / 127.5
    weight = torch.fake_quantize_per_channel_affine(layer.weight, scale, scale.int() * 0, 0, -128, 127)
    return F.linear(x, weight, layer.bias)


def printed_names(capsys):
    return [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]


@pytest.mark.parametrize("method", ["snr", "mse", "cosine"])
def test_layerwise(method, capsys):
    h = int8(linear(int8(X, X), MODEL.first).relu(), H)
    second = int8(linear(int8(H, H), MODEL.second), MODEL.second(H))
    measure, perfect = BY_HAND[method], float(method == "cosine")
    expected = {
        "first": measure(FLOAT["main"], MODEL.second(h) + h),
        "second": measure(FLOAT["main"], second + H),  # the add still reads the float h
        "side": perfect,
    }
    assert compat.layerwise_error_analyse(MODEL, BATCHES, "main", method=method) == close(expected, method)
    assert printed_names(capsys) == sorted(expected, key=expected.get, reverse=method != "cosine")

    side = measure(FLOAT["side"], int8(linear(int8(X, X), MODEL.side), FLOAT["side"]))
    both = compat.layerwise_error_analyse(MODEL, BATCHES, method=method, verbose=False)
    assert both["side"] == close((side + perfect) / 2, method)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("method", ["snr", "mse", "cosine"])
def test_graphwise(method):
    h = int8(linear(int8(X, X), MODEL.first).relu(), H)
    second = int8(linear(h, MODEL.second), MODEL.second(H))
    expected = {"first": BY_HAND[method](H, h), "second": BY_HAND[method](MODEL.second(H), second)}
    assert compat.graphwise_error_analyse(MODEL, BATCHES, "main", method=method) == close(expected, method)
    assert list(compat.graphwise_error_analyse(MODEL, BATCHES)) == ["first", "second", "side"]


def test_an_analysis_brings_its_calibration_and_recipe_to_the_given_batches():
    analysis = qwidget.analyze(MODEL, X)
    analysis.set_dtype("side", "fp32", "weight")
    other = 3 * X[:5]
    expected = BY_HAND["snr"](MODEL.side(other), int8(MODEL.side(int8(other, X)), FLOAT["side"]))
    for call in (compat.layerwise_error_analyse, compat.graphwise_error_analyse):
        assert call(analysis, [other], "side")["side"] == close(expected, "snr")


def test_steps_and_collate_fn_choose_the_batches():
    expected = compat.layerwise_error_analyse(MODEL, BATCHES[:2])
    loader = DataLoader(TensorDataset(X, torch.arange(9)), batch_size=4)
    endless = ({"image": x} for x in itertools.cycle(BATCHES))
    for data, collate in [(BATCHES, None), (loader, None), (endless, lambda batch: batch["image"])]:
        assert compat.layerwise_error_analyse(MODEL, data, collate_fn=collate, steps=2) == expected


def test_layerwise_on_a_prepared_model_uses_its_quantizers():
    model, (x,) = prepared("eager_qat"), batches(1, seed=1)
    alone = quantizers_off(model)
    for part in (alone.join, alone.fc):
        part.apply(tq.enable_fake_quant)
    expected = BY_HAND["snr"](quantizers_off(model)(x), alone(x))
    assert compat.layerwise_error_analyse(model, [x])["fc"] == close(expected, "snr")


def quantizer_inputs(model, x):
    """What each fake quantizer of a real run receives, by its path."""
    seen = {}
    for path, module in model.named_modules():
        if isinstance(module, tq.FakeQuantizeBase):
            module.register_forward_pre_hook(lambda _, args, path=path: seen.update({path: args[0].clone()}))
    model(x)
    return seen


@pytest.mark.parametrize("metric", ["cosine", "sqnr"])
def test_layer_error_analysis(metric, capsys):
    model, (x,) = prepared("eager_qat"), batches(1, seed=1)
    expected = {"activation_post_process": {}, "weight_fake_quant": {}}
    for path, value in quantizer_inputs(quantizers_off(model), x).items():
        parent, _, role = path.rpartition(".")
        expected[role][parent] = BY_HAND[metric](value, frozen(model).get_submodule(path)(value))
    found = compat.layer_error_analysis(nn.DataParallel(model), x, metric, sort_num=5)
    for rows, values in zip(found, expected.values(), strict=True):
        worst = sorted(values, key=values.get)[:5]
        assert [name for name, _ in rows] == worst
        assert dict(rows) == close({name: values[name] for name in worst}, metric)
    assert printed_names(capsys) == [name for name, _ in (*found[1], *found[0])]
    assert model.training


@pytest.mark.parametrize("metric", ["cosine", "sqnr"])
def test_graph_error_analysis(metric):
    model, (x,) = prepared("eager_qat"), batches(1, seed=1)
    floats, quantized = quantizer_inputs(quantizers_off(model), x), quantizer_inputs(frozen(model), x)
    expected = {
        path.removesuffix(".activation_post_process"): BY_HAND[metric](value, quantized[path])
        for path, value in floats.items()
        if "weight" not in path
    }
    rows = compat.graph_error_analysis(model, [x], metric)
    assert [name for name, _ in rows] == list(expected)
    assert dict(rows) == close(expected, metric)


def test_where_the_root_holds_the_quantizers_the_ops_give_the_names():
    names = [name for name, _ in compat.graph_error_analysis(prepared("fx_qat"), batches(1)[0])]
    assert names[:4] == ["input.x", "block.conv", "block.project", "block.add"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compat.layerwise_error_analyse("model.onnx", BATCHES), "torch.nn.Module or"),
        (lambda: compat.layerwise_error_analyse(MODEL, BATCHES, method="kl"), "snr, cosine, mse"),
        (lambda: compat.layerwise_error_analyse(MODEL, BATCHES, steps=0), "1 or more"),
        (lambda: compat.layerwise_error_analyse(MODEL, BATCHES, "logits"), "main, side"),
        (lambda: compat.layerwise_error_analyse(MODEL, []), "no batches"),
        (lambda: compat.graphwise_error_analyse(MODEL, "cpu", BATCHES), "not batches"),
        (lambda: compat.layer_error_analysis(MODEL, X), "no fake quantizers"),
        (lambda: compat.layer_error_analysis(MODEL, X, sort_num=-1), "sort_num"),
        (lambda: compat.graph_error_analysis(MODEL, X, "l1"), "Unknown metric"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(QwidgetError, match=message):
        call()


def test_a_channel_of_zeros_has_torchs_cosine():
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    assert TORCH_COSINE.values(x, x) == F.cosine_similarity(x, x).tolist() == [0, 1]
