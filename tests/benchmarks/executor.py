"""The Dask executor: its speed-up on two worker processes, and a model of more than 4 GiB.

python -m tests.benchmarks.executor [speedup] [large]
"""

import sys
import time

import dask
import torch
from distributed import Client
from torch import nn

import qwidget
from tests.benchmarks import timing

TRIMMING = "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_"


def wall(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def cluster():
    return Client(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1", memory_limit=0)


def speedup():
    """The exact sweep of ResNet-18, in wall time. It needs two free cores."""
    model, batches = timing.resnet()

    def analyze(executor):
        return qwidget.analyze(model, batches[0], calibration=batches[1:], executor=executor)

    torch.set_num_threads(2)
    threaded, _ = wall(analyze(None).sensitivity)
    torch.set_num_threads(1)
    alone, expected = wall(analyze(None).sensitivity)
    print(f"one thread {alone:.1f} s, two threads in one process {threaded:.1f} s")
    # In this order, since Dask leaves its default in this process's environment.
    for label, config in (("that keep their freed memory", {TRIMMING: None}), ("with Dask's defaults", {})):
        with dask.config.set(config), cluster() as client:
            client.run(exec, "import qwidget")
            spread, table = wall(analyze(client).sensitivity)
            assert table.current_SQNR.equals(expected.current_SQNR)
            print(f"two workers {label} {spread:.1f} s, with shipping: {alone / spread:.2f}x")


def large():
    """17 layers of 256 MiB. The last is measured, on workers that hold them all."""
    layers = [nn.Linear(8192, 8192, bias=False, device="meta").to_empty(device="cpu") for _ in range(17)]
    pattern = torch.randn(8192, 8192) / 90
    for layer in layers:
        layer.weight.data.copy_(pattern)
    model = nn.Sequential(*layers)
    with cluster() as client:
        options = {"backend": "weight_only", "copy_weights": False, "memory_limit": "1GB", "executor": client}
        analysis = qwidget.analyze(model, torch.randn(2, 8192), **options)
        first, _ = wall(lambda: analysis.sensitivity("16", variants=[]))
        second, _ = wall(lambda: analysis.sensitivity("15", variants=[]))
        held = client.run(eval, "len(__import__('qwidget').study.remote.worker._copies)")
        assert list(held.values()) == [1, 1]
        size = sum(parameter.nbytes for parameter in model.parameters()) / 2**30
        print(f"{size:.2f} GiB: first cell {first:.1f} s with shipping, the next {second:.1f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[1:] or ["speedup", "large"]:
        {"speedup": speedup, "large": large}[case]()
