"""The CPU runs what an accelerator does, so what would be slow or large there is counted here."""

import pandas as pd
import pytest
import torch
from torch import nn

import qwidget
from qwidget.numerics.packed import Packed
from qwidget.simulation.running.cache import WEIGHTS
from tests.dispatch import Work

WIDTH, VOCABULARY, TOKENS = 64, 4096, 256


class Language(nn.Module):
    """It returns a cache beside its logits, as a transformers model does."""

    def __init__(self, layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))

    def forward(self, input_ids):
        x, cache = self.embed(input_ids), []
        for layer in self.layers:
            cache.append(layer(x))
            x = x + cache[-1].tanh()
        return {"logits": self.head(x), "past_key_values": cache}


def analyze(layers, backend="w8a8", **options):
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (2, TOKENS // 2))
    return qwidget.analyze(Language(layers), ids, backend=backend, **options)


def counted(function):
    with Work() as work:
        function()
    return work


def flip(analysis):
    analysis.set_dtype("layers.0", "qint16", "weight")
    return analysis.error()


def test_a_cell_makes_no_float64_copy():
    analysis = analyze(2)
    work = counted(lambda: analysis.sensitivity("head", variants=[]))
    assert 0 < work.float64 < TOKENS * VOCABULARY / 10


@pytest.mark.parametrize("backend", ["w8a8", "symmetric"])
def test_a_flip_waits_and_uploads_no_more_for_more_sites(backend):
    def work(layers):
        analysis = analyze(layers, backend, memory_limit=0)
        analysis.error()
        return counted(lambda: flip(analysis))

    few, many = work(2), work(8)
    assert few.waits == many.waits <= 3
    assert few.uploaded == many.uploaded


def test_an_estimate_reads_its_dots_at_once_and_uploads_its_probes_as_bits():
    def work(layers):
        analysis = analyze(layers, "w4a16")
        analysis.sites()
        return counted(lambda: analysis.sensitivity(variants=[], metrics="KL", method="estimate"))

    few, many = work(1), work(3)
    # Only a CPU looks for dead rows and for known results; the replay is checked output by output.
    assert len({each.waits - each.kernels["nonzero"] - each.kernels["equal"] for each in (few, many)}) == 1
    assert many.uploaded == few.uploaded < 1.1 * TOKENS * VOCABULARY  # bytes, for the eight probes of a small model


def test_error_needs_little_beside_the_logits():
    analysis = analyze(2, "w4a16")
    analysis._study.simulator.cache.limit = 0
    assert counted(analysis.error).peak < 2 * TOKENS * VOCABULARY * 4


def test_a_sweep_holds_the_logits_of_one_cell_at_a_time():
    analysis = analyze(2, "w4a16")
    analysis._study.simulator.cache.limit = 0
    work = counted(lambda: analysis.sensitivity("layers.1", variants=["qint8", "qint3"]))
    assert work.peak < 2 * TOKENS * VOCABULARY * 4


def test_a_cell_scores_caches_only_when_one_is_named(tmp_path):
    def sweep(analysis, outputs=None):
        return analysis.sensitivity("layers.", output_names=outputs, variants="restored", metrics="SQNR")

    analysis, untouched, cache = *(analyze(2, "w4a16", objective="SQNR") for _ in range(2)), "past_key_values.1"
    analysis.error()
    with Work() as work:
        logits = sweep(analysis, "logits")
    assert work.kernels["linalg_vector_norm"] == 4 * 3 * TOKENS * VOCABULARY >> 17  # four cells, in chunks
    analysis.save(tmp_path / "a")
    assert sweep(qwidget.load(tmp_path / "a")).equals(logits)
    assert len(qwidget.load(tmp_path / "a").error().dropna(subset="SQNR")) == 3
    with pytest.raises(qwidget.QwidgetError, match="not saved"):
        sweep(qwidget.load(tmp_path / "a"), cache)
    named = sweep(analysis, cache)
    assert named.exact.all()
    assert named.current_SQNR.between(10, 40).all()
    assert named.equals(sweep(untouched).query("output == @cache").reset_index(drop=True))
    analysis.save(tmp_path / "a")
    assert sweep(qwidget.load(tmp_path / "a"), cache).equals(named)


def chain(layers, width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(width, width), nn.Tanh())))


def test_per_layer_holds_a_few_layers_at_a_time():
    x = torch.randn(512, WIDTH, generator=torch.Generator().manual_seed(0))
    analysis = qwidget.analyze(chain(40), x, memory_limit=4 * x.nbytes)
    analysis.error()
    with Work() as work:
        table = analysis.compare_per_layer()
    assert work.peak < 40 * x.nbytes  # each model has 80 activations
    assert work.kernels["addmm"] <= 3 * 40
    pd.testing.assert_frame_equal(table, qwidget.analyze(chain(40), x).compare_per_layer(), check_exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "choices",
    [
        {"dtype": "qint4", "group_size": 32},
        {"dtype": "qint4", "group_size": 48, "symmetric": False},
        {"dtype": "qint4", "group_size": 32, "rounding": "gptq", "rescale": 0.5},
        {"dtype": "qint8"},
        {"dtype": "fp8"},
        {"dtype": "nf4"},
        {"dtype": "nvfp4"},
    ],
    ids=lambda choices: "-".join(map(str, choices.values())),
)
def test_weights_that_have_no_room_as_floats_are_kept_as_codes(choices, dtype):
    model = nn.Sequential(*(each for _ in range(4) for each in (nn.LayerNorm(128), nn.Linear(128, 128)))).to(dtype)
    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    tight, roomy = (qwidget.analyze(model, x, backend="weight_only", memory_limit=limit) for limit in ("160kB", "1GB"))
    for analysis in (tight, roomy):
        analysis.configure(["1", "3", "5", "7"], stub="weight", **choices)
        analysis.error()
        analysis.set_dtype("1", "fp32")
    with Work() as work:
        error = tight.error()
    assert work.kernels["amin"] == work.kernels["hardshrink"] == 0  # no weight was quantized again
    pd.testing.assert_frame_equal(error, roomy.error(), check_exact=True)
    for analysis, expected in ((tight, True), (roomy, False)):
        kept = analysis._study.simulator.cache._entries[WEIGHTS].values()
        assert any(isinstance(entry.weight, Packed) for entry, _ in kept) == expected
