"""The user's code goes on using the model while a dashboard works, and must never meet it borrowed."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anywidget
import ipywidgets
import nbformat
import pytest
import torch
from nbclient import NotebookClient
from pandas.testing import assert_frame_equal
from torch import nn

import qwidget
from qwidget.widgets import lifetime
from qwidget.widgets.controls.control import Control
from qwidget.widgets.work.pauses import Pauses
from tests.browser.jupyter import until

_SEEN = weakref.WeakKeyDictionary()


class Model(nn.Module):
    """Notes the threads that run it."""

    def __init__(self, last_step=lambda x: x):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 4)
        self.last_step = last_step

    @property
    def seen(self):
        """Kept outside the model, whose own state is put back after each run."""
        return _SEEN.setdefault(self, SimpleNamespace(items=[]))

    def forward(self, x):
        self.seen.items.append(threading.current_thread())
        return self.last(self.last_step(self.drop(self.first(x))))


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy() * 2)


def by_its_value(x):
    return x / x.abs().max().item()


def analysed(*steps, **options):
    torch.manual_seed(0)
    model = Model(*steps)
    analysis = qwidget.analyze(model, torch.randn(16, 8), **options)
    model.seen.items.clear()
    return model, analysis


def is_delayed(screen):
    return screen.text("qw-progress").startswith("Waiting for the cell")


def test_a_model_that_can_be_replayed_is_never_run(show):
    model, analysis = analysed()
    screen = show(analysis, wait=False)
    until(lambda: screen.text("qw-progress") == "5/5 exact")
    for tab in ("Per layer", "Advice"):
        screen.open(tab)
    analysis.tune({"SQNR": 50})
    screen.dashboard.wait()
    assert not model.seen.items


@pytest.mark.parametrize("step", [through_numpy, by_its_value, lambda x: x + torch.randn_like(x) / 100])
def test_any_other_is_run_only_while_the_user_waits(show, step):
    model, analysis = analysed(step)
    screen = show(analysis, wait=False)
    until(lambda: is_delayed(screen))
    assert not model.seen.items
    assert model.drop.training
    screen.dashboard.wait()
    assert {thread.name for thread in model.seen.items} == {"qwidget-worker"}
    assert model.drop.training
    assert_frame_equal(analysis.sensitivity(), analysed(step)[1].sensitivity())


def test_stop_ends_the_delay_and_loses_nothing(show):
    model, analysis = analysed(through_numpy)
    screen = show(analysis, wait=False)
    until(lambda: is_delayed(screen))
    screen.control("Stop").click()
    until(lambda: screen.dashboard._session.worker._runner is None)
    assert not model.seen.items
    assert_frame_equal(analysis.sensitivity(), analysed(through_numpy)[1].sensitivity())


def test_the_threads_of_an_executor_leave_the_model_alone():
    with ThreadPoolExecutor(2) as pool:
        model, analysis = analysed(by_its_value, executor=pool)
        assert_frame_equal(analysis.sensitivity(), analysed(by_its_value)[1].sensitivity())
    assert set(model.seen.items) == {threading.current_thread()}


def test_the_user_resumes_only_after_the_run_that_is_under_way():
    pauses, order, running = Pauses(), [], threading.Event()

    def work():
        with pauses.run(lambda: True, lambda: None):
            running.set()
            until(lambda: not pauses._is_pause)
            order.append("run ends")

    worker = threading.Thread(target=work)
    worker.start()
    with pauses.waiting():
        running.wait()
    order.append("user resumes")
    worker.join()
    assert order == ["run ends", "user resumes"]


def test_in_a_kernel_the_model_is_run_between_cells_and_in_none(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    start = """
import time, torch, qwidget

runs = []

class Slow(torch.nn.Sequential):
    def forward(self, x):
        runs.append(self.training)
        time.sleep(0.05)
        return torch.from_numpy(super().forward(x).detach().numpy() * 2)

model = Slow(*(torch.nn.Linear(4, 4) for _ in range(40)))
dashboard = qwidget.analyze(model, torch.randn(4, 4)).widget()
runs.clear()
while not dashboard._session.worker.is_delayed:
    time.sleep(0.01)
assert not runs
"""
    meanwhile = """
before = len(runs)
while not dashboard._session.worker.is_delayed:
    assert model.training and "forward" not in vars(model)
    time.sleep(0.001)
assert len(runs) == before
print(before)
"""
    client = NotebookClient(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in (start, meanwhile)]),
        timeout=120,
        store_widget_state=False,
        shutdown_kernel="immediate",
    )
    with client.setup_kernel():
        client.execute_cell(client.nb.cells[0], 0)
        until(lambda: int(client.execute_cell(client.nb.cells[1], 1).outputs[-1].text) >= 3, "runs between cells")


def test_one_script_draws_every_control(screen):
    """Dozens of anywidgets, each loading its own, run into anywidget's two-second limit."""
    dashboard = screen.dashboard
    for title in screen.widgets(ipywidgets.Tab)[0].titles:
        screen.open(title)
    (presence,) = screen.widgets(anywidget.AnyWidget)
    parts = lifetime.parts_of(dashboard.children)
    assert set(presence.roster.controls) == {each.model_id for each in parts if isinstance(each, Control)}
