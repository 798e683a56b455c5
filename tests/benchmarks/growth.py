"""Ten times the work should take at most 15 times the time or memory. Run: python -m tests.benchmarks.growth"""

import gc
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import qwidget
from tests.benchmarks.timing import timed
from tests.zoo import Wired

LAYERS = 400


def seconds(count, folder):
    """To make so many edits, and to load them less what loading none takes."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(LAYERS)))
    analysis, paths = qwidget.analyze(model, torch.randn(4, 8)), [Path(folder, name) for name in ("none", "many")]
    analysis.save(paths[0])
    editing, _ = timed(lambda: [analysis.configure(str(index), range=1.0 + index) for index in range(count)])
    analysis.save(paths[1])
    bare, whole = (min(timed(lambda path=path: qwidget.load(path))[0] for _ in range(5)) for path in paths)
    return editing, whole - bare, whole


def saving_megabytes(steps):
    """The peak of the process with a loop's model, and after its analysis is saved."""

    def loop(m, h):
        out = h.new_zeros(len(h), steps, 256)
        for step in range(steps):
            out[:, step] = h = m.cell(h).tanh()
        return out

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    torch.set_num_threads(1)
    model, before = Wired(loop, cell=nn.Linear(256, 256)), peak()
    with tempfile.TemporaryDirectory() as folder:
        qwidget.analyze(model, torch.randn(16, 256)).save(Path(folder, "loop.qwidget"))
    return before, peak()


if __name__ == "__main__":
    for steps in (20, 200):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            before, after = fresh.submit(saving_megabytes, steps).result()
        print(f"saving a loop of {steps} writes: {after - before:.0f} MB above the process's {before:.0f}")
    torch.set_num_threads(1)
    gc.disable()  # one collection takes longer than 40 edits
    with tempfile.TemporaryDirectory() as folder:
        few, many = (seconds(count, folder) for count in (LAYERS // 10, LAYERS))
    for name, small, large in zip(("editing", "loading the history", "loading in all"), few, many, strict=True):
        print(f"{name}: {small * 1000:.1f} ms for 40 edits, {large * 1000:.1f} ms for 400; {large / small:.1f} times")
