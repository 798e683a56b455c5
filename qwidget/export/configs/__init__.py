"""A recipe in the terms of another quantizer, which then does the work. Each tool's packages load on first use."""

import importlib
from typing import Any

from qwidget.errors import unknown
from qwidget.extras import require_extra
from qwidget.recipes.plan import Plan
from qwidget.study.study import Study

TOOLS = {"onnxruntime": "onnx", "torchao": "torchao", "llmcompressor": "pretrained"}  # with the extra that each needs


def config_for(study: Study, plan: Plan, tool: object) -> Any:
    name = str(tool).strip().lower().replace("-", "").replace("_", "").replace(" ", "")
    if name not in TOOLS:
        raise unknown("tool", tool, TOOLS)
    require_extra(TOOLS[name])
    return importlib.import_module(f"qwidget.export.configs.for_{name}").config(study, plan)
