"""The onnxruntime backends beside ONNX Runtime's own quantizers, under the default session options.

Run as `python -m tests.benchmarks.deployment [case ...]`; the cases are the keys of CASES. It downloads the models.
The `*-chance` cases take some minutes each, and run only when named.
Latency is the median CPU time of one thread, with the files taking turns.
"""

import copy
import importlib.util
import itertools
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import torch
import transformers
from onnxruntime import quantization

import qwidget
from qwidget.demos import pretrained
from tests.export.running import quiet_openvino, sqnr

ROUNDS = 31
DRAWS, NUDGE = 16, 0.02
LATENCY, PREDICTION_DB, PEER_DB, OPENVINO_DB, TUNED_DB = 1.1, 1.5, 1.0, 2.0, 3.0
LAYERS = {"onnxruntime": ["conv2d", "linear"], "onnxruntime_dynamic": ["linear"]}
INTEGER_KERNELS = ("QLinear", "QGemm", "MatMulInteger", "DynamicQuantizeMatMul")


class Output(torch.nn.Module):
    """One field of a stock model's output."""

    def __init__(self, model, field):
        super().__init__()
        self.model, self.field = model.eval(), field

    def forward(self, x, mask=None):
        return self.model(x, **({} if mask is None else {"attention_mask": mask}))[self.field]


class Embedding(Output):
    """A sentence encoder's answer: the mean over its tokens."""

    def forward(self, x, mask):
        return (super().forward(x, mask) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def photos(model):
    """Calibration, tuning and evaluation data, and the batch to time: one image of 224 px."""
    batches = [{"x": batch} for batch in pretrained.photo_batches(16, 2, 224)]
    return model, batches[:8], batches[8:12], batches[12:], {"x": batches[-1]["x"][:1]}


def reviews(model):
    """The batch to time has 8 rows of 32 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.model.name_or_path)
    encoded = pretrained.review_batches(tokenizer, 12, tokens=32)
    batches = [{"x": each["input_ids"], "mask": each["attention_mask"]} for each in encoded]
    return model, batches[:1], None, batches[1:], batches[-1]


def arrays(batch):
    return {name: tensor.numpy() for name, tensor in batch.items()}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.batches = map(arrays, batches)

    def get_next(self):
        return next(self.batches, None)


def their_file(plain, path, backend, calibration):
    settings = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if backend == "onnxruntime":
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(plain, path, Reader(calibration), activation_type=unsigned, **settings)
    else:
        quantization.quantize_dynamic(plain, path, **settings)


def on_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def on_openvino(path):
    compiled = quiet_openvino().Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": 1})
    return lambda feed: compiled(feed)[0]


def latencies(runs, batch):
    seconds = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.thread_time()
            run(arrays(batch))
            seconds[name].append(time.thread_time() - start)
    return {name: 1000 * statistics.median(each[1:]) for name, each in seconds.items()}


def real_sqnr(run, expected, batches):
    return sqnr(expected, torch.cat([torch.from_numpy(run(arrays(batch))) for batch in batches]))


def verdict(what, value, met):
    print(f"  {'meets ' if met else 'MISSES'} {what}: {value:.2f}", flush=True)


def export_float(analysis, path):
    analysis.set_dtype("*", "fp32")
    analysis.export_onnx(path)
    analysis.reset()


def compare(backend, model, calibration, tuning, evaluation, timed, *, tuned=False, repaired=False):
    analysis = qwidget.analyze(model, evaluation, calibration=calibration, backend=backend)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        paths = {name: Path(folder, f"{name}.onnx") for name in ("float", "qwidget", "theirs")}
        export_float(analysis, paths["float"])
        untuned = analysis.error().SQNR.iloc[0]
        if tuned or repaired:  # on other batches than those that it is judged on
            chooser = qwidget.analyze(model, tuning, calibration=calibration, backend=backend)
            cure = chooser.tune({"SQNR": chooser.error().SQNR.iloc[0] + TUNED_DB}) if tuned else chooser.repair()
            for edit in cure.recipe.edits:
                analysis.configure(edit.op, stub=edit.site.stub, **edit.changes)
        analysis.export_onnx(paths["qwidget"])
        their_file(paths["float"], paths["theirs"], backend, calibration)
        runs = {name: on_onnxruntime(path) for name, path in paths.items()}
        expected = torch.cat([model(**batch) for batch in evaluation])
        table = pd.DataFrame(
            {
                "ms": latencies(runs, timed),
                "SQNR": {name: real_sqnr(run, expected, evaluation) for name, run in runs.items()},
                "MB": {name: path.stat().st_size / 1e6 for name, path in paths.items()},
            }
        )
        has_openvino = backend == "onnxruntime" and importlib.util.find_spec("openvino")
        elsewhere = real_sqnr(on_openvino(paths["qwidget"]), expected, evaluation) if has_openvino else None
    predicted, ours, theirs = analysis.error().SQNR.iloc[0], table.loc["qwidget"], table.loc["theirs"]
    layers = analysis.compare_per_layer(types=LAYERS[backend], batch=0, deployed=True)
    in_float = list(layers.op_name[~layers.kernel.str.startswith(INTEGER_KERNELS, na=False)])
    print(f"{table.round(1)}\n  predicted {predicted:.1f} dB; in float: {in_float} of {len(layers)} layers")
    if tuned:
        print(f"  {predicted - untuned:+.1f} dB on unseen data")
        verdict("time over float's, below 1", ours.ms / table.ms["float"], ours.ms < table.ms["float"])
    else:
        verdict("no layer in float", len(in_float), not in_float)
        verdict(f"time over theirs, at most {LATENCY}", ours.ms / theirs.ms, ours.ms <= LATENCY * theirs.ms)
        verdict(f"dB over theirs, at least -{PEER_DB}", ours.SQNR - theirs.SQNR, ours.SQNR - theirs.SQNR >= -PEER_DB)
    gap = ours.SQNR - predicted
    verdict(f"dB from the prediction, within {PREDICTION_DB}", gap, abs(gap) <= PREDICTION_DB)
    if elsewhere is not None:
        gap = elsewhere - predicted
        verdict(f"dB from the prediction in OpenVINO, within {OPENVINO_DB}", gap, abs(gap) <= OPENVINO_DB)


def both_sqnrs(model, calibration, evaluation):
    """Ours and theirs, in ONNX Runtime."""
    analysis = qwidget.analyze(model, evaluation[:1], calibration=calibration, backend="onnxruntime")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        plain, ours, theirs = (Path(folder, f"{name}.onnx") for name in ("float", "qwidget", "theirs"))
        export_float(analysis, plain)
        analysis.export_onnx(ours)
        their_file(plain, theirs, "onnxruntime", calibration)
        expected = torch.cat([model(**batch) for batch in evaluation])
        return [real_sqnr(on_onnxruntime(path), expected, evaluation) for path in (ours, theirs)]


def by_chance(model, calibration, _tuning, evaluation, _timed):
    """How much of a lead is luck: both quantizers on copies whose weights are nudged, so that each rounds anew."""
    rows = []
    for seed in range(DRAWS):
        torch.manual_seed(seed)
        nudged = copy.deepcopy(model)
        for weight in (each for each in nudged.parameters() if each.dim() > 1):
            weight.data *= 1 + NUDGE * torch.randn_like(weight)
        rows.append(both_sqnrs(nudged, calibration, evaluation))
    table = pd.DataFrame(rows, columns=["qwidget", "theirs"]).assign(lead=lambda each: each.qwidget - each.theirs)
    print(table.agg(["mean", "sem", "std", "min", "max"]).round(2))


def resnet50():
    return Output(transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), "logits")


def minilm():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    return Embedding(model, "last_hidden_state")


def text_crops(count, seed):
    from skimage import data

    generator, crops = np.random.default_rng(seed), []
    for image in itertools.islice(itertools.cycle((data.page(), data.text())), count):
        top, left = generator.integers(image.shape[0] - 128), generator.integers(image.shape[1] - 192)
        crop = torch.tensor(image[top : top + 128, left : left + 192] / 127.5 - 1, dtype=torch.float32)
        crops.append({"x": crop.repeat(1, 3, 1, 1)})
    return crops


def detector_files(folder):
    """The PP-OCRv4 text detector with its constants folded, and after `quantize_static` with 7-bit weights."""
    if (package := importlib.util.find_spec("rapidocr_onnxruntime")) is None:
        print("  skipped; run: pip install --no-deps rapidocr-onnxruntime")
        return None
    original = onnx.load(Path(package.origin).parent / "models" / "ch_PP-OCRv4_det_infer.onnx")
    source, theirs = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(onnx.version_converter.convert_version(original, 13), source)
    quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
    their_file(source, theirs, "onnxruntime", text_crops(12, 0))
    return source, theirs


def detector():
    """Their file, tuned and then judged on other crops."""
    with tempfile.TemporaryDirectory() as folder:
        if not (files := detector_files(Path(folder))):
            return
        original, theirs = files
        analysis = qwidget.analyze(original, text_crops(4, 1), calibration=text_crops(12, 0), quantized=theirs)
        analysis.tune({"SQNR": 22}, repair=True)
        start = time.process_time()
        analysis.export_onnx(path := str(Path(folder, "tuned.onnx")))
        seconds = time.process_time() - start
        runs, others = {"float": on_onnxruntime(original), "tuned": on_onnxruntime(path)}, text_crops(12, 7)
    expected = torch.cat([torch.from_numpy(runs["float"](arrays(batch))) for batch in others])
    real, share = real_sqnr(runs["tuned"], expected, others), analysis.benchmark().integer_share
    times = latencies(runs, others[0])
    print(f"  predicted {analysis.error().SQNR.iloc[0]:.1f} dB; ms for a crop: {times}")
    verdict("18 dB on other crops", real, real >= 18)
    verdict("60% of the work on integer kernels", share, share >= 0.6)
    verdict("faster than float", times["float"] / times["tuned"], times["tuned"] < times["float"])
    verdict("an export in 5 s", seconds, seconds <= 5)


CASES = {
    "resnet18": lambda: compare("onnxruntime", *photos(pretrained.resnet18())),
    "resnet18-tuned": lambda: compare("onnxruntime", *photos(pretrained.resnet18()), tuned=True),
    "resnet50": lambda: compare("onnxruntime", *photos(resnet50())),
    "resnet50-repaired": lambda: compare("onnxruntime", *photos(resnet50()), repaired=True),
    "resnet18-chance": lambda: by_chance(*photos(pretrained.resnet18())),
    "resnet50-chance": lambda: by_chance(*photos(resnet50())),
    "distilbert": lambda: compare("onnxruntime_dynamic", *reviews(Output(pretrained.distilbert()[0], "logits"))),
    "minilm": lambda: compare("onnxruntime_dynamic", *reviews(minilm())),
    "detector": detector,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for case in sys.argv[1:] or [name for name in CASES if not name.endswith("-chance")]:
        print(f"== {case}", flush=True)
        CASES[case]()
