"""Data as people bring it."""

import copy
import itertools
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import qwidget
from qwidget import QwidgetError
from qwidget.model.batches import make_batch
from qwidget.model.float_model import FloatModel
from tests.zoo import Wired

Pair = namedtuple("Pair", "first second")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x, y, attention_mask=None, labels=None):
        assert attention_mask is None
        assert labels is None
        return self.a(x) + self.b(y)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return TwoInputs()


X, Y = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(1))
LABELS = torch.arange(9) % 3


def table(model, data, **options):
    return (
        qwidget.analyze(model, data, **options)
        .sensitivity(variants=["round"], metrics=["L1", "SQNR"])
        .drop(columns="flops")
    )


@pytest.mark.parametrize(
    "data",
    [
        {"y": Y, "x": X},
        {"labels": LABELS, "x": X, "y": Y, "path": ["a.jpg"] * 9},
        (X.numpy(), Y.double().numpy()),
        Pair(X, Y),
        *(DataLoader(TensorDataset(X, Y, LABELS), batch_size=size, shuffle=size == 3) for size in (9, 4, 3)),
        list(DataLoader(TensorDataset(X, Y, LABELS), batch_size=9)),
        [({"x": X, "y": Y}, LABELS)],
    ],
)
def test_every_form_gives_the_same_table(model, data):
    pd.testing.assert_frame_equal(table(model, data), table(model, (X, Y)), rtol=1e-4)


def test_forward_replaces_the_binding(model):
    data = {"right": Y, "left": X, "weights": LABELS.float()}
    options = {"forward": lambda m, batch: m(batch["left"], batch["right"])}
    pd.testing.assert_frame_equal(table(model, data, **options), table(model, (X, Y)))
    quantized, plain = qwidget.analyze(model, data, **options).quantized_model(), qwidget.analyze(model, (X, Y))
    assert torch.equal(quantized(data), plain.quantized_model()(X, Y))
    assert torch.equal(quantized(X, y=Y), quantized(data))


def test_an_endless_generator_is_read_once_up_to_max_batches(model):
    counter = itertools.count()
    analysis = qwidget.analyze(model, ((torch.randn(2, 4) + n, Y[:2]) for n in counter), max_batches=3)
    assert "first 3 batches" in repr(analysis)
    assert next(counter) == 3
    analysis.set_dtype("*", "fp32")
    assert analysis.error().L1["0"] == 0
    assert "40 batches" in repr(qwidget.analyze(model, [(X, Y)] * 40))


def test_a_loader_that_reuses_its_buffer(model):
    def refill():
        buffer = torch.empty(3, 4)
        for x, y in zip(X.split(3), Y.split(3), strict=True):
            yield buffer.copy_(x), y

    pd.testing.assert_frame_equal(table(model, refill()), table(model, (X, Y)), rtol=1e-4)


def test_sequences_of_different_lengths_all_count():
    torch.manual_seed(0)
    model, data = nn.LSTM(4, 3, batch_first=True), [torch.randn(2, length, 4) for length in (5, 9, 3)]
    analysis = qwidget.analyze(model, data)
    errors = [(analysis.quantized_model()(x)[0] - model(x)[0]).abs().flatten() for x in data]
    assert analysis.error().L1["0"] == pytest.approx(torch.cat(errors).mean().item(), rel=1e-4)


def test_the_task_metric_gets_labels_and_counts_samples(model):
    def accuracy(outputs, batch):
        return (outputs.argmax(1) == batch[2]).float().mean()

    analysis = qwidget.analyze(model, DataLoader(TensorDataset(X, Y, LABELS), batch_size=4), task_metric=accuracy)
    analysis.set_dtype("*", "qint4")
    row = analysis.error().loc["0"]
    assert row.task_metric_float == pytest.approx(accuracy(model(X, Y), (X, Y, LABELS)).item())
    assert row.task_metric == pytest.approx(accuracy(analysis.quantized_model()(X, Y), (X, Y, LABELS)).item())
    assert "model(x, y); kept as labels: item 2" in repr(analysis)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no batches"),
        (iter(()), "no batches"),
        (None, "no batches"),
        ("images/", "not batches"),
        (TensorDataset(X, Y), "DataLoader"),
        ([(X, Y), (X, Y * np.nan)], "'y' of batch 1 holds NaN"),
        ([(X, Y), (X, Y), (X[:, :3], Y)], r"rejected batch 2 \(x: \(9, 3\).* in a"),
    ],
)
def test_bad_data_is_refused_and_the_model_is_untouched(model, data, message):
    with pytest.raises(QwidgetError, match=message) as caught:
        qwidget.analyze(model, data)
    assert isinstance(caught.value.__cause__, RuntimeError) == ("rejected" in message)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_the_quantized_model_takes_arrays_and_can_be_copied(model):
    quantized = qwidget.analyze(model, iter([(X, Y)]), max_batches=np.int64(2)).quantized_model()
    assert torch.equal(copy.deepcopy(quantized)(X.numpy(), y=Y.double().numpy()), quantized(X, Y))


def test_the_quantized_model_tells_a_tensor_from_a_batch_that_holds_it(model):
    quantized = qwidget.analyze(model.a, (X, LABELS), forward=lambda m, batch: m(batch[0])).quantized_model()
    assert torch.equal(quantized(X), quantized((X, LABELS)))


@pytest.mark.parametrize("convert", [torch.tensor, torch.from_numpy, torch.Tensor])
def test_arrays_that_forward_converts_are_inputs_and_stay_unchanged(model, convert):
    def forward(model, batch):
        batch["x"] *= 2
        return model(convert(batch["x"]), convert(batch["y"]))

    parts = [(X[rows], Y[rows]) for rows in (slice(4), slice(4, 8), slice(8, 9))]
    arrays = [{"x": x.numpy() / 2, "y": y.numpy()} for x, y in parts]
    pd.testing.assert_frame_equal(table(model, arrays, forward=forward), table(model, parts))
    analysis = qwidget.analyze(model, arrays, forward=forward, task_metric=lambda _, batch: batch["x"].mean())
    assert analysis.error().task_metric_float["0"] == pytest.approx(X.mean().item() / 2)
    assert analysis.coverage().empty


def test_texts_are_counted_by_what_the_model_receives(model):
    def forward(model, texts):
        return model(X[[len(text) for text in texts]], Y[: len(texts)])

    analysis = qwidget.analyze(model, [["a", "bb", "ccc"], ["dddd"]], forward=forward)
    assert "2 batches, 4 samples" in repr(analysis)
    assert len(analysis.worst_inputs()) == 4


def test_under_forward_only_nan_that_is_used_is_refused(model):
    missing = LABELS * np.nan
    assert qwidget.analyze(model, (X, Y, missing), forward=lambda m, batch: m(*batch[:2])).error().SQNR["0"] > 30
    with pytest.raises(QwidgetError, match="'y' of batch 1 holds NaN"):
        qwidget.analyze(model, [Y.numpy(), Y.numpy() * np.nan], forward=lambda m, y: m(X, torch.from_numpy(y)))


def test_one_batch_of_a_loader_that_is_taken_for_several_gets_a_hint():
    batch = next(iter(DataLoader(TensorDataset(X, LABELS), batch_size=9)))
    with pytest.raises(QwidgetError, match=r"pass \[batch\]"):
        qwidget.analyze(nn.Linear(4, 2), batch)
    assert "1 batch, 9 samples" in repr(qwidget.analyze(nn.Linear(4, 2), [batch]))


def images(count):
    return [torch.ones(3, 2 + number, 6) for number in range(count)]


def records(count):
    return [{"image": image} for image in images(count)]


def each_record(m, records):
    return [{"boxes": m.a(record["image"]).mean(0)} for record in records]


@pytest.mark.parametrize(
    ("run", "batch", "forward", "samples"),
    [
        (each_record, (records(2),), None, 2),
        (each_record, records(4), lambda m, batch: m(batch), 4),
        (each_record, (images(4), torch.ones(9)), lambda m, batch: m([{"image": x} for x in batch[0]]), 4),
        (each_record, records(1)[0], lambda m, record: m([record]), 1),
        (lambda m, xs: [m.a(x) for x in xs], (images(2),), None, 2),
        (lambda m, xs: torch.stack([m.a(x).mean((0, 1)) for x in xs]), (images(5),), None, 5),
        (lambda m, xs: m.a(torch.cat(xs)), ([torch.ones(7, 6), torch.ones(2, 6)],), None, 2),
        (lambda m, views: m.a(views[0]["x"] + views[1]["x"]), ([{"x": torch.ones(5, 6)}] * 2,), None, 5),
        (lambda m, levels: [m.a(x) for x in levels], ([torch.ones(3, 2, 2, 6)] * 2,), None, 3),
        (lambda m, packed: m.a(packed.data), (pack_sequence([torch.ones(4, 6), torch.ones(3, 6)]),), None, 2),
    ],
)
def test_a_list_with_an_item_for_each_sample_is_counted_so(run, batch, forward, samples):
    analysis = qwidget.analyze(Wired(run, a=nn.Linear(6, 2)), [batch, batch], forward=forward)
    assert f"2 batches, {2 * samples} samples" in analysis.summary()


def test_a_packed_sequences_batch_sizes_stay_on_the_cpu():
    float_model = FloatModel(Wired(lambda m, packed: packed.data))
    float_model.device = torch.device("meta")
    batch = make_batch(float_model, pack_sequence([torch.ones(1, 6), torch.ones(3, 6)], enforce_sorted=False), "batch")
    assert [name for name, index in batch.inputs.items() if batch.tensors[index].is_cpu] == ["x.batch_sizes"]
