"""The GPTQ layout, which AutoGPTQ, GPTQModel and AutoRound write: codes packed along the inputs."""

from torch import Tensor

from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.scheme import Scheme
from qwidget.sites.given.checkpoints.bits import signed, unpack
from qwidget.sites.given.checkpoints.contents import Contents
from qwidget.sites.given.checkpoints.layers import Checkpoint, Layer, Refused, unsupported, weight_of


def read(contents: Contents) -> Checkpoint | None:
    settings, paths = contents.settings, contents.holding("qweight")
    if contents.model is not None and paths:
        raise Refused("Its kernels rearrange the codes as they are loaded. Pass the checkpoint's folder instead.")
    if contents.method != "gptq" and "auto_gptq" not in str(settings.get("packing_format")):
        return None
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise unsupported(f"GPTQ codes that were rearranged for a kernel ({layout})")
    return Checkpoint("GPTQ", contents.layers(paths, lambda path: _layer(contents, path, layout == "gptq_v2")))


def _layer(contents: Contents, path: str, is_v2: bool) -> Layer:
    words, zeros, scales = (contents.tensor(path, leaf) for leaf in ("qweight", "qzeros", "scales"))
    outputs, order = scales.shape[1], contents.optional(path, "g_idx")
    bits = 8 * zeros.itemsize * zeros.shape[1] // outputs  # a layer may have other bits than the config's
    width = 8 * words.itemsize * len(words) // bits if order is None else len(order)
    zero_point = unpack(zeros, bits, outputs)
    if not is_v2:  # the first version stores each zero point less one
        zero_point = zero_point + 1 & (1 << bits) - 1
    codes = unpack(words.T, bits, width)
    size, symmetric = contents.settings.get("group_size"), bool(contents.settings.get("sym", True))
    return unsigned_layer(codes, scales.T, zero_point.T, bits, size, symmetric, order)


def unsigned_layer(
    codes: Tensor, scale: Tensor, zero_point: Tensor, bits: int, size: object, symmetric: bool, order: Tensor | None
) -> Layer:
    """Codes and zero points become signed, as in compressed-tensors. `size` counts only if the scales agree with it."""
    width, count = codes.shape[1], scale.shape[1]
    size = size if isinstance(size, int) and size > 0 and -(-width // size) == count else width // count
    scheme = Scheme(DTYPES[f"qint{bits}"], symmetric, *(("group", size) if count > 1 else ("channel", None)))
    return Layer(weight_of(signed(codes, bits), scale, signed(zero_point, bits), scheme, groups=order))
