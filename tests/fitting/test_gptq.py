"""GPTQ at scale: few kernels, bounded memory, and layers that it has to pass over."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qwidget
from qwidget import Backend, QwidgetError
from qwidget.jobs import finish
from qwidget.numerics.dtypes import QINT4
from qwidget.numerics.gptq import Problem, gptq_codes
from qwidget.recipes.edit import Edit
from tests.cures.advice_models import Net
from tests.cures.test_repairs_by_hand import INT4, correlated
from tests.fitting.test_folds import BATCH, language_model


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += not func.is_view
        return func(*args, **kwargs or {})


def test_a_llama_takes_few_kernels_for_each_input_column():
    model = language_model("llama", num_hidden_layers=8, hidden_size=128, intermediate_size=256, head_dim=32)
    analysis = qwidget.analyze(model, BATCH, backend=Backend.preset("w4a16", group_size=32))
    with Kernels() as kernels:
        analysis.configure("*", rounding="gptq")
    columns = sum(layer.in_features for layer in model.model.modules() if isinstance(layer, nn.Linear))
    assert (analysis.sites().repairs == "gptq").sum() == 56
    assert kernels.counts.total() <= 1.5 * columns


def test_a_layers_codes_do_not_depend_on_the_layers_that_are_rounded_with_it():
    def step(net, x):
        return net.d(net.c(net.a(x) * net.b(x)))

    torch.manual_seed(0)
    model, x = Net(step, **{name: nn.Linear(100, 100) for name in "abcd"}), correlated(64, 100)
    together, apart = (qwidget.analyze(model, x, backend=INT4) for _ in range(2))
    together.configure("*", rounding="gptq", symmetric=False, stub="weight")
    for name in "abcd":
        apart.configure(name, rounding="gptq", symmetric=False, stub="weight")
    assert torch.equal(together.quantized_model()(x), apart.quantized_model()(x))


@pytest.mark.parametrize("corner", [3.0, torch.inf, torch.nan])
def test_a_hessian_that_is_not_definite_still_gives_codes_near_the_weights(corner):
    weight, hessian = torch.randn(1, 5, 6, generator=torch.Generator().manual_seed(0)), torch.eye(6)[None]
    hessian[0, 0, 1] = hessian[0, 1, 0] = corner
    problem = Problem(weight, torch.full((1, 5, 1), 0.5), torch.zeros(1, 5, 1), [5], hessian)
    (codes,) = finish(gptq_codes([problem], QINT4, 6))
    assert (codes * 0.5 - weight).abs().max() <= 0.5


def wide():
    return nn.Sequential(nn.Linear(40_000, 16), nn.Linear(16, 4)), 40_000, "0", "GPTQ would take 19.2 GB"


def starved():
    def step(net, x):
        return (y := net.a(x)), net.b(y[y[:, 0] > 1e3])

    return Net(step, a=nn.Linear(16, 6), b=nn.Linear(6, 6)), 16, "b", "no calibration batch reaches b"


@pytest.mark.parametrize("case", [wide, starved])
def test_a_layer_that_gptq_cannot_fit_is_passed_over_or_refused_by_name(case):
    torch.manual_seed(0)
    model, width, name, reason = case()
    data, calibration = torch.randn(2, 8, width)
    analysis = qwidget.analyze(model, data, calibration=calibration, backend=INT4, memory_limit="100MB")
    with pytest.raises(QwidgetError, match=reason):
        analysis.configure(name, rounding="gptq")
    assert not analysis.recipe.edits
    assert reason in analysis.repair().skipped.query("op_name == @name and method == 'gptq'").reason.item()
    analysis.reset()
    analysis.configure("*", rounding="gptq")
    assert {edit.op for edit in analysis.recipe.edits} == set(analysis.sites().op_name) - {name}
    recipe = qwidget.Recipe(INT4, edits=[Edit(name, "weight", rounding="gptq")])
    with pytest.raises(QwidgetError, match=reason):
        qwidget.analyze(model, data, recipe=recipe, memory_limit="100MB").error()
