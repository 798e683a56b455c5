"""`qwidget.compat` beside esp-ppq on ResNet-18: rank agreement and time. Run: python -m tests.benchmarks.ppq

esp-ppq is not in the development environment. Install it beside `.[notebooks]` in another one, and run this there
from the repository root.
"""

import contextlib
import importlib.util
import io
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

import qwidget
from qwidget.recipes.setting import FLOAT
from qwidget.simulation.running.injector import Injector
from tests.benchmarks.first_answer import first_answer
from tests.benchmarks.timing import forward_time, resnet, timed


@contextlib.contextmanager
def quietly():
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text), warnings.catch_warnings(action="ignore"):
        yield


def ppq_graph(model, calibration):
    """Symmetric int8, per-channel weights and min-max: the nearest that PPQ has to the `symmetric` backend."""
    from esp_ppq import QuantizationSettingFactory, TargetPlatform
    from esp_ppq.api import quantize_onnx_model

    setting = QuantizationSettingFactory.default_setting()
    setting.quantize_activation_setting.calib_algorithm = "minmax"
    setting.fusion_setting.align_quantization = False  # or the inputs of an add would share one range
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.onnx")
        torch.onnx.export(model, (calibration[0],), path, opset_version=13, dynamo=False)
        shape, platform = list(calibration[0].shape), TargetPlatform.PPL_CUDA_INT8
        # It wants 8 steps or more, and goes round the batches again to get them.
        return quantize_onnx_model(path, calibration, 8, shape, platform, setting=setting, device="cpu")


def our_name(ppq_name):
    """`/layer2/layer2.0/downsample/downsample.0/Conv` is `layer2.0.downsample.0`."""
    parts = ppq_name.split("/")[1:-1]
    return ".".join(
        part for part, after in zip(parts, [*parts[1:], ""], strict=True) if not after.startswith(f"{part}.")
    )


def with_ppqs_sites(analysis, graph, batch, expected):
    """Our simulator, with only those quantizers on that PPQ switches on for each op."""
    errors = {}
    for name, op in graph.operations.items():
        if op.is_computing_op:
            analysis.set_dtype("*", "fp32")
            analysis.set_dtype(our_name(name), "qint8", "weight")
            if op.input_quant_config[0].state.name == "ACTIVATED":
                analysis.set_dtype("input.x", "qint8")
            if op.output_quant_config[0].state.name != "OVERLAPPED":
                analysis.set_dtype(our_name(name), "qint8", "output")
            errors[our_name(name)] = noise_over_signal(expected, analysis.quantized_model()(batch))
    analysis.reset()
    return errors


def on_ppqs_tensors(analysis, names):
    """Our accumulated error where PPQ takes it: before a fused relu, and on its 4,096 elements of each sample."""
    from esp_ppq.utils.fetch import batch_random_fetch

    simulator, plan = analysis._study.simulator, analysis._plan
    keys = {plan.layout.op_named[name].keys[:2][-1]: name for name in names}

    def values(setting):
        injector, found = Injector(simulator.weights, setting), {}

        def watch(call, operands):
            result = injector(call, operands)
            if call.key in keys:
                found[keys[call.key]] = batch_random_fetch(result, 4096, seed=10086)
            return result

        simulator.run_model(simulator.examples[0], watch)
        return found

    floats, quantized = values(FLOAT), values(plan.setting)
    return {name: noise_over_signal(x, quantized[name]) for name, x in floats.items()}


def noise_over_signal(x, y):
    return ((x - y).square().sum(1) / x.square().sum(1)).mean().item()


def agreement(label, theirs, ours):
    assert theirs.keys() == ours.keys()
    pairs = np.array([(theirs[name], ours[name]) for name in theirs])
    ratios = pairs[:, 1] / pairs[:, 0]
    worst = [sorted(errors, key=errors.get, reverse=True) for errors in (theirs, ours)]
    print(
        f"{label:34}{spearmanr(*pairs.T).statistic:9.3f}{len(set(worst[0][:5]) & set(worst[1][:5])):7}"
        f"{np.median(ratios):9.2f} ({ratios.min():.2f} to {ratios.max():.2f})   {worst[0][0]}, {worst[1][0]}"
    )


def main():
    with quietly():
        from esp_ppq.quantization.analyse import graphwise_error_analyse, layerwise_error_analyse
    torch.set_num_threads(1)
    model, (*calibration, batch) = resnet()
    unit = forward_time(model, batch)
    with quietly():
        calibrating, graph = timed(lambda: ppq_graph(model, calibration))
        analysis = qwidget.analyze(model, batch, calibration=calibration)
        options = {"dataloader": [batch], "verbose": False, "running_device": "cpu"}
        runs = {
            "layerwise": (
                timed(lambda: layerwise_error_analyse(graph, **options)),
                timed(lambda: qwidget.compat.layerwise_error_analyse(analysis, **options)),
            ),
            "graphwise": (
                timed(lambda: graphwise_error_analyse(graph, **options)),
                timed(lambda: qwidget.compat.graphwise_error_analyse(analysis, **options)),
            ),
        }
        with torch.no_grad():
            same_sites = with_ppqs_sites(analysis, graph, batch, model(batch))
            same_tensors = on_ppqs_tensors(analysis, same_sites)

    print(f"ResNet-18, two calibration batches and one held out, each 8 x 112 px; one thread; F = {unit * 1e3:.0f} ms")
    print(f"{'noise over signal':34}{'Spearman':>9}{'top 5':>7}   ours / esp-ppq           worst op: esp-ppq, ours")
    theirs = {call: {our_name(name): error for name, error in ppq[1].items()} for call, (ppq, _) in runs.items()}
    agreement("layerwise", theirs["layerwise"], runs["layerwise"][1][1])
    agreement("layerwise, with esp-ppq's sites", theirs["layerwise"], same_sites)
    agreement("graphwise", theirs["graphwise"], runs["graphwise"][1][1])
    agreement("graphwise, on esp-ppq's tensors", theirs["graphwise"], same_tensors)
    print(f"\n{'CPU time per analysed op':34}{'esp-ppq':>9}{'ours':>9}")
    for call, pair in runs.items():
        print(f"{call:34}" + "".join(f"{seconds / len(errors) / unit:7.2f} F" for seconds, errors in pair))
    print(f"\n{'from the float model to a ranking':34}{'CPU time':>9}{'rows':>6}{'esp-ppq / ours':>16}")
    layerwise, ranking = runs["layerwise"][0]
    print(f"{'esp-ppq, layerwise':34}{(calibrating + layerwise) / unit:7.1f} F{len(ranking):6}")
    first_answer(model, [*calibration, batch], "estimate")  # lazy imports are no part of the work
    for method in ("estimate", "auto", "exact"):
        seconds, (_, table) = timed(lambda m=method: first_answer(model, [*calibration, batch], m))
        print(f"{method:34}{seconds / unit:7.1f} F{len(table):6}{(calibrating + layerwise) / seconds:16.1f}")


if __name__ == "__main__":
    if importlib.util.find_spec("esp_ppq") is None:
        print("esp-ppq is not installed, so there is nothing to compare with.")
    else:
        main()
