"""The sweep, advice and tuning on the key-value cache."""

import pytest

import qwidget
from qwidget import Backend, QwidgetError
from qwidget.recipes.edit import Edit
from qwidget.recipes.partners import what_ifs, with_partners
from tests.sites.checkpoints import BATCH, language_model

LOUD = "model.layers.1.self_attn.v_cache"


@pytest.fixture(scope="module")
def model():
    """One head of one layer has loud values, which the output projection takes back."""
    model = language_model(num_hidden_layers=2)
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight.data[:16] *= 30
    attention.o_proj.weight.data[:, :32] /= 30
    return model


def analyze(model, preset="w4a16", **changes):
    return qwidget.analyze(model, BATCH, backend=Backend.preset(preset, **changes))


def test_the_sweep_and_advice_find_the_values_of_the_one_layer(model):
    analysis = analyze(model, weights=None, kv_cache="qint6")
    exact, estimated = (analysis.sensitivity(types="kv_cache", method=each) for each in ("exact", "estimate"))
    assert len(exact) == 4
    assert exact.op_name.iloc[0] == estimated.op_name.iloc[0] == LOUD
    before, finding = analysis.error().KL["logits"], analysis.advice().iloc[0]
    assert finding.op_name == LOUD
    analysis.apply(finding)
    assert analysis.error().KL["logits"] < before / 5
    assert analysis.cost()["cache_bytes"] == 4 * 32 * 6 / 8  # more scales cure it, and no more bits


@pytest.mark.parametrize(("start", "dtypes"), [("qint4", None), ("fp8", ["qint4"])])
def test_a_budget_in_cache_bytes_goes_to_the_site_that_needs_it(model, start, dtypes):
    analysis = analyze(model, kv_cache=start)
    result = analysis.tune(cost="cache_bytes", budget=3 * 16 + 32, dtypes=dtypes)
    sites = analysis.sites().set_index("op_name")
    assert result.met
    assert result.cost == analysis.cost()["cache_bytes"] == 80
    assert sites.query("op_type == 'kv_cache' and dtype != 'qint4'").index.tolist() == [LOUD]
    assert {edit.stub for edit in analysis.recipe.edits} == {"output"}


def test_a_backend_without_a_cache_has_no_such_cost(model):
    with pytest.raises(QwidgetError, match="kv_cache="):
        analyze(model).tune(cost="cache_bytes", budget=100)


def test_a_cache_for_vllm_keeps_one_scheme(model):
    plan = analyze(model, kv_cache="fp8")._history.plan
    edit = Edit(LOUD, "output", per_channel=True)
    assert "one scheme for the whole key-value cache" in what_ifs(plan.with_edits([edit]))[plan.layout.by_id[edit.site]]
    together = plan.with_edits(with_partners(plan, [edit]))
    assert {together.scheme(site).granularity for site in plan.layout.cache_sites} == {"channel"}
    assert not what_ifs(together)
