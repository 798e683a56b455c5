"""The built-in task metric of language models."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch
from qwidget.trees import take_apart

PERPLEXITY = "perplexity"
_IGNORED = -100
_ELEMENTS_AT_ONCE = 1 << 20


def next_token_loss(outputs: Mapping[str, Tensor], batch: Batch, padding_mask: str | None) -> tuple[float, int]:
    """The mean cross-entropy of each position's logits against the token after it, and how many tokens count."""
    given = _by_name(batch)
    logits, tokens = _logits(outputs), _tokens(given, batch)
    if logits.shape[:-1] != tokens.shape:
        raise QwidgetError(
            f"perplexity needs logits for each token, but the logits are {tuple(logits.shape)} and the tokens "
            f"{tuple(tokens.shape)}"
        )
    targets = torch.full_like(tokens, _IGNORED, dtype=torch.int64)
    targets[..., :-1] = tokens[..., 1:]
    mask = given.get(padding_mask or "attention_mask")
    if mask is not None and mask.shape == tokens.shape:  # padding is no target, and on the left it predicts nothing
        targets[..., :-1].masked_fill_((mask[..., 1:] == 0) | (mask[..., :-1] == 0), _IGNORED)
    rows, targets = logits.reshape(-1, logits.shape[-1]), targets.reshape(-1)
    if targets.numel() and int(targets.max()) >= rows.shape[1]:
        raise QwidgetError(f"there are logits for {rows.shape[1]} tokens, but a token is {int(targets.max())}")
    step, wide = max(_ELEMENTS_AT_ONCE // rows.shape[1], 1), torch.promote_types(rows.dtype, torch.float32)
    losses = [
        F.cross_entropy(part.to(wide), target, ignore_index=_IGNORED, reduction="none")
        for part, target in zip(rows.split(step), targets.split(step), strict=True)
    ]
    count = int((targets != _IGNORED).sum())
    return float(torch.cat(losses).cpu().double().sum()) / max(count, 1), count


def _by_name(batch: Batch) -> dict[str, Tensor]:
    """The batch's tensors by their keys in it, and by the model's names for them."""
    _, paths, tensors = take_apart(batch.as_given())
    named = {path[-1]: tensor for path, tensor in zip(paths, tensors, strict=True) if path}
    return named | {name: batch.tensors[index] for name, index in batch.inputs.items()}


def _logits(outputs: Mapping[str, Tensor]) -> Tensor:
    floats = {name: x for name, x in outputs.items() if x.is_floating_point() and x.dim() > 1}
    if not floats:
        raise QwidgetError("perplexity needs an output of logits")
    named = [x for name, x in floats.items() if "logit" in name.lower()]
    if not named and any("hidden_state" in name for name in floats):
        raise QwidgetError("perplexity needs logits, and the model gives hidden states; use the one with an LM head")
    return next(iter(named or floats.values()))


def _tokens(given: Mapping[str, Tensor], batch: Batch) -> Tensor:
    inputs = (batch.tensors[index] for index in batch.inputs.values())
    for tensor in (given.get("labels"), given.get("input_ids"), *inputs):
        if tensor is not None and tensor.dim() and not tensor.is_floating_point() and tensor.dtype != torch.bool:
            return tensor
    raise QwidgetError("perplexity needs token ids in each batch, as `labels` or `input_ids`")
