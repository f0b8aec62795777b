import json
import re
from dataclasses import replace
from importlib import import_module

import pytest

from labkit.lessons import CHAPTERS
from labkit.lessons.basics import exercises
from labkit.tasks import Progress, Task, catalogue
from tests.lessons.notebook_cells import NOTEBOOKS


@pytest.mark.parametrize(("number", "chapter"), list(enumerate(CHAPTERS)))
def test_a_chapter_lists_all_its_tasks_as_its_notebook_numbers_them(number, chapter):
    names = vars(import_module(f"labkit.lessons.{chapter}.exercises"))
    tasks = catalogue.tasks()[chapter]
    assert tasks == {name: task for name, task in names.items() if isinstance(task, Task)}
    (notebook,) = NOTEBOOKS.glob(f"{number:02}_*.ipynb")
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    text = "\n".join("".join(cell["source"]) for cell in cells)
    assert list(dict.fromkeys(re.findall(r"(?m)^exercises\.(\w+)\.check\(", text))) == list(tasks)
    for task, title in enumerate(catalogue.by_title(chapter), 1):
        assert re.search(rf"Task {task}[.:] {re.escape(title)}", text, re.IGNORECASE), title
    assert text.rpartition("exercises.")[2].startswith("progress()")


def test_progress_shows_each_tasks_best_result():
    tasks = [replace(exercises.sectors) for _ in range(4)]
    for guess in (7, 64, 7):
        tasks[0].check(guess)
    tasks[1].check(7)
    tasks[2].check(None)
    text = Progress(dict(zip("ABCD", tasks, strict=True)))().text
    assert "passed 1 of 4 tasks" in text
    assert re.findall(r"\| (\d) \| (\w) \| `sectors` \| (.*) \|", text) == [
        ("1", "A", "✓ passed"),
        ("2", "B", "✗ not right yet"),
        ("3", "C", "not solved yet"),
        ("4", "D", "not checked yet"),
    ]


def test_a_number_with_a_comma_or_none_at_all_gets_a_plain_word():
    assert "no comma" in exercises.sectors.check(8, 192).message
    assert exercises.sectors.check().cause == "unsolved"
    assert exercises.sectors.check(guess=64).passed
