"""Every way of putting large boxes and small scores into one tensor."""

import pytest
import torch
from torch import nn

import qwidget
from tests.cures.advice_models import Net, normal

FIRST, LAST = torch.arange(4), torch.arange(4, 8)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def blank(boxes):
    return boxes.new_zeros(len(boxes), 8)


def slices(boxes, scores):
    out = blank(boxes)
    out[:, :4], out[:, 4:] = boxes, scores
    return out


def scores_first(boxes, scores):
    out = torch.empty(len(boxes), 8).zero_()
    out[:, 4:], out[:, :4] = scores, boxes
    return out


def columns(boxes, scores):
    out = blank(boxes)
    for column in range(4):
        out[:, column], out[:, column + 4] = boxes[:, column], scores[:, column]
    return out


def indices(boxes, scores):
    out = blank(boxes)
    out[:, FIRST], out[:, LAST] = boxes, scores
    return out


def over_a_copy(boxes, scores):
    out = scores.repeat(1, 2)
    out[:, :4] = boxes
    return out


def copies_into_views(boxes, scores):
    out = blank(boxes)
    out[:, :4].copy_(boxes)
    out[:, 4:].copy_(scores)
    return out * 0.5


JOINS = {
    **{each.__name__: each for each in (slices, scores_first, columns, indices, over_a_copy, copies_into_views)},
    "index_put": lambda b, s: s.repeat(1, 2).T.index_put((FIRST,), b.T).T,
    "index_copy": lambda b, s: blank(b).index_copy(1, FIRST, b).index_copy(1, LAST, s),
    "index_add": lambda b, s: blank(b).index_add(1, FIRST, b).index_add(1, LAST, s),
    "scatter": lambda b, s: s.repeat(1, 2).scatter(1, FIRST.expand(len(b), 4), b),
    "masked_scatter": lambda b, s: s.repeat(1, 2).masked_scatter(torch.arange(8) < 4, b),
    "slice_scatter": lambda b, s: s.repeat(1, 2).slice_scatter(b, 1, 0, 4),
    "where": lambda b, s: torch.where(torch.arange(8) < 4, b.repeat(1, 2), s.repeat(1, 2)),
    "column_stack": lambda b, s: torch.column_stack([b, s]),
    "nested": lambda b, s: torch.cat([torch.stack([b, s], 1).flatten(1)] * 2)[: len(b)],
    "then_scaled": lambda b, s: torch.cat([b, s], 1) / 2,
}


def detector(join, size):
    def forward(m, x):
        return join(m.boxes(x).sigmoid() * size, m.scores(x).sigmoid())

    return Net(forward, boxes=nn.Linear(16, 4), scores=nn.Linear(16, 4))


@pytest.mark.parametrize("join", JOINS)
def test_erased_scores_are_found_and_one_row_brings_them_back(join):
    model, x = detector(JOINS[join], 640), torch.randn(64, 16)
    analysis = qwidget.analyze(model, x)
    assert analysis.error().SQNR.item() > 30
    assert not analysis.quantized_model()(x)[:, 4:].any()
    (row,) = analysis.advice().query("cause == 'mixed_range_concat'").itertuples()
    analysis.apply(row)
    torch.testing.assert_close(analysis.quantized_model()(x)[:, 4:], model(x)[:, 4:], atol=0.03, rtol=0)
    assert "mixed_range_concat" not in set(analysis.advice().cause)


@pytest.mark.parametrize("join", JOINS)
def test_parts_of_one_size_are_no_fault(join):
    assert qwidget.analyze(detector(JOINS[join], 1.5), normal(64, 16)).advice().empty


def test_a_part_that_is_scaled_in_place_erases_the_rest():
    def forward(m, x):
        out = m.head(x).sigmoid()
        out[:, :4] *= 640
        return out

    table = qwidget.analyze(Net(forward, head=nn.Linear(16, 8)), normal(64, 16)).advice()
    assert list(table.cause) == ["mixed_range_concat"]
    assert "erases the part that comes from sigmoid" in table.message[0]


def test_small_values_that_are_overwritten_unread_are_no_fault():
    def forward(m, x):
        out, large = m.small(x), m.large(x) * 640
        out[:, :4], out[:, 4:] = large[:, :4], large[:, 4:]
        return out

    model = Net(forward, small=nn.Linear(16, 8), large=nn.Linear(16, 8))
    assert qwidget.analyze(model, normal(64, 16)).advice().empty


def test_a_join_is_found_at_the_input_of_the_layer_that_reads_it():
    model = Net(lambda m, x: m.head(torch.cat([x * 640, x.sigmoid()], 1)), head=nn.Linear(32, 4))
    model.head.weight.data[:, :16] /= 640
    table = qwidget.analyze(model, normal(64, 16), backend="matmul").advice()
    assert ["head", "input", "mixed_range_concat"] in table.iloc[:, :3].to_numpy().tolist()
