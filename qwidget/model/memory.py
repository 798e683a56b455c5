"""How much memory a device has, and what to say when it runs out."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator

import psutil
import torch
from torch import Tensor

from qwidget.errors import QwidgetError, causes, is_out_of_memory

_LARGEST_COPIED_SHARE = 0.1  # of a device's memory


def free_and_total(device: torch.device) -> tuple[int, int]:
    """In bytes. What torch's allocator keeps for reuse counts as free."""
    if device.type != "cuda":
        memory = psutil.virtual_memory()
        return memory.available, memory.total
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


def has_room_for_a_copy(tensors: Iterable[Tensor], device: torch.device) -> bool:
    """Whether a second copy of those that are on the device would leave most of its memory for the work."""
    size = sum(each.numel() * each.element_size() for each in tensors if each.device == device)
    free, total = free_and_total(device)
    return size <= min(total * _LARGEST_COPIED_SHARE, free / 3)


@contextlib.contextmanager
def explaining_memory(release: Callable[[], str] = lambda: "") -> Iterator[None]:
    """Turn running out of memory into a `QwidgetError`. `release` frees what it can, and says so in a sentence."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        chain = list(causes(error))
        for each in chain:  # a notebook keeps the last traceback, and with it every tensor in its frames
            traceback.clear_frames(each.__traceback__)
        released = release()
        torch.cuda.empty_cache()
        reason = ". ".join(str(chain[-1]).split(". ")[:2]).rstrip(".") or type(chain[-1]).__name__
        raise QwidgetError(
            f"qwidget ran out of memory ({reason}). {released}To need less, pass smaller batches or shorter sequences "
            "to analyze, lower its memory_limit, or pass copy_weights=False. An exact sweep needs less than an "
            "estimated one, and prefixes= narrows a repair."
        ) from None
