"""Runs inside a notebook's kernel, before its first cell, and logs each task's best result."""

import copy
import json
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from labkit.tasks import Task, Verdict, catalogue


def start(log: str) -> None:
    """The class is patched, since reloading a chapter's module makes new tasks."""
    # A copy does the judging, so a notebook that edits a task's trials gains nothing.
    judges = {t.name: copy.copy(t) for tasks in catalogue.tasks().values() for t in tasks.values()}
    plain = Task.check

    def check(task: Task, /, *args: Any, **kwargs: Any) -> Verdict:
        verdict = plain(judge := judges.get(task.name, task), *args, **kwargs)
        with open(log, "a") as file:
            print(json.dumps([judge.name, judge.best]), file=file)
        return verdict

    Task.check = check  # type: ignore[method-assign, assignment]
    _go_on_past_errors(InteractiveShell.instance())


def _go_on_past_errors(shell: Any) -> None:
    """A statement that raises, such as an import from Colab, spares the rest of its cell."""
    plain = shell.run_code

    async def run_code(code: Any, result: Any = None, **options: Any) -> bool:
        # Only a cell's first error is kept in its result.
        await plain(code, None if result and result.error_in_exec else result, **options)
        return False

    shell.run_code = run_code
