"""Rules about weights and biases."""

from collections.abc import Iterator

import numpy as np
import torch

from qwidget.cures.advice.candidates import ORDINARY_DB, Candidate, Evidence, Fix, Severity
from qwidget.cures.advice.fixes import finer_dtypes
from qwidget.cures.advice.wording import called, listing, named, not_by_int16, number, percent, span
from qwidget.cures.ranges import outward
from qwidget.numerics.observers import Observer
from qwidget.ops import kinds
from qwidget.recipes.edit import Edit
from qwidget.reports import patterns
from qwidget.sites.layout import Site

_SPREAD = 16.0  # the largest channel over the smallest: that one has lost four bits
_LONG_TAIL = 10.0  # a channel's peak over the median magnitude; about 5 for a Gaussian
_SAMPLE = 1 << 20
_INT32 = 2.0**31 - 1


def channel_spread(evidence: Evidence) -> Iterator[Candidate]:
    for site, grid in evidence.weights():
        ends = evidence.plan.statistics(site).channel_range
        if grid.axis is not None or ends is None or not grid.dtype.is_integer:
            continue
        peaks = np.abs(ends).max(0)
        live = peaks[peaks > 0]
        if not live.size or live.max() < _SPREAD * np.quantile(live, 0.1, method="lower"):
            continue
        step = float(grid.scale)
        text = (
            f"The channels of {called(site)} peak at anything from {number(live.min())} to {number(live.max())}, "
            f"but share one step of {number(step)}: {(live < 8 * step).sum()} of {len(peaks)} get under 8 steps, "
            f"and {(live < step / 2).sum()} round to zero whole."
        )
        has_scale = site in evidence.plan.edits and evidence.plan.edits[site].scale is not None
        edit = Edit(*site.id, per_channel=True, observer=Observer() if has_scale else None)
        fix = Fix(f"Give {called(site)} a scale per channel.", (edit,))
        yield Candidate.at(site, "channel_spread", text, [fix], severity=Severity.BLEMISH)


def weight_clipping(evidence: Evidence) -> Iterator[Candidate]:
    for site, grid in evidence.weights():
        seen = evidence.plan.statistics(site)
        if patterns.clips(grid, seen.low, seen.high):
            share = float(grid.clipped(evidence.weight(site)).float().mean())
            text = (
                f"{percent(share)} of the values of {called(site)} are clipped: they span {span(*seen.range)}, "
                f"and the grid covers {span(grid.low.min(), grid.high.max())}."
            )
            fix = Fix(
                f"Widen the range of {called(site)} to all of its values.{not_by_int16(evidence.plan, site)}",
                (Edit(*site.id, observer=Observer()),),
            )
            yield Candidate.at(site, "clipping", text, [fix], part="clip", below_db=ORDINARY_DB)


def weight_outliers(evidence: Evidence) -> Iterator[Candidate]:
    for site, grid in evidence.weights():
        weight = evidence.weight(site)
        if not grid.dtype.is_integer or not weight.numel():
            continue
        rows = weight.reshape(1, -1) if grid.axis is None else weight.movedim(grid.axis, 0).flatten(1)
        every = max(weight.numel() // _SAMPLE, 1)
        rows = (rows[:, ::every] if len(rows) == 1 else rows[::every]).abs().float().cpu()
        steps = rows / torch.from_numpy(grid.scale.reshape(-1, 1)[::every].copy())
        if not (steps := steps[steps > 0]).numel():
            continue
        ratio = float(steps.max() / steps.median())
        if ratio >= _LONG_TAIL:
            text = (
                f"A few large values set the range of {called(site)}{' in each channel' * (grid.axis is not None)}: "
                f"{ratio:.0f} times the median magnitude. "
                f"About {percent(float((steps < 0.5).float().mean()))} of the nonzero weights round to zero."
            )
            fixes = finer_dtypes(evidence.plan, [site])
            yield Candidate.at(site, "outliers", text, fixes, part="round", below_db=ORDINARY_DB)


def bias_overflow(evidence: Evidence) -> Iterator[Candidate]:
    """An 8-bit kernel keeps its bias as an int32, in steps of input scale x weight scale."""
    found = [each for site in evidence.sites() if (each := _overflow(evidence, site))]
    if not found:
        return
    found.sort(key=lambda each: -each[0])
    _, site, text, floor = found[0]
    fix = f"Put a floor of {number(floor)} on the scale of {called(site)}"
    if others := [named(other) for _, other, _, _ in found[1:]]:
        text += f" The same holds in {listing(others)}."
        fix += ", and likewise on the others"
    floors = {each: floor for _, each, _, floor in sorted(found, key=lambda each: each[3])}
    edits = tuple(Edit(*each.id, min_scale=floor) for each, floor in floors.items())
    text += " The simulation keeps biases in float, so it does not show this loss."
    yield Candidate.at(site, "bias_overflow", text, [Fix(f"{fix}.", edits)], severity=Severity.UNSIMULATED)


def _overflow(evidence: Evidence, site: Site) -> tuple[float, Site, str, float] | None:
    """The largest bias code, the site, the evidence, and a floor that leaves half of the int32 to the products."""
    plan, products = evidence.plan, site.op.products
    if not site.is_weight or site.op.op_type not in kinds.AFFINE or not products or products[0].left is None:
        return None
    source, grid = plan.grid(plan.layout.by_id[products[0].left]), plan.grid(site)
    if source is None or grid is None or not all(g.dtype.is_integer and g.dtype.bits <= 8 for g in (source, grid)):
        return None
    if (tensor := evidence.study.weights.bias(site, plan.quantizer(site))) is None:
        return None
    bias = plan.as_deployed(site.port._replace(position=2), tensor).cpu().double().numpy().reshape(-1)
    input_scale = float(source.scale.max())
    scales = np.resize(grid.scale.astype(np.float64), len(bias))  # a grouped transposed conv repeats its scales
    codes = np.nan_to_num(np.abs(bias) / (input_scale * scales), posinf=0)
    over = codes > _INT32
    if not over.any():
        return None
    worst = int(codes.argmax())
    more = f" {over.sum() - 1} more of its channels overflow too." * int(over.sum() > 1)
    text = (
        f"Channel {worst} of {named(site)} has a bias of {number(bias[worst])} and a weight scale of "
        f"{number(scales[worst])}. At an input scale of {number(input_scale)}, the bias needs the code "
        f"{number(codes[worst])}, and int32 ends at {number(_INT32)}.{more}"
    )
    return float(codes[worst]), site, text, outward(0, 2 * np.abs(bias[over]).max() / input_scale / _INT32)[1]
