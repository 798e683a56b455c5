"""Folders whose `quant_method` is `fp8`: a scale for each tile, as DeepSeek and Qwen publish, or for each tensor."""

from qwidget.numerics.dtypes import FP8
from qwidget.numerics.scheme import Scheme
from qwidget.sites.given.checkpoints.contents import Contents
from qwidget.sites.given.checkpoints.layers import Checkpoint, Input, Layer, static_input, unsupported, weight_of


def read(contents: Contents) -> Checkpoint | None:
    if contents.method != "fp8":
        return None
    if contents.settings.get("kv_cache_scheme") or contents.holding("k_scale", "kv_scale"):
        raise unsupported("its quantized key-value cache")
    paths = contents.holding("weight_scale_inv", "weight_scale")
    return Checkpoint("fp8", contents.layers(paths, lambda path: _layer(contents, path)))


def _layer(contents: Contents, path: str) -> Layer:
    codes, scale = contents.tensor(path, "weight"), contents.optional(path, "weight_scale_inv")
    scale = contents.tensor(path, "weight_scale") if scale is None else scale  # in spite of its name, both multiply
    if codes.dtype != FP8.cast or not scale.is_floating_point():
        raise unsupported(f"codes of {codes.dtype} under scales of {scale.dtype}")
    rows, size = contents.settings.get("weight_block_size") or (1, None)
    scheme = Scheme(FP8, True, "group", size, tile_rows=rows) if size else Scheme(FP8)
    source = Input(Scheme(FP8, True, "group" if size else "token", size, dynamic=True))
    if contents.settings.get("activation_scheme") == "static":
        static = contents.optional(path, "activation_scale")
        source = static_input(Scheme(FP8), contents.tensor(path, "input_scale") if static is None else static, None)
    return Layer(weight_of(codes, scale, None, scheme), source)
