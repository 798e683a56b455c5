"""How many of the node cases of the onnx package pass, for the ops that have a torch form.

python -m tests.benchmarks.onnx_nodes [-v]
"""

import sys
import warnings
from collections import Counter

import numpy as np
import torch

from qwidget.errors import QwidgetError
from qwidget.extras import require_extra


def outcome(case):
    """In torch alone, with ONNX Runtime's help, or what went wrong. The check that would mend a fault is left out."""
    from qwidget.model.onnx import as_module, running
    from qwidget.model.onnx.runtime import to_tensor

    inputs, expected = case.data_sets[0]
    if not all(map(is_plain, (*inputs, *expected))):
        return "not plain tensors"
    if "training_dropout" in case.name or "bernoulli" in case.name:
        return "random"
    handed_over = []
    kernel = running.onnxruntime
    running.onnxruntime = lambda *args: handed_over.append(args) or kernel(*args)
    try:
        model = as_module(case.model)
        model.program.notes = []
        results = model(*(to_tensor(np.asarray(x)) for x in inputs))
        for ours, theirs in zip(results.values(), expected, strict=True):
            theirs = to_tensor(np.asarray(theirs))
            slack = max(torch.finfo(theirs.dtype).eps * 2, 1e-6) if theirs.is_floating_point() else 0
            torch.testing.assert_close(
                ours, theirs, rtol=max(case.rtol, slack), atol=max(case.atol, slack), equal_nan=True
            )
    except (QwidgetError, AssertionError) as error:
        problem = " ".join(str(error).split())[:200]
        return f"left to ONNX Runtime, which fails: {problem}" if handed_over else f"wrong: {problem}"
    finally:
        running.onnxruntime = kernel
    return "passes in ONNX Runtime" if handed_over else "passes in torch"


def op_types(graph):
    inner = (op_types(attribute.g) for node in graph.node for attribute in node.attribute)
    return {node.op_type for node in graph.node}.union(*inner)


def is_plain(x):
    return isinstance(x, np.ndarray | np.generic) and (x.dtype.type.__module__ == "numpy" and x.dtype.kind in "biuf")


def main():
    require_extra("onnx")
    from onnx.backend.test.case.node import collect_testcases

    from qwidget.model.onnx.ops import TABLE

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    taken = {*TABLE, "Constant", "If", "Loop"}
    cases = [case for case in cases if op_types(case.model.graph) <= taken]
    outcomes = {case.name: outcome(case) for case in cases}
    for name, text in outcomes.items():
        if "-v" in sys.argv and text not in ("passes in torch", "not plain tensors", "random"):
            print(name, text)
    print(f"{len(TABLE)} ops, {len(cases)} cases")
    for text, count in Counter(text.partition(":")[0] for text in outcomes.values()).most_common():
        print(f"{count:6} {text}")


if __name__ == "__main__":
    main()
