"""From faults to findings: the gain of each fix on the whole model, alone and in groups."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from qwidget.cures.advice import activations, boundaries, structure, weights
from qwidget.cures.advice.candidates import Candidate, Evidence, Severity, listing
from qwidget.cures.advice.findings import Finding, known_advice, remember
from qwidget.cures.advice.screening import Fault, confirm
from qwidget.cures.survey import survey
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics.metrics import SQNR
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Edit
from qwidget.simulation.study import Study

# Where several rules name one site, the more telling cause comes first.
RULES: tuple[Callable[[Evidence], Iterable[Candidate]], ...] = (
    structure.non_finite,
    boundaries.calibration_mismatch,
    activations.mask_constant,
    activations.mixed_range_concat,
    activations.clipping,
    weights.weight_clipping,
    weights.channel_spread,
    boundaries.output_precision,
    activations.outliers,
    weights.weight_outliers,
    boundaries.one_signed_input,
    weights.bias_overflow,
    structure.unfused,
)

_WORTH_DB = 1.0  # a smaller change in whole-model error may be chance
_PER_CAUSE = 3
_WORDS = {"per_channel": "a scale per channel", "symmetric": "an affine grid"}


def advice(study: Study, plan: Plan) -> Job[list[Finding]]:
    if (known := known_advice(study, plan)) is not None:
        return known
    evidence = Evidence(study, plan, (yield from part_of(survey(study, plan), 0, 10)))
    candidates: list[Candidate] = []
    for rule in RULES:
        candidates += rule(evidence)
        yield Progress(1, 10)
    faults = yield from part_of(confirm(study, plan, candidates, plan.layout.main_outputs), 1, 10, 7)
    findings = (yield from part_of(_Ranking(study, plan).findings(faults), 8, 10, 2)) if faults else []
    remember(study, plan, findings)
    return findings


@dataclass(frozen=True, eq=False)
class _Offer:
    """The fixes of one fault or several, with the SQNR of each main output before and after."""

    faults: Sequence[Fault]
    before: np.ndarray
    after: np.ndarray

    @property
    def gain(self) -> float:
        return float(_change(self.before.min(), self.after.min()))

    @property
    def best_gain(self) -> float:
        """At whichever output gains most: a fault may lie on the way to one that is not the worst."""
        return float(_change(self.before, self.after).max())

    @property
    def is_unconditional(self) -> bool:
        return any(each.candidate.severity is Severity.ALWAYS for each in self.faults)

    @property
    def is_worth_it(self) -> bool:
        return self.is_unconditional or self.best_gain >= _WORTH_DB


class _Ranking:
    def __init__(self, study: Study, plan: Plan) -> None:
        self._study, self._plan = study, plan
        self._outputs = plan.layout.main_outputs
        self._positions = plan.layout.output_positions(self._outputs)

    def findings(self, faults: Sequence[Fault]) -> Job[list[Finding]]:
        simulated = [each for each in faults if each.fix.edits and each.candidate.severity is not Severity.UNSIMULATED]
        causes = list(dict.fromkeys(each.candidate.cause for each in simulated))
        offers: dict[_Offer, str] = {}
        for done, cause in enumerate(causes):
            offers |= yield from part_of(self._offers_for(cause, simulated), done, len(causes) + 1)
        # Faults of different kinds can mask each other too.
        kept = {each.candidate.cause for offer in offers for each in offer.faults}
        serious = [each for each in simulated if each.candidate.cause in kept and each.is_serious]
        if len({each.candidate.cause for each in serious}) > 1:
            everything = yield from part_of(self._offer(serious), len(causes), len(causes) + 1)
            if _beyond(list(offers), everything) >= 3 * _WORTH_DB:
                offers[everything] = yield from part_of(self._describe_group(everything), 1, 1, 0)
        ranked = sorted(offers, key=lambda offer: (-offer.gain, -offer.best_gain))
        return [
            *(self._finding(offer.faults, offers[offer] + self._elsewhere(offer), offer.gain) for offer in ranked),
            *(self._finding([each], each.candidate.evidence, math.nan) for each in faults if each not in simulated),
        ]

    def _offers_for(self, cause: str, faults: Sequence[Fault]) -> Job[dict[_Offer, str]]:
        """The worst few alone, and all of the cause together where that gains more. Each with its message."""
        members = [each for each in faults if each.candidate.cause == cause]
        singles = []
        for done, member in enumerate(members[:_PER_CAUSE]):
            singles.append((yield from part_of(self._offer([member]), done, _PER_CAUSE + 2)))
        offers = {each: self._describe(each.faults[0]) for each in singles if each.is_worth_it}
        group = yield from part_of(self._offer(members), _PER_CAUSE, _PER_CAUSE + 2)
        is_partial = _beyond(singles, group) >= _WORTH_DB or (len(members) > _PER_CAUSE and group.is_unconditional)
        if len(members) > 1 and group.is_worth_it and (is_partial or not offers):
            offers[group] = yield from part_of(self._describe_group(group), 1, 1, 0)
        if offers:
            return offers
        text = self._describe(members[0]) + _others(members)
        others = [each for each in faults if each not in members and each.is_serious]
        if others and members[0].is_serious:
            rest = yield from part_of(self._offer(others), 1, 1, 0)
            both = yield from part_of(self._offer([*others, *members]), 1, 1, 0)
            if (hidden := float(_change(rest.after, both.after).max())) >= _WORTH_DB:
                return {group: f"{text} Other faults mask it: once they are fixed, this fix gains {hidden:.1f} dB."}
        if members[0].candidate.severity is Severity.BLEMISH and group.best_gain > -_WORTH_DB:
            return {group: f"{text} Its share of the error is small, so the measured gain is within chance."}
        return {}

    def _offer(self, faults: Sequence[Fault]) -> Job[_Offer]:
        sqnr = []
        for plan in (self._plan, self._plan.with_edits(_edits(faults))):
            score = yield from self._study.measure(plan.setting)
            sqnr.append(np.nan_to_num(score.of(SQNR)[self._positions], nan=-np.inf, posinf=np.inf, neginf=-np.inf))
        return _Offer(faults, *sqnr)

    def _describe(self, fault: Fault) -> str:
        if fault.candidate.severity is Severity.ALWAYS:
            return fault.candidate.evidence
        worst = int(fault.harm.argmax())
        output = "the output" if len(self._outputs) == 1 else f"output {self._outputs[worst]}"
        sqnr = -10 * math.log10(fault.harm[worst])
        level = f"to {sqnr:.1f} dB" if sqnr > -30 else "below -30 dB"
        return f"{fault.candidate.evidence} That alone takes {output} {level}."

    def _describe_group(self, group: _Offer) -> Job[str]:
        worst = yield from self._offer(group.faults[:1])
        # The gain that the table shows, unless the faults lie on the way to another output than the worst.
        alone, together = (worst.gain, group.gain) if group.gain >= _WORTH_DB else (worst.best_gain, group.best_gain)
        verb = "mask each other" if alone < min(together / 2, together - 3 * _WORTH_DB) else "add up"
        return (
            f"{self._describe(group.faults[0])}{_others(group.faults)} These faults {verb}: fixing "
            f"the worst alone gains {alone:.1f} dB, and the group of {len(group.faults)} gains {together:.1f} dB."
        )

    def _elsewhere(self, offer: _Offer) -> str:
        if not offer.best_gain >= offer.gain + _WORTH_DB:
            return ""
        at = int(_change(offer.before, offer.after).argmax())
        return f" The fix takes output {self._outputs[at]} from {offer.before[at]:.1f} to {offer.after[at]:.1f} dB."

    def _finding(self, faults: Sequence[Fault], message: str, gain: float) -> Finding:
        first, edits = faults[0], _edits(faults)
        fix = first.fix.text
        if len(faults) > 1:
            fix = f"{fix} In the same step, give {_changes(faults[1:])}."
        candidate = first.candidate
        return Finding(candidate.name, candidate.stub, candidate.cause, message, fix, gain, edits).made_for(self._plan)


def _beyond(offers: Sequence[_Offer], group: _Offer) -> float:
    """What the group gains over the best of `offers`: at any one output, or at the worst."""
    table = np.array([[*offer.after, offer.after.min()] for offer in (*offers, group)])
    return float(_change(table[:-1].max(0), table[-1]).max())


def _change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.where(before == after, 0.0, after - before)


def _edits(faults: Sequence[Fault]) -> tuple[Edit, ...]:
    """A fix for one site goes on top of one for the whole model."""
    fixes = sorted((each.fix for each in faults), key=lambda fix: -len(fix.edits))
    return tuple(edit for fix in fixes for edit in fix.edits)


def _others(faults: Sequence[Fault]) -> str:
    """A sentence that names all but the first, each with its cause if that is another."""
    cause = faults[0].candidate.cause
    names = [
        each.candidate.label + f" ({each.candidate.cause})" * (each.candidate.cause != cause) for each in faults[1:]
    ]
    return f" Also at fault: {listing(names)}." if names else ""


def _changes(faults: Sequence[Fault]) -> str:
    kinds = Counter(edit.dtype or _WORDS.get(next(iter(edit.changes)), "a new range") for edit in _edits(faults))
    return " and ".join(
        f"{kind.removeprefix('q')} to {count} more site{'s' * (count > 1)}" for kind, count in kinds.items()
    )
