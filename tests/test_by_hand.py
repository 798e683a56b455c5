"""Every kind of number against a model quantized by hand with torch's own ops."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import qwidget
from tests.zoo import trained_norm

SITES = [
    *[("input.x", "output"), ("conv", "weight"), ("conv", "output"), ("side", "weight"), ("side", "output")],
    *[("add", "output"), ("mean", "output"), ("head", "weight"), ("head", "output")],
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, bias=False), trained_norm(8)
        self.side, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)

    def forward(self, x):
        y = F.relu(self.norm(self.conv(x)))
        y = F.max_pool2d(F.relu(y + self.side(y)), 2)
        return self.head(y.mean((2, 3)))


class ByHand:
    def __init__(self, model, calibration):
        self.model, self.folded = model, fuse_conv_bn_eval(model.conv, model.norm)
        self.run(torch.cat(calibration), {})
        self.thresholds = {
            site: x.flatten(1).abs().amax(1) if site[1] == "weight" else x.abs().max() for site, x in self.seen.items()
        }

    def quantize(self, site, x, variant):
        if variant == "fp16":
            return x.half().float()
        qmax = {"qint16": 32767, "qint4": 7}.get(variant, 127)
        scale = self.thresholds[site] / (qmax + 0.5)
        if variant == "clip":
            scale = scale.view(-1, *[1] * (x.dim() - 1))
            return x.clamp(-128 * scale, 127 * scale)
        qmax = 2**20 if variant == "round" else qmax
        if site[1] == "weight":
            return torch.fake_quantize_per_channel_affine(x, scale, torch.zeros(len(scale)).int(), 0, -qmax - 1, qmax)
        return torch.fake_quantize_per_tensor_affine(x, scale.item(), 0, -qmax - 1, qmax)

    @torch.no_grad()
    def run(self, x, variants):
        m, self.seen, self.after = self.model, {}, {}

        def q(name, x, stub="output"):
            self.seen[name, stub] = x
            self.after[name, stub] = (
                self.quantize((name, stub), x, variants[name, stub]) if (name, stub) in variants else x
            )
            return self.after[name, stub]

        x, weight = q("input.x", x), q("conv", self.folded.weight, "weight")
        y = F.conv2d(x, weight, self.folded.bias) if ("conv", "weight") in variants else m.norm(m.conv(x))
        y = q("conv", F.relu(y))
        side = q("side", F.conv2d(y, q("side", m.side.weight, "weight"), m.side.bias, padding=1))
        y = q("mean", F.max_pool2d(q("add", F.relu(y + side)), 2).mean((2, 3)))
        return q("head", F.linear(y, q("head", m.head.weight, "weight"), m.head.bias))

    def errors(self, batches, variants):
        return [(self.run(x, variants).double() - self.run(x, {})).abs() for x in batches]

    def l1(self, batches, variants):
        return torch.cat(self.errors(batches, variants)).mean().item()


@pytest.fixture
def setup():
    torch.manual_seed(0)
    model = Net().eval().requires_grad_(False)
    calibration, data = [torch.randn(4, 3, 8, 8)], [torch.randn(size, 3, 8, 8) * 1.3 for size in (4, 4, 1)]
    return qwidget.analyze(model, data, calibration=calibration), ByHand(model, calibration), data


def everything(variant="qint8"):
    return dict.fromkeys(SITES, variant)


def rows(table):
    return table.set_index(["op_name", "fake_stub_type"])


def test_sites_and_scales(setup):
    analysis, hand, _ = setup
    sites = rows(analysis.sites())
    assert list(sites.index) == SITES
    assert sites.fused["conv", "output"] == ("norm", "relu")
    assert sites.flops["conv", "weight"] == 4 * 8 * 6 * 6 * 27
    for site in SITES:
        np.testing.assert_array_equal(np.float32(sites.scale[site]), hand.thresholds[site] / 127.5)


def test_whole_model_error_follows_flips(setup):
    analysis, hand, data = setup
    variants = everything()
    assert analysis.error().L1["0"] == pytest.approx(hand.l1(data, variants), rel=1e-9)
    for site, dtype in [(SITES[5], "qint16"), (SITES[1], "qint4"), (SITES[8], "fp16"), (SITES[0], "qint16")]:
        analysis.set_dtype(site[0], dtype, site[1])
        variants[site] = dtype
        assert analysis.error().L1["0"] == pytest.approx(hand.l1(data, variants), rel=1e-9)
        assert torch.equal(analysis.quantized_model()(data[0]), hand.run(data[0], variants))


def test_every_variant_of_every_site(setup):
    analysis, hand, data = setup
    analysis.set_dtype("side", "qint4", "weight")
    current = everything() | {("side", "weight"): "qint4"}
    table = rows(analysis.sensitivity()).join(rows(analysis.sensitivity(variants="restored"))[["restored_L1"]])
    for position, site in enumerate(SITES):
        expected = {variant: {site: variant} for variant in ("qint8", "qint16", "fp16")} | {
            "current": {site: current[site]},
            "cumulative": dict.fromkeys(SITES[: position + 1], "qint8"),
            "tuned_cumulative": {each: current[each] for each in SITES[: position + 1]},
            "restored": {each: current[each] for each in SITES if each != site},
        }
        if current[site] == "qint8":
            expected |= {"clip": {site: "clip"}, "round": {site: "round"}}
        for variant, variants in expected.items():
            assert table[f"{variant}_L1"][site] == pytest.approx(hand.l1(data, variants), rel=1e-9), (site, variant)
    assert (table["qint8-qint16_L1"] == table.qint8_L1 - table.qint16_L1).all()
    assert table.current_SQNR.is_monotonic_increasing
    assert table.exact.all()


def test_reductions_and_a_callable(setup):
    analysis, hand, data = setup
    errors = hand.errors(data, {("add", "output"): "qint8"})

    def median(x, y):
        return (x.double() - y).abs().median()

    def cell(reduce, metric="L1"):
        return analysis.sensitivity("add", variants=[], metrics=metric, reduce=reduce).iloc[0, -1]

    assert cell("mean") == pytest.approx(np.mean([each.mean() for each in errors]))
    assert cell("worst") == pytest.approx(max(each.mean() for each in errors))
    assert cell("pooled", median) == pytest.approx(torch.cat(errors).median())
    assert cell("worst", median) == pytest.approx(max(each.median() for each in errors))


def test_compare_per_layer(setup):
    analysis, hand, data = setup
    table = analysis.compare_per_layer(batch=1).set_index("op_name")
    assert list(table.index) == ["input.x", "conv", "side", "add", "max_pool2d", "mean", "head"]
    hand.run(data[1], {})
    floats = hand.after
    hand.run(data[1], everything())
    for name in table.index.drop("max_pool2d"):
        x, y, row = floats[name, "output"].double(), hand.after[name, "output"].double(), table.loc[name]
        scale = hand.thresholds[name, "output"] / 127.5
        found = [row.L1, row.ATOL, row.max_qscale_diff, row.base_model_min, row.analy_model_max, row.analy_model_mean]
        error = (x - y).abs()
        np.testing.assert_allclose(found, [error.mean(), error.max(), error.max() / scale, x.min(), y.max(), y.mean()])
        clips = x.max() > 128 * scale or x.min() < -129 * scale
        assert (f"{x.abs().max() / 127:.7g}" in str(row.advice)) == clips
    assert table.qscale["max_pool2d"] == table.qscale["add"]
    assert "high-precision" in table.advice["head"]
    assert "Clipping" in table.advice["input.x"]


def test_worst_inputs_and_the_worst_batch(setup):
    analysis, hand, data = setup
    errors = hand.errors(data, everything())
    samples = [(row.mean().item(), batch, i) for batch, each in enumerate(errors) for i, row in enumerate(each)]
    found = analysis.worst_inputs(9)[["L1", "batch", "sample"]].to_numpy()
    np.testing.assert_allclose(found, sorted(samples, reverse=True))
    worst = int(np.argmax([each.mean() for each in errors]))
    assert analysis.compare_per_layer(batch="worst").equals(analysis.compare_per_layer(batch=worst))


def test_local_error(setup):
    analysis, hand, data = setup
    table = rows(analysis.local_error())
    hand.run(torch.cat(data), {})
    for site, x in hand.seen.items():
        y = hand.quantize(site, x, "qint8")
        assert table.L1[site] == pytest.approx((x - y).abs().mean().item(), rel=1e-4)
        assert table.zeroed_share[site] == pytest.approx(((y == 0) & (x != 0)).double().mean().item())
    steps = hand.seen[SITES[0]] / (hand.thresholds[SITES[0]] / 127.5)
    assert table.clipped_share[SITES[0]] == pytest.approx(((steps > 127.5) | (steps < -128.5)).double().mean().item())
    assert table.clipped_share["conv", "weight"] == 0


def test_cost(setup):
    analysis, _, _ = setup
    analysis.set_dtype("conv", "qint16", "output")
    weights, activations = 216 + 576 + 40, 192 + 288 * 3 + 8 + 5
    bops = 4 * (288 * 27 * 64 + 288 * 72 * 128 + 40 * 64)
    assert analysis.cost().to_dict() == {
        "weight_bytes": weights,
        "bops": bops,
        "bits": (weights + activations + 288) * 8,
    }


def test_estimates_are_near_and_say_what_they_are(setup):
    analysis, _, _ = setup
    estimate, exact = rows(analysis.sensitivity(method="estimate")), rows(analysis.sensitivity())
    assert not estimate.exact.any()
    assert estimate.cumulative_L1.isna().all()
    for column in ("qint8_L1", "round_L1", "fp16_L1", "qint8_ATOL"):
        np.testing.assert_allclose(estimate[column][exact.index], exact[column], rtol=0.25)
