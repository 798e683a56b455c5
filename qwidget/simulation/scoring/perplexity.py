"""The built-in task metric of language models."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch
from qwidget.model.decoders import IGNORED
from qwidget.model.masks import MASK, real_positions
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.padding import PaddingMask
from qwidget.trees import take_apart

PERPLEXITY = "perplexity"
_ELEMENTS_AT_ONCE = 1 << 20


def next_token_loss(outputs: Mapping[str, Tensor], example: Example, padding_mask: PaddingMask) -> tuple[float, int]:
    """The mean cross-entropy of each position's logits against the token to predict, and how many tokens count."""
    name = _logits(outputs)
    logits, targets = outputs[name], example.targets
    if targets is None:
        given, mask = _by_name(example.batch), padding_mask or MASK
        real = real_positions(mask, given[mask]) if mask in given else example.padding.positions(name, logits)
        targets = _following(_tokens(given, example.batch), real)
    if logits.shape[:-1] != targets.shape:
        raise QwidgetError(
            f"perplexity needs logits for each token, but the logits are {tuple(logits.shape)} and the tokens "
            f"{tuple(targets.shape)}"
        )
    rows, targets = logits.reshape(-1, logits.shape[-1]), targets.reshape(-1).to(logits.device, torch.int64)
    if targets.numel() and int(targets.max()) >= rows.shape[1]:
        raise QwidgetError(f"there are logits for {rows.shape[1]} tokens, but a token is {int(targets.max())}")
    step, wide = max(_ELEMENTS_AT_ONCE // rows.shape[1], 1), torch.promote_types(rows.dtype, torch.float32)
    losses = [
        F.cross_entropy(part.to(wide), target, ignore_index=IGNORED, reduction="none")
        for part, target in zip(rows.split(step), targets.split(step), strict=True)
    ]
    count = int((targets != IGNORED).sum())
    return float(torch.cat(losses).cpu().double().sum()) / max(count, 1), count


def _following(tokens: Tensor, real: Tensor | None) -> Tensor:
    targets = torch.full_like(tokens, IGNORED, dtype=torch.int64)
    targets[..., :-1] = tokens[..., 1:]
    if real is not None and real.shape == tokens.shape:  # padding is no target, and on the left it predicts nothing
        targets[..., :-1].masked_fill_(~(real[..., 1:] & real[..., :-1]).to(tokens.device), IGNORED)
    return targets


def _by_name(batch: Batch) -> dict[str, Tensor]:
    """The batch's tensors by their keys in it, and by the model's names for them."""
    _, paths, tensors = take_apart(batch.as_given())
    named = {path[-1]: tensor for path, tensor in zip(paths, tensors, strict=True) if path}
    return named | {name: batch.tensors[index] for name, index in batch.inputs.items()}


def _logits(outputs: Mapping[str, Tensor]) -> str:
    floats = {name: x for name, x in outputs.items() if x.is_floating_point() and x.dim() > 1}
    if not floats:
        raise QwidgetError("perplexity needs an output of logits")
    named = [name for name in floats if "logit" in name.lower()]
    if not named and any("hidden_state" in name for name in floats):
        raise QwidgetError("perplexity needs logits, and the model gives hidden states; use the one with an LM head")
    return next(iter(named or floats))


def _tokens(given: Mapping[str, Tensor], batch: Batch) -> Tensor:
    inputs = (batch.tensors[index] for index in batch.inputs.values())
    for tensor in (given.get("labels"), given.get("input_ids"), *inputs):
        if tensor is not None and tensor.dim() and not tensor.is_floating_point() and tensor.dtype != torch.bool:
            return tensor
    raise QwidgetError("perplexity needs token ids in each batch, as `labels` or `input_ids`")
