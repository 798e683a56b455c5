"""Replay must be the real model, only faster."""

import copy

import numpy as np
import pytest
import torch

import qwidget
from qwidget.tape.replay import replay
from qwidget.trees import take_apart
from tests import zoo

CASES = [*zoo.ZOO, *range(25)]


def build(case):
    return zoo.build(case) if isinstance(case, str) else zoo.random_graph(case)


def tensors(output):
    _, paths, found = take_apart(output)
    return {".".join(path) or "0": tensor for path, tensor in zip(paths, found, strict=True)}


def eager(case, batch):
    model = build(case)[0]
    for parameter in model.parameters():  # as in the frozen copy; torch picks some kernels by this flag
        parameter.requires_grad = False
    return tensors(model(batch.clone()))


@pytest.mark.parametrize("case", CASES)
def test_float_replay_equals_the_eager_model(case):
    model, batches = build(case)
    simulator = qwidget.analyze(model, batches)._study.simulator
    replays = zoo.ZOO[case][3] if isinstance(case, str) else True
    for index, batch in enumerate(batches):
        example = simulator.examples[index]
        assert simulator.can_replay(index) == replays
        found = example.outputs
        if replays:
            values = replay(example.tape, example.inputs)
            found = {name: values[slot] for name, slot in example.tape.outputs.items()}
        # Outside the tracer, attention modules take a fused path that differs in the last bits.
        tolerance = 1e-6 if "attention" in str(case) or "encoder" in str(case) else 0
        torch.testing.assert_close(found, eager(case, batch), rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_the_sweep_equals_running_the_model_with_one_site_quantized(case):
    model, batches = build(case)
    analysis = qwidget.analyze(model, batches[1], calibration=batches)
    table = analysis.sensitivity(variants=[], metrics=["L1"]).set_index(["op_name", "fake_stub_type", "output"])
    analysis.set_dtype("*", "fp32")
    reference = tensors(analysis.quantized_model()(batches[1]))
    assert table.current_L1.max() > 0
    for site in analysis.sites().itertuples():
        analysis.set_dtype(site.op_name, "qint8", site.fake_stub_type)
        if len(analysis.sites().query("dtype == 'qint8' and op_name.str.startswith(@site.op_name + '.')")):
            analysis.set_dtype(site.op_name + ".*", "fp32")  # an op's name also means its numbered sites
        real = tensors(analysis.quantized_model()(batches[1]))
        for output, expected in table.loc[site.op_name, site.fake_stub_type].current_L1.items():
            assert (real[output].double() - reference[output]).abs().mean() == pytest.approx(expected, rel=1e-9), site
        analysis.set_dtype("*", "fp32")


@pytest.mark.parametrize("case", CASES)
def test_the_whole_model_error_equals_running_it(case):
    model, batches = build(case)
    analysis = qwidget.analyze(model, batches[1], calibration=batches)
    float_outputs = analysis._study.simulator.examples[0].outputs
    for site in [None, *analysis.sites().iloc[::-2].itertuples()]:
        if site is not None:  # each flip starts from the run before it
            analysis.set_dtype(site.op_name, "qint4", site.fake_stub_type)
        real = tensors(analysis.quantized_model()(batches[1]))
        for output, expected in analysis.error().L1.dropna().items():
            assert (real[output].double() - float_outputs[output]).abs().mean() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("backend", ["symmetric", "pytorch", "matmul"])
@pytest.mark.parametrize("case", zoo.ZOO)
def test_every_report_runs_and_leaves_the_model_alone(case, backend):
    model, batches = zoo.build(case)
    state, data, attributes = copy.deepcopy(model.state_dict()), copy.deepcopy(batches), set(vars(model))
    analysis = qwidget.analyze(
        model, batches, backend=backend, expand=("attention", "layer_norm") * (backend == "matmul")
    )
    table = analysis.sensitivity(variants=["tuned_cumulative"], method="auto")
    last = analysis.sites().iloc[-1]
    final = table[(table.op_name == last.op_name) & (table.fake_stub_type == last.fake_stub_type)].set_index("output")
    assert final.tuned_cumulative_L1.to_dict() == analysis.error().L1.dropna().to_dict()
    assert all(np.isfinite(scale).all() and (np.asarray(scale) > 0).all() for scale in analysis.sites().scale)
    assert len(analysis.local_error()) == len(analysis.sites())
    assert set(analysis.sites().op_type) <= set(analysis.compare_per_layer().base_op_type.str.split(" ").str[0])
    torch.testing.assert_close((model.state_dict(), batches), (state, data), rtol=0, atol=0)
    assert set(vars(model)) == attributes
