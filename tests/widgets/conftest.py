import pytest

import qwidget
from tests.widgets.screen import Gate, Screen


@pytest.fixture
def analysis():
    return qwidget.demo()


@pytest.fixture
def show():
    """Opens dashboards, and checks afterwards that none is showing a failure that the test did not expect."""
    screens = []

    def show(analysis, wait=True, **options):
        screens.append(Screen(analysis.widget(**options)))
        if wait:
            screens[-1].dashboard.wait()
        return screens[-1]

    yield show
    failures = [screen.text("qw-notice") for screen in screens]
    for screen in screens:
        screen.dashboard.close()
    assert not any(failures)


@pytest.fixture
def screen(analysis, show):
    return show(analysis)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()
