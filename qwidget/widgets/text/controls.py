"""Advice, notes and tuning word their hints for Python. On the screen, the same hints name the controls."""

_CONTROLS = {
    "prefixes or skip_prefixes keeps": "the filters keep",
    "raise it with set_dtype": "raise it in its row",
    "allow a wider format in dtypes": "allow a wider one under May use",
    ", with that op in skip_prefixes to keep its edit": "",
    "Call advice() again": "Press Re-run",
    "advice()": "Advice",
    "repair()": "Repair",
    "tune()": "Tune",
    "See summary()": "See the notes above",
}


def naming_controls(text: str) -> str:
    """A hint that no control can follow, such as another argument for `analyze`, stays as it is."""
    for python, control in _CONTROLS.items():
        text = text.replace(python, control)
    return text
