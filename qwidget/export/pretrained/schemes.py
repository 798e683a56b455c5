"""Which schemes compressed-tensors takes."""

import torch

from qwidget.numerics.grid import Grid
from qwidget.numerics.scheme import Scheme
from qwidget.sites.layout import Site

_WIDEST = 8
BLOCK_PRESETS = {"mxfp8": "MXFP8A16", "mxfp4": "MXFP4A16", "nvfp4": "NVFP4"}


def objection(site: Site, scheme: Scheme, grid: Grid | None, model_dtype: torch.dtype) -> str | None:
    """Why the format has no form for this weight or input of a layer, and what would fit."""
    dtype, size = scheme.dtype, scheme.group_size
    if not dtype.scaled:
        return f"what is not quantized stays in the model's own dtype, which is not {dtype.name}. What fits is fp32."
    if dtype.bits > _WIDEST:
        return f"its integers have at most {_WIDEST} bits. What fits is qint8, or fp32."
    if size and site.width % size:
        fits = [each for each in range(min(size, site.width), 1, -1) if site.width % each == 0]
        best = next((each for each in fits if each.bit_count() == 1 and each >= 16), next(iter(fits), None))
        cure = f"group_size={best}, or " * bool(best) + "group_size=False"
        return (
            f"groups of {size} do not divide its {site.width} inputs. "
            f"What fits is {'an integer dtype with ' * bool(dtype.block)}{cure}."
        )
    if dtype.block is not None:
        return _block_objection(site, scheme, model_dtype)
    if site.is_weight or site.cache:
        return None
    if scheme.granularity == "channel":
        return "an input has no scales per channel. What fits is per_channel=False, or dynamic='token'."
    if grid is not None and (grid.qmin, grid.qmax) != (dtype.qmin, dtype.qmax):
        return f"an input uses every code of {dtype.name}, and this one does not. What fits is dynamic='token'."
    return None


def _block_objection(site: Site, scheme: Scheme, model_dtype: torch.dtype) -> str | None:
    name = scheme.dtype.name
    plain = f"{'fp8' if scheme.dtype.bits == 8 else 'qint4'} with group_size={scheme.group_size}"
    plain = plain if site.is_weight else "fp8 with dynamic='token'"
    if name not in BLOCK_PRESETS:
        return f"it has no {name}. What fits is {plain}."
    if not site.is_weight and name != "nvfp4":
        return f"it rounds the scales of {name} inputs another way. What fits is {plain}, or fp32."
    if model_dtype != torch.bfloat16:
        return f"it unpacks {name} to bfloat16, and the model is not. What fits is a bfloat16 model, or {plain}."
    return None
