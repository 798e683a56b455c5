"""A float ONNX file as the model."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader
from torch import nn

import qwidget
from qwidget import QwidgetError, cli
from qwidget.model.onnx.ops import TABLE
from qwidget.recipes.setting import FLOAT
from qwidget.study.remote import shipment
from tests.model.onnx import graphs
from tests.model.onnx.graphs import Builder, run


@pytest.fixture
def saved(tmp_path):
    model, feeds = graphs.convnet()
    (folder := tmp_path / "model").mkdir()
    onnx.save(model, folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=100)
    return folder / "net.onnx", feeds


def test_it_is_analysed_like_the_torch_model_that_it_was_exported_from():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)).eval()
    net[1].running_var.uniform_(0.5, 2)
    conv, norm, _, _, head = ({name: x.numpy() for name, x in each.state_dict().items()} for each in net)
    b = Builder(11, named=False)
    weight = b.Constant(value=numpy_helper.from_array(conv["weight"]))
    x = b.Conv(b.input("x", (4, 3, 6, 6)), weight, conv["bias"])
    x = b.Relu(b.BatchNormalization(x, *list(norm.values())[:4]))
    model = b.model(b.Gemm(b.Flatten(x), head["weight"].T, head["bias"]))
    ours, theirs = (qwidget.analyze(each, b.feeds["x"], backend="pytorch") for each in (model, net))
    assert list(ours.sites().op_name) == ["input.x", "Conv_1:0", "Conv_1:0", "Gemm_5:0", "Gemm_5:0"]
    assert list(ours.sites().op_type) == list(theirs.sites().op_type)
    assert ours.cost().equals(theirs.cost())
    for method in ("exact", "estimate"):
        cells = (each.sensitivity(method=method).current_SQNR.to_numpy() for each in (ours, theirs))
        np.testing.assert_allclose(*cells, atol=0.05)


def test_paths_give_modules_and_external_data_is_read(saved):
    analysis = qwidget.analyze(*saved)
    layers = analysis.compare_per_layer().set_index("op_name")
    assert layers.mod_name["/body/body.1/Conv"] == "body.1"
    for prefix in ("body", "/body/"):
        assert set(analysis.sensitivity(prefixes=prefix).op_name) == {"/body/body.0/Conv", "/body/body.1/Conv"}
    assert set(analysis.sensitivity(types="Gemm").op_name) == {"/head/Gemm"}
    assert list(analysis.error().index) == ["/head/Gemm:0"]
    assert analysis.summary().startswith("net.onnx")


def test_shapes_are_worked_out_apart_from_the_ops_for_batches_of_any_size():
    model, feeds = graphs.transformer()
    batches = [feeds, {"ids": feeds["ids"][:2, :5].astype(np.int32), "label": 3}]
    analysis = qwidget.analyze(model, batches, backend="onnxruntime_dynamic")
    weights = analysis.sites().query("fake_stub_type == 'weight'")
    assert list(weights.op_name) == ["query", "key", "value", "out", "up", "down"]
    assert "Fallback" not in analysis.summary()
    analysis.set_dtype("*", "fp32")
    (ours,) = analysis.quantized_model()(**feeds).values()
    np.testing.assert_allclose(ours, run(model, feeds)[0], atol=1e-4)


def branching():
    b, branches = Builder(), {}
    x = b.input("x", (4, 8))
    for name in ("then", "else"):
        weight = numpy_helper.from_array(b.weight(8, 8), f"{name}_weight")
        node = helper.make_node("MatMul", [x, weight.name], [f"{name}_y"], name)
        output = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
        branches[f"{name}_branch"] = helper.make_graph([node], name, [], [output], [weight])
    return b.model(b.If(b.input("flag", np.array(True)), **branches)), b.feeds


def test_both_branches_of_an_if_get_sites():
    model, feeds = branching()
    analysis = qwidget.analyze(model, [feeds, feeds | {"flag": False}])
    assert set(analysis.sensitivity().query("fake_stub_type == 'weight'").op_name) == {"then", "else"}
    assert 30 < analysis.error().SQNR.item() < 50


def test_an_lstm_has_a_site_for_each_matrix():
    analysis = qwidget.analyze(*graphs.recurrent(), backend="weight_only")
    assert (analysis.sites().op_type == "lstm").sum() == 4
    estimated, exact = (analysis.sensitivity(method=each).current_SQNR.sort_values() for each in ("estimate", "exact"))
    np.testing.assert_allclose(estimated, exact, atol=3)


def with_a_foreign_node():
    b = Builder()
    x = b.MatMul(b.input("x", (4, 8)), b.weight(8, 8), name="before")
    return b.model(b.MatMul(b.Shrink(x, lambd=0.1, name="<b>odd</b>"), b.weight(8, 8), name="after")), b.feeds


def test_an_op_that_the_table_lacks_runs_in_onnx_runtime_and_stays_float(tmp_path):
    analysis = qwidget.analyze(*with_a_foreign_node())
    (gap,) = analysis.coverage().itertuples()
    assert (gap.op_name, "Shrink" in gap.reason) == ("<b>odd</b>", True)
    assert gap.op_name not in set(analysis.sites().op_name)
    assert np.isfinite(analysis.sensitivity(method="auto").current_SQNR).all()
    analysis.to_html(tmp_path / "report.html")
    assert "<b>odd" not in (tmp_path / "report.html").read_text()


def test_what_a_worker_is_sent_computes_the_same(tmp_path):
    analysis = qwidget.analyze(*with_a_foreign_node())
    with (tmp_path / "shipment").open("wb") as file:
        shipment.pack(analysis._study, file)
    here, there = analysis._study, shipment.unpack(str(tmp_path / "shipment"))
    assert torch.equal(*(each.tensors(0, FLOAT)[here.layout.ops[-1].result] for each in (here, there)))


def test_a_layer_is_rescaled_and_corrected_through_the_add_of_its_bias(tmp_path):
    model, feeds = graphs.transformer()
    analysis = qwidget.analyze(model, feeds, backend="onnxruntime_dynamic")
    before = analysis.error().SQNR.item()
    analysis.configure(["down", "out"], rescale=0.5, correct_bias=True)
    analysis.export_onnx(tmp_path / "repaired.onnx")
    assert before != analysis.error().SQNR.item()
    assert graphs.sqnr(model, tmp_path / "repaired.onnx", feeds) == pytest.approx(analysis.error().SQNR.item(), abs=0.2)


def test_a_node_that_we_compute_otherwise_is_handed_to_onnx_runtime(monkeypatch):
    monkeypatch.setitem(TABLE, "Sigmoid", TABLE["Tanh"])
    model, feeds = graphs.convnet()
    analysis = qwidget.analyze(model, feeds)
    assert analysis.coverage().reason.str.contains("Sigmoid").sum() == 1
    analysis.set_dtype("*", "fp32")
    np.testing.assert_allclose(*analysis.quantized_model()(**feeds).values(), run(model, feeds)[0], atol=1e-5)


def test_a_saved_analysis_resumes_with_the_same_file_only(saved, tmp_path):
    path, feeds = saved
    analysis = qwidget.analyze(path, feeds)
    ranking = analysis.sensitivity()
    analysis.save(file := tmp_path / "saved.qwidget")
    assert qwidget.load(file, str(path), feeds).sensitivity().equals(ranking)
    data = path.with_name("net.data")
    data.write_bytes(bytes(8) + data.read_bytes()[8:])
    with pytest.raises(QwidgetError, match="other weights"):
        qwidget.load(file, path, feeds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"images": x}, r"no input 'image' in batch 0, though it has 'images'.*float32 \[batch, 3, 12, 12\]"),
        (lambda x: x.astype(np.uint8), "'image' of batch 0 has the dtype uint8"),
        (lambda x: x[0], r"has the shape \[3, 12, 12\]"),
        (lambda x: x[..., :5], r"has the shape \[8, 3, 12, 5\]"),
        (lambda x: {"image": "cat.png"}, "no array of numbers"),
    ],
)
def test_a_wrong_input_is_named(change, message):
    model, feeds = graphs.convnet()
    with pytest.raises(QwidgetError, match=message):
        qwidget.analyze(model, change(feeds["image"]))


def test_a_damaged_or_missing_file_is_named(saved):
    path, feeds = saved
    whole, data = path.read_bytes(), path.with_name("net.data")

    def refused(model, message):
        with pytest.raises(QwidgetError, match=message):
            qwidget.analyze(model, feeds)

    refused(path.with_name("absent.onnx"), "Could not read")
    refused(onnx.load(path, load_external_data=False), "Pass the model's path")
    data.write_bytes(data.read_bytes()[:-8])
    refused(path, "'net.data' is too short")
    data.unlink()
    refused(path, "'net.data', which is missing")
    for content, message in (
        (whole[:-99], "damaged"),
        (b"", "damaged"),
        (b"version https://git-lfs.x\n", "LFS pointer"),
    ):
        path.write_bytes(content)
        refused(path, message)
    model = graphs.convnet()[0]
    model.graph.initializer[0].raw_data = b"1234"
    refused(model, "do not fit its shape")
    del model.graph.node[1]
    refused(model, "no node makes")


def test_external_data_is_only_read_from_the_models_own_folder(saved, tmp_path):
    path, feeds = saved
    outside = path.with_name("net.data").rename(tmp_path / "net.data")
    path.with_name("link.data").symlink_to(outside)
    for location in ("../net.data", str(outside), "link.data"):
        model = onnx.load(path, load_external_data=False)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        with pytest.raises(QwidgetError, match="outside its own folder"):
            qwidget.analyze(path, feeds)
    path.symlink_to(path.rename(tmp_path / "blob"))  # as in Hugging Face's cache
    assert len(qwidget.analyze(path, feeds).sites())


def test_the_command_line_takes_npz_feeds_and_never_unpickles(saved, tmp_path, capsys):
    path, feeds = saved
    (folder := tmp_path / "feeds").mkdir()
    for index in range(2):
        np.savez(folder / f"{index}.npz", image=feeds["image"][index::2])
    report = ["report", str(path), "-o", str(tmp_path / "report.html")]
    assert cli.main([*report, "--data", str(folder), "--calibration", str(folder / "0.npz")]) == cli.OK
    assert "2 batches, 8 samples" in capsys.readouterr().out
    np.savez(folder / "1.npz", image=np.array([{}]))
    (tmp_path / "text.npz").write_text("no archive")
    for more, message in (
        (["--data", str(folder)], "never unpickled"),
        (["--data", str(tmp_path / "text.npz")], "no sound .npz"),
        ([], "needs --data"),
        (["--data", str(folder), "--save", str(path)], "would be overwritten"),
    ):
        assert cli.main([*report, *more]) == cli.REFUSED
        assert message in capsys.readouterr().err


def test_the_runtimes_own_data_reader_gives_batches():
    model, feeds = graphs.convnet()

    class Reader(CalibrationDataReader):
        batches = iter([feeds, feeds])

        def get_next(self):
            return next(self.batches, None)

    assert qwidget.analyze(model, Reader()).error().equals(qwidget.analyze(model, [feeds, feeds]).error())


def test_an_export_does_not_replace_the_float_file(tmp_path):
    model, feeds = graphs.convnet()
    onnx.save(model, path := tmp_path / "float.onnx")
    with pytest.raises(QwidgetError, match="the float model itself"):
        qwidget.analyze(path, feeds).export_onnx(path)
    assert onnx.load(path) == model
