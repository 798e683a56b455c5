"""`repair()`: what it keeps must hold on data that it never saw."""

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError
from qwidget.cures.repair import RepairSearch, parse_methods
from qwidget.cures.repair.verdict import Losses
from qwidget.fitting import rounding
from tests.cures.advice_models import Net
from tests.cures.test_repairs_by_hand import INT4, Gated, correlated

UNSEEN = correlated(64, 5, 16, seed=7)


def unseen_sqnr(analysis, model, x=UNSEEN):
    with torch.no_grad():
        exact = model(x)
    return 20 * torch.log10(exact.norm() / (exact - analysis.quantized_model()(x)).norm()).item()


def gated(backend=INT4, calibration=correlated(32, 5, 16), **options):  # noqa: B008
    torch.manual_seed(0)
    model = Gated()
    return qwidget.analyze(
        model, correlated(32, 5, 16, seed=1), calibration=calibration, backend=backend, **options
    ), model


@pytest.mark.parametrize(
    ("backend", "method"), [(INT4, "gptq"), (Backend.preset("w8a8", dynamic=False), "rescale")], ids=["int4", "static"]
)
def test_it_gains_on_unseen_data_at_the_same_cost_in_one_step(backend, method):
    analysis, model = gated(backend)
    before, cost, start = unseen_sqnr(analysis, model), analysis.cost(), analysis.error().SQNR.iloc[0]
    result = analysis.repair()
    steps = result.steps.set_index("method")
    assert list(steps.index) == ["rescale", "gptq", "bias", "ranges"]
    assert list(steps.columns) == ["sites", "before", "after", "kept"]
    assert steps.kept[method]
    kept = steps[steps.kept]
    assert (kept.before.iloc[0], kept.after.iloc[-1]) == pytest.approx((start, analysis.error().SQNR.iloc[0]))
    assert unseen_sqnr(analysis, model) > before + 3
    assert analysis.cost().equals(cost)
    assert result.recipe == analysis.recipe
    assert result.note is None
    analysis.undo()
    assert not analysis.recipe.edits


def test_a_range_is_chosen_by_what_its_readers_can_tell_apart():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 24), nn.Sigmoid())
    model[0].bias.data = torch.linspace(-90, 2, 24)
    analysis = qwidget.analyze(model, torch.randn(256, 16), calibration=torch.randn(256, 16))
    x = torch.randn(256, 16)
    before = unseen_sqnr(analysis, model, x)
    analysis.repair("ranges")
    assert unseen_sqnr(analysis, model, x) > before + 6


def test_kl_guides_it_under_that_objective():
    analysis, _ = gated(objective="KL", forward=lambda model, x: {"logits": model(x)})
    before = analysis.error().KL.iloc[0]
    kept = analysis.repair(["GPTQ"]).steps.iloc[0]
    assert (kept.before, kept.after) == pytest.approx((before, analysis.error().KL.iloc[0]))
    assert kept.after < before / 2


def white_noise(**options):
    """Far more inputs than samples, and no structure: a fit can only learn the samples by heart."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 64)), torch.randn(32, 256)
    return qwidget.analyze(model, x, backend=INT4, **{name: make(x) for name, make in options.items()})


@pytest.mark.parametrize("options", [{}, {"calibration": torch.clone}], ids=["none", "a copy"])
def test_a_fit_that_only_looks_good_is_not_kept(options):
    analysis = white_noise(**options)
    result = analysis.repair(["gptq", "bias"])
    gptq = result.steps.iloc[0]
    assert gptq.after > gptq.before + 3
    assert not result.steps.kept.any()
    assert "one half" in result.note
    assert result.note in repr(result)
    assert not analysis.recipe.edits


def test_a_true_gain_survives_the_held_out_half():
    analysis, model = gated(calibration=None)
    before = unseen_sqnr(analysis, model)
    assert "one half" in analysis.repair().note
    assert unseen_sqnr(analysis, model) > before + 3


def test_one_sample_cannot_be_split():
    analysis = qwidget.analyze(nn.Linear(8, 8), torch.randn(1, 8), backend=INT4)
    result = analysis.repair()
    assert "cannot be split" in result.note
    assert not result.steps.kept.any()


def test_choices_made_by_hand_and_other_prefixes_stay():
    analysis, _ = gated(Backend(weights="qint4"))
    analysis.configure("gate", rounding="nearest")
    analysis.configure("up", range=40)
    mine = set(analysis.recipe.edits)
    result = analysis.repair(prefixes=["gate", "up", "down"])
    sites = analysis.sites().set_index(["op_name", "fake_stub_type"])
    assert "gptq" not in sites.repairs["gate", "weight"]
    assert "gptq" in sites.repairs["up", "weight"]
    assert {edit for edit in mine if edit.range} <= set(analysis.recipe.edits)
    assert {edit.op for edit in analysis.recipe.edits} <= {"gate", "up", "down"}
    assert ("down", "rescale", "the output of up has a range of its own") in list(
        result.skipped.itertuples(index=False, name=None)
    )


def test_an_edit_made_meanwhile_is_kept():
    analysis, _ = gated()
    search = RepairSearch(analysis._study, analysis._plan, parse_methods("gptq"), analysis._plan.layout.sites)
    for _ in search.run():
        analysis.configure("up", rounding="nearest")
    analysis._history.edit(search.applied_to, search.label)
    assert analysis.sites().set_index("op_name").repairs.to_dict() == {"gate": "gptq", "up": "", "down": "gptq"}


def test_an_interrupt_changes_nothing_and_keeps_the_finished_fits(monkeypatch):
    analysis, _ = gated()
    fits, real = [], rounding.gptq_codes

    def counted(weight, *arguments, **options):
        fits.append(weight)
        if len(fits) == 2:
            raise KeyboardInterrupt
        return real(weight, *arguments, **options)

    monkeypatch.setattr(rounding, "gptq_codes", counted)
    with pytest.raises(KeyboardInterrupt):
        analysis.repair("gptq")
    assert not analysis.recipe.edits
    assert analysis.repair("gptq").steps.kept[0]
    assert len(fits) == 3


def test_hessians_stay_within_the_memory_limit():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)))
    answers = []
    for limit in (150_000, None):
        data = {"data": correlated(8, 128, seed=1), "calibration": correlated(16, 128)}
        analysis = qwidget.analyze(model, **data, backend=INT4, memory_limit=limit)
        analysis.configure("*", rounding="gptq")
        assert analysis._study.simulator.cache.size <= (limit or 1e9)
        answers.append(analysis.quantized_model()(data["data"]))
    assert torch.equal(*answers)


def test_a_model_that_cannot_be_replayed_is_repaired_too():
    def forward(model, x):
        return model(torch.from_numpy((x * 1).numpy()))

    analysis, _ = gated(forward=forward)
    before = analysis.error().SQNR.iloc[0]
    analysis.repair()
    assert analysis.error().SQNR.iloc[0] > before + 3


def test_bad_arguments_are_refused(tmp_path):
    analysis, _ = gated()
    for arguments, cause in [
        (["adaround"], "Unknown repair method"),
        ([[]], "empty"),
        ([None, "nope"], "Unknown prefix"),
    ]:
        with pytest.raises(QwidgetError, match=cause):
            analysis.repair(*arguments)
    analysis.save(tmp_path / "a")
    with pytest.raises(QwidgetError, match="needs the model"):
        qwidget.load(tmp_path / "a").repair()


def test_a_layer_that_reads_the_state_is_not_rescaled():
    def step(net, x):
        net.state = (net.read(x) + net.recur(net.state)).tanh()
        return net.state

    torch.manual_seed(0)
    model = Net(step, read=nn.Linear(16, 8), recur=nn.Linear(8, 8))
    model.register_buffer("state", torch.zeros(32, 8))
    data, calibration = ([correlated(32, 16, seed=first + each) for each in range(3)] for first in (0, 3))
    result = qwidget.analyze(model, data, calibration=calibration, backend=INT4).repair()
    assert result.steps.set_index("method").kept["gptq"]
    assert "earlier call" in result.skipped.query("op_name == 'recur' and method == 'rescale'").reason.item()


@pytest.mark.parametrize(("clipped", "is_kept"), [([9], False), ([9, 2], True)])
def test_a_large_gain_in_a_few_parts_counts_but_not_in_one(clipped, is_kept):
    before, after = np.full((16, 1), 0.01), np.full((16, 1), 0.015)
    before[: len(clipped), 0] = clipped
    assert Losses(after).beats(Losses(before)) == is_kept


def test_a_ruined_output_has_the_same_figure_in_the_steps_as_in_error():
    def step(net, x):
        return net.fc(x * (x.square() + 1e-6).rsqrt())

    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    analysis = qwidget.analyze(Net(step, fc=nn.Linear(8, 8)), x, calibration=2 * x)
    assert analysis.repair("gptq").steps.before.item() == analysis.error().SQNR.item() == -np.inf
