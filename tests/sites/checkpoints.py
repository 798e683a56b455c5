"""Small language models, and checkpoints of them that are made without qwidget."""

import copy
import json

import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn

IDS = torch.randint(0, 64, (4, 12), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYER = "model.layers.0"
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
STATIC = {"num_bits": 8, "strategy": "tensor"}


def language_model(kind="llama", dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    options = {
        "vocab_size": 64,
        "num_hidden_layers": 1,
        "head_dim": 16,
        "initializer_range": 0.08,
        "pad_token_id": None,
    }
    config = hf.AutoConfig.for_model(kind, **options | SIZES | changes)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(**BATCH).logits.float()


def decibels(reference, other):
    return float(10 * torch.log10(reference.square().sum() / (reference - other).square().sum()))


def loaded(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def compressed(model, folder, weights, inputs=None, ignore=("lm_head",), **saving):
    """Min-max scales, packed and saved by compressed-tensors. It gives the folder."""
    model = copy.deepcopy(model)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    seen = {}
    hooks = [each.register_forward_pre_hook(lambda layer, x: seen.update({layer: x[0]})) for each in _linears(model)]
    logits(model)
    for hook in hooks:
        hook.remove()
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": group}, ignore=list(ignore)), show_progress=False
    )
    for layer in (each for each in _linears(model) if hasattr(each, "quantization_scheme")):
        _observe(layer, "weight", layer.weight.data, layer.quantization_scheme.weights)
        _observe(layer, "input", seen[layer], layer.quantization_scheme.input_activations)
        layer.quantization_status = QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return folder


def _linears(model):
    return [each for each in model.modules() if isinstance(each, nn.Linear)]


def _observe(layer, name, x, arguments):
    if arguments is None:
        return
    whole = None
    if arguments.strategy == "tensor_group":
        whole = getattr(layer, f"{name}_global_scale").data.copy_(generate_gparam(x.min(), x.max()))
    if arguments.dynamic:
        return
    rows, size = arguments.block_structure or (1, arguments.group_size or x.shape[-1])
    tiles = x.reshape(1, 1, 1, -1) if arguments.strategy == "tensor" else x.view(len(x) // rows, rows, -1, size)
    scale, zero_point = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, whole)
    for leaf, value in (("scale", scale), ("zero_point", zero_point)):
        held = getattr(layer, f"{name}_{leaf}")
        held.data.copy_(value.view(held.shape))


def smoothed(model, seed=1):
    """The same function, with a factor moved out of every norm, from values to outputs, and from up to down."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    offset = model.config.model_type.startswith("gemma")  # its gains are 1 + w

    def factors(count):
        return torch.exp(torch.randn(count, generator=generator) * 0.5).to(model.dtype)

    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        before_mlp = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
        for norm, part, last in ((block.input_layernorm, attention, "o_proj"), (before_mlp, mlp, "down_proj")):
            s = factors(len(norm.weight))
            norm.weight.data = (norm.weight.data + offset) / s - float(offset)
            for name, layer in part.named_children():
                if isinstance(layer, nn.Linear) and name != last:
                    layer.weight.data *= s
        heads, size = model.config.num_key_value_heads, attention.head_dim
        s = factors(heads * size)
        _divide_last_rows(getattr(attention, "v_proj", None) or attention.qkv_proj, s)
        attention.o_proj.weight.data *= s.view(heads, 1, size).expand(-1, attention.num_key_value_groups, -1).flatten()
        s = factors(mlp.down_proj.in_features)
        _divide_last_rows(getattr(mlp, "up_proj", None) or mlp.gate_up_proj, s)
        mlp.down_proj.weight.data *= s
    return model


def _divide_last_rows(layer, s):
    layer.weight.data[-len(s) :] /= s[:, None]
    if layer.bias is not None:
        layer.bias.data[-len(s) :] /= s


def in_layout(model, folder, method, bits=4, size=32, *, shuffled=False, v2=False):
    """Affine rounding in the GPTQ or the AWQ layout, packed one code at a time. It gives the model that this means."""
    meant, tensors = copy.deepcopy(model), {name: x.clone() for name, x in model.state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    for path, layer in meant.named_modules():
        if not isinstance(layer, nn.Linear) or path == "lm_head":
            continue
        weight, largest = tensors.pop(f"{path}.weight").float(), 2**bits - 1
        width = weight.shape[1]
        g_idx = (torch.randperm(width, generator=generator) if shuffled else torch.arange(width)) // size
        groups = weight[:, g_idx.argsort(stable=True)].view(len(weight), -1, size)
        scale = ((groups.amax(2) - groups.amin(2)) / largest).half()
        zero = (-groups.amin(2) / scale).round().clamp(1, largest).long()
        codes = (weight / scale[:, g_idx] + zero[:, g_idx]).round().clamp(0, largest).long()
        layer.weight.data = ((codes - zero[:, g_idx]) * scale[:, g_idx].float()).to(model.dtype)
        if method == "gptq":
            parts = {
                "qweight": _words(codes, bits).T,
                "qzeros": _words(zero.T - int(not v2), bits),
                "g_idx": g_idx.int(),
            }
        else:
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {
                name: _words(each.T.unflatten(1, (-1, 8))[..., order].flatten(1), bits)
                for name, each in (("qweight", codes), ("qzeros", zero))
            }
        tensors |= {f"{path}.{name}": x.contiguous() for name, x in (parts | {"scales": scale.T}).items()}
    settings = {"quant_method": method, "bits": bits, "group_size": size, "sym": False, "desc_act": shuffled}
    settings |= {"checkpoint_format": "gptq_v2"} if v2 else {}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))
    save_file(tensors, folder / "model.safetensors")
    return meant


def _words(codes, bits):
    streams = [sum(code << bits * at for at, code in enumerate(row)) for row in codes.tolist()]
    count = codes.shape[1] * bits // 32
    return torch.tensor([[each >> 32 * at & 0xFFFFFFFF for at in range(count)] for each in streams]).to(torch.int32)


def expert_by_expert(model, folder):
    """Experts in int4 with a scale for each row, as the tools store them. It gives the model that this means."""
    meant = copy.deepcopy(model)
    model.save_pretrained(folder)  # which takes the stacks apart
    tensors, config = tensors_of(folder), json.loads((folder / "config.json").read_text())

    def rounded(weight):
        scale = weight.abs().amax(-1, keepdim=True) / 7
        return (weight / scale).round().to(torch.int8), scale

    for name in [name for name in tensors if ".experts." in name]:
        codes, tensors[f"{name}_scale"] = rounded(tensors.pop(name))
        tensors |= {f"{name}_packed": pack_to_int32(codes, 4), f"{name}_shape": torch.tensor(codes.shape)}
    for stack in (x for name, x in meant.named_parameters() if ".experts." in name):
        stack.data = torch.mul(*rounded(stack.data))
    group = {"targets": ["re:.*experts.*"], "weights": INT8 | {"num_bits": 4}, "format": "pack-quantized"}
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return meant


def tensors_of(folder):
    return {name: x.clone() for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def altered(folder, target, change=lambda tensors: None, **settings):
    """A copy of a checkpoint, with its tensors changed in place by `change`, and some other settings."""
    tensors, config = tensors_of(folder), json.loads((folder / "config.json").read_text())
    change(tensors)
    config["quantization_config"] |= settings
    target.mkdir(exist_ok=True)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config))
    return target
