"""The order of the work, what shows while it goes on, and what is left when it ends."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from ipywidgets.widgets.widget import _instances
from pandas.testing import assert_frame_equal

import qwidget
from qwidget.demos.planted import demo_model_and_data
from qwidget.reports import error
from qwidget.reports.sweep import Sweep
from qwidget.widgets.work.pace import BURST, Pace
from tests.browser.jupyter import until
from tests.widgets.screen import Screen

ROUNDS = ("class_head.hidden", "output")


def wait_for_estimates(screen, gate):
    gate.reached.wait()
    until(lambda: set(screen.table().current_state) == {"ESTIMATE"})
    screen.dashboard._session.paint()  # paints are paced, so that may still be a draft in another order


def test_estimates_show_first_and_measuring_starts_at_the_top(analysis, gate, show):
    screen = show(analysis, wait=False)
    wait_for_estimates(screen, gate)
    assert gate.asked == [screen.table().current.idxmin()]
    assert "By the estimate" in screen.text("qw-cause")
    with pytest.raises(qwidget.QwidgetError, match="still at work"):
        screen.dashboard.wait(timeout=0)
    gate.open()
    screen.dashboard.wait()
    assert set(screen.table().current_state) == {"MEASURED"}


def test_float_sites_make_no_ranking_while_the_others_are_unknown(analysis, show, monkeypatch):
    proceed, measure = threading.Event(), error.whole_model

    def held(*args, **kwargs):
        proceed.wait()
        return (yield from measure(*args, **kwargs))

    analysis.set_dtype(ROUNDS[0], "fp32")
    analysis.sensitivity(ROUNDS[0], variants=[], method="exact")
    monkeypatch.setattr(error, "whole_model", held)
    screen = show(analysis, wait=False)
    session = screen.dashboard._session
    with session.changing():
        session.cells.read(session.sweep, session.layout.by_id[ROUNDS], ["current"])
    state, sentence, bars = screen.table().current_state[ROUNDS], screen.text("qw-cause"), screen.text("qw-worst")
    proceed.set()
    assert (state, sentence, bars) == ("MEASURED", "Looking for the cause…", "")


def test_rows_on_screen_are_measured_ahead_of_their_rank(analysis, gate, show):
    screen = show(analysis, wait=False)
    wait_for_estimates(screen, gate)
    least = screen.table().current.idxmax()
    screen.tell_table("scroll", least)
    gate.lift()
    screen.dashboard.wait()
    order = list(dict.fromkeys(gate.asked))
    assert order.index(least) < len(order) - 3


def test_a_flip_goes_ahead_of_the_queue_and_old_numbers_look_stale(analysis, gate, show):
    screen = show(analysis, wait=False)
    gate.reached.wait()
    screen.flip("stem.0", "weight", "qint4")
    until(lambda: gate.asked[-1] == ("stem.0", "weight"))
    until(lambda: "qw-stale" not in screen.markup("qw-headline"))
    assert f"{analysis.error().SQNR['logits']:.1f} dB" in screen.text("qw-headline")
    states = screen.table().current_state
    assert states[states == "STALE"].index.tolist() == [("stem.0", "weight")]


def test_a_late_result_does_not_overwrite_a_newer_one(analysis, screen, monkeypatch):
    entered, proceed, measure = threading.Event(), threading.Event(), Sweep.measure

    def slow(sweep, site, variants=None):
        list(measure(sweep, site, variants))
        entered.set()
        proceed.wait()
        yield from ()

    before = screen.table(), screen.text("qw-headline")
    monkeypatch.setattr(Sweep, "measure", slow)
    screen.flip(*ROUNDS, "qint4")
    entered.wait()
    analysis.undo()
    proceed.set()
    screen.dashboard.wait()
    assert_frame_equal(screen.table().filter(regex="^(?!restored|gain)"), before[0].filter(regex="^(?!restored|gain)"))
    assert screen.text("qw-headline").partition(" dB")[0] == before[1].partition(" dB")[0]


def test_stop_keeps_the_sweep_stopped_until_rerun(analysis, gate, show):
    screen = show(analysis, wait=False)
    gate.reached.wait()
    screen.control("Stop").click()
    screen.dashboard.wait()
    gate.open()
    screen.flip(*ROUNDS, "qint16")
    screen.dashboard.wait()
    assert screen.text("qw-progress").startswith("Stopped")
    assert screen.table().current_state[ROUNDS] == "MEASURED"
    assert "ESTIMATE" in set(screen.table().current_state)
    screen.control("Re-run").click()
    screen.dashboard.wait()
    assert screen.text("qw-progress") == "17/17 exact"


def test_a_failure_shows_and_the_other_work_goes_on(analysis, show, monkeypatch):
    def broken(*arguments):
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        patch.setattr(error, "whole_model", broken)
        screen = show(analysis)
    assert "OSError: the disk is gone" in screen.text("qw-notice")
    assert screen.text("qw-progress") == "17/17 exact"
    screen.control("Re-run").click()
    screen.dashboard.wait()
    assert " dB" in screen.text("qw-headline")


def test_without_background_no_thread_is_started(analysis, show, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("a thread"))
    screen = show(analysis, wait=False, background=False)
    screen.flip(*ROUNDS, "qint16")
    assert screen.text("qw-progress") == "17/17 exact"


def test_an_edit_shows_in_every_dashboard(analysis, screen, show):
    other = show(analysis, metric="L1")
    screen.flip(*ROUNDS, "fp16")
    other.dashboard.wait()
    assert other.table().dtype[ROUNDS] == "fp16"


@pytest.mark.parametrize("mid_sweep", [True, False])
def test_dropping_an_analysis_frees_it_with_its_widgets_and_its_thread(gate, mid_sweep):
    gc.collect()
    widgets, threads = set(_instances), set(threading.enumerate())
    analysis = qwidget.demo()
    dashboard, study = analysis.widget(), weakref.ref(analysis._study)
    gate.reached.wait()
    (worker,) = (thread for thread in set(threading.enumerate()) - threads if thread.name == "qwidget-worker")
    if not mid_sweep:
        gate.open()
        Screen(dashboard).open("Per layer")
    del analysis, dashboard
    worker.join(60)
    gc.collect()
    assert (worker.is_alive(), study(), set(_instances) - widgets) == (False, None, set())


def test_a_flood_of_news_is_held_to_the_pace(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    pace, paints = Pace(), 0
    assert not pace.is_due(news=False)
    for _ in range(100):
        if pace.is_due(news=True):
            with pace.painting():
                paints += 1
    assert paints == BURST


def test_rows_from_an_executor_stream_into_the_same_table(screen, show):
    class CountingPool(ThreadPoolExecutor):
        orders = 0

        def submit(self, *arguments, **options):
            self.orders += 1
            return super().submit(*arguments, **options)

    model, data, calibration = demo_model_and_data()
    with CountingPool(2) as pool:
        remote = show(qwidget.analyze(model, data, calibration=calibration, executor=pool))
    assert pool.orders >= len(screen.table())
    columns = ["current", "clip", "qint16", "cumulative", "current_state", "cumulative_state"]
    assert_frame_equal(remote.table()[columns], screen.table()[columns])


def test_a_first_ranking_shows_before_the_estimate_is_done(analysis, show, monkeypatch):
    drafted, proceed, estimate = threading.Event(), threading.Event(), Sweep.estimate

    def pausing(sweep, *, on_draft):
        for step in estimate(sweep, on_draft=lambda scores: (on_draft(scores), drafted.set())):
            yield step
            while drafted.is_set() and not proceed.wait(0.01):
                yield step

    monkeypatch.setattr(Sweep, "estimate", pausing)
    screen = show(analysis, wait=False)
    until(lambda: drafted.is_set() and set(screen.table().current_state) == {"ESTIMATE"})
    assert not analysis._study.estimates
    first = screen.table().current.idxmin()
    proceed.set()
    screen.dashboard.wait()
    assert first in screen.table().current.nsmallest(2).index
