"""Grades for the terminal, and for a spreadsheet."""

import csv
import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from labkit import _tables, lab
from labkit.lessons import CHAPTERS
from labkit.tasks import catalogue
from labkit.tasks.grading import Grades
from labkit.tasks.task import PASSING, RESULTS

_MARKS = dict(zip(RESULTS, "✓~✗c.?-", strict=True))


def as_text(everyone: Sequence[Grades], width: int = 80) -> str:
    """A table for each chapter, the totals, and each hand-in that had a problem."""
    parts, tasks = [], catalogue.tasks()
    for number, chapter in enumerate(CHAPTERS):
        rows = []
        for grades in (each for each in everyone if chapter in each.results):
            results = [grade.result for grade in grades.results[chapter].values()]
            passed = f" {sum(result in PASSING for result in results)} of {len(results)}"
            rows.append([grades.notebook, *map(_MARKS.get, results), passed])
        if rows:
            numbers = (f"{n:2}" for n in range(1, len(tasks[chapter]) + 1))
            parts.append(_fitted([f"chapter {number}, task", *numbers, "passed"], rows, width))
    if parts:
        key = (f"{mark}\N{NO-BREAK SPACE}{result}" for result, mark in _MARKS.items())
        parts.append(textwrap.fill("  ".join(key), width).replace("\N{NO-BREAK SPACE}", " "))
        header = ["passed in chapter", *(f"{n:2}" for n in range(len(CHAPTERS))), "the book"]
        parts.append(_fitted(header, [*_totals(everyone, sum(map(len, tasks.values())))], width))
    problems = (f"{each.notebook}: {each.problem}" for each in everyone if each.problem)
    filled = (textwrap.fill(_tables.printable(p), width, subsequent_indent="  ") for p in problems)
    return "\n\n".join([*parts, "\n".join(filled)]).rstrip()


def _fitted(header: _tables.Row, rows: Sequence[_tables.Row], width: int) -> str:
    """A table in which a name that is too long for the first column stands above its row."""
    rest = _tables.as_text(header[1:], [row[1:] for row in rows], left=0, gap=" ").splitlines()
    names = [_tables.printable(str(row[0])) for row in [header, *rows]]
    room = max((n for n in map(_columns, names) if n + 2 + len(rest[0]) <= width), default=0)
    lines = []
    for name, line in zip(names, rest, strict=True):
        if _columns(name) > room:
            lines += [name[start : start + width] for start in range(0, len(name), width)]
            name = ""
        lines.append(f"{name}{' ' * (room - _columns(name))}  {line}")
    return "\n".join(lines)


def _columns(text: str) -> int:
    """In a terminal a Chinese character takes two columns, and a separate accent none."""
    letters = (each for each in text if not unicodedata.combining(each))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in letters)


def _totals(everyone: Sequence[Grades], tasks: int) -> Iterator[_tables.Row]:
    for reader, notebooks in _by_reader(everyone).items():
        passed: dict[str, set[str]] = defaultdict(set)
        for chapter, grades in (pair for each in notebooks for pair in each.results.items()):
            passed[chapter] |= {task for task, grade in grades.items() if grade.result in PASSING}
        counts = [len(passed[chapter]) if chapter in passed else "-" for chapter in CHAPTERS]
        yield [reader, *counts, f" {sum(map(len, passed.values()))} of {tasks}"]


def _by_reader(everyone: Sequence[Grades]) -> dict[Path, list[Grades]]:
    """A folder is one reader's, unless it has a chapter twice.

    Then the notebooks that belong together are those whose names differ only in the book's own
    part, as with `ann_00_start_here.ipynb` and `ann_01_ring_conv1d.ipynb`.
    """
    ours = "|".join(rf"{notebook.stem}(\.new(-\d+)?)?" for notebook in lab.notebooks())
    chapters: dict[Path, list[str]] = defaultdict(list)
    readers = defaultdict(list)
    for each in everyone:
        chapters[each.notebook.parent] += each.results
    for each in (each for each in everyone if each.results):
        folder, name = each.notebook.parent, each.notebook.name
        is_shared = len(set(chapters[folder])) < len(chapters[folder])
        readers[folder / (re.sub(ours, "*", name) if is_shared else "*")].append(each)
    return readers


def write_csv(everyone: Sequence[Grades], file: TextIO) -> None:
    """A row for each task of each notebook, and one for a notebook that has none."""
    columns = "notebook chapter task result passed efficient details problem number title"
    writer = csv.writer(file)
    writer.writerow(columns.split())
    for grades in everyone:
        name, problem = _never_a_formula(grades.notebook), _never_a_formula(grades.problem)
        if not grades.results:
            writer.writerow([name, "", "", "", 0, 0, "", problem, "", ""])
        for chapter, results in grades.results.items():
            for number, (title, task) in enumerate(catalogue.by_title(chapter).items(), 1):
                result, details = results[task.name]
                flags = int(result in PASSING), int(result == "efficient")
                texts = _never_a_formula(details), problem, number, title
                writer.writerow([name, chapter, task.name, result, *flags, *texts])


def _never_a_formula(text: object) -> str:
    text = _tables.printable(str(text))
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text[:1].isdigit() else text
