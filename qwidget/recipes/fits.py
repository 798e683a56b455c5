"""The results of fitting jobs, as plain values. A plan reads them, and never starts a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from qwidget.numerics.fitted import RMS, Exponent, Fit, NotFitted, Rescales
from qwidget.numerics.transforms import Transform, Unchanged
from qwidget.sites.layout import Site, SiteId
from qwidget.tape.tape import Port

MOVED = ("(given)", 0.0)
"""Stands among a site's rescalings for the factors that another tool moved into its tensor. No edit ends those."""


class InputMoments(NamedTuple):
    """Of what a layer reads."""

    peak: np.ndarray  # the largest magnitude of each channel, padding included, since a static range must hold it
    mean: np.ndarray  # `[group, input]`
    rms: np.ndarray | None  # of each channel; None from an older file, like `rows`
    rows: int | None  # how many patches


class RescaleGroup(NamedTuple):
    readers: tuple[SiteId, ...]  # the weights of the layers that share the factors; the first names the group
    sites: tuple[SiteId, ...]  # all whose tensor or range changes


class Rules(Protocol):
    """Which repairs the traced graph allows. Asking reads no data."""

    def obstacle(self, site: Site, choice: str) -> str | None: ...

    def group(self, site: Site) -> RescaleGroup: ...


@dataclass(eq=False)
class Fits:
    """Fitted codes are kept here and not in the cache: losing one in the middle of a run would take another run."""

    rules: Rules | None = None  # None in an analysis that was opened without its model
    groups: dict[SiteId, RescaleGroup] = field(default_factory=dict)  # by each of its readers
    moments: dict[SiteId, InputMoments] | None = None  # once read, of every layer that calibration reaches
    transforms: dict[tuple[str, Exponent], Mapping[Port, Transform]] = field(default_factory=dict)
    weights: dict[bytes, Fit] = field(default_factory=dict)  # by the key of the `Fitted` quantizer

    def take_moved(self, transforms: Mapping[Port, Transform]) -> None:
        self.transforms[MOVED] = {port: replace(each, name=rescale_name(*MOVED)) for port, each in transforms.items()}

    def obstacle(self, site: Site, choice: str) -> str | None:
        return None if self.rules is None else self.rules.obstacle(site, choice)

    def group(self, site: Site) -> RescaleGroup | None:
        """The rescaling that this weight's layer takes part in, as a reader; None if it cannot."""
        if site.id not in self.groups and self.rules is not None and not self.rules.obstacle(site, "rescale"):
            group = self.rules.group(site)
            self.groups |= dict.fromkeys(group.readers, group)
        return self.groups.get(site.id)

    def of(self, rescale: tuple[str, Exponent]) -> Mapping[Port, Transform]:
        """What one rescaling does to each tensor. Without the model there are no tensors to change."""
        if self.rules is not None and rescale not in self.transforms:
            raise NotFitted(f"The rescaling of {rescale[0]} has not been fitted yet.")
        return self.transforms.get(rescale, {})

    def at(self, port: Port, rescales: Rescales) -> tuple[Transform, ...]:
        """What each of the rescalings does to the tensor at `port`."""
        return tuple(self.of(each).get(port) or Unchanged(rescale_name(*each)) for each in rescales)


def rescale_name(layer: str, exponent: Exponent) -> str:
    """It is part of the keys of saved results."""
    return f"rescale {layer} {RMS if exponent == RMS else exponent.hex()}"
