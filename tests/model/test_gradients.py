import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget.ops.calls import Call
from qwidget.tape.gradients import Backpropagation
from qwidget.tape.layer_results import LayerResults
from qwidget.trees import Hole
from tests import zoo

LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (4, 3, 6)),
    "one row": (lambda: nn.Linear(6, 5), (6,)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 10)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=2, dilation=(1, 2), bias=False), (2, 4, 8, 7)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, stride=3), (2, 2, 7, 6, 5)),
    "same padding": (lambda: nn.Conv2d(4, 6, 3, padding="same"), (2, 4, 8, 7)),
    "reflected padding": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 8, 7)),
    "one image": (lambda: nn.Conv2d(4, 6, 3), (4, 8, 7)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
}


def input_gradients(model, x, probes):
    example = qwidget.analyze(model, x)._study.simulator.examples[0]
    tape = example.tape
    with torch.no_grad():
        passes = Backpropagation(tape, example.inputs, LayerResults())
        arrivals = list(passes.backward({slot: dict(enumerate(probes)) for slot in tape.outputs.values()}))
    return list(next(each.gradients for each in arrivals if each.slot == tape.nodes[0].outputs[0]).values())


def by_autograd(model, x, probes):
    x = x.clone().requires_grad_()
    return [torch.autograd.grad(model(x), x, probe)[0] for probe in probes]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_through_a_layer_are_autograds(name, has_zeros):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape)
    probes = [torch.randn_like(layer(x)) for _ in range(3)]
    for number, probe in enumerate(probes if has_zeros else ()):
        probe[number % 2 + 1 :] = 0
    torch.testing.assert_close(input_gradients(layer, x, probes), by_autograd(layer, x, probes))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.conv2d(x, m.layer.weight, stride=2, groups=1),
        lambda m, x: F.conv2d(padding=[1], weight=m.layer.weight, input=x, dilation=(2,)),
        lambda m, x: torch.ops.aten.conv2d.default(x, m.layer.weight, None, [2, 1]),
        lambda m, x: F.conv2d(x, m.layer.weight * x.mean(), x.mean((0, 2, 3))),
    ],
)
def test_a_conv_may_be_called_in_any_way(forward):
    torch.manual_seed(0)
    model, x = zoo.Wired(forward, layer=nn.Conv2d(4, 4, 3)), torch.randn(2, 4, 8, 7)
    probes = [torch.randn_like(model(x))]
    torch.testing.assert_close(input_gradients(model, x, probes), by_autograd(model, x, probes))


def test_a_noted_product_serves_only_the_same_operands():
    torch.manual_seed(0)
    calls = []
    call = Call("key", "linear", lambda *operands: calls.append(1) or F.linear(*operands), (Hole(0), Hole(1)), {})
    x, weight, layer_results = torch.randn(2, 3, 4), torch.randn(5, 4), LayerResults(limit=1000)
    layer_results.noting(Call.run)(call, [x, weight]).zero_()  # as a relu in place would spoil it
    assert layer_results.run(call, [x.clone(), weight]).equal(F.linear(x, weight))
    assert len(calls) == 1
    for operands in ([x.flip(0), weight], [x.flip(2), weight], [x + 1e-3, weight], [x, weight * 2]):
        assert layer_results.run(call, operands).equal(F.linear(*operands))
