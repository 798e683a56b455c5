"""The Graph tab in JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

CELL = "import qwidget\nanalysis = qwidget.demo()\ndashboard = analysis.widget()\ndashboard"
PLACES = "nodes => nodes.map(node => [node.dataset.node, node.style.left, node.style.top, node.isMarked ?? false])"


def test_the_graph_by_mouse_and_by_keyboard(server):
    with server.open("lab", CELL, height=1400) as tab:
        page, kernel, keys, console = tab.page, tab.kernel, tab.page.keyboard, []
        nodes = page.locator(".qw-graph [data-node]")

        def node(name):
            return page.locator(f'.qw-graph [data-node="{name}"]')

        expect(page.locator(".qw-idle")).to_be_visible()
        page.on("console", lambda message: message.type == "error" and console.append(message.text))
        page.get_by_role("tab", name="Graph").click()
        expect(node("class_head.hidden")).to_be_visible()
        expect(node("box_head")).to_have_attribute("aria-expanded", "false")
        expect(node("box_head")).to_contain_text("at mul")

        kernel.run("dashboard.selected = 'block.conv2'")
        expect(node("block.conv2")).to_have_attribute("aria-selected", "true")
        expect(node("block.conv2")).to_be_in_viewport()
        expect(page.locator(".qw-crumbs button")).to_have_text(["TinyDetector", "block"])

        nodes.evaluate_all("nodes => nodes.forEach(node => node.isMarked = true)")
        before = nodes.evaluate_all(PLACES)
        node("block.conv2").locator("[data-dtype=qint16]").click()
        expect(node("block.conv2").locator("[data-dtype=qint16]")).to_have_attribute("aria-pressed", "true")
        assert kernel.value("set(analysis.sites().query('dtype == \"qint16\"').op_name)") == {"block.conv2"}
        kernel.run("dashboard.wait()")
        expect(page.locator(".qw-graph [data-state=stale]")).to_have_count(0)
        assert nodes.evaluate_all(PLACES) == before

        node("box_head").click()
        expect(page.locator(".qw-inspector:visible")).to_contain_text("box_head.mul")
        node("box_head").locator("[data-dtype=fp32]").click()
        kernel.until("list(analysis.sites().query('dtype == \"fp32\"').op_name.str[:8]) == ['box_head'] * 3")
        page.get_by_role("button", name="Follow the error").click()
        expect(page.locator(".qw-node:not(.qw-dimmed) .qw-node-name")).to_have_text(
            ["box_head", "size", "mul", "boxes"]
        )

        node("class_head").click()  # a module is selected while an error is followed, too
        kernel.until("{name.partition('.')[0] for name, _ in dashboard.selected} == {'class_head'}")
        node("class_head").locator(".qw-node-twist").click()

        node("box_head").focus()
        for key in ("f", "ArrowLeft", "Home", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
            keys.press(key)
        expect(node("box_head")).to_have_attribute("aria-expanded", "false")
        kernel.until("{name for name, _ in dashboard.selected} == {'stem.0'}")
        keys.press("Tab")
        keys.press("Enter")
        expect(node("stem.0").locator("[data-dtype]").first).to_have_attribute("aria-pressed", "true")

        keys.press("0")
        fitted = node("stem.0").bounding_box()
        keys.press("+")
        zoomed = node("stem.0").bounding_box()
        keys.press("Shift+ArrowDown")
        assert zoomed["width"] == pytest.approx(1.25 * fitted["width"], 0.01)
        assert node("stem.0").bounding_box()["y"] == pytest.approx(zoomed["y"] - 80, abs=1)
        keys.press("0")
        page.mouse.move(fitted["x"] + 20, fitted["y"] + 5)
        page.mouse.down()
        page.mouse.move(fitted["x"] + 50, fitted["y"] + 45, steps=2)
        page.mouse.up()
        assert node("stem.0").bounding_box()["y"] == pytest.approx(fitted["y"] + 40, abs=2)

        page.get_by_label("Colour").select_option("gain")
        expect(node("class_head.hidden").locator(".qw-node-value")).to_contain_text("+")
        page.locator(".qw-crumbs button").first.click()
        expect(page.locator(".qw-graph [aria-expanded=true]")).to_have_count(0)
        assert not console
        assert not tab.errors
