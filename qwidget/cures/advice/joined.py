"""The rule about tensors that join small values and large ones, by a cat, a stack or writes into a part."""

import math
from collections.abc import Iterator, Mapping, Sequence

from qwidget.cures.advice.candidates import ORDINARY_DB, Candidate, Evidence, Severity
from qwidget.cures.advice.fixes import finer_dtypes
from qwidget.cures.advice.wording import called, named, number, sentence, span
from qwidget.cures.joins import Branch, BranchError
from qwidget.ops import kinds
from qwidget.reports import patterns
from qwidget.sites.layout import Site

_ERASED_DB, _BLURRED_DB = 12.0, 25.0
_UNEQUAL_BRANCHES = 10.0


def mixed_range_concat(evidence: Evidence) -> Iterator[Candidate]:
    """One for each run of sites that hold the same branches, since a branch that passes one is lost at the next."""
    branches = evidence.survey.branches
    for chain in _chains({site: branches[site] for site in evidence.sites() if branches.get(site)}):
        blurred = [
            (site, branch)
            for site in chain
            for peak in [max(map(abs, evidence.survey.statistics[site].range))]
            for branch, error in branches[site].items()
            if error.sqnr < _BLURRED_DB and peak >= _UNEQUAL_BRANCHES * error.peak
        ]
        if blurred:
            yield _candidate(evidence, blurred, _overwritten(chain, branches))


def _candidate(evidence: Evidence, blurred: Sequence[tuple[Site, Branch]], overwritten: set[Branch]) -> Candidate:
    plan, branches = evidence.plan, evidence.survey.branches
    _, branch = min(blurred, key=lambda each: (each[1] in overwritten, branches[each[0]][each[1]].sqnr))
    holders = [site for site, each in blurred if each == branch]
    site, grid = holders[0], plan.grid(holders[0])
    assert grid is not None
    error, step = branches[site][branch], float(grid.scale)
    join_type = evidence.study.graph.find(branch.operand.key)[1].call.op_type
    op = plan.layout.op_named.get(branch.source or "")
    source = named(op) if op else "a constant"
    is_direct = join_type in kinds.CONCATENATIONS and branch.operand.key == site.port.key
    what = f"branch {branch.operand.position} ({source})" if is_direct else f"the part that comes from {source}"
    is_join = site.op.op_type in kinds.JOINS
    text = (
        f"{named(site) + ' joins' if is_join else sentence(called(site)) + ' holds joined'} values in "
        f"{span(*evidence.survey.statistics[site].range)} on one grid, in steps of {number(step)}. "
        f"That {'erases' if error.sqnr < _ERASED_DB else 'blurs'} {what}, which spans {span(error.low, error.high)}: "
        f"its own SQNR is {error.sqnr:.1f} dB, while that of all the parts together is "
        f"{sum(branches[site].values(), BranchError()).sqnr:.1f} dB."
    )
    coarse = {each for each, _ in blurred}
    ports = {port for each in coarse for port in each.observes}
    sites = [each for each in plan.layout.sites if each in coarse or each.port in ports]
    fixes = finer_dtypes(plan, sites)
    if error.energy / error.elements < 100 * (step / 256) ** 2 / 12:  # under 20 dB even at int16
        fixes = fixes[-1:]
    fixes = [fix._replace(text=f"{fix.text} Or split it, so that each branch has its own scale.") for fix in fixes]
    # The SQNR of the whole tensor hides the loss of a small branch, so the outputs need not show it.
    is_returned = any(patterns.output_on(plan.layout, each) for each in holders)
    is_erased = error.sqnr < _ERASED_DB and join_type not in kinds.CHOICES  # a leaky relu is a choice too
    is_lost = op is not None and branch not in overwritten and (is_erased or is_returned)
    severity, below_db = (Severity.ALWAYS, math.inf) if is_lost else (Severity.FAULT, ORDINARY_DB)
    return Candidate.at(site, "mixed_range_concat", text, fixes, sites=sites, severity=severity, below_db=below_db)


def _chains(branches: Mapping[Site, Mapping[Branch, BranchError]]) -> list[list[Site]]:
    """The sites, grouped so that no branch is in two groups, each in execution order."""
    chains: list[tuple[set[Branch], set[Site]]] = []
    for site, held in branches.items():
        linked = [chain for chain in chains if not chain[0].isdisjoint(held)]
        chains = [chain for chain in chains if chain[0].isdisjoint(held)]
        chains.append((set(held).union(*(each for each, _ in linked)), {site}.union(*(each for _, each in linked))))
    order = {site: position for position, site in enumerate(branches)}
    return [sorted(sites, key=order.__getitem__) for _, sites in chains]


def _overwritten(chain: Sequence[Site], branches: Mapping[Site, Mapping[Branch, BranchError]]) -> set[Branch]:
    """Those that later writes replace whole."""
    last = {branch: site for site in chain for branch in branches[site]}
    writes = [site for site in chain if site.op.op_type in kinds.WRITES]
    return {branch for branch, site in last.items() if site in writes[:-1]}
