"""Small models with a planted fault, each built in a few plain ways, and ordinary healthy ones.

A builder returns an analysis. With `faulty=False` it returns the healthy twin.
"""

import itertools
import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

import qwidget

PLANTED = defaultdict(list)
"""The builders for each cause, each with the ops that a finding may name."""
HEALTHY = []


def planted(cause, *names):
    def register(build):
        PLANTED[cause].append((build, names))
        return build

    return register


def healthy(build):
    HEALTHY.append(build)
    return build


class Net(nn.Module):
    """A model from a function of itself and its inputs, and the layers that the function uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x, mask=None):
        return self.function(self, x) if mask is None else self.function(self, x, mask)


def normal(*shape, count=2):
    return [torch.randn(*shape) for _ in range(count)]


def uniform(*shape, count=2):
    return [torch.rand(*shape) for _ in range(count)]


def mlp(*widths, activation=nn.ReLU):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def cnn(classes=10, activation=nn.ReLU):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), activation()

    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*block(3, 8), nn.MaxPool2d(2), *block(8, 16), *pool, nn.Linear(16, classes))


def percentile(faulty):
    return ("percentile", 99.0) if faulty else "minmax"


@planted("clipping", "input.input", "0", "2")
def clipped_mlp(faulty=True):
    return qwidget.analyze(mlp(16, 32, 4), normal(64, 16), observer=percentile(faulty))


@planted("clipping", "input.input", "linear")
def clipped_linear(faulty=True):
    return qwidget.analyze(nn.Linear(16, 8), torch.randn(256, 16), observer=percentile(faulty))


@planted("clipping", "input.input", "0", "2")
def clipped_convolutions(faulty=True):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    return qwidget.analyze(model, normal(4, 3, 12, 12), calibration=normal(8, 3, 12, 12), observer=percentile(faulty))


@planted("outliers", "up", "add")
def large_row_on_a_residual(faulty=True):
    model = Net(lambda m, x: m.head(x + m.up(x)), up=nn.Linear(32, 32), head=nn.Linear(32, 4))
    if faulty:
        model.up.weight.data[5] *= 100
        model.head.weight.data[:, 5] /= 100
    return qwidget.analyze(model, normal(32, 32))


@planted("outliers", "block.2", "add")
def large_bias_before_a_norm(faulty=True):
    model = Net(
        lambda m, x: m.head(m.norm(x + m.block(x))), block=mlp(32, 64, 32), norm=nn.LayerNorm(32), head=nn.Linear(32, 4)
    )
    model.block[2].bias.data[5] = 100.0 * faulty
    return qwidget.analyze(model, normal(8, 6, 32))


@planted("outliers", "mul", "add", "add(1)")
def large_gain_to_the_output(faulty=True):
    gain = torch.ones(16)
    gain[5] = 100 if faulty else 1

    def forward(m, x):
        x = x * gain + m.first(x)
        return x + m.second(x / gain)

    return qwidget.analyze(Net(forward, first=mlp(16, 32, 16), second=mlp(16, 32, 16)), normal(32, 16))


def detector(join, size):
    def forward(m, x):
        return join(m.boxes(x).sigmoid() * torch.full((4,), float(size)), m.scores(x).sigmoid())

    return Net(forward, boxes=nn.Linear(16, 4), scores=nn.Linear(16, 4))


@planted("mixed_range_concat", "cat")
def boxes_and_scores(faulty=True):
    return qwidget.analyze(detector(lambda *both: torch.cat(both, -1), 640 if faulty else 1), normal(32, 16))


@planted("mixed_range_concat", "stack")
def stacked_boxes_on_an_affine_backend(faulty=True):
    model = detector(lambda *both: torch.stack(both, 1).flatten(1), 640 if faulty else 1)
    return qwidget.analyze(model, normal(32, 16), backend="pytorch")


@planted("mixed_range_concat", "cat")
def joined_inputs(faulty=True):
    model = Net(lambda _, boxes, scores: torch.cat([boxes, scores], 1))
    return qwidget.analyze(model, (torch.rand(32, 4) * (640 if faulty else 1), torch.rand(32, 2)))


def attention(masking):
    def forward(m, x, mask):
        scores = m.query(x) @ m.key(x).transpose(-1, -2) / 2
        return masking(scores, mask).softmax(-1) @ m.value(x)

    return Net(forward, query=nn.Linear(16, 16), key=nn.Linear(16, 16), value=nn.Linear(16, 16))


CAUSAL = torch.ones(8, 8, 8).tril()


@planted("mask_constant", "add")
def additive_mask(faulty=True):
    mask = torch.zeros(8, 8, 8).masked_fill(CAUSAL == 0, -1e4 if faulty else -math.inf)
    return qwidget.analyze(attention(torch.add), (torch.randn(8, 8, 16), mask))


@planted("mask_constant", "masked_fill")
def filled_with_the_least_float(faulty=True):
    fill = torch.finfo(torch.float32).min if faulty else -math.inf
    model = attention(lambda scores, mask: scores.masked_fill(mask, fill))
    return qwidget.analyze(model, (torch.randn(8, 8, 16), CAUSAL == 0))


@planted("mask_constant", "where")
def bare_scores(faulty=True):
    model = Net(lambda _, x: F.softmax(torch.where(torch.arange(12) < 9, x, -1e9 if faulty else -12.0), -1))
    return qwidget.analyze(model, torch.rand(32, 12) * 6 - 3)


def depthwise():
    layer = nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False)
    gains = torch.logspace(-2, 1, 16)
    layer.weight.data *= gains.view(-1, 1, 1, 1)
    return layer, gains


def granularity(faulty):
    return qwidget.Backend(per_channel=not faulty)


@planted("channel_spread", "0")
def depthwise_alone(faulty=True):
    return qwidget.analyze(nn.Sequential(depthwise()[0]), normal(4, 16, 8, 8), backend=granularity(faulty))


@planted("channel_spread", "0")
def depthwise_undone_by_a_pointwise(faulty=True):
    (layer, gains), pointwise = depthwise(), nn.Conv2d(16, 8, 1)
    pointwise.weight.data /= gains.view(1, -1, 1, 1)
    analysis = qwidget.analyze(nn.Sequential(layer, nn.ReLU(), pointwise), normal(4, 16, 8, 8))
    analysis.configure("0", per_channel=not faulty)
    return analysis


@planted("channel_spread", "0")
def gains_in_a_batch_norm(faulty=True):
    model = nn.Sequential(nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16), nn.ReLU6(), nn.Conv2d(16, 8, 1))
    model[1].weight.data = torch.logspace(-2, 1, 16)
    return qwidget.analyze(model, normal(4, 16, 8, 8), backend=granularity(faulty))


@planted("bias_overflow", "0")
def faint_row(faulty=True):
    model = mlp(16, 8, 4)
    model[0].weight.data[3] *= 4e-7 if faulty else 1
    model[0].bias.data[3] = 5
    return qwidget.analyze(model, normal(32, 16))


@planted("bias_overflow", "0")
def faint_batch_norm_channel(faulty=True):
    model = cnn()
    model[1].weight.data[3], model[1].bias.data[3] = 1e-7 if faulty else 1, 5
    return qwidget.analyze(model, normal(4, 3, 8, 8))


def normalised(count=2):
    return [(images - 0.45) / 0.225 for images in uniform(8, 3, 12, 12, count=count)]


@planted("calibration_mismatch", "input.input")
def calibrated_on_noise(faulty=True):
    return qwidget.analyze(cnn(), normalised(), calibration=uniform(8, 3, 12, 12) if faulty else normalised(4))


@planted("calibration_mismatch", "input.input")
def calibrated_on_uniform_features(faulty=True):
    return qwidget.analyze(mlp(16, 32, 4), normal(32, 16), calibration=(uniform if faulty else normal)(128, 16))


@planted("calibration_mismatch", "input.input")
def calibrated_on_bytes(faulty=True):
    calibration = [images * 255 for images in uniform(8, 3, 12, 12)] if faulty else normalised(4)
    return qwidget.analyze(cnn(), normalised(), calibration=calibration)


@planted("unfused", "norm")
def skip_from_before_the_norm(faulty=True):
    def forward(m, x):
        y = m.conv(x)
        return F.relu(m.norm(y)) + (y if faulty else x)

    return qwidget.analyze(Net(forward, conv=nn.Conv2d(4, 4, 3, padding=1), norm=nn.BatchNorm2d(4)), normal(4, 4, 8, 8))


@planted("unfused", "norm")
def features_returned_too(faulty=True):
    def forward(m, x):
        y = m.fc(x)
        z = m.norm(y)
        return m.head(z.relu()), y if faulty else z

    model = Net(forward, fc=nn.Linear(8, 16), norm=nn.BatchNorm1d(16), head=nn.Linear(16, 4))
    return qwidget.analyze(model, normal(32, 8))


@planted("one_signed_input", "input.input")
def unit_features(faulty=True):
    return qwidget.analyze(mlp(16, 32, 4), [x - 0.5 * (not faulty) for x in uniform(32, 16)])


@planted("one_signed_input", "input.input")
def unit_images(faulty=True):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    return qwidget.analyze(model, uniform(4, 3, 12, 12), backend="symmetric" if faulty else "pytorch")


@planted("one_signed_input", "input.input")
def unit_images_to_a_classifier(faulty=True):
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(200, 10))
    return qwidget.analyze(model, [x - 0.5 * (not faulty) for x in uniform(8, 1, 12, 12)])


def with_fine_output(analysis, name, is_fine):
    if is_fine:
        analysis.set_dtype(name, "qint16", "output")
    return analysis


@planted("output_precision", "2")
def one_number(faulty=True):
    return with_fine_output(qwidget.analyze(mlp(16, 32, 1), normal(64, 16)), "2", not faulty)


@planted("output_precision", "2")
def coordinates_far_from_zero(faulty=True):
    model = mlp(16, 32, 4)
    model[2].bias.data += 50
    return with_fine_output(qwidget.analyze(model, normal(32, 16)), "2", not faulty)


@planted("output_precision", "head")
def squeezed_or_squashed(faulty=True):
    finish = (lambda y: y.squeeze(-1)) if faulty else torch.sigmoid
    model = Net(lambda m, x: finish(m.head(m.body(x).tanh())), body=nn.Linear(8, 16), head=nn.Linear(16, 1))
    return qwidget.analyze(model, normal(64, 8))


@planted("non_finite", "sqrt")
def root_of_negatives(faulty=True):
    model = Net(lambda m, x: m.head((m.fc(x) + 10 * (not faulty)).sqrt()), fc=nn.Linear(8, 8), head=nn.Linear(8, 4))
    return qwidget.analyze(model, normal(16, 8))


@planted("non_finite", "log")
def logarithm_of_a_rounded_probability(faulty=True):
    model = Net(lambda m, x: (m.fc(x) * (8 if faulty else 0.5)).softmax(-1).log(), fc=nn.Linear(8, 8))
    return qwidget.analyze(model, normal(16, 8))


@planted("non_finite", "mul")
def beyond_half_precision(faulty=True):
    model = Net(lambda m, x: m.head(m.fc(x) * (1e5 if faulty else 10) / 1e3), fc=nn.Linear(8, 8), head=nn.Linear(8, 4))
    analysis = qwidget.analyze(model, normal(16, 8))
    analysis.set_dtype("*", "fp16")
    return analysis


@planted("non_finite", "softmax")
def fully_masked_row(faulty=True):
    mask = CAUSAL.tril(-1 if faulty else 0) == 0
    return qwidget.analyze(attention(lambda x, mask: x.masked_fill(mask, -math.inf)), (torch.randn(8, 8, 16), mask))


@healthy
def small_mlp():
    return qwidget.analyze(mlp(16, 32, 4), normal(16, 16))


@healthy
def tiny_mlp():
    return qwidget.analyze(mlp(4, 8, 2), torch.randn(8, 4))


@healthy
def deep_gelu_mlp():
    return qwidget.analyze(mlp(32, 64, 64, 64, 10, activation=nn.GELU), normal(32, 32))


@healthy
def mlp_on_held_out_data():
    return qwidget.analyze(mlp(16, 32, 32, 5), normal(16, 16), calibration=normal(16, 16, count=4))


@healthy
def mlp_with_the_percentile_observer():
    return qwidget.analyze(mlp(16, 32, 4), normal(64, 16), observer="percentile")


@healthy
def mlp_with_softmax():
    return qwidget.analyze(nn.Sequential(mlp(16, 32, 10, activation=nn.Tanh), nn.Softmax(-1)), normal(32, 16))


@healthy
def pooled_cnn():
    return qwidget.analyze(cnn(), normal(8, 3, 16, 16))


@healthy
def two_class_cnn_on_held_out_data():
    return qwidget.analyze(cnn(2, nn.SiLU), normal(8, 3, 16, 16), calibration=normal(8, 3, 16, 16))


@healthy
def affine_cnn():
    return qwidget.analyze(cnn(), uniform(8, 3, 16, 16), backend="pytorch")


@healthy
def per_tensor_cnn():
    return qwidget.analyze(cnn(), normal(8, 3, 16, 16), backend=qwidget.Backend(per_channel=False))


@healthy
def dense_cnn():
    def forward(m, x):
        y = m.stem(x).relu()
        return m.head(torch.cat([y, m.grow(y).relu()], 1))

    model = Net(forward, stem=nn.Conv2d(3, 8, 3), grow=nn.Conv2d(8, 8, 3, padding=1), head=nn.Conv2d(16, 3, 1))
    return qwidget.analyze(model, normal(4, 3, 12, 12))


@healthy
def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Net(
        lambda m, ids: m.head(m.layer(m.table(ids)).mean(1)),
        table=nn.Embedding(50, 16),
        layer=layer,
        head=nn.Linear(16, 3),
    )
    return qwidget.analyze(model, torch.randint(50, (8, 10)), expand="attention")


@healthy
def recurrent():
    model = Net(lambda m, x: m.head(m.lstm(x)[0][:, -1]), lstm=nn.LSTM(8, 16, batch_first=True), head=nn.Linear(16, 4))
    return qwidget.analyze(model, normal(8, 6, 8), backend="symmetric")
