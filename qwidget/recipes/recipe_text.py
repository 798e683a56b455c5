"""A recipe as JSON, which people edit by hand, and as Python."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from qwidget.backends.backend import BACKENDS, Backend, differences
from qwidget.backends.layout import STUBS
from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.observers import Observer
from qwidget.recipes.recipe import PREPARED, Edit, Recipe

FORMAT = "qwidget-recipe"
VERSION = 1

_KEYS = ("format", "version", "backend", "observer", "expand", "edits")


def _plain_changes(edit: Edit) -> dict[str, Any]:
    return {name: value.spec if isinstance(value, Observer) else value for name, value in edit.changes.items()}


def _is_built_in(backend: Backend) -> bool:
    return backend in (PREPARED, BACKENDS.get(backend.name))


def to_entry(edit: Edit) -> dict[str, Any]:
    op_type = {"op_type": edit.op_type} if edit.op_type else {}
    return {"op": edit.op, **op_type, "stub": edit.stub, **_plain_changes(edit)}


def to_document(recipe: Recipe) -> dict[str, Any]:
    backend = recipe.backend
    return {
        "format": FORMAT,
        "version": VERSION,
        "backend": backend.name if _is_built_in(backend) else dataclasses.asdict(backend),
        "observer": recipe.observer,
        "expand": recipe.expand,
        "edits": [to_entry(edit) for edit in recipe.edits],
    }


def write_json(recipe: Recipe) -> str:
    """A line for each edit, and for each field of a custom backend."""

    def line(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def block(lines: Iterable[str], brackets: str, indent: str = "  ") -> str:
        inside = ",".join(f"\n{indent}  {each}" for each in lines)
        return f"{brackets[0]}{inside}\n{indent}{brackets[1]}" if inside else brackets

    document = to_document(recipe)
    texts = {key: line(value) for key, value in document.items()}
    texts["edits"] = block(map(line, document["edits"]), "[]")
    if isinstance(document["backend"], dict):
        texts["backend"] = block((f'"{key}": {line(value)}' for key, value in document["backend"].items()), "{}")
    return block((f'"{key}": {text}' for key, text in texts.items()), "{}", indent="") + "\n"


def read_json(text: str | bytes) -> Recipe:
    if not isinstance(text, str | bytes | bytearray) or (isinstance(text, str) and text.lower().endswith(".json")):
        raise QwidgetError(f"from_json takes the JSON text; got {text!r:.100}. For a file, use Recipe.load(path).")
    return from_document(_parse(text))


def from_document(document: Any) -> Recipe:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise QwidgetError(f'This is not a qwidget recipe: it lacks "format": "{FORMAT}".')
    version = document.get("version")
    if isinstance(version, bool) or not isinstance(version, int | float) or version < 1 or version % 1:
        raise QwidgetError(f'The recipe\'s "version" must be a whole number, such as {VERSION}; got {version!r}.')
    if version > VERSION:
        raise QwidgetError(
            f"The recipe has format version {version}, newer than the {VERSION} that this qwidget reads. "
            "Upgrade qwidget."
        )
    _check_keys(document, _KEYS, "recipe key")
    backend = document.get("backend", "symmetric")
    if isinstance(backend, dict):
        backend = _backend_of(backend)
    entries, expand = document.get("edits", []), document.get("expand", [])
    if not isinstance(entries, list) or not isinstance(expand, list | str):
        raise QwidgetError('The recipe\'s "edits" and "expand" must be lists, in square brackets.')
    edits: dict[object, tuple[int, Edit]] = {}
    for number, entry in enumerate(entries, 1):
        edit = from_entry(entry, number)
        if edit.site in edits:
            raise QwidgetError(
                f"Edits {edits[edit.site][0]} and {number} both set the {edit.stub} of {edit.op!r}. Merge them."
            )
        edits[edit.site] = number, edit
    return Recipe(backend, document.get("observer", "minmax"), expand, (edit for _, edit in edits.values()))


def _backend_of(fields: dict[str, Any]) -> Backend:
    """Under the name of a built-in backend, the fields that are left out are that one's."""
    _check_keys(fields, [field.name for field in dataclasses.fields(Backend)], "backend field")
    return dataclasses.replace(BACKENDS.get(str(fields.get("name")).strip().lower(), Backend()), **fields)


def _parse(text: str | bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key.strip().lower() in found:
                where = f" in the edit of {found['op']!r}" if "op" in found else ""
                raise QwidgetError(f"The key {key!r} stands twice{where}. Keep one.")
            found[key.strip().lower()] = value
        return found

    try:
        # From bytes, `json` works out UTF-8, -16 or -32 and drops a byte-order mark.
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise QwidgetError("The recipe is empty. Write one with analysis.recipe.save(path).") from error
        line = error.doc.split("\n")[error.lineno - 1].strip()[:100]
        raise QwidgetError(
            f"The recipe is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}): {line!r}. "
            "Look for a missing or extra comma, a comment (JSON has none), or a file that was cut short."
        ) from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise QwidgetError(f"The recipe is not readable JSON ({error}). Save it as UTF-8 text.") from error


def _check_keys(entry: dict[str, Any], known: Any, kind: str) -> None:
    for key in entry:
        if key not in known:
            raise unknown(kind, key, known)


def from_entry(entry: Any, number: int) -> Edit:
    if not isinstance(entry, dict):
        raise QwidgetError(f'Edit {number} must look like {{"op": ..., "stub": ..., "dtype": ...}}; got {entry!r}.')
    try:
        _check_keys(entry, [field.name for field in dataclasses.fields(Edit)], "key")
        if "op" not in entry or "stub" not in entry:
            raise QwidgetError(f'It needs "op", the name in sites(), and "stub", one of: {", ".join(STUBS)}.')
        edit = Edit(**entry)
        if not edit.changes:
            raise QwidgetError('It changes nothing. Give it a "dtype", say, or remove it.')
        if edit.scale_dtype and not (edit.scale and edit.dtype):
            raise QwidgetError('"scale_dtype" only goes with a "scale" and a "dtype". Add those, or remove it.')
        return edit
    except QwidgetError as error:
        raise QwidgetError(f"Edit {number} ({entry.get('op', 'no op')!r}): {error}") from error


def write_python(recipe: Recipe) -> str:
    backend = recipe.backend
    fields = ", ".join(f"{name}={value!r}" for name, value in differences(backend).items())
    named = f"backend={backend.name!r}" if _is_built_in(backend) else f"backend=qwidget.Backend({fields})"
    options = ["prepared_model", "data"] if backend == PREPARED else ["model", "data", named]
    options.append(f"observer={recipe.observer!r}")
    if recipe.expand:
        options.append(f"expand={recipe.expand!r}")
    lines = [f"# analysis = qwidget.analyze({', '.join(options)})"]
    for edit in recipe.edits:
        changes = _plain_changes(edit)
        dtype = changes.pop("dtype", None)
        # A scale belongs to the dtype that it was set at.
        if scale_dtype := changes.pop("scale_dtype", dtype if edit.scale else None):
            changes["dtype"] = scale_dtype
        if changes:
            arguments = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            lines.append(f"analysis.configure({edit.op!r}, stub={edit.stub!r}, {arguments})")
        if dtype and dtype != scale_dtype:
            lines.append(f"analysis.set_dtype({edit.op!r}, {dtype!r}, stub={edit.stub!r})")
    return "\n".join(lines) + "\n"
