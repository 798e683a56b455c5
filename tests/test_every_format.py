"""One recipe that holds every kind of format, through each way in and out."""

import concurrent.futures
import json
import multiprocessing
import re
import sys

import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from qwidget import cli, compat

CHOICES = [
    {"stub": "weight", "dtype": "mxfp8"},
    {"stub": "weight", "dtype": "mxfp4"},
    {"stub": "weight", "dtype": "nvfp4"},
    {"stub": "weight", "dtype": "nf4"},
    {"stub": "weight", "dtype": "quint3", "group_size": 16, "symmetric": False},
    {"stub": "input", "dtype": "mxfp4"},
    {"stub": "input", "dtype": "nvfp4"},
    {"stub": "input", "dtype": "quint8", "dynamic": "tensor", "symmetric": False},
    {"stub": "input", "dtype": "fp8"},
]


def subject():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(40, 40, bias=False) for _ in CHOICES)), torch.randn(6, 3, 40)


def analysed(backend="w8a8", **options):
    analysis = qwidget.analyze(*subject(), backend=backend, **options)
    for index, choices in enumerate(CHOICES):
        if backend != "w4a16" or choices["stub"] == "weight":
            analysis.configure(str(index), **choices)
    return analysis


@pytest.mark.parametrize("backend", ["w8a8", "w4a16"])
def test_the_command_line_and_its_report(backend, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    analysis = analysed(backend)
    analysis.recipe.save("recipe.json")
    line = f"report {__name__}:subject --backend {backend} --recipe recipe.json --save saved --fail-under SQNR=0"
    assert cli.main(line.split()) == cli.OK
    assert f"measured {analysis.error().SQNR.iloc[0]:.6g}" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'<script[^>]*id="qwidget-data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])
    cells, sweep = data["tables"]["sensitivity"]["cells"], analysis.sensitivity(variants=[])
    assert sorted(cells["dtype"]) == sorted(sweep["dtype"])
    assert sorted(cells["current_SQNR"]) == pytest.approx(sorted(sweep.current_SQNR))
    assert "group_size=16" in page
    pd.testing.assert_frame_equal(qwidget.load("saved").sites(), analysis.sites())


def test_ppqs_reports():
    analysis, (model, x) = analysed(), subject()

    def snr(quantized):
        exact = model(x).flatten(1)
        return pytest.approx(
            ((exact - quantized(x).flatten(1)).square().sum(1) / exact.square().sum(1)).mean().item(), rel=0.01
        )

    assert compat.graphwise_error_analyse(analysis, x, verbose=False)["8"] == snr(analysis.quantized_model())
    for name, error in compat.layerwise_error_analyse(analysis, x, verbose=False).items():
        analysis.set_dtype([str(other) for other in range(len(CHOICES)) if str(other) != name], "fp32")
        assert error == snr(analysis.quantized_model())
        analysis.undo()


@pytest.mark.filterwarnings("error:qwidget")
def test_a_process_pool():
    variants = ["clip", "round", "nf4", "mxfp8"]
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        table = analysed(executor=pool).sensitivity(variants=variants)
    pd.testing.assert_frame_equal(table, analysed().sensitivity(variants=variants), rtol=1e-9)
