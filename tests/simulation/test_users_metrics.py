"""Users' own functions: their direction, their changing state, and their failures."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget.numerics.metrics import TASK, Metric
from qwidget.simulation.scoring.scores import Score, ScoreStore

LEVEL = 1.0


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


@pytest.fixture
def data():
    return list(torch.randn(3, 16, 8, generator=torch.Generator().manual_seed(0)))


def read_level():
    return LEVEL


class Slotted:
    __slots__ = ("level",)

    def __call__(self, *_):
        return self.level


def changing(how, monkeypatch):
    """A function that returns 1, and what makes it return 2."""
    box, tensor, array, slotted = {"deep": [1.0]}, torch.ones(3), np.ones(3), Slotted()
    slotted.level = level = 1.0

    class Settings:
        level = 1.0

        def read(self, *_):
            return self.level

    def rebind():
        nonlocal level
        level = 2.0

    settings = Settings()
    return {
        "global": (lambda *_: read_level(), lambda: monkeypatch.setitem(globals(), "LEVEL", 2.0)),
        "closure": (lambda *_: level, rebind),
        "container": (lambda *_: box["deep"][0], lambda: box["deep"].__setitem__(0, 2.0)),
        "tensor": (lambda *_, t=tensor: t[1], lambda: tensor.data.add_(1)),
        "partial": (functools.partial(lambda a, *_: a[2], array), lambda: array.fill(2)),
        "method": (settings.read, lambda: setattr(settings, "level", 2.0)),
        "class": (settings.read, lambda: setattr(Settings, "level", 2.0)),
        "slot": (slotted, lambda: setattr(slotted, "level", 2.0)),
    }[how]


@pytest.mark.parametrize("how", ["global", "closure", "container", "tensor", "partial", "method", "class", "slot"])
def test_a_function_whose_state_changed_is_not_served_stale(model, data, how, monkeypatch):
    function, change = changing(how, monkeypatch)
    analysis = qwidget.analyze(model, data[0], task_metric=function)
    for expected in (1, 2):
        table = analysis.sensitivity(variants=[], metrics=["task_metric", function])
        assert set(table.filter(like="current_").to_numpy().flat) == {expected}
        assert set(analysis.error().filter(like="task").to_numpy().flat) == {expected}
        change()


def test_a_task_metric_is_called_once_for_each_setting_of_each_call(model, data):
    calls = []
    analysis = qwidget.analyze(model, data, task_metric=lambda outputs, batch: calls.append(1) or outputs.mean())
    for _ in range(2):
        calls.clear()
        analysis.error()
        assert len(calls) == 2 * len(data)  # in float, and quantized


def test_a_flip_in_the_dashboard_sees_a_changed_task_metric(model, data):
    level = [1.0]
    analysis = qwidget.analyze(model, data, task_metric=lambda outputs, batch: level[0])
    dashboard, study = analysis.widget(background=False), analysis._study
    level[0] = 2.0
    analysis.set_dtype("0", "qint16")
    dashboard.wait()
    assert study.scores[study.reference.key].of(TASK)[0] == 2
    dashboard.close()


def test_lower_is_better_in_rankings_reductions_and_files(model, data, tmp_path):
    def loss(outputs, batch):
        return (outputs - model(batch)).abs().mean()

    analysis = qwidget.analyze(model, data, task_metric=loss, higher_is_better=False)
    options = {"variants": [], "metrics": ["task_metric", "L1"], "reduce": "worst"}
    table = analysis.sensitivity(**options)
    assert table.current_task_metric.is_monotonic_decreasing
    np.testing.assert_allclose(table.current_task_metric, table.current_L1, rtol=1e-4)
    analysis.save(tmp_path / "a")
    for opened in (qwidget.load(tmp_path / "a"), qwidget.load(tmp_path / "a", model, data, task_metric=loss)):
        assert opened.sensitivity(**options).equals(table)
    bound = analysis.error().task_metric.iloc[0] / 10
    assert analysis.tune({"task_metric": bound}).met
    assert analysis.error().task_metric.iloc[0] <= bound


def test_a_task_metric_that_raises_blocks_nothing_and_is_told(model, data, tmp_path):
    broken = [True]
    data[2] = data[2][:1]
    analysis = qwidget.analyze(model, data, task_metric=lambda outputs, batch: 1 / (len(outputs) - broken[0]))
    with pytest.warns(UserWarning, match="batch 2: ZeroDivisionError") as told:
        row = analysis.error().iloc[0]
    assert told[0].filename == __file__
    assert np.isnan(row.task_metric)
    assert row.SQNR > 20
    analysis.advice()
    assert analysis.tune({"SQNR": 50}).met
    analysis.save(tmp_path / "a")
    for each in (analysis, qwidget.load(tmp_path / "a")):
        assert "batch 2: ZeroDivisionError" in each.summary()
        assert "nan" not in each.summary().split()
    broken[0] = False
    assert "ZeroDivisionError" not in analysis.summary()
    assert analysis.error().task_metric.notna().all()


def test_threads_lose_no_metric():
    store, start = ScoreStore(), threading.Barrier(4)

    def add(number):
        start.wait()
        for key in range(300):
            store.merge(key, Score((Metric(str(number)),), np.full((1, 1, 3), float(number))))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert all(score.of(Metric(str(number))) == number for score in store.values() for number in range(4))
