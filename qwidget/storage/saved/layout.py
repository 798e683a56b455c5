"""A layout and its calibration, to and from their records."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.observers import Observer, parse_observer
from qwidget.numerics.statistics import Statistics
from qwidget.recipes.calibration import Calibration, WeightOf
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Cached, Gap, Layout, Op, Output, Product, Site, SiteId
from qwidget.storage.saved import schema
from qwidget.storage.saved.given import given_fields, read_given
from qwidget.tape.tape import Port

# A tape's keys hold line numbers, so they are never stored. Resuming traces the model again.
_NO_PORT = Port("")
_BLOCK_SCALE_BYTES = 256 << 20


def op_record(op: Op) -> schema.Op:
    return schema.Op(
        name=op.name,
        op_type=op.op_type,
        module=op.module,
        classes=op.classes,
        shape=tuple(op.shape),
        samples=op.samples,
        sources=op.sources,
        fused=op.fused,
        fused_types=op.fused_types,
        is_float=op.result is not None,
        moves=op.moves,
        grid=op.grid,  # type: ignore[arg-type]
        products=tuple((each.flops, each.left, each.right) for each in op.products),  # type: ignore[misc]
        aliases=op.aliases,
        joint=op.joint,
    )


def output_record(output: Output) -> schema.Output:
    return schema.Output(
        output.name, output.op, output.is_float, output.is_main, output.is_logits, output.is_vocabulary
    )


def site_records(plans: Sequence[Plan]) -> list[schema.Site]:
    """`plans` are those of the history, the one that matters most first."""
    layout, factory = plans[0].layout, plans[0].factory
    block_scales = _block_scale_records(plans)
    ranges: dict[Site, list[schema.Range]] = {site: [] for site in layout.sites}
    for (site, observer, symmetric), (low, high) in factory.ranges.copy().items():
        if observer.name != "minmax":
            ranges[site].append(schema.Range(observer.spec, symmetric, float(low), float(high)))
    return [
        schema.Site(
            name=site.name,
            stub=site.stub,  # type: ignore[arg-type]
            op=site.op.name,
            shape=tuple(site.shape),
            dtype=site.dtype.name,
            symmetric=site.symmetric,
            per_channel=site.per_channel,
            axis=site.axis,
            min_scale=site.min_scale,
            tied_to=layout.tied[site][0].name if len(layout.tied[site]) > 1 else None,
            folded=site.folds is not None,
            statistics=statistics_record(factory.calibration, site),
            ranges=tuple(ranges[site]),
            group_size=site.group_size,
            dynamic=site.dynamic,
            inner_axes=site.inner_axes,
            joint_channels=site.joint_channels,
            block_scales=tuple(block_scales[site].values()),
            tile_rows=site.tile_rows,
            is_moved=site.is_moved,
            cache=site.cache and (site.cache.module, site.cache.is_keys, site.cache.per_token),
            **given_fields(site),
        )
        for site in layout.sites
    ]


def _block_scale_records(plans: Sequence[Plan]) -> dict[Site, dict[bytes, schema.BlockScales]]:
    """What `sites()` shows of weights in groups or blocks, which only the weights could give again."""
    records: dict[Site, dict[bytes, schema.BlockScales]] = {site: {} for site in plans[0].layout.sites}
    room, before = _BLOCK_SCALE_BYTES, None
    for plan in plans:
        changed, before = records if before is None else plan.requantized_sites(before), plan
        for site in changed:
            quantizer = plan.quantizer(site) if site.is_weight else None
            if quantizer is None or plan.grid(site) or quantizer.key in records[site]:
                continue
            if room > 0 and (found := plan.parameters(site)):
                scale, zero_point = found[0], found[1].astype(np.float32 if found[1].dtype.kind == "f" else np.int32)
                zero_point = np.array(zero_point.flat[0]) if zero_point.size and not np.ptp(zero_point) else zero_point
                records[site][quantizer.key] = schema.BlockScales(quantizer.key.hex(), scale, zero_point)
                room -= scale.nbytes + zero_point.nbytes
    return records


def statistics_record(calibration: Calibration, site: Site) -> schema.Statistics | None:
    with contextlib.suppress(QwidgetError):  # a site with a preset grid may have none
        return histogram_record(calibration.statistics(site, histogram=True))
    return None


def histogram_record(found: Statistics) -> schema.Statistics:
    record = schema.Statistics(found.bins.astype(np.uint16), found.counts)
    if found.low <= found.high:
        record.extremes = found.low, found.high
    if found.axis is not None and found.channel_low is not None and found.channel_high is not None:
        record.channels = schema.Channels(found.axis, found.channel_low, found.channel_high)
    return record


def read_layout(document: schema.Document) -> Layout:
    ops = {record.name: _read_op(record) for record in document.ops}
    layout = Layout(
        ops=tuple(ops.values()),
        sites=tuple(_read_site(record, ops[record.op], document.subject) for record in document.sites),
        outputs=tuple(
            Output(o.name, o.op, o.is_float, o.is_main, o.is_logits, o.is_vocabulary) for o in document.outputs
        ),
        gaps=tuple(Gap(*gap) for gap in document.gaps),
    )
    named_ops = {source for op in layout.ops for source in op.sources} | {output.op for output in layout.outputs}
    named_sites = {op.grid for op in layout.ops}
    named_sites |= {side for op in layout.ops for each in op.products for side in (each.left, each.right)}
    if named_ops - {None, *ops} or named_sites - {None, *layout.by_id} or not layout.float_outputs:
        raise ValueError("an op, a site or an output is missing")
    if any(site.statistics is None and site.preset is None and site.given is None for site in document.sites):
        raise ValueError("a site has neither statistics nor a grid")
    if any(not -len(site.shape) <= axis < len(site.shape) for site in layout.sites for axis in site.inner_axes or ()):
        raise ValueError("a site lacks the axes that its blocks run along")
    return layout


def _site_id(name: schema.SiteName | None) -> SiteId | None:
    return None if name is None else SiteId(*name)


def _read_op(record: schema.Op) -> Op:
    return Op(
        name=record.name,
        op_type=record.op_type,
        keys=(),
        fused=record.fused,
        fused_types=record.fused_types,
        module=record.module,
        classes=record.classes,
        result=_NO_PORT if record.is_float else None,
        shape=record.shape,
        samples=record.samples,
        moves=record.moves,
        sources=record.sources,
        grid=_site_id(record.grid),
        products=tuple(Product(flops, _site_id(left), _site_id(right)) for flops, left, right in record.products),
        aliases=record.aliases,
        joint=record.joint,
    )


def _read_site(record: schema.Site, op: Op, subject: schema.Subject) -> Site:
    site = Site(
        name=record.name,
        stub=record.stub,
        op=op,
        port=_NO_PORT,
        shape=record.shape,
        dtype=DTYPES[record.dtype],
        symmetric=record.symmetric,
        per_channel=record.per_channel,
        axis=record.axis,
        min_scale=record.min_scale,
        tile_rows=record.tile_rows,
        is_moved=record.is_moved,
        cache=record.cache and Cached(*record.cache),
        tie=record.tied_to,
        folds="batch_norm" if record.folded else None,
        group_size=record.group_size,
        dynamic=record.dynamic,
        inner_axes=record.inner_axes,
        joint_channels=record.joint_channels,
    )
    return dataclasses.replace(site, given=read_given(record, site, is_prepared=subject.is_prepared))


def read_factory(
    records: Sequence[schema.Site], layout: Layout, observer: Observer, weights: WeightOf | None
) -> QuantizerFactory:
    """The saved calibration, for the saved layout or for an equal one that was traced anew."""
    known = {SiteId(each.name, each.stub): read_statistics(each.statistics) for each in records if each.statistics}
    factory = QuantizerFactory(Calibration(known, weights), observer)
    for record in records:
        site = layout.by_id[SiteId(record.name, record.stub)]
        for each in record.ranges:
            factory.ranges[site, parse_observer(each.observer), each.symmetric] = each.low, each.high
        for scales in record.block_scales:
            kind = np.float32 if scales.zero_point.dtype.kind == "f" else np.int64
            zero_point = np.broadcast_to(scales.zero_point.astype(kind), scales.scale.shape)
            factory.calibration.saved_scales[site.id, bytes.fromhex(scales.key)] = scales.scale, zero_point
    return factory


def read_statistics(record: schema.Statistics) -> Statistics:
    channels = record.channels
    pairs = [(record.bins, record.counts), *([(channels.low, channels.high)] if channels else [])]
    if any(first.ndim != 1 or first.shape != second.shape for first, second in pairs):
        raise ValueError("a site's statistics differ in length")
    low, high = record.extremes or (np.inf, -np.inf)
    per_channel = (channels.axis, channels.low, channels.high) if channels else (None, None, None)
    return Statistics(low, high, record.bins.astype(np.int32), record.counts.astype(np.int64), *per_channel)
