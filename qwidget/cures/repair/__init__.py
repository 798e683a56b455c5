"""Cures that cost no bits: each method is tried, measured, and kept only if it helps beyond noise.

    search = RepairSearch(study, plan, parse_methods(None), sites)
    result = finish(search.run())  # a Job[RepairResult]
    history.edit(search.applied_to, search.label)

`search.steps` grows while the job runs, and any thread may read it. `applied_to` works after a dropped job too, with
what was kept so far.
"""

from qwidget.cures.repair.methods import METHODS, parse_methods
from qwidget.cures.repair.result import RepairResult, RepairStep
from qwidget.cures.repair.search import RepairSearch

__all__ = ["METHODS", "RepairResult", "RepairSearch", "RepairStep", "parse_methods"]
