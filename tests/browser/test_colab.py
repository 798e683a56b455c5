"""The dashboard on the versions that Colab ships, in a front end of their generation."""

import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from playwright.sync_api import expect

from tests.browser.classic import PYTHON, ClassicServer
from tests.browser.jupyter import REPOSITORY, chromium

LINES = (REPOSITORY / "requirements-colab.txt").read_text().splitlines()
VERSIONS = dict(line.split("==") for line in LINES if not line.startswith("#"))

# The sweep waits at its first row until the file `go` exists, so the test sees the page while the cell runs.
CELL = """import os, time, qwidget
from qwidget.reports.sweep import Sweep
def held(*arguments, measure=Sweep.measure):
    while not os.path.exists("go"):
        time.sleep(0.05)
    yield from measure(*arguments)
Sweep.measure = held
analysis = qwidget.demo()
dashboard = analysis.widget(background=False)
dashboard"""


def test_installing_on_colab_upgrades_none_of_its_widget_libraries():
    wanted = map(Requirement, tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"])
    admitted = {each.name for each in wanted if each.name in VERSIONS and VERSIONS[each.name] in each.specifier}
    assert admitted == {"anywidget", "bqplot", "ipywidgets", "traitlets"}


@pytest.mark.skipif(not PYTHON.exists(), reason="Run `make colab` first.")
def test_python_exits_quietly_with_a_dashboard_open():
    code = "import qwidget, torch; d = qwidget.analyze(torch.nn.ReLU(), torch.ones(2)).widget(); d.wait()"
    done = subprocess.run([PYTHON, "-c", code], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    assert "Exception ignored" not in done.stderr


@pytest.mark.browser
@pytest.mark.skipif(not PYTHON.exists(), reason="Run `make colab` first.")
def test_it_appears_first_fills_in_and_works(tmp_path):
    with (
        chromium() as browser,
        ClassicServer(tmp_path, browser) as server,
        server.open("notebook", CELL, height=1400) as tab,
    ):
        page, kernel = tab.page, tab.kernel
        expect(page.locator(".qw-headline")).to_contain_text("10.7 dB")
        expect(page.locator(".qw-busy")).to_be_visible()
        expect(page.locator(".input_prompt").first).to_contain_text("*")
        (tab.file.parent / "go").touch()
        expect(page.locator(".qw-idle")).to_have_text("17/17 exact")
        kernel.run("import importlib.metadata, threading")
        assert kernel.value(f"{{name: importlib.metadata.version(name) for name in {list(VERSIONS)}}}") == VERSIONS
        assert not kernel.value("[each for each in threading.enumerate() if 'qwidget' in each.name]")

        first = page.locator(".qw-sites [data-op]").first
        expect(first).to_have_attribute("data-op", "class_head.hidden")
        first.locator("[data-dtype=qint16]").click()
        expect(page.locator(".qw-headline")).not_to_contain_text("10.7 dB")
        expect(page.locator(".qw-headline")).to_contain_text(kernel.value("f'{analysis.error().SQNR.logits:.1f} dB'"))
        page.fill(".qw-prefix input", "block.")
        expect(page.locator(".qw-sites [data-op]")).to_have_count(5)

        def open_tab(title):
            page.locator(".lm-TabBar-tab", has_text=title).click()

        open_tab("Graph")
        page.click('[data-node="block.conv1"] .qw-node-name')
        expect(page.locator(".qw-inspector:visible")).to_contain_text("block.conv1")
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator(".qw-inspector:visible")).to_contain_text("block.conv2")
        open_tab("Per layer")
        expect(page.locator(".qw-layers [data-op]")).to_have_count(3)
        expect(page.locator(".qw-trends .curve path.line:visible")).to_have_count(6)  # with and without the edit
        open_tab("History")
        expect(page.locator(".qw-history .qw-list")).to_contain_text("class_head.hidden")
        page.get_by_role("button", name="Undo", exact=True).click()
        expect(page.locator(".qw-headline")).to_contain_text("10.7 dB")
        for title in ("Advice", "Tune"):
            open_tab(title)
            kernel.until(f"dashboard._session.view.tab == {title!r}")
        expect(page.locator(".qw-notice")).to_have_text("")
        assert not tab.errors
