"""Which ops can change which outputs."""

from collections.abc import Sequence

from qwidget.ops.kinds import Kind
from qwidget.sites.layout import Op
from qwidget.study.study import Study


def feeding(study: Study, outputs: Sequence[str]) -> frozenset[Op]:
    """The ops that these outputs are computed from. What Python or hidden code reads may steer any output."""
    keys: set[str] = set()
    for tape in study.graph.tapes:
        needed = {tape.outputs[name] for name in outputs if name in tape.outputs}
        for node in reversed(tape.nodes):
            if node.kind in (Kind.GUARD, Kind.OPAQUE) or not needed.isdisjoint(node.outputs):
                keys.add(node.call.key)
                needed.update(() if node.kind is Kind.FILL else tape.data_inputs(node))
    return frozenset(op for op in study.layout.ops if not keys.isdisjoint(op.keys))


def given(study: Study, outputs: Sequence[str]) -> list[str]:
    """Those of `outputs` that some evaluation batch gives. The rest were only seen in calibration."""
    examples = study.examples
    found = {name for index in range(len(examples)) for name in examples.tape(index).outputs}
    return [name for name in outputs if name in found]
