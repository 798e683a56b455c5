"""The `pytorch` backend against PyTorch's own prepare and convert flow, and against its real kernels."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.ao.quantization import quantize_fx

import qwidget
from tests.sites.prepared_models import calibrated, fx_ptq, with_trained_norms

pytestmark = pytest.mark.filterwarnings("ignore")


def conv_bn(inputs, outputs, size=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


class MobileBlock(nn.Module):
    """An inverted residual with squeeze and excitation, between a stem and a head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*conv_bn(3, 8, 3), nn.Hardswish())
        self.expand = nn.Sequential(*conv_bn(8, 24), nn.ReLU(inplace=True))
        self.depthwise = nn.Sequential(*conv_bn(24, 24, 3, groups=24), nn.Hardswish(inplace=True))
        self.squeeze = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 8, 1), nn.ReLU(), nn.Conv2d(8, 24, 1), nn.Hardsigmoid()
        )
        self.project = nn.Sequential(*conv_bn(24, 8))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        return self.head(torch.flatten(self.pool(x + self.project(y * self.squeeze(y))), 1))


class Branches(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(3, 4, 3, padding=1) for _ in range(3))
        self.b.weight.data *= 6
        self.after = nn.Conv2d(4, 4, 1)
        self.up = nn.ConvTranspose2d(4, 4, 2)
        self.norm, self.linear, self.norm1d = nn.BatchNorm2d(4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.relu, self.relu6, self.softmax, self.tanh = nn.ReLU(), nn.ReLU6(), nn.Softmax(1), nn.Tanh()
        self.body = body

    def forward(self, x):
        return self.body(self, x)


BODIES = {
    "cat": lambda m, x: torch.cat([m.a(x), m.b(x)], 1),
    "cat of cats": lambda m, x: torch.cat([m.a(x), torch.cat([m.b(x), m.c(x)], 1)], 1),
    "cat after pools": lambda m, x: torch.cat([F.avg_pool2d(m.a(x), 2), F.max_pool2d(m.b(x), 2)], 1),
    "cat led by a sigmoid": lambda m, x: torch.cat([torch.sigmoid(m.a(x)), m.b(x)], 1),
    "pools": lambda m, x: m.after(F.avg_pool2d(F.max_pool2d(m.a(x), 2), 2)).mean((2, 3)),
    "pool after sigmoid": lambda m, x: F.adaptive_avg_pool2d(torch.sigmoid(m.b(x)), 2),
    "relu6": lambda m, x: m.after(m.relu6(m.norm(m.b(x)))),
    "softmax": lambda m, x: m.softmax(m.b(x)),
    "tanh": lambda m, x: m.after(m.tanh(m.b(x))),
    "add, relu": lambda m, x: m.relu(m.a(x) + m.b(x)),
    "mul, relu": lambda m, x: m.relu(m.a(x) * m.b(x)),
    "lone norm, relu": lambda m, x: m.relu(m.norm(m.a(x) + m.b(x))),
    "float ops": lambda m, x: torch.exp(m.after(F.gelu(m.a(x) - m.b(x)) / 3)),
    "float input": lambda m, x: m.a((x - 0.5) / 2),
    "leaky relu": lambda m, x: m.after(F.leaky_relu(m.a(x), 0.1)),
    "bilinear": lambda m, x: m.after(F.interpolate(m.a(x), scale_factor=2.0, mode="bilinear")),
    "transposed, relu": lambda m, x: m.relu(m.up(m.a(x))),
    "linear, norm, relu": lambda m, x: m.relu(m.norm1d(m.linear(m.a(x).mean((2, 3))))),
    "numbers": lambda m, x: m.after((m.a(x) + 3) * 0.5),
}


@functools.cache
def build(name):
    torch.manual_seed(0)
    model = with_trained_norms(MobileBlock() if name == "mobilenet" else Branches(BODIES[name]))
    data = list(torch.randn(3, 4, 3, 8, 8))
    return model, data, calibrated(fx_ptq(model, data[0]), data)


@pytest.fixture(autouse=True)
def qnnpack():
    if "qnnpack" not in torch.backends.quantized.supported_engines:
        pytest.skip("this torch has no qnnpack")
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, "qnnpack"
    yield
    torch.backends.quantized.engine = before


def is_observer(node):
    return node.name.startswith("activation_post_process")


def only_moves(node):
    return node.name.startswith(("max_pool", "flatten")) or (node.name == "relu" and is_observer(node.args[0]))


def observed_grids(prepared):
    """The scale and zero point after each op that computes, read from the prepared graph."""
    grids = []
    for node in prepared.graph.nodes:
        if is_observer(node) and not only_moves(node.args[0]):
            scale, zero_point = prepared.get_submodule(node.target).calculate_qparams()
            grids.append((scale.item(), zero_point.item()))
    return sorted(grids)


@pytest.mark.parametrize("name", ["mobilenet", *BODIES])
def test_sites_scales_and_zero_points_are_pytorchs(name):
    model, data, prepared = build(name)
    sites = qwidget.analyze(model, data, backend="pytorch").sites().query("fake_stub_type == 'output'")
    ours, theirs = sorted(zip(sites.scale, sites.zero_point, strict=True)), observed_grids(prepared)
    assert [zero for _, zero in ours] == [zero for _, zero in theirs]
    np.testing.assert_allclose([scale for scale, _ in ours], [scale for scale, _ in theirs], rtol=2e-6)
    assert set(sites.dtype) == {"quint8"}


def test_each_layer_of_the_converted_block_has_our_parameters():
    model, data, prepared = build("mobilenet")
    converted = quantize_fx.convert_fx(copy.deepcopy(prepared))
    sites = qwidget.analyze(model, data, backend="pytorch").sites().set_index(["op_name", "fake_stub_type"])
    layers = {name: layer for name, layer in converted.named_modules() if callable(getattr(layer, "weight", None))}
    assert set(layers) == set(sites.xs("weight", level=1).index)
    for name, layer in layers.items():
        np.testing.assert_array_equal(sites.scale[name, "weight"], layer.weight().q_per_channel_scales())
        assert sites.scale[name, "output"] == pytest.approx(layer.scale, rel=2e-6)
        assert sites.zero_point[name, "output"] == layer.zero_point


class Kernels(fx.Interpreter):
    """Runs the converted model, noting each kernel's result and handing on the simulation's in its place."""

    def __init__(self, converted, simulated):
        super().__init__(converted)
        self.simulated, self.steps = list(simulated), {}

    def run_node(self, node):
        result = super().run_node(node)
        if not (isinstance(result, torch.Tensor) and result.is_quantized):
            return result
        name, ours, scale, zero_point = self.simulated.pop(0)
        assert (result.q_scale(), result.q_zero_point()) == (pytest.approx(scale, rel=2e-6), zero_point), name
        ours = torch.quantize_per_tensor(ours, result.q_scale(), result.q_zero_point(), result.dtype)
        self.steps[name] = (ours.int_repr().int() - result.int_repr().int()).abs().max().item()
        return ours


def simulated_ops(analysis):
    study, plan = analysis._study, analysis._plan
    values = study.simulator.tensors(0, plan.setting)
    for op in study.layout.ops:
        if op.grid is not None:
            grid = plan.quantizer(study.layout.by_id[op.grid])
            yield op.name, values[op.result], grid.scale.item(), grid.zero_point.item()


# The kernels for a plain number derive a grid of their own, whatever their observer chose.
@pytest.mark.parametrize("name", ["mobilenet", *(name for name in BODIES if name != "numbers")])
def test_each_op_is_within_one_step_of_the_real_kernel(name):
    model, data, prepared = build(name)
    analysis = qwidget.analyze(model, 1.2 * data[0], calibration=data, backend="pytorch")
    kernels = Kernels(quantize_fx.convert_fx(copy.deepcopy(prepared)), simulated_ops(analysis))
    kernels.run(1.2 * data[0])
    assert not kernels.simulated
    assert max(kernels.steps.values()) <= 1, kernels.steps


@pytest.mark.parametrize(
    ("function", "scale", "zero_point"),
    [(torch.sigmoid, 256, 0), (F.hardsigmoid, 256, 0), (lambda x: x.softmax(1), 256, 0), (torch.tanh, 128, 128)],
)
def test_fixed_parameters_ignore_calibration_and_survive_a_flip(function, scale, zero_point):
    model = Branches(lambda m, x: function(m.a(x)))
    analysis = qwidget.analyze(model, 0.01 * torch.randn(2, 3, 4, 4), backend="pytorch", observer="mse")
    last = analysis.sites().iloc[-1]
    assert (last.scale, last.zero_point) == (1 / scale, zero_point)
    analysis.set_dtype(last.op_name, "qint8")
    last = analysis.sites().iloc[-1]
    assert (last.scale, last.zero_point) == (1 / scale, zero_point - 128)


def test_a_number_times_a_fixed_grid_does_not_clip():
    torch.manual_seed(0)
    model, x = Branches(lambda m, x: torch.sigmoid(m.a(x)) * 640).eval(), torch.randn(4, 3, 6, 6)
    real = quantize_fx.convert_fx(calibrated(fx_ptq(copy.deepcopy(model), x), [x]))(x)
    simulated = qwidget.analyze(model, x, backend="pytorch").quantized_model()(x)
    assert (simulated - real).abs().max() <= 2 * 640 / 256
