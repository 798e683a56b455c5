"""A recipe as JSON, which people edit by hand, and as Python."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.dtypes import parse_dtype
from qwidget.numerics.observers import Observer, ObserverSpec
from qwidget.recipes.edit import Edit
from qwidget.sites.backend import BACKENDS, PREPARED, Backend, differences
from qwidget.sites.layout import STUBS

FORMAT = "qwidget-recipe"
VERSION = 3

_KEYS = ("format", "version", "backend", "observer", "expand", "stacked_experts", "edits")

_FIRST_BACKENDS = ("symmetric", "pytorch", "matmul", "weight_only")  # all that version 1 had built in
# What a built-in backend's name stood for in versions 1 and 2, where that differs from today.
_BEFORE_VERSION_3: dict[str, dict[str, Any]] = {
    "w4a16": {"joint_layers": False, "group_size": 128},
    "w8a8": {"joint_layers": False},
    "fp8_dynamic": {"joint_layers": False},
}


class Recipe(Protocol):
    """What is written of a recipe."""

    @property
    def backend(self) -> Backend: ...
    @property
    def observer(self) -> ObserverSpec: ...
    @property
    def expand(self) -> tuple[str, ...]: ...
    @property
    def edits(self) -> tuple[Edit, ...]: ...
    @property
    def stacked_experts(self) -> bool: ...


class Parts(NamedTuple):
    """What is read: the arguments of a recipe, which checks them."""

    backend: Any
    observer: Any
    expand: Any
    edits: list[Edit]
    stacked_experts: Any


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
        **({"stacked_experts": True} if recipe.stacked_experts else {}),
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


def read_json(text: str | bytes) -> Parts:
    if not isinstance(text, str | bytes | bytearray) or (isinstance(text, str) and text.lower().endswith(".json")):
        raise QwidgetError(f"from_json takes the JSON text; got {text!r:.100}. For a file, use Recipe.load(path).")
    return from_document(_parse(text))


def from_document(document: Any) -> Parts:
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
    backend = _backend_of(document.get("backend", "symmetric"), version)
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
    observer, is_stacked = document.get("observer", "minmax"), document.get("stacked_experts", version < 3)
    return Parts(backend, observer, expand, [edit for _, edit in edits.values()], is_stacked)


def _backend_of(given: Any, version: float) -> Any:
    """A built-in backend's name means what it meant in that version. It also fills in the fields that are left out."""
    has_fields = isinstance(given, dict)
    name = str(given.get("name") if has_fields else given).strip().lower()
    built_in = BACKENDS.get(name)
    if built_in and version < 3:
        built_in = dataclasses.replace(built_in, **_BEFORE_VERSION_3.get(name, {}))
    if not has_fields:
        return built_in or given
    _check_keys(given, [field.name for field in dataclasses.fields(Backend)], "backend field")
    is_own = version == 1 and name not in _FIRST_BACKENDS
    return dataclasses.replace(Backend() if built_in is None or is_own else built_in, **given)


def before_version_3(backend: Backend) -> Backend:
    """What the words that make this backend made then. A program may give them beside a recipe of that time."""
    today, then = BACKENDS.get(backend.name), _BEFORE_VERSION_3.get(backend.name, {})
    return dataclasses.replace(backend, **{x: then[x] for x in then if getattr(backend, x) == getattr(today, x)})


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
    options = ["prepared_model", "data"] if backend == PREPARED else ["model", "data", f"backend={_spelled(backend)}"]
    if any(edit.given is not None for edit in recipe.edits):  # another tool's model brings its own backend
        options[2:] = ["quantized=quantized"]
    options.append(f"observer={recipe.observer!r}")
    if recipe.expand:
        options.append(f"expand={recipe.expand!r}")
    if recipe.stacked_experts and backend != PREPARED:
        options[2:] = [f"recipe=qwidget.Recipe({', '.join(options[2:])}, stacked_experts=True)"]
    lines = [f"# analysis = qwidget.analyze({', '.join(options)})"]
    for edit in recipe.edits:
        changes = _plain_changes(edit)
        if changes == {"given": False}:
            lines.append(f"analysis.configure({edit.op!r}, stub={edit.stub!r}, given=False)")
            continue
        changes.pop("given", None)  # any other choice implies it
        dtype = changes.pop("dtype", None)
        # A scale belongs to the dtype that it was set at.
        if scale_dtype := changes.pop("scale_dtype", dtype if edit.scale else None):
            changes["dtype"] = scale_dtype
        elif changes and (start := parse_dtype(_starting_dtype(backend, edit))).block:
            # A block format refuses most choices, but keeps those that were made at another dtype.
            dtype = dtype or start.name
            changes["dtype"] = scale_dtype = "qint8" if parse_dtype(dtype).block else dtype
        if changes:
            arguments = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            lines.append(f"analysis.configure({edit.op!r}, stub={edit.stub!r}, {arguments})")
        if dtype and dtype != scale_dtype:
            lines.append(f"analysis.set_dtype({edit.op!r}, {dtype!r}, stub={edit.stub!r})")
    return "\n".join(lines) + "\n"


def _starting_dtype(backend: Backend, edit: Edit) -> str:
    if backend.kv_cache and re.search(r"\b[kv]_cache(\(\d+\))?$", edit.op):
        return backend.kv_cache
    return (backend.weights if edit.stub == "weight" else backend.activations) or "fp32"


def _spelled(backend: Backend) -> str:
    """Python for the backend: by name, as a varied preset, or field by field, whichever is shortest."""
    if _is_built_in(backend):
        return repr(backend.name)

    def arguments(base: Backend) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in differences(backend, base).items())

    forms = [f"qwidget.Backend({arguments(Backend())})"]
    if backend.name in BACKENDS:
        forms.append(f"qwidget.Backend.preset({backend.name!r}, {arguments(BACKENDS[backend.name])})")
    return min(forms, key=len)
