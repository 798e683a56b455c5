"""Telling a tensor's text that is only printed or logged from text that the model may go on to use."""

import ast
import builtins
import functools
import inspect
import linecache
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

_LEVELS = ("debug", "info", "warning", "error", "critical", "exception", "log")
_SHOWS = [print, warnings.warn, *(getattr(owner, level) for owner in (logging, logging.Logger) for level in _LEVELS)]
_LOGGING_FOLDER = os.path.dirname(logging.__file__) + os.sep
# These pass a text on, whole or as part of a longer one, and keep nothing of it.
_CONDUITS = (ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.Tuple, ast.keyword)
_FORMATTERS = (str, repr, format)


def is_only_shown(frame: FrameType) -> bool:
    """Whether the text that `frame` is making goes straight into a `print` or a log. Where in doubt, it does not."""
    if frame.f_code.co_filename.startswith(_LOGGING_FOLDER):
        return True
    position = inspect.getframeinfo(frame, context=0).positions
    tree = _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    if tree is None or position is None or None in position:
        return False
    for node in _around(tree, tuple(position)):
        if isinstance(node, ast.Call):
            called = _resolved(node.func, frame)
            if any(getattr(called, "__func__", called) is show for show in _SHOWS):
                files = [_resolved(each.value, frame) for each in node.keywords if each.arg in ("file", None)]
                return all(file is sys.stdout or file is sys.stderr for file in files)
            is_template = isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Constant)
            if not (
                any(called is each for each in _FORMATTERS)
                or (is_template and ast.unparse(node.func).endswith(".format"))
            ):
                return False
        elif not isinstance(node, _CONDUITS):
            return False
    return False


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=256)
def _around(tree: ast.AST, position: tuple[int, ...]) -> list[ast.AST]:
    """The outermost expression that lies exactly at `position`, and then each that holds it."""

    def walk(node: ast.AST, outer: list[ast.AST]) -> Iterator[list[ast.AST]]:
        place = tuple(getattr(node, name, None) for name in ("lineno", "end_lineno", "col_offset", "end_col_offset"))
        if isinstance(node, ast.expr) and place == position:
            # An f-string within another may share its position, and its text may go anywhere.
            if sum(map(_is_f_string, ast.walk(node))) <= 1 or not isinstance(node, ast.JoinedStr):
                yield [node, *outer]
            return
        for child in ast.iter_child_nodes(node):
            yield from walk(child, [node, *outer])

    return next(walk(tree, []), [])


def _is_f_string(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) and any(isinstance(part, ast.FormattedValue) for part in node.values)


def _resolved(node: ast.expr, frame: FrameType) -> Any:
    """What a dotted name stands for; None for any other expression."""
    if isinstance(node, ast.Attribute):
        owner = _resolved(node.value, frame)
        return None if owner is None else getattr(owner, node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    return next(
        (names[node.id] for names in (frame.f_locals, frame.f_globals, vars(builtins)) if node.id in names), None
    )
