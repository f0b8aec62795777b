"""The process that runs one notebook's cells, and notes each verdict as it is given."""

import copy
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from labkit.tasks import Task, Verdict, catalogue


def main(job: str, log: str, folder: str) -> None:
    def note(**event: object) -> None:
        with open(log, "a") as file:
            print(json.dumps(event), file=file)

    for tasks in catalogue.tasks().values():
        for name, task in tasks.items():
            # A copy does the judging, so a notebook that edits a task's trials gains nothing.
            vars(task)["check"] = _noting(name, copy.copy(task), note)
    sys.path.append(folder)
    sys.dont_write_bytecode = True
    shell = InteractiveShell.instance()
    vars(shell)["enable_gui"] = lambda gui=None: None  # for `%matplotlib inline`
    for number, source in json.loads(Path(job).read_text()).items():
        note(cell=number)
        result = shell.run_cell(source, store_history=True)
        if (error := result.error_before_exec or result.error_in_exec) is not None:
            first_line = str(error).partition("\n")[0][:200]
            note(error=f"{type(error).__name__}: {first_line}".removesuffix(": "))
            break
    else:
        note(end=True)
    os._exit(0)  # without waiting for threads that the notebook left behind


def _noting(name: str, task: Task, note: Callable[..., None]) -> Callable[..., Verdict]:
    judge = task.check

    def check(*args: Any, **kwargs: Any) -> Verdict:
        verdict = judge(*args, **kwargs)
        details = ", ".join(verdict.scorecard.to_improve) if verdict.scorecard else ""
        if any(given is getattr(task, "answer", task) for given in (*args, *kwargs.values())):
            result, details = "copied", "the model answer itself was checked"
        elif verdict.passed:
            result = "efficient" if verdict.efficient else "right"
        elif verdict.cause == "unsolved":
            result = "unsolved"
        else:
            result, details = "wrong", verdict.cause
        note(task=name, result=result, details=details.replace("_", " "))
        return verdict

    return check


if __name__ == "__main__":
    main(*sys.argv[1:])
