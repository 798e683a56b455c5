"""Python that makes an analysis again, with its recipe."""

import re

from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.study.study import Study


def python_code(study: Study, plan: Plan) -> str:
    """The recipe's own code, with the other arguments of `analyze` that its numbers depend on."""
    call, _, edits = plan.recipe.to_python().partition("\n")
    if (theirs := study.description.provenance) is not None:  # which brings its own backend
        call = re.sub(r"backend=.*, (?=observer=)", "quantized=quantized, ", call, count=1)
        is_for_vllm = not theirs.format.startswith(("bitsandbytes", "torchao", "ONNX"))
        if is_for_vllm and not plan.backend.joint_layers:
            call = call.replace(
                "observer=", "backend=qwidget.Backend.preset('w4a16', joint_layers=False), observer=", 1
            )
    return f"{_with_options(study, call)}\n{edits}"


def call_under(study: Study, plan: Plan, backend: str) -> str:
    """The call that makes this analysis anew under another backend, to which the edits do not carry over."""
    recipe = Recipe(backend, observer=plan.recipe.observer, expand=plan.recipe.expand)
    return _with_options(study, recipe.to_python().strip().removeprefix("# "))


def _with_options(study: Study, call: str) -> str:
    options = study.evaluator.as_options()
    if options.get("task_metric") is None or options.get("higher_is_better"):
        options.pop("higher_is_better", None)
    # What is no plain value is spelled as a variable of the argument's name.
    spelled = {name: name if callable(value) else repr(value) for name, value in options.items() if value is not None}
    given = {
        "calibration": _has_own_calibration(study),
        "baseline": study.description.has_baseline,
        "forward": study.live is not None and study.live.float_model.forward is not None,
    }
    arguments = {name: name for name, is_given in given.items() if is_given} | spelled
    return f"{call.removesuffix(')')}, {', '.join(f'{name}={text}' for name, text in arguments.items())})"


def _has_own_calibration(study: Study) -> bool:
    if study.fingerprint is not None and study.fingerprint.calibration is not None:
        return bool(study.fingerprint.calibration)
    return study.has_model and not study.calibration_batches.is_evaluation
