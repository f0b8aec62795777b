"""`labkit grade`: who has passed which tasks. It runs the code in their notebooks."""

import asyncio
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from subprocess import DEVNULL

from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError
from nbformat.v4 import new_code_cell, new_notebook

from labkit import lab
from labkit.copies import Version
from labkit.tasks import catalogue

# From the best down. A task that is checked several times gets its best.
RESULTS = ("efficient", "right", "wrong", "copied", "unsolved", "not reached", "absent")
_MOST_AT_ONCE = 4  # each may take a gigabyte


@dataclass
class Grades:
    notebook: Path
    results: dict[str, dict[str, str]] = field(default_factory=dict)  # by chapter, then by task
    details: dict[str, str] = field(default_factory=dict)  # by task: the fault, or what is wasted
    stopped: str = ""  # why the notebook did not run to its end


def notebooks_in(paths: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        inside = [path]
        if path.is_dir():
            # Hidden files are Jupyter's checkpoints, or what a Mac adds to an archive.
            inside = [
                each
                for each in sorted(path.rglob("*"))
                if each.suffix.lower() == ".ipynb" and not each.is_dir()
                if not any(part.startswith(".") for part in each.relative_to(path).parts)
            ]
        if not inside:
            raise ValueError(f"{path} has no notebooks")
        for each in inside:
            found.setdefault(each.resolve(), each)
    return list(found.values())


def grade_all(notebooks: Sequence[Path], seconds: float) -> Iterator[Grades]:
    names = {chapter: list(tasks) for chapter, tasks in catalogue.tasks().items()}
    # After a Ctrl-C this pool is not waited for, and nbclient ends its kernels as Python exits.
    with ThreadPool(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)) as pool:
        yield from pool.imap(partial(_grade, names, seconds), notebooks)


def _grade(names: dict[str, list[str]], seconds: float, path: Path) -> Grades:
    try:
        cells = json.loads(path.read_bytes())["cells"]
        code = ["".join(cell["source"]) if cell["cell_type"] == "code" else "" for cell in cells]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        problem = f"cannot be read as a notebook ({type(error).__name__}: {error})"
        return Grades(path, stopped=problem)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (log := Path(folder, "verdicts.jsonl")).touch()
        grades = Grades(path, stopped=_run(code, path.resolve().parent, log, seconds))
        verdicts = map(json.loads, log.read_text().split("\n")[:-1])
    best, text, own_cells = {}, "\n".join(code), Version.of(path).cells
    for name, result, details in sorted(verdicts, key=lambda each: -RESULTS.index(each[1])):
        untouched = result == "wrong" and _is_untouched(name, own_cells)
        best[name], grades.details[name] = ("unsolved", "") if untouched else (result, details)
    for chapter, tasks in names.items():
        if f"lessons.{chapter}" in text or best.keys() & tasks:
            results = grades.results[chapter] = {}
            for name in tasks:
                missing = "not reached" if re.search(rf"\b{name}\.check\(", text) else "absent"
                results[name] = best.get(name, missing)
    if not grades.results and not grades.stopped:
        grades.stopped = "has none of the book's tasks"
    return grades


def _is_untouched(task: str, cells: list[tuple[str, str]]) -> bool:
    """Some tasks start from code that runs, and fails its check."""
    answers = {text for kind, text in cells if kind == "code" and f"def {task}(" in text}
    return bool(answers) and answers <= _our_cells()


@cache
def _our_cells() -> set[str]:
    return {text for notebook in lab.notebooks() for _, text in Version.of_ours(notebook).cells}


class _Client(NotebookClient):
    def output(self, *_: object) -> None:
        """Outputs are dropped, since a cell that prints for ever would fill the memory."""


def _run(code: list[str], modules: Path, log: Path, seconds: float) -> str:
    """Run the cells in a new folder beside the `log` of verdicts. Gives why they stopped early."""
    opening = (
        f"import sys; sys.path.append({str(modules)!r}); sys.dont_write_bytecode = True\n"
        f"from labkit.tasks.grading import verdict_log; verdict_log.start({str(log)!r})"
    )
    started, deadline = [0], time.monotonic() + seconds
    client = _Client(
        new_notebook(cells=[new_code_cell(source) for source in [opening, *code]]),
        timeout_func=lambda _: max(deadline - time.monotonic(), 0.1),
        on_cell_execute=lambda cell, cell_index: started.append(cell_index),
        shutdown_kernel="immediate",
        store_widget_state=False,
    )
    manager = client.create_kernel_manager()
    manager.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])  # so the kernel is this Python
    manager.transport, manager.ip = "ipc", str(log.with_name("kernel"))
    (scratch := log.with_name("work")).mkdir()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": str(log.parent)}
    try:
        asyncio.run(client.async_execute(cwd=scratch, env=env, stdout=DEVNULL, stderr=DEVNULL))
    except CellExecutionError as error:
        first_line = error.evalue.partition("\n")[0][:200]
        reason = f"{error.ename}: {first_line}".removesuffix(": ")
    except CellTimeoutError:
        reason = f"still running at the time limit of {seconds:g} s"
    except RuntimeError:  # the kernel has died, or never started
        reason = "its process ended"
    else:
        return ""
    return f"stopped in cell {started[-1]}: {reason}"
