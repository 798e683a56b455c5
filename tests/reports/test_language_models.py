"""KL as the objective, and perplexity, against transformers' own loss and torch's own divergence."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from scipy.stats import spearmanr
from torch import nn

import qwidget

KEY = ["output", "op_name", "fake_stub_type"]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    config.initializer_range = 0.2
    return transformers.LlamaForCausalLM(config).eval()


def tokens(*shape):
    return torch.randint(96, shape, generator=torch.Generator().manual_seed(sum(shape)))


def padded(rows, length, *, with_labels):
    ids = tokens(rows, length)
    mask = (torch.arange(length) < torch.arange(length, length - 2 * rows, -2)[:, None]).long()
    labels = ids.masked_fill(mask == 0, -100)
    if with_labels:
        labels[0, :4] = -100  # a prompt
    return {"input_ids": ids, "attention_mask": mask, **({"labels": labels} if with_labels else {})}, labels


@pytest.mark.parametrize("with_labels", [True, False])
def test_perplexity_is_transformers_loss_pooled_over_tokens(model, with_labels):
    batches, labels = zip(*(padded(*size, with_labels=with_labels) for size in [(3, 12), (1, 7)]), strict=True)
    analysis = qwidget.analyze(model, list(batches), backend="weight_only", task_metric="perplexity")
    analysis.set_dtype("*_proj", "qint4")
    counts = [int((each[:, 1:] != -100).sum()) for each in labels]
    row = analysis.error().loc["logits"]
    for found, run in ((row.task_metric_float, model), (row.task_metric, analysis.quantized_model())):
        with torch.no_grad():
            losses = [run(**batch | {"labels": each}).loss.item() for batch, each in zip(batches, labels, strict=True)]
        assert found == pytest.approx(math.exp(np.average(losses, weights=counts)), rel=1e-5)
    assert f"perplexity: {row.task_metric:.4g}" in analysis.summary()


def test_perplexity_ranks_the_highest_first_and_resumes(model, tmp_path):
    data = [tokens(2, 9), tokens(2, 10)]
    analysis = qwidget.analyze(model, data, backend="weight_only", task_metric="perplexity", objective="KL")
    table = analysis.sensitivity("model.layers.1.", variants=[], metrics="task_metric")
    assert table.current_task_metric.is_monotonic_decreasing
    assert analysis.sensitivity("model.layers.1.", variants=[], metrics="perplexity").equals(table)
    analysis.save(tmp_path / "a")
    for opened in (qwidget.load(tmp_path / "a"), qwidget.load(tmp_path / "a", model, data)):
        assert opened.error().equals(analysis.error())
        assert opened.sensitivity("model.layers.1.", variants=[], metrics="task_metric").equals(table)
    with pytest.raises(qwidget.QwidgetError, match="objective='KL'"):
        qwidget.load(tmp_path / "a", model, data, objective="SQNR")


def test_kl_is_shown_ranked_and_estimated(model, tmp_path):
    ids = tokens(2, 24)
    analysis = qwidget.analyze(model, ids, backend="weight_only", objective="kl")
    with torch.no_grad():
        p, q = (run(ids).logits.double().log_softmax(-1).flatten(0, 1) for run in (model, analysis.quantized_model()))
    error = analysis.error()
    assert error.KL["logits"] == pytest.approx(F.kl_div(q, p, log_target=True, reduction="batchmean").item())
    assert error.KL.drop("logits").isna().all()  # the cache

    estimate = analysis.sensitivity(variants=[], method="estimate")
    analysis.save(tmp_path / "a")
    assert qwidget.load(tmp_path / "a").sensitivity(variants=[], method="estimate").equals(estimate)
    auto, exact = (analysis.sensitivity(variants=[], method=method) for method in ("auto", "exact"))
    assert set(exact.output) == {"logits"}
    assert exact.current_KL.is_monotonic_decreasing
    assert auto[:10].equals(exact[:10])
    both = estimate.merge(exact, on=KEY)
    assert not both.exact_x.any()
    assert spearmanr(both.current_KL_x, both.current_KL_y).statistic > 0.9
    misses = 10 * np.log10(both.current_KL_x / both.current_KL_y)
    assert abs(misses.mean()) < 0.5
    assert misses.abs().max() < 3
    assert f"KL {exact.current_KL[0]:.3g}" in analysis.summary()


def test_the_kl_of_a_few_classes_is_estimated_exactly():
    torch.manual_seed(0)
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)), torch.randn(32, 8))
    tables = [analysis.sensitivity(variants=[], metrics="KL", method=method) for method in ("estimate", "exact")]
    assert not tables[0].exact.any()
    np.testing.assert_allclose(tables[0].current_KL, tables[1].current_KL, rtol=0.02)


def test_kl_is_the_default_for_a_vocabulary_only(model):
    ids = tokens(2, 9)
    assert "KL" in qwidget.analyze(model, ids, forward=lambda model, ids: model(ids).logits).error()
    assert "KL" not in qwidget.analyze(model.model, ids).error()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "MSE"}, "Unknown objective"),
        ({"objective": "KL"}, "needs an output of logits"),
        ({"task_metric": "accuracy"}, "or 'perplexity'"),
        ({"task_metric": "perplexity"}, "needs token ids"),
        ({"higher_is_better": "no"}, "True or False"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(qwidget.QwidgetError, match=message):
        qwidget.analyze(nn.Linear(4, 1), torch.randn(3, 4), **options)
