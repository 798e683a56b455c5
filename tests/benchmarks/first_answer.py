"""From the float model to a ranking of every site. Run: python -m tests.benchmarks.first_answer [case ...]"""

import statistics
import sys

import torch
from scipy.stats import spearmanr

import qwidget
from qwidget.reports.sweep import Sweep
from tests.benchmarks import timing
from tests.benchmarks.timing import forward_time, timed

CASES = {"resnet": timing.resnet, "distilbert": timing.distilbert}
REPEATS = 3


def analyze(model, batches):
    return qwidget.analyze(model, batches[2:], calibration=batches[:2])


def first_answer(model, batches, method):
    """The seconds that `analyze` took, and the ranking."""
    seconds, analysis = timed(lambda: analyze(model, batches))
    return seconds, analysis.sensitivity(variants=[], method=method)


def top_ten(table):
    return list(zip(table.op_name[:10], table.fake_stub_type[:10], strict=True))


def until_draft(analysis):
    drafts = []
    job = Sweep(analysis._study, analysis._plan, variants=[]).estimate(on_draft=drafts.append)
    while not drafts:
        next(job)


def run(case):
    model, batches = CASES[case]()

    def in_passes(method):
        before = forward_time(model, batches[2], 2)
        seconds, (analyzing, table) = timed(lambda: first_answer(model, batches, method))
        unit = (before + forward_time(model, batches[2], 2)) / 2
        return analyzing / unit, (seconds - analyzing) / unit, table

    print(f"\n{case}: F = {forward_time(model, batches[2]) * 1000:.0f} ms")
    _, exact_passes, exact = in_passes("exact")
    analyzing, estimating, estimates = zip(*(in_passes("estimate") for _ in range(REPEATS)), strict=True)
    analyzing, estimating = statistics.median(analyzing), statistics.median(estimating)
    _, auto_passes, auto = in_passes("auto")
    both = exact.merge(estimates[0], on=["op_name", "fake_stub_type"])
    l1, sqnr = (spearmanr(both[f"current_{name}_x"], both[f"current_{name}_y"]).statistic for name in ("L1", "SQNR"))
    analysis = analyze(model, batches)
    draft = timed(lambda: until_draft(analysis))[0] / forward_time(model, batches[2], 2)
    print(f"  analyze {analyzing:.1f} F + estimate {estimating:.1f} F = {analyzing + estimating:.1f} F")
    print(f"  first draft {draft:.1f} F after analyze; rank correlation {l1:.3f} by L1, {sqnr:.3f} by SQNR")
    print(f"  exact {exact_passes:.1f} F, auto {auto_passes:.1f} F: {auto_passes / exact_passes:.2f} of it")
    print(f"  auto has the exact top ten: {top_ten(auto) == top_ten(exact)}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    qwidget.demo().sensitivity(variants=[], method="estimate")  # lazy imports are no part of the work
    for name in sys.argv[1:] or CASES:
        run(name)
