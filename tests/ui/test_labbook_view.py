import dataclasses
import html
import io
import re
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.image
import pytest

from labkit import bench, cli, ui
from labkit.bench.labbook import entries, export
from labkit.ui import charts

RELEASED = Path(__file__).parents[1] / "bench/format-1.jsonl"
MARKUP = '</div><script>alert("x")</script> $a^2$ & é 漢字'


def run(**changes):
    return [dataclasses.replace(record, **changes) for record in bench.read(RELEASED)]


@pytest.fixture
def path(tmp_path):
    """An entry as the first release wrote it, and then one from another card."""
    path = tmp_path / "labbook.jsonl"
    path.write_text(RELEASED.read_text())
    entries.save(path, run(card="Laptop"), "a tie", "compile lost")
    return path


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def rows(view):
    listed = [row for row in view._list.children if row is not view._detail]
    return [Page(row.children[0].value).text for row in listed]


def click_open(view, place):
    view._rows[place].button.click()


def test_entries_are_listed_newest_first_with_the_prediction_beside_the_result(path):
    new, old = rows(ui.LabBookView(path))
    assert f"saved {bench.read(path)[-1].saved[:10]}" in new and "Laptop · conv1d/k4" in new
    assert (
        "Prediction: a tieResult: labkit is fastest: 132 µs (1.03× the copy)Note: compile lost"
        in new
    )
    assert "measured 2026-12-25 07:35 UTC · NVIDIA H200" in old


def test_an_entry_opens_and_is_compared_and_keeps_that_when_a_note_is_added(path):
    view = ui.LabBookView(path)
    click_open(view, 1)
    assert view._list.children[2] is view._detail and "H200" in view.runs.picture.notes[0]
    labels = [label.split(":")[0] for label, _ in view.runs.controls["against"].options]
    assert labels == ["nothing", "shipped", "your book"]
    view.runs.controls["against"].index = 2
    view.form.note.value = "second thoughts"
    for _ in range(2):
        view.form.button.click()
    assert [row.count("second thoughts") for row in rows(view)] == [0, 1]
    assert view.form.note.value == "" and "Saved" in view.form.outcome.value
    assert "Laptop" in view.runs.picture.notes[1] and "the other run" in view.runs._numbers.value


def test_a_note_that_is_begun_stays_with_its_entry(path):
    view = ui.LabBookView(path)
    click_open(view, 0)
    view.form.note.value = "half a thought"
    click_open(view, 1)
    assert view.form.note.value == ""
    click_open(view, 0)
    assert view.form.note.value == "half a thought"


def test_every_entry_can_be_reached_by_paging_or_by_its_words(path):
    for number in range(25):
        entries.save(path, run(), "", f"Thought{number}.")
    view = ui.LabBookView(path)
    assert len(rows(view)) == 20 and "Thought24." in rows(view)[0]
    view._older.click()
    assert len(rows(view)) == 27 and view._older.layout.display == "none"
    view._find.value = "thought3. h200"
    click_open(view, 0)
    assert len(rows(view)) == 1 and view._opened.note == "Thought3."


def test_an_empty_book_says_what_to_do_and_shows_a_save_at_once(tmp_path):
    view = ui.LabBookView(tmp_path / "book")
    assert "Save button" in view.still()[0] and view._export.disabled
    explorer = ui.BenchmarkExplorer(cli.all_cases()["basics/small"], tmp_path / "book")
    explorer.form.button.click()
    assert len(rows(view)) == 1 and "basics/small" in view.still()[0]


def test_the_page_stands_alone_and_text_stays_text(path):
    texts = ("title", "card", "case", "chapter", "method", "reason")
    odd = run(config={MARKUP: 1}, **dict.fromkeys(texts, MARKUP))
    entries.save(path, odd, MARKUP, MARKUP)
    with path.open("a") as file:
        file.write("torn")
    view = ui.LabBookView(path)
    view._export.click()
    assert "Wrote 3 entries" in view._outcome.value
    source = path.with_suffix(".html").read_text()
    page = Page(source)
    assert f"Prediction: {MARKUP}" in page.text and f"Note: {MARKUP}" in page.text
    assert "labbook.jsonl, line 13 skipped" in page.text and str(path.parent) not in source
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 3 and all("µs" in i["alt"] or "median" in i["alt"] for i in images)
    assert all(image["src"].startswith("data:image/png") for image in images)
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    click_open(view, 0)
    assert html.escape(MARKUP) in view.runs._numbers.value and "<script" not in view.still()[0]


def test_a_long_book_is_exported_with_every_entry_and_says_which_have_charts(path, monkeypatch):
    monkeypatch.setattr(export, "_MOST_CHARTS", 1)
    ui.LabBookView(path).export(path.with_name("page.html"))
    source = path.with_name("page.html").read_text()
    assert (source.count("<img"), source.count("<table")) == (1, 2) and "newest 1 have" in source


def test_a_sweep_of_a_readers_own_kernel_needs_no_copy_and_no_known_case(path):
    own = run(chapter="mine", case="scale", method="scale", role="reader", copy_us=None)[1]
    times = {64: 30.0, 128: 20.0, 100: None}
    sweep = [dataclasses.replace(own, config={"BLOCK": b}, median_us=us) for b, us in times.items()]
    sweep[-1] = dataclasses.replace(sweep[-1], status="failed", reason="not a power of 2")
    entries.save(path, sweep, "", "")
    view = ui.LabBookView(path)
    click_open(view, 0)
    assert "Result: scale is fastest at BLOCK=128: 20.0 µs" in rows(view)[0]
    assert (
        view.runs.controls["swept"].value == "scale"
        and "not a power of 2" in view.runs._numbers.value
    )
    view.runs.controls["against"].index = 1
    assert view.runs.error is None and view.runs.controls["against"].label.startswith("conv1d/k4")


def odd_runs():
    copy, ours, *_ = run()
    change = dataclasses.replace
    return {
        "only the copy": [copy],
        "only a swept setting": [change(ours, config={"B": 1})],
        "nothing timed": run(status="skipped", reason="full", median_us=None, copy_us=None),
        "zeros": run(median_us=0, copy_us=0),
        "extremes": [change(copy, median_us=1e-6), change(ours, median_us=1e12, copy_us=1e-6)],
        "many methods": [change(ours, method=f"m{i}") for i in range(500)],
        "many settings": [change(ours, config={"A": i, "B": i}) for i in range(500)],
        "long text": run(title="t " * 10**5, card="c" * 10**5, method="long_name_" * 10**4),
    }


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", odd_runs())
def test_any_run_that_can_be_read_can_be_drawn_at_a_sensible_size(name):
    odd = odd_runs()[name]
    for one, other in ((odd, []), (run(), odd)):
        picture = charts.run_chart(one, "labkit", against=other)
        assert matplotlib.image.imread(io.BytesIO(picture.png)).shape[0] < 2000


def test_another_book_is_added_once_and_no_note_is_lost(path, tmp_path, capsys):
    (other := tmp_path / "server.jsonl").write_text(RELEASED.read_text() + "damaged\n")
    entries.add_words(other, entries.load(other).entries[0], "", "on the server")
    entries.save(other, run(card="Server"), "", "new there")
    mine, theirs, view = path.read_bytes(), other.read_bytes(), ui.LabBookView(path)
    for name, words in [
        ("", "type the name"),
        (tmp_path / "typo", "No such file"),
        (__file__, "not a lab book"),
        (other, "1 new, and 1 of yours with more notes"),
        (other, "0 new, and 0 of yours with more notes"),
        (path, "0 new, and 0 of yours with more notes"),
    ]:
        view._other.value = str(name)
        view._merge()
        assert words in view._outcome.value
    notes = sorted(entry.note.rpartition("UTC: ")[2] for entry in view.entries)
    assert notes == ["compile lost", "new there", "on the server"]
    assert path.read_bytes().startswith(mine) and other.read_bytes() == theirs
    assert cli.main(["bench", "--book", str(tmp_path / "first.jsonl"), "--add", str(other)]) == 0
    printed = capsys.readouterr().out
    assert "2 new" in printed and "line 5 skipped" in printed


def pictures(page):
    return [tag["src"] for name, tag in Page(page.read_text()).tags if name == "img"]


@pytest.mark.parametrize("older", [False, True], ids=["as saved", "with no new field"])
def test_a_case_that_memory_does_not_limit_is_never_compared_with_the_copy(tmp_path, capsys, older):
    path, page = tmp_path / "book", tmp_path / "page.html"
    explorer = ui.BenchmarkExplorer(cli.all_cases()["barriers/heat128"], path)
    if older:
        ours = explorer.runs.shown.records
        bench.append(path, [dataclasses.replace(r, memory_bound=None) for r in ours])
    else:
        explorer.form.button.click()
    view = ui.LabBookView(path)
    click_open(view, 0)
    assert view.runs.picture.png == explorer.runs.picture.png
    view.export(page)
    assert pictures(page) == [f"data:image/png;base64,{explorer.runs.picture.base64}"]
    assert cli.main(["bench", "--book", str(path)]) == 0
    for text in (view.still()[0], view.runs._numbers.value, capsys.readouterr().out):
        assert "µs" in text and not re.search(r"\d×(\)| the copy)|over the copy", text)


def test_the_shipped_recordings_say_which_cases_memory_does_not_limit():
    cases = cli.all_cases()
    for entry in entries.all_shipped():
        if entry.name in cases:
            said = entry.first.memory_bound is not False
            assert said == cases[entry.name].memory_bound, entry.name


def test_the_chart_that_was_saved_is_the_one_that_opens_and_is_exported(tmp_path):
    path, page, case = tmp_path / "book", tmp_path / "page.html", cli.all_cases()["gather/wide"]
    (ours,) = entries.shipped("gather", "wide")
    entries.save(path, [dataclasses.replace(r, card="Server") for r in ours.records], "", "")
    explorer = ui.BenchmarkExplorer(case, path)
    run, against, swept = explorer.runs.controls.values()
    run.index, against.index, swept.index = 1, 1, 1
    explorer.form.button.click()
    saved = explorer.runs.picture
    assert "Server" in saved.notes[1]
    restarted = ui.BenchmarkExplorer(case, path)
    restarted.form.note.value = "a later note"
    restarted.form.button.click()
    view = ui.LabBookView(path)
    click_open(view, 0)
    assert "a later note" in rows(view)[0] and view.runs.picture.png == saved.png
    assert cli.main(["bench", "--book", str(path), "--export", str(page)]) == 0
    assert pictures(page)[0].endswith(saved.base64)


def test_a_comparison_that_is_chosen_in_the_view_is_exported_and_can_be_saved(path):
    view, page = ui.LabBookView(path), path.with_name("page.html")
    click_open(view, 1)
    view.runs.controls["against"].index = 2
    chosen = view.runs.picture
    click_open(view, 0)
    assert view.runs.controls["against"].label.startswith("shipped")
    view.export(page)
    assert [src.partition(",")[2] for src in pictures(page)] == [
        view.runs.picture.base64,
        chosen.base64,
    ]
    assert page.read_text().count("the other run</th>") == 2
    click_open(view, 1)
    for _ in range(2):
        view.form.button.click()
    reopened = ui.LabBookView(path)
    click_open(reopened, 1)
    assert reopened.runs.picture.png == chosen.png and len(reopened.entries[1].words) == 2


def test_an_entry_whose_other_run_is_gone_says_so(path):
    entries.save(path, run(card="Server"), "", "", entries.ChartChoice("0123456789ab"))
    view = ui.LabBookView(path)
    click_open(view, 0)
    assert view.runs.controls["against"].label.startswith("shipped")
    assert "saved against a run that is not in this book" in view.runs.picture.notes[-1]


def test_an_export_of_part_of_the_book_says_which_part(path, monkeypatch, capsys):
    monkeypatch.setattr(export, "_MOST_CHARTS", 0)
    entries.save(path, run(case="other"), "", "")
    view, page = ui.LabBookView(path), path.with_suffix(".html")
    view._find.value = "laptop "
    view._export.click()
    for text in (view._outcome.value, page.read_text()):
        assert "1 of 3 entries (those that match “laptop”)" in text
    assert cli.main(["bench", "conv1d/k4", "--book", str(path), "--export", str(page)]) == 0
    for text in (capsys.readouterr().out, page.read_text()):
        assert "2 of 3 entries (those that match “conv1d/k4”)" in text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("typo.jsonl", "There is no file {}/typo.jsonl. That folder has labbook.jsonl."),
        ("typo/labbook.jsonl", "There is no folder {}/typo,"),
        (".", "cannot be read"),
    ],
)
def test_a_book_that_is_not_there_is_not_called_empty(path, name, words):
    shown = ui.LabBookView(path.parent / name).still()[0]
    assert words.format(path.parent) in shown and "no entries yet" not in shown
