"""Findings: what is wrong with a plan, why, and the edits that mend it.

    findings = finish(advice(study, plan, outputs))  # a Job[list[Finding]], best first; outputs=None is the main ones
    known_advice(study, plan, outputs)  # the cached findings or None; it runs nothing
    history.edit(finding.applied_to, finding.label)  # raises QwidgetError if it has no edits, or they are stale

A `Finding` has the table's `COLUMNS` as attributes, and `edits`, which is empty where no edit can help.
"""

from qwidget.cures.advice.findings import COLUMNS, Finding, advice_table, finding_of, known_advice
from qwidget.cures.advice.rules import advice, first_findings

__all__ = ["COLUMNS", "Finding", "advice", "advice_table", "finding_of", "first_findings", "known_advice"]
