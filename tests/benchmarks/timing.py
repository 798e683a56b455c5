"""What the benchmarks share: a clock, the unit F, and the standard workloads."""

import statistics
import time
from collections.abc import Mapping

import torch

from qwidget.demos import pretrained


def clock():
    """CPU time on one thread; wall time on more, where CPU time would count the waiting threads."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def timed(function):
    start = clock()
    result = function()
    return clock() - start, result


def forward_time(model, batch, repeats=5):
    """F: the median time of a plain float forward pass."""

    def forward():
        with torch.no_grad():
            return model(**batch) if isinstance(batch, Mapping) else model(batch)

    forward()
    return statistics.median(timed(forward)[0] for _ in range(repeats))


def in_passes(model, batch, label, function, count=1, parts=()):
    """Print a time in F, which is taken between the `parts` and around `function`: a shared machine changes speed."""
    before, passes = forward_time(model, batch, 3), 0.0
    for step in (*parts, function):
        seconds, result = timed(step)
        after = forward_time(model, batch, 3)
        passes += seconds / ((before + after) / 2)
        before = after
    print(f"  {label:<32}{passes / count:8.3f} F", flush=True)
    return result


def resnet(batches=3, batch_size=8):
    return pretrained.resnet18(), pretrained.photo_batches(batches, batch_size)


def distilbert(batches=3, batch_size=8):
    model, tokenizer = pretrained.distilbert()
    return model, pretrained.review_batches(tokenizer, batches, batch_size)


def deep_resnet(batches=3, batch_size=8):
    """ResNet-18 ten times as deep, with random weights and on 32 px images to keep the run short."""
    torch.manual_seed(0)
    return pretrained.ResNet(blocks=22).eval(), pretrained.photo_batches(batches, batch_size, pixels=32)
