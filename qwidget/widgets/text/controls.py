"""Advice, notes, tuning and exports word their hints for Python. On the screen, the same hints name the controls."""

import re

# Tried in this order, so a sentence comes before a word in it.
_CONTROLS = {
    r"prefixes or skip_prefixes keeps": "the filters keep",
    r"raise it with set_dtype": "raise it in its row",
    r"allow a wider format in dtypes": "allow a wider one under May use",
    r", with that op in skip_prefixes to keep its edit": "",
    r"Call advice\(\) again": "Press Re-run",
    r"\badvice\(\)": "Advice",
    r"\brepair\(\)": "Repair",
    r"\btune\(\)": "Tune",
    r"See summary\(\)": "See the notes above",
    r" that coverage\(\) lists": "",
    r"Pass calibration=, or": "Analyse with separate calibration data, or",
    r"Pass calibration= (?=to see|for a fair)": "Analyse with separate calibration data ",
    r'Analyse it with backend="(\w+)"': r"Analyse it under the \1 backend",
    r"\bexport_pretrained\b": "the checkpoint format",
    r"\bexport_onnx\b": "the ONNX format",
    r"portable=True writes": "“ONNX for an NPU” writes",
    r"\bper_channel=True": "Per channel ticked",
    r"\bper_channel=False": "Per channel unticked",
    r"\bdynamic=False": "Dynamic: no",
    r"\bdynamic='(\w+)'": r"Dynamic: \1",
    r"\bgroup_size=False": "Groups: none",
    r"\bgroup_size=(?=\d)": "Groups: ",
    r"choose a group_size that divides": "choose Groups that divide",
    r"\bobserver='(\w+)'": r"Observer: \1",
    r"such as given=False": "such as Anew",
}


def naming_controls(text: str) -> str:
    """A hint that no control can follow, such as to pass `forward=`, stays as it is."""
    for python, control in _CONTROLS.items():
        text = re.sub(python, control, text)
    return text
