"""Another tool's model is read as it is: the simulation gives its logits, and a wrong pair is refused."""

import copy
import json
import shutil
import sys

import pytest
import torch
import transformers as hf
from torch import nn
from torchao import quantization as ao

import qwidget
from qwidget import QwidgetError
from qwidget.sites.given.checkpoints.bits import signed
from qwidget.sites.given.checkpoints.formats import compressed_tensors as reader
from tests.sites.checkpoints import (
    BATCH,
    INT4,
    INT8,
    LAYER,
    STATIC,
    altered,
    compressed,
    decibels,
    expert_by_expert,
    in_layout,
    language_model,
    loaded,
    logits,
    smoothed,
)

pytestmark = pytest.mark.filterwarnings("ignore")

FP8 = {"type": "float", "num_bits": 8}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
MXFP4 |= {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
TILES = FP8 | {"strategy": "block", "block_structure": [16, 32]}


@pytest.fixture(scope="module")
def llama():
    return language_model()


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    return compressed(llama, tmp_path_factory.mktemp("w4a16"), INT4 | {"symmetric": False})


def nearer_by(model, quantized, real):
    """How much nearer the simulation is to the real logits than those are to float, in dB."""
    analysis = qwidget.analyze(model, BATCH, quantized=quantized)
    assert analysis.sites().query("dtype != 'fp32'").given.all()
    check = analysis._study.description.check
    if check is not None:  # the model that analyze ran is the real one
        assert check.real_db == pytest.approx(decibels(logits(model), real), abs=0.01), check
    return decibels(real, logits(analysis.quantized_model())) - decibels(logits(model), real)


@pytest.mark.parametrize(
    ("weights", "inputs", "dtype", "least"),
    [
        (INT4 | {"num_bits": 3, "symmetric": False}, None, torch.bfloat16, 25),
        (INT8, STATIC | {"symmetric": False}, torch.float32, 25),
        (TILES, FP8 | {"strategy": "group", "group_size": 32, "dynamic": True}, torch.float32, 25),
        (FP8 | {"strategy": "tensor"}, FP8 | STATIC, torch.float32, 25),
        (MXFP4, None, torch.bfloat16, 25),
        (NVFP4, NVFP4 | {"dynamic": "local"}, torch.bfloat16, 3),
    ],
)
def test_compressed_tensors_gives_the_logits_of_transformers(tmp_path, weights, inputs, dtype, least):
    model = language_model(dtype=dtype, tie_word_embeddings=True)
    real = loaded(compressed(model, tmp_path, weights, inputs, max_shard_size="20KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = logits(real)  # which unpacks it
    assert nearer_by(model, tmp_path, expected) > least
    assert nearer_by(model, real, expected) > least


def test_a_folder_is_checked_by_its_own_library_where_that_is_installed(llama, tmp_path, monkeypatch):
    folder, before = compressed(smoothed(llama), tmp_path, INT4), logits(llama)
    check = qwidget.analyze(llama, BATCH, quantized=folder)._study.description.check
    assert check.real_db == pytest.approx(decibels(before, logits(loaded(folder))), abs=1e-4)
    assert check.apart_db > 100
    assert torch.equal(logits(llama), before)
    with monkeypatch.context() as patch:  # a reader that is wrong shows
        patch.setattr(reader, "signed", lambda codes, bits: signed(codes, bits) // 2 * 2)
        assert "better than its quantizers imply" in qwidget.analyze(llama, BATCH, quantized=folder).summary()
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    assert qwidget.analyze(llama, BATCH, quantized=folder)._study.description.check is None


def test_gains_that_were_only_rounded_are_no_moved_factors(tmp_path):
    model = language_model("gemma2", torch.bfloat16)
    theirs = copy.deepcopy(model)
    for gain in (each for each in theirs.parameters() if each.dim() == 1):
        gain.data = (gain.data + 1) - 1  # as llm-compressor leaves them
    analysis = qwidget.analyze(model, BATCH, quantized=compressed(theirs, tmp_path, INT4))
    assert "moved" not in analysis.summary()
    analysis.configure(f"{LAYER}.mlp.up_proj", rescale=0.5)


def test_a_loaded_checkpoint_is_checked_and_stays_packed(llama, folder):
    real = loaded(folder)
    before = {name: x.clone() for name, x in real.state_dict().items()}
    analysis = qwidget.analyze(llama, BATCH, quantized=real)
    assert analysis._study.description.check.apart_db > 100
    assert "the real model is at" in analysis.summary()
    assert real.state_dict().keys() == before.keys()
    assert all(torch.equal(x, before[name]) for name, x in real.state_dict().items())
    assert torch.equal(logits(real), logits(loaded(folder)))


@pytest.mark.parametrize(
    ("method", "options"),
    [("gptq", {"shuffled": True}), ("gptq", {"bits": 3, "v2": True}), ("gptq", {"bits": 8}), ("awq", {})],
)
def test_the_gptq_and_awq_layouts(llama, tmp_path, method, options):
    assert nearer_by(llama, tmp_path, logits(in_layout(llama, tmp_path, method, **options))) > 60


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"load_in_4bit": True}, 60),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, 60),
        ({"load_in_8bit": True, "llm_int8_threshold": 2.5}, 3),
    ],
)
def test_bitsandbytes_loaded_and_saved(tmp_path, options, least):
    # Blocks of 64 cross the rows of down_proj. At an even width, bitsandbytes' AVX-512 kernel gets that wrong.
    model = language_model(intermediate_size=95)
    model.save_pretrained(tmp_path / "float")
    config = hf.BitsAndBytesConfig(**options)
    real = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config, device_map="cpu")
    real.save_pretrained(tmp_path / "saved")
    with pytest.raises(QwidgetError, match=r"already quantized.*quantized="):
        qwidget.analyze(real, BATCH)
    twin = copy.deepcopy(real).train("load_in_4bit" in options)  # or else some CPUs run 4 bits in bfloat16
    assert nearer_by(model, real, logits(twin)) > least
    assert nearer_by(model, tmp_path / "saved", logits(twin)) > least


@pytest.mark.parametrize(
    ("config", "least"),
    [
        (ao.Int8WeightOnlyConfig(), 60),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC), 60),
        (ao.Float8WeightOnlyConfig(), 60),
        (ao.Int8DynamicActivationInt8WeightConfig(), 6),
        (ao.Int8DynamicActivationIntxWeightConfig(), 25),
    ],
)
def test_torchao_with_a_tied_head_that_alone_is_quantized(config, least):
    model = language_model(tie_word_embeddings=True)
    real = copy.deepcopy(model)
    ao.quantize_(real, config)
    assert nearer_by(model, real, logits(real)) > least
    with pytest.raises(QwidgetError, match=r"already quantized.*quantized="):
        qwidget.analyze(real, BATCH)


@pytest.mark.parametrize(
    ("granularity", "dtype", "least"), [(ao.PerTensor(), torch.float32, 60), (ao.PerRow(), torch.bfloat16, 2)]
)
def test_torchao_float8_with_dynamic_inputs(monkeypatch, granularity, dtype, least):
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda _: None)  # its kernel runs on a CPU too
    model = language_model(dtype=dtype)
    real = copy.deepcopy(model)
    ao.quantize_(real, ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity))
    assert nearer_by(model, real, logits(real)) > least


@pytest.mark.parametrize("kind", ["fp4", "nf4"])
def test_a_bitsandbytes_weight_that_is_quantized_anew_gets_the_same_values(kind):
    from bitsandbytes import nn as bnb

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 32, bias=False)), torch.randn(8, 256)
    real = nn.Sequential(bnb.Linear4bit(256, 32, bias=False))
    weight = model[0].weight.data.clone()
    real[0].weight = bnb.Params4bit(weight, False, blocksize=128, compress_statistics=False, quant_type=kind).to("cpu")
    analysis = qwidget.analyze(model, x, quantized=real)
    theirs = analysis.quantized_model()(x)
    analysis.configure("0", given=False)
    assert decibels(theirs, analysis.quantized_model()(x)) > 80


def test_torchao_groups_in_a_conv():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval(), torch.randn(2, 8, 6, 6)
    real = copy.deepcopy(model)
    ao.quantize_(real, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(4)), lambda layer, _: layer is real[0])
    check = qwidget.analyze(model, x, quantized=real)._study.description.check
    assert check.apart_db > 100 > 30 > check.real_db


def test_fp8_tiles_as_deepseek_stores_them(llama, tmp_path):
    def rename(tensors):
        tensors.update({f"{name}_inv": tensors.pop(name) for name in list(tensors) if name.endswith("weight_scale")})

    folder = compressed(llama, tmp_path / "ct", TILES, FP8 | {"strategy": "group", "group_size": 32, "dynamic": True})
    renamed = altered(folder, tmp_path / "fp8", rename, quant_method="fp8", weight_block_size=[16, 32])
    assert nearer_by(llama, renamed, logits(loaded(folder))) > 25


def test_torchao_weights_with_float_offsets():
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)), torch.randn(8, 64)
    real = copy.deepcopy(model)
    ao.quantize_(real, PrototypeInt4WeightOnlyConfig(group_size=32))
    check = qwidget.analyze(model, x, quantized=real)._study.description.check
    assert check.apart_db > 100 > 30 > check.real_db


@pytest.mark.parametrize(("kind", "changes"), [("llama", {"attention_bias": True}), ("gemma2", {}), ("phi3", {})])
def test_moved_factors_are_recovered_and_are_no_error(tmp_path, kind, changes):
    model = language_model(kind, **changes)
    moved = smoothed(model)
    real = loaded(compressed(moved, tmp_path, INT4))
    analysis = qwidget.analyze(model, BATCH, quantized=tmp_path, objective="SQNR")
    assert decibels(logits(real), logits(analysis.quantized_model())) > 80
    for row in analysis.sensitivity(output_names="logits", variants="current").query("dtype != 'fp32'").itertuples():
        alone = copy.deepcopy(moved)
        alone.get_submodule(row.op_name).weight.data = real.get_submodule(row.op_name).weight.data
        assert row.current_SQNR == pytest.approx(decibels(logits(model), logits(alone)), abs=0.7), row.op_name
    analysis.set_dtype("*", "fp32")
    assert torch.equal(logits(analysis.quantized_model()), logits(model))


def test_experts_that_are_stored_one_by_one_and_smoothed(tmp_path):
    model = language_model("mixtral", num_local_experts=3)
    moved, s, t = copy.deepcopy(model), torch.rand(64) + 0.5, torch.rand(3, 128) * 2 + 0.2
    block = moved.model.layers[0]
    block.post_attention_layernorm.weight.data /= s
    block.mlp.gate.weight.data *= s
    block.mlp.experts.gate_up_proj.data *= s
    block.mlp.experts.gate_up_proj.data[:, 128:] /= t[..., None]
    block.mlp.experts.down_proj.data *= t[:, None]
    meant = expert_by_expert(moved, tmp_path)
    analysis = qwidget.analyze(model, BATCH, quantized=tmp_path)
    assert decibels(logits(meant), logits(analysis.quantized_model())) > 80
    assert analysis.sites().given.sum() == 6
    assert analysis.local_error().query("dtype == 'qint4'").SQNR.min() > 10


def test_other_prefixes(llama, folder, tmp_path):
    def with_prefix(tensors):
        tensors.update({f"language_model.{name}": tensors.pop(name) for name in list(tensors)})

    expected = logits(loaded(folder))
    assert nearer_by(llama, altered(folder, tmp_path, with_prefix), expected) > 60
    base = qwidget.analyze(llama.model, BATCH, quantized=folder).sites()
    assert base.given.sum() == 7
    assert base.op_name.iloc[-1] == "layers.0.mlp.down_proj"


@pytest.mark.parametrize("has_run", [False, True])
def test_a_loaded_checkpoint_is_not_taken_for_float(folder, has_run):
    model = loaded(folder)
    if has_run:
        logits(model)
    with pytest.raises(QwidgetError, match=r"already quantized, at model.layers.0.self_attn.q_proj.*quantized="):
        qwidget.analyze(model, BATCH)


def test_our_own_quantized_model_is_not_taken_for_float(llama):
    quantized = qwidget.analyze(llama, BATCH, backend="w4a16").quantized_model()
    with pytest.raises(QwidgetError, match=r"already quantized.*quantized_model\(\).*recipe="):
        qwidget.analyze(quantized, BATCH)


def test_factors_that_no_layer_takes_back_are_named_as_the_tools_mistake(tmp_path):
    gain = f"{LAYER}.post_attention_layernorm.weight"  # in Gemma it comes before a residual sum, not before the MLP
    gemma = language_model("gemma2")
    broken = altered(compressed(gemma, tmp_path / "sound", INT8), tmp_path, lambda x: x[gain].add_(0.3))
    with pytest.raises(QwidgetError, match=f"differ in {gain}.*check its mappings"):
        qwidget.analyze(gemma, BATCH, quantized=broken)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seed": 1}, "differ in the float weight of model.embed_tokens"),
        ({"intermediate_size": 64}, r"model.layers.0.mlp.gate_proj.weight has the shape \(64, 64\)"),
        ({"num_hidden_layers": 2}, "nothing for model.layers.1.self_attn.q_proj"),
        ({"num_hidden_layers": 0}, "the float model has no model.layers.0"),
        ({"rope_theta": 500000.0}, "rope_theta is 500000 in the config of one, and 10000 in"),
    ],
)
def test_another_model_is_refused_at_the_first_layer_that_shows_it(folder, changes, words):
    with pytest.raises(QwidgetError, match=f"do not belong together.*{words}"):
        qwidget.analyze(language_model(**changes), BATCH, quantized=folder)


def test_other_weights_under_the_same_embedding_are_refused(llama, folder):
    other = copy.deepcopy(llama)
    other.model.layers[0] = language_model(seed=1).model.layers[0]
    with pytest.raises(QwidgetError, match="q_proj has nothing in common"):
        qwidget.analyze(other, BATCH, quantized=folder)
    other = copy.deepcopy(llama)
    other.model.norm.weight.data *= 2
    with pytest.raises(QwidgetError, match="differ in the float weight of lm_head"):
        qwidget.analyze(other, BATCH, quantized=folder)


def test_a_rotation_between_two_layers_is_told_from_the_values(llama, tmp_path):
    turned, turn = copy.deepcopy(llama), torch.linalg.qr(torch.randn(16, 16))[0]
    attention = turned.model.layers[0].self_attn
    attention.v_proj.weight.data = torch.block_diag(turn, turn) @ attention.v_proj.weight.data
    attention.o_proj.weight.data @= torch.block_diag(*[turn.T] * 4)
    assert decibels(logits(llama), logits(turned)) > 80
    with pytest.raises(QwidgetError, match=r"is rotated.*v_proj shows it"):
        qwidget.analyze(llama, BATCH, quantized=compressed(turned, tmp_path, INT4))


def test_an_awq_activation_that_divides_by_the_factors(tmp_path):
    model, s = language_model("starcoder2"), torch.rand(128) * 4 + 0.25
    moved = copy.deepcopy(model)
    moved.model.layers[0].mlp.c_proj.weight.data *= s
    meant = in_layout(moved, tmp_path / "bare", "awq")
    meant.model.layers[0].mlp.act.register_forward_hook(lambda _, __, y: y / s)
    folder = altered(tmp_path / "bare", tmp_path / "whole", lambda x: x.update({f"{LAYER}.mlp.act.scales": s}))
    assert nearer_by(model, folder, logits(meant)) > 60
    with pytest.raises(QwidgetError, match="multiplies its input by factors"):
        qwidget.analyze(model, BATCH, quantized=folder).export_pretrained(tmp_path / "out")


def rotate(tensors):
    tensors["model.embed_tokens.weight"] @= torch.linalg.qr(torch.randn(64, 64))[0]


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (rotate, {}, "is rotated"),
        (len, {"transform_config": {"config_groups": {"R1": {}}}}, "is rotated"),
        (len, {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        (len, {"config_groups": 3}, "damaged"),
        (lambda x: x.pop(f"{LAYER}.mlp.up_proj.weight_scale"), {}, "lacks 'model.layers.0.mlp.up_proj.weight_scale'"),
        (lambda x: x[f"{LAYER}.mlp.up_proj.weight_shape"].mul_(2), {}, "up_proj: rows of 8 .* do not hold 128 codes"),
    ],
)
def test_what_cannot_be_held_is_refused(llama, folder, tmp_path, change, settings, words):
    with pytest.raises(QwidgetError, match=words):
        qwidget.analyze(llama, BATCH, quantized=altered(folder, tmp_path, change, **settings))


def test_files_that_are_cut_short_missing_or_pickles(llama, folder, tmp_path):
    def refused(words, path=tmp_path):
        with pytest.raises(QwidgetError, match=words):
            qwidget.analyze(llama, BATCH, quantized=path)

    refused("is not a folder", tmp_path / "absent")
    refused("has no config.json")
    shutil.copy(folder / "config.json", tmp_path)
    torch.save(llama.state_dict(), tmp_path / "pytorch_model.bin")
    refused("does not read .bin")
    (tmp_path / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    refused("model.safetensors cannot be read.*cut short")
    for outside in (folder / "model.safetensors", "../model.safetensors"):
        index = {"weight_map": {"lm_head.weight": str(outside)}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        refused("outside the folder")
    refused("No quantized layer", copy.deepcopy(llama))
    refused("the same object", llama)
