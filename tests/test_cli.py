import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import qwidget
from qwidget import cli

SUBJECTS = """
import os
import sys

import torch
from torch import nn


def pair():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(16, 4)


def triple():
    model, data = pair()
    return model, data, data / 10


def keywords():
    model, data = pair()
    return {"model": model, "data": data, "task_metric": lambda outputs, batch: 0.75}


def padded():
    model, data = pair()
    batch = {"x": data.view(2, 8, 4), "attention_mask": torch.arange(8) < torch.tensor([[8], [3]])}
    return {"model": model, "data": batch, "forward": lambda model, batch: model(batch["x"])}


def overflows():
    return keywords() | {"forward": lambda model, x: (model(x).abs() + 1e3).exp()}


def wanders():
    os.mkdir("weights")
    os.chdir("weights")
    return keywords() | {"forward": lambda model, x: (model(x), x + 1)}


def misspelt():
    return {"model": None, "data": None, "calibrate": None}


def model_alone():
    return pair()[0]


def fails():
    return torch.ones(2) @ torch.ones(3)


def exits():
    sys.exit(0)


def interrupted():
    raise KeyboardInterrupt
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has `float_models.py`, and gives its status and all that it printed."""
    (tmp_path / "subjects.py").write_text(SUBJECTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    yield run
    sys.modules.pop("subjects", None)


def test_the_demo_names_both_culprits(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "qwidget", "demo", "--no-lab"], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"output logits.*:\n +class_head.hidden .* rounding", done.stdout)
    assert re.search(r"output boxes.*:\n +box_head.mul .* clipping", done.stdout)
    assert not list(tmp_path.iterdir())


def test_the_demo_opens_the_quick_start_on_loopback(run, monkeypatch, tmp_path):
    launches = []
    lab = SimpleNamespace(LabApp=SimpleNamespace(launch_instance=launches.append))
    monkeypatch.setitem(sys.modules, "jupyterlab.labapp", lab)
    assert run("demo --port 8899")[0] == 0
    root = f"--ServerApp.root_dir={Path(__file__).parents[1] / 'notebooks'}"
    assert {"--ip=127.0.0.1", "--allow-root", "--port=8899", root} <= set(launches[0])

    installed = tmp_path / "site" / "qwidget"
    (installed / "demos").mkdir(parents=True)
    (installed / "demos" / "quickstart.ipynb").write_text("as shipped")
    monkeypatch.setattr(cli, "_PACKAGE", installed)
    assert cli._quickstart().read_text() == "as shipped"
    (tmp_path / "qwidget-quickstart.ipynb").write_text("with my notes")
    assert cli._quickstart().read_text() == "with my notes"


def test_a_recipe_is_guarded_by_the_exit_status(run, tmp_path):
    status, text = run("report subjects:pair -o int8.html --fail-under sqnr=60 --fail-under 0:L1=1 --save int8.qwidget")
    analysis = qwidget.analyze(*sys.modules["subjects"].pair())
    assert status == 1
    assert f"FAIL: SQNR >= 60 at output 0; measured {analysis.error().SQNR['0']:.6g}" in text
    assert "PASS: L1 <= 1" in text
    assert "<h1>Sequential</h1>" in (tmp_path / "int8.html").read_text()
    status, shown = run("show int8.qwidget")
    assert status == 0
    assert "Worst sites" in shown
    assert shown in text

    analysis.set_dtype("*", "qint16")
    analysis.recipe.save("int16.json")
    status, text = run("report subjects.py:pair --recipe int16.json --fail-under SQNR=60 --method auto")
    assert (status, "PASS: SQNR >= 60" in text) == (0, True)
    assert (tmp_path / "report.html").exists()
    status, text = run("report subjects:pair --recipe int16.json --backend pytorch")
    assert (status, "its own backend" in text) == (2, True)


def test_the_function_may_bring_calibration_and_keywords(run):
    assert run("report subjects:triple --fail-under SQNR=20")[0] == 1
    status, text = run("report subjects:keywords --backend PyTorch --observer mse --fail-under task_metric=0.75")
    assert (status, "pytorch backend, mse observer" in text) == (0, True)


def test_the_defaults_have_their_ways_back(run):
    text = run("report subjects:padded")[1]
    assert ("Padding is left out" in text, "KL" in text) == (True, False)
    text = run("report subjects:padded --count-padding --objective kl")[1]
    assert ("Padding is left out" in text, "KL" in text) == (False, True)


def test_a_float_model_that_overflows_misses_every_limit(run):
    status, text = run("report subjects:overflows --fail-under SQNR=0 --fail-under KL=9")
    assert (status, "PASS" in text) == (1, False)
    assert "gives NaN or infinity" in Path("report.html").read_text()


def test_files_go_where_the_command_ran_and_a_task_metric_gets_one_line(run, tmp_path):
    status, text = run("report subjects:wanders --save a --fail-under task_metric=0.8")
    assert (status, re.findall("FAIL.*", text)) == (1, ["FAIL: task_metric >= 0.8; measured 0.75"])
    assert {"report.html", "a"} <= set(os.listdir(tmp_path))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "command"),
        ("report subjects", 2, "module:function"),
        ("report absent.module:pair", 2, "no module 'absent.module'"),
        ("report absent.py:pair", 2, "no file absent.py"),
        ("report subjects:piar", 2, "Unknown function.*pair"),
        ("report subjects:model_alone", 2, r"must return \(model, data\).*Sequential"),
        ("report subjects:misspelt", 2, "calibration"),
        ("report subjects:pair --recipe absent.json", 2, "absent.json"),
        ("report subjects:pair --backend npu", 2, "weight_only"),
        ("report subjects:pair -o absent/report.html", 2, "folder"),
        ("report subjects:fails -o .", 2, "is a folder"),
        ("report subjects:pair --save ./report.html", 2, "-o and --save both"),
        ("report subjects:pair --fail-under 30", 2, "SQNR=30"),
        ("report subjects:pair --fail-under SQNR=nan", 2, "SQNR=30"),
        ("report subjects:pair --fail-under SNR=30", 2, "Unknown metric"),
        ("report subjects:pair --fail-under logits:SQNR=30", 2, "Unknown float output"),
        ("report subjects:pair --fail-under task_metric=1", 2, "no task metric"),
        ("report subjects:fails", 3, r"RuntimeError.*subjects.py, line \d+"),
        ("report subjects:exits --fail-under SQNR=30", 3, "SystemExit"),
        ("report subjects:interrupted", 130, "interrupted"),
        ("show subjects.py", 2, "not a saved qwidget analysis"),
        ("show absent.qwidget", 2, "Could not read"),
    ],
)
def test_a_mistake_gets_one_message_and_no_report(run, line, status, words):
    found, text = run(line)
    assert found == status
    assert re.search(words, text)
    assert "Traceback" not in text
    assert not [name for name in os.listdir() if name.endswith((".html", ".tmp"))]


def test_a_failed_import_is_not_called_a_missing_module(run, tmp_path):
    (tmp_path / "needy.py").write_text("import absent_library")
    status, text = run("report needy:build --traceback")
    assert (status, "Traceback" in text, "absent_library" in text) == (3, True, True)


def test_a_file_cannot_send_control_codes_to_the_terminal(run):
    qwidget.analyze(torch.nn.Tanh(), torch.ones(2), forward=lambda model, x: {"\x1b[2J": model(x)}).save("a")
    assert "output \\x1b[2J:" in run("show a")[1]
