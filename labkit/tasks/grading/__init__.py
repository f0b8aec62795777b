"""`labkit grade`: who has passed which tasks. It runs the code in their notebooks."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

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
    running: list[subprocess.Popen[bytes]] = []
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE))
    try:
        yield from pool.map(lambda path: _grade(path, names, seconds, running), notebooks)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in list(running):
            _kill(process)


def _grade(
    path: Path, names: dict[str, list[str]], seconds: float, running: list[subprocess.Popen[bytes]]
) -> Grades:
    grades = Grades(path)
    try:
        cells = _code_cells(path)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        grades.stopped = f"cannot be read as a notebook ({type(error).__name__}: {error})"
        return grades
    events, ending = _run(path, cells, seconds, running)
    code = "\n".join(cells.values())
    verdicts = [event for event in events if "task" in event]
    verdicts.sort(key=lambda verdict: -RESULTS.index(verdict["result"]))
    best = {verdict["task"]: verdict for verdict in verdicts}
    own_cells = Version.of(path).cells
    for name, verdict in best.items():
        if verdict["result"] == "wrong" and _is_untouched(name, own_cells):
            verdict.update(result="unsolved", details="")
    grades.details = {name: verdict["details"] for name, verdict in best.items()}
    for chapter, tasks in names.items():
        if f"lessons.{chapter}" in code or best.keys() & tasks:
            results = grades.results[chapter] = {}
            for name in tasks:
                missing = "not reached" if re.search(rf"\b{name}\.check\(", code) else "absent"
                results[name] = best[name]["result"] if name in best else missing
    last = events[-1] if events else {}
    if "end" not in last:
        cell = next((f" in cell {each['cell']}" for each in reversed(events) if "cell" in each), "")
        grades.stopped = f"stopped{cell}: {last.get('error', ending)}"
    elif not grades.results:
        grades.stopped = "has none of the book's tasks"
    return grades


def _is_untouched(task: str, cells: list[tuple[str, str]]) -> bool:
    """Some tasks start from code that runs, and fails its check."""
    answers = {text for kind, text in cells if kind == "code" and f"def {task}(" in text}
    return bool(answers) and answers <= _our_cells()


@cache
def _our_cells() -> set[str]:
    return {text for notebook in lab.notebooks() for _, text in Version.of_ours(notebook).cells}


def _code_cells(path: Path) -> dict[int, str]:
    """By their number among all the cells, from 1."""
    cells = enumerate(json.loads(path.read_bytes())["cells"], 1)
    return {
        number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"
    }


def _run(
    path: Path, cells: dict[int, str], seconds: float, running: list[subprocess.Popen[bytes]]
) -> tuple[list[dict[str, str]], str]:
    """What the notebook's process noted as it went, and how it ended."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job, log, scratch = (Path(folder, name) for name in ("cells.json", "log.jsonl", "work"))
        job.write_text(json.dumps(cells))
        log.touch()
        scratch.mkdir()
        module = "labkit.tasks.grading.student"
        process = subprocess.Popen(
            [sys.executable, "-m", module, job, log, path.resolve().parent],
            cwd=scratch,
            env=os.environ
            | {"CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": folder, "MPLBACKEND": "Agg"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        running.append(process)
        try:
            ending = f"its process ended with status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            ending = f"still running at the time limit of {seconds:g} s"
        _kill(process)
        running.remove(process)
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]], ending


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With anything that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
