import contextlib
import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qwidget
from qwidget import Backend, QwidgetError, Recipe
from tests.sites import prepared_models

SAMPLE = Path(__file__).parents[1] / "samples" / "recipe-v1.json"
ODD = ["q\"); raise SystemExit('x", "a[0]*", "line\nbreak\u2028\\", "层 é"]


class Awkward(nn.Module):
    """Odd names, tied weights, and an op with several sites of one kind."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.odd = nn.ModuleDict({name: nn.Linear(4, 4) for name in ODD})
        self.odd[ODD[1]].weight = self.odd[ODD[0]].weight

    def forward(self, x):
        x, (state, _) = self.lstm(x)
        for layer in self.odd.values():
            x = layer(x)
        return x + state[0, :, None]


@pytest.fixture(scope="module")
def float_model():
    torch.manual_seed(0)
    return Awkward(), torch.randn(3, 5, 4)


@pytest.fixture(scope="module")
def twins(float_model):
    return qwidget.analyze(*float_model), qwidget.analyze(*float_model)


CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "dtype": st.sampled_from(["int4", "int8", "uint8", "INT16", "fp8", "fp16", "fp32"]),
        "per_channel": st.booleans(),
        "symmetric": st.booleans(),
        "min_scale": st.just(1e-3),
    },
)
RANGES = st.sampled_from(
    [{}, {}, {"range": (-0.3, 1 / 3)}, {"scale": 0.01}, {"observer": "mse"}, {"observer": ("percentile", 99)}]
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 13), CHANGES, RANGES), max_size=8))
def test_json_and_python_reproduce_any_edits(twins, steps):
    analysis, other = twins
    analysis.reset(), other.reset()
    sites = analysis.sites()
    for row, changes, choice in steps:
        with contextlib.suppress(QwidgetError):  # such as a scale for fp16
            analysis.configure(sites.op_name[row], stub=sites.fake_stub_type[row], **changes, **choice)
    recipe = analysis.recipe
    assert Recipe.from_json(recipe.to_json()) == recipe
    assert hash(Recipe.from_json(recipe.to_json())) == hash(recipe)
    exec(recipe.to_python(), {"analysis": other})
    assert other.recipe == recipe
    assert other._plan.setting.key == analysis._plan.setting.key


def test_a_name_and_a_stub_edit_one_site(float_model):
    analysis = qwidget.analyze(*float_model)
    analysis.set_dtype("lstm", "qint16", stub="output")
    outputs = analysis.sites().query("op_type == 'lstm' and fake_stub_type == 'output'")
    assert dict(zip(outputs.op_name, outputs.dtype, strict=True)) == {"lstm": "qint16", "lstm.1": "qint8"}


def test_a_recipe_gives_the_same_error_in_a_new_analysis(float_model, tmp_path):
    backend = Backend("my\nnpu", activations="quint8", symmetric=False, fixed={"add": (0.02, 128)})
    analysis = qwidget.analyze(*float_model, backend=backend, observer=("percentile", 99.5))
    analysis.set_dtype([f"odd.{name}" for name in ODD], "qint4")
    analysis.recipe.save(tmp_path / "recipe.json")
    again = qwidget.analyze(*float_model, recipe=Recipe.load(tmp_path / "recipe.json"))
    assert again.error().equals(analysis.error())

    code = analysis.recipe.to_python().removeprefix("# ")
    names = {"qwidget": qwidget, "model": float_model[0], "data": float_model[1]}
    exec(code, names)
    assert names["analysis"].recipe == analysis.recipe


def test_the_sample_of_version_1_reads_and_applies():
    recipe = Recipe.load(SAMPLE)
    assert (recipe.backend.name, recipe.observer) == ("symmetric", ("percentile", 99.9))
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    sites = qwidget.analyze(model, torch.ones(2, 4), recipe=recipe).sites()
    assert list(sites.dtype) == ["qint8", "qint4", "qint16", "qint8", "fp16"]
    assert sites.scale[0] == pytest.approx(4 / 127.5)
    assert sites.scale[2] == pytest.approx(0.02 * 127.5 / 32767.5)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("qint16", "INT16").replace("weight", " Weight").replace('"op"', '"Op"').encode(),
        lambda text: text.replace("linear", "Linear ").replace('"version": 1', '"version": 1.0').encode(),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    ],
)
def test_how_an_editor_saves_it_changes_nothing(resave, tmp_path):
    (tmp_path / "recipe.json").write_bytes(resave(SAMPLE.read_text()))
    assert Recipe.load(tmp_path / "recipe.json") == Recipe.load(SAMPLE)
    assert Recipe.from_json("\ufeff" + SAMPLE.read_text()) == Recipe.load(SAMPLE)
    written = Recipe.load(tmp_path / "recipe.json").to_json().replace('  "stacked_experts": true,\n', "")
    assert written == SAMPLE.read_text().replace('"version": 1', '"version": 3')


def with_second_edit(entry):
    first = {"op": "stem", "stub": "output", "dtype": "int16"}
    return json.dumps({"format": "qwidget-recipe", "version": 1, "edits": [first, entry]})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dtype": "int17"}, "int17"),
        ({"dtpye": "int16"}, "dtpye"),
        ({"stub": "bias", "dtype": "int16"}, "bias"),
        ({"stub": None, "dtype": "int16"}, "output, weight, input"),
        ({}, "changes nothing"),
        ({"range": [3, -3]}, "low below high"),
        ({"range": [1, 2, 3]}, "low below high"),
        ({"range": "wide"}, "finite numbers"),
        ({"scale": 0}, "positive"),
        ({"scale": "0,5"}, "finite numbers"),
        ({"scale": float("nan")}, "finite numbers"),
        ({"scale": 10**400}, "finite numbers"),
        ({"scale": 0.1, "range": 3}, "give one of them"),
        ({"scale_dtype": "int16"}, "only goes with"),
        ({"observer": ["percentile", 0.999]}, "above 50"),
        ({"observer": ["percentile", 10**400]}, "above 50"),
        ({"per_channel": "yes"}, "true or false"),
    ],
)
def test_a_mistake_names_its_entry(fields, words):
    with pytest.raises(QwidgetError, match=rf"Edit 2 \('fc'\).*{words}"):
        Recipe.from_json(with_second_edit({"op": "fc", "stub": "output", **fields}))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (with_second_edit("fc"), "Edit 2 must look like"),
        (with_second_edit({"op": "fc", "dtype": "int16"}), "Edit 2 ('fc'): It needs"),
        (with_second_edit({"op": 0, "stub": "output", "dtype": "int16"}), "Edit 2 (0)"),
        (with_second_edit({"op": "stem", "stub": "OUTPUT", "range": 2}), "Edits 1 and 2"),
        (SAMPLE.read_text().replace('"qint4"', '"qint4", "dtype": "fp32"'), "twice in the edit of '0'"),
        (SAMPLE.read_text().replace('"qint4"', "qint4"), "line 9"),
        (SAMPLE.read_text()[:200], "cut short"),
        (SAMPLE.read_text().replace('"version": 1', '"version": 4'), "Upgrade qwidget"),
        (SAMPLE.read_text().replace('"version": 1', '"version": "one"'), "whole number"),
        (SAMPLE.read_text().replace('"symmetric"', '"symetric"', 1), "Unknown backend 'symetric'"),
        (SAMPLE.read_text().replace('"symmetric"', '{"activation": "int8"}', 1), "backend field 'activation'"),
        (SAMPLE.read_text().replace('"edits"', '"edit"'), "Unknown recipe key 'edit'"),
        (b"", "is empty"),
        ("recipe.json", "Recipe.load(path)"),
        (Path("recipe"), "Recipe.load(path)"),
        ('{"name": "a package"}', "not a qwidget recipe"),
        ("[" * 100_000, "not readable JSON"),
        ('{"é": 1}'.encode("cp1252"), "UTF-8"),
    ],
    ids=lambda value: repr(value)[-20:],
)
def test_a_broken_file_is_refused_with_its_cause(text, words):
    with pytest.raises(QwidgetError, match=re.escape(words)):
        Recipe.from_json(text)


def test_loading_names_the_file_and_has_a_limit(tmp_path):
    with pytest.raises(QwidgetError, match=r"absent\.json"):
        Recipe.load(tmp_path / "absent.json")
    with pytest.raises(QwidgetError, match="saved analysis"):
        Recipe.load(SAMPLE.with_name("analysis-v1.qwidget"))
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(17 << 20)
    with pytest.raises(QwidgetError, match="over 16 MiB"):
        Recipe.load(tmp_path / "huge.json")


def test_a_recipe_for_another_model_is_refused(float_model):
    recipe = Recipe.load(SAMPLE)
    with pytest.raises(QwidgetError, match=r"(?s)'0'.*another model"):
        qwidget.analyze(*float_model, recipe=recipe)
    same_names = nn.Sequential(nn.Conv1d(4, 8, 1), nn.ReLU(), nn.Conv1d(8, 2, 1))
    with pytest.raises(QwidgetError, match=r"as a linear, but here it is a conv1d.*another model"):
        qwidget.analyze(same_names, torch.ones(2, 4, 3), recipe=recipe)


@pytest.mark.filterwarnings("ignore")
def test_a_prepared_models_recipe_says_so_and_fits_no_float_model(tmp_path):
    model, plain, data = prepared_models.prepared("fx_qat"), prepared_models.float_net(), prepared_models.batches(1)
    analysis = qwidget.analyze(model, data)
    analysis.set_dtype("fc", "qint16")
    assert json.loads(analysis.recipe.to_json())["backend"] == "prepared"
    recipe = Recipe.from_json(analysis.recipe.to_json())
    assert qwidget.analyze(model, data, recipe=recipe).summary() == analysis.summary()
    names = {"qwidget": qwidget, "prepared_model": model, "data": data}
    exec(recipe.to_python().removeprefix("# "), names)
    analysis.save(tmp_path / "a")
    assert names["analysis"].recipe == qwidget.load(tmp_path / "a").recipe == recipe
    with pytest.raises(QwidgetError, match="made for a prepared model"):
        qwidget.analyze(plain, data, recipe=recipe)

    before_preparing = qwidget.analyze(plain, data, backend=Backend("prepared"))
    before_preparing.set_dtype("fc", "qint16")
    assert Recipe.from_json(before_preparing.recipe.to_json()) == before_preparing.recipe != recipe
    assert qwidget.analyze(model, data, recipe=before_preparing.recipe).recipe == recipe


def by_hand(**keys):
    return Recipe.from_json(json.dumps({"format": "qwidget-recipe", "version": 1, **keys}))


def test_a_backend_under_a_built_in_name_starts_from_that_one():
    backend = by_hand(backend={"name": "pytorch", "per_channel": False}).backend
    assert (backend.activations, backend.symmetric, backend.per_channel) == ("quint8", False, False)
    assert by_hand(backend={"name": "mine", "per_channel": False}).backend == Backend("mine", per_channel=False)
    for each in (backend, Backend("pytorch")):
        assert Recipe.from_json(Recipe(each).to_json()).backend == each
    assert '\n    "per_channel": false,\n' in Recipe(backend).to_json()


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([{"op": "block.*"}], "takes no globs"),
        ([{"op": "pool"}], "its sites are: none"),
        ([{"op": "gate", "stub": "weight"}], "its sites are: output"),
        ([{"op": "block.conv"}, {"op": "block.bn", "op_type": "batch_norm", "range": 2}], "are one op"),
    ],
)
def test_an_edit_by_hand_that_fits_no_site_is_told_why(edits, words):
    recipe = by_hand(edits=[{"stub": "output", "dtype": "int16", **edit} for edit in edits])
    with pytest.raises(QwidgetError, match=words):
        qwidget.analyze(prepared_models.float_net(), prepared_models.batches(1), recipe=recipe)


@pytest.mark.parametrize("passing", [{"range": 1.0}, {"scale": 0.01}])
def test_per_tensor_outlives_a_range_that_is_replaced(passing):
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(4, 3)), torch.ones(2, 4))
    for change in ({"per_channel": False}, passing, {"observer": "mse"}):
        analysis.configure("0", stub="weight", **change)
    assert isinstance(analysis.sites().query("fake_stub_type == 'weight'").scale.item(), float)


@pytest.mark.parametrize(
    ("stored", "given"),
    [("w4a16", "w4a16"), ({"name": "w4a16", "group_size": 4}, qwidget.Backend.preset("w4a16", group_size=4))],
)
def test_an_older_recipe_may_come_with_the_backend_that_it_was_made_under(stored, given):
    recipe = qwidget.Recipe.from_json(json.dumps({"format": "qwidget-recipe", "version": 2, "backend": stored}))
    analysis = qwidget.analyze(torch.nn.Linear(8, 8), torch.randn(2, 8), backend=given, recipe=recipe)
    assert not analysis.recipe.backend.joint_layers
