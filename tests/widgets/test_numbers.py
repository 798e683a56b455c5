import json
from pathlib import Path

import pytest

from qwidget.widgets.text.numbers import number_text

CASES = json.loads((Path(__file__).parents[2] / "js/test/numbers.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(("value", "format", "signed", "text"), CASES)
def test_python_writes_a_number_as_the_page_does(value, format, signed, text):
    assert number_text(float(value), format, signed=signed) == text
