"""Targets that run an op either on an integer kernel or in float, and which sites each such kernel depends on."""

from collections.abc import Iterable
from typing import NamedTuple

from qwidget.numerics.dtypes import DTYPES
from qwidget.recipes.plan import Plan
from qwidget.sites.backend import Backend
from qwidget.sites.layout import Op, Site


class Kernel(NamedTuple):
    own: list[Site]  # they are in float exactly when the op is
    shared: list[Site]  # activations between ops: one stays quantized while any integer kernel reads or writes it


def runs_whole_ops(backend: Backend) -> bool:
    """Whether the target's lists leave nothing between its own activations and float."""
    if backend.activations is None or backend.activation_dtypes is None or backend.weight_dtypes is None:
        return False
    own = DTYPES[backend.activations]
    return not any(DTYPES[name].scaled and DTYPES[name].bits > own.bits for name in backend.activation_dtypes)


def kernels(plan: Plan) -> dict[Op, Kernel]:
    """Of the ops that multiply. Any other runs in float at no great cost once a site beside it does."""
    layout, found = plan.layout, {}
    for op in layout.ops if runs_whole_ops(plan.backend) else ():
        if op.products and (sites := [site for site in layout.sites_of[op] if not site.cache]):
            factors = (layout.by_id[each] for product in op.products for each in product[1:] if each)
            shared = dict.fromkeys(site for site in (*sites, *factors) if site.stub == "output")
            found[op] = Kernel([site for site in sites if site.stub != "output"], list(shared))
    return found


def is_float(plan: Plan, site: Site) -> bool:
    return not plan.dtype(site).scaled


def promotion(plan: Plan, sites: Iterable[Site]) -> tuple[list[Op], list[Site]]:
    """The ops that leave their integer kernels if `sites` go to float, and all the sites that then do."""
    wanted = {twin for site in sites for twin in plan.layout.tied[site]}
    integer = {
        op: each
        for op, each in kernels(plan).items()
        if not all(is_float(plan, site) for site in each.own or each.shared)
    }
    ops = [op for op, each in integer.items() if not wanted.isdisjoint((*each.own, *each.shared))]
    needed = {site for op, each in integer.items() if op not in ops for site in each.shared}
    wanted |= {site for op in ops for site in plan.layout.sites_of[op] if site not in needed}
    return ops, [site for site in plan.layout.sites if site in wanted and not is_float(plan, site)]
