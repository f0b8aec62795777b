"""Grades for the terminal, and for a spreadsheet."""

import csv
from collections.abc import Sequence
from typing import TextIO

from labkit import _tables
from labkit.lessons import CHAPTERS
from labkit.tasks.grading import Grades

_PASSING = ("efficient", "right")


def as_text(everyone: Sequence[Grades]) -> str:
    """A table for each chapter, and then each hand-in that had a problem."""
    parts = []
    for chapter in CHAPTERS:
        if not (present := [each for each in everyone if chapter in each.results]):
            continue
        rows = []
        for grades in present:
            results = list(grades.results[chapter].values())
            passed = f"{sum(result in _PASSING for result in results)} of {len(results)}"
            rows.append([grades.notebook, passed, *results])
        parts.append(_tables.as_text([chapter, "passed", *present[0].results[chapter]], rows))
    if problems := [f"{each.notebook}: {each.problem}" for each in everyone if each.problem]:
        parts.append("\n".join(map(_tables.printable, problems)))
    return "\n\n".join(parts)


def write_csv(everyone: Sequence[Grades], file: TextIO) -> None:
    """A row for each task of each notebook, and one for a notebook that has none."""
    writer = csv.writer(file)
    writer.writerow(
        ["notebook", "chapter", "task", "result", "passed", "efficient", "details", "problem"]
    )
    for grades in everyone:
        tasks = [(c, *task) for c, results in grades.results.items() for task in results.items()]
        for chapter, task, result in tasks or [("", "", "")]:
            flags = int(result in _PASSING), int(result == "efficient")
            texts = grades.notebook, grades.details.get(task, ""), grades.problem
            name, details, problem = map(_never_a_formula, texts)
            writer.writerow([name, chapter, task, result, *flags, details, problem])


def _never_a_formula(text: object) -> str:
    text = _tables.printable(str(text))
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text[:1].isdigit() else text
