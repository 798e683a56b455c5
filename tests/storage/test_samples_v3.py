"""The version 3 samples. They are never written again: every later release must open them as they are."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import qwidget
from tests.conftest import Small
from tests.sites.checkpoints import LAYER, in_layout, language_model

SAMPLES = Path(__file__).parents[1] / "samples"
PADDED = {
    "input_ids": torch.arange(48).view(4, 12) * 37 % 64,
    "attention_mask": (torch.arange(12) < torch.tensor([[12], [7], [10], [3]])).long(),
}


def llama():
    model = language_model()
    for number, parameter in enumerate(model.parameters()):
        parameter.data = Small.pattern(number, *parameter.shape) / 6 + (parameter.dim() == 1)
    return model


def kl_of_real_tokens(other):
    with torch.no_grad():
        exact, found = (run(**PADDED).logits[PADDED["attention_mask"] == 1].log_softmax(1) for run in (llama(), other))
    return (exact.exp() * (exact - found)).sum(1).mean().item()


def assert_same_sweep(analysis, name):
    expected = pd.read_csv(SAMPLES / f"{name}-sensitivity.csv")
    pd.testing.assert_frame_equal(analysis.sensitivity()[expected.columns], expected, check_dtype=False)


def test_a_recipe_with_a_cache_and_joint_layers_opens_with_its_meaning():
    recipe = qwidget.Recipe.load(SAMPLES / "recipe-v3.json")
    assert recipe.backend == qwidget.Backend.preset("w4a16", kv_cache="fp8")
    sites = qwidget.analyze(llama(), PADDED, recipe=recipe).sites().set_index("op_name")
    columns = ["dtype", "granularity", "group_size", "repairs"]
    names = [f"{LAYER}.{each}" for each in ("self_attn.k_cache", "mlp.up_proj", "mlp.down_proj")]
    assert sites.loc[names, columns].fillna(0).values.tolist() == [
        ["fp8", "channel", 0, ""],
        ["qint4", "group", 64, ""],
        ["qint4", "group", 128, "gptq+clip"],
    ]


def test_an_analysis_with_padding_and_a_cache_opens_whole_and_resumes():
    path = SAMPLES / "analysis-v3.qwidget"
    opened, resumed = qwidget.load(path), qwidget.load(path, llama(), PADDED)
    for each in (opened, resumed):
        assert each.recipe == qwidget.Recipe.load(SAMPLES / "recipe-v3.json")
        assert_same_sweep(each, "analysis-v3")
        assert each.cost()["cache_bytes"] == 2 * 2 * 16
    # Another CPU may round a tie the other way.
    assert opened.error().KL["logits"] == pytest.approx(kl_of_real_tokens(resumed.quantized_model()), rel=0.2)


def test_a_file_without_the_rms_of_inputs_reads_the_calibration_data_for_it():
    resumed = qwidget.load(SAMPLES / "analysis-v3.qwidget", llama(), PADDED)
    fresh = qwidget.analyze(llama(), PADDED, recipe=resumed.recipe)
    for each in (resumed, fresh):
        each.configure("*.q_proj", rescale="rms")
    assert resumed.error().KL["logits"] == pytest.approx(fresh.error().KL["logits"])


def test_an_analysis_of_another_tools_model_opens_whole_and_resumes(tmp_path):
    path, theirs = SAMPLES / "analysis-v3-given.qwidget", in_layout(llama(), tmp_path, "gptq")
    opened, resumed = qwidget.load(path), qwidget.load(path, llama(), PADDED, quantized=tmp_path)
    for each in (opened, resumed):
        assert_same_sweep(each, "analysis-v3-given")
        assert each.sites().given.sum() == 6
        each.undo()
        assert each.sites().given.sum() == 7
        assert each.error().KL["logits"] == pytest.approx(kl_of_real_tokens(theirs), rel=1e-3)
