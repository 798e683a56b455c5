"""Their file as ONNX Runtime really runs it, with its optimizer and its integer kernels."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.model.onnx.reading import OnnxFile
from qwidget.model.onnx.runtime import open_session, run_session, with_outputs
from qwidget.numerics.grid import Grid
from qwidget.numerics.transforms import Scaling, Transform
from qwidget.sites.given.onnx.coded import Mark
from qwidget.sites.given.onnx.matching import Matching
from qwidget.sites.given.source import RealRun
from qwidget.tape.graph import producer_of
from qwidget.tape.tape import Port, Tape


class _Tensor(NamedTuple):
    name: str
    grid: Grid | None  # if it holds codes
    factor: Tensor | None


class RealModel:
    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._names = {name for node in file.proto.graph.node for name in node.output}
        self._tensors: dict[Port, _Tensor] = {}  # for the results of the float model

    def note_results(self, matching: Matching, theirs: Tape) -> None:
        for port, held in matching.results.items():
            names = theirs.named.get(theirs.slot(port) or -1, [])
            ours = producer_of(matching.run.tape, held.slot)
            if names and names[-1] in self._names and ours is not None and not held.marks and not held.grid:
                self._tensors.setdefault(ours, _Tensor(names[-1], None, held.factor))

    def note_marks(self, marks: Mapping[Port, Mark], transforms: Mapping[Port, Transform]) -> None:
        """Asking for a tensor before its quantizer would keep the runtime from picking an integer kernel."""
        for port, mark in marks.items():
            if port.is_result and mark.name in self._names:
                moved = transforms.get(port)
                self._tensors[port] = _Tensor(
                    mark.name, mark.grid, moved.factor if isinstance(moved, Scaling) else None
                )

    def run(self, feeds: Mapping[str, Tensor], results: Collection[Port], settings: Mapping[str, str] = {}) -> RealRun:
        wanted = {port: self._tensors[port] for port in results if port in self._tensors}
        file, names = self._file, [each.name for each in wanted.values()]
        model = file.path if file.path and not names else with_outputs(file.proto, names).SerializeToString()
        found = run_session(open_session(model, optimized=True, settings=settings), feeds)
        outputs = {each.name: found[each.name] for each in file.proto.graph.output}
        tensors = {port: _as_float(found[each.name], each) for port, each in wanted.items()}
        return RealRun(outputs, {port: x for port, x in tensors.items() if x is not None})


def _as_float(x: Tensor, tensor: _Tensor) -> Tensor | None:
    if not isinstance(x, Tensor):
        return None
    if not x.is_floating_point():
        if tensor.grid is None:
            return None
        grid = tensor.grid
        scale, zero_point = (grid.spread(torch.tensor(each), x) for each in (grid.scale, grid.zero_point))
        x = (x.float() - zero_point) * scale
    return x if tensor.factor is None else x / tensor.factor.cpu()
