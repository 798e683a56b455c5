"""The user's words for tokens and classes. They are plain text, and are escaped like any other."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from qwidget.errors import QwidgetError
from qwidget.reports.sequences import UNKNOWN


class Words:
    def __init__(self, tokenizer: Any = None, class_names: Any = None) -> None:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        self._tokenizer = tokenizer if callable(getattr(tokenizer, "decode", None)) else None
        if isinstance(tokenizer, bytes) or self._tokenizer is None:
            self._tokens = _by_number(tokenizer, "tokenizer is an object with a decode method, or a list of the tokens")
        else:
            self._tokens = {}
        self._classes = _by_number(class_names, "class_names is a list of names, or a dict from numbers to names")
        self._is_whole = not isinstance(class_names, Mapping)

    @property
    def has_tokens(self) -> bool:
        return self._tokenizer is not None or bool(self._tokens)

    @property
    def classes(self) -> int:
        """How many classes have a name."""
        return len(self._classes)

    def fits(self, width: int) -> bool:
        """Whether the class names can be those of so many classes."""
        return self.classes == width if self._is_whole else self.classes > 0 and max(self._classes) < width

    def class_name(self, number: int, width: int) -> str:
        return self._classes.get(number, f"class {number}") if self.fits(width) else f"class {number}"

    def token(self, number: int) -> str:
        """One token as it stands in a text, with the space before it if it has one."""
        if number == UNKNOWN:
            return " ?"
        if number not in self._tokens and self._tokenizer is not None:
            self._tokens[number] = self._decode(number)
        return self._tokens.get(number) or f" {number}"

    def text(self, numbers: Sequence[int]) -> list[str]:
        """The tokens of a text. A character that takes several tokens stands in the last, and the others are empty."""
        pieces = [self.token(number) for number in numbers]
        start = 0
        for end, piece in enumerate(pieces, 1):
            if "\ufffd" not in piece or self._tokenizer is None:
                start = end
            elif "\ufffd" not in (whole := self._decoded(numbers[start:end])):
                pieces[start:end] = [*[""] * (end - start - 1), whole]
                start = end
            start = max(start, end - 7)
        return pieces

    def _decode(self, number: int) -> str:
        """Many tokenizers drop the space before a first token, so it is read after a copy of itself."""
        once, twice = self._decoded([number]), self._decoded([number, number])
        return twice.removeprefix(once) if twice.startswith(once) and twice != once else once

    def _decoded(self, numbers: Sequence[int]) -> str:
        assert self._tokenizer is not None
        try:
            return str(self._tokenizer.decode(list(numbers)))
        except Exception:  # a head may be wider than the vocabulary, and each library has its own error for that
            return ""


def _by_number(names: Any, expected: str) -> dict[int, str]:
    if names is None:
        return {}
    refusal = QwidgetError(f"{expected}; got {reprlib.repr(names)}.")
    if isinstance(names, str | bytes | Set) or not isinstance(names, Iterable):
        raise refusal
    try:
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
        return {int(number): str(name) for number, name in pairs}
    except (TypeError, ValueError):
        raise refusal from None
