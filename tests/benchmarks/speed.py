"""The speed targets, in float forward passes. Run: python -m tests.benchmarks.speed [case ...]"""

import copy
import functools
import sys

import torch
from scipy.stats import spearmanr

import qwidget
from tests.benchmarks import timing
from tests.benchmarks.first_answer import top_ten
from tests.benchmarks.timing import forward_time, in_passes

VARIANTS = ["clip", "round", "qint8", "qint16", "fp16"]
CASES = {
    "resnet": (timing.resnet, 8, 1),
    "distilbert": (timing.distilbert, 8, 1),
    "resnet-batch1": (timing.resnet, 1, 1),
    "distilbert-batch1": (timing.distilbert, 1, 1),
    "resnet-2threads": (timing.resnet, 8, 2),
    "distilbert-2threads": (timing.distilbert, 8, 2),
    "deep": (timing.deep_resnet, 8, 1),
}
PARTS = 12  # of the exact sweep, which is too long for one F to hold
MOST_SITES = 100  # a deeper model is measured on an even sample of its sites


def plain_loop(model, batch, cells=12):
    """Seconds per cell of the usual method: hook one layer with torch's fake quantizer and run the model."""
    model = copy.deepcopy(model)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)]
    seconds = []
    for layer in layers[:: max(len(layers) // cells, 1)]:
        hook = layer.register_forward_hook(lambda _, __, y: torch.fake_quantize_per_tensor_affine(y, 0.1, 0, -128, 127))
        seconds.append(forward_time(model, batch, repeats=1))
        hook.remove()
    return sum(seconds) / len(seconds)


def run(case):
    workload, batch_size, threads = CASES[case]
    torch.set_num_threads(threads)
    model, batches = workload(batch_size=batch_size)
    print(f"\n{case}: F = {forward_time(model, batches[2]) * 1000:.0f} ms")

    def analyze(**options):
        return qwidget.analyze(model, batches[2:], calibration=batches[:2], **options)

    report = functools.partial(in_passes, model, batches[2])
    print(f"  {'plain loop, per cell':<32}{plain_loop(model, batches[2]) / forward_time(model, batches[2]):8.3f} F")
    analysis = report("analyze", analyze)
    sites = analysis.sites()
    names = list(sites.op_name.unique()[:: max(len(sites) // MOST_SITES, 1)])
    prefixes = names if len(sites) > 2 * MOST_SITES else None
    sampled = sites[sites.op_name.str.startswith(tuple(prefixes or [""]))]
    cells = len(VARIANTS) * len(sampled)
    sweep = functools.partial(analysis.sensitivity, variants=VARIANTS)
    parts = [functools.partial(sweep, names[start::PARTS]) for start in range(PARTS)]
    exact = report("exact sweep, per cell", lambda: sweep(prefixes), cells, parts)

    analysis = analyze()
    cells = len(VARIANTS) * len(sites)
    estimate = report(
        "estimated sweep, per cell", lambda: analysis.sensitivity(variants=VARIANTS, method="estimate"), cells
    )
    both = exact.merge(estimate, on=["op_name", "fake_stub_type"])
    print(f"  {'rank correlation, qint8_L1':<32}{spearmanr(both.qint8_L1_x, both.qint8_L1_y).statistic:8.3f}")

    def flip_each():
        for site in sampled.itertuples():
            analysis.set_dtype(site.op_name, "qint16", site.fake_stub_type)
            analysis.error()
            analysis.undo()

    analysis.error()
    report("flip to a new error()", flip_each, len(sampled))

    for observer in ("minmax", "percentile") if prefixes is None else ():
        analysis = analyze(observer=observer)
        auto = report(f"auto, {observer}, in all", lambda a=analysis: a.sensitivity(variants=VARIANTS, method="auto"))
        truth = exact if observer == "minmax" else analyze(observer=observer).sensitivity(variants=[])
        print(f"  {'  has the exact top ten':<32}{top_ten(auto) == top_ten(truth)!s:>8}")


if __name__ == "__main__":
    qwidget.demo().sensitivity(method="auto")  # lazy imports are no part of the work
    for name in sys.argv[1:] or CASES:
        run(name)
