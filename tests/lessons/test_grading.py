import csv
import json
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from labkit.cli import main
from labkit.lessons.basics import exercises
from labkit.tasks import catalogue, grading
from labkit.tasks.grading import Grades, hand_ins, tables
from labkit.tasks.task import Grade
from tests.lessons.notebook_cells import code_cells
from tools.cells import solution_code

START = """%matplotlib inline
import triton, triton.language as tl
from labkit.lessons.basics import exercises
open("stray.txt", "w").close()"""
SCALE = solution_code(exercises.scale) + "exercises.scale.check(scale)"
WRONG = SCALE.replace("a * tl.load", "tl.load")
TWICE = SCALE.replace("    # The last", "    for _ in range(2):\n     #").replace(
    "    tl.st", "     tl.st"
)
GUESS = "exercises.sectors.check(64)"


def save(path, *sources, encoding="utf-8"):
    tick = [{"output_type": "stream", "name": "stdout", "text": "✓ Right"}]
    cells = [{"cell_type": "code", "source": [text], "outputs": tick} for text in sources]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"cells": cells, "nbformat": 4}), encoding=encoding)


def graded(name, chapter, *passed):
    tasks = catalogue.tasks()[chapter]
    results = {task: Grade("right" if task in passed else "unsolved") for task in tasks}
    return Grades(Path(name), {chapter: results})


def grade(*options, status=0):
    assert main(["grade", ".", "--csv", "grades.csv", *options]) == status
    with open("grades.csv", encoding="utf-8-sig") as file:
        return {(row["notebook"], row["task"]): row for row in csv.DictReader(file)}


def test_a_class_is_judged_afresh_and_its_files_are_left_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    raising = f"1 / 0\nfrom google.colab import drive\n{GUESS}"
    save(tmp_path / "=1+1.ipynb", START, SCALE, WRONG, raising, encoding="utf-8-sig")
    tampering = "exercises.scale.trials = lambda rng: iter(())"
    borrowing = "exercises.reverse.check(exercises.reverse.answer)"
    reloading = "import importlib; importlib.reload(exercises)\n"
    no_pip = "import subprocess, sys; assert subprocess.call([sys.executable, '-mpip', 'list'])"
    cells = START, tampering, WRONG, borrowing, no_pip, reloading + GUESS
    save(tmp_path / "Zoë/a.ipynb", *cells)
    opening, *cells = code_cells("02_gather_copy")
    pick_rows, wide = (next(c for c in cells if f"def {n}(" in c) for n in ("pick_rows", "wide"))
    pick_rows = pick_rows.replace("\n", "\r\n")
    save(tmp_path / "b.ipynb", opening, pick_rows, wide.replace("c < width", "c <= width"))
    save(tmp_path / ".ipynb_checkpoints/old.ipynb", START)
    (tmp_path / "cut.ipynb").write_text('{"cells": [')
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    rows = grade()
    first = {task: row for (name, task), row in rows.items() if name == "'=1+1.ipynb"}
    assert [first[task]["result"] for task in ("scale", "sectors", "reverse")] == [
        "efficient", "efficient", "absent",
    ]  # fmt: skip
    assert list(first)[:3] == ["index_squares", "scale", "sectors"]
    assert (first["sectors"]["number"], first["sectors"]["title"]) == ("3", "Predict the sectors")
    assert first["scale"]["problem"] == "cell 4 raised ZeroDivisionError: division by zero"
    second = [rows["Zoë/a.ipynb", task]["result"] for task in ("scale", "reverse", "sectors")]
    assert second == ["wrong", "copied", "efficient"]
    assert not rows["Zoë/a.ipynb", "scale"]["problem"]
    assert [rows["b.ipynb", t]["result"] for t in ("pick_rows", "wide")] == ["unsolved", "wrong"]
    assert "cannot be read" in rows["cut.ipynb", ""]["problem"]
    assert len({name for name, _ in rows}) == 4
    (tmp_path / "grades.csv").unlink()
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()} == before
    table = capsys.readouterr().out
    assert "ZeroDivisionError" in table and "1 of" in table


@pytest.mark.sweep
@pytest.mark.broad
def test_a_notebook_that_hangs_or_dies_keeps_what_it_had_reached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "hangs.ipynb", START, TWICE, "while True: pass", GUESS)
    save(tmp_path / "dies.ipynb", START, GUESS, "import os; os.abort()")
    rows = grade("--timeout", "30")
    assert rows["hangs.ipynb", "scale"]["passed"] == rows["dies.ipynb", "sectors"]["passed"] == "1"
    assert "cell 3: still running" in rows["hangs.ipynb", "scale"]["problem"]
    assert "cell 3: its process ended" in rows["dies.ipynb", "scale"]["problem"]


def test_every_hand_in_is_a_notebook_or_is_named(tmp_path):
    (folder := tmp_path / "class").mkdir()
    for name in ("a.ipynb.txt", "no_extension"):
        save(folder / name, START)
    (folder / "b.pdf").write_bytes(b"%PDF\xff")
    (folder / "cut.zip").write_bytes(b"PK")
    with zipfile.ZipFile(folder / "hw.zip", "w") as archive:
        archive.write(folder / "no_extension", "c.ipynb")
        archive.writestr("__MACOSX/._c.ipynb", "")
    zipfile.ZipFile(folder / "empty.zip", "w").close()
    (folder / "late").mkdir()
    (folder / "unsaved" / ".ipynb_checkpoints").mkdir(parents=True)
    save(folder / "unsaved" / ".ipynb_checkpoints" / "a-checkpoint.ipynb", START)
    zipped = Path(shutil.make_archive(folder, "zip", folder))
    for path in (folder, zipped):
        found = hand_ins.find([path, path], tmp_path)
        assert {str(each.name.relative_to(path)): each.problem[:17] for each in found} == {
            "a.ipynb.txt": "",
            "b.pdf": "is not a notebook",
            "cut.zip": "cannot be unzippe",
            "empty.zip": "has no notebooks",
            "hw.zip/c.ipynb": "",
            "late": "is a folder with ",
            "no_extension": "",
            "unsaved": "is a folder with ",
        }


def test_an_interruption_keeps_the_grades_so_far(tmp_path, monkeypatch):
    def interrupted(found, seconds):
        yield graded(found[0].name, "basics", "scale")
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grading, "grade_all", interrupted)
    for name in "ab":
        save(tmp_path / f"{name}.ipynb", START)
    rows = grade(status=130)
    assert rows["a.ipynb", "scale"]["passed"] == "1"
    assert "interruption" in rows["b.ipynb", ""]["problem"]


def test_bad_arguments_are_refused_before_anything_runs(tmp_path, capsys):
    save(notebook := tmp_path / "a.ipynb", START)
    (empty := tmp_path / "empty").mkdir()
    (damaged := tmp_path / "b.ipynb.txt").write_text('{"cells": [')
    for arguments, problem in [
        ([tmp_path / "none"], "does not exist"),
        ([empty], "has no notebooks"),
        ([notebook, "--csv", notebook], "overwrite a notebook"),
        ([damaged, "--csv", damaged], "overwrite a notebook"),
        ([notebook, "--csv", empty], "directory"),
        ([notebook, "--timeout", "0"], "above 0"),
    ]:
        assert main(["grade", *map(str, arguments)]) == 2
        assert problem in capsys.readouterr().err


def test_a_students_text_cannot_steer_the_terminal():
    assert "\x1b" not in tables.as_text([Grades(Path("\x1b[2J.ipynb"), problem="\x1b[31m")])


def test_the_totals_add_up_each_readers_chapters_and_nobody_elses():
    text = tables.as_text(
        [
            graded("ann/first.ipynb", "basics", "scale", "sectors"),
            graded("ann/third.ipynb", "gather", "wide"),
            graded("flat/bo_00_start_here.ipynb", "basics", "scale"),
            graded("flat/bo_02_gather_copy.ipynb", "gather", "wide"),
            graded("flat/cy_00_start_here.ipynb", "basics", "reverse"),
            graded("own/00_start_here.ipynb", "basics", "scale", "reverse"),
            graded("own/00_start_here.new.ipynb", "basics", "scale", "sectors"),
        ]
    )
    rows = [line.split() for line in text.partition("the book\n")[2].splitlines()]
    assert {row[0]: (*row[1:4], row[-3]) for row in rows} == {
        "ann/*": ("2", "-", "1", "3"),
        "flat/bo_*.ipynb": ("1", "-", "1", "2"),
        "flat/cy_*.ipynb": ("1", "-", "-", "1"),
        "own/*.ipynb": ("3", "-", "-", "3"),
    }
    assert rows[0][-1] == str(sum(map(len, catalogue.tasks().values())))
    assert text.splitlines()[1].split()[1:5] == [".", "~", "~", "."]


@pytest.mark.parametrize("width", [60, 80])
def test_the_tables_fit_the_terminal_and_keep_every_name_whole(width):
    names = ["a.ipynb", "class.zip/" + "a student of many names/" * 3 + "04_atomics.ipynb"]
    everyone = [graded(name, "atomics", "runs") for name in names]
    everyone[1].problem = "cell 3 raised " + "an error " * 20
    lines = tables.as_text(everyone, width).splitlines()
    assert max(map(len, lines)) <= width and names[1] in "".join(lines)


def test_names_line_up_by_their_width_in_a_terminal():
    names = "张伟伟伟伟伟伟伟伟伟", "Zoe\N{COMBINING DIAERESIS}"
    lines = tables.as_text([graded(name, "basics") for name in names]).splitlines()
    assert (lines[1].index(".") + 10, lines[2].index(".") - 1) == (lines[0].index("1"),) * 2


@pytest.mark.broad
def test_ctrl_c_ends_the_kernels_and_prints_no_traceback(tmp_path):
    note = tmp_path / ".pid"
    save(
        tmp_path / "a.ipynb",
        f"import os; print(os.getpid(), file=open('{note}', 'w'))",
        "while 1: 0",
    )
    command = [sys.executable, "-c", "import sys, labkit.cli; sys.exit(labkit.cli.main())"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "grade", tmp_path], **pipes) as grader:
        while grader.poll() is None and not (note.exists() and note.read_text()):
            time.sleep(0.1)
        grader.send_signal(signal.SIGINT)
        out, err = grader.communicate(timeout=60)
    assert (grader.returncode, err) == (130, "") and "interruption" in out
    assert not Path("/proc", note.read_text().strip()).exists()
