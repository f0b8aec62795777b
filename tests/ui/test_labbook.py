import dataclasses
import html
import itertools
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from multiprocessing import get_context

import pytest
import torch

from labkit import bench, cli, ui
from labkit.bench import report
from labkit.bench.labbook import entries
from labkit.lessons.basics import steps
from labkit.ui import stopwatch
from labkit.ui.picture import Sheet

CASES = [case for case in cli.all_cases().values() if case.chapter == "basics"]
MARKUP = '<img src=x onerror="alert(1)"> $\\frac{ **é 漢字\nsecond line'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labbook.jsonl"


def runs_in(path):
    return [list(run) for _, run in itertools.groupby(bench.read(path), lambda r: r.run)]


def shipped(**changes):
    run = report.latest(bench.recordings("basics"))[CASES[0].name]
    return [dataclasses.replace(record, **changes) for record in run]


def save(explorer, prediction="", note=""):
    explorer.form.prediction.value, explorer.form.note.value = prediction, note
    explorer.form.button.click()


def test_a_saved_run_comes_back_with_its_words_as_text(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    explorer = ui.BenchmarkExplorer(CASES)
    assert not path.exists()
    save(explorer, "twice as fast", MARKUP)
    saved = bench.read(path)
    stamp = {"run": saved[0].run, "saved": saved[0].saved, "run_size": len(saved)}
    stamp |= {"shipped": True, "against": "", "swept": "one Triton kernel"}
    assert saved == shipped(prediction="twice as fast", note=MARKUP, **stamp)
    assert abs(datetime.fromisoformat(saved[0].saved) - datetime.now(UTC)) < timedelta(minutes=1)
    assert explorer.form.note.value == ""
    for shown in (explorer, ui.BenchmarkExplorer(CASES, path)):
        assert shown.runs.controls["run"].label.startswith("your book: ")
        assert "Prediction:</b> twice as fast" in shown._entry.value
        assert f"Note:</b> {html.escape(MARKUP)}" in shown._entry.value
        assert "<img" not in shown._entry.value


def test_another_cards_run_is_drawn_over_the_shipped_one(path):
    bench.append(path, shipped(run="mine", card="Laptop $GPU^{", method="$\\bad{")[1:2])
    bench.append(path, shipped(run="mine", card="Laptop $GPU^{"))
    explorer = ui.BenchmarkExplorer(CASES, path)
    assert explorer.runs.picture.notes[0].startswith("Laptop")
    assert shipped()[0].origin in explorer.runs.picture.notes[1]
    overlaid, explorer.runs.controls["against"].label = explorer.runs.picture.png, "nothing"
    assert explorer.runs.error is None and explorer.runs.picture.png != overlaid


def test_entries_differ_by_label_and_none_is_drawn_against_itself(path):
    for note in ("first\nthought", "", ""):  # as three books that were joined would have it
        entries.save(path, shipped(), "", note)
    explorer = ui.BenchmarkExplorer(CASES, path)
    save(explorer, note="more")
    labels = [label for label, _ in explorer.runs.controls["run"].options]
    assert len(set(labels)) == 4 and labels[2].endswith("“first thought”")
    assert explorer.runs.controls["against"].label == "nothing"
    assert "Saved" in explorer.form.outcome.value
    explorer.case.index = 1
    assert explorer.form.outcome.value == ""


def test_a_shipped_run_is_saved_once_and_stays_marked_as_ours(path, capsys):
    for note, outcome in (("first", "Saved"), ("", "already"), ("second", "Added to this run's")):
        explorer = ui.BenchmarkExplorer(CASES, path)  # as after a restart
        explorer.runs.controls["run"].index = len(explorer.runs.controls["run"].options) - 1
        save(explorer, note=note)
        assert outcome in explorer.form.outcome.value.replace("&#x27;", "'")
    (entry,) = entries.load(path).entries
    assert [words.note for words in entry.words] == ["first", "second"]
    assert "labkit's recording on NVIDIA" in explorer.runs.controls["run"].label
    assert "labkit's recording on NVIDIA" in html.unescape(explorer._entry.value)
    bench.append(
        path, [dataclasses.replace(r, run="b", card="since replaced") for r in entry.records]
    )
    bench.append(path, shipped(run="saved by labkit 0.2"))
    bench.append(path, shipped(run="mine", card="Laptop"))
    assert cli.main(["bench", "--book", str(path)]) == 0
    printed = capsys.readouterr().out
    assert printed.count("labkit's recording on") == 3 and "UTC, Laptop" in printed


def test_the_newest_run_comes_first_and_the_chosen_cards_stay_from_case_to_case(path):
    for card, month in (("new", 12), ("old", 11)):
        records = bench.recordings("basics")
        changes = {"card": card, "date": f"2026-{month}-01T00:00:00+00:00"}
        bench.append(path, [dataclasses.replace(r, run=card + r.run, **changes) for r in records])
    explorer = ui.BenchmarkExplorer(CASES, path)
    run, against = explorer.runs.controls["run"], explorer.runs.controls["against"]
    assert run.label.startswith("your book: new") and against.label.startswith("shipped")
    run.index, against.index = 1, 1
    explorer.case.index = 1
    assert run.label.startswith("your book: old") and against.label.startswith("your book: new")


def test_a_double_click_saves_one_entry_and_a_later_note_joins_it(path):
    explorer = ui.BenchmarkExplorer(CASES, path)
    save(explorer, "a tie", "it was not")
    before = path.read_bytes()
    explorer.form.button.click()
    assert path.read_bytes() == before and "Saved" in explorer.form.outcome.value
    explorer = ui.BenchmarkExplorer(CASES, path)
    save(explorer, note="and now I know why")
    (entry,) = entries.load(path).entries
    assert entry.prediction == "a tie" and len(entry.records) == len(shipped())
    assert entry.note.startswith("it was not\nAdded 20") and entry.note.endswith("know why")
    assert all(words in explorer._entry.value for words in ("a tie", "was not", "know why"))


def test_a_run_with_a_shipped_runs_id_is_offered_beside_it(path):
    bench.append(path, shipped(card="mine"))
    explorer = ui.BenchmarkExplorer(CASES, path)
    assert explorer.runs.picture.notes[0].startswith("mine")
    assert shipped()[0].origin in explorer.runs.picture.notes[1]


def test_ours_against_yours_stays_even_past_a_case_that_you_have_not_measured(path):
    measured = [r for r in bench.recordings("basics") if r.case != CASES[1].name]
    bench.append(path, [dataclasses.replace(r, run=f"my{r.run}", card="mine") for r in measured])
    explorer = ui.BenchmarkExplorer(CASES, path)
    case, (run, against, _) = explorer.case, explorer.runs.controls.values()
    run.index, against.index = 1, 1
    case.index = 1
    assert explorer.runs.picture.notes[-1] == "There is no run of this case on mine."
    case.index = 2
    assert run.label.startswith("shipped") and against.label.startswith("your book: mine")
    against.label, case.index, run.index, case.index = "nothing", 3, 0, 4
    assert run.label.startswith("your book") and against.label == "nothing"


def test_a_saved_note_is_marked_on_its_case_and_keeps_its_label_when_books_are_joined(path):
    explorer = ui.BenchmarkExplorer(CASES, path, opens_on=CASES[2].name)
    save(explorer, note="look here")
    marked = [text for text, _ in explorer.case.options if "in your book" in text]
    assert marked == [f"[1 in your book] {CASES[2].title}"] == [explorer.case.label]
    label, first = explorer.runs.controls["run"].label, bench.read(path)[0]
    assert f"saved {first.saved[:10]} {first.saved[11:16]}" in label and "look here" in label
    bench.append(path, [dataclasses.replace(first, run="older", saved="2020-01-01")])
    assert ui.BenchmarkExplorer(CASES[2], path).runs.controls["run"].label == label
    with pytest.raises(ValueError, match="'tiny' is not among"):
        ui.BenchmarkExplorer(CASES, path, opens_on="tiny")


def test_a_comparison_shows_or_explains_what_only_one_run_has(path, monkeypatch):
    plain = [r for r in shipped(run="mine", card="mine") if not r.config]
    bench.append(path, [*plain, dataclasses.replace(plain[1], method="my_kernel", role="reader")])
    explorer = ui.BenchmarkExplorer(CASES, path)
    assert "The other run did not try my_kernel." in explorer.runs.picture.notes
    assert (
        "This run has no sweep of one Triton kernel over block sizes."
        in explorer.runs.picture.notes
    )
    monkeypatch.setattr(Sheet, "finish", lambda sheet, _: figures.append(sheet.figure) or picture)
    figures, picture = [], explorer.runs.picture
    explorer.runs.controls["run"].index, explorer.runs.controls["against"].index = 1, 1
    bars, _ = figures[-1].axes
    assert bars.get_yticklabels()[-1].get_text() == "my_kernel"
    assert bars.texts[-1].get_text().startswith("not in this run, against ")


def test_a_menu_of_one_sweep_is_hidden(path):
    assert ui.BenchmarkExplorer(CASES, path).runs.controls["swept"].layout.display == "none"
    several = cli.all_cases()["gather/wide"]
    assert ui.BenchmarkExplorer(several, path).runs.controls["swept"].layout.display is None


def test_a_book_is_read_once_and_again_when_it_changes(path, monkeypatch):
    bench.append(path, shipped(run="mine"))
    scans, scan = [], entries.scan
    monkeypatch.setattr(entries, "scan", lambda path: scans.append(path) or scan(path))
    explorer, _ = ui.BenchmarkExplorer(CASES, path), ui.LabBookView(path)
    explorer.case.index = 1
    assert scans.count(path) == 1
    bench.append(path, shipped(run="new"))
    explorer.case.index = 0
    assert scans.count(path) == 2 and len(explorer.runs.controls["run"].options) == 3


def test_a_double_click_measures_once(path, monkeypatch):
    monkeypatch.setattr(stopwatch, "gpu", lambda: torch.device("meta"))
    explorer, runs = ui.BenchmarkExplorer(CASES, path), iter("ab")
    monkeypatch.setattr(bench, "measure", lambda *_, **__: shipped(run=next(runs), card="mine"))
    for _ in range(2):
        explorer.bar.start.click()
    sources = [label.split(":")[0] for label, _ in explorer.runs.controls["run"].options]
    assert sources == ["not saved", "shipped"]
    save(explorer, note="mine")
    sources = [label.split(":")[0] for label, _ in explorer.runs.controls["run"].options]
    assert sources == ["your book", "shipped"] and bench.read(path)[0].card == "mine"


def test_a_measurement_that_raises_shows_its_error(path, monkeypatch):
    monkeypatch.setattr(bench, "measure", lambda *_, **__: 1 / 0)
    explorer = ui.BenchmarkExplorer(CASES, path)
    explorer.measure()
    assert "ZeroDivisionError" in explorer._failure.value and explorer.bar.count.value == ""


def test_a_note_that_cannot_be_written_stays_in_its_box(path):
    explorer = ui.BenchmarkExplorer(CASES, path)
    save(explorer, note="half of \ud83d")
    assert "Not saved" in explorer.form.outcome.value and not path.exists()
    assert explorer.form.note.value == "half of \ud83d"


def test_a_function_that_is_not_yet_measured_is_named(path):
    explorer = ui.BenchmarkExplorer(CASES[0].plus(torch.add, "mine"), path)
    assert explorer.runs.picture.notes[-1].startswith("mine is not in this run")


def test_two_explorers_only_append_and_see_each_other(path):
    first, second = (ui.BenchmarkExplorer(CASES, path) for _ in range(2))
    save(first, note="one")
    before = path.read_bytes()
    save(second, note="two")
    assert path.read_bytes().startswith(before)
    (entry,) = entries.load(path).entries
    assert [words.note for words in entry.words] == ["one", "two"]
    assert len(second.runs.controls["run"].options) == 2


def test_processes_that_save_at_once_tear_nothing(path):
    runs = [shipped(run=str(i), note="x" * 3000) for i in range(40)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(bench.append, [path] * len(runs), runs))
    assert sorted(runs_in(path), key=lambda run: int(run[0].run)) == runs


def test_bad_lines_are_shown_by_number_and_the_rest_is_kept(path):
    bench.append(path, shipped(run="mine")[:2])
    with path.open("a") as file:
        file.write('{"format": 7}\n' + "[" * 100_000 + '\n{"format": 1, "ru')
    explorer = ui.BenchmarkExplorer(CASES, path)
    problems = explorer._problems.value
    assert "line 3 skipped: format 7 needs a newer labkit" in problems
    assert "line 4 skipped" in problems and "line 5 skipped: not valid JSON" in problems
    save(explorer, note="after the tear")
    assert explorer.runs.error is None and "after the tear" in explorer._entry.value


def test_a_book_that_cannot_be_written_keeps_the_note(path):
    path.mkdir()
    explorer = ui.BenchmarkExplorer(CASES, path)
    save(explorer, note="precious")
    assert "cannot be read" in explorer._problems.value
    assert "Not saved" in explorer.form.outcome.value
    assert explorer.form.note.value == "precious"


def test_a_function_joins_a_case_and_a_bare_kernel_is_refused():
    case = CASES[0].plus(torch.add, "mine")
    assert [m.name for m in case.methods] == [*(m.name for m in CASES[0].methods), "mine"]
    assert case.methods[-1].prepare(torch.ones(1), torch.ones(1))() == 2
    with pytest.raises(ValueError, match="'mine' already"):
        case.plus(torch.add, "mine")
    with pytest.raises(TypeError, match="launches your kernel"):
        case.plus(steps.add_relu_kernel)


@pytest.mark.gpu
def test_measuring_a_readers_function_and_saving_it(path):
    def mine(x, y):
        return (x + y).clamp_(min=0)

    case = cli.all_cases()["basics/small"].plus(mine).plus(torch.add)
    explorer = ui.BenchmarkExplorer([case], path)
    explorer.bar.start.click()
    assert explorer.runs.error is None
    assert explorer._failure.value == "" and len(explorer.runs.shown.records) > 3
    assert explorer.runs.controls["run"].label.startswith(
        f"not saved: {torch.cuda.get_device_name()}"
    )
    save(explorer, "a tie")
    labels = [label for label, _ in explorer.runs.controls["run"].options]
    assert [label.split(":")[0] for label in labels] == ["your book", "shipped"]
    ours = [(r.method, r.status, r.prediction) for r in bench.read(path) if r.role == "reader"]
    assert ours == [("mine", "ok", "a tie"), ("add", "wrong", "a tie")]
