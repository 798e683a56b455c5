"""`quantized_model()` in place of the model, against models quantized by hand."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import qwidget
from qwidget import QwidgetError

pytestmark = pytest.mark.filterwarnings("error:qwidget")

SIZES = {"vocab_size": 48, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            **SIZES,
        )
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **SIZES)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0, **SIZES)
    ),
}
STEPS = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def analysed(name, **options):
    torch.manual_seed(0)
    model, ids = MODELS[name]().eval(), torch.randint(2, 48, (3, 9))
    batch = {"input_ids": ids, **({"decoder_input_ids": ids[:, :5]} if name == "t5" else {})}
    return model, qwidget.analyze(model, batch, **options), ids[:2, :4]


def on_grid(x, scale, axis=None):
    scale = torch.tensor(scale, dtype=torch.float32).reshape(-1)
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(x, scale.item(), 0, -128, 127)
    return torch.fake_quantize_per_channel_affine(x, scale, torch.zeros(len(scale), dtype=torch.int32), axis, -128, 127)


def by_hand(model, analysis):
    """The layers' weights and inputs on their grids. Every other site of `analysis` is set to float."""
    model = copy.deepcopy(model)
    for site in analysis.sites().query("op_type not in ('linear', 'addmm')").itertuples():
        analysis.set_dtype(site.op_name, "fp32", stub=site.fake_stub_type)
    for site in analysis.sites().query("dtype != 'fp32'").itertuples():
        layer = model.get_submodule(site.op_name.removesuffix(".addmm"))
        if site.fake_stub_type == "weight":
            layer.weight = nn.Parameter(on_grid(layer.weight.detach(), site.scale, int(site.op_type == "addmm")))
        else:
            layer.register_forward_pre_hook(lambda _, args, scale=site.scale: (on_grid(args[0], scale),))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_generate_is_that_of_a_model_quantized_by_hand(name):
    model, analysis, prompt = analysed(name, backend="matmul")
    hand, before = by_hand(model, analysis), copy.deepcopy(model.state_dict())
    quantized = analysis.quantized_model()
    expected, found = hand.generate(prompt, **STEPS), quantized.generate(prompt, **STEPS)
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    assert not torch.equal(found.logits[-1], model.generate(prompt, **STEPS).logits[-1])
    beams = {"max_new_tokens": 3, "num_beams": 2}
    assert torch.equal(quantized.generate(prompt, **beams), hand.generate(prompt, **beams))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_every_op_of_a_decoding_step_finds_its_site(name):
    _, analysis, prompt = analysed(name)
    analysis.set_dtype("*", "qint6")
    quantized = analysis.quantized_model()
    found = quantized.generate(prompt, **STEPS)
    tokens = found.sequences[:, :-1]
    whole = quantized(prompt, decoder_input_ids=tokens) if name == "t5" else quantized(tokens)
    assert (torch.stack(found.logits, 1) == whole.logits[:, -5:]).float().mean() > 0.9


def test_a_users_own_evaluation_code_runs_unchanged():
    model, analysis, prompt = analysed("llama", backend="matmul")

    def evaluate(model):
        model = model.to("cpu").eval()
        model.config.marker, model.generation_config.max_new_tokens = "mine", 2
        cache, ids = transformers.DynamicCache(config=model.config), prompt.to(model.device)
        with torch.inference_mode():
            steps = [model(ids[:, [step]], past_key_values=cache).logits for step in range(4)]
            loss = model(input_ids=ids, labels=ids).loss
            hidden = model.model(ids).last_hidden_state
            parts = model.lm_head(hidden), model.model.layers[1].mlp(hidden), model.get_input_embeddings()(ids)
        return steps, loss, parts, model.generate(ids), len(model.model.layers), cache.get_seq_length()

    hand = by_hand(model, analysis)
    quantized = analysis.quantized_model()
    torch.testing.assert_close(evaluate(quantized), evaluate(hand), rtol=0, atol=0)
    assert not hasattr(model.config, "marker")
    assert model.generation_config.max_new_tokens is None
    assert quantized.model.config.marker == "mine"
    assert "input_ids" in inspect.signature(quantized.forward).parameters
    assert not hasattr(quantized, "no_such_thing")


def test_a_trainer_evaluates_it(tmp_path):
    model, analysis, prompt = analysed("llama", backend="matmul")
    rows = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in prompt]

    def predicted(model):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True)
        found = transformers.Trainer(model=model, args=arguments).predict(rows)
        return found.predictions, found.metrics["test_loss"]

    expected = predicted(by_hand(model, analysis))
    torch.testing.assert_close(predicted(analysis.quantized_model()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("llama", lambda model: model.base_model),
        ("llama", lambda model: model.get_decoder()),
        ("gpt2", lambda model: model.base_model),
        ("t5", lambda model: model.get_encoder()),
    ],
)
def test_a_part_that_a_method_or_a_property_gives_is_quantized(name, part):
    model, analysis, prompt = analysed(name, backend="matmul")
    expected = part(by_hand(model, analysis))(prompt).last_hidden_state
    assert torch.equal(part(analysis.quantized_model())(prompt).last_hidden_state, expected)
    assert not torch.equal(part(model)(prompt).last_hidden_state, expected)


def test_it_is_not_saved_as_a_float_model(tmp_path):
    _, analysis, prompt = analysed("llama", backend="weight_only")
    quantized = analysis.quantized_model()
    for save in (quantized.save_pretrained, quantized.model.save_pretrained, lambda _: pickle.dumps(quantized)):
        with pytest.raises(QwidgetError, match="export_pretrained"):
            save(tmp_path)
    assert not list(tmp_path.iterdir())
    for twin in (copy.copy(quantized), copy.deepcopy(quantized)):
        assert torch.equal(twin(prompt).logits, quantized(prompt).logits)


def test_compiling_it_changes_nothing():
    _, analysis, prompt = analysed("llama")
    quantized = analysis.quantized_model()
    assert torch.equal(torch.compile(quantized, backend="eager")(prompt).logits, quantized(prompt).logits)


def test_its_parameters_are_the_frozen_weights():
    model, analysis, _ = analysed("gpt2", backend="weight_only")
    before = copy.deepcopy(model)
    nn.init.zeros_(model.lm_head.weight)
    quantized = analysis.quantized_model()
    torch.testing.assert_close(quantized.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert list(dict(quantized.named_parameters())) == list(dict(model.named_parameters()))
    assert quantized.lm_head.weight is quantized.transformer.wte.weight
    assert not any(parameter.requires_grad for parameter in quantized.parameters())
    with pytest.raises(QwidgetError, match="no others can be loaded"):
        quantized.load_state_dict(model.state_dict())
    with pytest.raises(QwidgetError, match="lm_head cannot be replaced"):
        quantized.lm_head = nn.Identity()
    with pytest.warns(UserWarning, match="stays in torch.float32"):
        assert quantized.half().dtype == torch.float32


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.out, self.act = nn.Parameter(torch.randn(6, 6)), nn.Linear(6, 6), nn.Tanh()

    def encode(self, x):
        return self.act(F.linear(x, self.w))

    def forward(self, x):
        return self.act(self.out(self.encode(x)) * 0.1)

    def step(self, x):
        return F.linear(x, self.w)

    def whole(self, xs):
        yield from map(self, xs)

    def in_parts(self, xs):
        return [self.act(self.out(self.encode(x))) for x in xs]


def test_methods_find_the_sites_of_the_parts_that_they_call():
    torch.manual_seed(0)
    model, xs = Coder(), torch.randn(3, 8, 6)
    analysis = qwidget.analyze(model, list(xs))
    quantized, scale = analysis.quantized_model(), analysis.sites().set_index(["op_name", "fake_stub_type"]).scale

    def step(x):
        weight = on_grid(model.w.detach(), scale["linear", "weight"], 0)
        return on_grid(F.linear(on_grid(x, scale["input.x", "output"]), weight), scale["linear", "output"])

    def in_parts(x):
        weight = on_grid(model.out.weight.detach(), scale["out", "weight"], 0)
        hidden = on_grid(step(x).tanh(), scale["act", "output"])
        hidden = on_grid(F.linear(hidden, weight, model.out.bias.detach()), scale["out", "output"])
        return on_grid(hidden.tanh(), scale["act(1)", "output"])

    assert torch.equal(quantized.step(xs[0]), step(xs[0]))
    assert torch.equal(torch.stack(quantized.in_parts(xs)), torch.stack([in_parts(x) for x in xs]))
    assert torch.equal(torch.stack(list(quantized.whole(xs))), torch.stack([quantized(x) for x in xs]))
