"""Checkpoints, as transformers and compressed-tensors load them."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint-v1"
IDS = torch.randint(32, (4, 12), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS}
# All that the format holds. test_serving.py has what vLLM runs of it.
GROUPS = Backend.preset("w4a16", group_size=32, joint_layers=False)
STATIC = Backend.preset("w8a8", dynamic=False, joint_layers=False)
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64, "intermediate_size": 96}


def llama(dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        **{"vocab_size": 32, "tie_word_embeddings": True, "attention_bias": True, **SIZES, **changes}
    )
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def analysed(backend=GROUPS, model=None, **edits):
    analysis = qwidget.analyze(model or llama(), BATCH, backend=backend)
    for layer, choices in edits.items():
        analysis.configure(f"*{layer}", **choices)
    return analysis


@torch.no_grad()
def logits(model, batch=BATCH):
    return model(**batch).logits.float()


def loaded_logits(folder):
    return logits(hf.AutoModelForCausalLM.from_pretrained(folder))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


WEIGHTS = {
    "groups": {},
    "edits": {
        "q_proj": {"dtype": "qint8", "group_size": False},
        "k_proj": {"dtype": "qint3", "group_size": 16, "symmetric": False},
        "v_proj": {"dtype": "quint4", "symmetric": False, "group_size": False},
        "o_proj": {"dtype": "fp32"},
        "up_proj": {"dtype": "fp8"},
        "gate_proj": {"dtype": "quint5", "per_channel": False, "symmetric": False},
        "down_proj": {"dtype": "quint2"},
    },
    "nothing": {"_proj": {"dtype": "fp32"}},
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantized_weights_load_bit_for_bit(name, tmp_path):
    analysis = analysed(**WEIGHTS[name])
    analysis.export_pretrained(tmp_path / "out")
    assert torch.equal(loaded_logits(tmp_path / "out"), logits(analysis.quantized_model()))


INPUTS = {
    "w8a8": ("w8a8", {}),
    "static": (STATIC, {}),
    "fp8": ("fp8_dynamic", {}),
    "edits": (
        STATIC,
        {
            "q_proj": {"stub": "input", "dtype": "quint8", "symmetric": False},
            "k_proj": {"stub": "input", "dtype": "fp32"},
            "v_proj": {"stub": "weight", "dtype": "fp32"},
            "o_proj": {"stub": "input", "dtype": "fp8"},
            "up_proj": {"stub": "weight", "dtype": "qint4", "group_size": 32},
            "gate_proj": {"stub": "input", "dynamic": "tensor", "symmetric": False},
            "down_proj": {"stub": "input", "dtype": "qint4", "range": (-0.01, 0.01)},
        },
    ),
}


def assert_close_beside_the_error(analysis, model, folder, share):
    """The library divides where we multiply by the reciprocal, which moves a few codes."""
    analysis.export_pretrained(folder)
    simulated = logits(analysis.quantized_model())
    assert (loaded_logits(folder) - simulated).norm() <= share * (logits(model) - simulated).norm()


@pytest.mark.parametrize("name", INPUTS)
def test_quantized_inputs_load(name, tmp_path):
    backend, edits = INPUTS[name]
    model = llama()
    assert_close_beside_the_error(analysed(backend, model, **edits), model, tmp_path, 0.5)


@pytest.mark.parametrize("dtype", ["qint4", "mxfp8", "mxfp4", "nvfp4"])
def test_a_bfloat16_model_takes_groups_and_block_formats(dtype, tmp_path):
    model = llama(torch.bfloat16)
    analysis = analysed(GROUPS, model, _proj={"dtype": dtype})
    assert_close_beside_the_error(analysis, model, tmp_path, 0.1 * (dtype == "nvfp4"))
    assert hf.AutoConfig.from_pretrained(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize("backend", [STATIC, Backend.preset("w8a8", activations="nvfp4", weights="nvfp4")])
def test_a_bfloat16_model_takes_quantized_inputs(backend, tmp_path):
    model = llama(torch.bfloat16)
    assert_close_beside_the_error(analysed(backend, model), model, tmp_path, 1)


@pytest.mark.parametrize("backend", [GROUPS, STATIC], ids=["w4a16", "w8a8"])
def test_repairs_are_folded_in(backend, tmp_path):
    model = llama()
    analysis = analysed(backend, model, _proj={"rounding": "gptq"}, o_proj={"correct_bias": True})
    for layer in ("q_proj", "gate_proj", "down_proj"):
        analysis.configure(f"*{layer}", rescale=0.5)
    analysis.set_dtype(["*k_proj", "*up_proj"], "fp32")
    assert_close_beside_the_error(analysis, model, tmp_path, 0.01 if backend is GROUPS else 0.5)
    gain = load_file(tmp_path / "model.safetensors")["model.layers.0.input_layernorm.weight"]
    assert not torch.allclose(gain, model.model.layers[0].input_layernorm.weight)


def test_the_file_holds_what_cost_counts(tmp_path):
    analysis = analysed(model=llama(torch.bfloat16))
    analysis.export_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    packed = sum(each.nbytes for name, each in tensors.items() if name.endswith(("_packed", "_scale")))
    assert packed + 4 * tensors["model.embed_tokens.weight"].numel() == analysis.cost()["weight_bytes"]
    assert "lm_head.weight" not in tensors
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (described["format"], described["ignore"]) == ("pack-quantized", ["lm_head"])


def test_the_checkpoint_has_the_frozen_weights_and_the_model_is_left_alone(tmp_path):
    model = llama()
    model.generation_config.max_new_tokens = 3
    analysis = analysed(model=model)
    simulated = logits(analysis.quantized_model())
    model.model.norm.weight.data.mul_(2)
    model.load_state_dict({name: 2 * x for name, x in model.state_dict().items()}, assign=True)
    state, config, draws = copy.deepcopy(model.state_dict()), model.config.to_dict(), torch.get_rng_state()
    analysis.export_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), draws)
    assert model.config.to_dict() == config
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), simulated)
    assert loaded.generate(IDS[:1], eos_token_id=None).shape == (1, IDS.shape[1] + 3)


OTHERS = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(vocab_size=32, **SIZES)), BATCH),
    "albert": lambda: (
        hf.AlbertForMaskedLM(hf.AlbertConfig(vocab_size=32, embedding_size=32, **SIZES | {"num_hidden_layers": 2})),
        BATCH,
    ),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SIZES)),
        {"pixel_values": torch.randn(2, 3, 16, 16)},
    ),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=32, d_model=64, d_ff=64, num_layers=1, num_heads=1)),
        BATCH | {"decoder_input_ids": IDS},
    ),
    "falcon": lambda: (
        hf.FalconForCausalLM(
            hf.FalconConfig(vocab_size=32, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
        ),
        BATCH,
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_load(name, tmp_path):
    model, batch = OTHERS[name]()
    model.save_pretrained(tmp_path / "float")
    model = type(model).from_pretrained(tmp_path / "float")
    analysis = qwidget.analyze(model, batch, backend=GROUPS, forward=lambda model, batch: model(**batch).logits)
    analysis.configure(analysis.sites().query("dtype == 'qint4'").op_name.iloc[1], dtype="qint8", group_size=False)
    analysis.export_pretrained(tmp_path / "out")
    found = logits(type(model).from_pretrained(tmp_path / "out"), batch)
    assert torch.equal(found, analysis.quantized_model()(batch))
    assert not torch.equal(found, logits(model, batch))


def test_falcon_leaves_packed_for_vllm_although_its_initializer_asks_for_weights(tmp_path):
    model, batch = OTHERS["falcon"]()
    analysis = qwidget.analyze(model.eval(), batch, backend="w4a16")
    analysis.export_pretrained(tmp_path)
    assert torch.equal(loaded_logits(tmp_path), logits(analysis.quantized_model()))
    assert sum(name.endswith("weight_packed") for name in load_file(tmp_path / "model.safetensors")) == 4
    with pytest.raises(QwidgetError, match="already quantized"):
        qwidget.analyze(type(model).from_pretrained(tmp_path), batch)
    analysis.set_dtype("*.dense", "qint8")
    with pytest.warns(UserWarning, match="for vLLM only"):
        analysis.export_pretrained(tmp_path)
    assert sum(name.endswith("weight_packed") for name in load_file(tmp_path / "model.safetensors")) == 4


def test_codes_that_transformers_cannot_load_packed_take_a_byte_and_a_warning(tmp_path):
    analysis = analysed(lm_head={"dtype": "qint4"})
    with pytest.warns(UserWarning, match="embed_tokens packed"):
        analysis.export_pretrained(tmp_path)
    assert torch.equal(loaded_logits(tmp_path), logits(analysis.quantized_model()))


def test_a_model_under_torchao_qat_loads(tmp_path):
    from torchao.quantization import qat, quantize_

    model = llama(torch.bfloat16)
    config = qat.QATConfig(weight_config=qat.IntxFakeQuantizeConfig(torch.int4, group_size=32), step="prepare")
    quantize_(model.model, config)
    qwidget.analyze(model, BATCH).export_pretrained(tmp_path)
    assert torch.equal(loaded_logits(tmp_path), logits(model))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=64, n_layer=1, n_head=2))


REFUSALS = {
    r"down_proj: groups of 64 do not divide its 96 inputs.*group_size=32": lambda: analysed(_proj={"group_size": 64}),
    r"weight of .*q_proj: .*at most 8 bits": lambda: analysed(q_proj={"dtype": "qint12"}),
    r"q_proj: it has no nf4.*qint4 with group_size=64": lambda: analysed(q_proj={"dtype": "nf4"}),
    r"q_proj: .*a bfloat16 model": lambda: analysed(q_proj={"dtype": "mxfp4"}),
    r"q_proj: .*not fp16": lambda: analysed(q_proj={"dtype": "fp16"}),
    r"input of .*q_proj: .*per channel": lambda: analysed(STATIC, q_proj={"stub": "input", "per_channel": True}),
    r"output of .*w4a16": lambda: analysed("symmetric"),
    r"c_attn.*Conv1D": lambda: analysed(model=gpt2()),
    r"runs several times": lambda: analysed(STATIC, OTHERS["albert"]()[0]),
    r"Linear is none": lambda: qwidget.analyze(nn.Linear(4, 4), torch.randn(2, 4), backend="w8a8"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_the_format_cannot_hold_is_refused_and_leaves_nothing(message, tmp_path):
    analysis = REFUSALS[message]()
    with pytest.raises(QwidgetError, match=message):
        analysis.export_pretrained(tmp_path / "out")
    assert not contents(tmp_path)


@pytest.fixture
def old(tmp_path):
    """A checkpoint of version 1, and its owner's other files."""
    shutil.copytree(SAMPLE, tmp_path / "old")
    (tmp_path / "old" / "tokenizer.json").write_text("{}")
    return tmp_path / "old"


def test_the_sample_of_version_1_loads_with_its_recipe():
    recipe = json.loads((SAMPLE / "qwidget.json").read_text())["recipe"]
    loaded = hf.AutoModelForCausalLM.from_pretrained(SAMPLE)
    assert logits(loaded).isfinite().all()
    assert recipe["format"] == "qwidget-recipe"
    weight = loaded.model.layers[0].mlp.down_proj.weight
    assert max(len(group.unique()) for group in weight.view(-1, 8)) <= 4


def test_a_model_that_its_config_does_not_rebuild_leaves_the_old_checkpoint(old):
    model, before = llama(), contents(old)
    model.model.norm.register_forward_hook(lambda _, __, result: -result)
    with pytest.raises(QwidgetError, match="'logits' is not the simulation's"):
        analysed(model=model).export_pretrained(old)
    assert contents(old) == before


def test_an_interrupt_among_the_renames_leaves_the_old_checkpoint(old, monkeypatch):
    before, rename = contents(old), Path.rename

    def interrupted(source, destination):
        if source.parent.name == "new" and source.name == "model.safetensors":
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        analysed().export_pretrained(old)
    assert contents(old) == before


def test_an_export_replaces_its_own_files_and_no_others(old):
    manifest = json.loads((old / "qwidget.json").read_text())
    manifest["files"] += ["model-00001-of-00002.safetensors", "../outside"]
    (old / "qwidget.json").write_text(json.dumps(manifest))
    for name in manifest["files"][-2:]:
        (old / name).touch()
    analysis = analysed()
    analysis.export_pretrained(old)
    assert contents(old).keys() == {*contents(SAMPLE), "tokenizer.json"}
    assert (old.parent / "outside").exists()
    assert torch.equal(loaded_logits(old), logits(analysis.quantized_model()))


def test_an_export_replaces_no_file_that_it_did_not_write(old, tmp_path):
    model = llama()
    analysis = analysed(model=model)
    analysis.export_pretrained(tmp_path / "new")
    for folder in (old, tmp_path / "new"):  # the manifest has digests only in the second
        model.save_pretrained(folder)
    for name in ("config.json", "generation_config.json", "diffusion_pytorch_model.safetensors"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_text("{}")
    before = contents(tmp_path)
    for folder in list(tmp_path.iterdir()):
        with pytest.raises(QwidgetError, match=r"holds \w+\.(json|safetensors)"):
            analysis.export_pretrained(folder)
    assert contents(tmp_path) == before


def test_an_export_keeps_the_modes_of_the_files_that_it_replaces(old):
    analysis, modes = analysed(), {"model.safetensors": 0o600, "config.json": 0o640, "qwidget.json": 0o664}
    for name, mode in modes.items():
        (old / name).chmod(mode)
    analysis.export_pretrained(old)
    assert {name: (old / name).stat().st_mode & 0o777 for name in modes} == modes
    (old / "model.safetensors").chmod(0o444)
    with pytest.raises(QwidgetError, match=r"model\.safetensors: the file is read-only"):
        analysis.export_pretrained(old)


def test_bad_folders_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    analysis = analysed()
    llama().save_pretrained(tmp_path)
    before = contents(tmp_path)
    wrong = {"another model": tmp_path, "a file": tmp_path / "config.json", "above it": tmp_path / "a/b", "name": None}
    wrong |= {"does not exist": "~no_such_user/out", "character": "a\0b"}
    for message, folder in wrong.items():
        with pytest.raises(QwidgetError, match=message):
            analysis.export_pretrained(folder)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(QwidgetError, match=r"qwidget\[pretrained\]"):
        analysis.export_pretrained(tmp_path / "out")
    assert contents(tmp_path) == before
