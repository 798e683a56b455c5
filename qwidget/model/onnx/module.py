"""An ONNX graph as a torch module, which the engine traces like any other."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qwidget.model.onnx import feeds

if TYPE_CHECKING:
    from qwidget.model.onnx.steps import Program


class OnnxModel(nn.Module):
    """It takes the graph's inputs by name or in order, and returns a dict of its outputs.

    Its parameters are the float constants of the file, under their own names. `program.file` is the file, and
    `program.by_name[name].node` is the node that a call on the tape names in `scope.node`.
    """

    def __init__(
        self,
        program: "Program",
        inputs: Mapping[str, feeds.Input],
        run: Callable[["Program", dict[str, Tensor]], dict[str, Any]],
    ) -> None:
        super().__init__()
        self.program, self.inputs, self._run = program, inputs, run
        self._parameters.update(program.parameters)  # `register_parameter` refuses names with dots

    def forward(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        given = feeds.by_name(self.inputs, args)[0] | kwargs
        return self._run(self.program, feeds.by_name(self.inputs, feeds.fitted(self.inputs, given, "the call"))[0])
