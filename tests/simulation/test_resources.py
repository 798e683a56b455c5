"""Memory limits and interrupts change no number."""

import gc
import sys
import weakref

import pandas as pd
import pytest
import torch

import qwidget
from qwidget.tape.layer_results import LayerResults
from tests import zoo

VARIANTS = ["clip", "qint16", "cumulative", "restored"]


def everything(analysis):
    tables = [analysis.sensitivity(variants=VARIANTS), analysis.compare_per_layer()]
    analysis.set_dtype("*", "qint4", "weight")
    return [*tables, analysis.error(), analysis.local_error(), analysis.worst_inputs()]


def contents(entry):
    return (
        [(each.margins, each.result) for each in entry._noted.values()]
        if isinstance(entry, LayerResults)
        else entry[-1]
    )


@pytest.mark.parametrize("case", ["convolutions", "write_to_slice", "takes_an_item"])
@pytest.mark.parametrize("limit", [0, 3000, "100 kB"])
def test_a_memory_limit_is_kept_and_changes_no_number(case, limit):
    model, data = zoo.build(case, batches=3)
    limited = qwidget.analyze(model, iter(data), memory_limit=limit)
    for found, expected in zip(everything(limited), everything(qwidget.analyze(model, data)), strict=True):
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
    simulator = limited._study.simulator
    held = {}
    for entries in simulator.cache._entries.values():
        for tensor in qwidget.trees.take_apart([contents(value) for value, _ in entries.values()])[2]:
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    frozen = {each.frozen.untyped_storage().data_ptr() for each in simulator.float_model.constants.values()}
    assert sum(size for at, size in held.items() if at not in frozen) + simulator.examples.size <= (
        1e5 if limit == "100 kB" else limit
    )


def test_a_weight_that_the_model_computes_is_not_held_outside_the_limit():
    def weights_alive():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.shape == (37, 41) for each in gc.get_objects())

    model = zoo.Wired(lambda m, x: torch.nn.functional.linear(x, m.layer.weight.T * 2), layer=torch.nn.Linear(37, 41))
    analysis = qwidget.analyze(model, torch.randn(2, 41), copy_weights=False, memory_limit=2000)
    assert weights_alive() == 0
    assert len(analysis.sites())


def test_dropping_an_analysis_frees_it_and_its_spilled_batches():
    analysis = qwidget.analyze(*zoo.build("in_place"), memory_limit=0)
    everything(analysis)
    simulator, folder = weakref.ref(analysis._study.simulator), analysis._study.simulator.examples._folder
    assert any(folder.iterdir())
    gc.disable()  # no reference cycle may delay it
    try:
        del analysis
        assert simulator() is None
    finally:
        gc.enable()
    assert not folder.exists()


def interrupted(function, after):
    """Run `function`, with a KeyboardInterrupt at its `after`th call of a qwidget function."""
    calls = 0

    def trace(frame, event, _):
        nonlocal calls
        is_generator = frame.f_code.co_flags & 0x20
        is_held = frame.f_code.co_qualname == "_Unwatched.__exit__"  # `HeldInterrupt` keeps a real one out of it
        calls += "qwidget" in frame.f_globals["__name__"] and not (is_generator or is_held)
        if calls == after:
            sys.settrace(None)
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("case", ["in_place", "goes_through_numpy"])
def test_an_interrupt_anywhere_leaves_the_analysis_and_the_model_usable(case):
    model, data = zoo.build(case)
    expected = qwidget.analyze(model.train(), data).sensitivity(variants=VARIANTS)
    analysis = qwidget.analyze(model, data)
    finished, after = 0, 1
    while interrupted(lambda: analysis.sensitivity(variants=VARIANTS), after):
        assert all(module.training and "forward" not in vars(module) for module in model.modules())
        assert torch.is_grad_enabled()
        assert not torch.overrides.has_torch_function(data[:1])
        assert len(analysis._study.scores) >= finished
        finished, after = len(analysis._study.scores), int(after * 1.1) + 7
    assert finished > 0
    pd.testing.assert_frame_equal(analysis.sensitivity(variants=VARIANTS), expected, check_exact=True)


def test_an_interrupt_in_analyze_hands_the_model_back():
    model, data = zoo.build("counts_in_a_buffer", batches=1)
    after = 1
    while interrupted(lambda: qwidget.analyze(model.train(), data), after):
        assert all(module.training and "forward" not in vars(module) for module in model.modules())
        assert model.calls == 1
        assert torch.is_grad_enabled()
        after += 13
    assert after > 100


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda _: b"", lambda data: data[::-1]])
def test_a_damaged_spill_file_is_named(damage):
    analysis = qwidget.analyze(torch.nn.Linear(4, 4), torch.ones(2, 4), memory_limit=0)
    path = analysis._study.simulator.examples._path(0)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(qwidget.QwidgetError, match="cut short or changed"):
        analysis.error()
