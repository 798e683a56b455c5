"""Models that use numpy, control-flow operators, or torch's less common spellings."""

import collections
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import qwidget
from qwidget import QwidgetError
from tests import zoo
from tests.zoo import Wired


def analysed(function, data=None, **parts):
    torch.manual_seed(0)
    model = Wired(function, **zoo.linears(), **{name: make() for name, make in parts.items()})
    return qwidget.analyze(model, [zoo.rows(), zoo.rows(3)] if data is None else data)


def ranking(analysis):
    return analysis.sensitivity(variants=[])[["op_name", "fake_stub_type", "flops", "current_SQNR"]]


def outputs(analysis):
    return list(analysis.sites().query("fake_stub_type == 'output'").op_name)


@pytest.mark.parametrize(
    ("function", "twin"),
    [
        (lambda m, x: torch.matmul(other=m.w, input=x), lambda m, x: x @ m.w),
        (
            lambda m, x: torch.addmm(mat1=x, mat2=m.w, input=m.a.bias[:3]),
            lambda m, x: torch.addmm(m.a.bias[:3], x, m.w),
        ),
        (
            lambda m, x: F.scaled_dot_product_attention(attn_mask=x[:, :1], value=x, key=m.a(x), query=x),
            lambda m, x: F.scaled_dot_product_attention(x, m.a(x), x, x[:, :1]),
        ),
        (
            lambda m, x: torch.cond(x.sum() > 0, lambda y: m.a(y), lambda y: m.b(y), (x,)),
            lambda m, x: m.a(x) if x.sum() > 0 else m.b(x),
        ),
        (
            lambda m, x: torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, m.a(y)), (torch.tensor(0), x))[1],
            lambda m, x: m.a(m.a(x)),
        ),
        (
            lambda m, x: m.a(x) + torch.from_numpy(np.arange(6.0)).float() * torch.FloatTensor([2]),
            lambda m, x: m.a(x) + torch.arange(6.0) * 2,
        ),
    ],
)
def test_another_spelling_gives_the_same_ranking(function, twin):
    found, expected = (analysed(each, w=lambda: nn.Parameter(torch.randn(6, 3))) for each in (function, twin))
    assert ranking(found).equals(ranking(expected))
    assert found.coverage().empty


def test_cond_is_not_compiled_where_nothing_was_before():
    program = """
import torch, qwidget
class Model(torch.nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda y: y @ self.weight, lambda y: y * 2, (x,))
plain = torch.compile
print(*qwidget.analyze(Model(2, 2), torch.ones(3, 2)).sites().op_name, torch.compile is plain)
print(torch.compile(lambda x: (x + 1, torch.compiler.is_compiling()), backend="eager")(torch.ones(1))[1])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["input.x", "sum", "matmul", "matmul", "True", "True"]


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_an_operator_that_runs_a_function_is_named_and_never_replayed():
    def run(m, x):
        bias, heads = m.a(x), x[None, None]
        return flex_attention(heads, heads, heads, lambda score, _, __, row, column: score + bias[row, column])

    analysis = analysed(run)
    assert {"flex_attention", "fallback"} <= set(analysis.coverage().op_type)
    assert np.isfinite(analysis.sensitivity("a", variants=[], method="estimate").current_SQNR).all()


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda y: torch.from_numpy(y.numpy()),
        lambda y: torch.tensor(y.numpy()),
        lambda y: torch.as_tensor(y.tolist()),
        lambda y: y.new_tensor(np.asarray(y)),
    ],
)
def test_ops_after_a_round_trip_have_their_sites(round_trip):
    found = analysed(lambda m, x: m.b(round_trip(m.a(x)) * 3))
    assert ranking(found).equals(ranking(analysed(lambda m, x: m.b(m.a(x) * 3))))
    assert "opaque" in set(found.coverage().op_type)


def test_an_activation_that_is_written_to_an_array_is_no_constant():
    def run(m, x):
        array = np.zeros(x.shape, np.float32)
        torch.from_numpy(array).copy_(m.a(x))
        return m.b(torch.from_numpy(array * 2))

    assert np.isfinite(analysed(run).sensitivity("a", variants=[]).current_SQNR).all()


def test_memory_that_was_never_written_is_not_calibrated_on():
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # under which empty memory holds NaN
    try:
        table = qwidget.analyze(*zoo.build("fills_empty_memory")).compare_per_layer("setitem")
    finally:
        torch.use_deterministic_algorithms(deterministic)
    model, batches = zoo.build("fills_empty_memory")
    assert table.base_model_mean[0] == pytest.approx(model.a(torch.cat(batches)).mean().item() / 2, abs=1e-6)


def test_index_arithmetic_in_floats_is_not_quantized():
    analysis = qwidget.analyze(*zoo.build("counts_in_floats"))
    assert outputs(analysis) == ["input.x", "a", "b"]
    assert list(analysis.coverage().op_name) == ["div", "ceil"]
    pixels = torch.arange(24, dtype=torch.uint8).view(4, 6)
    assert outputs(analysed(lambda m, x: m.a(x / 255), pixels)) == ["div", "a"]


@pytest.mark.parametrize(
    "step",
    [lambda y: torch.fft.fft(y).abs(), lambda y: y.to_sparse().to_dense(), lambda y: (y * 99).long().float()],
)
def test_sites_that_gradients_cannot_reach_are_measured(step):
    table = analysed(lambda m, x: m.b(step(m.a(x))) + x).sensitivity(variants=[], method="estimate")
    assert table.query("op_name == 'a'").exact.all()
    assert not table.query("op_name == 'b'").exact.any()


def test_every_tensor_in_an_output_has_a_name_of_its_own():
    class Slotted:
        __slots__ = ("unset", "value")

        def __init__(self, value):
            self.value = value

    analysis = analysed(lambda m, x: {0: m.a(x), "0": m.b(x), "more": collections.deque([Slotted(x * 2)])})
    assert list(analysis.error().index) == ["0", "0(1)", "more.0.value"]
    x = zoo.rows() / 4
    torch.testing.assert_close(analysis.quantized_model()(x)["more"][0].value, x * 2, atol=0.1, rtol=0)


def test_tensors_without_a_shape_or_values_are_refused():
    def jagged(x):
        return torch.nested.as_nested_tensor([x[:1], x[1:]], layout=torch.jagged)

    with pytest.raises(QwidgetError, match="nested tensor in batch 0"):
        analysed(lambda m, x: m.a(x), jagged(zoo.rows()))
    with pytest.raises(QwidgetError, match="jagged nested tensor is used in the model"):
        analysed(lambda m, x: m.a(jagged(x)).values())
    with pytest.raises(QwidgetError, match="batch 0 is on the meta device"):
        analysed(lambda m, x: m.a(x), zoo.rows().to("meta"))
    with pytest.raises(QwidgetError, match="meta device holds no values"):
        qwidget.analyze(nn.Linear(6, 2), zoo.rows(), device="meta")


def test_other_threads_compile_while_the_model_runs_eagerly():
    plain, stance, compiling = torch.compile, [], []
    probe = torch.compile(lambda x: (x + 1, torch.compiler.is_compiling()), backend="eager", fullgraph=True)

    def run(m, x):
        other = threading.Thread(target=lambda: compiling.append(probe(torch.ones(1))[1]))
        other.start()
        other.join()
        stance.append((torch.compile is plain, probe(x)[1]))
        return m.a(x)

    analysed(run, zoo.rows())
    assert (stance, compiling) == ([(True, False)], [True])
