"""Each repair against a model that was repaired by hand, from the papers' own formulas."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError, compat
from tests.cures.advice_models import Net

INT4 = Backend(activations=None, weights="qint4")


def correlated(*shape, axis=-1, seed=0):
    """Channels that go together, differ in size and are off centre, as real activations do."""
    generator = torch.Generator().manual_seed(99)
    count = shape[axis]
    mixing = torch.eye(count) * 0.3 + torch.randn(count, 3, generator=generator) @ torch.randn(
        3, count, generator=generator
    )
    x = torch.randn(shape, generator=generator.manual_seed(seed)).movedim(axis, -1)
    return ((x @ mixing + 0.7) * torch.logspace(-1, 0.5, count)).movedim(-1, axis).contiguous()


def nearest(weight, scale, top=7):
    return (weight / scale).round().clamp(-top - 1, top) * scale


def gptq_by_hand(weight, inputs, scale, damping=lambda energy: 0.1 * energy.mean()):
    """Algorithm 1 of Frantar et al., in float64: `weight[out, in]`, `inputs[rows, in]`, a scale for each weight."""
    hessian = inputs.double().T @ inputs.double()
    order = hessian.diag().argsort(descending=True, stable=True)
    hessian = hessian[order][:, order] + damping(hessian.diag()) * torch.eye(len(order))
    upper = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True)
    weight, scale = weight.double()[:, order], scale.expand_as(weight).double()[:, order]
    for j in range(len(order)):
        rounded = nearest(weight[:, j], scale[:, j])
        weight[:, j + 1 :] -= ((weight[:, j] - rounded) / upper[j, j])[:, None] * upper[j, j + 1 :]
        weight[:, j] = rounded
    return weight[:, order.argsort()].float()


def patches_by_hand(layer, x):
    """`[group, position, input]`, by convolving with one-hot kernels."""
    groups, width = layer.groups, layer.weight[0].numel()
    kernels = torch.eye(width).view(width, *layer.weight.shape[1:]).repeat(groups, *[1] * (layer.weight.dim() - 1))
    return layer._conv_forward(x, kernels, None).movedim(1, -1).reshape(-1, groups, width).transpose(0, 1)


def assert_same_model(analysis, by_hand, x, share=0.02):
    """A tie may round the other way, so the two differ by a small share of the error."""
    with torch.no_grad():
        expected, exact = by_hand(x), analysis._study.simulator.float_model.model(x)
    assert torch.dist(analysis.quantized_model()(x), expected) <= share * torch.dist(exact, expected)
    assert analysis.error().MSE.iloc[0] == pytest.approx(F.mse_loss(exact, expected).item(), rel=2 * share)


LAYERS = {
    "linear": (lambda: nn.Linear(150, 12), (6, 9, 150)),
    "conv": (lambda: nn.Conv2d(6, 8, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (6, 6, 9, 8)),
    "grouped": (lambda: nn.Conv1d(6, 9, 4, padding="same", groups=3, bias=False), (6, 6, 20)),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, padding=1, groups=6, padding_mode="reflect"), (6, 6, 7, 7)),
    "3d": (lambda: nn.Conv3d(3, 4, 2), (6, 3, 4, 4, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize(("gptq", "bias"), [(True, False), (False, True), (True, True)])
def test_gptq_and_bias_correction(kind, group_size, gptq, bias):
    torch.manual_seed(0)
    make, shape = LAYERS[kind]
    layer, axis = make(), -1 if kind == "linear" else 1
    calibration, x = correlated(*shape, axis=axis), correlated(*shape, axis=axis, seed=1)
    analysis = qwidget.analyze(nn.Sequential(layer), x, calibration=list(calibration.split(4)), backend=INT4)
    analysis.configure("*", group_size=group_size or False)
    before = analysis.cost()
    analysis.configure("*", rounding="gptq" if gptq else "nearest", correct_bias=bias)

    repaired, rows = copy.deepcopy(layer).requires_grad_(False), layer.weight.detach().flatten(1)
    parts = rows.split(group_size or rows.shape[1], 1)
    scale = torch.cat([(part.abs().amax(1, keepdim=True) / 7.5).expand_as(part) for part in parts], 1)
    rounded = (rows * (1 / scale)).round().clamp(-8, 7) * scale
    if gptq:
        inputs = calibration.view(1, -1, shape[-1]) if kind == "linear" else patches_by_hand(repaired, calibration)
        pieces = zip(rows.chunk(len(inputs)), inputs, scale.chunk(len(inputs)), strict=True)
        rounded = torch.cat([gptq_by_hand(*each) for each in pieces])
        # The first input of all lies on a tie where it is its group's peak, and float64 breaks that another way.
        found = analysis._study.weights.quantized(*next(iter(analysis._plan.setting.quantizers.items())), keep=False)
        differing = ~torch.isclose(found.weight.flatten(1), rounded, atol=1e-6).all(1)
        first = [int(each.square().sum(0).argmax()) for each in inputs for _ in range(len(rows) // len(inputs))]
        is_tie = torch.isclose(rows[range(len(rows)), first], -7.5 * scale[range(len(rows)), first])
        assert not (differing & ~is_tie).any()
        rounded = torch.where(differing[:, None], found.weight.flatten(1), rounded)
    repaired.weight.copy_(rounded.view_as(layer.weight))
    if bias:
        error = (repaired(calibration) - layer(calibration).detach()).movedim(axis, 0).flatten(1).mean(1)
        repaired.bias = nn.Parameter((0 if layer.bias is None else layer.bias.detach()) - error)
    assert_same_model(analysis, repaired, x, share=1e-3)
    pd.testing.assert_series_equal(analysis.cost(), before)
    assert analysis.sites().repairs[0] == ", ".join(["gptq"] * gptq + ["bias"] * bias)


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.logspace(-1, 1, width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = RmsNorm(16), nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def rescale_by_hand(model, x, readers, producer, exponent, original):
    """The factors come from the `original` model, so that one rescaling does not depend on another."""
    seen = []
    first = original.get_submodule(readers[0])
    hook = first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    original(x)
    hook.remove()
    count = len(model.get_submodule(producer).weight)
    peak = seen[0].movedim(-1 if isinstance(first, nn.Linear) else 1, 0).reshape(count, -1).abs().amax(1)
    weights = torch.stack(
        [original.get_submodule(each).weight.transpose(0, 1).reshape(count, -1).abs().amax(1) for each in readers]
    )
    s = peak**exponent / weights.amax(0) ** (1 - exponent)
    for tensor in model.get_submodule(producer).parameters():
        tensor /= s.view(-1, *[1] * (tensor.dim() - 1))
    for layer in map(model.get_submodule, readers):
        layer.weight *= s.repeat_interleave(layer.weight.shape[1] // count).view(-1, *[1] * (layer.weight.dim() - 2))


BETWEEN = [
    nn.ReLU,
    nn.LeakyReLU,
    nn.Dropout,
    lambda: nn.MaxPool2d(2, 1),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.ZeroPad2d(1),
]


@st.composite
def chains(draw):
    """A model, its input's shape, and its rescalings as (readers, producer)."""
    torch.manual_seed(draw(st.integers(0, 9)))
    if draw(st.booleans()):
        return Gated(), (8, 5, 16), [(("gate", "up"), "norm"), (("down",), "up")]
    layers = [nn.Conv2d(4, 6, 3), *([nn.GroupNorm(2, 6)] * draw(st.booleans()))]
    producer = len(layers) - 1
    layers += [each() for each in draw(st.lists(st.sampled_from(BETWEEN), max_size=3))]
    middle = len(layers)
    layers += [nn.Conv2d(6, 5, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(20, 7)]
    groups = [((str(middle),), str(producer)), ((str(middle + 3),), str(middle))]
    return nn.Sequential(*layers), (8, 4, 8, 8), groups


@settings(max_examples=12, derandomize=True, deadline=None, phases=[Phase.generate])
@given(chains(), st.sampled_from(["symmetric", "pytorch", "matmul", "w8a8"]), st.sampled_from(["minmax", "percentile"]))
def test_a_rescaled_model_is_the_one_rescaled_by_hand(chain, backend, observer):
    model, shape, groups = chain
    model.eval().requires_grad_(False)
    backend = Backend.preset(backend, linear_only=False)
    calibration, x = (correlated(*shape, axis=1 if len(shape) == 4 else -1, seed=seed) for seed in (0, 1))
    analysis, by_hand = (
        qwidget.analyze(model, x, calibration=calibration, backend=backend, observer=observer),
        copy.deepcopy(model),
    )
    for (readers, producer), exponent in zip(groups, (0.5, 0.8), strict=True):
        analysis.configure(readers[-1], rescale=exponent)
        rescale_by_hand(by_hand, calibration, readers, producer, exponent, model)
    torch.testing.assert_close(by_hand(x), model(x), atol=1e-4, rtol=1e-4)
    other = qwidget.analyze(by_hand, x, calibration=calibration, backend=backend, observer=observer)
    for each in (analysis, other):
        each.configure(groups[0][0][0], stub="weight", dtype="qint5", rounding="gptq", correct_bias=True)
    for mine, theirs in zip(analysis.sites().scale, other.sites().scale, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-3)
    # The peak of a channel lies on a tie, which the last bit decides.
    np.testing.assert_allclose(analysis.local_error().SQNR, other.local_error().SQNR, atol=0.7)
    np.testing.assert_allclose(
        analysis.compare_per_layer().base_model_max, other.compare_per_layer().base_model_max, rtol=1e-3
    )
    np.testing.assert_allclose(analysis.error().SQNR, other.error().SQNR, atol=1.5)
    analysis.set_dtype("*", "fp32")
    assert torch.equal(analysis.quantized_model()(x), model(x))


def test_a_glob_passes_over_an_embedding_and_its_tied_head():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20, bias=False))
    model[2].weight = model[0].weight
    analysis = qwidget.analyze(model, torch.randint(20, (4, 16)), backend=INT4)
    analysis.configure("*", dtype="qint5", rounding="gptq")
    sites = analysis.sites()
    assert list(sites.repairs.fillna("")) == ["", "gptq", ""]
    assert set(sites.dtype) == {"qint5"}
    for name in ("0", "0*", ["0", "1"]):
        with pytest.raises(QwidgetError, match="0 cannot take rounding"):
            analysis.configure(name, rounding="gptq")


def test_a_folded_batch_norm_takes_the_factor_and_the_correction():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 3, groups=2), nn.BatchNorm2d(6)
    )
    calibration, x = (correlated(8, 4, 8, 8, axis=1, seed=seed) for seed in (0, 1))
    model(calibration)
    folded = torch.ao.quantization.fuse_modules(model.eval(), [["0", "1"], ["3", "4"]])
    errors = []
    for each in (model, folded):
        analysis = qwidget.analyze(each, x, calibration=calibration, backend=INT4)
        analysis.configure("3", rescale=0.5)
        analysis.configure("*", rounding="gptq", correct_bias=True)
        errors.append(analysis.error().SQNR.iloc[0])
    assert errors[0] == pytest.approx(errors[1], abs=0.01)


def two_layers(step, **more):
    return Net(lambda net, x: step(net, net.a(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8), **more)


def tied():
    net = two_layers(lambda net, h: net.b(h.relu()))
    net.b.weight = net.a.weight
    return net


@pytest.mark.parametrize(
    ("model", "op", "choice", "reason"),
    [
        (two_layers(lambda n, h: n.b(F.gelu(h))), "b", {"rescale": 0.5}, "gelu is in the way"),
        (two_layers(lambda n, h: n.b(F.relu6(h))), "b", {"rescale": 0.5}, "relu6 is in the way"),
        (two_layers(lambda n, h: n.b(h) + h), "b", {"rescale": 0.5}, "add reads the same tensor"),
        (two_layers(lambda n, h: n.b(h * h)), "b", {"rescale": 0.5}, "mul reads the same tensor"),
        (two_layers(lambda n, h: n.b(1 / h)), "b", {"rescale": 0.5}, "div is in the way"),
        (two_layers(lambda n, h: n.b(torch.div(2, h))), "b", {"rescale": 0.5}, "div is in the way"),
        (two_layers(lambda n, h: n.b(h) + torch.ones(8).div(h)), "b", {"rescale": 0.5}, "div reads the same tensor"),
        (two_layers(lambda n, h: n.b(h.sort(-1).values)), "b", {"rescale": 0.5}, "sort reads"),
        (two_layers(lambda n, h: n.b(F.avg_pool1d(h, 3, 1, 1))), "b", {"rescale": 0.5}, "avg_pool1d reads"),
        (two_layers(lambda n, h: n.b(h.mT)), "b", {"rescale": 0.5}, "another axis"),
        (two_layers(lambda n, h: (n.b(h), h)), "b", {"rescale": 0.5}, "returns what a makes"),
        (two_layers(lambda n, h: n.b(F.layer_norm(h, (8,)))), "b", {"rescale": 0.5}, "has no gain"),
        (two_layers(lambda n, h: n.b(h)), "a", {"rescale": 0.5}, "input.x, which no layer makes"),
        (two_layers(lambda n, h: n.b(n.b(h))), "b", {"rounding": "gptq"}, r"also used by b\(1\)"),
        (tied(), "b", {"correct_bias": True}, "also used by"),
        (two_layers(lambda n, h: n.c(h), c=nn.Linear(8, 8, bias=False)), "c", {"correct_bias": True}, "no bias"),
        (two_layers(lambda n, h: n.c(h), c=nn.ConvTranspose1d(8, 8, 2)), "c", {"rounding": "gptq"}, "transposed conv"),
        (two_layers(lambda n, h: n.c(h)[0], c=nn.GRU(8, 8)), "c", {"rounding": "gptq"}, "conv or linear"),
        (two_layers(lambda n, h: h.tanh()), "tanh", {"rounding": "gptq"}, "rounding is for weights"),
        (two_layers(lambda n, h: h), "a", {"stub": "output", "correct_bias": True}, "is for the weight"),
        (two_layers(lambda n, h: h), "a", {"rounding": "adaround"}, "Unknown rounding"),
        *((two_layers(lambda n, h: n.b(h)), "b", {"rescale": each}, "an exponent") for each in (True, -1, 2, "0.5")),
    ],
)
def test_what_cannot_be_repaired_is_refused_with_the_reason(model, op, choice, reason):
    analysis = qwidget.analyze(model, torch.randn(4, 8, 8))
    with pytest.raises(QwidgetError, match=reason):
        analysis.configure(op, **choice)
    assert not analysis.recipe.edits


def test_dead_channels_and_a_singular_hessian():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 4))
    model[0].bias.data[:5], model[2].weight.data[:, 7] = -100, 0
    analysis = qwidget.analyze(model, torch.randn(64, 8), calibration=torch.randn(3, 8), backend="weight_only")
    analysis.configure("2", rescale=0.5, rounding="gptq", correct_bias=True)
    assert 25 < analysis.error().SQNR.iloc[0] < 70
    blind = qwidget.analyze(model[2:], torch.randn(9, 40), calibration=torch.zeros(3, 40), backend=INT4)
    before = blind.error()
    blind.configure("*", rounding="gptq")
    assert blind.error().SQNR.iloc[0] == pytest.approx(before.SQNR.iloc[0], abs=0.3)


def test_padded_tokens_are_left_out_of_a_fit():
    class Masked(nn.Sequential):
        def forward(self, x, mask):
            return super().forward(x)

    torch.manual_seed(0)
    model, x = Masked(nn.Linear(16, 8)), correlated(4, 10, 16)
    mask = torch.arange(10) < torch.tensor([[10], [4], [7], [2]])
    answers = []
    for garbage in (0.0, 50.0):
        batch = {"x": torch.where(mask[..., None], x, garbage), "mask": mask}
        analysis = qwidget.analyze(model, batch, backend=INT4, padding_mask="mask")
        analysis.configure("0", rounding="gptq", correct_bias=True)
        answers.append(analysis.quantized_model()(x, mask))
    assert torch.equal(*answers)


def repaired_analysis(**options):
    torch.manual_seed(0)
    model, calibration = Gated(), list(correlated(12, 5, 16).split(4))
    analysis = qwidget.analyze(model, correlated(4, 5, 16, seed=1), calibration=calibration, **options)
    return analysis, model, calibration


def repair_all(analysis):
    analysis.configure(["gate", "down"], rescale=0.5)
    analysis.configure("*", rounding="gptq", correct_bias=True)


@pytest.mark.parametrize("dtype", ["qint3", "quint4", "fp8", "mxfp4", "nvfp4", "nf4"])
def test_gptq_helps_every_format_and_stays_on_its_grid(dtype):
    analysis, *_ = repaired_analysis(backend="weight_only")
    analysis.configure("*", dtype=dtype, symmetric=dtype != "quint4")
    before = analysis.error().SQNR.iloc[0]
    analysis.configure("*", rounding="gptq")
    assert analysis.error().SQNR.iloc[0] > before + 1
    for site, quantizer in analysis._plan.setting.quantizers.items():
        codes = quantizer.encode(analysis._study.weights.tensor(site)).codes
        assert torch.equal(quantizer.dtype.round_(codes.clone()), codes)
        assert quantizer.dtype.qmin <= codes.min() < codes.max() <= quantizer.dtype.qmax


def test_no_number_is_stale_after_a_flip_an_undo_or_a_small_memory_limit():
    analysis, *_ = repaired_analysis()
    plain = analysis.sensitivity()
    repair_all(analysis)
    analysis.sensitivity()
    analysis.set_dtype("up", "qint4", stub="weight")
    fresh, *_ = repaired_analysis(recipe=qwidget.Recipe.from_json(analysis.recipe.to_json()), memory_limit=0)
    for table in ("sites", "error", "sensitivity", "local_error", "compare_per_layer"):
        pd.testing.assert_frame_equal(getattr(analysis, table)(), getattr(fresh, table)())
    again, *_ = repaired_analysis()
    exec(analysis.recipe.to_python(), {"analysis": again})
    assert again.recipe == analysis.recipe
    exact, estimated = (
        analysis.sensitivity(variants=[], method=each).set_index(["op_name", "fake_stub_type"])
        for each in ("exact", "estimate")
    )
    assert (exact.current_SQNR - estimated.current_SQNR).abs().max() < 3
    for _ in range(3):
        analysis.undo()
    pd.testing.assert_frame_equal(analysis.sensitivity(), plain)


def test_layers_that_read_one_tensor_share_their_rescaling():
    analysis, *_ = repaired_analysis()
    analysis.configure("up", rescale=0.8)
    repairs = analysis.sites().query("repairs != ''").set_index(["op_name", "fake_stub_type"]).repairs.to_dict()
    assert repairs == {
        ("norm.mul(1)", "output"): "rescaled",
        ("gate", "weight"): "rescale 0.8",
        ("up", "weight"): "rescale 0.8",
    }
    analysis.configure("gate", rescale=False)
    assert set(analysis.sites().repairs) == {""}
    text = '{"format": "qwidget-recipe", "version": 2, "edits": [{"op": "up", "stub": "weight", "rescale": 0.8}%s]}'
    assert len(repaired_analysis(recipe=qwidget.Recipe.from_json(text % ""))[0].recipe.edits) == 2
    with pytest.raises(QwidgetError, match="read the same tensor"):
        repaired_analysis(recipe=qwidget.Recipe.from_json(text % ', {"op": "gate", "stub": "weight", "rescale": 0.5}'))


@pytest.mark.parametrize("backend", ["symmetric", Backend.preset("w8a8", group_size=8)])
def test_a_saved_repair_shows_without_the_model_and_asks_for_calibration_only_to_fit(backend, tmp_path):
    analysis, model, calibration = repaired_analysis(backend=backend)
    x, path = correlated(4, 5, 16, seed=1), tmp_path / "a"
    analysis.configure("down", rescale=0.5, correct_bias=True)
    without_gptq = analysis.quantized_model()(x)
    repair_all(analysis)
    analysis.sensitivity()
    analysis.save(path)
    qwidget.load(path).save(path)
    resumed = qwidget.load(path, model, x)
    for other in (qwidget.load(path), resumed):
        for table in ("sites", "error", "sensitivity", "local_error", "compare_per_layer"):
            pd.testing.assert_frame_equal(getattr(other, table)(), getattr(analysis, table)())
    with pytest.raises(QwidgetError, match=r"needs the calibration data.*without it"):
        resumed.quantized_model()
    with pytest.raises(QwidgetError, match="other batches"):
        qwidget.load(path, model, x, calibration=calibration[:2]).quantized_model()
    resumed.undo()
    resumed.undo()
    assert torch.equal(resumed.quantized_model()(x), without_gptq)
    whole = qwidget.load(path, model, x, calibration=calibration)
    assert torch.equal(whole.quantized_model()(x), analysis.quantized_model()(x))


def test_a_fit_travels_to_another_process_without_its_data():
    analysis, *_ = repaired_analysis()
    repair_all(analysis)
    site = analysis._plan.layout.by_id["down", "weight"]
    quantizer, weight = analysis._plan.quantizer(site), analysis._study.weights.tensor(site)
    sent = pickle.dumps(quantizer)
    assert torch.equal(pickle.loads(sent)(weight), quantizer(weight))
    assert len(sent) < 10_000


@pytest.mark.parametrize(
    ("backend", "kind"),
    [("symmetric", "convs"), ("onnxruntime", "convs"), ("onnxruntime_dynamic", "gated"), ("weight_only", "gated")],
)
def test_onnx_runtime_runs_the_repaired_model(backend, kind, tmp_path):
    import onnx
    import onnxruntime

    torch.manual_seed(0)
    convs = nn.Sequential(
        nn.Conv2d(4, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, bias=False),
        nn.GroupNorm(2, 8),
        nn.Flatten(),
        nn.Linear(32, 9),
    )
    model, shape, rescaled = (
        (Gated(), (16, 5, 16), ["up", "down"]) if kind == "gated" else (convs.eval(), (16, 4, 6, 6), ["3", "6"])
    )
    calibration, x = (correlated(*shape, axis=1 if kind == "convs" else -1, seed=seed) for seed in (0, 1))
    analysis = qwidget.analyze(model, x, calibration=calibration, backend=backend)
    analysis.set_dtype("*", "qint4", stub="weight")
    analysis.export_onnx(tmp_path / "plain.onnx")
    analysis.configure([name for name in rescaled if name in set(analysis.sites().op_name)], rescale=0.5)
    analysis.configure("*", rounding="gptq", correct_bias=True)
    analysis.export_onnx(tmp_path / "repaired.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "repaired.onnx")
    assert_same_model(
        analysis, lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), x, 0.2
    )
    plain, repaired = (
        sorted(node.op_type for node in onnx.load(tmp_path / name).graph.node if node.op_type != "DequantizeLinear")
        for name in ("plain.onnx", "repaired.onnx")
    )
    assert repaired == plain


def test_ppqs_calls_see_the_rescaled_model():
    def step(net, x):
        h = net.a(x)
        return net.b(h) + net.c(h)

    torch.manual_seed(0)
    model, x = Net(step, a=nn.Linear(16, 16), b=nn.Linear(16, 8), c=nn.Linear(16, 8)), correlated(256, 16)
    by_hand = copy.deepcopy(model.requires_grad_(False))
    rescale_by_hand(by_hand, x, ["b", "c"], "a", 0.8, model)
    rescaled, other = qwidget.analyze(model, x), qwidget.analyze(by_hand, x)
    rescaled.configure("b", rescale=0.8)
    for call in (compat.layerwise_error_analyse, compat.graphwise_error_analyse):
        found, expected = (call(each, dataloader=[x], verbose=False) for each in (rescaled, other))
        assert found == pytest.approx(expected, rel=0.04)  # a tie may round the other way
