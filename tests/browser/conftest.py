import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import Server, chromium

CELLS = (
    "import ipywidgets, qwidget\nanalysis = qwidget.demo()\ndashboard = analysis.widget()\ndashboard",
    "slot = ipywidgets.VBox()\nslot",
)
# Each test starts from the first recipe, with no filter, no selection and nothing in the slot.
RESTART = """
slot.children = []
analysis._history.go_to(0)
dashboard.prefixes = dashboard.selected = None
dashboard._session.look(tab="Sensitivity")
dashboard.wait()
"""


def pytest_generate_tests(metafunc):
    if "opened" in metafunc.fixturenames:
        others = ["notebook", "voila"] if metafunc.definition.get_closest_marker("every_front_end") else []
        metafunc.parametrize("opened", ["lab", *others], indirect=True, scope="module")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with chromium() as browser, Server(tmp_path_factory.mktemp("jupyter"), browser) as server:
        yield server


@pytest.fixture(scope="module")
def opened(server, request):
    with server.open(request.param, *CELLS, height=1400) as tab:
        expect(tab.page.locator(".qw-idle")).to_have_text("17/17 exact")
        yield tab


@pytest.fixture
def tab(opened):
    opened.page.mouse.move(0, 0)
    opened.kernel.run(RESTART)
    expect(opened.page.locator(".qw-dashboard")).to_have_count(1)
    expect(opened.page.get_by_role("button", name="Undo", exact=True)).to_be_disabled()
    expect(opened.page.locator("[role=row][aria-selected=true]")).to_have_count(0)
    expect(opened.page.locator(".qw-sites [data-op]").first).to_have_attribute("data-op", "class_head.hidden")
    expect(opened.page.locator(".qw-sites :is(.qw-edited, [data-state=stale])")).to_have_count(0)
    opened.errors.clear()
    yield opened
    assert not opened.errors
