"""Torch's global and per-thread settings while measuring, and their return afterwards."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from qwidget.model.tf32 import without_tf32


@contextlib.contextmanager
def measuring(device: torch.device) -> Iterator[None]:
    """No gradients, autocast or TF32, whatever the caller had on. Never hold it across a `yield`."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(without_tf32())
        had_gradients = torch.is_grad_enabled()
        try:  # no Python frame lies between the `finally` and the switch, so no interrupt can
            torch._C._set_grad_enabled(False)
            yield
        finally:
            torch._C._set_grad_enabled(had_gradients)


class RandomState:
    """A snapshot of the random generators that a model might draw from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = [torch.get_rng_state()]
        if device.type not in ("cpu", "meta"):
            self._torch.append(torch.get_device_module(device).get_rng_state(device))
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._torch[0])
        for state in self._torch[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def was_drawn_from(self) -> bool:
        now = RandomState(self._device)
        return not (
            all(map(torch.equal, self._torch, now._torch))
            and self._python == now._python
            and all(map(np.array_equal, self._numpy, now._numpy))
        )


@contextlib.contextmanager
def drawing_from(state: RandomState | None, device: torch.device) -> Iterator[None]:
    """Start the generators at `state` (None: where they are), and put them back afterwards."""
    before = RandomState(device)
    try:
        if state is not None:
            state.restore()
        yield
    finally:
        before.restore()
