"""bitsandbytes: 4-bit weights from a codebook, and LLM.int8(). A folder and a model's state dict hold the same."""

import hashlib
import json
from dataclasses import dataclass

import torch
from torch import Tensor

from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.codes import Codes
from qwidget.numerics.dtypes import DTYPES, QINT8
from qwidget.numerics.scheme import Scheme
from qwidget.numerics.stored import Stored
from qwidget.sites.given.checkpoints.contents import Contents
from qwidget.sites.given.checkpoints.layers import Checkpoint, Input, Layer, Weight, owned, unsupported, weight_of

_KINDS = ("nf4", "fp4")
_STATE = "weight.quant_state.bitsandbytes__{}"
_LARGEST = 127
_USUAL_THRESHOLD = 6.0


def read(contents: Contents) -> Checkpoint | None:
    narrow, wide = contents.holding(*map(_STATE.format, _KINDS)), contents.holding("SCB")
    if not narrow and not wide:
        return None
    modules = contents.modules

    def threshold(path: str) -> float:
        if path in modules:
            return float(modules[path].state.threshold)  # type: ignore[union-attr,arg-type]
        return float(contents.settings.get("llm_int8_threshold", _USUAL_THRESHOLD))

    layers = contents.layers(narrow, lambda path: _four_bits(contents, path))
    layers |= contents.layers(wide, lambda path: _eight_bits(contents, path, threshold(path)))
    return Checkpoint("bitsandbytes", layers, is_served=False)


def _four_bits(contents: Contents, path: str) -> Layer:
    texts = (contents.optional(path, _STATE.format(kind)) for kind in _KINDS)
    state = json.loads(bytes(next(each for each in texts if each is not None).tolist()))
    (rows, width), size = state["shape"], state["blocksize"]
    peaks = contents.tensor(path, "weight.absmax")
    if "nested_blocksize" in state:  # the peaks are quantized too
        outer = contents.tensor(path, "weight.nested_absmax").repeat_interleave(state["nested_blocksize"])
        levels = contents.tensor(path, "weight.nested_quant_map")
        peaks = levels[peaks.long()] * outer[: len(peaks)] + state["nested_offset"]
    pairs = contents.tensor(path, "weight").reshape(-1).view(torch.uint8)
    positions = torch.stack([pairs >> 4, pairs & 15], 1).view(-1)[: rows * width]
    levels = owned(contents.tensor(path, "weight.quant_map").float())
    scheme = Scheme(DTYPES[state["quant_type"]], True, "group", size)
    if not width % size:
        return Layer(weight_of(positions.view(rows, width), peaks, None, scheme, levels=levels))
    codes = Codes.of(positions.view(1, rows * width), levels)  # its blocks run on from one row into the next
    scale = owned(peaks.view(1, -(-rows * width // size)))
    return Layer(Weight(scheme, Stored.of(scheme.dtype, codes, scale, axes=None, group_size=size), (rows, width)))


def _eight_bits(contents: Contents, path: str, threshold: float) -> Layer:
    codes, layout = contents.tensor(path, "weight"), contents.optional(path, "weight_format")
    if codes.dtype != torch.int8 or (layout is not None and layout.item()):
        raise unsupported("8-bit weights that are not stored as plain rows of int8")
    weight = weight_of(codes, contents.tensor(path, "SCB") / _LARGEST, None, Scheme(QINT8, True, "channel"))
    digest = hashlib.blake2b(f"LLM.int8 {threshold}".encode(), digest_size=16).digest()
    rounding = Borrowed(QINT8, digest, _WithoutOutliers(threshold))
    return Layer(weight, Input(Scheme(QINT8, True, "token", dynamic=True), rounding))


@dataclass(frozen=True)
class _WithoutOutliers:
    """A scale for each token, in float16. A channel in which any value reaches the threshold stays float."""

    threshold: float

    def __call__(self, x: Tensor) -> Tensor:
        rows, peaks, is_float = self._split(x)
        rounded = (rows * (_LARGEST / peaks)).round_().nan_to_num_(0) * (peaks / _LARGEST)
        return torch.where(is_float, x, rounded.view(x.shape).to(x.dtype))

    def parameters_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A scale for each value, so that those which stay float do not count as clipped."""
        rows, peaks, _ = self._split(x)
        scale = torch.maximum(rows.abs(), peaks) / _LARGEST
        return scale, torch.zeros_like(scale)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = x.reshape(-1, x.shape[-1]).half().float()
        is_outlier = rows.abs() >= (self.threshold or torch.inf)
        return rows, rows.abs().masked_fill_(is_outlier, 0).amax(1, keepdim=True), is_outlier.any(0)
