"""Continuing a sample's text under a setting, always with the likeliest token."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.jobs import Job, Progress
from qwidget.model.decoders import DECODER_IDS, LABELS
from qwidget.model.turns import turn
from qwidget.numerics.divergence import divergences
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.reports.samples.gallery import Place
from qwidget.reports.sequences import UNKNOWN, Sequences, is_for_decoder, sequences_of, token_inputs
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.injector import Injector
from qwidget.simulation.stand_in.quantized_model import quantized_model
from qwidget.sites.layout import Output
from qwidget.study.study import Study

NEW_TOKENS = 24
_SAME = 1e-4  # a KL that only the order of a sum can make


def may_continue(study: Study) -> bool:
    """A masked language model cannot, and a baseline is only run on the data as it is."""
    can_generate = getattr(study.simulator.float_model.root, "can_generate", lambda: True)
    return not study.description.has_baseline and can_generate()


def continuation(study: Study, setting: Setting, output: Output, place: Place, position: int) -> Job[list[int]]:
    """The tokens that follow the one at `position`."""
    yield from study.fit_weights([setting])
    example = study.examples[place.batch]
    sequences = sequences_of(example, output)
    if sequences is None or sequences.tokens is None:
        raise QwidgetError("The batch holds no token ids for this output, so there is no text to continue.")
    if hasattr(study.simulator.float_model.root, "generation_config"):
        return _generated(study, setting, example, _prompt(example, sequences, place.sample, position), place.sample)
    return (yield from _rerun(study, setting, example, output, place.sample, position))


def _prompt(example: Example, sequences: Sequences, sample: int, position: int) -> Tensor:
    if sequences.first:  # only the last logits were returned
        inputs = {name: example.batch.tensors[index] for name, index in example.batch.inputs.items()}
        tokens = inputs[token_inputs(example)[0]][sample, : position + 1]
        mask = inputs.get("attention_mask")
        return tokens if mask is None else tokens[mask[sample, : position + 1] != 0]
    tokens = sequences.tokens_of(sample)[sequences.positions(sample) <= position]
    return tokens[tokens != UNKNOWN]


def _generated(study: Study, setting: Setting, example: Example, prompt: Tensor, sample: int) -> list[int]:
    """By a transformers model's own `generate`, which keeps a cache."""
    model: Any = quantized_model(study.simulator, setting)
    root: Any = study.simulator.float_model.root
    batch, ids = example.batch, prompt[None].to(study.device)
    named = {name.rpartition(".")[2]: batch.tensors[index] for name, index in batch.inputs.items()}
    own = {name: x[sample, None] for name, x in named.items() if x.shape[:1] == (batch.size,)}
    if root.config.is_encoder_decoder:
        inputs = {name: x for name, x in own.items() if not name.startswith(("decoder_", LABELS))}
        inputs |= {DECODER_IDS: ids} if ids.numel() else {}
    else:
        inputs = {name: x for name, x in own.items() if x.dim() > 2 and not name.endswith("mask")}  # pictures, say
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    limits = (getattr(root.config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    room = next(filter(None, limits), ids.shape[1] + NEW_TOKENS) - ids.shape[1]
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    with turn():
        found = model.generate(
            **inputs,
            **greedy,
            max_new_tokens=max(min(NEW_TOKENS, room), 1),
            pad_token_id=root.generation_config.pad_token_id or 0,
            return_dict_in_generate=True,
            output_scores=True,
        )
    return found["sequences"][0, -len(found["scores"]) :].tolist()


def _rerun(
    study: Study, setting: Setting, example: Example, output: Output, sample: int, position: int
) -> Job[list[int]]:
    """For any other model: each new token overwrites the next of the batch, so that no shape changes."""
    batch, sequences, names = example.batch, sequences_of(example, output), token_inputs(example)
    assert sequences is not None
    tensors = [each.clone() for each in batch.tensors]
    tokens = tensors[batch.inputs[names[0]]]
    masks = [
        tensors[index]
        for name, index in batch.inputs.items()
        if name.endswith("attention_mask")
        and name.startswith("decoder_") == is_for_decoder(names[0])
        and tensors[index].shape == tokens.shape
    ]
    row, *mask_rows = (torch.atleast_2d(each)[sample] for each in (tokens, *masks))
    if len(row) != sequences.first + sequences.real.shape[1] or (example.targets is not None) != is_for_decoder(
        names[0]
    ):
        raise QwidgetError("The decoder's tokens are not among the model's inputs, so its text cannot be continued.")
    changed = replace(example, batch=replace(batch, tensors=tensors), place=None)

    def logits(setting: Setting) -> Tensor:
        found = study.run_model(changed, Injector(study.weights, setting))[output.name]
        return sequences.arrange(found)[sample, position - sequences.first]

    if setting is FLOAT and position + 1 < len(row):
        before, kept = logits(FLOAT), row.clone()
        row[position + 1 :] = (row[position + 1 :] == 0).to(row.dtype)
        if float(divergences(before, logits(FLOAT))) > _SAME:
            raise QwidgetError("This model also reads the tokens after each position, so it cannot continue a text.")
        row.copy_(kept)
    found: list[int] = []
    while len(found) < NEW_TOKENS:
        found.append(int(logits(setting).argmax()))
        if position + 1 < len(row):
            position += 1
        else:  # the oldest token makes room
            for each in (row, *mask_rows):
                each.copy_(each.roll(-1))
        row[position] = found[-1]
        for each in mask_rows:
            each[position] = 1
        yield Progress(len(found), NEW_TOKENS)
    return found
