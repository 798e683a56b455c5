"""Sweeps on real executors against the same sweep in this process."""

import concurrent.futures
import functools
import gc
import io
import multiprocessing
import os
import threading
import time

import distributed
import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from qwidget.demos.planted import demo_model_and_data
from qwidget.jobs import Progress, finish
from qwidget.reports.sweep import Sweep
from qwidget.study.remote import shipment, transport, worker
from tests import zoo
from tests.sites import prepared_models
from tests.widgets.screen import Screen

pytestmark = pytest.mark.filterwarnings("error:qwidget")


def analyze(**options):
    model, data, calibration = demo_model_and_data()
    return qwidget.analyze(model, data[:2], calibration=calibration, **options)


def assert_same(table, expected):
    pd.testing.assert_frame_equal(table, expected, rtol=1e-9)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes(analysis):
    """The processes that measure a sweep."""
    return set(analysis.sensitivity(variants="clip", metrics=lambda x, y: os.getpid()).current_custom)


def pool(method, size=2):
    return concurrent.futures.ProcessPoolExecutor(size, multiprocessing.get_context(method))


@pytest.fixture(scope="module")
def expected():
    return analyze().sensitivity()


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


@pytest.fixture(scope="module")
def forked():
    with pool("fork") as executor:
        yield executor


class Held(concurrent.futures.ThreadPoolExecutor):
    """Runs the first `free` tasks, and holds the next until it is released."""

    def __init__(self, free):
        super().__init__(1)
        self.futures, self.released, self._free = [], threading.Event(), free

    def submit(self, function, *args):
        is_held = len(self.futures) >= self._free
        self.futures.append(super().submit(lambda: (is_held and self.released.wait(60), function(*args))[1]))
        return self.futures[-1]


def test_a_forked_pool(forked, expected):
    analysis = analyze(executor=forked)
    assert_same(analysis.sensitivity(), expected)
    assert os.getpid() not in processes(analysis)
    assert_same(analysis.sensitivity(), expected)  # a new metric keeps the old ones


def test_a_spawned_pool_needs_no_model_class_reads_the_study_once_and_lets_go_of_it():
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.lock = nn.Linear(6, 3), threading.Lock()

        def forward(self, x):
            return self.layer(x).tanh()

    def accuracy(outputs, batch):
        return (outputs.argmax(1) == batch["labels"]).float().mean()

    model, data = Local(), {"x": zoo.rows(64), "labels": torch.randint(3, (64,))}
    options = {"variants": ["qint4", "restored"], "metrics": ["KL", "task_metric", lambda x, y: (x - y).max()]}
    expected = qwidget.analyze(model, data, task_metric=accuracy).sensitivity(**options)
    with pool("spawn", 1) as executor:
        analysis = qwidget.analyze(model, data, task_metric=accuracy, executor=executor)
        nn.init.zeros_(model.layer.weight)  # the workers must see the weights as they were
        analysis.sensitivity(variants="clip")
        path = analysis._study.remote._transport.handle.path
        with open(f"{path}.new", "wb") as file:
            file.write(b"a second reading would fail")
        os.replace(file.name, path)  # the worker has mapped the old one
        assert_same(analysis.sensitivity(**options), expected)
        held = "len(__import__('qwidget').study.remote.worker._copies)"
        assert executor.submit(eval, held).result() == 1
        del analysis
        gc.collect()
        wait_until(lambda: executor.submit(eval, held).result() == 0)


def test_threads_share_the_study(expected, monkeypatch):
    monkeypatch.setattr(shipment, "pack", None)
    lock = threading.Lock()
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        analysis = analyze(executor=executor)
        assert_same(analysis.sensitivity(), expected)
        table = analysis.sensitivity(variants="clip", metrics=lambda x, y: lock and threading.get_ident())
    assert threading.get_ident() not in set(table.current_custom)


def test_workers_that_cannot_see_the_file_get_the_study_with_an_order(forked, expected, monkeypatch):
    run_task = forked.submit
    monkeypatch.setattr(forked, "submit", lambda f, handle, task: run_task(f, handle._replace(path=None), task))
    analysis = analyze(executor=forked)
    assert_same(analysis.sensitivity(), expected)
    assert os.getpid() not in processes(analysis)


@pytest.mark.parametrize("name", sorted(name for name, entry in zoo.ZOO.items() if entry[3]))
def test_every_tape_of_the_zoo_travels(name, forked):
    model, data = zoo.build(name)
    options = {"variants": ["qint4"], "freeze_indices": True}
    expected = qwidget.analyze(model, data).sensitivity(**options)
    assert_same(qwidget.analyze(model, data, executor=forked).sensitivity(**options), expected)


@pytest.mark.parametrize("flow", ["eager_qat", "fx_ptq"])
def test_prepared_models_with_a_baseline_and_spilled_batches(flow, forked):
    arguments = prepared_models.prepared(flow), prepared_models.batches()
    options = {"baseline": prepared_models.float_net(), "memory_limit": 1}
    expected = qwidget.analyze(*arguments, **options).sensitivity(variants="restored")
    assert_same(qwidget.analyze(*arguments, **options, executor=forked).sensitivity(variants="restored"), expected)


def test_a_model_that_cannot_be_replayed_stays_here_and_says_so(forked):
    model, data = zoo.build("goes_through_numpy")
    with pytest.warns(UserWarning, match="runs in this process.*numpy"):
        assert processes(qwidget.analyze(model, data, executor=forked)) == {os.getpid()}


def test_clear_errors(forked):
    lock = threading.Lock()
    with pytest.raises(qwidget.QwidgetError, match="Dask Client or a concurrent"):
        analyze(executor=4)
    analysis = analyze(executor=forked, task_metric=lambda outputs, batch: lock and 1)
    for metric, words in (
        ("task_metric", "task_metric cannot be sent"),
        (lambda x, y: lock and 1, "A metric cannot be sent"),
        (lambda x, y: 1 / 0, "metric custom failed"),
    ):
        with pytest.raises(qwidget.QwidgetError, match=words):
            analysis.sensitivity(variants="clip", metrics=metric)
    assert os.getpid() not in processes(analysis)


def test_a_pool_that_breaks_half_way_or_is_shut_down_loses_no_row(expected):
    with pool("fork") as executor:
        analysis = analyze(executor=executor)
        sweep = Sweep(analysis._study, analysis._plan)
        job = sweep.measure_all(sweep.sites, sweep.variants)
        next(step for step in job if step.done > step.total / 2)
        executor.submit(os._exit, 1)
        with pytest.warns(UserWarning, match="runs in this process"):
            finish(job)
        assert_same(sweep.table(), expected)
    with pytest.warns(UserWarning, match="takes no more work"):
        assert processes(analyze(executor=executor)) == {os.getpid()}


def test_a_job_yields_while_it_waits_and_closing_it_cancels(expected):
    with Held(free=3) as executor:
        analysis = analyze(executor=executor)
        sweep = Sweep(analysis._study, analysis._plan)
        job = sweep.measure_all(sweep.sites, sweep.variants)
        next(step for step in job if len(executor.futures) == 5)
        assert next(job) == next(job)
        job.close()
        assert executor.futures[-1].cancelled()
        assert sum(sweep.is_measured(site, sweep.alone) for site in sweep.sites) == 3
        executor.released.set()
        assert_same(analysis.sensitivity(), expected)


def test_the_dashboard_streams_from_the_executor_and_stop_cancels(expected):
    with Held(free=3) as executor:
        analysis = analyze(executor=executor)
        screen = Screen(analysis.widget())
        wait_until(lambda: len(executor.futures) == 5)
        screen.control("Stop").click()
        screen.dashboard.wait()
        assert executor.futures[-1].cancelled()
        assert len(executor.futures) == 5
        executor.released.set()
        screen.control("Re-run").click()
        screen.dashboard.wait()
        assert len(executor.futures) > 2 * len(analysis.sites())
        assert set(screen.table().filter(regex="^current.*_state$").stack()) == {"MEASURED"}
        assert not screen.text("qw-notice")
        screen.dashboard.close()
        assert_same(analysis.sensitivity(), expected)


def test_dask_gets_the_study_once_per_worker_and_lets_go_of_it(client, expected, monkeypatch):
    sent, run = [], client.run

    def counting(function, *args, **options):
        sent.extend(options["workers"] if function is worker.receive else ())
        return run(function, *args, **options)

    monkeypatch.setattr(client, "run", counting)
    analysis = analyze(executor=client)
    assert_same(analysis.sensitivity(), expected)
    analysis.set_dtype("box_head.mul", "fp16")
    assert processes(analysis) == set(client.run(os.getpid).values())
    assert sorted(sent) == sorted(client.nthreads())

    def held():
        return list(client.run(eval, "len(__import__('qwidget').study.remote.worker._copies)").values())

    assert held() == [1, 1]
    del analysis
    gc.collect()
    wait_until(lambda: held() == [0, 0])


def test_dask_gives_the_same_table_when_a_worker_is_lost_half_way(client, expected):
    analysis = analyze(executor=client)
    sweep = Sweep(analysis._study, analysis._plan)
    job = sweep.measure_all(sweep.sites, sweep.variants)
    next(step for step in job if step.done > step.total / 2)
    lost = next(iter(client.run(os.getpid).values()))
    os.kill(lost, 9)
    finish(job)
    assert_same(sweep.table(), expected)
    wait_until(lambda: len(set(client.run(os.getpid, on_error="ignore").values()) - {lost}) == 2)
    assert os.getpid() not in processes(analysis)  # the worker that takes its place is supplied too
    assert len(analysis._study.remote._transport._supplied) == 3


def wide_layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).bfloat16()
    model[2].weight = nn.Parameter(model[2].weight.detach().T)  # not contiguous
    return model, torch.randn(48, 64).bfloat16()


def test_dask_gets_the_model_in_pieces_that_are_packed_once(client, monkeypatch):
    pieces, packed, run, pack = [], [], client.run, shipment.pack

    def counting(function, *args, **options):
        pieces.extend([(address, args[1], len(args[2])) for address in options["workers"]] if args[1:] else ())
        return run(function, *args, **options)

    monkeypatch.setattr(transport, "PIECE_BYTES", 5000)
    monkeypatch.setattr(client, "run", counting)
    monkeypatch.setattr(shipment, "pack", lambda *args: packed.append(1) or pack(*args))
    analysis = qwidget.analyze(*wide_layers(), executor=client, copy_weights=False)
    assert_same(analysis.sensitivity(), qwidget.analyze(*wide_layers()).sensitivity())
    assert os.getpid() not in processes(analysis)
    assert len(pieces) == len(set(pieces)) > 10
    assert max(size for _, _, size in pieces) == 5000
    assert packed == [1]


@pytest.mark.parametrize("kind", ["forked", "client"])
def test_any_job_runs_on_a_workers_study(kind, request):
    def job(site, study):
        yield Progress(0, 1)
        return os.getpid(), site, study.weights.tensor(site) * 2

    study = qwidget.analyze(*wide_layers(), executor=request.getfixturevalue(kind))._study
    sites = [site for site in study.layout.sites if site.is_weight]
    results = dict(filter(None, study.remote.map(study, [(site, functools.partial(job, site)) for site in sites])))
    for site in sites:
        process, same, doubled = results[site]
        assert process != os.getpid()
        assert same is site
        assert torch.equal(doubled, study.weights.tensor(site) * 2)


def test_a_full_disk_leaves_the_sweep_to_this_process(forked, expected, monkeypatch):
    def pack(study, file):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shipment, "pack", pack)
    with pytest.warns(UserWarning, match="temporary folder .No space"):
        assert_same(analyze(executor=forked).sensitivity(), expected)


def test_a_disk_that_fills_is_not_blamed_on_the_model():
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() > 2000:
                raise OSError(28, "No space left on device")
            return super().write(data)

    with pytest.raises(OSError, match="No space"):
        shipment.pack(qwidget.analyze(*wide_layers())._study, Small())


def test_workers_round_the_layers_of_a_repair(forked, monkeypatch):
    def repaired(executor):
        analysis = qwidget.analyze(*wide_layers(), backend="w4a16", executor=executor)
        analysis.configure("*", rounding="gptq", group_size=32)
        return analysis.error(), analysis.sensitivity(variants=[])

    expected = repaired(None)
    forked.submit(int).result()  # so that the workers have begun, with the real function
    monkeypatch.setattr("qwidget.fitting.rounding.gptq_codes", None)
    for table, local in zip(repaired(forked), expected, strict=True):
        assert_same(table, local)
