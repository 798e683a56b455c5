"""The key-value cache in the dashboard, the report and the command line."""

import sys

import pytest
import torch

import qwidget
from qwidget import Backend, cli
from qwidget.reports.flow import structure
from tests.sites.test_cache import Attends

KEYS = "k_cache", "output"


def subject():
    torch.manual_seed(0)
    return Attends(), torch.randn(2, 5, 8)


@pytest.fixture
def analysis():
    return qwidget.analyze(*subject(), backend=Backend.preset("w4a16", kv_cache="qint4"))


def test_a_cache_site_has_its_own_buttons_scales_and_cost(analysis, screen):
    assert screen.buttons(*KEYS) == ["4", "8", "f8", "f16", "f32"]
    assert "cache per token 8 B" in screen.text("qw-headline")
    screen.flip(*KEYS, "fp8")
    assert "cache per token 12 B" in screen.text("qw-headline")
    screen.dashboard.selected = KEYS
    screen.dashboard.wait()
    assert list(screen.options("dynamic")) == ["no", "token"]
    screen.choose("group_size", 16)
    assert analysis.sites().set_index("op_name").granularity["k_cache"] == "group"
    screen.control("Type").value = ("kv_cache",)
    assert set(screen.table().index) == {KEYS, ("v_cache", "output")}
    ops = structure(analysis._study.description, analysis._study.layout, [])["ops"]
    assert {op["label"] for op in ops if "label" in op} == {"k_cache", "v_cache"}


def test_the_tune_tab_spends_cache_bytes(analysis, screen):
    screen.open("Tune")
    screen.control("Cost").value, screen.control("Tune to").value = "cache_bytes", "budget"
    screen.part("qw-budget").value = 50
    screen.control("Tune").click()
    screen.dashboard.wait()
    screen.click("qw-verdict", "Apply")
    assert analysis.cost()["cache_bytes"] == 12


def test_the_command_line_adds_the_cache_to_a_backend_and_the_code_makes_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    options = ["--backend", "w4a16", "--kv-cache", "fp8", "-o", f"{tmp_path}/r.html", "--save", f"{tmp_path}/saved"]
    assert cli.main(["report", f"{__name__}:subject", *options]) == 0
    assert "cache per token" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "Backend.preset('w4a16', kv_cache='fp8')" in qwidget.load(tmp_path / "saved").recipe.to_python()
