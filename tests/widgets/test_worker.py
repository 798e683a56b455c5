import threading
from enum import IntEnum

import pytest

from qwidget.widgets.work.worker import Worker


class Job(IntEnum):
    URGENT = 0
    SLOW = 1


def make_worker(failures=None, background=True):
    return Worker(lambda finished: None, lambda *failure: failures.append(failure), background=background)


def logged(log, *names):
    for name in names:
        log.append(name)
        yield


def gated(log, entered, gate):
    entered.set()
    gate.wait()
    yield from logged(log, "slow 1", "slow 2")


def test_an_urgent_job_goes_ahead_of_the_rest_of_a_running_one():
    log, entered, gate = [], threading.Event(), threading.Event()
    worker = make_worker()
    worker.submit(Job.SLOW, gated(log, entered, gate))
    worker.start()
    entered.wait()
    worker.submit(Job.URGENT, logged(log, "urgent 1", "urgent 2"))
    assert not worker.wait(timeout=0)
    gate.set()
    assert worker.wait()
    assert log == ["slow 1", "urgent 1", "urgent 2", "slow 2"]


def test_a_job_submitted_again_replaces_its_running_self():
    log, entered, gate = [], threading.Event(), threading.Event()
    worker = make_worker()
    worker.submit(Job.SLOW, gated(log, entered, gate))
    worker.start()
    entered.wait()
    worker.submit(Job.SLOW, logged(log, "new"))
    gate.set()
    worker.wait()
    assert log == ["slow 1", "new"]


def test_a_failure_ends_only_its_own_job():
    log, failures = [], []
    worker = make_worker(failures)
    worker.submit(Job.URGENT, (1 / number for number in (1, 0, 1)))
    worker.submit(Job.SLOW, logged(log, "slow"))
    worker.wait()
    assert [(job, type(error)) for job, error in failures] == [(Job.URGENT, ZeroDivisionError)]
    assert log == ["slow"]


def test_the_thread_ends_when_idle_and_another_takes_later_work():
    threads = []
    worker = make_worker()
    for _ in range(2):
        worker.submit(Job.SLOW, (threads.append(threading.current_thread()) for _ in range(1)))
        worker.wait()
        threads[-1].join()
    assert len({*threads, threading.current_thread()}) == 3


def test_an_interrupt_in_the_foreground_leaves_the_worker_usable():
    def interrupted():
        yield
        raise KeyboardInterrupt

    log = []
    worker = make_worker(background=False)
    worker.submit(Job.URGENT, interrupted())
    with pytest.raises(KeyboardInterrupt):
        worker.start()
    worker.submit(Job.SLOW, logged(log, "after"))
    worker.start()
    assert log == ["after"]
