"""Giving a checkpoint's scales to the sites of the key-value cache."""

from dataclasses import replace

from torch import Tensor

from qwidget.numerics.grid import Grid
from qwidget.ops.kinds import Kind
from qwidget.sites.given.checkpoints.factors import Factors
from qwidget.sites.given.checkpoints.layers import Input
from qwidget.sites.given.checkpoints.pairing import Pairing
from qwidget.sites.layout import Site
from qwidget.tape.graph import Graph
from qwidget.tape.replay import replay


def along_heads(site: Site, theirs: Input, pairing: Pairing) -> Input:
    """Their quantizer, with any scales for heads on the axis that the site has its heads on."""
    grid = theirs.quantizer
    if not isinstance(grid, Grid) or theirs.scheme.granularity != "channel":
        return theirs
    if site.axis is None or site.shape[site.axis] != grid.scale.size:
        raise pairing.mismatch(
            f"{site.name} has the shape {site.shape} in one, and {grid.scale.size} heads in the other"
        )
    return theirs._replace(quantizer=replace(grid, axis=site.axis))


def moved_factors(graph: Graph, site: Site, factors: Factors) -> Tensor | None:
    """What the tool multiplied each head's channels by, where it smoothed the rows of the layer that makes them."""
    tape, node = graph.find(site.port.key)
    while node.kind is Kind.MOVE and node.inputs[0] in tape.producer:
        node = tape.nodes[tape.producer[node.inputs[0]]]
    rows = next((each for pair, each in factors.rows.items() if pair.site.port.key == node.call.key), None)
    if rows is None or (slot := tape.slot(site.port)) is None:
        return None
    made = node.outputs[0]
    spread = replay(tape, {made: rows.expand(tape.values[made].shape).contiguous()}, want=[slot])[slot]
    kept = (site.axis, spread.dim() - 1)
    return spread[tuple(slice(None if axis in kept else 1) for axis in range(spread.dim()))].clone()
