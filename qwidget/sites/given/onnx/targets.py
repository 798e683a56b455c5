"""What the runtime of a quantized file can run, as a backend; and the file's format and scheme in words."""

from collections import Counter

from qwidget.model.onnx.reading import OnnxFile
from qwidget.numerics.dtypes import FP32, QINT8
from qwidget.sites.backend import Backend
from qwidget.sites.given.onnx.likeness import shrunk
from qwidget.sites.given.onnx.lowering import Lowered
from qwidget.sites.given.onnx.weights import in_its_own_bits

_FORMATS = (
    ("ONNX MatMulNBits", ("MatMulNBits", "GatherBlockQuantized")),
    ("ONNX dynamic", ("DynamicQuantize",)),
    ("ONNX QOperator", ("QLinear", "QGemm")),
)


def format_of(file: OnnxFile) -> str:
    types = {node.op_type for node in file.model.graph.all_nodes()}
    return next((name for name, signs in _FORMATS if any(each.startswith(signs) for each in types)), "ONNX QDQ")


def target_of(lowered: Lowered, *, any_width: bool) -> tuple[Backend, str]:
    """Its starting dtypes are the commonest ones, which a site in float takes when it is flipped."""
    held = [coded for coded in lowered.coded.values() if sum(size > 1 for size in coded.codes.shape) > 1]
    weights = Counter(
        (own.dtype, shrunk(own.scale).numel() > 1, own.block_size, own.is_symmetric)
        for own in (in_its_own_bits(coded, any_width=any_width) for coded in held)
    )
    grids = [mark.grid for mark in lowered.marks.values() if mark.grid is not None]
    # Where a file quantizes its weights as it runs, only they have a scale for each channel.
    weights.update((grid.dtype, True, 0, not grid.zero_point.any()) for grid in grids if grid.axis is not None)
    static = Counter((grid.dtype, grid.qmin < 0 and not grid.zero_point.any()) for grid in grids if grid.axis is None)
    is_dynamic = len(lowered.marks) - len(grids) > static.total()
    dtype, per_channel, group_size, is_symmetric = next(iter(dict(weights.most_common())), (QINT8, False, 0, True))
    weight_dtypes = [each[0].name for each, _ in weights.most_common()]
    fields = {"weights": dtype.name, "per_channel": per_channel, "symmetric_weights": is_symmetric}
    fields["group_size"] = group_size or None
    fields["granularities"] = ("tensor", "channel", *["group"] * bool(group_size))
    words = f"weights as {dtype.name} " + (
        f"in groups of {group_size}" if group_size else f"per {'channel' if per_channel else 'tensor'}"
    )
    if not static and not is_dynamic:
        fields["weight_dtypes"] = _once([*weight_dtypes, QINT8.name, FP32.name])
        fields |= {"activations": None, "dynamic": None, "activation_dtypes": (FP32.name,)}
        return Backend.preset("onnxruntime_dynamic", name="onnxruntime_weight_only", **fields), words
    fields["weight_dtypes"] = _once([*weight_dtypes, "qint7", FP32.name])
    if is_dynamic:
        return Backend.preset("onnxruntime_dynamic", **fields), f"{words}; inputs as quint8, dynamic per tensor"
    (activations, symmetric), _ = static.most_common(1)[0]
    fields |= {"activations": activations.name, "symmetric": symmetric and all(each for _, each in static)}
    fields["activation_dtypes"] = _once([*(each.name for (each, _), _ in static.most_common()), FP32.name])
    return Backend.preset("onnxruntime", **fields), f"{words}; activations as {activations.name}, static"


def _once(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
