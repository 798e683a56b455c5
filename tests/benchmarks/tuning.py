"""The cost of tune's recipes, beside promoting in rank order. Run: python -m tests.benchmarks.tuning [case ...]"""

import functools
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import qwidget
from tests.benchmarks import timing
from tests.benchmarks.formats import SMOL
from tests.benchmarks.timing import forward_time, timed

UNSEEN = 4
MOST_PASSES = 150


class Case(NamedTuple):
    workload: Callable
    calibration: int  # batches
    tuning: int
    target: float  # dB
    most_growth: float
    least_unseen: float


CASES = {
    "resnet": Case(timing.resnet, 2, 1, 38, 0.10, 33),
    "distilbert": Case(timing.distilbert, 4, 2, 30, 0.015, 24),
}


def sqnr(analysis):
    return analysis.error().SQNR.min()


def promote_in_rank_order(analysis, target):
    """The usual way: flip the worst site to int16, then the next, until the target is met."""
    for site in analysis.sensitivity(variants=[]).itertuples():
        if sqnr(analysis) >= target:
            break
        analysis.set_dtype(site.op_name, "qint16", site.fake_stub_type)


def run(name):
    case = CASES[name]
    model, batches = case.workload(case.calibration + case.tuning + UNSEEN)
    calibration, tuning, unseen = batches[: case.calibration], batches[case.calibration : -UNSEEN], batches[-UNSEEN:]
    start = qwidget.analyze(model, tuning, calibration=calibration)
    bits = start.cost()["bits"]
    print(f"\n{name}: {sqnr(start):.1f} dB at int8; the target is {case.target} dB")
    print(f"  {'':<24}{'SQNR':>9}{'more bits':>11}{'edits':>7}{'unseen':>10}{'time':>8}")

    def unit():
        return sum(forward_time(model, batch, 3) for batch in tuning)

    def tune(analysis, target):
        analysis.tune({"SQNR": target}, dtypes=["qint16"], cost="bits")

    # No flip cures clipping, so rank order also gets a run in which calibration has seen the tuning data.
    for label, method, seen in (
        ("tune", tune, calibration),
        ("rank order", promote_in_rank_order, calibration),
        ("rank order, no clipping", promote_in_rank_order, calibration + tuning),
    ):
        analysis = qwidget.analyze(model, tuning, calibration=seen)  # nothing is cached
        before = unit()
        seconds, _ = timed(functools.partial(method, analysis, case.target))
        passes = seconds / ((before + unit()) / 2)
        fresh = qwidget.analyze(model, unseen, calibration=seen, recipe=analysis.recipe)
        print(
            f"  {label:<24}{sqnr(analysis):6.1f} dB{analysis.cost()['bits'] / bits - 1:11.2%}"
            f"{len(analysis.recipe.edits):7}{sqnr(fresh):7.1f} dB{passes:6.0f} F",
            flush=True,
        )
    bounds = f"{case.target:6.1f} dB{case.most_growth:11.2%}{'':7}{case.least_unseen:7.1f} dB{MOST_PASSES:6} F"
    print(f"  {'bounds':<24}{bounds}")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return x + 0.3 * self.second(self.first(x).relu())


def growth():
    """Ten times the ops, each time for 8 dB more."""
    seconds = []
    for blocks in (15, 150):
        torch.manual_seed(0)
        model = nn.Sequential(*(Residual() for _ in range(blocks)))
        analysis = qwidget.analyze(model, torch.randn(32, 32), calibration=torch.randn(128, 32))
        taken, result = timed(functools.partial(analysis.tune, {"SQNR": sqnr(analysis) + 8}))
        seconds.append(taken)
        print(f"\n{len(analysis.sites())} sites: {taken:.2f} s. {result}", end="")
    print(f"\n  {seconds[1] / seconds[0]:.1f} times the time; the bound is 15")


def smollm():
    """A tenth more bytes than int4 in groups of 32, spent by KL on 2 rows of 128 tokens and judged on 8 others."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    model.config.use_cache = False
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:32_000]
    rows = AutoTokenizer.from_pretrained(SMOL)(prose, return_tensors="pt").input_ids[0, : 50 * 128].view(-1, 128)[::5]
    tuning, *unseen = ({"input_ids": each} for each in rows.split(2))
    backend = qwidget.Backend.preset("w4a16", group_size=32)
    options = {"objective": "KL", "copy_weights": False}
    analysis = qwidget.analyze(model, [tuning], backend=backend, **options)
    size = analysis.cost()["weight_bytes"]
    seconds, result = timed(lambda: analysis.tune(budget=1.1 * size, cost="weight_bytes", dtypes=["qint8"]))
    print(f"\nsmollm: {result} It took {seconds / forward_time(model, tuning, 3):.0f} F.")
    judge = qwidget.analyze(model, unseen, calibration=[tuning], recipe=result.recipe, **options)
    after = judge.error().KL["logits"]
    judge.reset()
    before = judge.error().KL["logits"]
    print(f"  unseen KL {before:.3f} -> {after:.3f}, {after / before:.2f} of it; the bound is 0.5")


if __name__ == "__main__":
    torch.set_num_threads(1)
    qwidget.demo().tune({"SQNR": 30})  # lazy imports are no part of the work
    others = {"growth": growth, "smollm": smollm}
    for name in sys.argv[1:] or (*CASES, *others):
        others[name]() if name in others else run(name)
