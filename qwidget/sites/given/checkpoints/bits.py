"""Taking apart words that hold several codes each."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned codes of each row, which is one stream of bits with the lowest first."""
    per_word = 8 * words.itemsize
    if words.is_floating_point() or not 1 <= bits <= 8 or words.shape[1] != -(-count * bits // per_word):
        raise ValueError(f"rows of {words.shape[1]} {words.dtype} words do not hold {count} codes of {bits} bits")
    stream = words.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).view(len(words), -1)
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([stream >> shift & mask for shift in range(0, 8, bits)], 2).flatten(1)[:, :count]
    starts = torch.arange(count, device=words.device) * bits
    pairs = stream.int() | F.pad(stream[:, 1:], (0, 1)).int() << 8
    return (pairs[:, starts // 8] >> (starts % 8).int() & mask).to(torch.uint8)


def signed(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes, less the middle one."""
    return (codes - (1 << bits - 1)).view(torch.int8)
