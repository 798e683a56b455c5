"""Small ONNX graphs, and ONNX Runtime as the oracle for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Builder:
    """`b.Conv(x, b.weight(4, 3, 1, 1))` adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, opset=17, *, named=True):
        self.opset, self.named, self.random = opset, named, np.random.default_rng(0)
        self.nodes, self.initializers, self.inputs, self.feeds = [], [], [], {}

    def weight(self, *shape, spread=None):
        return (self.random.normal(size=shape) * (spread or np.prod(shape[1:]) ** -0.5)).astype(np.float32)

    def input(self, name, value, dims=None):
        self.feeds[name] = value = self.weight(*value, spread=1) if isinstance(value, tuple) else value
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, dims or value.shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        name = f"constant.{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array.astype("f4") if array.dtype == float else array, name))
        return name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, name=None, domain="", **attributes):
            name = name or f"{op_type}_{len(self.nodes)}"
            results = [f"{name}:{index}" for index in range(outputs)]
            operands = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            node = helper.make_node(op_type, operands, results, name if self.named else "", domain=domain, **attributes)
            self.nodes.append(node)
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes, "graph", self.inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.initializers
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        for output, value in zip(model.graph.output, run(model, self.feeds), strict=True):
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            output.CopyFrom(helper.make_tensor_value_info(output.name, kind, [None] * value.ndim))
        return model


def run(model, feeds, **options):
    return session(model, **options).run(None, feeds)


def session(model, *, optimized=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def sqnr(float_model, quantized, feeds, **options):
    x, y = run(float_model, feeds)[0].astype(float), run(quantized, feeds, **options)[0]
    return 10 * np.log10((x**2).sum() / ((x - y) ** 2).sum())


def convnet(opset=17, **options):
    """It has all that a quantizer folds or drops: a norm, a gain and a shift after convs, a ReLU and a ReLU6."""
    b = Builder(opset, **options)
    x = b.input("image", (8, 3, 12, 12), ["batch", 3, 12, 12])
    statistics = [b.weight(8), b.weight(8), b.weight(8), 0.5 + abs(b.weight(8))]
    x = b.Conv(x, b.weight(8, 3, 3, 3), pads=[1] * 4, name="/stem/conv/Conv")
    x = b.Relu(b.BatchNormalization(x, *statistics, name="/stem/bn/BatchNormalization"), name="/stem/Relu")
    x = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = b.Conv(x, b.weight(8, 1, 3, 3), b.weight(8), pads=[1] * 4, group=8, name="/body/body.0/Conv")
    y = b.Clip(b.Add(b.Mul(y, b.weight(8, 1, 1, spread=1)), b.weight(8, 1, 1)), 0.0, 6.0)
    y = b.Add(x, b.Conv(y, b.weight(8, 8, 1, 1), b.weight(8), name="/body/body.1/Conv"))
    y = b.Concat(b.Mul(y, b.Sigmoid(y)), x, axis=1)
    y = b.Flatten(b.GlobalAveragePool(y))
    return b.model(b.Gemm(y, b.weight(32, 16), b.weight(32), transB=1, name="/head/Gemm")), b.feeds


def transformer(opset=17, width=32):
    b = Builder(opset)
    ids = b.input("ids", b.random.integers(0, 50, (4, 12)), ["batch", "length"])

    def linear(x, name, inputs=width, outputs=width):
        return b.Add(b.MatMul(x, b.weight(inputs, outputs), name=name), b.weight(outputs, spread=0.3))

    def heads(x, order):
        return b.Transpose(b.Reshape(x, [0, 0, 2, -1]), perm=order)

    x = b.Gather(b.weight(50, width, spread=1), ids, name="table")
    y = b.LayerNormalization(x, 1 + b.weight(width, spread=0.3), b.weight(width, spread=0.1), name="norm")
    scores = b.MatMul(heads(linear(y, "query"), [0, 2, 1, 3]), heads(linear(y, "key"), [0, 2, 3, 1]))
    y = b.MatMul(b.Softmax(b.Div(scores, 4.0)), heads(linear(y, "value"), [0, 2, 1, 3]))
    y = b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), b.Shape(x))
    x = b.Add(x, linear(y, "out"))
    y = linear(b.Relu(linear(x, "up", outputs=2 * width)), "down", inputs=2 * width)
    return b.model(b.Add(x, y)), b.feeds


def recurrent():
    b = Builder()
    x = b.input("frames", (6, 4, 16))
    y = b.LSTM(x, b.weight(2, 32, 16, spread=0.3), b.weight(2, 32, 8, spread=0.3), b.weight(2, 64),
               hidden_size=8, direction="bidirectional", name="lstm")  # fmt: skip
    y = b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [6, 4, 16])
    return b.model(b.MatMul(y, b.weight(16, 16), name="head")), b.feeds
