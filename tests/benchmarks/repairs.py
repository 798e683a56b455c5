"""`repair()` with its defaults, judged on data that neither calibration nor any choice saw.

`python -m tests.benchmarks.repairs [case ...]`, on one thread.
"""

import functools
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics

import sklearn
import torch
import torch.nn.functional as F
import transformers

import qwidget
from qwidget import Backend
from qwidget.demos import pretrained
from tests.benchmarks.timing import timed

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def resnet():
    """Each workload is a model, how to call it, and batches to calibrate, to choose on and to judge."""
    batches = pretrained.photo_batches(10)
    return pretrained.resnet18(), lambda model, x: model(x), batches[:4], batches[4:6], batches[6:]


def vision(name, model_class, batch_size, pixels):
    batches, model = pretrained.photo_batches(10, batch_size, pixels), model_class.from_pretrained(name).eval()
    return model, lambda model, x: model(x), batches[:4], batches[4:6], batches[6:]


def text(name, model_class, field):
    batches = pretrained.review_batches(transformers.AutoTokenizer.from_pretrained(name), 12)
    return (
        model_class.from_pretrained(name).eval(),
        lambda model, x: model(**x)[field],
        batches[:4],
        batches[4:8],
        batches[8:],
    )


def token_batches(text, count):
    """Batches of 4 rows of 128 tokens, from all over the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokens = tokenizer(" ".join(text.split())[:120_000], return_tensors="pt").input_ids[0]
    rows = tokens[: len(tokens) // 128 * 128].view(-1, 128)
    return list(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: 4 * count]].split(4))


def smol():
    """Python's reference manual: 20 rows for the repair, of which 16 calibrate and 4 choose."""
    batches = token_batches(" ".join(topics[name] for name in sorted(topics)), 9)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, use_cache=False).eval()
    return model, lambda model, x: model(x).logits, batches[:4], batches[4:5], batches[6:]


def on_other_prose(analysis, model, *_):
    """Two texts that are installed anyway. The licence is the harder, with long passages in capitals."""
    descriptions = sorted(Path(sklearn.__file__).parent.glob("datasets/descr/*.rst"))
    texts = {
        "scikit-learn's descriptions of data sets": " ".join(each.read_text() for each in descriptions),
        "Python's licence": Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(),
    }
    repaired = analysis.quantized_model()
    analysis.undo()
    runs = analysis.quantized_model(), repaired
    for name, each in texts.items():
        with torch.no_grad():
            pairs = ((x, model(x).logits) for x in token_batches(each, 3))
            found = torch.tensor([[errors(exact, run(x))["KL"] for run in runs] for x, exact in pairs]).mean(0)
        print(f"  KL on other prose, {name}: {found[0]:.4g} -> {found[1]:.4g} (target: 0.13)", flush=True)


def errors(exact, rough):
    exact, rough = exact.flatten(0, -2), rough.flatten(0, -2)
    return {
        "SQNR": 20 * torch.log10(exact.norm() / (exact - rough).norm()).item(),
        "cosine": F.cosine_similarity(exact.double().flatten(), rough.double().flatten(), 0).item(),
        "KL": F.kl_div(rough.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True).item(),
    }


def case(workload, backend, metric, target, objective="SQNR", then=None):
    model, call, calibration, evaluation, unseen = workload()
    analysis = qwidget.analyze(
        model, evaluation, calibration=calibration, backend=backend, forward=call, objective=objective
    )

    def answers(run):
        with torch.no_grad():
            found = [each if isinstance(each := run(batch), Mapping) else {"output": each} for batch in unseen]
        return {name: torch.cat([each[name] for each in found]) for name in found[0]}

    exact, cost = answers(functools.partial(call, model)), analysis.cost()
    before = answers(analysis.quantized_model())
    seconds, result = timed(analysis.repair)
    after = answers(analysis.quantized_model())
    assert analysis.cost().equals(cost)
    print(f"{result}\n  It took {seconds:.0f} s.")
    for name, x in exact.items():
        old, new = (errors(x, each[name])[metric] for each in (before, after))
        print(f"  unseen {metric} of {name}: {old:.4g} -> {new:.4g} (target: {target})", flush=True)
    if then:
        then(analysis, model, exact["output"], calibration, unseen)


def in_the_runtime(analysis, model, exact, calibration, unseen):
    from tests.benchmarks import deployment

    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.onnx") for name in ("repaired", "float", "quantize_static")}
        analysis.export_onnx(paths["repaired"])
        analysis.set_dtype("*", "fp32")
        analysis.export_onnx(paths["float"])
        deployment.their_file(paths["float"], paths["quantize_static"], "onnxruntime", [{"x": x} for x in calibration])
        runs = {name: deployment.on_onnxruntime(path) for name, path in paths.items()}
    for name, ms in deployment.latencies(runs, {"x": unseen[0]}).items():
        sqnr = deployment.real_sqnr(runs[name], exact, [{"x": x} for x in unseen])
        print(f"  in ONNX Runtime, {name}: {sqnr:.1f} dB, {ms:.1f} ms (target: 2 dB ahead of quantize_static)")


AUTO, CLASSIFIER = transformers.AutoModel, transformers.AutoModelForSequenceClassification
dino = functools.partial(vision, "facebook/dinov2-small", AUTO, 8, 112)
vit = functools.partial(vision, "google/vit-base-patch16-224", transformers.AutoModelForImageClassification, 2, 224)
CASES = {
    "resnet": (resnet, "symmetric", "SQNR", "+2.5 dB"),
    "resnet-per-tensor": (resnet, Backend(per_channel=False), "SQNR", "+7 dB"),
    "resnet-int4": (resnet, Backend(weights="qint4"), "SQNR", "+9 dB"),
    "resnet-onnxruntime": (resnet, "onnxruntime", "SQNR", "+4 dB", "SQNR", in_the_runtime),
    "dino": (dino, "symmetric", "cosine", "0.82"),
    "smol-static": (smol, Backend.preset("w8a8", dynamic=False), "KL", "a tenth", "KL"),
    "smol-int4": (smol, Backend.preset("w4a16", group_size=32), "KL", "0.085", "KL", on_other_prose),
    "vit": (vit, "symmetric", "cosine", "no worse"),
    "minilm": (functools.partial(text, MINILM, AUTO, "last_hidden_state"), "symmetric", "cosine", "no worse"),
    "distilbert": (
        functools.partial(text, pretrained.DISTILBERT, CLASSIFIER, "logits"),
        "symmetric",
        "SQNR",
        "no worse",
    ),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or CASES:
        print(name, flush=True)
        case(*CASES[name])
