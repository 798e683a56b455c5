"""Small float ONNX files, written by hand as other exporters write them."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def model_of(text, opset=12, *, ir_version=7, as_nodes=False, **shapes):
    """`shapes` name its random weights, which are initializers or else Constant nodes."""
    model = parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "com.microsoft": 1]> {text}')
    generator = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = generator.uniform(0.5, 1.5, shape) if name.startswith("positive") else generator.normal(0, 0.3, shape)
        tensor = numpy_helper.from_array(values.astype(np.float32), name)
        if as_nodes:
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
        else:
            model.graph.initializer.append(tensor)
    return model


def convolutional():
    """At opset 12, with a batch norm, a conv without bias, uneven padding, and a node without a name."""
    text = """g (float[n, 4, h, w] image) => (float[n, 24] scores, float[n, 8, a, b] features) {
        [stem] a1 = Conv <pads = [1, 1, 1, 1]> (image, w1)
        [norm] a2 = BatchNormalization (a1, positive_gain, shift, mean, positive_variance)
        [relu] a3 = Relu (a2)
        [inner] a4 = Conv <pads = [0, 0, 1, 1]> (a3, w2)
        a5 = Relu (a4)
        [last] features = Conv (a5, w3, b3)
        [pool] a6 = GlobalAveragePool (features)
        [flatten] a7 = Flatten (a6)
        [head] a8 = Gemm (a7, w4, b4)
        [softmax] scores = Softmax <axis = 1> (a8)
    }"""
    norm = dict.fromkeys(("positive_gain", "shift", "mean", "positive_variance"), (8,))
    weights = {"w1": (8, 4, 3, 3), "w2": (8, 8, 2, 2), "w3": (8, 8, 1, 1), "b3": (8,), "w4": (8, 24), "b4": (1, 24)}
    model = model_of(text, as_nodes=True, **weights, **norm)
    model.producer_name, model.doc_string = "another exporter", "their words"
    onnx.helper.set_model_props(model, {"classes": "a,b,c"})
    return model


def encoder():
    """At opset 11: a table, a norm that is written out, and products whose bias is a node of its own."""
    text = """g (int64[n, t] ids) => (float[n, t, 32] y) {
        [table] a1 = Gather (words, ids)
        [gain] a2 = Mul (a1, positive_gain)
        [up] a3 = MatMul (a2, w1)
        [bias] a4 = Add (b1, a3)
        [tanh] a5 = Tanh (a4)
        [down] y = MatMul (a5, w2)
    }"""
    return model_of(text, 11, ir_version=6, words=(9, 32), positive_gain=(32,), w1=(32, 64), b1=(64,), w2=(64, 32))


def residual(opset):
    text = """g (float[n, 4, h, w] x) => (float[n, 64] y) {
        [stem] a1 = Conv (x, w1, b1)
        [relu] a2 = Relu (a1)
        [inner] a3 = Conv <pads = [1, 1, 1, 1]> (a2, w2)
        [add] a4 = Add (a2, a3)
        [last] a5 = Conv (a4, w3, b3)
        [pool] a6 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a5)
        [flatten] a7 = Flatten (a6)
        [hidden] a8 = Gemm <transB = 1> (a7, w4, b4)
        [tanh] a9 = Tanh (a8)
        [head] y = MatMul (a9, w5)
    }"""
    convs = {"w1": (8, 4, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (8, 8, 1, 1), "b3": (8,)}
    return model_of(text, opset, **convs, w4=(16, 32), b4=(16,), w5=(16, 64))


def images(count=2, seed=1, size=6):
    return list(np.random.default_rng(seed).normal(size=(count, 8, 4, size, size)).astype(np.float32))


def ids(count=2, seed=1):
    return list(np.random.default_rng(seed).integers(9, size=(count, 8, 5)))
