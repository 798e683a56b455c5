"""Every test runs in JupyterLab. Those of what a front end does itself also run in Notebook 7 and Voila."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import until
from tests.widgets.screen import HOSTILE_NAME

pytestmark = pytest.mark.browser

ROUNDS, CLIPS = "class_head.hidden", "box_head.mul"
EDITS = "[(edit.op, edit.stub, edit.dtype) for edit in analysis.recipe.edits]"
# anywidget gives a script two seconds to load. This makes them pass at once, as on a very busy machine.
SLOW_PAGE = """const timeout = AbortSignal.timeout.bind(AbortSignal);
AbortSignal.timeout = (ms) => timeout(ms == 2000 ? 0 : ms);"""
# The widget manager's search for a model sleeps through the restore, and wakes with its two seconds gone.
LOSE_THE_RACE = """let manager, skew = 0;
Object.defineProperty(Object.prototype, "_kernelRestoreInProgress", {
    set(value) { Object.defineProperty((manager = this), "_kernelRestoreInProgress", { value, writable: true }); },
});
const [now, later] = [Date.now, setTimeout];
Date.now = () => now() + skew;
window.setTimeout = (wake, ms, ...rest) => {
    if (ms !== 100 || !new Error().stack.includes("get_model")) return later(wake, ms, ...rest);
    const look = () => (manager.restoredStatus ? ((skew += 2000), wake()) : later(look, 10));
    return later(look, 10);
};"""
# The kernel has collected the widgets' states for the new page, and has not sent them yet.
EDIT_DURING_RESTORE = f"""from unittest import mock
from ipywidgets.widgets import widget
def edit_first(states, send=widget._remove_buffers):
    if dashboard.model_id in states:
        analysis.set_dtype({ROUNDS!r}, "qint16", stub="output")
        dashboard.wait()
    return send(states)
late_edit = mock.patch.object(widget, "_remove_buffers", edit_first)
late_edit.start()"""
HOLD_A_SWEEP = """from tests.widgets.screen import Gate
gate = Gate(rows=3)
held = qwidget.demo()
held"""


def row(within, op, stub="output"):
    return within.locator(f"[role=row][data-op='{op}'][data-stub={stub}]")


def dtype_button(within, op, dtype):
    return row(within, op).locator(f"button[data-dtype={dtype}]")


def press(page, name):
    page.locator(".qw-dashboard").get_by_role("button", name=name, exact=True).first.click()


def open_tab(page, name):
    page.locator(".qw-dashboard").get_by_role("tab", name=name).click()


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def point(locator, across=0.5, down=0.5):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def reload(tab):
    tab.command("docmanager:save")
    tab.page.reload()
    tab.wait_for_notebook()


def needs_cells(tab):
    if "/voila/" in tab.page.url:
        pytest.skip("Voila has no cells to run, and starts a new kernel on each load")


@pytest.mark.every_front_end
def test_a_click_flips_the_recipe_and_the_copied_code_repeats_it(tab):
    page, kernel = tab.page, tab.kernel
    expect(page.locator("[role=row][data-op]").first).to_have_attribute("data-op", ROUNDS)
    dtype_button(page, ROUNDS, "qint16").click()
    expect(dtype_button(page, ROUNDS, "qint16")).to_have_attribute("aria-pressed", "true")
    assert kernel.value(EDITS) == [(ROUNDS, "output", "qint16")]
    expect(page.locator(".qw-headline")).to_contain_text(f"{kernel.value('analysis.error().SQNR.tolist()')[0]:.1f} dB")

    expect(page.locator(".qw-copy button")).to_have_attribute("data-copy", re.compile(ROUNDS))
    press(page, "Copy as Python")
    code = until(lambda: page.evaluate("navigator.clipboard.readText()"))
    kernel.run(f"fresh = qwidget.demo(); exec({code!r}, {{'analysis': fresh}})")
    assert kernel.value("fresh.recipe == analysis.recipe")


def test_rows_stay_under_the_pointer_through_rapid_flips_and_undo(tab):
    page, kernel = tab.page, tab.kernel
    ops = [ROUNDS, CLIPS, "box_head.size", "block.add"]
    for place in [point(dtype_button(page, op, "qint16")) for op in ops]:
        page.mouse.click(*place)
    kernel.until(f"len({EDITS}) == 4")
    assert {op for op, _, _ in kernel.value(EDITS)} == set(ops)
    for _ in range(3):
        press(page, "Undo")
    kernel.until(f"{EDITS} == [({ROUNDS!r}, 'output', 'qint16')]")
    expect(dtype_button(page, CLIPS, "qint8")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".qw-pending")).to_have_count(0)
    expect(page.locator(".qw-headline")).to_contain_text(f"{kernel.value('analysis.error().SQNR.tolist()')[0]:.1f} dB")
    expect(page.locator("[role=row][data-op]").first).to_have_attribute("data-op", CLIPS)


def test_filters_charts_and_the_table_share_one_selection(tab):
    page, kernel = tab.page, tab.kernel
    trend = page.locator(".qw-charts .qw-figure .plotarea_events").first
    page.locator(".qw-worst").get_by_text(CLIPS).click()
    expect(row(page, CLIPS)).to_have_attribute("aria-selected", "true")
    expect(page.locator(".qw-site-name")).to_contain_text(CLIPS)

    page.locator(".qw-prefix input").fill("block.")
    expect(page.locator("[role=row][data-op]")).to_have_count(5)
    drag(page, point(trend, 0.3), point(trend, 0.999))
    expect(page.locator(".qw-bulk")).to_contain_text("3 selected")
    assert {op for op, _ in kernel.value("dashboard.selected")} == {"block.conv2", "block.add"}
    page.locator(".qw-bulk").get_by_text("f16", exact=True).click()
    kernel.until(f"len({EDITS}) == 3")
    row(page, "block.add").get_by_text("block.add").click()
    expect(page.locator(".qw-charts .selection").first).to_be_hidden()
    page.keyboard.press("Escape")
    kernel.until("dashboard.selected == []")
    drag(page, point(trend, 0.3), point(trend, 0.999))
    expect(page.locator(".qw-bulk")).to_contain_text("3 selected")
    page.keyboard.press("Escape")
    kernel.until("dashboard.selected == []")


def test_a_double_click_on_a_fix_is_one_edit(tab):
    page, kernel = tab.page, tab.kernel
    fix = page.locator(".qw-cause .qw-primary")
    expect(fix).to_have_text("Apply fix")
    fix.hover()
    page.mouse.down()
    page.mouse.up()
    kernel.until(f"bool({EDITS})")
    kernel.run("dashboard.wait()")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    row(page, CLIPS).get_by_text(CLIPS).click()
    kernel.until("bool(dashboard.selected)")
    assert kernel.value("analysis._history.position") == 1


def test_ctrl_s_saves_from_the_table(tab):
    needs_cells(tab)
    before = tab.file.stat().st_mtime_ns
    row(tab.page, CLIPS).get_by_text(CLIPS).click()
    tab.page.keyboard.press("Control+s")
    until(lambda: tab.file.stat().st_mtime_ns != before, "the notebook to be saved")


@pytest.mark.every_front_end
def test_the_first_screen_holds_the_headline_the_table_and_the_inspector(tab):
    page, size = tab.page, tab.page.viewport_size
    page.set_viewport_size({"width": 1280, "height": 720})
    try:
        page.locator(".qw-dashboard").evaluate("(root) => root.scrollIntoView()")
        for part in (".qw-grade", ".qw-headline", ".qw-cause", ".qw-sites [data-op]", ".qw-plot", ".qw-facts"):
            expect(page.locator(part).first).to_be_in_viewport(ratio=0.9)
    finally:
        page.set_viewport_size(size)


def test_everything_in_a_row_works_from_the_keyboard(tab):
    page, kernel = tab.page, tab.kernel
    page.get_by_role("grid").first.focus()
    for key in ("Home", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    kernel.until(f"{EDITS} == [({CLIPS!r}, 'output', 'qint16')]")
    assert kernel.value("dashboard.selected") == [(CLIPS, "output")]
    expect(page.locator(".qw-site-name")).to_contain_text(CLIPS)
    page.get_by_role("slider", name="high end").focus()
    page.keyboard.press("ArrowRight")
    kernel.until("analysis.recipe.edits[0].range is not None")
    page.locator(".qw-dashboard").get_by_role("button", name="Reset").press("Enter")
    kernel.until(f"not {EDITS}")


def test_dragging_the_range_cures_clipping(tab):
    page, kernel = tab.page, tab.kernel
    row(page, CLIPS).get_by_text(CLIPS).click()
    expect(page.locator(".qw-facts")).to_contain_text("3.9% clipped")
    drag(page, point(page.get_by_role("slider", name="high end")), point(page.locator(".qw-plot"), 0.99))
    expect(page.locator(".qw-facts")).to_contain_text("0.0% clipped")
    assert kernel.value("analysis.error().SQNR['boxes'].item()") > 25


def test_the_inspector_keeps_its_site_until_the_pointer_leaves(tab):
    page, kernel = tab.page, tab.kernel
    expect(page.locator(".qw-site-name")).to_contain_text(ROUNDS)
    page.locator(".qw-facts").hover()
    kernel.until("dashboard._session._held is not None")
    kernel.run(f"analysis.set_dtype({ROUNDS!r}, 'qint16', stub='output'); dashboard.wait()")
    expect(page.locator(".qw-each-dtype [aria-current]")).to_contain_text("int16")
    page.mouse.move(0, 0)
    expect(page.locator(".qw-site-name")).to_contain_text(CLIPS)
    page.locator(".qw-inspector").get_by_label("Observer").select_option(label="mse")
    kernel.until(f"[edit.op for edit in analysis.recipe.edits if edit.observer] == [{CLIPS!r}]")


def test_a_point_on_the_tuning_curve_is_applied_and_history_takes_it_back(tab):
    page, kernel = tab.page, tab.kernel
    open_tab(page, "Tune")
    press(page, "Tune")
    expect(page.locator(".qw-verdict")).to_contain_text("Target met")
    dots, steps = page.locator(".qw-tuning .dot"), kernel.value("len(dashboard._session.results.tuning.tuner.steps)")
    expect(dots).to_have_count(steps + 1)  # and the ring on the current one
    dots.last.click()
    kernel.until(f"bool({EDITS})")
    open_tab(page, "History")
    press(page, "Start")
    kernel.until(f"not {EDITS}")


def test_two_views_of_one_analysis_agree(tab):
    page, kernel = tab.page, tab.kernel
    kernel.run("slot.children = [dashboard, analysis.widget(prefixes='class_head')]")
    views = page.locator(".qw-dashboard")
    dtype_button(views.nth(2), ROUNDS, "qint4").click()
    for number in range(3):
        expect(dtype_button(views.nth(number), ROUNDS, "qint4")).to_have_attribute("aria-pressed", "true")


def test_a_failure_in_the_worker_shows_until_a_rerun_succeeds(tab):
    page, kernel = tab.page, tab.kernel
    kernel.run("from unittest import mock\nbroken = mock.patch('qwidget.reports.error.whole_model', lambda *_: 1 / 0)")
    kernel.run("broken.start()")
    try:
        dtype_button(page, ROUNDS, "fp16").click()
        expect(page.locator(".qw-notice").get_by_role("alert")).to_contain_text("ZeroDivisionError")
    finally:
        kernel.run("dashboard.wait(); broken.stop()")
    press(page, "Re-run")
    expect(page.locator(".qw-notice")).to_be_hidden()
    expect(page.locator(".qw-headline .qw-better")).to_be_visible()


def test_names_stay_text(tab):
    page, kernel = tab.page, tab.kernel
    kernel.run("from tests.widgets.screen import HOSTILE_NAME, hostile_analysis")
    kernel.run("slot.children = [hostile_analysis().widget(selected=HOSTILE_NAME)]")
    view = page.locator(".qw-dashboard").nth(1)
    expect(view.locator(".qw-site-name b")).to_have_text(HOSTILE_NAME)
    expect(view.get_by_role("grid").get_by_text(HOSTILE_NAME).first).to_be_visible()
    expect(view.locator("img, mjx-container")).to_have_count(0)


def test_nothing_overflows_a_900_px_window(tab):
    page, size = tab.page, tab.page.viewport_size
    page.set_viewport_size({"width": 900, "height": size["height"]})
    fits = """() => {
        const root = document.querySelector(".qw-dashboard"), edge = root.getBoundingClientRect().right;
        const parts = root.querySelectorAll(".qw-figure, .qw-table, .qw-inspector, .jupyter-button, select, input");
        return edge <= 900 && [...parts].every((part) => part.getBoundingClientRect().right <= edge);
    }"""
    try:
        for name in ("Per layer", "Advice", "Sensitivity"):
            open_tab(page, name)
            page.wait_for_function(fits)
        dtype_button(page, ROUNDS, "qint16").click()
        tab.kernel.until(f"bool({EDITS})")
    finally:
        page.set_viewport_size(size)


def test_the_colours_follow_the_dark_theme(tab):
    page = tab.page
    is_dark = """() => {
        const red = (selector, property) => {
            const canvas = document.createElement("canvas").getContext("2d");
            canvas.fillStyle = getComputedStyle(document.querySelector(selector))[property];
            canvas.fillRect(0, 0, 1, 1);
            return canvas.getImageData(0, 0, 1, 1).data[0];
        };
        const text = [red(".qw-cell-name", "color"), red(".qw-figure .label", "fill")];
        return red(".qw-row", "backgroundColor") < 80 && Math.min(...text) > 150;
    }"""
    page.locator(".qw-figure .label").first.wait_for()
    assert not page.evaluate(is_dark)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(is_dark)
    page.emulate_media(color_scheme="light")
    page.wait_for_function(f"!({is_dark})()")


def test_a_reload_in_mid_sweep_loses_nothing_and_a_rerun_cell_stops_the_sweep(tab):
    needs_cells(tab)
    page, kernel = tab.page, tab.kernel
    view = page.locator(".qw-dashboard").nth(1)
    tab.run_cell(1, HOLD_A_SWEEP)
    try:
        expect(view.locator(".qw-progress")).to_contain_text("3/17 exact")
        page.add_init_script(SLOW_PAGE)
        reload(tab)
        expect(view.locator(".qw-progress")).to_contain_text("3/17 exact")
        expect(view.locator("[data-key=current][data-state=estimate]").first).to_be_visible()
        dtype_button(view, ROUNDS, "qint16").click()
        expect(view.locator(".qw-headline .qw-change").first).to_be_visible()

        workers = "sum(thread.name == 'qwidget-worker' for thread in __import__('threading').enumerate())"
        assert kernel.value(workers) == 1
        tab.run_cell(1, "slot")
        kernel.until(f"{workers} == 0")
    finally:
        kernel.run("gate.open()")


@pytest.mark.every_front_end
def test_a_dashboard_that_jupyter_gave_up_on_comes_back_with_the_updates_that_it_missed(tab):
    needs_cells(tab)
    page, kernel = tab.page, tab.kernel
    page.add_init_script(LOSE_THE_RACE)
    kernel.run(EDIT_DURING_RESTORE)
    try:
        with page.expect_console_message(lambda message: "widget model not found" in message.text):
            reload(tab)
        expect(page.locator(".qw-dashboard")).to_have_count(1)
    finally:
        kernel.run("late_edit.stop()")
    expect(dtype_button(page, ROUNDS, "qint16")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".qw-headline")).to_contain_text(f"{kernel.value('analysis.error().SQNR.tolist()')[0]:.1f} dB")
    press(page, "Undo")
    kernel.until(f"not {EDITS}")
    expect(page.get_by_text("model not found")).to_have_count(0)


def test_a_saved_notebook_shows_the_summary_and_top_rows_without_a_kernel(tab):
    needs_cells(tab)
    page = tab.page
    snapshot = page.locator(".qw-snapshot").first
    expect(snapshot.locator("tbody tr").first).to_contain_text(ROUNDS)
    expect(snapshot).to_be_hidden()
    tab.command("docmanager:save")
    outputs = json.loads(tab.file.read_text())["cells"][0]["outputs"]
    (saved,) = ("".join(output["data"]["text/html"]) for output in outputs if "text/html" in output["data"])
    reader = page.context.new_page()
    reader.set_content(saved)
    expect(reader.get_by_text("logits · SQNR 10.7 dB")).to_be_visible()
    expect(reader.get_by_role("row").nth(2)).to_contain_text(CLIPS)
    reader.close()
