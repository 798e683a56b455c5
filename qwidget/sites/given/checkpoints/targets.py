"""What the target of a checkpoint's format can run, as a backend; and the checkpoint's scheme in words."""

from collections import Counter

from qwidget.numerics.dtypes import FP32, QINT4, QINT8, DType
from qwidget.numerics.scheme import Scheme
from qwidget.sites.backend import Backend
from qwidget.sites.given.checkpoints.layers import Checkpoint


def target_of(checkpoint: Checkpoint, *, linear_only: bool, joint_layers: bool) -> Backend:
    """Its starting dtypes are the commonest ones, which a layer in float takes when it is flipped."""
    weights, inputs = _schemes(checkpoint)
    main, source = next(iter(weights), Scheme(FP32)), next(iter(inputs), None)
    dtypes = [scheme.dtype for scheme in weights]
    granularities = ["channel", *(scheme.granularity for scheme in (*weights, *inputs))]
    if checkpoint.format != "bitsandbytes":  # a model has one kind of its layers throughout
        dtypes += _others(main.dtype, source)
    if source is None and main.dtype.is_integer:
        granularities.append("group")
    is_per_token = source is not None and source.dtype.block is None and source.group_size is None
    return Backend(
        checkpoint.format,
        activations=source.dtype.name if source else None,
        weights=main.dtype.name,
        symmetric=source is None or source.symmetric,
        symmetric_weights=main.symmetric,
        per_channel=main.granularity != "tensor",
        placement="inputs",
        fusions=(),
        group_size=main.group_size,
        dynamic="token" if source else None,
        linear_only=linear_only,
        float_head=True,
        joint_layers=joint_layers and checkpoint.is_served,
        activation_dtypes=[*(scheme.dtype.name for scheme in inputs), FP32.name],
        weight_dtypes=[dtype.name for dtype in (*dtypes, FP32)],
        granularities=[*granularities, *["tensor", "token"] * is_per_token],
        kv_cache=next((keys.scheme.dtype.name for keys, _ in checkpoint.caches.values()), None),
    )


def _others(weights: DType, source: Scheme | None) -> list[DType]:
    """The dtypes whose kernels take the same inputs."""
    if source is None:
        return [QINT4, QINT8] if weights.bits <= 4 else [QINT8]
    return [] if source.dtype.block else [QINT8 if source.dtype.is_integer else source.dtype]


def describe(checkpoint: Checkpoint) -> str:
    """Such as "weights as qint8 per channel, inputs as qint8, dynamic per token"."""
    parts = []
    for role, schemes in zip(("weights", "inputs"), _schemes(checkpoint), strict=True):
        if schemes:
            others = f" (and {len(schemes) - 1} more scheme{'s' * (len(schemes) > 2)})" * (len(schemes) > 1)
            parts.append(f"{role} as {'affine ' * (not schemes[0].symmetric)}{schemes[0]}{others}")
    parts += [f"the key-value cache as {keys.scheme}" for keys, _ in checkpoint.caches.values()][:1]
    return "; ".join(parts)


def _schemes(checkpoint: Checkpoint) -> tuple[list[Scheme], list[Scheme]]:
    """Of the weights and of the inputs, the commonest first."""
    layers = checkpoint.layers.values()
    weights = Counter(layer.weight.scheme for layer in layers if layer.weight)
    inputs = Counter(layer.input.scheme for layer in layers if layer.input)
    return [scheme for scheme, _ in weights.most_common()], [scheme for scheme, _ in inputs.most_common()]
