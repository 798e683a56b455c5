"""Each op of the table against ONNX Runtime. `tests/benchmarks/onnx_nodes.py` runs the onnx package's own cases."""

import numpy as np
import pytest
import torch

from qwidget.model.onnx import as_module, running
from qwidget.model.onnx.ops import TABLE
from tests.model.onnx.graphs import Builder, run

RANDOM = np.random.default_rng(0)
MS = {"domain": "com.microsoft"}


def f(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def i(*values, dtype=np.int64):
    return np.array(values, dtype)


X, IMAGE, TOKENS, UNIT = f(2, 3, 4), f(2, 4, 7, 6), f(2, 5, 8), RANDOM.uniform(0.1, 0.9, (3, 4)).astype(np.float32)
INTS, FLAGS, MASK = i([7, -7, 5], [0, 3, -2]), X > 0, i([1, 1, 1, 1, 1], [1, 1, 1, 0, 0], dtype=np.int32)
HEADS, NONE, COS, SIN = f(2, 2, 5, 4), np.zeros(0, np.float32), f(16, 2), f(16, 2)
POSITIONS = np.tile(np.arange(5), (2, 1))
UNARY = "Abs Neg Exp Floor Ceil Round Sign Erf Sigmoid Relu IsNaN IsInf Sin Cos Tan Atan Sinh Cosh Tanh Asinh Softplus"
PLAIN = "Softsign HardSwish Mish Identity Dropout LeakyRelu Elu Celu Selu ThresholdedRelu HardSigmoid Gelu Shape Size"
REDUCTIONS = "Sum Mean Max Min Prod LogSumExp L1 L2 SumSquare LogSum"
COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"


def case(op_type, *inputs, opset=20, **attributes):
    """The first input is the graph's, and the others are constants."""
    return pytest.param(op_type, inputs, opset, attributes, id=op_type)


def recurrent(op_type, gates, ways=1, lengths="", **attributes):
    state = [f(ways, 5, 3)] * (2 if op_type == "LSTM" else 1)
    weights = f(ways, 3 * gates, 8), f(ways, 3 * gates, 3), f(ways, 6 * gates)
    return case(op_type, TOKENS, *weights, lengths, *state, hidden_size=3, outputs=1 + len(state), **attributes)


CASES = [
    *(case(name, X) for name in f"{UNARY} {PLAIN} Flatten Transpose Squeeze NonZero Softmax LogSoftmax".split()),
    *(case(name, UNIT) for name in ("Log", "Sqrt", "Reciprocal", "Asin", "Acos", "Atanh")),
    case("Acosh", UNIT + 1),
    *(case(name, UNIT, other) for name in ("Add", "Sub", "Mul", "Div", "Pow") for other in (f(4), 2.0, [[[2.0]]])),
    *(case(name, X, f(4)) for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "PRelu")),
    *(case(name, X, f(4), f(3, 1)) for name in ("Sum", "Mean", "Min", "Max")),
    *(case(name, INTS, i(2, 3, -2)) for name in ("Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(case(name, FLAGS, FLAGS[0]) for name in ("And", "Or", "Xor")),
    case("Not", FLAGS),
    case("BitwiseNot", INTS),
    case("Where", FLAGS, X, 1.0),
    case("Clip", X * 9, 0.0, 6.0),
    case("Clip", X, "", 0.5),
    case("Cast", X * 3, to=6),
    case("CastLike", INTS, 1.0),
    case("Swish", X, alpha=0.5, opset=24),
    case("Softmax", X, opset=11),
    *(case(f"Reduce{name}", UNIT, axes=[-1], opset=11) for name in REDUCTIONS.split()),
    *(case(f"Reduce{name}", UNIT, keepdims=0) for name in REDUCTIONS.split()),
    *(case(name, X.round(), axis=1, select_last_index=last) for name in ("ArgMax", "ArgMin") for last in (0, 1)),
    case("TopK", X.round(), [2], outputs=2),
    case("CumSum", X, 1, exclusive=1, reverse=1),
    case("ConstantOfShape", i(2, 3)),
    case("Range", np.array(7), 1, -2),
    case("Reshape", X, [0, -1]),
    case("Unsqueeze", X, axes=[-1, 0], opset=11),
    case("Expand", f(3, 1), [2, 1, 4]),
    case("Tile", X, [1, 2, 2]),
    case("Concat", X, X, axis=-2),
    case("Split", IMAGE, axis=2, num_outputs=3, outputs=3),
    case("Split", X, axis=2, split=[1, 3], outputs=2, opset=11),
    *(case("Pad", X, [0, 1, 2, 1, 0, 1], mode=mode) for mode in ("constant", "reflect", "edge", "wrap")),
    case("Pad", X, [1, -1], 2.0, [-1]),
    case("Trilu", X, 1, upper=0),
    *(case("DepthToSpace", f(1, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("SpaceToDepth", f(1, 2, 4, 6), blocksize=2),
    case("Slice", IMAGE, [-1, 1], [-(2**63) + 1, 2**63 - 1], [2, 3], [-2, 2]),
    *(case("Gather", X, indices, axis=1) for indices in (-1, [[0, -2]])),
    case("GatherElements", UNIT, [[0, -1], [2, 1], [1, 1]], axis=1),
    case("GatherND", X, [[[1]], [[2]]], batch_dims=1),
    case("ScatterElements", UNIT, [[1, 1]], f(1, 2), axis=1, reduction="add"),
    case("Scatter", UNIT, [[1, 2]], f(1, 2), opset=10),
    case("ScatterND", X, [[1, 2], [0, -1]], f(2, 4)),
    case("Compress", UNIT, [True, False, True], axis=0),
    case("OneHot", INTS, 6, [0.0, 2.0], axis=1),
    case("Conv", IMAGE, f(6, 2, 3, 2), f(6), group=2, pads=[1, 0, 2, 1], dilations=[2, 1]),
    *(case("Conv", IMAGE, f(2, 4, 2, 3), strides=[2, 2], auto_pad=pad) for pad in ("SAME_UPPER", "SAME_LOWER")),
    case(
        "ConvTranspose", IMAGE, f(4, 3, 3, 3), f(6), group=2, strides=[2, 2], pads=[1, 0, 0, 1], output_padding=[1, 0]
    ),
    case("ConvTranspose", X, f(3, 2, 3), strides=[2], auto_pad="SAME_UPPER"),
    *(case("MatMul", X, other) for other in (f(4, 5), f(2, 4, 5), f(4))),
    case("Gemm", UNIT, f(5, 4), f(5), transB=1),
    case("Gemm", UNIT, f(3, 5), f(4, 1), transA=1, alpha=0.5, beta=2.0),
    case("Einsum", X, f(4, 5), equation="bij,jk->bik"),
    case("BatchNormalization", X, f(3), f(3), f(3), UNIT[:, 0]),
    case("InstanceNormalization", X, f(3), f(3)),
    case("GroupNormalization", IMAGE, f(4), f(4), num_groups=2, opset=21),
    case("LayerNormalization", X, f(3, 4), f(3, 4), axis=1, outputs=3),
    case("RMSNormalization", X, f(4), opset=23),
    case("SimplifiedLayerNormalization", X, f(4), axis=-1, epsilon=1e-5, opset=14),
    case("LpNormalization", X, p=1),
    case("LRN", IMAGE, size=3),
    *(
        case(name, IMAGE, kernel_shape=[3, 2], strides=[2, 2], **options)
        for name in ("MaxPool", "AveragePool")
        for options in ({"pads": [1, 0, 0, 1]}, {"pads": [1] * 4, "ceil_mode": 1}, {"auto_pad": "SAME_LOWER"})
    ),
    *(case(name, IMAGE) for name in ("GlobalAveragePool", "GlobalMaxPool")),
    *(
        case("Resize", IMAGE, "", [1.0, 1.0, 1.7, 0.6], mode=mode, coordinate_transformation_mode=coordinates)
        for mode in ("nearest", "linear", "cubic")
        for coordinates in COORDINATES.split()
    ),
    case("Resize", IMAGE, NONE, NONE, [2, 4, 14, 12], coordinate_transformation_mode="asymmetric", opset=11),
    case("Upsample", IMAGE, [1.0, 1.0, 2.0, 3.0], opset=9),
    *(case("GridSample", IMAGE, f(2, 3, 3, 2), padding_mode="border", **domain) for domain in ({}, MS)),
    recurrent("LSTM", 4, direction="reverse"),
    recurrent("LSTM", 4, 2, i(2, 1, 2, 1, 1, dtype=np.int32), direction="bidirectional"),
    *(recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=flag) for flag in (0, 1)),
    recurrent("RNN", 1, activations=["Relu"]),
    case("Attention", f(2, 4, 5, 4), HEADS, HEADS, f(5, 10), HEADS, HEADS, is_causal=1, outputs=3, opset=23),
    case("RotaryEmbedding", HEADS, COS, SIN, POSITIONS, interleaved=1, opset=23),
    case("RotaryEmbedding", TOKENS, i(3), COS, SIN, **MS),
    case("Attention", TOKENS, f(8, 24), f(24), MASK, num_heads=2, **MS),
    case("Attention", TOKENS, f(8, 24), f(24), "", f(2, 2, 2, 3, 4), num_heads=2, unidirectional=1, outputs=2, **MS),
    case("MultiHeadAttention", TOKENS, f(2, 5, 8), f(2, 5, 8), f(24), i(5, 2, dtype=np.int32), num_heads=2, **MS),
    case(
        "GroupQueryAttention",
        *(f(2, 5, 32), f(2, 5, 16), f(2, 5, 16), "", "", i(4, 4, dtype=np.int32), np.int32(5), f(16, 8), f(16, 8)),
        **{"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3, **MS},
    ),
    *(case(name, X, **MS) for name in ("Gelu", "QuickGelu")),
    *(case(name, X, f(4), **MS) for name in ("BiasGelu", "FastGelu")),
    case("SkipLayerNormalization", X, f(2, 3, 4), f(4), f(4), f(4), **MS),
    case("SkipSimplifiedLayerNormalization", X, f(2, 3, 4), f(4), epsilon=1e-5, **MS),
    case("EmbedLayerNormalization", MASK * 3, MASK, f(4, 8), f(6, 8), f(2, 8), f(8), f(8), MASK, outputs=2, **MS),
    case("FusedConv", IMAGE, f(4, 4, 1, 1), f(4), IMAGE, activation="HardSigmoid", activation_params=[0.1, 0.4], **MS),
    case("FusedGemm", UNIT, f(4, 5), f(5), activation="LeakyRelu", activation_alpha=0.3, **MS),
    *(case(name, X, f(2, 5, 4), transB=1, alpha=0.5, **MS) for name in ("FusedMatMul", "TransposeMatMul")),
]
SEQUENCES = (
    "SplitToSequence SequenceConstruct SequenceEmpty SequenceAt SequenceInsert SequenceLength ConcatFromSequence"
)
NOISE = {
    "RandomNormal": (3, 2),
    "RandomNormalLike": (3, 2),
    "RandomUniform": (4, 12**-0.5 * 2),
    "RandomUniformLike": (4, 12**-0.5 * 2),
}


def in_torch(model, feeds, monkeypatch):
    """Without the check and the fallback, either of which would hand a faulty op to ONNX Runtime."""
    monkeypatch.setattr(running, "onnxruntime", None)
    module = as_module(model)
    module.program.notes = []
    return list(module(**feeds).values())


def assert_agrees(model, feeds, monkeypatch):
    for ours, theirs in zip(in_torch(model, feeds, monkeypatch), run(model, feeds), strict=True):
        torch.testing.assert_close(ours, torch.from_numpy(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("op_type", "inputs", "opset", "attributes"), CASES)
def test_an_op_gives_what_onnx_runtime_gives(op_type, inputs, opset, attributes, monkeypatch):
    b = Builder(opset)
    outputs = getattr(b, op_type)(b.input("x", inputs[0]), *inputs[1:], **attributes)
    assert_agrees(b.model(*([outputs] if isinstance(outputs, str) else outputs)), b.feeds, monkeypatch)


def test_sequences(monkeypatch):
    b = Builder()
    parts = b.SplitToSequence(b.input("x", X), axis=1, keepdims=0)
    longer = b.SequenceInsert(b.SequenceConstruct(b.SequenceAt(parts, -1)), b.SequenceAt(parts, 0), 0)
    joined = b.ConcatFromSequence(longer, axis=0, new_axis=1)
    assert_agrees(b.model(joined, b.SequenceLength(b.SequenceInsert(b.SequenceEmpty(), "x"))), b.feeds, monkeypatch)


@pytest.mark.parametrize("op_type", NOISE)
def test_noise_has_its_mean_and_spread(op_type, monkeypatch):
    b = Builder()
    x = b.input("x", np.zeros(4000, np.float32))
    options = {"mean": 3.0, "scale": 2.0} if "Normal" in op_type else {"low": 3.0, "high": 5.0}
    noise = getattr(b, op_type)(x, **options) if "Like" in op_type else getattr(b, op_type)(shape=[4000], **options)
    torch.manual_seed(0)
    (drawn,) = in_torch(b.model(b.Add(x, noise)), b.feeds, monkeypatch)
    assert (drawn.mean(), drawn.std()) == pytest.approx(NOISE[op_type], rel=0.05)


def test_every_op_of_the_table_has_a_case():
    tested = {f"{each.values[3].get('domain', '')}.{each.values[0]}".lstrip(".") for each in CASES}
    newer_than_the_runtime = {"Expm1", "Log1p"}
    ours = {name for name in TABLE if not name.startswith("qwidget.")}
    assert ours - tested == {*SEQUENCES.split(), *NOISE, *newer_than_the_runtime}
