"""The progress bar, as a notebook draws it."""

import pytest
from tqdm import notebook

from qwidget import jobs


@pytest.fixture
def bars(monkeypatch):
    made = []

    class Bar(notebook.tqdm):
        monitor_interval = 0

        def __init__(self, **options):
            super().__init__(**options, display=False, disable=False)
            made.append(self)

    monkeypatch.setattr(jobs, "_Bar", Bar)
    return made


def ends_early():
    yield jobs.Progress(1, 10)
    yield jobs.Progress(3, 10)
    return "result"


def test_a_short_job_makes_no_bar(bars, monkeypatch):
    monkeypatch.setattr(jobs, "_DELAY_SECONDS", 1e9)
    assert jobs.finish(ends_early(), "Working") == "result"
    assert not bars


def test_the_bar_of_a_long_job_goes_when_it_succeeds(bars, monkeypatch):
    monkeypatch.setattr(jobs, "_DELAY_SECONDS", 0)
    assert jobs.finish(ends_early(), "Working") == "result"
    (bar,) = bars
    assert bar.container.comm is None
