"""Exported models in ONNX Runtime against what `error()` predicted.

Run as `python -m tests.benchmarks.deployment`. It downloads ResNet-18 and DistilBERT.
"""

import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import pandas as pd
import torch

import qwidget
from qwidget.demos import pretrained

TOLERANCE_DB = 1.5


def runtime_sqnr(path, model, batches, *, precise=True, optimized=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(precise)))
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    signal = noise = 0.0
    for batch in batches:
        is_tensor = isinstance(batch, torch.Tensor)
        expected = (model(batch) if is_tensor else model(**batch).logits).double()
        feed = {each.name: (batch if is_tensor else batch[each.name]).numpy() for each in session.get_inputs()}
        signal += expected.square().sum()
        noise += (expected - torch.from_numpy(session.run(None, feed)[0])).square().sum()
    return float(10 * torch.log10(signal / noise))


def measure(label, analysis, model, batches):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.no_grad():
        path = Path(folder, "model.onnx")
        start = time.process_time()
        analysis.export_onnx(path)
        seconds = time.process_time() - start
        return {
            "recipe": label,
            "int16 sites": int((analysis.sites().dtype == "qint16").sum()),
            "predicted": analysis.error().SQNR.iloc[0],
            "precise": runtime_sqnr(path, model, batches),
            "default": runtime_sqnr(path, model, batches, precise=False),
            "as written": runtime_sqnr(path, model, batches, optimized=False),
            "MB": path.stat().st_size / 1e6,
            "export s": seconds,
        }


def rows(name, model, calibration, tuning, evaluation, worst, target):
    """The recipes are chosen on other batches than those that they are judged on."""
    chooser = qwidget.analyze(model, tuning, calibration=calibration)
    judge = qwidget.analyze(model, evaluation, calibration=calibration)
    yield measure(f"{name}, int8", judge, model, evaluation)
    for site in chooser.sensitivity(variants="current", method="estimate").head(worst).itertuples():
        judge.set_dtype(site.op_name, "qint16", site.fake_stub_type)
    yield measure(f"{name}, worst {worst}", judge, model, evaluation)
    judge.reset()
    for edit in chooser.tune({"SQNR": target}).recipe.edits:
        judge.configure(edit.op, stub=edit.site.stub, **edit.changes)
    yield measure(f"{name}, tuned to {target} dB", judge, model, evaluation)


def main():
    torch.set_num_threads(1)
    photos = pretrained.photo_batches(7)
    resnet = pd.DataFrame(rows("ResNet-18", pretrained.resnet18(), photos[:2], photos[2:3], photos[3:], 10, 38))
    print(resnet.round(1).to_string(index=False), flush=True)
    gap = (resnet.precise - resnet.predicted).abs().max()
    print(f"Largest gap: {gap:.2f} dB, which {'meets' if gap <= TOLERANCE_DB else 'MISSES'} {TOLERANCE_DB} dB.")
    model, tokenizer = pretrained.distilbert()
    reviews = pretrained.review_batches(tokenizer, 12)
    distilbert = pd.DataFrame(rows("DistilBERT", model, reviews[:4], reviews[4:6], reviews[6:], 25, 30))
    print(distilbert.round(1).to_string(index=False))


if __name__ == "__main__":
    main()
