"""The columns of the two tables. Each heading explains itself; the ones that answer the question come first."""

from collections.abc import Sequence
from typing import Any

from qwidget.widgets.text.metrics import METRICS, MetricStyle

Column = dict[str, Any]


def _column(key: str, label: str, help: str, **more: object) -> Column:
    return {"key": key, "label": label, "help": help, **more}


def _error(style: MetricStyle, key: str, label: str, help: str, **more: object) -> Column:
    shape = {"format": style.format, "bar": style.bar, "descending": not style.higher_is_better}
    return _column(key, label, help, **{**shape, "width": max(52 if style.unit else 72, 9 * len(label) + 12), **more})


def worst_first(style: MetricStyle, key: str) -> dict[str, Any]:
    return {"key": key, "descending": key == "gain" or not style.higher_is_better}


def sensitivity_columns(
    style: MetricStyle,
    *,
    by_gain: bool,
    several_outputs: bool,
    buttons: Sequence[object],
    wide_dtypes: bool,
    has_experts: bool,
    has_given: bool,
) -> list[Column]:
    """`buttons` holds the rows' sets of dtype buttons. `wide_dtypes` makes room for one more, or for a name."""

    def error(key: str, label: str, help: str, **more: object) -> Column:
        return _error(style, key, label, f"{help} {style.name} at the model's output.", **more)

    plain = {"hidden": True, "bar": None}
    in_given_range = "; a given site keeps its range" * has_given
    gain = [
        _column(
            "gain",
            f"gain ({style.unit or style.name})",
            "How much the whole model would improve if this site alone were float.",
            format=style.format,
            bar="gain",
            descending=True,
            width=96,
        ),
        error("restored", "restored", "Everything quantized as the recipe has it, except this site.", bar=None),
    ]
    return [
        _column("op_name", "op", "The op that the site belongs to.", kind="name", width=126),
        _column("stub", "site", "The op's output, its weight or its input.", kind="text", width=52),
        _column(
            "dtype",
            "dtype",
            "Click to quantize the site anew from float. ◆ marks a site that is still as the tool gave it."
            if has_given
            else "Click to requantize. The range stays, and the grid changes.",
            kind="dtype",
            buttons=buttons,
            width=164 if wide_dtypes else 124,
        ),
        *(gain if by_gain else []),
        error(
            "current", "alone" if by_gain else style.title, "Only this site quantized, as the recipe has it.", width=102
        ),
        error("clip", "clip", "Only this site clamped to its range, not rounded.", tone="clip", hidden=by_gain),
        error("round", "round", "Only this site rounded to its grid, not clamped.", tone="round", hidden=by_gain),
        _column(
            "output",
            "output",
            "The output that the row's numbers are for: the one where they are largest.",
            kind="text",
            width=56,
            hidden=not several_outputs,
        ),
        *[_column("tokens", "tokens", "How many calibration sent to this expert.", format="count", width=60)]
        * has_experts,
        _column("op_type", "type", "The torch function that the op calls.", kind="text", hidden=True),
        *(
            error(name, name, f"Only this site, at {name}{in_given_range}.", **plain)
            for name in ("qint8", "qint16", "fp16")
        ),
        _column("qint8-qint16", "qint8−qint16", "The first of those less the second.", format=style.format, **plain),
        error("cumulative", "cumulative", "This site and all before it, without your edits.", **plain),
        error("tuned_cumulative", "tuned cumulative", "The same, with your edits.", **plain),
        _column(
            "flops", "flops", "The op's multiply-accumulates for one batch.", format="count", descending=True, **plain
        ),
        _column(
            "flops_share", "share of flops", "Its part of the model's.", format="percent", descending=True, **plain
        ),
    ]


def layer_columns(style: MetricStyle) -> list[Column]:
    sqnr = METRICS["SQNR"]
    extents = [
        _column(
            f"{model}_model_{what}",
            f"{name} {what}",
            f"The {what} of the op's output in the {name} model.",
            hidden=True,
        )
        for what in ("min", "max", "mean")
        for model, name in (("base", "float"), ("analy", "quantized"))
    ]
    return [
        _column("op_name", "op", "Ops come in execution order.", kind="name", width=200),
        _column("dtype", "dtype", "The grid that the op's output lies on.", kind="text", width=62),
        _error(style, style.name, style.title, f"The op's output, quantized model against float. {style.help}"),
        _error(
            sqnr,
            "inherited_SQNR",
            "inherited",
            "The error that the op is handed: its SQNR in dB if it ran in float on the quantized model's inputs.",
        ),
        _error(sqnr, "new_SQNR", "new", "The error that the op's own quantization adds, as an SQNR in dB.", tone="new"),
        *(
            _error(other, other.name, other.title, other.help, bar=None, hidden=other.name not in ("L1", "COSINE"))
            for other in METRICS.values()
            if other is not style
        ),
        _column(
            "max_qscale_diff",
            "steps off",
            "ATOL in steps of the grid; about 0.5 is rounding alone.",
            descending=True,
            hidden=True,
        ),
        _column(
            "advice",
            "pattern",
            "A pattern in the op's values, which may well be harmless. Select the row for all of it.",
            kind="text",
            width=150,
            descending=True,
        ),
        _column("qscale", "scale", "The size of one step of the grid.", hidden=True),
        _column("mod_name", "module", "The module that the op runs in.", kind="text", width=150, hidden=True),
        _column("base_op_type", "float op", "The op in the float model.", kind="text", width=170, hidden=True),
        _column("analy_op_type", "quantized op", "The op after fusion.", kind="text", width=170, hidden=True),
        _column("shape", "shape", "Of the op's output, in the first batch.", kind="text", width=120, hidden=True),
        *extents,
    ]
