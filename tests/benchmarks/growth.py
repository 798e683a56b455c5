"""Ten times the edits should take at most 15 times as long. Run: python -m tests.benchmarks.growth"""

import gc
import tempfile
from pathlib import Path

import torch
from torch import nn

import qwidget
from tests.benchmarks.timing import timed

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


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.disable()  # one collection takes longer than 40 edits
    with tempfile.TemporaryDirectory() as folder:
        few, many = (seconds(count, folder) for count in (LAYERS // 10, LAYERS))
    for name, small, large in zip(("editing", "loading the history", "loading in all"), few, many, strict=True):
        print(f"{name}: {small * 1000:.1f} ms for 40 edits, {large * 1000:.1f} ms for 400; {large / small:.1f} times")
