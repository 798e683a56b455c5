"""Faults that a user meets with no options: float16, a rare expert, a free repair, and a backend that nobody ships."""

import pytest
import torch
import transformers as hub
from torch import nn

import qwidget


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x):
        result = torch.zeros_like(x)
        for expert, rows in zip(self.experts, (x[:, 0] < 0.5, x[:, 0] >= 0.5), strict=True):
            if rows.any():
                result[rows] = expert(x[rows])
        return result


@pytest.mark.parametrize("tokens", [1, 3])
def test_an_expert_that_calibration_hardly_reached_is_found_to_clip(tokens):
    pool = torch.randn(600, 32)
    calibration = [pool[pool[:, 0] < 0.5], pool[pool[:, 0] >= 0.5][:tokens]]
    backend = qwidget.Backend.preset("w8a8", dynamic=False)
    analysis = qwidget.analyze(Routed(), torch.randn(300, 32), calibration=calibration, backend=backend)
    row = analysis.advice().iloc[0]
    assert (row.op_name, row.cause) == ("experts.1", "clipping")
    assert f"only {32 * tokens} values" in row.message
    assert row.gain_db > 3


def overflowing(gain=3e4):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8)).requires_grad_(
        False
    )
    model[0].weight[0] *= 1e3
    model[1].weight[0, 0] = gain
    return model.half()


def test_advice_names_the_op_that_overflows_float16():
    row = qwidget.analyze(overflowing(), torch.randn(16, 32).half(), backend="weight_only").advice().iloc[0]
    assert (row.op_name, row.cause) == ("1", "non_finite")
    assert "overflows float16" in row.message
    assert "bfloat16" in row.fix


def test_repair_and_tune_do_not_blame_quantization_for_an_overflow():
    analysis = qwidget.analyze(overflowing(), torch.randn(16, 32).half(), backend="weight_only")
    assert "already NaN or infinite" in str(analysis.tune({"SQNR": 30}))
    with pytest.raises(qwidget.QwidgetError, match="already NaN or infinite"):
        analysis.repair()


def test_a_division_by_zero_is_not_blamed_on_float16():
    model, x = nn.Linear(8, 8).half(), torch.randn(16, 8).half()
    analysis = qwidget.analyze(model, x, backend="weight_only", forward=lambda model, x: 1 / model(x).relu())
    assert "float16" not in analysis.advice().query("cause == 'non_finite'").message.iloc[0]


def with_an_outlier_channel(size):
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).requires_grad_(False)
    model[0].weight[3] = size
    return model


@pytest.mark.parametrize(
    ("backend", "balanced"),
    [("w8a8", True), (qwidget.Backend.preset("w4a16", group_size=32), False)],
)
def test_a_rescaling_is_advice_under_dynamic_ranges_and_groups(backend, balanced):
    model = with_an_outlier_channel(12 if balanced else 40)
    model[1].weight[:, 3] /= 12 if balanced else 40
    analysis = qwidget.analyze(model, torch.randn(64, 64), calibration=torch.randn(256, 64), backend=backend)
    before, cost = analysis.error().SQNR.iloc[0], analysis.cost()
    assert (before > 30) == balanced  # healthy already
    row = next(row for row in analysis.advice().itertuples() if "Rescale" in row.fix)
    analysis.apply(row)
    assert analysis.error().SQNR.iloc[0] - before == pytest.approx(row.gain_db)
    assert row.gain_db > 3
    assert analysis.cost().equals(cost)


class Encoder(nn.Module):
    """A massive activation on the residual stream, as trained encoders have."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).requires_grad_(False)
        self.layer.linear2.bias[3] = 300
        self.layer.norm2.weight[:], self.layer.norm2.weight[3] = 40, 0.1

    def forward(self, x):
        return self.layer(x)


def test_a_transformer_that_static_ranges_ruin_is_told_the_error_under_the_backend_that_suits_it():
    model, x = Encoder().eval(), torch.randn(4, 8, 32)
    shipped = qwidget.analyze(model, x, backend="onnxruntime_dynamic")
    (row,) = qwidget.analyze(model, x).advice().query("cause == 'unsuited_backend'").itertuples()
    assert f'backend="onnxruntime_dynamic", where the output is at {shipped.error().SQNR.iloc[0]:.1f} dB' in row.fix
    assert "unsuited_backend" not in set(shipped.advice().cause)


def test_outliers_before_joint_layers_get_their_rescaling_first():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hub.LlamaForCausalLM(hub.LlamaConfig(vocab_size=64, **sizes)).eval().requires_grad_(False)
    layer = model.model.layers[0]
    layer.input_layernorm.weight[5] = 50
    for reader in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
        reader.weight[:, 5] /= 50
    data, calibration = torch.randint(64, (2, 4, 16))
    row = qwidget.analyze(model, data, calibration=calibration, backend="w8a8").advice().iloc[0]
    assert (row.cause, row.fix.startswith("Rescale"), row.gain_db > 10) == ("outliers", True, True)
