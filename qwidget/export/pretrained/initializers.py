"""Models whose initializer asks each layer for its `weight`, as those of Falcon and GPTBigCode do.

A packed layer has none, and `from_pretrained` runs the initializer, so it fails. vLLM takes no other form than packed.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from qwidget.export.pretrained.modules import QuantizedModule
from qwidget.model.quantized import UNPACKED


def takes_packed(trial: Any, paths: Iterable[str]) -> bool:
    """Whether the initializer does without the weights of these layers. It spoils `trial`, a shell of the model."""
    for module in trial.modules():
        vars(module).pop("_is_hf_initialized", None)
    for path in paths:
        del trial.get_submodule(path).weight
    try:
        with torch.random.fork_rng(devices=[]):
            trial.initialize_weights()
    except AttributeError:
        return False
    return True


def in_one_scheme(modules: Mapping[str, QuantizedModule], *, may_regroup: bool) -> dict[str, QuantizedModule] | None:
    """The same weights in a form that transformers can unpack before it runs the initializer, if there is one.

    It then reads all layers by one scheme, and quantizes no input. A large group is several small ones of equal scale.
    """
    # The versions to which llm-compressor is bound unpack in this step, which comes too late.
    if "_process_model_after_weight_loading" in vars(CompressedTensorsHfQuantizer):
        return None
    schemes = {path: each.weights for path, each in modules.items() if each.weights and not each.inputs}
    if may_regroup and any(each.group_size for each in schemes.values()):
        size = math.gcd(*(each.group_size or modules[path].site.width for path, each in schemes.items()))
        if size in {each.group_size for each in schemes.values()}:
            schemes = {path: replace(each, granularity="group", group_size=size) for path, each in schemes.items()}
    if len(schemes) < len(modules) or len(set(schemes.values())) > 1:
        return None
    return {path: module._replace(weights=schemes[path]) for path, module in modules.items()}


def unpack_on_loading(folder: Path) -> None:
    """Have transformers build plain layers and unpack into them. vLLM ignores this."""
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    config["quantization_config"]["dequantize"] = config[UNPACKED] = True
    path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def lenient(kind: Any) -> Any:
    """The model's class, but that its packed layers show the initializer a weight without values."""

    def initialize_weights(model: Any) -> None:
        packed = [each for each in model.modules() if isinstance(each, nn.Linear) and not hasattr(each, "weight")]
        for layer in packed:
            vars(layer)["weight"] = torch.empty(layer.out_features, layer.in_features, device="meta")
        kind.initialize_weights(model)
        for layer in packed:
            del vars(layer)["weight"]

    return type(kind.__name__, (kind,), {"initialize_weights": initialize_weights, "__module__": kind.__module__})
