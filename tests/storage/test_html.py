import json
import math
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from qwidget import QwidgetError
from qwidget.storage.html import charts
from tests.browser.jupyter import chromium

SAMPLES = Path(__file__).parents[1] / "samples"
HOSTILE = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>\"'",
    "<!--<script>{{ 7 * 7 }}&amp;",
    "</title></text></svg></pre><h1>, ${1}\\ 层",
    "__proto__",
]


class Hostile(nn.Module):
    def __init__(self):
        super().__init__()
        for name in HOSTILE:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        return {name: (x := layer(x)) for name, layer in self.named_children()}


Hostile.__name__ = HOSTILE[3]


def embedded(path):
    found = re.search(r'<script type="application/json" id="qwidget-data">(.*?)</script>', path.read_text("utf-8"))
    return json.loads(found[1], parse_constant=pytest.fail)


def table_of(data, name):
    return pd.DataFrame(data["tables"][name]["cells"])


@pytest.fixture(scope="module")
def report(analyze_small, tmp_path_factory):
    analysis = analyze_small(calibration=torch.linspace(-0.2, 0.2, 64).view(4, 2, 8))
    analysis.set_dtype("first", "qint16")
    path = tmp_path_factory.mktemp("html") / "report.html"
    analysis.to_html(path)
    return analysis, path


def test_it_holds_the_numbers_of_the_tables(report):
    analysis, path = report
    for name, expected in (("sensitivity", analysis.sensitivity()), ("layers", analysis.compare_per_layer())):
        found = table_of(embedded(path), name)
        assert list(found.op_name) == list(expected.op_name)
        for column in expected.select_dtypes(float).dropna(axis=1, how="all"):
            assert list(found[column].astype(float)) == pytest.approx(list(expected[column]), 1e-8, nan_ok=True)


@pytest.mark.parametrize("version", [1, 2])
def test_its_data_keeps_all_that_each_version_had(report, version):
    old, new = json.loads((SAMPLES / f"report-v{version}.json").read_text()), embedded(report[1])
    assert (old["version"], new["version"]) == (version, 2)
    assert [new[key] for key in ("format", "outputs")] == [old[key] for key in ("format", "outputs")]
    assert set(old) <= set(new)
    assert set(old.get("graph", ())) <= set(new["graph"])
    for name in old["tables"]:
        assert set(table_of(old, name)) <= set(table_of(new, name))


def test_its_graph_holds_the_same_numbers(report):
    analysis, graph = report[0], embedded(report[1])["graph"]
    sites = [(site["name"], site["stub"]) for site in graph["structure"]["sites"]]
    sweep = analysis.sensitivity(variants="restored").set_index(["output", "op_name", "fake_stub_type"])
    whole = analysis.error().SQNR
    for output, own, gain in zip(graph["outputs"], graph["own"], graph["gain"], strict=True):
        assert list(map(float, own)) == pytest.approx(list(sweep.current_SQNR[output][sites]), 1e-8)
        assert gain == pytest.approx(list(sweep.restored_SQNR[output][sites] - whole[output]), abs=1e-6)
    assert graph["accumulated"] == pytest.approx([*analysis.compare_per_layer().SQNR, *whole], 1e-8)
    assert graph["recipe"]["dtypes"] == list(analysis.sites().dtype)


def test_under_kl_the_figures_the_table_the_bars_and_the_graph_show_kl(analyze_small, tmp_path):
    analysis, path = analyze_small(objective="KL"), tmp_path / "report.html"
    analysis.to_html(path)
    page, data, sweep = path.read_text("utf-8"), embedded(path), analysis.sensitivity()
    assert f"<dt>KL</dt><dd>{analysis.error().KL['logits']:.3g}<" in page
    assert f">KL {sweep.current_KL[0]:.2g}</text>" in page
    assert data["tables"]["sensitivity"]["sort"] == {"key": "current_KL", "descending": True}
    table = table_of(data, "sensitivity").dropna(subset="current_KL")
    assert list(table.current_KL) == pytest.approx(list(sweep.current_KL), 1e-8)
    assert max(max(own) for own in data["graph"]["kl"]["own"]) == pytest.approx(sweep.current_KL.max(), 1e-8)


def test_without_the_model_it_shows_what_was_saved(analyze_small, tmp_path):
    analysis = analyze_small()
    analysis.save(tmp_path / "a")
    qwidget.load(tmp_path / "a").to_html(tmp_path / "a.html")
    assert list(embedded(tmp_path / "a.html")["tables"]) == ["layers"]
    assert "has no advice: the analysis was saved without any." in (tmp_path / "a.html").read_text("utf-8")

    analysis.sensitivity(prefixes="conv")
    analysis.save(tmp_path / "a")
    opened = qwidget.load(tmp_path / "a")
    opened.to_html(tmp_path / "a.html")
    assert "Only 2 of the 10 sites" in (tmp_path / "a.html").read_text("utf-8")
    assert set(table_of(embedded(tmp_path / "a.html"), "sensitivity").op_name) == {"conv"}


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (lambda model, x: x * 0, {}),
        (lambda model, x: (x.log(), x.argmax()), {}),
        (lambda model, x: x.tanh(), {"backend": "weight_only"}),
        (lambda model, x: x[x > 0.001], {}),  # quantized, it selects fewer
        (lambda model, x: x[x > 0.001] + torch.ones(2), {}),  # and then fails
    ],
)
def test_degenerate_results_are_written_and_saved(forward, options, tmp_path):
    analysis = qwidget.analyze(nn.Identity(), torch.tensor([0.0, 0.002, 5.0]), forward=forward, **options)
    analysis.to_html(tmp_path / "a.html")
    analysis.save(tmp_path / "a")
    assert qwidget.load(tmp_path / "a").summary() == analysis.summary()
    drawings = "".join(re.findall(r"(?s)<svg.*?</svg>", (tmp_path / "a.html").read_text("utf-8")))
    assert not re.search(r'="[^"]*(nan|inf)', drawings)


def test_a_failure_leaves_the_old_report(report, tmp_path, monkeypatch):
    (tmp_path / "a.html").write_text("old")
    with pytest.raises(QwidgetError, match="Unknown method"):
        report[0].to_html(tmp_path / "a.html", method="quick")
    with pytest.raises(QwidgetError, match="Could not write"):
        report[0].to_html(tmp_path / "absent" / "a.html")
    monkeypatch.setattr(charts, "trend", None)
    with pytest.raises(TypeError):
        report[0].to_html(tmp_path / "a.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_bars_and_lines_are_drawn_to_scale():
    sweep = {"current_SQNR": [-math.inf, 20, 40, math.inf], "clip_SQNR": [math.nan, 20, math.inf, math.inf]}
    sweep |= {"op_name": list("abcd"), "round_SQNR": [math.nan, 20, 40, math.inf]}
    bars = charts.worst_bars(pd.DataFrame(sweep).assign(fake_stub_type="output", exact=True))
    assert [(bar.length, bar.clipping) for bar in bars] == [(1, None), (1, 0.5), (pytest.approx(0.1), 0)]

    trend = charts.trend("L1", pd.DataFrame({"op_name": list("abcd"), "L1": [0.01, 0, 0.1, 1]}), None)
    heights = {label: height for height, label in trend.ticks}
    assert [y for _, y, _ in trend.points] == pytest.approx([heights["0.01"], heights["0.1"], heights["1"]])
    assert re.findall("[ML]", trend.now) == ["M", "M", "L"]


def test_a_long_name_keeps_the_numbers_of_its_blocks():
    names = [
        "encoder.layer.11.attention.output.LayerNorm.sub",
        "encoder.stages.2.layers.1.layer.0.convolution",
        "x" * 40,
    ]
    sweep = pd.DataFrame({"op_name": names}).assign(current_SQNR=9.0, clip_SQNR=9.0, round_SQNR=9.0)
    labels = [bar.label for bar in charts.worst_bars(sweep.assign(fake_stub_type="output", exact=True))]
    assert labels == ["11…output.LayerNorm.sub", "…2.layers.1.layer.0.convolution", "…" + "x" * 31]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a file offline, and fails if it asks for anything else, shows a dialog or throws."""
    context, trouble = browser.new_context(offline=True, viewport={"width": 900, "height": 900}), []

    def visit(path):
        page = context.new_page()
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: trouble.append(error.message))
        page.goto(path.as_uri())
        return page

    yield visit
    context.close()
    assert not trouble


def column(page, table, key):
    """The texts of a column, from top to bottom."""
    script = """rows => rows.sort((a, b) => a.ariaRowIndex - b.ariaRowIndex)
        .map(row => row.querySelector('[data-key="KEY"]').textContent)"""
    return page.locator(f"#{table} [data-op]").evaluate_all(script.replace("KEY", key))


@pytest.mark.browser
def test_it_sorts_and_filters_offline(report, visit):
    analysis, page = report[0], visit(report[1])
    sweep, layers = analysis.sensitivity(), analysis.compare_per_layer()
    assert f"{analysis.error().SQNR['logits']:.1f} dB" in page.inner_text("#summary")
    assert analysis.advice().message[0] in page.inner_text("#advice")
    assert (page.locator("#trends svg").count(), page.locator("#worst svg").count()) == (4, 2)
    assert column(page, "sensitivity", "current_SQNR") == [
        f"{x:.1f}".replace("inf", "∞") for x in sorted(sweep.current_SQNR)
    ]

    page.click("#layers [role=columnheader][data-key=L1]")
    assert column(page, "layers", "op_name") == list(layers.sort_values("L1", ascending=False).op_name)
    page.select_option("[name=output]", label="gate")
    assert column(page, "sensitivity", "output") == ["gate"] * 10
    page.fill(".qw-prefix input", "co, s")
    assert set(column(page, "sensitivity", "op_name")) == {"conv", "second", "sigmoid"}
    page.select_option("[name=type]", "relu")  # which is fused into the conv
    assert column(page, "sensitivity", "op_name") == list(analysis.sensitivity(["co", "s"], "relu", "gate").op_name)
    assert column(page, "layers", "op_name") == ["conv"]

    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    colour = "getComputedStyle(document.querySelector('[data-op]')).color"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert (light, page.evaluate(colour)) == ("rgb(0, 0, 0)", "rgb(255, 255, 255)")


@pytest.mark.browser
def test_a_version_1_file_shows_its_graph_which_shares_selection_and_filters(visit, tmp_path):
    opened = qwidget.load(SAMPLES / "analysis-v1.qwidget")
    opened.to_html(tmp_path / "a.html")
    page, layers = visit(tmp_path / "a.html"), opened.compare_per_layer().set_index("op_name")
    assert (
        page.locator(".qw-edge[data-from=conv] title")
        .first.text_content()
        .startswith(f"SQNR {layers.SQNR['conv']:.1f} dB after conv")
    )
    page.click("[data-node=conv]")
    assert {row.get_attribute("data-op") for row in page.locator("[role=row][aria-selected=true]").all()} == {"conv"}
    assert page.locator(".qw-graph [data-dtype]").count() == 0
    page.click("#layers [data-op=second]")
    assert page.get_attribute(".qw-node[aria-selected=true]", "data-node") == "second"
    page.fill(".qw-prefix input", "co")
    assert page.locator("[data-node]:not(.qw-filtered-out) .qw-node-name").all_text_contents() == ["conv"]


@pytest.mark.browser
def test_names_stay_text(visit, tmp_path):
    torch.manual_seed(0)
    data = torch.randn(8, 4)
    analysis = qwidget.analyze(Hostile(), data, calibration=data / 8, backend=qwidget.Backend(HOSTILE[0]))
    analysis.set_dtype(HOSTILE, "qint4", stub="weight")
    analysis.to_html(tmp_path / "a.html", method="estimate")
    page = visit(tmp_path / "a.html")
    assert (page.locator("script").count(), page.locator("img").count()) == (3, 0)
    assert page.locator("h1").all_text_contents() == [HOSTILE[3]]
    assert page.locator("#summary bdi").all_text_contents() == [HOSTILE[0], *HOSTILE]  # the verdict names one
    assert page.text_content("#recipe pre").splitlines()[1:] == analysis.recipe.to_python().splitlines()[1:]
    assert page.locator("#advice article").count() == len(analysis.advice()) > 0
    assert column(page, "layers", "op_name") == ["input.x", *HOSTILE]
    nodes = page.locator(".qw-graph [data-node]")
    assert nodes.evaluate_all("nodes => nodes.map(node => node.dataset.node)") == ["input.x", *HOSTILE]
    assert page.locator(".qw-node-name").all_text_contents() == ["input.x", *HOSTILE, *HOSTILE]
    for name in HOSTILE:
        page.fill(".qw-prefix input", name)
        page.select_option("[name=output]", label=name)
        assert column(page, "sensitivity", "op_name") == column(page, "sensitivity", "output") == [name] * 2
