"""The graph is right as written, but ONNX Runtime rewrites it before it runs. The file must be right then too."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.layers import listed
from qwidget.export.onnx.agreement import OpByOp, disagreeing_ports, simulate
from qwidget.export.onnx.lowered import Inexpressible, Lowered, Style
from qwidget.export.onnx.runtime import PRECISE, RuntimeSession
from qwidget.jobs import Job, Progress
from qwidget.numerics import metrics
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.examples import Example
from qwidget.sites.layout import Op, Site
from qwidget.study.study import Study

_SUSPECT_DB = 1.0  # a loss that is worth a look at each kernel
_LOST_DB = 3.0
_CHANCE_DB = 35.0  # four standard deviations between two roundings of an output, times the root of its size
_AMPLE_DB = 50.0


class Verified(NamedTuple):
    lowered: Lowered
    in_float: frozenset[Op]  # the ops that were kept from their integer kernels
    caveats: list[str]


def verified(
    study: Study, plan: Plan, lowered: Lowered, style: Style, lower: Callable[[Style], Lowered]
) -> Job[Verified]:
    """Run the first batch with the default options. Where a kernel spoils it, keep that op in float, or refuse."""
    example, signed = study.examples[0], style.signed_weights
    if (feed := lowered.feed(example.batch)) is None:
        return Verified(lowered, frozenset(), [])

    def sqnr(model: Lowered, **options: bool) -> dict[str, float]:
        found = RuntimeSession(model, **options).run(feed)
        names = (name for name in plan.layout.main_outputs if name in found and name in example.outputs)
        return {name: metrics.SQNR.of(output_sums(study, example, name, found)) for name in names}

    def loss(model: Lowered, *, beyond_chance: bool = True, precise: bool = signed) -> str | None:
        """What the optimizer costs the poorest output that it harms, in words."""
        try:
            real = sqnr(model, optimized=True, precise=precise)
        except Inexpressible as error:
            return f"its optimizer fails ({str(error.__cause__).strip()[:300]})"
        for name in sorted(real, key=real.__getitem__):
            chance = _CHANCE_DB / math.sqrt(max(example.outputs[name].numel(), 1))
            if real[name] < min(written[name] - (_LOST_DB + chance if beyond_chance else _SUSPECT_DB), _AMPLE_DB):
                return f"output {name} has an SQNR of {real[name]:.1f} dB in place of {written[name]:.1f}"
        return None

    written = sqnr(lowered, optimized=False)
    yield Progress(1, 4)
    found = Verified(lowered, frozenset(), [])
    if harm := loss(lowered, beyond_chance=False):
        yield Progress(2, 4)
        culprits = _faulty_kernels(study, plan, lowered, feed, precise=signed)
        if culprits or loss(lowered):
            for ops in filter(None, (culprits, plan.layout.ops)):
                yield Progress(3, 4)
                fenced = lower(style._replace(fenced=frozenset(site for op in ops for site in _to_fence(plan, op))))
                if not (remaining := loss(fenced)):
                    break
            else:
                raise QwidgetError(
                    f"The graph is right as written, but with ONNX Runtime's default options {remaining}. "
                    "compare_per_layer(deployed=True) shows each kernel. portable=True writes it for other runtimes."
                )
            which = listed([op.name for op in ops]) if ops is culprits else "every op"
            caveat = (
                f"the ONNX file runs {which} in float, with the simulated values. On ONNX Runtime's integer kernels "
                f"{harm}; advice() may name the cause, such as a bias that overflows."
            )
            found = Verified(fenced, frozenset(ops), [caveat])
    if signed and (harm := loss(found.lowered, precise=False)):
        found.caveats.append(
            f"on this CPU, ONNX Runtime's products with signed weights saturate, so {harm}. Leave signed_weights off, "
            f"or run the file with SessionOptions.add_session_config_entry({PRECISE!r}, '1')."
        )
    return found


def output_sums(
    study: Study, example: Example, name: str, outputs: Mapping[str, Tensor], *, kl: bool = False
) -> metrics.Sums:
    """One output of a runtime against the float model's, less padding."""
    expected, found = example.outputs[name], outputs.get(name)
    if found is None or found.squeeze().shape != expected.squeeze().shape:
        return metrics.INCOMPARABLE
    pair = study.evaluator.pair(example, name, {name: torch.reshape(found, expected.shape).to(expected.device)})
    return metrics.INCOMPARABLE if pair is None else metrics.compare(*pair, kl=kl)


def _faulty_kernels(study: Study, plan: Plan, lowered: Lowered, feed: dict[str, Tensor], *, precise: bool) -> list[Op]:
    expected = simulate(study.simulator, plan, lowered, study.examples[0].batch)
    try:
        found = OpByOp(lowered, optimized=True, precise=precise).run(feed, expected)
    except Inexpressible:
        return []
    ports = set(disagreeing_ports(plan, expected, found))
    return [op for op in plan.layout.ops if op.result in ports]


def _to_fence(plan: Plan, op: Op) -> list[Site]:
    """An op with a weight is kept in float by its own sites. Another product also needs those of its factors."""
    own = plan.layout.sites_of[op]
    factors = (each for product in op.products for each in (product.left, product.right) if each)
    return own if any(site.is_weight for site in own) else [*own, *map(plan.layout.by_id.__getitem__, factors)]
