"""An ONNX file does what was predicted under the runtime's default options, or it is not written."""

import dataclasses
import resource
import shutil

import onnx
import pytest
import torch
from torch import nn

import qwidget
from qwidget.export.onnx import external
from qwidget.export.onnx.capture import capture
from qwidget.export.onnx.writing import described
from tests import zoo
from tests.export.running import export_and_listen, kernels, quiet_openvino, run, sqnr, stored

pytestmark = pytest.mark.filterwarnings("error:qwidget")


@pytest.fixture(scope="module")
def shared():
    """The largest codes on both sides of the first product, which saturate without VNNI."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 24)), torch.rand(4, 8, 64)
    nn.init.uniform_(model[0].weight, 0.9, 1)
    return model, x, qwidget.analyze(model, x)


@pytest.fixture
def layers(shared):
    shared[2].reset()
    return shared


def assert_predicted(model, x, analysis, path, **options):
    assert sqnr(model(x), run(path, input=x, **options)["0"]) == pytest.approx(analysis.error().SQNR["0"], abs=1)


def test_8_bit_weights_are_unsigned_so_that_no_cpu_saturates(layers, path):
    analysis = layers[2]
    analysis.set_dtype("1", "qint7", "weight")
    analysis.export_onnx(path)
    assert_predicted(*layers, path)
    assert kernels(path)["QLinearMatMul"] + kernels(path)["MatMulIntegerToFloat"] == 2
    unsigned, narrow = (onnx.numpy_helper.to_array(stored(path, f"{name}/weight/codes")) for name in "01")
    said = export_and_listen(analysis, path, signed_weights=True)
    signed = onnx.numpy_helper.to_array(stored(path, "0/weight/codes"))
    assert (unsigned.dtype.name, narrow.dtype.name, signed.dtype.name) == ("uint8", "int8", "int8")
    assert (unsigned.astype(int) - 128 == signed).all()
    assert_predicted(*layers, path, precise=True)
    assert ("saturate" in said) == (sqnr(layers[0](layers[1]), run(path, input=layers[1])["0"]) < 20)
    with pytest.raises(qwidget.QwidgetError, match="signed_weights is True or False"):
        analysis.benchmark(signed_weights="no")


@pytest.mark.parametrize("choices", [{"dtype": "qint8"}, {"dtype": "qint4", "group_size": 32}])
def test_weights_alone_leave_the_activations_unrounded(layers, path, choices):
    _, x, analysis = layers
    analysis.set_dtype("*", "fp32")
    analysis.configure("*", stub="weight", **choices)
    analysis.export_onnx(path)
    assert sqnr(analysis.quantized_model()(x), run(path, input=x)["0"]) > 90


def test_an_op_whose_integer_kernel_overflows_runs_in_float_and_the_columns_show_why(path):
    model, x = nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 2)), torch.rand(16, 64)
    with torch.no_grad():
        model[1].weight[0], model[1].bias[0] = 1e-12, 500  # a bias beyond int32
    analysis = qwidget.analyze(model, x)
    with pytest.warns(UserWarning, match="runs 1 in float"):
        analysis.export_onnx(path)
    assert_predicted(model, x, analysis, path)
    assert kernels(path)["QGemm"] == 1
    table = analysis.compare_per_layer(deployed=True).set_index("op_name")
    assert table.same_in_qatbc_qdiff.max() <= 1
    assert table.same_in_intbc_qdiff["0"] <= 1 < 50 < table.same_in_intbc_qdiff["1"]


def test_a_file_refuses_the_sizes_for_which_it_holds_the_wrong_branch(path):
    def forward(m, x):
        assert x.shape[1] < 50  # neither this test nor the next decides a value
        y = x.neg().neg() if len(x) == 2 else x
        return y * (2 if len(x) > 20 or len(x) == 1 or x.shape[1] % 3 else 3)

    analysis = qwidget.analyze(zoo.Wired(forward), [torch.rand(4, 6), torch.rand(4, 9)])
    analysis.set_dtype("*", "fp32")
    said = export_and_listen(analysis, path)
    assert "axis 0 of x is at most 20" in said
    assert "axis 1 of x % 3 is 0" in said
    onnx.checker.check_model(path, full_check=True)
    for shape in ((20, 3), (2, 51)):
        assert torch.equal(run(path, x=torch.ones(shape))["0"], torch.full(shape, 3.0))
    for shape in ((21, 3), (1, 3), (4, 7)):
        with pytest.raises(Exception, match="This file holds only where"):
            run(path, x=torch.ones(shape))


@pytest.mark.parametrize("parts", [lambda x: x.split(16), lambda x: [x] * -(len(x) // -16)])
def test_a_file_refuses_the_sizes_that_give_another_number_of_steps(path, parts):
    model = zoo.Wired(lambda m, x: sum(each.mean(0) for each in parts(x)))
    analysis = qwidget.analyze(model, zoo.rows(4))
    analysis.set_dtype("*", "fp32")
    with pytest.warns(UserWarning, match="runs only where"):
        analysis.export_onnx(path)
    torch.testing.assert_close(run(path, x=torch.ones(16, 6))["0"], torch.ones(6))
    with pytest.raises(Exception, match="This file holds only where"):
        run(path, x=zoo.rows(17))


def test_a_file_refuses_the_size_at_which_a_squeeze_changes_the_answer(path):
    analysis = qwidget.analyze(zoo.Wired(lambda m, x: x.neg().squeeze().sum(0).neg()), zoo.rows(4))
    analysis.set_dtype("*", "fp32")
    assert "takes only these shapes" in export_and_listen(analysis, path)
    assert torch.equal(run(path, x=torch.ones(4, 6))["0"], torch.full((6,), 4.0))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(path, x=torch.ones(1, 6))


def test_a_model_with_state_is_refused(path):
    def forward(m, x):
        m.state = m.a(x + m.state)
        return m.state

    analysis = qwidget.analyze(zoo.Wired(forward, a=nn.Linear(6, 6), state=torch.zeros(4, 6)), [zoo.rows()] * 2)
    for call in (lambda: analysis.export_onnx(path), analysis.benchmark):
        with pytest.raises(qwidget.QwidgetError, match="keeps state"):
            call()
    assert not path.exists()


def test_a_recipe_that_makes_the_answer_infinite_is_refused_for_that(path):
    x = torch.cat([torch.full((1, 6), 1e4), torch.rand(7, 6) + 0.1])
    with pytest.raises(qwidget.QwidgetError, match="output '0' is mostly infinite or NaN"):
        qwidget.analyze(zoo.Wired(lambda m, x: x.rsqrt()), x).export_onnx(path)


class Timed(nn.Module):
    def forward(self, x, step, note=""):
        return (x * step).sin()


def test_a_python_value_that_varies_and_matters_is_refused_by_name(path):
    def batches(*steps):
        return [{"x": torch.rand(4, 6), "step": step, "note": "same"} for step in steps]

    for data, calibration in ((batches(3, 3, 3, 2.5), None), (batches(3), batches(3, 4))):
        with pytest.raises(qwidget.QwidgetError, match="depends on step, which differs"):
            qwidget.analyze(Timed(), data, calibration=calibration).export_onnx(path)
    assert not path.exists()
    data = [{"x": torch.rand(size, 6), "step": 3, "note": f"of {size}"} for size in (4, 5)]
    with pytest.warns(UserWarning, match="holds step=3 as a constant"):
        qwidget.analyze(Timed(), data).export_onnx(path)


@pytest.fixture
def large(layers, monkeypatch):
    monkeypatch.setattr(external, "LARGEST_FILE", 2000)
    return layers


def test_a_large_model_leaves_with_external_data_and_is_benchmarked(large, path, tmp_path_factory):
    analysis = large[2]
    analysis.export_onnx(path)
    found = analysis.benchmark()
    files = sorted(path.parent.iterdir())
    assert [each.name for each in files] == ["model.onnx", "model.onnx.data"]
    assert found.quantized_bytes == pytest.approx(sum(each.stat().st_size for each in files), abs=50)
    assert pytest.approx(found.predicted_SQNR, abs=1) == found.SQNR
    assert found.integer_share == 1
    assert_predicted(*large, shutil.copytree(path.parent, tmp_path_factory.mktemp("moved") / "all") / path.name)
    quiet_openvino()
    assert analysis.benchmark("openvino").float_bytes == found.float_bytes > 4 * 64 * 88


def test_a_pair_of_files_is_replaced_whole_or_not_at_all(large, path, monkeypatch):
    analysis, data = large[2], path.with_name("model.onnx.data")
    data.write_text("another's")
    with pytest.raises(qwidget.QwidgetError, match="belongs to something else"):
        analysis.export_onnx(path)
    data.unlink()
    analysis.export_onnx(path)
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    analysis.set_dtype("0", "fp32", "weight")
    rename = type(path).replace

    def failing(source, target):
        if target == path:
            raise OSError(28, "No space left on device")
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(type(path), "replace", failing)
        with pytest.raises(qwidget.QwidgetError, match="No space left"):
            analysis.export_onnx(path)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before
    analysis.export_onnx(path)
    assert set(path.parent.iterdir()) == before.keys()
    assert_predicted(*large, path)


def test_weights_that_were_set_aside_return_to_a_file_that_can_hold_them(layers, path, monkeypatch):
    monkeypatch.setattr(external, "_LARGEST_IN_MEMORY", 0)
    layers[2].export_onnx(path)
    assert list(path.parent.iterdir()) == [path]
    assert_predicted(*layers, path)


def test_a_disk_fault_is_named(layers, path):
    layers[2].export_onnx(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))  # Python ignores the signal, so writes just fail
    try:
        with pytest.raises(qwidget.QwidgetError, match="temporary file to the disk"):
            layers[2].benchmark()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class OnAnAccelerator(torch.Tensor):
    """It claims another device, and all that can be done with it is a copy to the CPU."""

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten._to_copy.default
        assert kwargs["device"].type == "cpu"
        return args[0].on_cpu.to(kwargs["dtype"])

    __torch_function__ = torch._C._disabled_torch_function_impl


def test_the_graph_is_captured_from_copies_on_the_cpu():
    def forward(m, x):
        return m.a(x.to(m.where) + torch.ones(6, device=m.where)) * m.gain + torch.arange(6, device=m.gain.device)

    model = zoo.Wired(forward, a=nn.Linear(6, 6), gain=nn.Buffer(torch.rand(6)), where="cpu")
    analysis = qwidget.analyze(model, zoo.rows())
    simulator = analysis._study.simulator
    deployment, float_model, batch = (
        described(simulator, analysis._plan),
        simulator.float_model,
        simulator.examples[0].batch,
    )
    for key, held in float_model.constants.items():
        float_model.constants[key] = dataclasses.replace(held, values=OnAnAccelerator(held.values))
    batch.tensors[0], model.where, float_model.device = OnAnAccelerator(batch.tensors[0]), "meta", torch.device("meta")
    float_model.state = type(float_model.state)(float_model.modules)
    assert {site.port for site in simulator.layout.sites} <= set(capture(simulator, deployment, []).ports)
