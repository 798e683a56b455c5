"""Holding Ctrl-C back while torch's mode stacks are half changed, which would leave a tracer on for good."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_PACKAGE = Path(__file__).parents[2]
_FOLDERS = (Path(torch.__file__).parent, *(_PACKAGE / name for name in ("ops", "model", "tape")))
_DELICATE = (*(f"{folder}{os.sep}" for folder in _FOLDERS), str(_PACKAGE / "trees.py"), contextlib.__file__)


class HeldInterrupt:
    """Within it, an interrupt waits for `release` or the end. One in the model's own code, or a second, does not."""

    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._is_pending = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread() and callable(found := signal.getsignal(signal.SIGINT)):
            self._handler = found
            signal.signal(signal.SIGINT, self._arrive)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self.release()

    def release(self) -> None:
        if self._is_pending and self._handler is not None:
            self._is_pending = False
            self._handler(signal.SIGINT, None)

    def _arrive(self, _: int, frame: FrameType | None) -> None:
        must_wait = not self._is_pending and frame is not None and frame.f_code.co_filename.startswith(_DELICATE)
        self._is_pending = True
        if not must_wait:
            self.release()
