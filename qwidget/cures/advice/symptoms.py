"""What the values of a given weight show of the mistake that was made in it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qwidget.cures.advice.candidates import Evidence
from qwidget.cures.advice.wording import named, number
from qwidget.sites.layout import Site

_ALIKE = 0.5  # a cosine
_OF_ALL_ERROR = 0.25  # the share that a mistake must explain
_SMALL = 16  # in a group of fewer values, chance alone can explain most of the error


def symptom(evidence: Evidence, site: Site, others: Sequence[Site]) -> str:
    """A space and a sentence, if the values point to a cause. One of `others` may have changed places with it."""
    quantizer, weight = evidence.plan.quantizer(site), evidence.weight(site)
    assert quantizer is not None
    stored = quantizer.deployed
    theirs = stored(weight).float()
    if not theirs.isfinite().all():
        return " Some of its values are not finite."
    if not _are_alike(weight, theirs):
        peers = (each for each in others if each is not site and each.shape == site.shape)
        twin = next((each for each in peers if _are_alike(evidence.weight(each), theirs)), None)
        return f" They are those of {named(twin)}." if twin else " They have little in common with the float weight."
    errors, scale = stored.arranged(theirs - weight), stored.parameters(weight)[0]
    groups = stored.spread(torch.arange(scale.numel(), device=scale.device).view(scale.shape), errors)
    groups = groups.to(errors.device).expand(errors.shape)

    def values(slips: Tensor) -> str:
        is_most = 2 * len(slips) > scale.numel()
        return "Its values are" if is_most else f"In {len(slips)} of its {scale.numel()} groups, the values are"

    if len(slips := _slips(errors, stored.arranged(weight.float()), groups)):
        times = number(1 + float(slips.median()))
        return f" {values(slips)} about {times} times the float ones, as under a wrong scale."
    if stored.dtype.is_integer and len(slips := _slips(errors, scale.to(errors).flatten()[groups], groups)):
        return f" {values(slips)} off by about {float(slips.abs().median()):.1f} steps, as under a wrong zero point."
    return ""


def _are_alike(ours: Tensor, theirs: Tensor) -> bool:
    """The signs stay alike even where a few scales are far too large."""
    x, y = ours.float().flatten(), theirs.flatten()
    return any(abs(torch.cosine_similarity(a, b, dim=0)) >= _ALIKE for a, b in ((x, y), (x.sign(), y.sign())))


def _slips(errors: Tensor, unit: Tensor, groups: Tensor) -> Tensor:
    """For each group whose errors are mostly one multiple of `unit`, that multiple. Empty if they weigh little."""
    index = groups.flatten()
    along, units, total = (
        torch.bincount(index, (x * y).flatten()) for x, y in ((errors, unit), (unit, unit), (errors, errors))
    )
    multiples = (along / units).nan_to_num(0, 0, 0)
    explained = multiples * along
    is_off = explained > (total - explained) * max(_SMALL * len(total) / len(index), 1) ** 2
    is_off &= explained > explained[is_off].mean() / 10  # a few pass by chance, and they weigh little
    return multiples[is_off & (explained[is_off].sum() > _OF_ALL_ERROR * total.sum())]
