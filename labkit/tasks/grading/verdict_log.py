"""Runs inside a notebook's kernel, before its first cell, and logs each verdict as it is given."""

import copy
import json
from collections.abc import Callable
from functools import partialmethod
from typing import Any

from labkit.tasks import Task, Verdict, catalogue


def start(log: str) -> None:
    """The classes are patched, since reloading a chapter's module makes new tasks."""
    originals = _by_name()
    # A copy does the judging, so a notebook that edits a task's trials gains nothing.
    judges = {name: copy.copy(task) for name, task in originals.items()}

    def check(task: Task, plain: Callable[..., Verdict], /, *args: Any, **kwargs: Any) -> Verdict:
        for name, each in [*originals.items(), *_by_name().items()]:
            if each is task and name in judges:
                verdict = plain(judges[name], *args, **kwargs)
                _record(log, name, task, [*args, *kwargs.values()], verdict)
                return verdict
        return plain(task, *args, **kwargs)

    for kind, plain in {type(task): type(task).check for task in originals.values()}.items():
        kind.check = partialmethod(check, plain)  # type: ignore[method-assign, assignment]


def _by_name() -> dict[str, Task]:
    return {name: task for tasks in catalogue.tasks().values() for name, task in tasks.items()}


def _record(log: str, name: str, task: Task, answers: list[Any], verdict: Verdict) -> None:
    details = ", ".join(verdict.scorecard.to_improve) if verdict.scorecard else ""
    if any(given is getattr(task, "answer", task) for given in answers):
        result, details = "copied", "the model answer itself was checked"
    elif verdict.passed:
        result = "efficient" if verdict.efficient else "right"
    elif verdict.cause == "unsolved":
        result = "unsolved"
    else:
        result, details = "wrong", verdict.cause
    with open(log, "a") as file:
        print(json.dumps([name, result, details.replace("_", " ")]), file=file)
