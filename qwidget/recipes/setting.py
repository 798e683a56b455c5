"""Which sites are quantized, and how, in one run."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import xor

from qwidget.numerics.quantizer import Quantizer
from qwidget.sites.layout import Site

FROZEN_INDICES = 1
_BASELINE = 2


def token(site: Site, quantizer: Quantizer | None) -> int:
    """This site's share of a setting's key. Shares combine by XOR, so one site is cheap to add or remove."""
    if quantizer is None:
        return 0
    digest = hashlib.blake2b(f"{site.name} {site.stub}".encode() + quantizer.key, digest_size=16).digest()
    return int.from_bytes(digest, "little")


_CLAMPS = ("relu6", "hardtanh", "clamp", "hardsigmoid")


@dataclass(frozen=True, eq=False)
class Setting:
    """Sites that are not among `quantizers` stay float. A `Plan` makes it, so that no choice is left out."""

    quantizers: Mapping[Site, Quantizer] = field(default_factory=dict)
    freeze_indices: bool = False
    is_baseline: bool = False  # the baseline model runs, not the one under analysis

    @classmethod
    def of(cls, pairs: Iterable[tuple[Site, Quantizer | None]]) -> "Setting":
        return cls({site: quantizer for site, quantizer in pairs if quantizer is not None})

    @cached_property
    def key(self) -> int:
        """Equal for settings that compute the same, in any process. Results are cached under it.

        Saved analyses hold these keys, so neither this formula nor any quantizer's `key` may change.
        """
        tokens = (token(site, quantizer) for site, quantizer in self.quantizers.items())
        return reduce(xor, tokens, FROZEN_INDICES * self.freeze_indices + _BASELINE * self.is_baseline)

    def where(self, keeps: Callable[[Site], bool]) -> "Setting":
        """With the other sites in float."""
        return replace(self, quantizers={site: each for site, each in self.quantizers.items() if keeps(site)})

    def frozen(self, freeze_indices: bool) -> "Setting":
        return self if freeze_indices == self.freeze_indices else replace(self, freeze_indices=freeze_indices)

    def rerolled(self, share: float) -> "Setting":
        """With the scales of activations larger by `share`, so that they round anew.

        The result of a clamp keeps its scale. Many of its values lie exactly at the end of the grid, and would all get
        one error that no other data gives them.
        """
        moved = (s for s in self.quantizers if not s.is_weight and (s.op.op_type, *s.op.fused_types)[-1] not in _CLAMPS)
        return replace(self, quantizers={**self.quantizers, **{s: self.quantizers[s].stretched(share) for s in moved}})

    def differences(self, other: "Setting") -> list[Site]:
        mine, theirs = self.quantizers, other.quantizers
        changed = [site for site, grid in mine.items() if site not in theirs or theirs[site].key != grid.key]
        return changed + [site for site in theirs if site not in mine]


FLOAT = Setting()
BASELINE = Setting(is_baseline=True)
