"""Runs inside a notebook's kernel, before its first cell, and logs each verdict as it is given."""

import copy
import json
from functools import partial
from typing import Any

from labkit.tasks import Task, Verdict, catalogue


def start(log: str) -> None:
    for tasks in catalogue.tasks().values():
        for name, task in tasks.items():
            # A copy does the judging, so a notebook that edits a task's trials gains nothing.
            vars(task)["check"] = partial(_check, log, name, copy.copy(task))


def _check(log: str, name: str, task: Task, /, *args: Any, **kwargs: Any) -> Verdict:
    verdict = task.check(*args, **kwargs)
    details = ", ".join(verdict.scorecard.to_improve) if verdict.scorecard else ""
    if any(given is getattr(task, "answer", task) for given in (*args, *kwargs.values())):
        result, details = "copied", "the model answer itself was checked"
    elif verdict.passed:
        result = "efficient" if verdict.efficient else "right"
    elif verdict.cause == "unsolved":
        result = "unsolved"
    else:
        result, details = "wrong", verdict.cause
    with open(log, "a") as file:
        print(json.dumps([name, result, details.replace("_", " ")]), file=file)
    return verdict
