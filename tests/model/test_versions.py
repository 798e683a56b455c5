"""Tensors that are filled piece by piece."""

import weakref

import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from qwidget.tape import versions
from qwidget.tape.run_values import RunValues
from tests.zoo import Wired


def assigns(out, step, h):
    out[:, step] = h
    return out


def adds_to_a_view(out, step, h):
    out[:, step] += h + out[:, step - 1]
    return out


def copies(out, step, h):
    out[:, step].copy_(h)
    return out


def scatters(out, step, h):
    return out.index_copy(1, torch.tensor([step]), h[:, None])


def analysed(write, steps):
    def run(m, x):
        out = torch.zeros_like(x)
        for step in range(steps):
            out = write(out, step, m.cell(x[:, step]))
        return out

    torch.manual_seed(0)
    return qwidget.analyze(Wired(run, cell=nn.Linear(8, 8)), torch.randn(4, steps, 8))


@pytest.mark.parametrize("write", [assigns, adds_to_a_view, copies, scatters])
def test_what_is_kept_grows_with_the_steps_and_not_their_square(write):
    def held(steps):
        analysis = analysed(write, steps)
        analysis.error()
        values = analysis._study.simulator.cache.get("recipe", 0).values.values()
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in values}.values())

    assert held(48) < 4.5 * held(12)


@pytest.mark.parametrize("write", [assigns, adds_to_a_view, copies, scatters])
def test_the_tables_are_those_with_every_version_kept(write, monkeypatch, tmp_path):
    def tables():
        analysis = analysed(write, 10)
        analysis.save(tmp_path / "loop.qwidget")  # which splits each op's error, too
        split = list(analysis._study.reports.per_layer.values())
        return [*split, analysis.local_error(), analysis.sensitivity(variants=["cumulative"])]

    found = tables()
    monkeypatch.setattr(versions, "_MANY", 99)
    for table, expected in zip(found, tables(), strict=True):
        pd.testing.assert_frame_equal(table, expected, check_exact=True)


def test_saving_holds_few_versions_at_a_time(monkeypatch, tmp_path):
    made, most = weakref.WeakValueDictionary(), []
    read = RunValues.__getitem__

    def counted(self, name):
        x = read(self, name)
        if x.shape == (4, 48, 8):
            made[id(x)] = x
            most.append(len(made))
        return x

    monkeypatch.setattr(RunValues, "__getitem__", counted)
    analysed(assigns, 48).save(tmp_path / "loop.qwidget")
    assert len(most) > 48
    assert max(most) < 20
