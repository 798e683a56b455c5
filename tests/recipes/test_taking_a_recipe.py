import pytest

import qwidget
from qwidget import QwidgetError, Recipe
from qwidget.demos.planted import demo_model_and_data


def analysed(**options):
    model, data, calibration = demo_model_and_data()
    return qwidget.analyze(model, data[:1], calibration=calibration[:1], **options)


def test_a_recipe_replaces_every_edit_as_one_step():
    other, analysis = analysed(), analysed()
    other.set_dtype("class_head.*", "qint16")
    other.configure("block.conv1", rounding="gptq")
    analysis.set_dtype("stem.0", "qint4")
    before = analysis.recipe

    analysis.recipe = Recipe.from_json(other.recipe.to_json())
    assert analysis.recipe == other.recipe
    assert analysis.error().equals(other.error())
    analysis.undo()
    assert analysis.recipe == before


def test_another_observer_gives_that_recipes_numbers():
    other, analysis = analysed(observer=("percentile", 99)), analysed()
    other.configure("box_head.mul", range=(-20, 20))
    other.configure("class_head.out", dynamic="token")
    analysis.recipe = other.recipe
    assert analysis.error().equals(other.error())


def test_a_recipe_that_does_not_fit_changes_nothing():
    analysis = analysed()
    analysis.set_dtype("stem.0", "qint16")
    before = analysis.recipe
    for recipe, words in [
        ("recipe.json", "Recipe.load"),
        (Recipe("w4a16"), "w4a16"),
        (Recipe(expand="attention"), "expand"),
        (Recipe.from_json(before.to_json().replace("stem.0", "nowhere")), "lacks"),
    ]:
        with pytest.raises(QwidgetError, match=words):
            analysis.recipe = recipe
    assert analysis.recipe == before
