"""Peak memory and time on ResNet-50 as the data grows. Run: python -m tests.benchmarks.memory"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

import qwidget
from qwidget.demos.pretrained import photo_batches

LIMIT_MB = 200


def measure(calibration_batches, evaluation_batches):
    """Peak resident megabytes, seconds to analyze, and seconds for the error and a sweep of one block."""
    torch.set_num_threads(1)
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    (photos,) = photo_batches(1, 4)

    def stream(count):
        return (photos.roll(shift, -1) for shift in range(count))

    start = time.process_time()
    analysis = qwidget.analyze(
        model,
        stream(evaluation_batches),
        calibration=stream(calibration_batches),
        max_batches=None,
        memory_limit=f"{LIMIT_MB}MB",
    )
    calibrated = time.process_time()
    analysis.error()
    analysis.sensitivity("resnet.encoder.stages.2.layers.0.layer.1", variants=["qint16"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return peak, calibrated - start, time.process_time() - calibrated


if __name__ == "__main__":
    print(f"ResNet-50, batches of 4 at 112 px, memory_limit {LIMIT_MB} MB, a fresh process for each row")
    print("calibration  evaluation  peak MB  analyze s  error and sweep s")
    for counts in [(4, 1), (40, 1), (4, 4), (4, 20), (4, 40)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, analyze, sweep = pool.submit(measure, *counts).result()
        print(f"{counts[0]:11}  {counts[1]:10}  {peak:7.0f}  {analyze:9.1f}  {sweep:17.1f}", flush=True)
