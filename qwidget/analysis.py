"""The public face of an analysis. It holds the recipe's history and delegates everything else."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from torch import nn

from qwidget.cures.advice import advice, advice_table, finding_of
from qwidget.cures.repair import RepairResult, RepairSearch, parse_methods
from qwidget.cures.tune import Tuner, TuneResult, parse_request
from qwidget.errors import QwidgetError, warn
from qwidget.export import onnx, pretrained
from qwidget.export.benchmark import benchmark
from qwidget.export.configs import config_for
from qwidget.files import PathLike
from qwidget.jobs import finish
from qwidget.numerics.metrics import TASK, parse_metric
from qwidget.numerics.observers import ObserverSpec
from qwidget.recipes.adoption import adopted
from qwidget.recipes.edit import describe_edits
from qwidget.recipes.history import History
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.recipes.selection import make_edits, select_ops, select_outputs, select_sites
from qwidget.reports import compare, error, local, methods, positions, sites, summary
from qwidget.reports.sweep import Sweep, default_outputs
from qwidget.simulation.stand_in.quantized_model import quantized_model
from qwidget.sites.experts import rare_experts
from qwidget.storage.html.report import write_report
from qwidget.storage.saved import document
from qwidget.study.public_calls import public_calls
from qwidget.study.study import Study

if TYPE_CHECKING:
    from qwidget.widgets.dashboard import Dashboard

Names = str | Iterable[str] | None
Types = str | type | Iterable[str | type] | None


@public_calls
class Analysis:
    """A calibrated model, its data and its recipe. Get one from `analyze`, `demo` or `load`.

    Results are computed when asked for, and cached. The filters `prefixes`, `types` and `output_names` each take
    one value or several. In a notebook, displaying an analysis shows its dashboard.

    >>> analysis = qwidget.analyze(model, batches)
    >>> analysis.sensitivity().head()
    """

    def __init__(self, study: Study, history: History) -> None:
        self._study, self._history = study, history

    @property
    def _plan(self) -> Plan:
        if self._study.live is not None:  # every call starts here, after code of the user's
            self._study.live.float_model.doubt_weights()
        plan = self._history.plan
        finish(self._study.fit_transforms(plan), "Fitting")
        return plan

    @property
    def _fitted_plan(self) -> Plan:
        """For code that runs the plan without asking the study."""
        finish(self._study.fit(plan := self._plan), "Fitting")
        return plan

    def sites(self) -> pd.DataFrame:
        """A row per quantizer, in execution order, with its dtype, scale and zero point.

        >>> analysis.sites().query("fake_stub_type == 'weight'")
        """
        finish(self._study.fit_scales(plan := self._plan), "Fitting")
        return sites.sites_table(plan)

    def error(self) -> pd.DataFrame:
        """The whole quantized model against float, a row per output.

        >>> analysis.error().loc["logits", "SQNR"]
        """
        plan = self._plan
        score = finish(error.whole_model(self._study, plan), "Error")
        error.warn_of_task_failure(self._study, plan)
        return error.error_table(self._study, score)

    def cost(self) -> pd.Series:
        """`weight_bytes`, `bops` (multiply-accumulates x the bits of both operands) and `bits` (over all sites).

        With sites in the key-value cache there is also `cache_bytes`, for one token. A statically quantized ONNX file
        has `work`: each multiply-accumulate and each value of an activation counts 1 on integers, and 4 in float.

        >>> analysis.cost()["weight_bytes"]
        """
        return pd.Series(sites.cost(self._plan), name="cost")

    def compare_per_layer(
        self, prefixes: Names = None, types: Types = None, *, batch: int | str | None = None, deployed: bool = False
    ) -> pd.DataFrame:
        """Accumulated error: each op's output in the quantized model against float, in execution order.

        `batch` picks one batch by number, or the `"worst"`. `deployed=True` also runs each op in ONNX Runtime,
        and names its `kernel` there.

        >>> analysis.compare_per_layer(prefixes="layer1.", batch="worst")
        """
        plan = self._plan
        names = [op.name for op in select_ops(plan.layout, prefixes, types)]
        table = finish(compare.compare_per_layer(self._study, plan, batch), "Per layer")
        table = table.loc[table.op_name.isin(names), compare.COLUMNS].reset_index(drop=True)
        return finish(onnx.with_deployed_columns(self._study, plan, table, batch), "ONNX") if deployed else table

    def sensitivity(
        self,
        prefixes: Names = None,
        types: Types = None,
        output_names: Names = None,
        *,
        variants: Any = None,
        metrics: Any = None,
        reduce: str = "pooled",
        method: str = "exact",
        freeze_indices: bool = False,
    ) -> pd.DataFrame:
        """The error at each output when one site alone is quantized, worst first.

        Args:
            variants: Any of `clip`, `round`, a dtype, a difference like `qint8-qint16`, `cumulative`,
                `tuned_cumulative` and `restored`. `current` is always there.
            metrics: Names such as `"SQNR"`, or functions of the float and the quantized tensor.
            reduce: `"pooled"` takes all batches as one tensor; `"mean"` and `"worst"` are over batches.
            method: `"exact"` measures every cell, `"estimate"` works them out from gradients, and `"auto"`
                estimates and then measures the ten worst sites. The column `exact` tells which rows are measured.
            freeze_indices: Reuse the float run's indices in topk, sort and argmax.

        >>> analysis.sensitivity(types="conv2d", variants=["clip", "round"], method="auto")
        """
        if not isinstance(freeze_indices, int | np.bool_) or freeze_indices not in (0, 1):
            raise QwidgetError(f"freeze_indices is True or False; got {freeze_indices!r}.")
        plan = self._plan
        sweep = Sweep(
            self._study,
            plan,
            select_sites(plan.layout, prefixes, types),
            select_outputs(plan.layout, output_names, default_outputs(self._study)),
            variants=variants,
            metrics=metrics,
            reduce=reduce,
            freeze_indices=freeze_indices,
        )
        table = finish(methods.fill(sweep, method, whole_model_asked=variants is not None), "Sensitivity")
        if TASK in sweep.metrics:
            error.warn_of_task_failure(self._study, plan)
        return table

    def local_error(self, prefixes: Names = None, types: Types = None) -> pd.DataFrame:
        """Each site's tensor against its own quantized copy, with the shares clipped and rounded to zero.

        >>> analysis.local_error().nlargest(5, "zeroed_share")
        """
        plan = self._plan
        return finish(local.local_error(self._study, plan, select_sites(plan.layout, prefixes, types)), "Local error")

    def worst_inputs(self, k: int = 10, metric: Any = "L1", output_names: Names = None) -> pd.DataFrame:
        """The `k` samples that quantization hurts most, by batch and position in it.

        >>> analysis.worst_inputs(3, metric="SQNR")
        """
        if isinstance(k, bool) or not hasattr(k, "__index__") or getattr(k, "ndim", 0) > 0 or k < 0:
            raise QwidgetError(f"k is the number of rows to return; got {k!r}.")
        plan = self._plan
        outputs = select_outputs(plan.layout, output_names, plan.layout.main_outputs)
        return finish(error.sample_errors(self._study, plan, parse_metric(metric), outputs), "Worst inputs").head(k)

    def position_error(self, output_name: str | None = None, *, op: Names = None) -> pd.DataFrame:
        """A row for each real position of a sequence output: its `batch`, `sample`, `position` and `SQNR`.

        A vocabulary's logits, which are the default output, also get `KL`, the `token` that the model read there, and
        the tokens that the two models rank first. With `op` (a name, a glob or a list), only its sites are quantized.

        >>> analysis.position_error().groupby("position").KL.mean()
        """
        plan = self._plan
        setting = plan.setting if op is None else positions.op_alone(plan, op)
        return finish(positions.position_error(self._study, setting, output_name), "Positions")

    def coverage(self) -> pd.DataFrame:
        """Whatever stays float or cannot be seen into, and why.

        >>> analysis.coverage()
        """
        if self._study.live is not None:
            self._study.live.can_replay(0)
        return pd.DataFrame(sites.coverage(self._study, self._plan), columns=["op_name", "op_type", "reason"])

    def summary(self) -> str:
        """The model, the data, the error, the worst sites found so far, and any caveats, as text.

        >>> print(analysis.summary())
        """
        plan = self._plan
        if self._study.live is not None:
            finish(error.whole_model(self._study, plan), "Error")
        return summary.summary(self._study, plan)

    def set_dtype(self, op: str | Iterable[str], dtype: Any, stub: str | None = None) -> None:
        """Flip an op (a name, a glob or a list) to a dtype. The range stays, so int16 does not cure clipping.

        `stub` is `"output"`, `"weight"` or `"input"`; None means every site that the op has.

        >>> analysis.set_dtype("layer1.*", "qint16", stub="weight")
        """
        if dtype is None:
            raise QwidgetError("dtype is a name such as 'qint16'; got None. To leave a site in float, pass 'fp32'.")
        self.configure(op, stub=stub, dtype=str(dtype))

    def configure(
        self,
        op: str | Iterable[str],
        *,
        stub: str | None = None,
        dtype: Any = None,
        range: Sequence[float] | float | None = None,
        scale: float | None = None,
        observer: ObserverSpec | None = None,
        per_channel: bool | None = None,
        symmetric: bool | None = None,
        min_scale: float | None = None,
        group_size: int | None = None,
        dynamic: str | bool | None = None,
        rounding: str | None = None,
        correct_bias: bool | None = None,
        rescale: float | str | None = None,
        given: bool | None = None,
    ) -> None:
        """Change how an op (a name, a glob or a list) is quantized, as one undo step.

        Without `stub`, `dtype` goes to every site of the op, `dynamic` to its activations, `per_channel`,
        `group_size`, `min_scale` and the repairs to its weight, and the rest to its output.

        Args:
            range, scale, observer: Each sets the range, replaces the others, and makes a dynamic site static.
            min_scale: A floor on the scale.
            group_size: A scale for every so many inputs of each output channel. False goes back to per channel.
            dynamic: `"token"` or `"tensor"` takes the range as the model runs. False goes back to calibration.
            rounding: `"gptq"` lets later inputs make up for each weight's rounding; `"nearest"` does not.
                `"gptq+clip"` also searches for the best range of each group of integers.
            correct_bias: Takes the layer's mean error off its bias.
            rescale: An exponent such as 0.5, `"rms"` or False. It moves the spread of the input's channels into the
                weights, for all layers that read that tensor. `"rms"` is milder, and suits GPTQ on float inputs.
            given: For another tool's sites. False quantizes them anew, as any edit does; True gives theirs back.

        >>> analysis.configure("fc", range=(-12, 12))
        >>> analysis.configure("layer4.*", observer=("percentile", 99.9))
        >>> analysis.configure("*.down_proj", stub="weight", dtype="qint4", group_size=32)
        """
        choices = {
            "dtype": dtype,
            "range": range,
            "scale": scale,
            "observer": observer,
            "per_channel": per_channel,
            "symmetric": symmetric,
            "min_scale": min_scale,
            "group_size": group_size,
            "dynamic": dynamic,
            "rounding": rounding,
            "correct_bias": correct_bias,
            "rescale": rescale,
            "given": given,
        }
        changes = {name: value for name, value in choices.items() if value is not None}
        if not changes:
            raise QwidgetError(f"Nothing to change. Give one of: {', '.join(choices)}.")
        layout, fitter = self._study.layout, self._study.fitter
        rare = rare_experts(self._study.description.expert_tokens)
        edits = make_edits(layout, op, stub, changes, rare)
        if fitter is not None and any(edit.repairs for edit in edits):  # a fit that fails makes no edit
            finish(fitter.inputs.read_moments(), "Calibrating")
            edits = make_edits(layout, op, stub, changes, rare, fitter.obstacle)
            finish(self._study.fit(self._plan.with_edits(edits)), "Fitting")
        self._history.edit(lambda plan: plan.with_edits(edits), describe_edits(edits))

    def advice(self, output_names: Names = None) -> pd.DataFrame:
        """What is wrong with the current recipe and how to mend it, best first.

        A healthy model gets no rows, and one with an output under 25 dB at least one. `gain_db` is measured by the
        objective at the worst of the chosen outputs, and is NaN where there is no edit or the simulation cannot
        show a gain. Faults that mask each other also come as one row, under the name of the worst.

        >>> analysis.advice()[["op_name", "cause", "fix", "gain_db"]]
        """
        return advice_table(finish(advice(self._study, self._plan, output_names), "Advice"))

    def apply(self, row: Any) -> None:
        """Make the fix in a row of `advice()`, as one undo step. The row may be a Series or from `itertuples`.

        A row from before other edits still applies, though its gain may differ by now. It raises if it would
        overwrite one of those edits, or if its fix is a change to the model.

        >>> analysis.apply(analysis.advice().iloc[0])
        """
        finding = finding_of(self._study, self._plan, row)
        self._history.edit(finding.applied_to, finding.label)

    def repair(self, methods: Names = None, prefixes: Names = None) -> RepairResult:
        """Try the cures that cost no bits, and apply those that help beyond noise as one undo step.

        What you set by hand stays. An interrupt changes nothing, and keeps the finished fits.

        Args:
            methods: Any of `"rescale"`, `"gptq"`, `"bias"` and `"ranges"`; by default all.
            prefixes: Only the sites of these ops may change.

        >>> analysis.repair().steps
        """
        plan = self._plan
        search = RepairSearch(self._study, plan, parse_methods(methods), select_sites(plan.layout, prefixes))
        result = finish(search.run(), "Repairing")
        self._history.edit(search.applied_to, search.label)
        return dataclasses.replace(result, recipe=self.recipe)

    def tune(
        self,
        target: Mapping[Any, Any] | None = None,
        *,
        dtypes: Any = None,
        cost: str | None = None,
        prefixes: Names = None,
        skip_prefixes: Names = (),
        output_names: Names = None,
        budget: float | None = None,
        max_promoted: int | None = None,
        repair: bool = False,
    ) -> TuneResult:
        """Find the cheapest recipe that meets a target, or the best within a budget, and apply it as one undo step.

        It starts from the current recipe, changes dtypes and mends ranges, within what the backend can run. If the
        target is out of reach, it applies the best recipe found, and the result has `met` false and a `reason`. An
        interrupt changes nothing. Edits made meanwhile stay; it raises if it would overwrite one.

        Args:
            target: Bounds by metric, `{"SQNR": 30}` or `{"task_metric": 0.9}`, which every chosen output must
                meet; or by output, `{"logits": {"SQNR": 30}, "boxes": {"L1": 0.5}}`.
            dtypes: What a site may become: by default the backend's wider ones, or `"qint16"` if it lists none.
                With `"qint4"` among them, harmless sites are lowered.
            cost: One of the names in `cost()`. By default `"work"` where there is that and no budget; else `"bits"`.
            prefixes: Only the sites of these ops may change.
            skip_prefixes: The sites of these ops stay as they are.
            budget: The most that the recipe may cost, in the units of `cost()`.
            max_promoted: The most ops that may be raised. Like a budget, it needs no target.
            repair: Whether to `repair()` before any bits are spent.

        >>> analysis.tune({"SQNR": 30}).steps
        >>> analysis.tune(budget=1.1 * analysis.cost()["bits"])
        """
        request = parse_request(
            self._study,
            target,
            dtypes=dtypes,
            cost=cost,
            prefixes=prefixes,
            skip_prefixes=skip_prefixes,
            output_names=output_names,
            budget=budget,
            max_promoted=max_promoted,
        )
        if not isinstance(repair, bool):
            raise QwidgetError(f"repair is True or False; got {repair!r}.")
        plan = self._plan
        free = [site for site in plan.layout.sites if site not in request.skipped]
        repairs = RepairSearch(self._study, plan, parse_methods(None), free)
        if repair:
            finish(repairs.run(), "Repairing")
        tuner = Tuner(self._study, repairs.applied_to(plan), request)
        result, best = finish(tuner.run(), "Tuning"), tuner.best
        assert best is not None

        def applied_to(now: Plan) -> Plan:
            return best.applied_to(repairs.applied_to(now))

        if (merged := applied_to(self._plan)).recipe != result.recipe:
            result = finish(tuner.result_at(merged), "Tuning")
        self._history.edit(applied_to, request.label)
        return result

    def undo(self) -> None:
        """Go back one edit, if there is one.

        >>> analysis.undo()
        """
        self._history.undo()

    def redo(self) -> None:
        """Make the edit that `undo` took back again, if there is one.

        >>> analysis.redo()
        """
        self._history.redo()

    def reset(self) -> None:
        """Drop every edit. This can be undone too.

        >>> analysis.reset()
        """
        self._history.edit(lambda plan: plan.start, "Reset")

    @property
    def recipe(self) -> Recipe:
        """The backend, the observer and the edits so far. Assign a recipe of the same backend to take its edits.

        That is one undo step. If the recipe has another observer, each calibrated site gets it as an edit.

        >>> analysis.recipe.save("recipe.json")
        >>> analysis.recipe = qwidget.Recipe.load("recipe.json")
        """
        return self._history.plan.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        plan = adopted(self._plan, recipe)
        finish(self._study.fit(plan), "Fitting")  # a fit that fails makes no edit
        self._history.edit(lambda _: plan, "Another recipe")

    def quantized_model(self) -> nn.Module:
        """A stand-in for the model that runs the recipe as it is now. For inference only.

        It has the model's attributes and parts, its methods run quantized, and it keeps a state of its own.

        >>> logits = analysis.quantized_model()(images)
        >>> tokens = analysis.quantized_model().generate(**prompt)
        """
        return quantized_model(self._study.simulator, self._fitted_plan.setting)

    def save(self, path: PathLike) -> None:
        """Write the results so far, the histograms, the recipe and its history to one file, whole or not at all.

        The error and the per-layer tables are worked out first; a sweep is saved as far as it has got. The file
        holds neither the weights nor the data. `qwidget.load` opens it.

        >>> analysis.save("resnet.qwidget")
        """
        finish(document.save(self._study, self._history, path), "Saving")

    def to_html(self, path: PathLike, *, method: str = "exact", benchmark: str | None = None) -> None:
        """Write a report that opens with no network and no kernel, whole or not at all.

        It has the summary, advice, charts and both tables. What is missing is worked out first, the sweep by
        `method`, as in `sensitivity`; `"auto"` is much quicker on a large model. With a runtime's name as
        `benchmark`, it also has what `benchmark()` finds there.

        >>> analysis.to_html("report.html")
        """
        finish(write_report(self._study, self._plan, path, method, benchmark), "Report")

    def export_onnx(self, path: PathLike, portable: bool = False, *, signed_weights: bool = False) -> None:
        """Write the recipe as a QDQ ONNX model with a dynamic batch, whole or not at all. Needs `qwidget[onnx]`.

        It is first checked against the simulation in ONNX Runtime. What ONNX cannot express is refused by name. Beyond
        2 GiB, the weights go to a second file, `<path>.data`.

        Args:
            portable: For NPU compilers: the first batch's shapes, signed weights, and no op but the model's and its
                quantizers.
            signed_weights: Store 8-bit weights as int8, not as uint8 with a zero point. That is faster on x86, but
                saturates there without VNNI.

        >>> analysis.export_onnx("resnet.onnx")
        """
        finish(
            onnx.export(self._study, self._plan, path, portable=portable, signed_weights=signed_weights), "Exporting"
        )

    def export_pretrained(self, folder: PathLike) -> None:
        """Write a transformers model as a compressed-tensors checkpoint, whole or not at all.

        Needs `qwidget[pretrained]`. The checkpoint is first loaded back and compared with the simulation. What the
        format cannot hold is refused by site. Other files in the folder, such as a tokenizer's, stay.

        >>> analysis.export_pretrained("smol-w4")
        """
        finish(pretrained.export(self._study, self._plan, folder), "Exporting")

    def config_for(self, tool: str) -> Any:
        """The recipe in another quantizer's own terms. What that tool cannot be told is refused by site.

        `"onnxruntime"` gives keywords for `quantize_static`, or for `quantize_dynamic` if the ranges are dynamic, and
        needs an ONNX model. `"torchao"` gives a config for `quantize_`, and `"llmcompressor"` keywords for a modifier.

        >>> quantize_(model, analysis.config_for("torchao"), filter_fn=None)
        """
        return config_for(self._study, self._plan, tool)

    def benchmark(self, runtime: str = "onnxruntime", threads: int = 1, *, signed_weights: bool = False) -> pd.Series:
        """Export the float model and the recipe, and run both in turn on `"onnxruntime"` or `"openvino"`.

        Gives `float_ms` and `quantized_ms` for an evaluation batch, `speedup`, `float_bytes`, `quantized_bytes`,
        `integer_share` (of multiply-accumulates), and the worst output's `predicted_SQNR` and real `SQNR`.
        The middle half of the timed rounds lies between `speedup_low` and `speedup_high`. `signed_weights` is as in
        `export_onnx`.

        >>> analysis.benchmark()["speedup"]
        """
        found = finish(benchmark(self._study, self._plan, runtime, threads, signed_weights=signed_weights), "Benchmark")
        for caveat in found.caveats:
            warn(caveat)
        return found.series()

    def widget(self, tokenizer: Any = None, class_names: Any = None, **filters: Any) -> "Dashboard":
        """The dashboard, which starts its work at once, shown or not.

        It takes `prefixes`, `types`, `output_names` and `metric`, and `background=False` to work in the calling
        thread. The Samples tab shows tokens with a `tokenizer` (anything that has `decode`, or a list of the tokens),
        and classes with `class_names` (a list, or a dict such as `config.id2label`). Without them it shows numbers.

        >>> analysis.widget(prefixes="layer1.").wait()
        """
        from qwidget.widgets.dashboard import Dashboard

        return Dashboard(self, tokenizer=tokenizer, class_names=class_names, **filters)

    def __repr__(self) -> str:
        return self.summary()

    def _ipython_display_(self) -> None:
        from IPython import get_ipython

        if hasattr(get_ipython(), "kernel"):
            self.widget()._ipython_display_()
        else:
            print(self)
