"""The float model and a recipe on a real runtime: time, size, error, and the ops that run in float."""

from numbers import Integral

from qwidget.errors import QwidgetError, unknown
from qwidget.export.benchmark.result import RUNTIMES, Benchmark
from qwidget.export.onnx import check_flags
from qwidget.extras import require_extra
from qwidget.jobs import Job
from qwidget.recipes.plan import Plan
from qwidget.study.study import Study

_MOST_THREADS = 1024


def parse_runtime(runtime: object) -> str:
    """The runtime's name, once it is known to be installed."""
    name = str(runtime).strip().lower()
    if name not in RUNTIMES:
        raise unknown("runtime", runtime, RUNTIMES)
    require_extra("onnx" if name == "onnxruntime" else name)
    return name


def benchmark(
    study: Study, plan: Plan, runtime: str, threads: int = 1, *, signed_weights: bool = False
) -> Job[Benchmark]:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= threads <= _MOST_THREADS:
        raise QwidgetError(f"threads is a whole number from 1 to {_MOST_THREADS}; got {threads!r}.")
    check_flags(signed_weights=signed_weights)
    name = parse_runtime(runtime)
    from qwidget.export.benchmark.measuring import measure

    yield from study.fit(plan)
    return (yield from measure(study, plan, name, int(threads), signed_weights=signed_weights))
