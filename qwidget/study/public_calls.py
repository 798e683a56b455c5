"""What holds for each request of the user's, whether it is a method of an analysis or a task of the dashboard."""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from qwidget.model.memory import explaining_memory
from qwidget.simulation.scoring.scores import asked_at
from qwidget.study.study import Study

C = TypeVar("C", bound=type)


@contextlib.contextmanager
def answering(study: Study, start: int) -> Iterator[None]:
    """Work on a request that was made at `start`, by `time.perf_counter_ns`. Never hold it across a `yield`.

    Older values of a task metric function are measured again, and running out of memory leaves the study usable.
    """
    with asked_at(start), explaining_memory(functools.partial(_release, study)):
        yield


def public_calls(cls: C) -> C:
    """Make each public method of a class that has a `_study` a request."""

    def as_request(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def request(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            with answering(self._study, time.perf_counter_ns()):
                return method(self, *args, **kwargs)

        return request

    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, as_request(member))
    return cls


def _release(study: Study) -> str:
    if not study.has_model or not (held := study.simulator.cache.size):
        return "The analysis is still usable. "
    study.simulator.cache.shrink()
    return (
        f"The analysis has freed its caches ({held / 1e6:,.1f} MB) and keeps them to half of that from now on, so the "
        "same call may now succeed. "
    )
