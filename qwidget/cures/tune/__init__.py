"""The search for the cheapest recipe that meets a target.

    request = parse_request(study, {"SQNR": 30}, dtypes=["qint16"])  # raises QwidgetError; runs nothing
    tuner = Tuner(study, plan, request)
    result = finish(tuner.run())  # a Job[TuneResult]

`tuner.steps` grows while the job runs, and any thread may read it. Each `Step` is a recipe that was measured on the
whole model, with its `cost`, `sqnr`, `values`, `met` and `plan`. `tuner.best` is the one to take so far, also after
the job was dropped. Nothing here touches the history: `history.edit(step.applied_to, request.label)` applies one,
and keeps the edits that were made since the search began.
"""

from qwidget.cures.tune.request import Goal, Request, parse_request
from qwidget.cures.tune.result import Step, TuneResult
from qwidget.cures.tune.search import Tuner

__all__ = ["Goal", "Request", "Step", "TuneResult", "Tuner", "parse_request"]
