"""Rules about how the model is built: what cannot fuse, and what breaks down."""

import math
from collections.abc import Iterator

from qwidget.cures.advice.candidates import Candidate, Evidence, Fix, Severity
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.wording import called, listing, named, number
from qwidget.cures.ranges import softmax_after
from qwidget.cures.survey import Breakdown
from qwidget.numerics.dtypes import FP16
from qwidget.ops import kinds
from qwidget.recipes.edit import Edit
from qwidget.sites.layout import Layout, Op, Site

_REACHES = (1, 2, 4, 8)  # how many sites back a fix may go to keep an op from breaking down


def unfused(evidence: Evidence) -> Iterator[Candidate]:
    plan, layout = evidence.plan, evidence.plan.layout
    heads = [chain[0] for chain in plan.recipe.backend.fusions if chain[1] == kinds.BATCH_NORM]
    pairs = [
        (norm, layer)
        for norm in layout.ops
        if norm.op_type == kinds.BATCH_NORM and norm in evidence.ops
        for layer in map(layout.op_named.__getitem__, norm.sources)
        if not layer.fused and any(kinds.in_family(layer.op_type, head) for head in heads)
    ]
    sites = [site for pair in pairs for op in pair for site in layout.sites_of[op] if site.port.is_result]
    if not any(map(plan.quantizer, sites)):
        return
    norm, layer = pairs[0]
    blocker, cure = _blocker(layout, norm, layer)
    text = (
        f"The batch norm {norm.name} cannot fold into {named(layer)}, because {blocker}. "
        "It runs as an op of its own, so its values are rounded twice instead of once."
    )
    if len(pairs) > 1:
        text += f" Nor can {listing([named(other) for other, _ in pairs[1:]])}."
    yield Candidate("unfused", norm.name, "output", text, [Fix(cure)], sites, severity=Severity.BLEMISH)


def _blocker(layout: Layout, norm: Op, layer: Op) -> tuple[str, str]:
    if others := [named(layout.op_named[name]) for name in layout.readers[layer.name] if name != norm.name]:
        return (
            f"{listing(others)} also read{'s' * (len(others) == 1)} the output of {named(layer)}",
            f"Change the model so that {listing(others)} read{'s' * (len(others) == 1)} the output of {named(norm)}, "
            f"or a second call of {named(layer)}.",
        )
    if returned := [output.name for output in layout.outputs if output.op == layer.name]:
        return (
            f"the model also returns the output of {named(layer)}, as output {returned[0]}",
            f"Change the model so that it does not return the output of {named(layer)}.",
        )
    return (
        "it normalises with the batch's own statistics, or along another axis than the layer's channels",
        f"Change the model so that {named(norm)} keeps running statistics of the output channels of {named(layer)}.",
    )


def non_finite(evidence: Evidence) -> Iterator[Candidate]:
    layout, survey = evidence.plan.layout, evidence.survey
    ops = {key: op for op in layout.ops if op in evidence.ops for key in op.keys}

    def first(breakdowns: dict[str, Breakdown]) -> tuple[Op, Breakdown] | None:
        """An infinity on its way to a softmax is a mask, unless a cast made it."""
        found = ((op, breakdowns[key]) for key, op in ops.items() if key in breakdowns)
        return next(
            (each for each in found if each[1].is_nan or each[1].is_positive or not _is_mask(evidence, each[0])),
            None,
        )

    if found := first(survey.float_breakdowns):
        op, made = found
        text = f"{named(op)} is the first op to make {_made(made)} from inputs that hold none, already in float."
        cure = f"Change the model or the data, so that the input of {named(op)} stays where {op.op_type} is finite."
        if made.overflows:
            text = (
                f"{named(op)} overflows float16, which ends at {number(FP16.qmax)}. It is the first op to make "
                f"{_made(made)}, with nothing quantized."
            )
            cure = "Load the model in bfloat16 or float32, whose range is far wider than that of float16."
        yield Candidate("non_finite", op.name, "output", text, [Fix(cure)], severity=Severity.UNSIMULATED)
    new = {
        key: made
        for key, made in survey.quantized_breakdowns.items()
        if key not in survey.float_breakdowns or survey.float_breakdowns[key].is_nan < made.is_nan
    }
    if found := first(new):
        yield _overflow(evidence, *found) or _breakdown(evidence, *found)


def broken_in_float(evidence: Evidence, output: str) -> Finding:
    """All there is to say of a model whose own output is NaN or infinite."""
    for each in (each for each in non_finite(evidence) if each.severity is Severity.UNSIMULATED):
        return Finding(each.name, each.stub, each.cause, each.evidence, each.fixes[0].text, math.nan)
    op = next(each.op for each in evidence.plan.layout.outputs if each.name == output)
    text = f"With nothing quantized, output {output} holds NaN or infinity, and no op makes them of finite values."
    cure = "Look for them in the weights and the inputs. A cast to float16 turns a value beyond 65504 into infinity."
    return Finding(op or output, "output", "non_finite", text, cure, math.nan)


def _is_mask(evidence: Evidence, op: Op) -> bool:
    seen = [evidence.survey.statistics.get(site) for site in evidence.plan.layout.sites_of[op]]
    overflows_upward = any(each and each.high > FP16.qmax for each in seen)
    return not overflows_upward and softmax_after(evidence.plan.layout, op) is not None


def _overflow(evidence: Evidence, op: Op, made: Breakdown) -> Candidate | None:
    """Where a plain float format is too narrow for the site's values."""
    plan = evidence.plan
    peaks: dict[Site, float] = {}
    for site, grid in plan.setting.quantizers.items():
        if not grid.dtype.scaled and evidence.concerns(site):
            seen = plan.statistics(site) if site.is_weight else evidence.survey.statistics.get(site)
            if seen and (peak := max(map(abs, seen.range))) > grid.dtype.qmax:
                peaks[site] = peak
    own = [each for each in peaks if each.op is op]
    if not own:
        return None
    site = own[0]
    dtype = plan.dtype(site)
    text = (
        f"{named(op)} is the first op to make {_made(made)}: its {site.stub} reaches {number(peaks[site])}, "
        f"and {dtype.name} ends at {number(dtype.qmax)}."
    )
    names = listing([called(each) for each in peaks])
    fixes = [
        Fix(f"{verb}, or scale the values down in the model.", tuple(Edit(*each.id, dtype=name) for each in peaks))
        for name, verb in (
            ("bf16", f"Use bf16, which has float32's range, for {names}"),
            ("fp32", f"Keep {names} in float"),
        )
    ]
    return Candidate.at(site, "non_finite", text, fixes, sites=list(peaks), severity=Severity.ALWAYS)


def _breakdown(evidence: Evidence, op: Op, made: Breakdown) -> Candidate:
    """Where rounding pushed an operand to a value that the op cannot take, such as zero for a logarithm."""
    plan = evidence.plan
    fixes: list[Fix] = []
    sites: list[Site] = []
    for reach in (*_REACHES, len(plan.layout.ops)):
        further = [site for site in _sites_before(plan.layout, op, reach) if plan.quantizer(site)]
        if len(further) > len(sites):
            sites = further
            text = f"Keep {listing([called(site) for site in sites])} in float, or clamp the input of {named(op)}."
            fixes.append(Fix(text, tuple(Edit(*site.id, dtype="fp32") for site in sites)))
    text = (
        f"{named(op)} is the first op to make {_made(made)} that the float model lacks: "
        f"quantization moves its input to where {op.op_type} is not finite."
    )
    fixes = fixes or [Fix(f"Guard {named(op)} in the model with a clamp.")]
    return Candidate("non_finite", op.name, "output", text, fixes, sites, severity=Severity.ALWAYS)


def _sites_before(layout: Layout, op: Op, reach: int) -> list[Site]:
    """The activation sites up to `reach` steps before an op, nearest first."""
    seen: dict[str, None] = {}
    frontier = list(op.sources)
    for _ in range(reach):
        following: list[str] = []
        for name in frontier:
            if name not in seen:
                seen[name] = None
                source = layout.op_named[name]
                (following if layout.sites_of[source] else frontier).extend(source.sources)
        frontier = following
    return [site for name in seen for site in layout.sites_of[layout.op_named[name]] if not site.is_weight]


def _made(made: Breakdown) -> str:
    return f"{'NaN' if made.is_nan else 'infinities'} ({made.values} value{'s' * (made.values > 1)})"
