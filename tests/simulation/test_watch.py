"""Advice and tuning watch a replay where they can. It must show them what the real model would."""

import pytest
import torch

import qwidget
from qwidget.model.environment import measuring
from qwidget.recipes.setting import FLOAT
from qwidget.simulation.running.injector import Injector
from qwidget.tape.tape import tensors_in
from tests import zoo


@pytest.mark.parametrize("case", zoo.ZOO)
def test_every_op_is_seen_once_with_the_real_values(case):
    analysis = qwidget.analyze(*zoo.build(case))
    simulator = analysis._study.simulator
    keys = {key for op in simulator.layout.ops for key in op.keys}

    def noting(setting, seen):
        injector = Injector(simulator.weights, setting)

        def note(call, operands):
            result = injector(call, operands)
            if call.key in keys:
                seen.append({call.key: [tensor.detach().clone() for tensor in tensors_in(result)]})
            return result

        return note

    for setting in (FLOAT, analysis._history.plan.setting):
        watched, real = [], []
        simulator.watch(0, setting, noting(setting, watched))
        with measuring(simulator.float_model.device):
            simulator.run_model(simulator.examples[0], noting(setting, real))
        assert real
        torch.testing.assert_close(watched, real, rtol=0, atol=0, equal_nan=True)
