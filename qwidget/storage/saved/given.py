"""Quantizers that come from outside, to and from their records."""

import dataclasses
from typing import Any

import numpy as np

from qwidget.numerics.blocks import Blocks
from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.stored import Stored
from qwidget.recipes.schemes import scheme_of
from qwidget.sites.given.source import Check
from qwidget.sites.layout import Given, Origin, Site
from qwidget.storage.saved import schema


def given_fields(site: Site) -> dict[str, Any]:
    """Those of the site's record."""
    if site.given is None:
        return {}
    record = _record(site.given.quantizer)
    if site.is_given:
        return {"given": record}
    return {"preset": record.grid, "borrowed": record.borrowed, "holder": site.given.holder}


def _record(quantizer: Quantizer | None) -> schema.Given:
    match quantizer:
        case Grid(dtype=dtype, qmin=qmin, qmax=qmax, scale=scale, zero_point=zero_point, axis=axis):
            return schema.Given(grid=schema.Grid(dtype.name, qmin, qmax, scale, zero_point, axis))
        case Stored():
            return schema.Given(stored=schema.Borrowed(quantizer.dtype.name, quantizer.digest.hex()))
        case Borrowed():
            return schema.Given(borrowed=schema.Borrowed(quantizer.dtype.name, quantizer.digest.hex()))
        case Blocks():
            return schema.Given(blocks=schema.Blocks(quantizer.axes, quantizer.min_scale, quantizer.tensor_peak))
    assert quantizer is None
    return schema.Given()


def read_given(record: schema.Site, site: Site, *, is_prepared: bool) -> Given | None:
    if record.given is not None:
        site = dataclasses.replace(site, given=Given(Origin.TOOL))
        return Given(Origin.TOOL, _read(record.given, site))
    own = _read(schema.Given(grid=record.preset, borrowed=record.borrowed), site)
    if is_prepared:
        return Given(Origin.PREPARED, own, record.holder)
    return Given(Origin.KERNEL, own) if own else None


def _read(record: schema.Given, site: Site) -> Quantizer | None:
    if (held := record.stored or record.borrowed) is not None:
        return (Stored.absent if record.stored else Borrowed)(DTYPES[held.dtype], bytes.fromhex(held.digest))
    if (grid := record.grid) is not None:
        return Grid(DTYPES[grid.dtype], grid.qmin, grid.qmax, grid.scale, grid.zero_point, grid.axis)
    if (blocks := record.blocks) is not None:
        return Blocks(scheme_of(site, None, site.dtype), blocks.axes, None, blocks.min_scale, blocks.tensor_peak)
    return None


def check_record(check: Check | None) -> schema.Check | None:
    if check is None:
        return None
    decibels = np.array([check.simulated_db, check.real_db, check.apart_db])
    return schema.Check(check.output, decibels, check.op, check.failure, check.cause)


def read_check(record: schema.Check | None) -> Check | None:
    if record is None:
        return None
    simulated, real, apart = map(float, record.decibels.reshape(3))
    return Check(record.output, simulated, real, apart, record.op, record.failure, record.cause)
