"""The version 2 samples. They are never written again: every later release must open them as they are."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from tests.conftest import Small

SAMPLES = Path(__file__).parents[1] / "samples"
DATA, CALIBRATION = [Small.pattern(seed, 6, 40) for seed in (1, 2)], [Small.pattern(seed, 8, 40) for seed in (3, 4)]
COLUMNS = ["op_name", "fake_stub_type", "dtype", "granularity", "group_size", "dynamic", "repairs"]


def model():
    layers = nn.Sequential(
        nn.LayerNorm(40), nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 24), nn.GELU(), nn.Linear(24, 6)
    )
    for number, parameter in enumerate(layers.parameters()):
        parameter.data = Small.pattern(number, *parameter.shape) / 2
    return layers


def test_the_recipe_opens_with_its_meaning():
    recipe = qwidget.Recipe.load(SAMPLES / "recipe-v2.json")
    assert qwidget.Recipe.from_json(recipe.to_json()) == recipe
    assert recipe.backend == qwidget.Backend.preset("w8a8", dynamic=False, joint_layers=False)
    sites = qwidget.analyze(model(), DATA, calibration=CALIBRATION, recipe=recipe).sites()
    assert sites[COLUMNS].fillna(0).values.tolist() == [
        ["1", "input", "qint8", "tensor", 0, False, "rescaled"],
        ["1", "weight", "qint4", "group", 16, False, "rescale 0.5, gptq"],
        ["3", "input", "qint8", "token", 0, True, ""],
        ["3", "weight", "nf4", "group", 64, False, "bias"],
        ["5", "input", "nvfp4", "group", 16, True, ""],
        ["5", "weight", "qint3", "channel", 0, False, ""],
    ]


def test_the_analysis_opens_whole_and_resumes():
    path, expected = (
        SAMPLES / "analysis-v2.qwidget",
        pd.read_csv(SAMPLES / "analysis-v2-sensitivity.csv", dtype={"op_name": str}),
    )
    opened = qwidget.load(path)
    resumed = qwidget.load(path, model(), DATA, calibration=CALIBRATION)
    for each in (opened, resumed):
        assert each.recipe == qwidget.Recipe.load(SAMPLES / "recipe-v2.json")
        pd.testing.assert_frame_equal(each.sensitivity()[expected.columns], expected, check_dtype=False)
        assert each.sites().scale[1].shape == (24, 3)
        assert len(each.advice())
        assert (len(each.compare_per_layer()), len(each.local_error())) == (6, 6)
    with torch.no_grad():
        exact, found = (run(torch.cat(DATA)).log_softmax(1) for run in (model(), resumed.quantized_model()))
    real = (exact.exp() * (exact - found)).sum(1).mean().item()
    assert opened.error().KL.iloc[0] == pytest.approx(real, rel=0.2)  # another CPU may round a tie the other way
    opened.undo()
    assert len(json.loads(opened.recipe.to_json())["edits"]) == 4
