"""Loading a checkpoint back, to see that it is the model that was simulated."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.layers import listed
from qwidget.export.pretrained.experts import Place
from qwidget.export.pretrained.modules import QuantizedModule
from qwidget.export.pretrained.packing import encoded_rows, spread
from qwidget.model.environment import drawing_from, measuring
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.trees import take_apart

_FLOAT_SLACK = 1e-3  # of an output's norm
_ROUNDINGS = 8  # of a 16-bit float, which add up over the layers


def check(
    simulator: Simulator,
    plan: Plan,
    modules: Mapping[str, QuantizedModule],
    folder: Path,
    kind: type,
    cast: torch.dtype | None = None,
) -> None:
    """Load it as a `kind`. `cast` is the dtype to which another tool rounded the float tensors, and we did not."""
    example, device = simulator.examples[0], simulator.float_model.device
    simulated = simulator.outputs(0, example, plan.setting)
    draws = drawing_from(example.draws, device) if example.draws else contextlib.nullcontext()
    try:
        with measuring(device), torch.random.fork_rng(devices=[]):
            loaded = _load(kind, simulator.float_model.root, folder).to(device)
            with draws:
                found = dict(zip(simulated, _outputs(simulator, loaded), strict=False))
            for path, module in modules.items():
                if module.weights and not _holds(_weight(loaded, path, module).cpu(), module):
                    raise _refusal(f"the weight of {module.site.name} is not the simulation's", "Set it to fp32.")
    except QwidgetError:
        raise
    except Exception as error:  # the model's own code may raise anything
        cure = "Set the layers that it names to fp32; or this model cannot be stored compressed."
        raise _refusal(f"it fails ({type(error).__name__}: {error})", cure) from error
    # Rounding an input is chaotic, so one code that falls the other way soon gives noise as large as the recipe's own.
    is_exact = (
        simulator.float_model.float_dtype.itemsize > 2
        and not cast
        and not any(each.inputs for each in modules.values())
        and not any(site.cache for site in plan.setting.quantizers)
    )
    for name in plan.layout.main_outputs:
        if name in simulated and not _agree(
            simulated[name], found.get(name), None if is_exact else example.unquantized[name]
        ):
            raise _refusal(
                f"its output {name!r} is not the simulation's",
                "A checkpoint holds the config and the weights: hooks, patched modules and other changes are lost.",
            )


def _refusal(fault: str, cure: str) -> QwidgetError:
    return QwidgetError(f"The checkpoint was not written, because once loaded back {fault}. {cure}")


def _load(kind: Any, model: Any, folder: Path) -> Any:
    loaded, report = kind.from_pretrained(
        folder,
        dtype="auto",
        attn_implementation=model.config._attn_implementation,
        local_files_only=True,
        output_loading_info=True,
    )
    if strays := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        cure = "Set their layers to fp32. If they are in float already, this model cannot be stored compressed."
        raise _refusal(f"these tensors are missing or left over: {listed(strays)}", cure)
    return loaded


def _outputs(simulator: Simulator, model: Any) -> list[Tensor]:
    batch, forward = simulator.examples[0].batch, simulator.float_model.forward
    if forward is not None and batch.is_raw:
        model = functools.partial(forward, model)
    args, kwargs = batch.arguments([tensor.clone() for tensor in batch.tensors])
    return take_apart(model(*args, **kwargs))[2]


def _weight(model: Any, path: str, module: QuantizedModule) -> Any:
    if not module.site.op.is_stacked_expert:
        return model.get_submodule(path).weight
    place = Place.of(path)
    return model.get_parameter(place.tensor)[place.expert]


def _holds(weight: Tensor, module: QuantizedModule) -> bool:
    """To within the rounding of a scale, and of a product, to the model's dtype."""
    codes, scale, zero_point = encoded_rows(module)
    expected, info = (
        (codes - spread(zero_point, codes, module)) * spread(scale, codes, module),
        torch.finfo(weight.dtype),
    )
    return weight.shape == expected.shape and torch.allclose(weight.float(), expected, 2 * info.eps, info.tiny)


def _agree(simulated: Tensor, found: Tensor | None, unquantized: Tensor | None) -> bool:
    if found is None or found.shape != simulated.shape or not torch.equal(found.isfinite(), simulated.isfinite()):
        return False

    def size(x: Tensor) -> float:
        return float(x.nan_to_num(0, 0, 0).norm())

    tolerance = max(_FLOAT_SLACK, _ROUNDINGS * torch.finfo(simulated.dtype).eps) * size(simulated.float())
    if unquantized is not None and unquantized.shape == simulated.shape:
        tolerance += 2 * size(simulated.float() - unquantized.float())
    return size(simulated.float() - found.float()) <= tolerance
