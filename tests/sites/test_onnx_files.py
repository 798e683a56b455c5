"""A quantized ONNX file beside its float one. The oracle is that file in ONNX Runtime, with the optimizer off."""

import functools

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import qwidget
from qwidget import QwidgetError
from tests.model.onnx import graphs
from tests.model.onnx.graphs import Builder, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:qwidget")

SEVEN_BITS = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}


class Reader:
    def __init__(self, feeds):
        self.get_next = functools.partial(next, iter([feeds]), None)


def static(source, target, feeds, *, fold=True, **options):
    if fold:
        quantization.quant_pre_process(source, source := target.with_name("folded.onnx"), skip_symbolic_shape=True)
    quantization.quantize_static(source, target, Reader(feeds), **options)


def dynamic(source, target, feeds, **options):
    quantization.quantize_dynamic(source, target, **options)


def n_bits(source, target, feeds, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def renamed(source, target, feeds):
    static(source, target, feeds, **SEVEN_BITS)
    model = onnx.load(target)
    names = {value.name: value.name for value in (*model.graph.input, *model.graph.output)} | {"": ""}
    for tensor in model.graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"t{len(names)}")
    for node in model.graph.node:
        node.name = ""
        for listed in (node.input, node.output):
            listed[:] = [names.setdefault(name, f"t{len(names)}") for name in listed]
    del model.graph.value_info[:]
    onnx.save(model, target)


def exported(source, target, feeds, edits=(), **options):
    analysis = qwidget.analyze(source, feeds, **options)
    for name, changes in dict(edits).items():
        analysis.configure(name, **changes)
    analysis.export_onnx(target)


@pytest.fixture
def pair(tmp_path):
    def make(graph, quantize, **options):
        model, feeds = graph()
        onnx.save(model, tmp_path / "float.onnx")
        quantize(tmp_path / "float.onnx", tmp_path / "int8.onnx", feeds, **options)
        return tmp_path / "float.onnx", tmp_path / "int8.onnx", feeds

    return make


def error(analysis):
    return analysis.error()["SQNR"].iloc[0]


def chain():
    b = Builder()
    x = b.Relu(
        b.Conv(b.input("x", (4, 3, 8, 8)), b.weight(8, 3, 3, 3) * b.weight(8, 1, 1, 1), b.weight(8), name="first")
    )
    x = b.MaxPool(x, kernel_shape=[2, 2])
    return b.model(b.Conv(x, b.weight(4, 8, 3, 3), name="second")), b.feeds


def single_outputs():
    """A bias of one value is a number to the graph's other nodes."""
    b = Builder()
    x = b.Conv(b.input("x", (256, 3, 6, 6)), b.weight(1, 3, 3, 3), b.weight(1), name="mask")
    x = b.Flatten(x)
    y = b.Add(b.MatMul(x, b.weight(16, 1), name="product"), b.weight(1))
    return b.model(b.Concat(b.Gemm(x, b.weight(1, 16), b.weight(1), transB=1, name="score"), y, axis=1)), b.feeds


CNN, BERT, OPERATORS = graphs.convnet, graphs.transformer, {"quant_format": QuantFormat.QOperator}
NEW_BERT = functools.partial(graphs.transformer, 21)
FILES = {
    "QDQ": (CNN, static, SEVEN_BITS),
    "QDQ with the norm unfolded": (CNN, static, {"fold": False}),
    "QDQ without names": (CNN, renamed, {}),
    "QDQ with pairs on the weights": (
        CNN,
        static,
        {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True}},
    ),
    "QDQ with a layer left out": (CNN, static, {"nodes_to_exclude": ["/body/body.0/Conv"]}),
    "QDQ of 16 and 4 bits": (NEW_BERT, static, {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt4}),
    "QDQ with single outputs": (single_outputs, static, {"fold": False}),
    "ours with single biases corrected": (
        single_outputs,
        exported,
        {"edits": {name: {"correct_bias": True} for name in ("mask", "score")}},
    ),
    "QDQ transformer": (BERT, static, SEVEN_BITS),
    "QDQ transformer unfolded": (BERT, static, {"fold": False}),
    "QOperator": (CNN, static, SEVEN_BITS | OPERATORS),
    "QOperator per tensor": (CNN, static, OPERATORS | {"activation_type": QuantType.QUInt8, "reduce_range": True}),
    "QOperator transformer": (BERT, static, SEVEN_BITS | OPERATORS | {"fold": False}),
    "dynamic": (BERT, dynamic, {"per_channel": True, "reduce_range": True}),
    "dynamic products": (
        BERT,
        dynamic,
        {"weight_type": QuantType.QUInt8, "extra_options": {"MatMulConstBOnly": False}},
    ),
    "dynamic convs": (CNN, dynamic, {"weight_type": QuantType.QUInt8}),
    "MatMulNBits": (BERT, n_bits, {"is_symmetric": True}),
    "MatMulNBits and a table": (NEW_BERT, n_bits, {"op_types_to_quantize": ("MatMul", "Gather")}),
    "blocks as QDQ": (NEW_BERT, n_bits, {"quant_format": QuantFormat.QDQ}),
    "ours": (CNN, exported, {"backend": "onnxruntime"}),
    "ours in mixed dtypes": (
        CNN,
        exported,
        {"edits": {"/body/body.0/Conv": {"dtype": "qint6"}, "/body/body.1/Conv": {"dtype": "fp16"}}},
    ),
    "ours with corrected biases": (
        CNN,
        exported,
        {"edits": {"/head/Gemm": {"correct_bias": True, "rounding": "gptq"}}},
    ),
    "ours with factors": (
        BERT,
        exported,
        {
            "backend": "onnxruntime_dynamic",
            "edits": {"query": {"rescale": 0.5}, "down": {"rescale": 0.5}, "up": {"correct_bias": True}},
        },
    ),
    "ours with factors between convs": (chain, exported, {"edits": {"second": {"rescale": 0.5}}}),
}


@pytest.mark.parametrize("name", FILES)
def test_the_simulation_is_their_file(name, pair):
    graph, quantize, options = FILES[name]
    source, theirs, feeds = pair(graph, quantize, **options)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    assert "not simulated" not in analysis.summary()
    assert error(analysis) == pytest.approx(sqnr(source, theirs, feeds), abs=0.3)
    assert "bad_codes" not in set(analysis.advice()["cause"])
    analysis.export_onnx(again := theirs.with_name("again.onnx"))
    assert sqnr(source, again, feeds) == pytest.approx(error(analysis), abs=0.3)
    analysis.set_dtype("*", "fp32")
    assert error(analysis) > 100


def test_an_lstm_is_read_and_what_is_not_simulated_is_said(pair):
    source, theirs, feeds = pair(graphs.recurrent, dynamic, per_channel=True, reduce_range=True)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    assert analysis.sites().query("given and fake_stub_type == 'weight'").op_name.str.startswith("lstm").sum() == 4
    assert error(analysis) == pytest.approx(sqnr(source, theirs, feeds), abs=1)
    assert "hidden state" in analysis.summary()


def with_positions(*, is_computed):
    """A table that follows the length of the input: cut from a stored one, or computed as a rotary embedding's is."""
    b = Builder()
    x = b.input("x", (40, 16), ["length", 16])
    length = b.Shape(x, end=1)
    if is_computed:
        positions = b.Cast(b.Range(0, b.Squeeze(length), 1), to=onnx.TensorProto.FLOAT)
        table = b.Cos(b.Mul(b.Unsqueeze(positions, [1]), b.weight(16, spread=1)))
    else:
        table = b.Slice(b.weight(64, 16, spread=1), [0], length)
    return b.model(b.MatMul(b.Mul(x, table, name="turn"), b.weight(16, 16))), b.feeds


def test_a_table_that_is_cut_to_each_batch_is_not_exported_at_one_length(pair):
    source, theirs, feeds = pair(functools.partial(with_positions, is_computed=False), static, fold=False)
    qwidget.analyze(source, feeds, quantized=theirs).export_onnx(again := theirs.with_name("again.onnx"))
    shorter = {"x": feeds["x"][:25]}
    assert sqnr(source, again, shorter) == pytest.approx(sqnr(source, theirs, shorter), abs=0.3)


def test_a_table_that_is_computed_from_quantized_positions_has_their_codes_at_one_length(pair):
    source, theirs, feeds = pair(functools.partial(with_positions, is_computed=True), static, fold=False)
    analysis, shorter = qwidget.analyze(source, feeds, quantized=theirs), {"x": feeds["x"][:25]}
    assert error(analysis) == pytest.approx(sqnr(source, theirs, feeds), abs=0.3)
    with pytest.raises(QwidgetError, match="the weight of turn: the graph computes it from the sizes"):
        analysis.export_onnx(again := theirs.with_name("again.onnx"))
    analysis.configure("turn", stub="weight", given=False)
    analysis.export_onnx(again)
    assert sqnr(source, again, feeds) == pytest.approx(error(analysis), abs=0.3)
    assert sqnr(source, again, shorter) == pytest.approx(error(analysis), abs=2)
    both = qwidget.analyze(source, [feeds, shorter], quantized=theirs)
    assert "constants of these ops are not simulated: turn" in both.summary()


def edited(path, change):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if (new := change(tensor.name, numpy_helper.to_array(tensor))) is not None:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(new), tensor.name))
    onnx.save(model, path)


def test_one_site_alone_is_a_file_with_that_quantizer_alone(pair):
    source, theirs, feeds = pair(CNN, static, **SEVEN_BITS)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    cells = analysis.sensitivity(variants=[], metrics="SQNR").set_index(["op_name", "fake_stub_type"]).current_SQNR
    stem = analysis.sites().set_index(["op_name", "fake_stub_type"]).loc["/stem/conv/Conv", "output"]
    assert stem.fused == ("/stem/bn/BatchNormalization", "/stem/Relu")

    alone, tensor = onnx.load(source), "/stem/Relu:0"
    alone.graph.initializer.extend(each for each in onnx.load(theirs).graph.initializer if each.name.startswith(tensor))
    at = next(index for index, node in enumerate(alone.graph.node) if node.output[0] == tensor)
    alone.graph.node[at].output[0] = "unrounded"
    for offset, (op_type, x, y) in enumerate([("Quantize", "unrounded", "codes"), ("Dequantize", "codes", tensor)], 1):
        node = onnx.helper.make_node(f"{op_type}Linear", [x, f"{tensor}_scale", f"{tensor}_zero_point"], [y])
        alone.graph.node.insert(at + offset, node)
    assert cells["/stem/conv/Conv", "output"] == pytest.approx(sqnr(source, alone, feeds), abs=0.01)


def test_a_wrong_scale_is_blamed_on_its_own_layer_and_not_taken_for_a_moved_factor(pair):
    source, theirs, feeds = pair(chain, static, **SEVEN_BITS)
    edited(theirs, lambda name, x: x * 2 if name == "constant.0_scale" else None)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    assert error(analysis) == pytest.approx(sqnr(source, theirs, feeds), abs=0.1)
    finding = analysis.advice().iloc[0]
    assert (finding.op_name, finding.cause) == ("first", "bad_codes")


def test_files_that_do_not_belong_together_are_refused(pair, tmp_path):
    source, theirs, feeds = pair(CNN, static, **SEVEN_BITS)
    with pytest.raises(QwidgetError, match=r"already quantized.*quantized="):
        qwidget.analyze(theirs, feeds)
    with pytest.raises(QwidgetError, match="holds no quantizer"):
        qwidget.analyze(source, feeds, quantized=source)
    other, other_feeds = BERT()
    with pytest.raises(QwidgetError, match=r"int8.onnx was not made from .* inputs are image"):
        qwidget.analyze(other, other_feeds, quantized=theirs)
    random = np.random.default_rng(1)
    edited(source, lambda _, x: (x * random.uniform(0.7, 1.3, x.shape)).astype("f4") if x.ndim in (2, 4) else None)
    with pytest.raises(QwidgetError, match=r"not made from float.onnx: the weight of /stem/conv/Conv differs"):
        qwidget.analyze(source, feeds, quantized=theirs)


def test_a_weight_without_a_partner_is_named(pair, tmp_path):
    def with_an_adapter(source, target, feeds):
        model = onnx.load(source)
        model.graph.node[-1].output[0] = "before"
        model.graph.initializer.append(numpy_helper.from_array(np.eye(32, dtype="f4") * 0.9, "adapter"))
        model.graph.node.append(onnx.helper.make_node("MatMul", ["before", "adapter"], [model.graph.output[0].name]))
        dynamic(model, target, feeds, reduce_range=True)

    source, theirs, feeds = pair(BERT, with_an_adapter)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    assert "no partner in the float model, and are not simulated: adapter_quantized" in analysis.summary()
    assert "found no partner" in gap_of(analysis).fix


def gap_of(analysis):
    (gap,) = analysis.advice().query("cause == 'runtime_gap'").itertuples()
    return gap


def test_products_that_saturate_are_a_runtime_gap_that_seven_bits_close(pair):
    def large_products():
        b = Builder()
        x = b.Conv(
            b.input("x", b.random.uniform(0.5, 1, (2, 16, 6, 6)).astype("f4")), b.weight(16, 16, 1, 1), name="one"
        )
        return b.model(b.Conv(x, b.weight(8, 16, 1, 1), name="two")), b.feeds

    source, theirs, feeds = pair(large_products, static, per_channel=True, activation_type=QuantType.QUInt8)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    if sqnr(source, theirs, feeds, optimized=True) > error(analysis) - 3:  # a CPU with VNNI, or no x86
        assert "runtime_gap" not in set(analysis.advice().cause)
        return
    gap = gap_of(analysis)
    assert gap.op_name == "one"
    assert "saturate" in gap.message
    analysis.apply(gap)
    analysis.export_onnx(theirs, signed_weights=True)
    assert sqnr(source, theirs, feeds, optimized=True) == pytest.approx(error(analysis), abs=1)


def through(b, x, scale, zero_point):
    parameters = np.float32(scale), np.uint8(zero_point)
    return b.DequantizeLinear(b.QuantizeLinear(x, *parameters), *parameters)


def assert_gap_closes(source, theirs, feeds, op, words, path):
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    assert sqnr(source, theirs, feeds, optimized=True) + 3 < error(analysis)
    analysis.save(path / "saved.qwidget")
    assert qwidget.load(path / "saved.qwidget")._study.description.check == analysis._study.description.check
    gap = gap_of(analysis)
    assert (gap.op_name, words in gap.message) == (op, True)
    analysis.apply(gap)
    analysis.export_onnx(path / "mended.onnx")
    assert sqnr(source, path / "mended.onnx", feeds, optimized=True) == pytest.approx(error(analysis), abs=1)


def test_a_bias_that_overflows_is_a_runtime_gap(tmp_path):
    f, q = Builder(), Builder()
    x = f.input("x", (2, 4, 8, 8))
    weight, bias = f.weight(8, 4, 3, 3), np.full(8, 3.0)
    weight[0] *= 1e-7
    scale = abs(weight).max((1, 2, 3)) / 63
    codes = q.DequantizeLinear(
        np.rint(weight / scale[:, None, None, None]).astype("i1"), scale, np.zeros(8, "i1"), axis=0
    )
    y = through(q, q.Conv(through(q, q.input("x", f.feeds["x"]), 0.03, 128), codes, bias), 0.04, 50)
    source = f.model(f.Identity(f.Conv(x, weight, bias, name="conv"), name="y"))
    assert_gap_closes(source, q.model(q.Identity(y, name="y")), f.feeds, "conv", "bias does not fit", tmp_path)


def test_a_softmax_kernel_that_ignores_its_output_scale_is_a_runtime_gap(tmp_path):
    f, q = Builder(), Builder()
    x = f.input("x", np.eye(2, dtype="f4") * 0.7)
    y = through(q, q.Softmax(through(q, q.input("x", f.feeds["x"]), 0.02, 0)), 0.34, 0)
    source = f.model(f.Identity(f.Softmax(x, name="softmax"), name="y"))
    theirs = q.model(q.Identity(y, name="y"))
    assert_gap_closes(source, theirs, f.feeds, "softmax", "scale and zero point", tmp_path)


def test_it_is_saved_opened_without_either_file_and_resumed(pair, tmp_path):
    source, theirs, feeds = pair(CNN, static, **SEVEN_BITS)
    analysis = qwidget.analyze(source, feeds, quantized=onnx.load(theirs))
    analysis.set_dtype("/head/Gemm", "fp32")
    ranking = analysis.sensitivity(variants=["clip", "round"])
    analysis.save(saved := tmp_path / "saved.qwidget")
    for opened in (qwidget.load(saved), qwidget.load(saved, source, feeds, quantized=theirs)):
        assert opened.sensitivity(variants=["clip", "round"]).equals(ranking)
    opened.undo()
    assert opened.sites().given.all()


def test_tuning_keeps_the_products_on_integers_where_other_quantizers_can_go(pair):
    """The sum of a small tensor and a large constant is rounded coarsely, and no product needs its quantizer."""

    def with_an_offset():
        b = Builder()
        x = b.MatMul(b.input("x", (64, 16)), b.weight(16, 32), name="one")
        x = b.Add(b.Add(x, 20.0, name="up"), -20.0, name="down")
        return b.model(b.MatMul(x, b.weight(32, 8), name="two")), b.feeds

    source, theirs, feeds = pair(with_an_offset, static, fold=False, **SEVEN_BITS)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    values, products = (16 + 3 * 32 + 8) * 64, (16 * 32 + 32 * 8) * 64
    assert analysis.cost()["work"] == values + products
    result = analysis.tune({"SQNR": error(analysis) + 1})
    assert list(analysis.sites().query("dtype == 'fp32'").op_name) == ["up"]
    assert result.cost == values + 3 * 32 * 64 + products


def test_rounding_anew_leaves_the_top_of_a_clamp_on_its_grid(pair):
    def saturated():
        b = Builder()
        x = b.Clip(b.MatMul(b.input("x", (64, 16)), b.weight(16, 16, spread=1e3)), 0.0, 6.0)
        return b.model(b.Sin(x)), b.feeds

    source, theirs, feeds = pair(saturated, static, fold=False, **SEVEN_BITS)
    setting = qwidget.analyze(source, feeds, quantized=theirs)._plan.setting
    (clamp,) = (site for site in setting.quantizers if site.op.fused and not site.is_weight)
    assert setting.rerolled(2e-3).quantizers[clamp](torch.tensor(6.0)) == pytest.approx(6)
    assert setting.rerolled(2e-3).key != setting.key
