"""`labkit grade`: who has passed which tasks. It runs the code in their notebooks."""

import asyncio
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from subprocess import DEVNULL
from threading import Event
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError
from nbformat.v4 import new_code_cell, new_notebook

from labkit import lab
from labkit._tables import counted
from labkit.copies import Version
from labkit.tasks import catalogue
from labkit.tasks.grading.hand_ins import HandIn
from labkit.tasks.task import Grade

_MOST_AT_ONCE = 4  # each may take a gigabyte
# A notebook sees no GPU. Its installers are pointed at a Python that does not exist, so they stop.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "PIP_PYTHON": "/no/python", "UV_PYTHON": "/no/python"}


@dataclass
class Grades:
    notebook: Path
    results: dict[str, dict[str, Grade]] = field(default_factory=dict)  # by chapter, then by task
    problem: str = ""  # why it was not graded, or which of its cells did not run to their end


def grade_all(hand_ins: Sequence[HandIn], seconds: float) -> Iterator[Grades]:
    names = {chapter: list(tasks) for chapter, tasks in catalogue.tasks().items()}
    stop = Event()
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)) as pool:
        try:
            yield from pool.map(partial(_grade, names, seconds, stop), hand_ins)
        finally:  # after a Ctrl-C, each thread ends its own kernel, and the pool waits for that
            stop.set()


def _grade(names: dict[str, list[str]], seconds: float, stop: Event, hand_in: HandIn) -> Grades:
    if hand_in.problem:
        return Grades(hand_in.name, problem=hand_in.problem)
    code = [text if kind == "code" else "" for kind, text in hand_in.cells]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (log := Path(folder, "verdicts.jsonl")).touch()
        problem = _run(code, hand_in.file.resolve().parent, log, seconds, stop)
        logged = dict(map(json.loads, log.read_text().split("\n")[:-1]))
    text = "\n".join(code)

    def grade_of(task: str) -> Grade:
        if task not in logged:
            return Grade("not reached" if re.search(rf"\b{task}\.check\(", text) else "absent")
        grade = Grade(*logged[task])
        return Grade("unsolved") if grade.result == "wrong" and _is_untouched(task, code) else grade

    results = {
        chapter: {task: grade_of(task) for task in tasks}
        for chapter, tasks in names.items()
        if f"lessons.{chapter}" in text or logged.keys() & tasks
    }
    if not results and not problem:
        problem = "has none of the book's tasks"
    return Grades(hand_in.name, results, problem)


def _is_untouched(task: str, code: list[str]) -> bool:
    """Some tasks start from code that runs, and fails its check."""
    answers = {text for text in code if f"def {task}(" in text}
    return bool(answers) and answers <= _our_cells()


@cache
def _our_cells() -> set[str]:
    return {text for notebook in lab.notebooks() for _, text in Version.of_ours(notebook).cells}


class _Client(NotebookClient):
    def output(self, *_: object) -> None:
        """Outputs are dropped, since a cell that prints for ever would fill the memory."""


def _run(code: list[str], modules: Path, log: Path, seconds: float, stop: Event) -> str:
    """Run the cells in a new folder beside the `log` of verdicts. Gives what went wrong."""
    opening = (
        f"import sys; sys.path.append({str(modules)!r}); sys.dont_write_bytecode = True\n"
        f"from labkit.tasks.grading import verdict_log; verdict_log.start({str(log)!r})"
    )
    started, deadline = [0], time.monotonic() + seconds
    problems: list[str] = []

    def raised(cell: object, cell_index: int, execute_reply: dict[str, Any]) -> None:
        error = execute_reply["content"]
        first_line = error["evalue"].partition("\n")[0][:200]
        problems.append(f"cell {cell_index} raised {error['ename']}: {first_line}".rstrip(": "))

    client = _Client(
        new_notebook(cells=[new_code_cell(source) for source in [opening, *code]]),
        timeout_func=lambda _: max(deadline - time.monotonic(), 0.1),
        on_cell_execute=lambda cell, cell_index: started.append(cell_index),
        on_cell_error=raised,
        allow_errors=True,
        shutdown_kernel="immediate",
        store_widget_state=False,
    )
    manager = client.create_kernel_manager()
    manager.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])  # so the kernel is this Python
    manager.transport, manager.ip = "ipc", str(log.with_name("kernel"))
    (scratch := log.with_name("work")).mkdir()
    env = os.environ | _ENVIRONMENT | {"IPYTHONDIR": str(log.parent)}

    async def execute() -> None:
        options = {"cwd": scratch, "env": env, "stdout": DEVNULL, "stderr": DEVNULL}
        running = asyncio.create_task(client.async_execute(False, **options))
        # nbclient cleans up after a cancellation only once it has come to the cells.
        while not running.done() and not (stop.is_set() and len(started) > 1):
            await asyncio.wait([running], timeout=0.1)
        running.cancel()
        await running

    reason = ""
    try:
        asyncio.run(execute())
    except CellTimeoutError:
        reason = f"still running at the time limit of {seconds:g} s"
    except RuntimeError:  # the kernel has died, or never started
        reason = "its process ended"
    if len(problems) > 1:  # the later ones mostly follow from the first
        problems[1:] = [f"{counted(len(problems) - 1, 'later cell')} raised too"]
    return "; ".join(problems + [f"stopped in cell {started[-1]}: {reason}"] * bool(reason))
