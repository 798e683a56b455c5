"""`matmul`, `weight_only` and users' backends against models quantized by hand with torch's own ops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        h = F.hardswish(self.embed(x))
        weights = (h @ h.transpose(1, 2)).softmax(-1)
        return self.out(F.scaled_dot_product_attention(h, h, weights @ h))


MODEL = Mixer().requires_grad_(False)
X = torch.randn(4, 5, 6)
H = F.hardswish(MODEL.embed(X))
SCORES = H @ H.transpose(1, 2)
MIXED = SCORES.softmax(-1) @ H
ATTENDED = F.scaled_dot_product_attention(H, H, MIXED)


def symmetric(x, like, top=127):
    return torch.fake_quantize_per_tensor_affine(x, (like.abs().max() / (top + 0.5)).item(), 0, -top - 1, top)


def per_channel(weight):
    scale = weight.abs().amax(1) / 127.5
    return torch.fake_quantize_per_channel_affine(
        weight, scale, torch.zeros(len(scale), dtype=torch.int32), 0, -128, 127
    )


def linear(x, layer, quantize=per_channel):
    return F.linear(x, quantize(layer.weight), layer.bias)


def sites_and_output(backend):
    analysis = qwidget.analyze(MODEL, X, backend=backend)
    sites, output = analysis.sites(), analysis.quantized_model()(X)
    assert analysis.error().ATOL["0"] == pytest.approx((output - MODEL(X)).abs().max().item(), rel=1e-5)
    return [f"{name} {stub}" for name, stub in zip(sites.op_name, sites.fake_stub_type, strict=True)], output


def test_weight_only():
    h = F.hardswish(linear(X, MODEL.embed))
    expected = linear(F.scaled_dot_product_attention(h, h, (h @ h.transpose(1, 2)).softmax(-1) @ h), MODEL.out)
    sites, output = sites_and_output("weight_only")
    assert sites == ["embed weight", "out weight"]
    assert torch.equal(output, expected)


def test_matmul_quantizes_only_what_products_read_and_leaves_fused_attention_float():
    h = F.hardswish(linear(symmetric(X, X), MODEL.embed))
    weights = (symmetric(h, H) @ symmetric(h.transpose(1, 2), H)).softmax(-1)
    attended = F.scaled_dot_product_attention(h, h, symmetric(weights, SCORES.softmax(-1)) @ symmetric(h, H))
    sites, output = sites_and_output("matmul")
    assert sites == [
        *("embed input", "embed weight", "matmul.0 input", "matmul.1 input"),
        *("matmul(1).0 input", "matmul(1).1 input", "out input", "out weight"),
    ]
    assert torch.equal(output, linear(symmetric(attended, ATTENDED), MODEL.out))


def test_a_users_backend():
    backend = Backend(
        "npu",
        activations="int16",
        weights="int4",
        per_channel=False,
        fusions=[("linear", "hardswish")],
        float_ops=["Scaled_Dot_Product_Attention"],
        fixed={"softmax": (2**-15, 0)},
    )

    def wide(x, like):
        return symmetric(x, like, 32767)

    def narrow(weight):
        return symmetric(weight, weight, 7)

    h = wide(F.hardswish(linear(wide(X, X), MODEL.embed, narrow)), H)
    weights = wide(h @ h.transpose(1, 2), SCORES).softmax(-1)
    mixed = wide(torch.fake_quantize_per_tensor_affine(weights, 2**-15, 0, -32768, 32767) @ h, MIXED)
    expected = wide(linear(F.scaled_dot_product_attention(h, h, mixed), MODEL.out, narrow), MODEL(X))
    sites, output = sites_and_output(backend)
    assert "hardswish output" not in sites
    assert torch.equal(output, expected)
    recipe = qwidget.Recipe(backend)
    assert qwidget.Recipe.from_json(recipe.to_json()) == recipe


def test_integer_ops_leave_a_site_only_where_one_of_them_reads():
    sites, _ = sites_and_output(Backend(weights=None, integer_ops=["softmax"]))
    assert sites == ["matmul output", "softmax output"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activations": "int17"}, "Unknown dtype 'int17'"),
        ({"weights": False}, "Unknown dtype False"),
        ({"placement": "everywhere"}, "outputs, inputs"),
        ({"symmetric": "no"}, "True or False"),
        ({"name": 3}, "`name` is a text"),
        ({"fusions": ("conv", "relu")}, "chains of two or more"),
        ({"fusions": [("linear", "linear")]}, "can only come first"),
        ({"float_ops": ["LayerNorm"]}, "Did you mean 'layer_norm'"),
        ({"float_ops": [nn.Softmax]}, "list of op types"),
        ({"shared_ops": 3}, "list of op types"),
        ({"fixed": {"sigmoid": 1 / 256}}, "scale and a whole zero point"),
        ({"fixed": {"sigmoid": (0, 0)}}, "positive scale"),
        ({"fixed": {"sigmoid": (1 / 256, 0.5)}}, "whole zero point"),
        ({"fixed": {"tanh": (1 / 128, 128)}}, "from -128 to 127"),
        ({"fixed": {"tanh": (1 / 128, 0)}, "activations": "fp16"}, "needs integer activations"),
        ({"min_scale": float("nan")}, "zero or a positive number"),
    ],
)
def test_a_bad_backend_is_refused(fields, message):
    with pytest.raises(QwidgetError, match=message):
        Backend(**fields)


@pytest.mark.parametrize(("backend", "message"), [("qnnpack", "symmetric, pytorch"), ({"weights": "int4"}, "Backend")])
def test_an_unknown_backend_is_refused(backend, message):
    with pytest.raises(QwidgetError, match=message):
        qwidget.analyze(MODEL, X, backend=backend)
