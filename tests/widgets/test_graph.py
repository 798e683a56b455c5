"""What the Graph tab sends to the page, against the public tables."""

import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from qwidget.widgets.controls.table import State


class Drawing:
    def __init__(self, screen):
        screen.open("Graph")
        self._screen, self._view = screen, screen.part("qw-graph-view")
        structure = self.read("structure")
        self.ops, self.outputs = structure["ops"], [output["name"] for output in structure["outputs"]]
        self.sites = [(site["name"], site["stub"]) for site in structure["sites"]]

    def read(self, trait):
        return json.loads(getattr(self._view.state, trait))

    def column(self, name):
        index = [*(op["name"] for op in self.ops), *self.outputs] if name == "accumulated" else self.sites
        numbers = self._view.state.numbers[name]
        states = [State(code).name for code in numbers["states"]]
        return pd.DataFrame({"value": np.frombuffer(numbers["values"]), "state": states}, index=index)

    def tell(self, event, **more):
        self._view.receive({"event": event, "request": 1, **more})
        self._screen.dashboard.wait()


def test_nodes_and_edges_carry_the_numbers_of_the_tables(analysis, screen):
    drawing = Drawing(screen)
    screen.dashboard.output_names, screen.dashboard.metric = "boxes", "L1"
    drawing.tell("colour", colouring="gain")
    sweep = analysis.sensitivity(output_names="boxes", variants="restored").set_index(["op_name", "fake_stub_type"])
    whole = analysis.error().L1
    assert list(drawing.column("own").value) == pytest.approx(list(sweep.current_L1[drawing.sites]))
    assert list(drawing.column("gain").value) == pytest.approx(list(whole["boxes"] - sweep.restored_L1[drawing.sites]))
    assert list(drawing.column("accumulated").value) == pytest.approx([*analysis.compare_per_layer().L1, *whole])
    assert drawing.read("filter")["outputs"] == ["boxes"]


def test_it_shares_the_selection_the_filters_and_the_recipe(analysis, screen):
    drawing = Drawing(screen)
    screen.dashboard.prefixes = "block."
    block = [drawing.sites[row] for row in drawing.read("filter")["sites"]]
    assert {name for name, _ in block} == {"block.conv1", "block.conv2", "block.add"}
    drawing.tell("select", keys=block)
    assert screen.dashboard.selected == block
    screen.dashboard.selected = "block.add"
    assert drawing.read("selected") == [["block.add", "output"]]

    drawing.tell("flip", keys=block, dtype="qint16")
    recipe = drawing.read("recipe")
    assert (
        recipe["dtypes"]
        == list(analysis.sites().dtype)
        == ["qint16" if key in block else "qint8" for key in drawing.sites]
    )
    analysis.undo()
    assert not analysis.recipe.edits


def test_signed_and_unsigned_sites_share_the_8_button(analyze_small, show):
    analysis = analyze_small(backend="pytorch")
    drawing, before = Drawing(show(analysis)), list(analysis.sites().dtype)
    assert {"qint8", "quint8"} <= set(before)
    assert all("8" in (label for _, label, *_ in buttons) for buttons in drawing.read("recipe")["buttons"]["sets"])
    for dtype in ("fp32", "qint8"):
        drawing.tell("flip", keys=drawing.sites, dtype=dtype)
    assert list(analysis.sites().dtype) == before


def test_edges_are_stale_until_they_are_measured_again(analysis, screen):
    drawing = Drawing(screen)
    screen.dashboard._session.agenda.stop()
    analysis.set_dtype("stem.0", "qint4")
    screen.dashboard.wait()
    assert list(drawing.column("accumulated").state) == ["STALE"] * len(drawing.ops) + ["MEASURED"] * 2


def test_a_version_1_file_is_drawn_without_its_model_and_without_buttons(show):
    opened = qwidget.load(Path(__file__).parents[1] / "samples" / "analysis-v1.qwidget")
    drawing, layers = Drawing(show(opened)), opened.compare_per_layer()
    assert list(drawing.column("accumulated").value[layers.op_name]) == pytest.approx(list(layers.SQNR))
    assert drawing.column("own").value.notna().any()
    assert "buttons" not in drawing.read("recipe")


def test_an_op_is_drawn_in_the_module_that_calls_it(show):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x):
            return self.fc(self.fc(x).flatten(1)) * x

    torch.manual_seed(0)
    drawing = Drawing(show(qwidget.analyze(nn.Sequential(Block(), nn.Linear(4, 2)), torch.randn(8, 4))))
    assert [(op["module"], op["sources"], op["minor"]) for op in drawing.ops] == [
        ("", [], False),
        ("0", [0], False),
        ("0", [1], True),
        ("0", [2], False),
        ("0", [3, 0], False),
        ("", [4], False),
    ]


def test_the_paths_of_onnx_nodes_give_the_modules_of_the_graph_the_table_and_the_filter(show, tmp_path):
    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    model, x = nn.Sequential(OrderedDict(blocks=blocks, head=nn.Linear(4, 2))), torch.randn(8, 4)
    torch.onnx.export(model, (x,), tmp_path / "float.onnx", input_names=["x"], dynamo=False)
    screen = show(qwidget.analyze(tmp_path / "float.onnx", {"x": x.numpy()}, backend="weight_only"))
    assert list(screen.table().module) == ["blocks.0", "blocks.1", ""]
    assert "blocks.1." in screen.control("Prefix").options
    screen.control("Prefix").value = "blocks.1."
    drawing = Drawing(screen)
    shown = [drawing.ops[place] for place in drawing.read("filter")["ops"]]
    assert [(op["module"], op["label"]) for op in shown] == [("blocks.1", "0/Gemm"), ("blocks.1", "1/Tanh")]
