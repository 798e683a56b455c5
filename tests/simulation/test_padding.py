"""Padding is no part of any error or fit, wherever the batch says what is padding."""

import pytest
import torch
import transformers as hub
from torch import nn

import qwidget
from qwidget.simulation.running.padding import ByShape
from qwidget.storage.saved import archive

INT4 = qwidget.Backend.preset("w4a16", group_size=32)
RIGHT = (torch.arange(8) < torch.tensor([[8], [3], [6], [2]])).long()
LEFT = RIGHT.flip(1)


def decibels(x, y):
    return (10 * torch.log10(x.double().square().sum() / (x - y).double().square().sum())).item()


class Tokens(nn.Module):
    """As wide as its sequences are long, so that shapes say nothing."""

    def __init__(self, then=lambda h: h):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.then = nn.Linear(8, 8), nn.Linear(8, 8), then
        self.requires_grad_(False)

    def forward(self, x, attention_mask):
        return self.then(self.second(self.first(x).flatten(0, 1).tanh()).view(x.shape))


def padded(mask, garbage=30.0):
    x = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(1))
    return {"x": torch.where(mask[..., None] == 1, x, garbage * x), "attention_mask": mask}


def ids(seed):
    return torch.randint(3, 40, (4, 8), generator=torch.Generator().manual_seed(seed))


def translator(kind):
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        sizes |= {"num_mel_bins": 4, "max_source_positions": 8} if kind == "whisper" else {}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hub.AutoConfig.for_model(kind, vocab_size=40, d_model=32, use_cache=False, **tokens, **sizes)
    auto = hub.AutoModelForSpeechSeq2Seq if kind == "whisper" else hub.AutoModelForSeq2SeqLM
    source = {"input_ids": ids(0), "attention_mask": RIGHT}
    source = {"input_features": torch.randn(4, 4, 16)} if kind == "whisper" else source
    labels = ids(1).masked_fill(RIGHT.roll(1, 0) == 0, -100)
    return auto.from_config(config).eval().requires_grad_(False), source | {"labels": labels}


@pytest.mark.parametrize(
    ("kind", "forward"), [("t5", None), ("bart", None), ("whisper", None), ("t5", lambda model, batch: model(**batch))]
)
def test_an_encoder_decoder_takes_its_usual_batch_and_has_its_own_perplexity(kind, forward):
    model, batch = translator(kind)
    analysis = qwidget.analyze(model, [batch], backend=INT4, task_metric="perplexity", forward=forward)
    table, exact = analysis.error(), model(**batch)
    assert table.task_metric_float.iloc[0] == pytest.approx(exact.loss.exp().item(), rel=1e-4)
    rough, real = analysis.quantized_model()(**batch), batch["labels"] != -100
    assert table.SQNR["logits"] == pytest.approx(decibels(exact.logits[real], rough.logits[real]), abs=0.01)
    source = batch.get("attention_mask", torch.ones(4, 8)) == 1
    states = (each.encoder_last_hidden_state[source] for each in (exact, rough))
    assert table.SQNR["encoder_last_hidden_state"] == pytest.approx(decibels(*states), abs=0.01)
    assert table.KL.notna().tolist() == [name == "logits" for name in table.index]


def test_a_decoder_s_own_mask_comes_before_its_labels():
    model, batch = translator("t5")
    batch["decoder_attention_mask"] = real = RIGHT.roll(2, 0)
    analysis = qwidget.analyze(model, [batch], backend=INT4)
    pair = (each(**batch).logits[real == 1] for each in (model, analysis.quantized_model()))
    assert analysis.error().SQNR["logits"] == pytest.approx(decibels(*pair), abs=0.01)


@pytest.mark.parametrize("mask", [RIGHT, LEFT])
@pytest.mark.parametrize(
    ("then", "real"),
    [
        (lambda h: h, lambda y, mask: y[mask]),
        (lambda h: h.transpose(0, 1), lambda y, mask: y[mask.T]),
        (lambda h: h.mT, lambda y, mask: y.mT[mask]),
        (lambda h: h[:, 1:].flatten(0, 1), lambda y, mask: y[mask[:, 1:].flatten()]),
        (lambda h: h[..., 0], lambda y, mask: y[mask]),
        (lambda h: torch.stack(h.unbind(1), 1), lambda y, mask: y[mask]),
        (lambda h: (h @ h.mT).softmax(-1) @ h, lambda y, mask: y[mask]),
        (lambda h: h.mean(1), lambda y, mask: y),
        (lambda h: h[:, 0, :, None], lambda y, mask: y),
        (lambda h: h.mT @ h, lambda y, mask: y),
    ],
)
def test_the_error_is_that_of_the_real_positions_however_they_are_arranged(mask, then, real):
    model, batch = Tokens(then), padded(mask, 3)
    analysis = qwidget.analyze(model, [batch], backend="matmul")
    pair = (real(each(**batch), mask == 1) for each in (model, analysis.quantized_model()))
    assert analysis.error().SQNR.iloc[0] == pytest.approx(decibels(*pair), abs=0.01)


@pytest.mark.parametrize(
    ("batch", "forward"),
    [
        (tuple(padded(RIGHT).values()), None),
        (tuple(padded(RIGHT).values()), lambda model, batch: model(batch[0], batch[1].bool())),
        (padded(RIGHT)["x"], lambda model, x: model(x, attention_mask=torch.tensor(RIGHT.tolist()))),
    ],
)
def test_the_mask_is_found_however_the_model_gets_it(batch, forward):
    expected = qwidget.analyze(Tokens(), padded(RIGHT)).error()
    assert qwidget.analyze(Tokens(), batch, forward=forward).error().equals(expected)


HIDDEN = torch.zeros(4, 8).masked_fill(LEFT == 0, -1e4)


@pytest.mark.parametrize(
    "mask",
    [HIDDEN, HIDDEN[:, None, None], LEFT[..., None].bool(), (LEFT[:, None, None] * torch.ones(8, 8).tril()).log()],
    ids=["additive", "for keys", "for channels", "queries by keys"],
)
def test_a_mask_of_another_form_marks_the_same_padding(mask):
    expected = qwidget.analyze(Tokens(), [padded(LEFT)]).error()
    assert qwidget.analyze(Tokens(), [padded(LEFT) | {"attention_mask": mask}]).error().equals(expected)


@pytest.mark.parametrize("padding_mask", [None, "src_key_padding_mask"])
def test_torch_s_own_masks_are_true_at_the_padding(padding_mask):
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval().requires_grad_(False)
    batch = {"src": padded(RIGHT)["x"], "tgt": padded(LEFT)["x"]}
    batch |= {f"{name}_key_padding_mask": x == 0 for name, x in [("src", RIGHT), ("memory", RIGHT), ("tgt", LEFT)]}
    analysis = qwidget.analyze(model, [batch], backend="w8a8", padding_mask=padding_mask)
    expected = decibels(model(**batch)[LEFT == 1], analysis.quantized_model()(**batch)[LEFT == 1])
    assert analysis.error()["SQNR"].iloc[0] == pytest.approx(expected, abs=0.01)


def test_an_analysis_in_which_bart_decoded_its_source_resumes_so(tmp_path, monkeypatch):
    model, batch = translator("bart")
    with monkeypatch.context() as before_version_3:
        before_version_3.setattr("qwidget.model.batches.with_decoder_ids", lambda _, batch: batch)
        analysis = qwidget.analyze(model, [batch], backend=INT4)
    analysis.save(tmp_path / "old.qwidget")
    resumed = qwidget.load(tmp_path / "old.qwidget", model, [batch])
    assert resumed.error().equals(analysis.error())


def test_a_language_model_s_labels_mark_its_padding_but_not_its_prompt():
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40))

    def error(**batch):
        return qwidget.analyze(model, batch, forward=lambda model, batch: model(batch["input_ids"])).error()

    tokens = ids(0) * RIGHT
    assert error(input_ids=tokens, labels=tokens.masked_fill(RIGHT == 0, -100)).equals(
        error(input_ids=tokens, attention_mask=RIGHT)
    )
    assert error(input_ids=ids(0), labels=ids(0).masked_fill(LEFT == 0, -100)).equals(error(input_ids=ids(0)))


def test_what_lies_in_the_padding_changes_no_table_and_no_fit():
    tables = []
    for garbage in (1.0, 30.0):
        analysis = qwidget.analyze(Tokens(), padded(LEFT, garbage), backend="w8a8")
        analysis.configure("second", stub="weight", rounding="gptq", correct_bias=True)
        sweeps = [analysis.sensitivity(variants=[], method=method) for method in ("estimate", "exact")]
        columns = [table.SQNR for table in (analysis.error(), analysis.compare_per_layer(), analysis.local_error())]
        columns += [analysis.worst_inputs().L1, *(sweep.current_SQNR for sweep in sweeps)]
        tables.append([value for column in columns for value in column])
    assert tables[0] == pytest.approx(tables[1], rel=1e-4)


def test_what_lies_in_the_padding_changes_no_rescaling():
    model, errors = Tokens(), []
    model.first = nn.Sequential(model.first, nn.Linear(8, 8))
    for garbage in (1.0, 30.0):
        analysis = qwidget.analyze(model, padded(LEFT, garbage), backend="w8a8")
        analysis.configure("first.1", rescale=0.5)
        errors.append(analysis.error()["SQNR"].iloc[0])
    assert errors[0] == pytest.approx(errors[1], rel=1e-5)


@pytest.mark.parametrize("padding_mask", [None, False, "attention_mask"])
def test_false_counts_padding_and_a_saved_analysis_keeps_its_choice(tmp_path, padding_mask):
    model, batch = Tokens(), padded(RIGHT)
    analysis = qwidget.analyze(model, batch, padding_mask=padding_mask)
    analysis.save(tmp_path / "a")
    resumed = qwidget.load(tmp_path / "a", model, batch)
    resumed.set_dtype("first", "qint16")
    real = (RIGHT == 1) | (padding_mask is False)
    pair = (each(**batch)[real] for each in (model, resumed.quantized_model()))
    assert resumed.error().SQNR.iloc[0] == pytest.approx(decibels(*pair), abs=0.01)


@pytest.mark.parametrize("named", [None, "attention_mask"])
def test_an_older_analysis_resumes_in_its_own_meaning(tmp_path, named):
    """Then padding counted in every per-layer error, and at the outputs too unless a mask was named."""
    model, batch, path = Tokens(), padded(RIGHT), tmp_path / "a"
    qwidget.analyze(model, batch, padding_mask=ByShape(named) if named else False).save(path)
    document = archive.read(path)
    document.version, document.subject.padding_rule = 2, None
    archive.write(path, document)
    resumed, counted = (
        qwidget.load(path, model, batch, padding_mask=named),
        qwidget.analyze(model, batch, padding_mask=False),
    )
    for analysis in (resumed, counted):
        analysis.set_dtype("first", "qint16")
    assert resumed.compare_per_layer().SQNR.equals(counted.compare_per_layer().SQNR)
    real = (RIGHT == 1) | (named is None)
    pair = (each(**batch)[real] for each in (model, resumed.quantized_model()))
    assert resumed.error().SQNR.iloc[0] == pytest.approx(decibels(*pair), abs=0.01)
