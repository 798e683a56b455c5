"""Closing in on the allowance of error at which an output just meets its target."""

import math
from dataclasses import dataclass

_RESOLUTION_DB = 0.3
_MARGIN_DB = 0.25  # aim this far beyond the target


@dataclass
class Bracket:
    """Allowances for one output, in dB of noise over signal: the target lies between `safe` and `unsafe`."""

    finest: float
    coarsest: float
    safe: float = -math.inf
    unsafe: float = math.inf
    guess: float = math.nan  # where the last measurement puts the target

    def note(self, allowed: float, predicted: float, excess: float, holds: bool) -> None:
        if holds:
            self.safe = max(self.safe, allowed)
        else:
            self.unsafe = min(self.unsafe, predicted)
        if self.safe > self.unsafe:  # chance, or another output's doing: believe the failure
            self.safe = -math.inf
        self.guess = predicted - excess - _MARGIN_DB

    @property
    def is_settled(self) -> bool:
        return self.unsafe - self.safe < 2 * _RESOLUTION_DB or self.safe >= self.coarsest or self.is_hopeless

    @property
    def is_hopeless(self) -> bool:
        return self.unsafe <= self.finest

    def next(self) -> float:
        """The guess, where there is one and it lies in the bracket or just beyond; otherwise the middle."""
        if self.is_settled:
            return max(self.safe, self.finest)
        low, high = max(self.safe + _RESOLUTION_DB, self.finest), min(self.unsafe - _RESOLUTION_DB, self.coarsest)
        if self.guess <= high and (self.guess >= self.safe or self.unsafe == math.inf):
            return max(self.guess, low)
        if self.guess > high and (self.unsafe == math.inf or self.guess < self.unsafe + _RESOLUTION_DB):
            return max(high, self.finest)
        return (low + high) / 2 if high - low > 2 * _RESOLUTION_DB else low
