"""The cost of tune's recipes, beside promoting in rank order. Run: python -m tests.benchmarks.tuning [case ...]"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

import qwidget
from tests.benchmarks import timing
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    qwidget.demo().tune({"SQNR": 30})  # lazy imports are no part of the work
    for name in sys.argv[1:] or CASES:
        run(name)
