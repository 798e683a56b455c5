"""The `qwidget` command. docs/command-line.md describes it."""

import argparse
import contextlib
import importlib
import inspect
import itertools
import math
import shutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from qwidget.analysis import Analysis
from qwidget.cures.tune.request import Goal, parse_request
from qwidget.demos.planted import demo
from qwidget.entry import analyze, load
from qwidget.errors import QwidgetError, unknown
from qwidget.export.benchmark import parse_runtime
from qwidget.export.benchmark.result import RUNTIMES
from qwidget.files import parse_path, parse_target
from qwidget.jobs import finish
from qwidget.model.onnx.feed_files import read_feeds
from qwidget.numerics.metrics import TASK, parse_metric
from qwidget.numerics.objectives import OBJECTIVES
from qwidget.numerics.observers import OBSERVERS
from qwidget.recipes.recipe import Recipe
from qwidget.reports.error import whole_model
from qwidget.reports.methods import METHODS
from qwidget.sites.backend import BACKENDS, Backend

OK, MISSED, REFUSED, CRASHED, INTERRUPTED = 0, 1, 2, 3, 130

_PACKAGE = Path(__file__).parent
_RETURNS = "(model, data), (model, data, calibration), or a dict of arguments for qwidget.analyze"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except KeyboardInterrupt:
        _say("qwidget: interrupted.", sys.stderr)
        return INTERRUPTED
    except (Exception, SystemExit) as error:  # Python's own status for these could be taken for a verdict
        if arguments.traceback:
            traceback.print_exc()
        is_refusal = isinstance(error, QwidgetError)
        _say(f"qwidget: {error if is_refusal else _describe(error)}", sys.stderr)
        return REFUSED if is_refusal else CRASHED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qwidget", description="Find the op to blame when a model loses accuracy to quantization."
    )
    parser.add_argument("--version", action="version", version=f"qwidget {metadata.version('qwidget')}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Callable[[argparse.Namespace], int], help: str) -> Callable[..., object]:
        child = commands.add_parser(name, help=help, description=help)
        child.set_defaults(run=run)
        child.add_argument("--traceback", action="store_true", help="show the whole traceback of an error")
        return child.add_argument

    add = command("demo", _demo, "Print the built-in demo's summary, then open JupyterLab on the quick start.")
    add("--no-lab", action="store_true", help="stop after the summary")
    add("--no-browser", action="store_true", help="print JupyterLab's address instead of opening it")
    add("--port", type=int, help="JupyterLab's port on 127.0.0.1")

    add = command("report", _report, "Analyse a model, write an HTML report, and check the error against limits.")
    add(
        "model",
        metavar="FLOAT.onnx | module:function",
        help=f"a float ONNX file; or a module or a .py file, and a function that returns {_RETURNS}",
    )
    add("--data", metavar="FEEDS", help="for an ONNX file: an .npz file that holds one batch, or a folder of them")
    add("--calibration", metavar="FEEDS", help="likewise, the batches that set the ranges")
    add("-o", "--output", default="report.html", metavar="FILE", help="the report (default: %(default)s)")
    add("--recipe", metavar="FILE", help="a recipe to apply; it brings its own backend and observer")
    add("--quantized", metavar="PATH", help="a checkpoint or ONNX file that another tool made of the model")
    add("--backend", choices=BACKENDS, type=str.lower)
    add("--kv-cache", metavar="DTYPE", help="also quantize the key-value cache, as in fp8 or qint4")
    add("--observer", choices=OBSERVERS, type=str.lower)
    add("--objective", choices=OBJECTIVES, type=str.upper, help="by default KL for a vocabulary's logits, else SQNR")
    add(
        "--count-padding", action="store_true", help="count padded positions in the error, which are left out otherwise"
    )
    add("--method", choices=METHODS, type=str.lower, default="exact", help="for the sweep; auto is much quicker")
    add(
        "--benchmark",
        nargs="?",
        const="onnxruntime",
        choices=RUNTIMES,
        type=str.lower,
        help="also measure time, size and error on a real runtime (default: %(const)s)",
    )
    add("--save", metavar="FILE", help="also save the analysis")
    add(
        "--fail-under",
        action="append",
        default=[],
        type=_limit,
        metavar="[OUTPUT:]METRIC=VALUE",
        help="exit with status 1 if the quantized model is worse than this, as in SQNR=30; may be repeated",
    )

    add = command("show", _show, "Print the summary of a saved analysis.")
    add("file", help="a file that Analysis.save wrote")
    return parser


def _demo(arguments: argparse.Namespace) -> int:
    _say("Analysing a small detector with two planted faults, and measuring each site.", sys.stderr)
    analysis = demo()
    analysis.sensitivity(variants=["clip", "round"])
    _say(analysis.summary())
    if not arguments.no_lab:
        _open_lab(arguments.port, not arguments.no_browser)
    return OK


def _open_lab(port: int | None, browser: bool) -> None:
    try:
        from jupyterlab.labapp import LabApp
    except ImportError as error:
        raise QwidgetError("JupyterLab is not installed. Run `pip install jupyterlab`, or pass --no-lab.") from error
    notebook = _quickstart()
    _say(f"\nOpening {notebook} in JupyterLab. Ctrl-C stops it.")
    options = ["--ip=127.0.0.1", "--allow-root", f"--ServerApp.root_dir={notebook.parent}"]
    options += [f"--LabApp.default_url=/lab/tree/{notebook.name}"]
    options += ["--no-browser"] * (not browser) + [f"--port={port}"] * (port is not None)
    try:
        LabApp.launch_instance(options)
    except SystemExit as stop:
        if stop.code:
            raise QwidgetError("JupyterLab did not start, for the reason above. Try another --port.") from stop


def _quickstart() -> Path:
    """The checkout's notebook, or else a copy of the wheel's in the current folder. An earlier copy is kept."""
    packed, in_checkout = _PACKAGE / "demos" / "quickstart.ipynb", _PACKAGE.parent / "notebooks" / "quickstart.ipynb"
    if not packed.exists():
        return in_checkout
    copy = Path("qwidget-quickstart.ipynb").resolve()
    if not copy.exists():
        try:
            shutil.copyfile(packed, copy)
        except OSError as error:
            raise QwidgetError(f"Could not write {copy}: {error.strerror}. Run this in another folder.") from error
    return copy


def _show(arguments: argparse.Namespace) -> int:
    _say(load(arguments.file).summary())
    return OK


def _report(arguments: argparse.Namespace) -> int:
    flags = {"backend": arguments.backend, "observer": arguments.observer, "objective": arguments.objective}
    flags["recipe"] = None if arguments.recipe is None else Recipe.load(arguments.recipe)
    # The user's function may change the working folder.
    flags["quantized"] = None if arguments.quantized is None else parse_path(arguments.quantized).absolute()
    files = _files(arguments)
    runtime = arguments.benchmark and parse_runtime(arguments.benchmark)
    options = _model_and_data(arguments) | {name: value for name, value in flags.items() if value}
    if arguments.count_padding:
        options["padding_mask"] = False
    if arguments.kv_cache:
        if options.get("recipe") or options.get("quantized"):
            raise QwidgetError("A recipe or a quantized model brings its own backend, so it goes with no --kv-cache.")
        options["backend"] = Backend.preset(options.get("backend") or "symmetric", kv_cache=arguments.kv_cache)
    analysis = analyze(**options)
    goals = [goal for target in arguments.fail_under for goal in parse_request(analysis._study, target).goals]
    analysis.to_html(files["-o"], method=arguments.method, benchmark=runtime)
    if "--save" in files:
        analysis.save(files["--save"])
    _say(f"{analysis.summary()}\n\nWrote {' and '.join(filter(None, (arguments.output, arguments.save)))}.")
    verdicts = dict.fromkeys(_check(analysis, goal) for goal in goals)  # a task metric's is the same for every output
    for words, met in verdicts:
        _say(f"{'PASS' if met else 'FAIL'}: {words}")
    return OK if all(met for _, met in verdicts) else MISSED


def _files(arguments: argparse.Namespace) -> dict[str, Path]:
    """By flag. They are absolute, since the user's function may change the working folder."""
    files: dict[str, Path] = {}
    for flag, path in (("--recipe", arguments.recipe), ("-o", arguments.output), ("--save", arguments.save)):
        if path is not None:
            files[flag] = parse_target(path).absolute()
    for one, other in itertools.combinations(files, 2):
        if files[one].resolve() == files[other].resolve():
            raise QwidgetError(f"{one} and {other} both name {files[one]}, which would be overwritten. Change one.")
    for read in filter(None, (arguments.model, arguments.quantized, arguments.data, arguments.calibration)):
        for flag in files.keys() - {"--recipe"}:
            if files[flag].resolve() == Path(read).expanduser().resolve():
                raise QwidgetError(f"{flag} names {read}, which would be overwritten. Change it.")
    return files


def _limit(text: str) -> dict[str, Any]:
    """`SQNR=30` or `logits:SQNR=30`, as a target of `tune`."""
    subject, _, number = text.rpartition("=")
    output, _, name = subject.rpartition(":")
    with contextlib.suppress(ValueError):
        if name and not math.isnan(value := float(number)):
            try:
                bound = {parse_metric(name).name: value}
            except QwidgetError as error:
                raise argparse.ArgumentTypeError(str(error)) from error
            return {output: bound} if output else bound
    raise argparse.ArgumentTypeError(f"write a metric and a number, as in SQNR=30 or logits:SQNR=30; got {text!r}")


def _check(analysis: Analysis, goal: Goal) -> tuple[str, bool]:
    """An error that has no number, as when quantization breaks the model, misses every limit."""
    score = finish(whole_model(analysis._study, analysis._plan, [goal.metric]))
    outputs = [output.name for output in analysis._plan.layout.outputs]
    value = float(score.of(goal.metric)[outputs.index(goal.output)])
    where = "" if goal.metric == TASK else f" at output {goal.output}"
    return f"{goal.label}{where}; measured {value:.6g}", goal.shortfall(value) <= 0


def _model_and_data(arguments: argparse.Namespace) -> dict[str, Any]:
    feeds = {name: path for name in ("data", "calibration") if (path := getattr(arguments, name)) is not None}
    if not arguments.model.lower().endswith(".onnx") and not (feeds and ":" not in Path(arguments.model).name):
        if feeds:
            raise QwidgetError("--data and --calibration are for an ONNX file. A function returns its own batches.")
        return _analyze_arguments(arguments.model)
    if "data" not in feeds:
        raise QwidgetError("An ONNX file needs --data: an .npz file that holds one batch, or a folder of them.")
    return {"model": arguments.model} | {name: read_feeds(parse_path(path)) for name, path in feeds.items()}


def _analyze_arguments(spec: str) -> dict[str, Any]:
    returned = _find_function(spec)()
    if isinstance(returned, tuple | list) and len(returned) in (2, 3):
        return dict(zip(("model", "data", "calibration"), returned, strict=False))
    if not isinstance(returned, Mapping) or not {"model", "data"} <= returned.keys():
        raise QwidgetError(f"{spec} must return {_RETURNS}; got a {type(returned).__name__}.")
    known = inspect.signature(analyze).parameters
    for name in returned:
        if name not in known:
            raise unknown(f"argument from {spec}", name, known)
    return dict(returned)


def _find_function(spec: str) -> Callable[[], Any]:
    where, _, name = spec.rpartition(":")
    if not where or not name or (where.startswith(".") and not where.endswith(".py")):
        raise QwidgetError(f"Name the function as module:function or file.py:function; got {spec!r}.")
    folders, module_name = [Path.cwd()], where
    if where.endswith(".py"):
        file = Path(where).expanduser().resolve()
        if not file.is_file():
            raise QwidgetError(f"There is no file {where}. Check the path.")
        folders, module_name = [file.parent, *folders], file.stem
    sys.path[:0] = map(str, folders)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # it was found, and its own import failed
            raise
        raise QwidgetError(f"There is no module {where!r}. Run this in its folder, or give a .py file.") from error
    if where.endswith(".py") and Path(module.__file__ or "").resolve() != file:
        raise QwidgetError(f"{where} has the name of another module, {module_name!r}. Rename the file.")
    function = getattr(module, name, None)
    if not callable(function):
        raise unknown(f"function in {where}", name, (key for key, value in vars(module).items() if callable(value)))
    return function


def _describe(error: BaseException) -> str:
    """What was raised, and the last line of the user's own code on the way to it."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(_PACKAGE), sys.prefix, sys.base_prefix, "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}. --traceback shows more."


def _say(text: str, stream: Any = None) -> None:
    """Names may come from someone else's file: keep control codes out of the terminal, and suit its encoding."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
