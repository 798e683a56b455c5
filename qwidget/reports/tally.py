"""A few sums from each batch, kept until the last one."""

from torch import Tensor


class Tally:
    """On an accelerator they stay tensors, since reading one waits for the device.

    On a CPU they become numbers at once: a small tensor that lands where a large one was keeps that memory from reuse.
    """

    def __init__(self) -> None:
        self._parts: list[Tensor | list[float]] = []

    def __len__(self) -> int:
        return len(self._parts)

    def append(self, sums: Tensor) -> None:
        self._parts.append(sums.tolist() if sums.is_cpu else sums)

    def rows(self) -> list[list[float]]:
        return [part.tolist() if isinstance(part, Tensor) else part for part in self._parts]
