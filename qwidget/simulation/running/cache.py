"""Cached tensors under one memory limit."""

import re
import threading
from collections.abc import Hashable
from numbers import Real
from typing import Any

import torch

from qwidget.errors import QwidgetError
from qwidget.model.memory import free_and_total

WEIGHTS, LAYER_RESULTS = "weights", "layer results"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_memory_limit(limit: object, device: torch.device) -> int:
    """Bytes, from a number or a text like "2GB". None is a quarter of the device's free memory."""
    if limit is None:
        return free_and_total(device)[0] // 4
    if isinstance(limit, Real) and not isinstance(limit, bool) and float(limit) >= 0:
        return int(min(float(limit), 2**62))
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", str(limit).lower()):
        return int(float(match[1]) * _UNITS[match[2]])
    raise QwidgetError(f"memory_limit is a number of bytes or a text like '2GB'; got {limit!r}.")


class Cache:
    """Entries by kind and key. Whatever is missing can be computed again.

    Work cycles over the batches, where dropping the oldest entry would drop each just before its next use.
    So an entry never displaces one of its own kind: the first to fit stay. Weights serve every batch, so
    they are never displaced, but they get half of the limit at most.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._entries: dict[str, dict[Hashable, tuple[Any, int]]] = {}  # the kind used longest ago comes first
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def weight_room(self, key: Hashable) -> int:
        """The most bytes that an entry for a weight may have now."""
        held = self._entries.get(WEIGHTS, {}).get(key, (None, 0))[1]
        return self.limit // 2 - self._sizes.get(WEIGHTS, 0) + held

    def get(self, kind: str, key: Hashable) -> Any:
        return self._entries.get(kind, {}).get(key, (None,))[0]

    def has_room(self, kind: str, key: Hashable, size: int) -> bool:
        """Whether `put` would keep an entry of this size. If so, room is made now, before it is computed."""
        with self._lock:
            return self._make_room(kind, key, size)

    def put(self, kind: str, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            if self._make_room(kind, key, size):
                entries = self._entries.pop(kind, {})
                self._sizes[kind] = self._sizes.get(kind, 0) + size - entries.get(key, (None, 0))[1]
                entries[key] = value, size
                self._entries[kind] = entries

    def drop(self, kind: str) -> None:
        with self._lock:
            self._entries.pop(kind, None)
            self._sizes.pop(kind, None)

    def clear(self) -> None:
        with self._lock:
            self._entries, self._sizes = {}, {}

    def shrink(self) -> None:
        """Drop everything, and from now on hold half as much."""
        self.limit = self.size // 2
        self.clear()

    def _make_room(self, kind: str, key: Hashable, size: int) -> bool:
        growth = size - self._entries.get(kind, {}).get(key, (None, 0))[1]
        ceiling = self.limit // 2 if kind == WEIGHTS else self.limit - self._sizes.get(WEIGHTS, 0)
        if self._sizes.get(kind, 0) + growth > ceiling:
            return False
        for other, entries in self._entries.items():
            while other not in (kind, WEIGHTS) and entries and self.size + growth > self.limit:
                self._sizes[other] -= entries.popitem()[1][1]
        return True
