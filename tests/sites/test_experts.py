"""Mixtures of experts: each expert has its own sites, and a rare one is named."""

import copy
import json

import pytest
import torch
import transformers as hf
from torch import nn

import qwidget
from qwidget import Backend, Recipe
from qwidget.recipes.edit import Edit
from qwidget.recipes.partners import what_ifs, with_partners

IDS = torch.randint(3, 32, (4, 24), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS}
STATIC = Backend.preset("w8a8", dynamic=False)
EXPERTS = "model.layers.0.mlp.experts"
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 32}
KINDS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4},
}


def mixture(kind="qwen3_moe", **changes):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_experts_per_tok": 2, "use_cache": False}
    config = hf.AutoConfig.for_model(kind, **sizes | KINDS[kind] | {"initializer_range": 0.1} | changes)
    return hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def routed(model, batch, layer=0):
    """The tokens of each expert, from the model's own router."""
    found = []
    with model.model.layers[layer].mlp.experts.register_forward_pre_hook(lambda _, args: found.append(args[1])):
        model(**batch)
    return found[0].flatten().bincount(minlength=4).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_each_expert_is_quantized_as_by_hand_and_the_router_stays_float(kind):
    model = mixture(kind, num_hidden_layers=2, experts_implementation="eager" if kind == "mixtral" else None)
    analysis = qwidget.analyze(model, BATCH, backend=Backend.preset("w4a16", group_size=None), objective="SQNR")
    floats = analysis.sites().query("dtype == 'fp32' and op_name.str.contains('layers.0')").op_name
    routers = {"qwen2_moe": ["gate", "shared_expert_gate"], "gpt_oss": ["router"]}.get(kind, ["gate"])
    assert [name.split(".")[4] for name in floats] == routers
    analysis.set_dtype("*", "fp32")
    torch.testing.assert_close(analysis.quantized_model()(**BATCH).logits, model(**BATCH).logits)

    analysis.set_dtype(f"{EXPERTS}.2.down_proj", "qint4")
    by_hand = copy.deepcopy(model)
    stack = by_hand.get_submodule(EXPERTS)
    weight = stack.down_proj[2].T if stack.is_transposed else stack.down_proj[2]
    zeros = torch.zeros(len(weight), dtype=torch.int32)
    weight.copy_(torch.fake_quantize_per_channel_affine(weight, weight.abs().amax(1) / 7.5, zeros, 0, -8, 7))
    expected = (by_hand(**BATCH).logits - model(**BATCH).logits).abs().mean()
    assert analysis.error().L1["logits"] == pytest.approx(float(expected), rel=1e-3)
    # A replay follows the tokens that quantization sends to other experts.
    analysis.reset()
    expected = (analysis.quantized_model()(**BATCH).logits - model(**BATCH).logits).abs().mean()
    assert analysis.error().L1["logits"] == pytest.approx(float(expected), rel=1e-4)
    assert "fallback" not in set(analysis.coverage().op_type)


def test_the_rows_of_experts_are_compared_only_while_they_belong_to_the_same_tokens():
    analysis = qwidget.analyze(mixture(), BATCH, backend="w4a16")
    table = analysis.compare_per_layer().set_index("op_name").SQNR
    assert table[[f"{EXPERTS}.0.down_proj", f"{EXPERTS}.cat"]].isna().all()
    assert table[f"{EXPERTS}.sum"] > 3
    analysis.set_dtype("*.self_attn.*", "fp32")
    assert analysis.compare_per_layer().set_index("op_name").SQNR[f"{EXPERTS}.0.down_proj"] > 10


@pytest.fixture(scope="module")
def skewed():
    """Calibration sees a few tokens of two kinds, which never reach some expert."""
    model, calibration = mixture(), {"input_ids": torch.tensor([[5] * 40, [5] * 36 + [8] * 4])}
    return model, qwidget.analyze(model, BATCH, calibration=calibration, backend=STATIC), routed(model, calibration)


def test_a_rare_expert_is_named_and_takes_the_range_of_its_layer(skewed, tmp_path):
    _, analysis, counts = skewed
    rare = [expert for expert, count in enumerate(counts) if count < 32]
    assert 0 in counts
    analysis.save(tmp_path / "saved")
    for each in (analysis, qwidget.load(tmp_path / "saved")):
        assert all(f"{EXPERTS}.{expert} ({counts[expert]} token" in each.summary() for expert in rare)
        assert len(each.coverage().query("op_type == 'expert'")) == len(rare)
    scales = analysis.sites().query("fake_stub_type == 'input' and op_name.str.endswith('down_proj')").scale.tolist()
    assert len(set(scales)) > 1
    assert all(scales[expert] >= max(scales) for expert in rare)


def test_padding_is_not_among_an_experts_tokens():
    model, real = mixture(), (torch.arange(24) < 7).long().expand(4, -1)
    summary = qwidget.analyze(model, {"input_ids": IDS * real, "attention_mask": real}, backend="w4a16").summary()
    for expert, count in enumerate(routed(model, {"input_ids": IDS[:, :7]})):
        assert f"{EXPERTS}.{expert} ({count} token" in summary


def test_a_rare_expert_keeps_its_range_when_the_others_are_rescaled(skewed):
    model, _, counts = skewed
    calibration = {"input_ids": torch.tensor([[5] * 40, [5] * 36 + [8] * 4])}
    analysis = qwidget.analyze(model, BATCH, calibration=calibration, backend=STATIC)
    inputs = "fake_stub_type == 'input' and op_name.str.endswith('down_proj')"
    before = analysis.sites().query(inputs).scale
    analysis.configure("*.down_proj", rescale=0.5)
    assert (analysis.sites().query(inputs).scale == before).tolist() == [count < 32 for count in counts]


def test_repairs_fit_each_expert_that_has_enough_tokens(skewed):
    model, _, counts = skewed
    calibration = {"input_ids": torch.tensor([[5] * 40, [5] * 36 + [8] * 4])}
    analysis = qwidget.analyze(model, calibration | {}, calibration=calibration, backend="w4a16")
    result = analysis.repair("gptq")
    fitted = {edit.op for edit in analysis.recipe.edits if "experts" in edit.op}
    assert {int(name.split(".")[5]) for name in fitted} == {expert for expert, n in enumerate(counts) if n >= 32}
    assert result.skipped.reason.str.contains("only 0 tokens").any()


class Looped(nn.Module):
    """Its first expert gets all but three rows, the second those, the third none, and the fourth never runs."""

    def __init__(self, expert):
        super().__init__()
        self.experts = nn.ModuleList(expert() for _ in range(4))

    def forward(self, x):
        return torch.cat([expert(rows) for expert, rows in zip(self.experts, x.tensor_split([-3, 50]), strict=False)])


@pytest.mark.parametrize("reads_tokens", [True, False])
def test_rare_experts_in_modules_of_their_own_are_counted_and_take_the_range_of_their_layer(reads_tokens):
    x = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    x[0, 0] = 9
    model = nn.Sequential(*[nn.Embedding.from_pretrained(x)] * reads_tokens)
    model.add_module("m", Looped(lambda: nn.Linear(8, 8)))
    analysis = qwidget.analyze(model, torch.arange(50) if reads_tokens else x, backend=STATIC)
    assert "m.experts.2 (0 tokens), m.experts.3 (0 tokens), m.experts.1 (3 tokens)." in analysis.summary()
    assert ("may clip" in analysis.summary()) != reads_tokens
    peaks = analysis.sites().query("fake_stub_type == 'input'").scale * 127.5
    assert peaks.tolist() == pytest.approx([9, 9 if reads_tokens else float(x[-3:].abs().max()), 9])


def test_experts_without_a_linear_layer_have_no_count_of_tokens():
    assert "token" not in qwidget.analyze(Looped(lambda: nn.Conv1d(2, 2, 1)), torch.randn(50, 2, 4)).summary()


def test_experts_change_their_scheme_together_but_go_to_float_by_the_layer():
    analysis = qwidget.analyze(mixture(num_hidden_layers=2), BATCH, backend="w4a16")
    # vLLM has one scheme for both layers of an expert, so the narrower one decides the groups.
    assert set(analysis.sites().query("op_name.str.contains('experts')").group_size) == {32}
    plan = analysis._plan
    for dtype, count in (("qint8", 16), ("fp32", 8)):
        moved = plan.with_edits(with_partners(plan, [Edit(f"{EXPERTS}.1.down_proj", "weight", dtype=dtype)]))
        assert (len(moved.edits), what_ifs(moved)) == (count, {})
    assert what_ifs(plan.with_edits([Edit(f"{EXPERTS}.1.down_proj", "weight", dtype="qint8")]))
    analysis.tune({"KL": analysis.error().KL["logits"] / 50})
    assert set(analysis.sites().query("op_name.str.contains('experts')").dtype) == {"qint8"}


def test_a_recipe_of_version_2_keeps_its_stacks_and_its_quantized_router(tmp_path):
    edit = {"op": f"{EXPERTS}.grouped_mm", "stub": "weight", "dtype": "qint8"}
    old = Recipe.from_json(json.dumps({"format": "qwidget-recipe", "version": 2, "backend": "w4a16", "edits": [edit]}))
    model = mixture(experts_implementation="grouped_mm")
    analysis = qwidget.analyze(model, BATCH, recipe=old)
    dtypes = analysis.sites().query("op_name.str.contains('mlp')").dtype
    assert dtypes.tolist() == ["qint4", "qint8", "qint4"]
    analysis.save(tmp_path / "saved")
    resumed = qwidget.load(tmp_path / "saved", model, BATCH)
    assert resumed._plan.setting.key == analysis._plan.setting.key
    assert "stacked_experts=True" in resumed.recipe.to_python()
