"""From faults to findings: the gain of each fix on the whole model, alone and in groups."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qwidget.cures.advice.candidates import Severity
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.screening import Fault
from qwidget.cures.advice.wording import listing
from qwidget.cures.clashes import has_own_range, sets_range
from qwidget.cures.harm import Meter, gain
from qwidget.jobs import Job, part_of
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.reports.doubts import RUINED

_WORTH_DB = 1.0  # a smaller change in whole-model error may be chance
_PER_CAUSE = 3
_WORDS = {"per_channel": "a scale per channel", "symmetric": "an affine grid", "given": "new codes"}


@dataclass(frozen=True, eq=False)
class _Offer:
    """The fixes of one fault or several, with the level of each output before and after."""

    faults: Sequence[Fault]
    before: np.ndarray
    after: np.ndarray

    @property
    def gain(self) -> float:
        return float(gain(self.before.min(), self.after.min()))

    @property
    def best_gain(self) -> float:
        """At whichever output gains most: a fault may lie on the way to one that is not the worst."""
        return float(gain(self.before, self.after).max())

    @property
    def is_unconditional(self) -> bool:
        return any(each.candidate.severity is Severity.ALWAYS for each in self.faults)

    @property
    def is_worth_it(self) -> bool:
        return self.is_unconditional or self.best_gain >= _WORTH_DB


class Ranking:
    """`reached` is the best level that any of the findings gives each output."""

    def __init__(self, meter: Meter, plan: Plan) -> None:
        self._meter, self._plan = meter, plan
        self.reached = np.full(len(meter.outputs), -np.inf)

    def findings(self, faults: Sequence[Fault]) -> Job[list[Finding]]:
        faults = _one_for_each_fix(faults)
        simulated = [
            each
            for each in faults
            if each.fix.edits and each.candidate.severity is not Severity.UNSIMULATED and self._meter.outputs
        ]
        # A range that the recipe sets changes only by a row that names it, and never as one of a group.
        apart = [each for each in simulated if self._replaces_a_range(each)]
        joinable = [each for each in simulated if each not in apart]
        causes = dict.fromkeys(each.candidate.cause for each in joinable)
        batches = [[each for each in joinable if each.candidate.cause == cause] for cause in causes]
        batches += [[each] for each in apart[:_PER_CAUSE]]
        offers: dict[_Offer, str] = {}
        for done, members in enumerate(batches):
            offers |= yield from part_of(self._offers_for(members, simulated), done, len(batches) + 1)
        # Faults of different kinds can mask each other too.
        kept = {each.candidate.cause for offer in offers for each in offer.faults}
        serious = [each for each in joinable if each.candidate.cause in kept and each.is_serious]
        if len({each.candidate.cause for each in serious}) > 1:
            everything = yield from part_of(self._offer(serious), len(batches), len(batches) + 1)
            if _beyond(list(offers), everything) >= 3 * _WORTH_DB:
                offers[everything] = yield from part_of(self._describe_group(everything), 1, 1, 0)
        self.reached = np.max([self.reached, *(offer.after for offer in offers)], axis=0)
        unmeasured = [each for each in faults if each not in simulated]
        ranked = sorted(offers, key=lambda offer: (-offer.gain, -offer.best_gain))
        return [
            *(self._finding(offer.faults, offers[offer] + self._elsewhere(offer), offer.gain) for offer in ranked),
            *(self._finding([each], each.candidate.evidence, math.nan) for each in _worst_few(unmeasured)),
        ]

    def _replaces_a_range(self, fault: Fault) -> bool:
        plan = self._plan
        return any(sets_range(edit) and has_own_range(plan, plan.layout.by_id[edit.site]) for edit in fault.fix.edits)

    def _offers_for(self, members: Sequence[Fault], faults: Sequence[Fault]) -> Job[dict[_Offer, str]]:
        """The worst few of one cause alone, and all together where that gains more. Each with its message."""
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
            if (hidden := float(gain(rest.after, both.after).max())) >= _WORTH_DB:
                gained = self._meter.gained(hidden)
                return {group: f"{text} Other faults mask it: once they are fixed, this fix gains {gained}."}
        # Who asks about some outputs only is looking for what helps those.
        is_narrowed = list(self._meter.outputs) != self._meter.study.objective_outputs
        if members[0].candidate.severity is Severity.BLEMISH and group.best_gain > (
            0.05 if is_narrowed else -_WORTH_DB
        ):
            return {group: f"{text} Its share of the error is small, so the measured gain is within chance."}
        return {}

    def _offer(self, faults: Sequence[Fault]) -> Job[_Offer]:
        before = yield from self._meter.measure(self._plan.setting)
        return _Offer(faults, before, (yield from self._meter.measure(self._plan.with_edits(_edits(faults)).setting)))

    def _describe(self, fault: Fault) -> str:
        if fault.candidate.severity is Severity.ALWAYS:
            return fault.candidate.evidence
        meter, worst = self._meter, int(fault.harm.argmax())
        if fault.harm[worst] >= RUINED:
            return f"{fault.candidate.evidence} That alone ruins {meter.name(worst)}."
        reading = meter.reading(-10 * math.log10(fault.harm[worst]))
        return f"{fault.candidate.evidence} That alone takes {meter.name(worst)} to {reading}."

    def _describe_group(self, group: _Offer) -> Job[str]:
        worst = yield from self._offer(group.faults[:1])
        # The gain that the table shows, unless the faults lie on the way to another output than the worst.
        alone, together = (worst.gain, group.gain) if group.gain >= _WORTH_DB else (worst.best_gain, group.best_gain)
        verb = "mask each other" if alone < min(together / 2, together - 3 * _WORTH_DB) else "add up"
        return (
            f"{self._describe(group.faults[0])}{_others(group.faults)} These faults {verb}: fixing "
            f"the worst alone gains {self._meter.gained(alone)}, "
            f"and the group of {len(group.faults)} gains {self._meter.gained(together)}."
        )

    def _elsewhere(self, offer: _Offer) -> str:
        if not offer.best_gain >= offer.gain + _WORTH_DB:
            return ""
        at = int(gain(offer.before, offer.after).argmax())
        before, after = (self._meter.reading(each[at]) for each in (offer.before, offer.after))
        return f" The fix takes {self._meter.name(at)} from {before} to {after}."

    def _finding(self, faults: Sequence[Fault], message: str, gain_db: float) -> Finding:
        first, edits = faults[0], _edits(faults)
        fix = first.fix.text
        if len(faults) > 1:
            fix = f"{fix} In the same step, give {_changes(faults[1:])}."
        candidate = first.candidate
        return Finding(candidate.name, candidate.stub, candidate.cause, message, fix, gain_db, edits).made_for(
            self._plan
        )


def _one_for_each_fix(faults: Sequence[Fault]) -> list[Fault]:
    """Layers that read one tensor show the same fault and get the same fix, so the worst stands for them all."""
    firsts: dict[object, Fault] = {}
    for number, fault in enumerate(faults):
        firsts.setdefault((fault.candidate.cause, frozenset(fault.fix.edits)) if fault.fix.edits else number, fault)
    return list(firsts.values())


def _worst_few(faults: Sequence[Fault]) -> Iterator[Fault]:
    counts: Counter[str] = Counter()
    for fault in faults:
        counts[fault.candidate.cause] += 1
        if counts[fault.candidate.cause] <= _PER_CAUSE or fault.candidate.severity is Severity.UNSIMULATED:
            yield fault


def _beyond(offers: Sequence[_Offer], group: _Offer) -> float:
    """What the group gains over the best of `offers`: at any one output, or at the worst."""
    table = np.array([[*offer.after, offer.after.min()] for offer in (*offers, group)])
    return float(gain(table[:-1].max(0), table[-1]).max())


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
