"""Under the serving presets, what is simulated and offered is what vLLM loads."""

import itertools
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError, Recipe
from qwidget.export.pretrained import obstacles
from qwidget.recipes.partners import what_ifs
from qwidget.widgets.panels.dtypes import quick_dtypes
from tests.export.test_pretrained import BATCH, IDS, SIZES, gpt2, llama, loaded_logits, logits

pytestmark = pytest.mark.filterwarnings("ignore")

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
JOINTS = [[f"{ATTENTION}.{part}_proj" for part in "qkv"], [f"{MLP}.gate_proj", f"{MLP}.up_proj"]]
STATIC, NVFP4 = Backend.preset("w8a8", dynamic=False), Backend.preset("w4a16", weights="nvfp4")


def joints(model, batch):
    layout = qwidget.analyze(model, batch, backend="w4a16")._plan.layout
    groups = {tuple(site.name.rpartition(".")[2] for site in group) for group in layout.joint.values()}
    return {group for group in groups if len(group) > 1}


def lopsided(dtype=torch.float32, **changes):
    model = llama(dtype, **changes)
    model.get_submodule(f"{ATTENTION}.v_proj").weight.data *= 8
    return model


class Reader(nn.Module):
    """Cross-attention, where the query reads another tensor, beside a router that reads the same one."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.gate = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, memory):
        return self.q_proj(x) * self.k_proj(memory.float()) + self.v_proj(memory.contiguous()) * self.gate(memory)


def test_layers_are_joint_if_they_read_one_tensor_and_vllm_knows_their_names():
    assert joints(llama(), BATCH) == {("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")}
    assert joints(hf.BertModel(hf.BertConfig(vocab_size=32, **SIZES)), BATCH) == {("query", "key", "value")}
    assert joints(Reader(), (torch.randn(2, 8), torch.randn(2, 8))) == {("k_proj", "v_proj")}


def test_w4a16_takes_the_largest_group_that_divides_each_layer_but_not_in_an_old_recipe():
    widths = [256, 192, 96, 40]
    model, x = nn.Sequential(*map(nn.Linear, widths, [*widths[1:], 4])), torch.randn(2, 256)
    analysis = qwidget.analyze(model, x, backend="w4a16")
    assert analysis.sites().group_size.fillna(0).tolist() == [128, 64, 32, 0]
    assert analysis.sites().granularity.iloc[-1] == "channel"
    for version in (1, 2):
        old = Recipe.from_json(json.dumps({"format": "qwidget-recipe", "version": version, "backend": "w4a16"}))
        assert old.backend == Backend.preset("w4a16", group_size=128, joint_layers=False)
        assert Recipe.from_json(old.to_json()) == old
    assert qwidget.analyze(model, x, recipe=old).sites().group_size.tolist() == [128] * 4


def test_joint_layers_share_the_nvfp4_global_scale_after_a_rescaling_too(tmp_path):
    model = lopsided(torch.bfloat16)
    analysis = qwidget.analyze(model, BATCH, backend=NVFP4)
    analysis.configure("*.down_proj", rescale=0.5)  # it changes the rows of up_proj, and not those of gate_proj
    analysis.export_pretrained(tmp_path / "out")
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    found = [{float(tensors[f"{name}.weight_global_scale"]) for name in joint} for joint in JOINTS]
    peak = float(model.get_submodule(JOINTS[0][2]).weight.abs().max())
    assert [*found[0], len(found[1])] == [pytest.approx(448 * 6 / peak), 1]
    simulated = logits(analysis.quantized_model())
    assert (loaded_logits(tmp_path / "out") - simulated).norm() < 0.1 * (logits(model) - simulated).norm()
    analysis.save(tmp_path / "saved")
    assert qwidget.load(tmp_path / "saved")._plan.setting.key == analysis._plan.setting.key

    apart = qwidget.analyze(model, BATCH, backend=Backend.preset("w4a16", weights="nvfp4", joint_layers=False))
    with pytest.warns(UserWarning, match="for transformers only.*q_proj"):
        apart.export_pretrained(tmp_path / "out")
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert len({float(tensors[f"{name}.weight_global_scale"]) for name in JOINTS[0]}) == 3


def test_joint_fp8_weights_with_one_scale_each_share_it():
    analysis = qwidget.analyze(lopsided(), BATCH, backend=Backend.preset("fp8_dynamic", per_channel=False))
    assert analysis.sites().query("fake_stub_type == 'weight' and op_name in @JOINTS[0]").scale.nunique() == 1


def assert_joint_sites_agree(analysis):
    sites = analysis.sites()
    for joint in JOINTS:
        for stub, rows in sites[sites.op_name.isin(joint)].groupby("fake_stub_type"):
            columns = ["dtype", "granularity", "group_size", "dynamic", *["scale"] * (stub == "input")]
            assert len(rows[columns].drop_duplicates()) == 1
    assert not what_ifs(analysis._plan)
    assert not obstacles(analysis._study, analysis._plan)


@pytest.mark.parametrize("backend", ["w4a16", "w8a8"])
def test_tune_moves_joint_layers_together(backend):
    analysis = qwidget.analyze(lopsided(), BATCH, backend=backend)
    analysis.tune(max_promoted=3)
    assert {edit.op for edit in analysis.recipe.edits} >= {JOINTS[0][2]}
    assert_joint_sites_agree(analysis)
    analysis.reset()
    analysis.tune(max_promoted=3, skip_prefixes=JOINTS[0][0])
    assert analysis.recipe.edits
    assert {edit.op for edit in analysis.recipe.edits}.isdisjoint(JOINTS[0])


def test_advice_and_repair_give_joint_layers_one_input_range():
    model = lopsided()
    model.model.embed_tokens.weight.data[0, 0] = 50  # only calibration sees the token that stands out
    model.model.layers[0].input_layernorm.weight.data[0] = 10
    model.model.embed_tokens.weight.data[1:, 0] = 0
    data, calibration = {"input_ids": IDS.clamp(min=1)}, BATCH
    analysis = qwidget.analyze(model, data, calibration=calibration, backend=STATIC)
    row = analysis.advice().query("op_name in @JOINTS[0]").iloc[0]
    analysis.apply(row)
    assert {edit.op for edit in analysis.recipe.edits} >= set(JOINTS[0])
    assert_joint_sites_agree(analysis)
    analysis.reset()
    analysis.repair("ranges")
    assert {edit.op for edit in analysis.recipe.edits} >= set(JOINTS[0])
    assert_joint_sites_agree(analysis)


@pytest.fixture(scope="module")
def static():
    return qwidget.analyze(llama(), BATCH, backend=STATIC)


def test_a_click_takes_the_partners_along_and_a_split_by_hand_is_marked(static):
    dashboard = static.widget(background=False)
    session, (gate, up) = dashboard._session, JOINTS[1]
    for stub in ("weight", "input"):
        session.flip([(gate, "weight")], "fp32")
        assert {edit.site for edit in static.recipe.edits} == {*itertools.product(JOINTS[1], ("weight", "input"))}
        session.flip([(up, stub)], "qint8")
        assert not static.recipe.edits
    assert [each.dtype for each in quick_dtypes(static._plan, static._plan.layout.sites[0])] == ["fp32"]  # the table
    static.set_dtype(gate, "fp32")
    assert {site.name for site in what_ifs(static._plan)} == {gate, up}
    dashboard.close()


BY_HAND = {
    r"q_proj, .*k_proj and .*v_proj as one, so their inputs": ("*.v_proj", {"stub": "input", "range": 1.0}),
    r"gate_proj and .*up_proj as one, so their weights": ("*.up_proj", {"stub": "weight", "per_channel": False}),
    r"o_proj.*input on float weights": ("*.o_proj", {"stub": "weight", "dtype": "fp32"}),
    r"o_proj.*affine weights": ("*.o_proj", {"stub": "weight", "symmetric": False}),
    r"o_proj.*dynamic per tensor": ("*.o_proj", {"stub": "input", "dynamic": "tensor"}),
    r"embed_tokens.*embedding": ("*.embed_tokens", {"dtype": "qint8"}),
}


@pytest.mark.parametrize("message", BY_HAND)
def test_what_vllm_would_not_run_is_a_what_if_and_is_not_written(static, message, tmp_path):
    static.reset()
    static.configure(BY_HAND[message][0], **BY_HAND[message][1])
    assert "what-if" in static.summary()
    with pytest.raises(QwidgetError, match=message) as refusal:
        static.export_pretrained(tmp_path / "out")
    assert str(refusal.value) == "\n".join(obstacles(static._study, static._plan))
    assert not list(tmp_path.iterdir())


def test_mx_weights_and_conv1d_are_named_beforehand():
    mx = qwidget.analyze(llama(torch.bfloat16), BATCH, backend=Backend.preset("w4a16", weights="mxfp4"))
    assert "quantizes the inputs too" in obstacles(mx._study, mx._plan)[0]
    old = qwidget.analyze(gpt2(), BATCH, backend="w4a16")
    assert "Conv1D" in obstacles(old._study, old._plan)[0]


def test_a_quantized_head_is_a_target_by_name(tmp_path):
    """To vLLM the head is no `Linear`."""
    analysis = qwidget.analyze(llama(tie_word_embeddings=False), BATCH, backend=Backend.preset("w4a16", group_size=32))
    analysis.set_dtype("lm_head", "qint4")
    analysis.export_pretrained(tmp_path)
    (group,) = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert "lm_head" in group["targets"]
