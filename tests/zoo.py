"""Tiny awkward models. Each entry gives a model and a function that makes a batch of arguments."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ZOO = {}
OFFSET = torch.linspace(-1, 1, 6)


class Wired(nn.Module):
    """A model from a function of itself and its input, and the parts that the function uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def rows(size=4):
    return torch.randn(size, 6)


def sequences(size=4):
    return torch.randn(size, 5, 6)


def images(size=4):
    return torch.randn(size, 4, 6, 6)


def tokens(size=4):
    return torch.randint(0, 9, (size, 5))


def linears():
    return {"a": nn.Linear(6, 6), "b": nn.Linear(6, 6)}


def trained_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    with torch.no_grad():
        (
            norm.weight.uniform_(0.5, 2),
            norm.bias.normal_(),
            norm.running_mean.normal_(),
            norm.running_var.uniform_(0.5, 2),
        )
    return norm


def model(data=rows, parts=linears, replays=True):
    def register(function):
        ZOO[function.__name__] = function, parts, data, replays
        return function

    return register


def build(name, batches=2):
    function, parts, data, _ = ZOO[name]
    torch.manual_seed(0)
    return Wired(function, **parts()).eval(), [data() for _ in range(batches)]


@model()
def in_place(m, x):
    y = m.a(x)
    y += x
    y.mul_(3)
    return m.b(F.relu(y, inplace=True))


@model()
def write_through_view(m, x):
    y = m.a(x)
    y.view(-1).mul_(3)
    return m.b(y)


@model()
def write_to_slice(m, x):
    y = m.a(x)
    earlier_view = y[:, 1:4]
    y[:, :2] += 5
    y[:, 4:].sigmoid_()
    return m.b(y), earlier_view * 2


@model()
def fills_a_buffer(m, x):
    out = torch.zeros(len(x), 12)
    out[:, :6] = m.a(x)
    out[:, 6:].copy_(m.b(x))
    return out * 2


@model()
def out_argument(m, x):
    y = torch.empty_like(x)
    torch.add(m.a(x), x, out=y)
    return m.b(y)


@model()
def changes_its_input(m, x):
    x.mul_(2).sub_(1)
    return m.a(x)


@model()
def writes_through_data(m, x):
    y = m.a(x)
    y.data.clamp_(-0.5, 0.5)
    return m.b(y.unsqueeze_(1))


@model()
def reuses_a_module(m, x):
    return m.a(m.a(x) * 100)


@model()
def ties_a_transpose(m, x):
    return F.linear(m.a(x).tanh(), m.a.weight.t())


@model(parts=lambda: {"w": nn.Parameter(torch.randn(6, 3)), "v": nn.Parameter(torch.randn(5, 3))})
def multiplies_parameters(m, x):
    return torch.einsum("bi,oi->bo", 2 - x @ m.w, m.v)


@model(
    parts=lambda: {
        "a": nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
        "b": nn.utils.spectral_norm(nn.Linear(6, 2)),
    }
)
def computes_its_weights(m, x):
    return m.b(m.a(x))


@model()
def uses_a_global(m, x):
    return m.a(x + OFFSET) * torch.tensor(2.0)


@model()
def branches_on_data(m, x):
    y = m.a(x)
    return m.b(y) if y.sum() > 0 else y * 3


@model()
def takes_an_item(m, x):
    y = m.a(x)
    return m.b(y / y.abs().max().item())


@model()
def indexes_by_mask(m, x):
    y = m.a(x)
    chosen = y[y > 0.01]
    return m.b(y) * len(chosen) + chosen.sum()


@model()
def selects_no_rows(m, x):
    y = m.a(x)
    return y + m.b(y[y[:, 0] > 100]).sum()


@model(replays=False)
def goes_through_numpy(m, x):
    return m.b(torch.from_numpy(np.tanh(m.a(x).detach().numpy())))


@model(
    parts=lambda: {**linears(), "scripted": torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.Tanh()))}, replays=False
)
def has_a_scripted_part(m, x):
    return m.b(m.scripted(m.a(x)))


@torch.library.custom_op("zoo::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@model()
def calls_a_custom_op(m, x):
    return m.b(cube(m.a(x)))


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 8).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@model()
def rounds_straight_through(m, x):
    return m.b(RoundThrough.apply(m.a(x)))


@model()
def picks_the_top(m, x):
    values, indices = m.a(x).topk(3)
    return values, m.b(x).gather(1, indices), indices


@model()
def splits_and_joins(m, x):
    left, right = m.a(x).chunk(2, 1)
    return m.b(torch.cat([right.sigmoid(), torch.where(left > 0, left, 0.5)], 1))


@model(parts=lambda: {**linears(), "calls": nn.Buffer(torch.ones(())), "gain": nn.Buffer(torch.ones(()))})
def counts_in_a_buffer(m, x):
    """No answer depends on an earlier call. Models whose answers do are in tests/simulation/test_state.py."""
    m.calls += 1
    m.gain.fill_(2)
    m.last = m.a(x)
    return m.last * m.gain


@model(sequences)
def masks_with_infinity(m, x):
    scores = m.a(x) @ x.transpose(1, 2)
    return scores.masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf).softmax(-1) @ x


@model(sequences)
def masks_with_the_minimum(m, x):
    scores = m.a(x) @ x.transpose(1, 2)
    return (scores + torch.ones(5, 5).triu(1) * torch.finfo(torch.float32).min).softmax(-1) @ x


@model(tokens, lambda: {"words": nn.Embedding(10, 6), "places": nn.Embedding(5, 6), "a": nn.Linear(6, 3)})
def embeds_tokens(m, x):
    return m.a(m.words(x[:, 1:] + 1) + m.places(torch.arange(4))) * (x[:, 1:, None] > 2)


@model(sequences, lambda: {"rnn": nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True), "a": nn.Linear(4, 2)})
def lstm(m, x):
    out, (state, _) = m.rnn(x)
    return out, m.a(state[-1])


@model(sequences, lambda: {"rnn": nn.GRU(6, 4, batch_first=True)})
def packed_gru(m, x):
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 4, 2, 2][: len(x)], batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0]


@model(sequences, lambda: {"cell": nn.LSTMCell(6, 3)})
def unrolled_cell(m, x):
    state = None
    for step in x.unbind(1)[:2]:
        state = m.cell(step, state)
    return state[0]


@model(sequences, lambda: {"attention": nn.MultiheadAttention(6, 2, batch_first=True)})
def self_attention(m, x):
    return m.attention(x, x, x)


@model(sequences, lambda: {"attention": nn.MultiheadAttention(6, 2)})
def cross_attention(m, x):
    memory = x.flip(0)[:3]
    return m.attention(x, memory, memory, need_weights=False)[0]


@model(sequences, lambda: {"encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)})
def padded_encoder(m, x):
    return m.encoder(x, src_key_padding_mask=torch.arange(5).expand(len(x), 5) > 3)[:, :4]


@model(
    images,
    lambda: {
        "grouped": nn.Conv2d(4, 8, 3, padding=1, groups=2, padding_mode="reflect"),
        "norm": trained_norm(8),
        "up": nn.ConvTranspose2d(8, 6, 2, 2, groups=2),
        "up_norm": trained_norm(6),
        "act": nn.ReLU6(inplace=True),
    },
)
def convolutions(m, x):
    return F.max_pool2d(m.act(m.up_norm(m.up(m.act(m.norm(m.grouped(x)))))), 2)


@model(images, lambda: {"conv": nn.Conv2d(4, 4, 1), "norm": trained_norm(4)})
def norm_that_cannot_fold(m, x):
    y = m.conv(x)
    return m.norm(y) + y


@model(parts=lambda: {**linears(), "norm": trained_norm(6, nn.BatchNorm1d)})
def linear_with_norm(m, x):
    return m.b(input=m.norm(F.linear(x, weight=m.a.weight)).relu())


@model()
def returns_its_input_and_a_parameter(m, x):
    return x, m.a(x) * 0, m.a.bias


@model()
def fills_empty_memory(m, x):
    out = x.new_empty(len(x), 12)
    out[:, :6] = m.a(x)
    out[:, 6:] = x
    return out


@model()
def makes_constants_of_arrays(m, x):
    return m.a(x + torch.from_numpy(np.arange(6, dtype=np.float32))) * torch.Tensor(np.ones(6))


@model(parts=lambda: {"w": nn.Parameter(torch.randn(6, 3)), "bias": nn.Parameter(torch.randn(3))})
def passes_operands_by_keyword(m, x):
    return torch.addmm(mat2=m.w, mat1=x, input=m.bias) * torch.matmul(other=m.w, input=x)


@model()
def counts_in_floats(m, x):
    y = m.a(x)
    return m.b(y)[:, ((y > 0).sum(0).float() / 2).ceil().long()]


def random_graph(seed):
    """A chain of steps that read, view, overwrite and reuse whatever came before."""
    choose = random.Random(seed)
    steps = [
        lambda m, a, b: m.a(a),
        lambda m, a, b: m.b(a),
        lambda m, a, b: a + b,
        lambda m, a, b: a * b.tanh(),
        lambda m, a, b: a.relu(),
        lambda m, a, b: a.relu_(),
        lambda m, a, b: a.mul_(0.7),
        lambda m, a, b: a.add_(b.sigmoid()),
        lambda m, a, b: a.t().t(),
        lambda m, a, b: a[:, None].squeeze(1),
        lambda m, a, b: a.t().contiguous().t(),
        lambda m, a, b: (a[:, :3].mul_(-2), a)[1],
        lambda m, a, b: (a.__setitem__((slice(1, 3), slice(2, 4)), b[:2, :2] * 2), b)[1],
        lambda m, a, b: torch.cat([a[:, 3:], b[:, :3]], 1),
        lambda m, a, b: F.dropout(a, 0.5, m.training),
    ]
    program = [
        (choose.choice(steps), choose.randrange(max(n - 2, 0), n + 1), choose.randrange(n + 1)) for n in range(12)
    ]

    def run(m, x):
        values = [x]
        for step, first, second in program:
            values.append(step(m, values[first], values[second]))
        return m.b(values[-1]), values[6] * 1

    torch.manual_seed(seed)
    return Wired(run, **linears()).eval(), [rows(), rows(3)]
