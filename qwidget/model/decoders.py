"""The usual batch of an encoder-decoder, which has labels in place of the decoder's input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qwidget.model.float_model import FloatModel

LABELS, DECODER_IDS = "labels", "decoder_input_ids"
IGNORED = -100  # the label of a position that has no target


def with_decoder_ids(float_model: FloatModel, batch: Any) -> Any:
    """The batch with the ids that a transformers model would make of its labels.

    Labels are kept from the model, so that it returns no loss. Without them T5 fails, and BART decodes its source.
    """
    model: Any = float_model.root
    if not (
        float_model.shifts_labels and isinstance(batch, Mapping) and DECODER_IDS in float_model.signature.parameters
    ):
        return batch
    labels = batch.get(LABELS)
    is_given = batch.get(DECODER_IDS) is not None or batch.get("decoder_inputs_embeds") is not None
    if is_given or not isinstance(labels, Tensor) or labels.dim() != 2 or not hasattr(model, "generate"):
        return batch
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return {**batch, DECODER_IDS: model.prepare_decoder_input_ids_from_labels(labels=labels.clone())}
    start, pad = (getattr(model.config, name, None) for name in ("decoder_start_token_id", "pad_token_id"))
    if start is None or pad is None:
        return batch
    ids = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], 1)
    return {**batch, DECODER_IDS: ids.masked_fill(ids == IGNORED, pad)}
