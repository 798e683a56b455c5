"""Running compiled code eagerly in this thread, so that the tracer sees its calls, while other threads compile."""

import contextlib
import importlib.machinery
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_EVAL_FRAME = "torch._dynamo.eval_frame"


class _Stance:
    """`torch.compiler.set_stance("force_eager")` for one thread. Torch's own is global."""

    def __init__(self, others: Any, threads: set[int]) -> None:
        self.others, self._threads = others, threads

    def __getattr__(self, name: str) -> Any:
        is_eager = name == "stance" and threading.get_ident() in self._threads
        return "force_eager" if is_eager else getattr(self.others, name)


class _AfterImport:
    """Importing the compiler takes seconds, so that is left to a model that compiles as it runs, as `cond` does."""

    def __init__(self, then: Callable[[Any], None]) -> None:
        self._then = then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _EVAL_FRAME else None
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: execute(module) or self._then(module)
        return spec


@contextlib.contextmanager
def compilers_off() -> Iterator[None]:
    threads = {threading.get_ident()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.callback(threads.clear)

        def take_stance(eval_frame: Any) -> None:
            stance = eval_frame._stance = _Stance(eval_frame._stance, threads)

            @stack.callback
            def leave() -> None:
                if eval_frame._stance is stance:  # else another thread has set its own meanwhile
                    eval_frame._stance = stance.others

        if _EVAL_FRAME in sys.modules:
            take_stance(importlib.import_module(_EVAL_FRAME))  # which waits for an import that is under way
        else:
            sys.meta_path.insert(0, finder := _AfterImport(take_stance))
            stack.callback(sys.meta_path.remove, finder)
        yield
