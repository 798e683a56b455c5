"""Reading a mask of padding in each of the forms that models take."""

import torch
from torch import Tensor

MASK = "attention_mask"
TORCH_MASKS = {"src_key_padding_mask": MASK, "tgt_key_padding_mask": "decoder_" + MASK}
"""The masks of `nn.Transformer`, each with the name that transformers has for it."""

_HIDDEN = -1e3  # an additive mask puts less than this on padding, and a position bias does not


def is_usual_mask(name: str) -> bool:
    return name.endswith(MASK) or name in TORCH_MASKS


def real_positions(name: str, mask: Tensor) -> Tensor:
    """True where the mask of this name leaves a position in, on the CPU. It is a matrix if the mask tells of rows."""
    mask = mask.to_dense().cpu()
    if name.endswith("key_padding_mask"):  # torch marks the padding, where others mark what is real
        return mask == 0
    is_additive = bool((mask < 0).any()) or not mask.any()
    real = mask > _HIDDEN if is_additive else mask != 0
    if real.dim() > 2 and real.shape[1:].numel() == max(real.shape[1:]):  # shaped to broadcast
        return real.flatten(1)
    if not name.endswith(MASK) or real.dim() < 2 or real.shape[-1] != real.shape[-2]:
        return real
    if real.dim() > 2:  # of queries by keys, where a real position sees itself
        return real.diagonal(0, -2, -1).reshape(len(real), -1, real.shape[-1]).any(1)
    is_causal = is_additive and torch.equal(real, torch.ones_like(real).tril())
    return torch.ones_like(real) if is_causal else real
