"""Tensors that become text, and names that are no proper text."""

import io
import logging

import pytest
import torch
from torch import nn

import qwidget
from tests import zoo
from tests.zoo import Wired

LOG = logging.getLogger(__name__)


def through_a_file(peak):
    print(f"{peak:.3f}", file=(file := io.StringIO()))
    return float(file.getvalue())


def through_a_named_file(peak):
    file = io.StringIO()
    print(f"{peak:.3f}", file=file)
    return float(file.getvalue())


def while_printing(peak):
    print(text := f"{peak:.3f}")
    return float(text)


def within_a_printed_text(peak):
    kept = []
    print(f"{kept.append(f'{peak:.3f}')}")
    return float(kept[0])


def with_a_print_of_its_own(peak):
    kept = []
    print = kept.append
    print(f"{peak:.3f}")
    return float(kept[0])


@pytest.mark.parametrize(
    "read",
    [
        lambda peak: float(f"{peak:.3f}"),
        lambda peak: float(format(peak)),
        lambda peak: float(str(peak)[7:-1]),
        lambda peak: float(repr(peak[None])[8:-2]),
        through_a_file,
        through_a_named_file,
        while_printing,
        within_a_printed_text,
        with_a_print_of_its_own,
    ],
)
def test_a_value_that_is_read_back_from_text_is_no_constant(read):
    torch.manual_seed(0)
    model, x = Wired(lambda m, x: (h := m.a(x)) / read(h.max()), **zoo.linears()).requires_grad_(False), zoo.rows()
    analysis = qwidget.analyze(model, x)
    analysis.set_dtype("div", "fp32")
    analysis.configure("a", range=0.3)
    found = analysis.quantized_model()(x)
    assert found.max() == pytest.approx(1, abs=0.01)
    assert analysis.error().L1["0"] == pytest.approx((model(x) - found).abs().mean().item())


def test_printing_and_logging_leave_the_model_replayed(capsys, caplog):
    calls = []

    def run(m, x):
        calls.append(None)
        h = m.a(x)
        print(h)
        print("peak", f"{h.max():.3f} of {h.numel()}", str(h.min()) + "!", "{}".format(h.sum()), flush=True)  # noqa: UP032
        LOG.warning("mean %s", h.mean())
        LOG.warning(f"row {h[0]!r}")
        return m.b(h)

    analysis = qwidget.analyze(Wired(run, **zoo.linears()), zoo.rows())
    analysis.sensitivity()
    assert len(calls) == 1
    assert "peak" in capsys.readouterr().out
    assert "mean tensor(" in caplog.text


def test_a_lone_surrogate_in_a_name_is_spelled_out(tmp_path):
    odd = "a\ud800"
    model = Wired(lambda m, x: {odd: m.parts[odd](x[odd])}, parts=nn.ModuleDict({odd: nn.Linear(6, 2)}))
    data = [({odd: zoo.rows()},)]
    analysis = qwidget.analyze(model, data)
    analysis.set_dtype("parts.a\\ud800", "qint16")
    assert "output a\\ud800" in analysis.summary().encode().decode()
    analysis.to_html(tmp_path / "report.html")
    analysis.recipe.save(tmp_path / "recipe.json")
    analysis.save(tmp_path / "work.qwidget")
    assert qwidget.Recipe.load(tmp_path / "recipe.json") == analysis.recipe
    assert qwidget.load(tmp_path / "work.qwidget", model, data).error().equals(analysis.error())
    assert list(analysis.quantized_model()(*data[0])) == [odd]
