"""Another tool's checkpoint: peak memory and the time of a cell. Run: python -m tests.benchmarks.checkpoint

Memory is read from /proc, so this needs Linux.
"""

import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import qwidget
from tests.benchmarks.language import SAMPLED_LAYERS, resident_mb, settle, smollm
from tests.benchmarks.timing import forward_time, in_passes
from tests.sites.checkpoints import INT4, compressed, smoothed, tensors_of

LIMIT_MB = 100


def write(folder):
    """SmolLM2 with factors moved as AWQ moves them, in int4 groups of 32. It gives the megabytes of those weights."""
    compressed(smoothed(smollm()[0]), folder, INT4)
    return sum(x.nbytes for name, x in tensors_of(folder).items() if "_proj." in name) / 1e6


def memory(folder, quantized_mb):
    torch.set_num_threads(1)
    qwidget.demo().error()  # lazy imports are no part of the work
    model, batch = smollm()
    copy_mb = sum(each.nbytes for each in model.parameters()) / 1e6
    forward_time(model, batch, 1)
    base = settle()
    forward_time(model, batch, 1)
    print(f"  quantized weights {quantized_mb:.0f} MB, a forward pass {resident_mb('VmHWM') - base:.0f} MB")
    for label, options in _cases(folder):
        base, peaks = settle() + copy_mb, []
        analysis = qwidget.analyze(model, batch, memory_limit=f"{LIMIT_MB}MB", copy_weights=True, **options)
        peaks.append(resident_mb("VmHWM") - base)
        analysis.error()
        analysis.sensitivity("model.layers.28.", variants=["clip", "round"])
        peaks.append(resident_mb("VmHWM") - base)
        print(f"  {label}: beside the model and its copy, {peaks[0]:.0f} MB in analyze and {peaks[1]:.0f} MB in all")
        del analysis


def speed(folder):
    torch.set_num_threads(1)
    model, batch = smollm()
    layers = [f"model.layers.{layer}." for layer in SAMPLED_LAYERS]
    for label, options in _cases(folder):
        analyze = functools.partial(qwidget.analyze, model, batch, **options)
        analysis = in_passes(model, batch, f"{label} analyze", analyze)
        in_passes(model, batch, f"{label} error()", analysis.error)
        sweep = functools.partial(analysis.sensitivity, layers, variants=[])
        in_passes(model, batch, f"{label} an exact cell", sweep, 7 * len(layers))


def _cases(folder):
    """The checkpoint, and the same scheme under a backend of ours, which holds no codes."""
    return ("given", {"quantized": folder}), ("ours", {"backend": qwidget.Backend.preset("w4a16", group_size=32)})


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    print("SmolLM2-135M in float32, smoothed, as compressed-tensors in int4 groups of 32; 2 rows of 128 tokens")
    with tempfile.TemporaryDirectory() as temporary:
        apart(memory, Path(temporary), apart(write, Path(temporary)))
        apart(speed, Path(temporary))
