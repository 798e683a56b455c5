"""The dashboard on a model with 3,000 sites while its sweep runs, in JupyterLab under headless Chromium.

Times are wall-clock, taken in the page from the input event to the frame that shows the answer. The browser, the
server and the kernel share the machine, so other work on it slows them.
The cases `text` and `picture` step through the Samples tab, with 2,048 tokens and with pictures of 1024 pixels a side.
An argument, `table`, `graph`, `text` or `picture`, picks one case.
"""

import os
import statistics
import sys
import tempfile

import torch
from playwright.sync_api import expect
from torch import nn

import qwidget
from tests.browser.jupyter import Server, chromium

BLOCKS = 600  # of five sites each
VOCABULARY = 4096
REPEATS = 10
CLICK_TARGET_MS = 300
OPEN_TARGET_MS = 2000

CELL = """import torch, qwidget
from tests.benchmarks.dashboard import deep_model
torch.manual_seed(0)
analysis = qwidget.analyze(deep_model(), torch.randn(8, 16))
analysis"""

# Resolves to the time from the next event to the frame in which the condition first holds.
STOPWATCH = """([event, condition]) => {
    const holds = new Function("table", `return ${condition}`), table = document.querySelector(".qw-table");
    window.elapsed = new Promise((resolve) => addEventListener(event, ({ timeStamp }) => {
        const look = () => (holds(table) ? resolve(performance.now() - timeStamp) : requestAnimationFrame(look));
        requestAnimationFrame(look);
    }, { capture: true, once: true }));
}"""

SCROLL = """async () => {
    const grid = document.querySelector(".qw-grid"), frames = [];
    for (let last = await new Promise(requestAnimationFrame); frames.length < 200; ) {
        grid.scrollTop += 60;
        const now = await new Promise(requestAnimationFrame);
        frames.push(now - last);
        last = now;
    }
    return frames;
}"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)
        self.down.weight.data /= 10
        self.down.bias.data /= 10

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def deep_model():
    return nn.Sequential(*(Block() for _ in range(BLOCKS))).eval()


def long_texts():
    torch.manual_seed(0)
    blocks = (Block() for _ in range(100))
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), *blocks, nn.Linear(16, VOCABULARY))
    analysis = qwidget.analyze(model, list(torch.randint(VOCABULARY, (REPEATS + 1, 1, 2048))))
    return analysis.widget(tokenizer=[f" word{number}" for number in range(VOCABULARY)])


def large_pictures():
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (nn.Conv2d(3, 3, 3, padding=1), nn.Tanh())]
    return qwidget.analyze(nn.Sequential(*layers), list(torch.rand(REPEATS + 1, 1, 3, 1024, 1024))).widget()


def time_of(page, act, condition, event="click"):
    page.evaluate(STOPWATCH, [event, condition])
    act()
    return page.evaluate("window.elapsed")


def measure_table(page):
    times = {name: [] for name in ("flip", "select", "sort", "filter")}
    rows = page.locator("[role=row][data-op]")
    page.locator(".qw-body").hover(position={"x": 20, "y": 10})
    for place in range(REPEATS):
        op, stub = (rows.nth(place).get_attribute(name) for name in ("data-op", "data-stub"))
        row = f"[data-op='{op}'][data-stub={stub}]"
        flip = f"{row} [data-dtype=qint16]"
        times["flip"].append(
            time_of(page, page.locator(flip).click, f'table.querySelector("{flip}[aria-pressed=true]")')
        )
        inspected = f'document.querySelector(".qw-site-name").textContent.startsWith("{op}{stub} of")'
        times["select"].append(time_of(page, page.locator(f"{row} .qw-cell-name").click, inspected))
    for repeat in range(REPEATS):
        heading = f"[role=columnheader][data-key={('op_name', 'round')[repeat % 2]}]"
        times["sort"].append(time_of(page, page.locator(heading).click, f'table.querySelector("{heading}[aria-sort]")'))
    times["scroll, per frame"] = page.evaluate(SCROLL)
    box = page.locator(".qw-prefix input")
    for repeat in range(REPEATS):
        prefix, count = ("", "3,001") if repeat % 2 else ("1", "555")
        shown = f'table.querySelector(".qw-footer").textContent.startsWith("{count} rows")'
        times["filter"].append(time_of(page, lambda prefix=prefix: box.fill(prefix), shown, "input"))
    return times


def measure_graph(page):
    """The tab can open for the first time only once. Each repeat then works on another block."""
    times = {name: [] for name in ("open the tab", "open or close", "select", "flip", "follow the error")}

    def click(name, selector, shown):
        times[name].append(time_of(page, page.locator(selector).click, f"document.querySelector({shown!r})"))

    click("open the tab", "role=tab[name='Graph']", ".qw-graph .qw-node-op")
    follow = ".qw-graph-bar button:text-is('Follow the error')"
    for repeat in range(REPEATS):
        page.locator(".qw-crumbs button").first.click()
        first = 100 * (repeat // 2)
        block = first + 1 + repeat % 2
        folds = [f"[data-fold='{first} … {first + size - 1}']" for size in (100, 25, 5)]
        for group in (*folds, f"[data-node='{block}']"):
            if page.get_attribute(group, "aria-expanded") == "false":
                click("open or close", group, f"{group}[aria-expanded=true]")
        node = f"[data-node='{block}.add']"
        inspected = f'[...document.querySelectorAll(".qw-site-name")].at(-1).textContent.startsWith("{block}.add")'
        times["select"].append(time_of(page, page.locator(f"{node} .qw-node-name").click, inspected))
        click("flip", f"{node} [data-dtype=qint16]", f"{node} [data-dtype=qint16][aria-pressed=true]")
        click("follow the error", follow, ".qw-graph .qw-dimmed")
        page.click(follow)
    return times


def measure_samples(page):
    """A step is done when another sample is in the page, with its pictures decoded."""
    page.get_by_role("tab", name="Samples").click()
    page.locator(".qw-sample section").first.wait_for(timeout=600_000)
    shown = """document.querySelector(".qw-sample-parts:not([data-seen])")
        && [...document.querySelectorAll(".qw-sample img")].every((image) => image.complete)"""
    times = []
    for _ in range(REPEATS):
        page.locator(".qw-sample-parts").evaluate("node => node.dataset.seen = ''")
        times.append(time_of(page, page.get_by_role("button", name="Next ▶").click, shown))
    return {"next sample": times}


CASES = {"table": measure_table, "graph": measure_graph, "text": measure_samples, "picture": measure_samples}
SAMPLE_CELLS = {
    case: f"from tests.benchmarks.dashboard import {name}\n{name}()"
    for case, name in (("text", "long_texts"), ("picture", "large_pictures"))
}


def report(server, case):
    with server.open("lab", SAMPLE_CELLS.get(case, CELL)) as tab:
        ranked = {"table": "[data-state=measured]", "graph": ":is([data-state=estimate], [data-state=measured])"}
        expect(tab.page.locator(f"[data-key=current]{ranked.get(case, '')}").first).to_be_visible(timeout=600_000)
        times = CASES[case](tab.page)
        print(f"\n{case}: sweep still running at the end: {tab.page.locator('.qw-busy').is_visible()}.")
        if case not in SAMPLE_CELLS:
            print(f"{tab.kernel.value('len(analysis.recipe.edits)')} of {REPEATS} flips reached the recipe.")
    print(f"{'ms':<18}{'median':>8}{'worst':>8}")
    for name, values in times.items():
        print(f"{name:<18}{statistics.median(values):>8.0f}{max(values):>8.0f}")


def main(cases):
    print(f"The table and the graph have {5 * BLOCKS + 1:,} sites. {os.cpu_count()} cores.")
    print(f"A click should show within {CLICK_TARGET_MS} ms, and the Graph tab open within {OPEN_TARGET_MS} ms.")
    with tempfile.TemporaryDirectory() as folder, chromium() as browser, Server(folder, browser) as server:
        for case in cases:
            report(server, case)
    if hasattr(os, "getloadavg"):
        print(f"Load average {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
