"""Bad arguments are refused by name, and change nothing."""

import pytest
import torch
from torch import nn

import qwidget
from qwidget import QwidgetError, Recipe

MODEL, X = nn.Sequential(nn.Linear(4, 4)), torch.ones(2, 4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("expand", True),
        ("expand", torch.ones(2)),
        ("padding_mask", [1, 1, 0]),
        ("padding_mask", torch.ones(2)),
        ("copy_weights", "no"),
        ("device", [0]),
    ],
)
def test_of_analyze(name, value):
    with pytest.raises(QwidgetError, match=name):
        qwidget.analyze(MODEL, X, **{name: value})


@pytest.mark.parametrize("edits", [[{"op": "0", "dtype": "qint16"}], {"0": "qint16"}, "0", 7, None])
def test_edits_that_are_no_edits(edits):
    with pytest.raises(QwidgetError, match="edits takes"):
        Recipe(edits=edits)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda a: a.set_dtype("0", None), "dtype"),
        (lambda a: a.sensitivity(freeze_indices="yes"), "freeze_indices"),
        (lambda a: a.worst_inputs(torch.ones(2)), "k is"),
        (lambda a: a.save("a\0b"), "path"),
        (lambda a: a.to_html("a\ud800"), "path"),
        (lambda a: a.recipe.save(b"recipe.json"), "path"),
        (lambda a: Recipe.load("a\0b"), "path"),
        (lambda a: qwidget.load("a\0b"), "path"),
    ],
)
def test_of_an_analysis(call, name):
    analysis = qwidget.analyze(MODEL, X)
    with pytest.raises(QwidgetError, match=name):
        call(analysis)
    assert not analysis.recipe.edits


def test_an_exported_program_is_told_its_cure():
    program = object.__new__(torch.export.ExportedProgram)
    with pytest.raises(QwidgetError, match=r"\.module\(\)"):
        qwidget.analyze(program, X)
