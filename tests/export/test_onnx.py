"""Exported files are run in ONNX Runtime here, and compared with the simulation and the float model."""

import contextlib
import copy
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget.export.onnx.qdq import Writer
from tests import zoo
from tests.export.running import export_and_listen, op_types, run, sqnr
from tests.sites import prepared_models

pytestmark = pytest.mark.filterwarnings("error:qwidget")

SAMPLE = "tests/samples/qdq-v1.onnx"


class Mixed(nn.Module):
    """A folded norm, a residual sum in place, attention by hand and two outputs."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 8, 3, padding=1), zoo.trained_norm(8)
        self.project, self.token, self.head = nn.Conv2d(8, 8, 1), nn.Linear(8, 8), nn.Linear(72, 40)

    def forward(self, image):
        x = self.norm(self.conv(image)).relu()
        y = self.project(x)
        y += x
        y = F.max_pool2d(y.relu_(), 2).flatten(2).transpose(1, 2)
        attended = (self.token(y) @ y.transpose(1, 2)).softmax(-1) @ y
        return {"logits": self.head(attended.reshape(len(image), -1)), "features": y}


def mixed_model():
    torch.manual_seed(0)
    return Mixed().eval(), zoo.images(32)


@pytest.fixture(scope="module")
def shared():
    """The first export of an analysis is the slow one."""
    model, images = mixed_model()
    return model, images, qwidget.analyze(model, images)


@pytest.fixture
def mixed(shared):
    shared[2].reset()
    return shared


def assert_predicted(analysis, model, images, path):
    analysis.export_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    for optimized, decibels in ((False, 0.3), (True, 1.5)):  # integer kernels round some values the other way
        found = run(path, optimized=optimized, image=images)
        for name, expected in model(images).items():
            assert sqnr(expected, found[name]) == pytest.approx(analysis.error().SQNR[name], abs=decibels)


def assert_simulated(analysis, path, x):
    assert sqnr(analysis.quantized_model()(x).float(), run(path, optimized=False, x=x.float())["0"]) > 45


def test_the_file_holds_the_recipes_own_grids(mixed, path):
    _, _, analysis = mixed
    analysis.set_dtype("project", "qint16")
    analysis.set_dtype("head", "qint4", "weight")
    analysis.configure("add", dtype="quint8", symmetric=False, range=(-1, 3))
    export_and_listen(analysis, path, signed_weights=True)
    model = onnx.load(path)
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    grids = [[constants[name] for name in n.input[1:]] for n in model.graph.node if n.op_type == "DequantizeLinear"]
    for site in analysis.sites().itertuples():
        assert any(
            np.array_equal(scale, site.scale) and (zero == site.zero_point).all() and f"q{zero.dtype}" == site.dtype
            for scale, zero in grids
        ), site
    assert "BatchNormalization" not in op_types(path)
    assert max(each.size for each in constants.values() if each.dtype == np.float32) == 40  # no float weight
    properties = {each.key: each.value for each in model.metadata_props}
    assert qwidget.Recipe.from_json(properties["qwidget.recipe"]) == analysis.recipe
    assert __file__.encode() not in path.read_bytes()


@pytest.mark.parametrize("size", [1, 7])
def test_the_batch_is_dynamic_and_the_names_are_the_models(mixed, path, size):
    _, images, analysis = mixed
    analysis.export_onnx(path)
    found = run(path, optimized=False, image=images[:size])
    assert list(found) == ["logits", "features"]
    for name, expected in analysis.quantized_model()(images[:size]).items():
        assert sqnr(expected, found[name]) > 45


@pytest.mark.parametrize("stub", ["weight", "output"])
@pytest.mark.parametrize("dtype", ["qint4", "qint8", "quint8", "qint16", "fp8", "fp16", "bf16", "fp32"])
def test_each_dtype_gives_the_predicted_error(mixed, path, dtype, stub):
    model, images, analysis = mixed
    analysis.set_dtype("*", dtype, stub)
    analysis.set_dtype("add", "qint8")
    assert_predicted(analysis, model, images, path)


def test_a_bias_survives_16_bit_scales(mixed, path):
    model, images, analysis = mixed
    analysis.set_dtype("*", "qint16")
    assert_predicted(analysis, model, images, path)


def test_a_product_with_a_value_that_others_read_does_not_saturate(mixed, path):
    model, images, analysis = mixed
    analysis.set_dtype("matmul(1)", "fp16")
    assert_predicted(analysis, model, images, path)


@pytest.mark.parametrize("backend", ["pytorch", "matmul"])
def test_backends(backend, path):
    model, images = mixed_model()
    assert_predicted(qwidget.analyze(model, images, backend=backend), model, images, path)


def test_a_prepared_model_exports_as_its_own_forward_pass(path):
    model, (x,) = prepared_models.prepared("eager_qat"), prepared_models.batches(1)
    qwidget.analyze(model, x).export_onnx(path)
    assert not {"BatchNormalization", "Div"} & set(op_types(path))
    assert sqnr(prepared_models.frozen(model)(x[:3]), run(path, x=x[:3])["0"]) > 45


def test_a_stock_transformer_takes_other_sizes_and_other_padding(path):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=50, dim=16, hidden_dim=16, n_heads=2, n_layers=1, initializer_range=0.3)
    model = DistilBertForSequenceClassification(config)
    unpadded = {"input_ids": torch.randint(50, (4, 6)), "attention_mask": torch.ones(4, 6, dtype=torch.long)}
    analysis = qwidget.analyze(model, unpadded)
    analysis.export_onnx(path)
    padded = {"input_ids": torch.randint(50, (9, 11)), "attention_mask": torch.ones(9, 11, dtype=torch.long).tril()}
    assert sqnr(analysis.quantized_model()(**padded).logits, run(path, optimized=False, **padded)["logits"]) > 35


def test_writes_through_views_and_infinite_masks(path):
    def forward(m, x):
        y = m.a(x)
        y[..., :2] *= 3
        scores = (y @ x.transpose(1, 2)).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf)
        return scores.softmax(-1) @ x * m.gain.item()

    torch.manual_seed(0)
    analysis = qwidget.analyze(
        zoo.Wired(forward, a=nn.Linear(6, 6), gain=nn.Buffer(torch.tensor(2.0))), zoo.sequences()
    )
    analysis.export_onnx(path)
    assert_simulated(analysis, path, zoo.sequences(3))


def test_nan_passes_a_quantizer_as_it_does_in_the_simulation(path):
    torch.manual_seed(0)
    analysis = qwidget.analyze(zoo.Wired(lambda m, x: x.sqrt().nan_to_num(-1)), zoo.rows(32))
    analysis.export_onnx(path)
    assert_simulated(analysis, path, zoo.rows(32))


@pytest.mark.parametrize(("kind", "batch_first", "length"), [(nn.LSTM, True, 7), (nn.GRU, False, 7), (nn.RNN, True, 3)])
def test_a_recurrent_layer_takes_other_sizes(kind, batch_first, length, path):
    if kind is not nn.RNN and torch.__version__ < "2.13":
        pytest.skip("an older exporter may fix the length")

    def batch(size, length):
        return torch.randn(size, length, 6) if batch_first else torch.randn(length, size, 6)

    torch.manual_seed(0)
    model = zoo.Wired(lambda m, x: m.cell(x)[0].flatten(0, 1), cell=kind(6, 8, batch_first=batch_first))
    analysis = qwidget.analyze(model, [batch(4, 3), batch(2, 5)])
    is_unrolled = kind is nn.RNN
    with pytest.warns(UserWarning, match=r"\('batch', 3, 6\)") if is_unrolled else contextlib.nullcontext():
        analysis.export_onnx(path)
    x = batch(9, length)
    assert sqnr(analysis.quantized_model()(x), run(path, x=x)["0"]) > 35
    with pytest.warns(UserWarning, match="batch 1 .* left out") if is_unrolled else contextlib.nullcontext():
        assert analysis.compare_per_layer(deployed=True).same_in_qatbc_qdiff.max() <= 1


def test_a_shared_table_and_a_linear_at_fixed_sizes_load_with_the_precise_option(path):
    def forward(m, x):
        return m.table(x) + m.a(m.table(torch.arange(5)[None]))

    torch.manual_seed(0)
    analysis = qwidget.analyze(zoo.Wired(forward, table=nn.Embedding(9, 32), a=nn.Linear(32, 32)), x := zoo.tokens())
    export_and_listen(analysis, path, signed_weights=True)
    assert sqnr(analysis.quantized_model()(x), run(path, precise=True, x=x)["0"]) > 35
    assert analysis.compare_per_layer(deployed=True).set_index("op_name").same_in_intbc_qdiff["a"] <= 1


def test_a_shortcut_for_an_unpadded_sample_does_not_fix_the_batch_size(path):
    def forward(m, x):
        scores, padding = m.table(x), x[..., None] == 0
        if torch.compiler.is_exporting() or padding.any():  # as stock transformers do
            scores = scores.masked_fill(padding, -1e4)
        return scores.tanh()

    torch.manual_seed(0)
    x = torch.tensor([[1, 2, 3], [4, 5, 0], [6, 0, 0], [7, 8, 0]])
    analysis = qwidget.analyze(zoo.Wired(forward, table=nn.Embedding(9, 6)), x)
    analysis.export_onnx(path)
    assert sqnr(analysis.quantized_model()(x[1:]), run(path, optimized=False, x=x[1:])["0"]) > 45


@pytest.mark.parametrize(("backend", "op"), [("symmetric", "where"), ("weight_only", "a")])
def test_a_step_that_an_exported_model_makes_on_another_line_with_or_without_a_site(path, backend, op):
    def forward(m, x):
        if torch.compiler.is_exporting():  # as T5 masks its position bias
            bias = torch.where(torch.ones(x.shape[0], 1, dtype=torch.bool), m.a(x[:1]), 0.5)
        else:
            bias = torch.where(torch.ones(1, 1, dtype=torch.bool), m.a(x[:1]), 0.5)
        return x + bias.contiguous()

    analysis = qwidget.analyze(zoo.Wired(forward, a=nn.Linear(6, 6)), zoo.rows(16), backend=backend)
    analysis.set_dtype(op, "qint4")
    analysis.export_onnx(path)
    assert_simulated(analysis, path, zoo.rows(16))


def test_the_model_is_left_as_it_was_and_later_training_is_ignored(path):
    def forward(m, x):
        m.rows = x.shape[0]
        m.seen.append(x)
        return m.drop(m.a(x))

    torch.manual_seed(0)
    model = zoo.Wired(forward, a=nn.Linear(6, 6), drop=nn.Dropout(0.5), seen=[]).double().train()
    analysis = qwidget.analyze(model, zoo.rows(1).double())
    nn.init.zeros_(model.a.weight)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    analysis.export_onnx(path)
    assert torch.equal(state, torch.get_rng_state())
    assert model.training
    assert not hasattr(model, "rows")
    assert not model.seen
    torch.testing.assert_close(model.state_dict(), before)
    assert_simulated(analysis, path, zoo.rows(5).double())


def test_under_forward_labels_are_no_inputs_and_arrays_are_refused(path):
    torch.manual_seed(0)
    model = nn.Linear(6, 3)
    batches = [(torch.randn(size, length, 6), torch.zeros(size)) for size, length in ((4, 5), (4, 9), (1, 3))]
    analysis = qwidget.analyze(model, batches, forward=lambda model, batch: model(batch[0]))
    analysis.export_onnx(path)
    x = torch.randn(2, 7, 6)
    assert sqnr(analysis.quantized_model()((x, torch.zeros(2))), run(path, optimized=False, input=x)["0"]) > 45
    analysis = qwidget.analyze(model, x.numpy(), forward=lambda model, batch: model(torch.tensor(batch)))
    with pytest.raises(qwidget.QwidgetError, match="Convert the batches to tensors"):
        analysis.export_onnx(path)


def test_a_model_that_fixes_its_batch_size_says_so(path):
    analysis = qwidget.analyze(zoo.Wired(lambda m, x: m.a(x.view(4, 6)), a=nn.Linear(6, 6)), zoo.rows())
    with pytest.warns(UserWarning, match=r"only these shapes: x \(4, 6\)"):
        analysis.export_onnx(path)
    assert_simulated(analysis, path, zoo.rows())


@pytest.mark.parametrize(
    ("forward", "named"),
    [
        (lambda m, x: torch.digamma(m.a(x).abs() + 1), r"digamma \(digamma\)"),
        (lambda m, x: m.a(x) if x.sum() > 0 else -m.a(x), "bool in the model, on the result of gt"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name_and_the_old_file_stays(forward, named, path):
    path.write_text("old")
    analysis = qwidget.analyze(zoo.Wired(forward, a=nn.Linear(6, 6)), zoo.rows())
    with pytest.raises(qwidget.QwidgetError, match=named):
        analysis.export_onnx(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
    assert analysis.error().SQNR["0"] > 10


def test_a_faulty_converter_is_caught_and_shown(mixed, path, monkeypatch):
    _, _, analysis = mixed
    weight = Writer.weight

    def faulty(self, layer, *rest):
        return weight(self, layer._replace(weight=layer.weight * (0.8 if len(layer.weight) == 40 else 1)), *rest)

    monkeypatch.setattr(Writer, "weight", faulty)
    with pytest.raises(qwidget.QwidgetError, match="the output of head differs"):
        analysis.export_onnx(path)
    assert not path.exists()
    steps = analysis.compare_per_layer(deployed=True).set_index("op_name").same_in_qatbc_qdiff
    assert steps["head"] > 5
    assert steps.drop("head").max() <= 1


def test_deployed_columns(mixed):
    _, _, analysis = mixed
    analysis.set_dtype("token", "fp32")
    table = analysis.compare_per_layer(deployed=True).set_index("op_name")
    assert (table.same_in_qatbc_qdiff.drop("token") <= 1).all()
    assert (table.same_in_intbc_qdiff[["conv", "project", "add", "max_pool2d", "head"]] <= 1).all()
    assert table.same_in_intbc_qdiff[["input.image", "token"]].isna().all()
    assert list(analysis.compare_per_layer("head", batch="worst", deployed=True).op_name) == ["head"]
    assert analysis.compare_per_layer().same_in_qatbc_qdiff.isna().all()


def test_bad_paths_and_a_missing_extra(mixed, path, monkeypatch):
    _, _, analysis = mixed
    for bad, words in ((path / "no" / "folder", "Could not write"), (None, "name of the file")):
        with pytest.raises(qwidget.QwidgetError, match=words):
            analysis.export_onnx(bad)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for call in (lambda: analysis.export_onnx(path), lambda: analysis.compare_per_layer(deployed=True)):
        with pytest.raises(qwidget.QwidgetError, match=r"pip install 'qwidget\[onnx\]'"):
            call()


def test_the_sample_of_format_1_still_names_its_recipe(request):
    path = request.config.rootpath / SAMPLE
    properties = {each.key: each.value for each in onnx.load(path).metadata_props}
    assert properties["qwidget.format"] == "1"
    assert [edit.dtype for edit in qwidget.Recipe.from_json(properties["qwidget.recipe"]).edits] == ["qint16"]
    assert run(path, input=torch.ones(3, 4))["0"].shape == (3, 2)
