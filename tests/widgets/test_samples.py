import base64
import html
import io
import json
import re
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qwidget
from qwidget import QwidgetError
from qwidget.demos.planted import demo_model_and_data
from qwidget.extras import require_extra
from qwidget.widgets.lifetime import parts_of
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.text.words import Words
from tests.reports.test_positions import Speller, ids, kl, sqnr
from tests.widgets.screen import HOSTILE_NAME
from tests.zoo import Wired

LETTERS = [f" w{number}" for number in range(40)]


@pytest.fixture
def samples(show):
    def opened(analysis, **options):
        screen = show(analysis, wait=False, **options)
        screen.dashboard._session.agenda.stop()  # the sweep is not what these tests are about
        screen.open("Samples")
        return screen

    return opened


def press(screen, description):
    screen.control(description).click()
    screen.dashboard.wait()


def act(screen, *action):
    screen.part("qw-sample").receive({"action": list(action)})
    screen.dashboard.wait()


def images(screen, css_class="qw-sample"):
    found = re.findall(r'base64,([^"]*)" alt="([^"]*)"', screen.markup(css_class))
    return {label: np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data, label in found}


def tokens(screen):
    found = re.findall(r'data-position="(\d+)" style="--qw-heat:([\d.]+)"[^>]*>([^<]*)<', screen.markup("qw-sample"))
    return [(int(position), float(heat), html.unescape(text)) for position, heat, text in found]


def continued(screen):
    """What each model wrote, less the context."""
    rows = re.findall('<dd><span class="qw-note">.*?</span>(.*?)</dd>', screen.markup("qw-continued"))
    return [[int(each) for each in re.findall(r"\d+", re.sub("<[^>]*>", "", row))] for row in rows]


def test_samples_come_worst_first_and_follow_the_output_and_each_flip(samples, analysis):
    screen = samples(analysis, output_names="boxes")

    def expected(rank):
        row = analysis.worst_inputs(64, "SQNR", screen.dashboard.output_names).iloc[rank]
        return f"batch {row.batch}, sample {row['sample']}", f"{row.output} SQNR {number_text(row.SQNR, 'db')} dB"

    def check(rank):
        place, heading = expected(rank)
        assert (screen.text("qw-sample-count"), screen.text("qw-sample-place")) == (f"{rank + 1} of 64", place)
        assert heading in screen.text("qw-sample")

    check(0)
    analysis.configure("box_head.mul", range=(-40, 40))
    screen.dashboard.wait()
    check(0)
    screen.dashboard.output_names = "logits"
    screen.dashboard.wait()
    check(0)
    assert "boxes" not in screen.text("qw-sample")
    press(screen, "Next ▶")
    check(1)
    press(screen, "◀ Previous")
    press(screen, "◀ Previous")
    check(63)

    place = screen.text("qw-sample-place")
    analysis.set_dtype("class_head.*", "qint16")
    screen.dashboard.wait()
    assert screen.text("qw-sample-place") == place  # a sample that was stepped to stays, to show what the flip did


@torch.no_grad()
def test_class_scores_of_two_recipes(samples, analysis):
    names = [HOSTILE_NAME, "b", "c", "d", "e"]
    models = [demo_model_and_data()[0], analysis.quantized_model()]
    analysis.set_dtype("class_head.*", "qint16")
    models.append(analysis.quantized_model())
    screen = samples(analysis, output_names="logits", class_names=names)
    screen.dashboard._session.look(compared=tuple(analysis._history.entries))
    screen.control("Order").value = False
    screen.dashboard.wait()

    lists = re.findall("<ol.*?</ol>", screen.markup("qw-sample"))
    for model, listed in zip(models, lists, strict=True):
        chances, order = model(*demo_model_and_data()[1][0])["logits"][0].softmax(0).sort(descending=True, stable=True)
        assert [html.unescape(each) for each in re.findall('title="(.*?)"', listed)] == [names[each] for each in order]
        assert f">{chances[0]:.0%}<" in listed
    assert screen.text("qw-sample-pair").startswith("A StartB ")
    assert "<img src=x" not in screen.markup("qw-sample")


@torch.no_grad()
def test_a_text_with_one_site_alone(samples):
    model, batch = Speller(), {"input_ids": ids(1, 9), "attention_mask": (torch.arange(9) > 1).long()[None]}
    analysis = qwidget.analyze(model, batch)
    analysis.configure("mix", stub="output", scale=0.5)
    words = [HOSTILE_NAME if number == batch["input_ids"][0, 4] else each for number, each in enumerate(LETTERS)]
    screen = samples(analysis, tokenizer=words, selected=("mix", "output"))
    screen.control("Quantized").value = True
    screen.dashboard.wait()
    x = model(**batch)
    y = model.lm_head((x["hidden"] / 0.5).round() * 0.5)
    divergences = kl(x["logits"], y)[0, 2:].numpy()

    positions, heats, texts = zip(*tokens(screen), strict=True)
    assert positions == tuple(range(2, 9))
    assert list(texts) == [words[each] for each in batch["input_ids"][0, 2:]]
    assert np.argmax(heats) == divergences.argmax()
    median, tail = map(number_text, np.percentile(divergences, [50, 99]))
    assert f"median {median}, 99th percentile {tail}" in screen.text("qw-sample")
    assert f"position {divergences.argmax() + 2}:" in screen.text("qw-token-detail")

    act(screen, "hover", "logits", 4)
    detail = screen.text("qw-token-detail")
    assert f"After “{HOSTILE_NAME}”, position 4: KL {number_text(divergences[2])}" in detail
    for label, logits in (("float", x["logits"]), ("quantized", y)):
        assert f"{label}{words[logits[0, 4].argmax()].strip()} " in detail
    assert not any("<img src=x" in screen.markup(part) for part in ("qw-sample", "qw-token-detail"))
    assert f"SQNR {sqnr(x['hidden'][0, 2:], (x['hidden'][0, 2:] / 0.5).round() * 0.5, (0, 1)):.1f} dB" in screen.text(
        "qw-sample-site"
    )


@torch.no_grad()
def test_continue_without_generate(samples):
    model, text = Speller(), ids(2, 30)
    analysis = qwidget.analyze(model, text)
    analysis.set_dtype("mix", "qint4")
    screen = samples(analysis)
    screen.control("Order").value = False
    press(screen, "Next ▶")
    act(screen, "pin", "logits", 3)
    act(screen, "continue", "logits", 3)
    expected = []
    for each in (model, analysis.quantized_model()):
        written = text[1:, :4]
        for _ in range(24):
            written = torch.cat([written, each(written)["logits"][:, -1:].argmax(-1)], 1)
        expected.append(written[0, 4:].tolist())
    assert continued(screen) == expected
    same = next(place for place, (one, other) in enumerate(zip(*expected, strict=True)) if one != other)
    assert re.findall(r"<mark> (\d+)<", screen.markup("qw-continued")) == [str(each[same]) for each in expected]


def test_a_model_that_reads_ahead_does_not_continue(samples):
    model = Speller()
    model.table.register_forward_hook(lambda _module, _inputs, x: x + x.flip(1))
    screen = samples(qwidget.analyze(model, ids(1, 8)))
    act(screen, "pin", "logits", 2)
    act(screen, "continue", "logits", 2)
    assert "also reads the tokens after" in screen.text("qw-continued")


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_continue_is_the_models_own_generate(samples, kind):
    import transformers

    torch.manual_seed(0)
    text, limits = ids(2, 6).clamp_min(2), {"do_sample": False, "max_new_tokens": 24}
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    if kind == "llama":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, eos_token_id=None, **sizes))
        batch, prompt, skipped = {"input_ids": text, "attention_mask": mask}, {"input_ids": text[:1, 2:4]}, 2
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=40, **sizes))
        batch = {"input_ids": text, "attention_mask": mask, "labels": text.flip(1)[:, :5].contiguous()}
        start = torch.cat([torch.zeros(1, 1, dtype=torch.long), batch["labels"][:1, :3]], 1)
        prompt, skipped = {"input_ids": text[:1], "attention_mask": mask[:1], "decoder_input_ids": start}, 4
    analysis = qwidget.analyze(model.eval(), batch, backend="w4a16")
    screen = samples(analysis)
    screen.control("Order").value = False
    screen.dashboard.wait()
    act(screen, "pin", "logits", 3)
    act(screen, "continue", "logits", 3)
    written = (each.generate(**prompt, **limits) for each in (model, analysis.quantized_model()))
    assert continued(screen) == [each[0, skipped:].tolist() for each in written]
    assert screen.text("qw-sample").startswith("input") == (kind == "t5")


@torch.no_grad()
def test_maps_share_a_scale_and_clipped_values_are_marked(samples):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False))
    model[0].weight.fill_(1)
    x = torch.linspace(0, 1, 48).view(1, 1, 6, 8).clone()
    x[0, 0, 1, 5] = 4
    analysis = qwidget.analyze(model, x)
    analysis.set_dtype("*", "fp32")
    analysis.configure("0", stub="output", dtype="qint8", scale=1 / 64)
    y = (x * 64).round().clamp(max=127) / 64
    screen = samples(analysis, selected=("0", "output"))

    shown = images(screen)
    for label, values in (("The input", x), ("float", x), ("quantized", y)):
        np.testing.assert_allclose(shown[label], values[0, 0] / 4 * 255, atol=0.51)
    np.testing.assert_allclose(shown["difference"][..., 3], (y - x).abs()[0, 0] / (4 - 127 / 64) * 255, atol=0.51)
    orange = (images(screen, "qw-sample-site")["The error at each pixel"] == (224, 138, 0, 255)).all(2)
    assert np.argwhere(orange).tolist() == [[1, 5]]
    assert re.search("1 of 48 values clipped.*row 1, column 5 holds", screen.text("qw-sample-site"))


@torch.no_grad()
def test_scores_of_positions_name_their_tokens(samples):
    class Pointer(Speller):
        def forward(self, input_ids):
            hidden = self.table(input_ids)
            return {"start_logits": self.mix(hidden)[..., 0], "logits": self.mix(hidden.mean(1))}

    model, text = Pointer(), ids(1, 12)
    screen = samples(qwidget.analyze(model, text), tokenizer=LETTERS)
    start, label = (int(each.argmax()) for each in model(text).values())
    assert f"floatw{text[0, start]}, at {start} " in screen.text("qw-sample")
    assert f"floatclass {label} " in screen.text("qw-sample")


def _wave(*shape):
    return torch.linspace(0, 9, shape[-1]).sin().expand(shape).clone()


@pytest.mark.parametrize(
    ("function", "x", "options", "view"),
    [
        (lambda m, x: x * 3, _wave(2, 64), {}, "signals"),
        (lambda m, x: m.conv1(x), torch.randn(2, 2, 900), {}, "signals"),
        (lambda m, x: x * 3, torch.randn(2, 64), {}, "scatter"),
        (lambda m, x: x * 3, torch.randn(2, 64), {"class_names": range(64)}, "classes"),
        (lambda m, x: (x * 3).softmax(1), torch.randn(2, 64), {}, "classes"),
        (lambda m, x: (x * 3).sum(), torch.randn(2, 4), {}, "scatter"),
        (lambda m, x: (x * 3).masked_fill(x > 1, torch.inf), torch.randn(2, 3, 3000), {}, "scatter"),
        (lambda m, x: x * 3, torch.randn(2, 8, 8, 3).half(), {}, "maps"),
        (lambda m, x: m.conv2(x)[:, 0], torch.randn(2, 3, 8, 8), {}, "maps"),
        (lambda m, x: m.conv2(x), torch.randn(2, 3, 8, 8), {}, "maps"),
        (lambda m, x: m.conv2(x), torch.randn(2, 3, 8, 8), {"class_names": list("abcd")}, "classmaps"),
        (
            lambda m, x: (x * 3)[x * 3 != (x * 3).flip(0)],
            torch.tensor([1.0, 1.0001, 1.0]).cumprod(0),
            {},
            "incomparable",
        ),
    ],
)
def test_the_view_suits_the_output(samples, function, x, options, view):
    model = Wired(function, conv1=nn.Conv1d(2, 2, 3), conv2=nn.Conv2d(3, 4, 1))
    analysis = qwidget.analyze(model, x)
    screen = samples(analysis, **options)
    assert re.findall('data-view="(.*?)"', screen.markup("qw-sample")) == [view]
    for site in analysis.sites().itertuples():
        screen.dashboard.selected = site.op_name, site.fake_stub_type
        screen.dashboard.wait()
        assert "SQNR" in screen.text("qw-sample-site")


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_two_onnx_files(samples, tmp_path):
    text, paths = ids(2, 6), [tmp_path / "float.onnx", tmp_path / "quantized.onnx"]
    torch.onnx.export(
        Speller(), (text,), paths[0], input_names=["input_ids"], output_names=["h", "logits"], dynamo=False
    )
    require_extra("onnx")
    from onnxruntime import InferenceSession, quantization

    quantization.quantize_dynamic(*paths, op_types_to_quantize=["MatMul"], reduce_range=True)
    x, y = (torch.tensor(InferenceSession(each).run(["logits"], {"input_ids": text.numpy()})[0]) for each in paths)
    screen = samples(qwidget.analyze(paths[0], {"input_ids": text.numpy()}, quantized=paths[1]))
    worst = int(kl(x, y).mean(1).argmax())
    assert f"logits KL {number_text(float(kl(x, y)[worst].mean()))}" in screen.text("qw-sample")
    act(screen, "pin", "logits", 2)
    act(screen, "continue", "logits", 2)
    assert [each[0] for each in continued(screen)] == [each[worst, 2].argmax() for each in (x, y)]


@pytest.mark.filterwarnings("ignore")
def test_another_tools_checkpoint(samples, tmp_path):
    from tests.sites.checkpoints import BATCH, INT4, LAYER, compressed, language_model, loaded, logits, smoothed

    model = language_model()
    folder = compressed(smoothed(model), tmp_path, INT4)
    divergences = kl(logits(model), logits(loaded(folder))).mean(1)
    screen = samples(qwidget.analyze(model, BATCH, quantized=folder), selected=f"{LAYER}.mlp.up_proj")
    assert screen.text("qw-sample-place") == f"batch 0, sample {divergences.argmax()}"
    assert f"logits KL {number_text(float(divergences.max()))}" in screen.text("qw-sample")
    assert "the same in every sample" in screen.text("qw-sample-site")


def test_no_sample_is_stored_anywhere(samples, tmp_path):
    secret = "confidential"
    analysis = qwidget.analyze(Speller(), ids(2, 6))
    screen = samples(analysis, tokenizer=[secret] * 40, selected="mix")
    act(
        screen,
        "continue",
        *json.loads(html.unescape(re.search('action="(.*?)"', screen.markup("qw-continued"))[1]))[1:],
    )
    assert all(secret in screen.text(part) for part in ("qw-sample", "qw-token-detail", "qw-continued"))

    analysis.save(tmp_path / "saved")
    analysis.to_html(tmp_path / "report.html")
    with zipfile.ZipFile(tmp_path / "saved") as archive:
        stored = [archive.read(name) for name in archive.namelist()]
    states = [widget.get_state() for widget in parts_of([screen.dashboard])]
    for each in (*stored, states, screen.dashboard._repr_mimebundle_(), (tmp_path / "report.html").read_text()):
        assert not re.search(f'{secret}|data-position=\\\\?"\\d|image/png', str(each))

    sent = []
    screen.part("qw-sample").state.send = sent.append
    screen.part("qw-sample").receive({"rendered": True})
    assert secret in sent[0]["html"]
    assert "holds no samples" in samples(qwidget.load(tmp_path / "saved")).text("qw-sample")


def test_tokens_read_as_the_text_does():
    class Pieces:
        """Drops the space before the first token, and splits é into its bytes."""

        table = (b" the", b" caf", b"\xc3", b"\xa9", b"s")

        def decode(self, numbers):
            return b"".join(self.table[each] for each in numbers).decode(errors="replace").lstrip()

    assert Words(Pieces()).text([0, 1, 2, 3, 4, 9]) == [" the", " caf", "", "é", "s", " 9"]
    assert Words(class_names={"1": "one"}).class_name(1, 2) == "one"
    assert Words(class_names=["a", "b"]).class_name(1, 3) == "class 1"
    for bad in ({"tokenizer": "gpt2"}, {"tokenizer": 3}, {"class_names": "cat"}, {"class_names": {"cat": 0}}):
        with pytest.raises(QwidgetError, match=next(iter(bad))):
            Words(**bad)
