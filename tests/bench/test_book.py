import dataclasses
import json
import resource
from pathlib import Path

import pytest

from labkit import bench, cli
from labkit.bench import report, runner
from labkit.bench.labbook import entries
from labkit.bench.labbook.records import scan
from tools import update_tables

SAMPLE = Path(__file__).with_name("format-1.jsonl")


def test_format_1_stays_readable(tmp_path):
    records = bench.read(SAMPLE)
    stored = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    assert len(records) == len(stored) > 2
    for record, fields in zip(records, stored, strict=True):
        assert {name: getattr(record, name) for name in fields} == fields
    bench.append(tmp_path / "book", records[:1])
    bench.append(tmp_path / "book", records[1:])
    assert bench.read(tmp_path / "book") == records


def test_a_digest_from_the_first_release_is_kept(tmp_path):
    fields = json.loads(SAMPLE.read_text().splitlines()[1]) | {"code": "63d775a9f9ae"}
    (tmp_path / "old").write_text(json.dumps(fields))
    bench.append(tmp_path / "new", bench.read(tmp_path / "old"))
    assert json.loads((tmp_path / "new").read_text()) == fields


def test_a_file_saved_by_another_editor(tmp_path):
    path = tmp_path / "book"
    path.write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert bench.read(path) == bench.read(SAMPLE)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda line: line[:50], "not valid JSON"),
        (lambda line: b"\xff\xfe", "decode"),
        (lambda line: b"[1]", "not a record"),
        (lambda line: line.replace(b'"format": 1', b'"format": 2'), "needs a newer labkit"),
        (lambda line: line.replace(b'"format": 1', b'"format": 1.0'), "with no point"),
        (lambda line: line.replace(b'"card"', b'"gpu"'), "no 'card'"),
        (lambda line: line.replace(b'"config": null', b'"config": {"B": "x"}'), "not a valid"),
        (lambda line: line.replace(b"129.07", b"NaN"), "nan is not a valid"),
        (lambda line: line.replace(b"129.07", b"1e308"), r"1e\+308 is not a valid"),
        (lambda line: line.replace(b"129.07", b"5e-324"), "5e-324 is not a valid"),
        (lambda line: line.replace(b"536870912", b"9" * 400), "bytes=9+ is not a valid"),
        (lambda line: line.replace(b"float32", rb"\ud83d"), "title=.* is not a valid"),
        (lambda line: line.replace(b'"cuda"', rb'"\ud83d"'), "versions=.* is not a valid"),
    ],
)
def test_a_bad_last_line_is_numbered_and_costs_no_good_record(tmp_path, change, words):
    path, records = tmp_path / "book", bench.read(SAMPLE)
    line = SAMPLE.read_bytes().splitlines()[0]
    path.write_bytes(line + b"\n" + change(line))
    bench.append(path, records[1:])
    with pytest.warns(UserWarning, match=f"line 2 skipped: .*{words}"):
        assert bench.read(path) == records


def test_labkit_is_shown_untuned_and_the_others_at_their_best():
    first = bench.read(SAMPLE)[0]
    rows = [("labkit", None, 9), ("labkit", {"B": 1}, 1), ("peer", None, 8), ("peer", {"B": 1}, 2)]
    run = [
        dataclasses.replace(first, method=role, role=role, config=config, median_us=us)
        for role, config, us in [*rows, ("peer", {"B": 2}, None)]
    ]
    assert [record.median_us for record in report.best(run)] == [9, 2]


@pytest.mark.parametrize("name", cli.all_cases())
def test_every_method_and_block_size_of_a_case_is_recorded_and_was_right(name):
    case = cli.all_cases()[name]
    copy, *run = report.latest(bench.recordings(case.chapter))[case.name]
    assert (copy.role, copy.title, copy.bytes) == ("ceiling", case.title, case.bytes)
    assert [(r.method, r.config) for r in run] == [(m.name, c) for m, c in runner.jobs(case, True)]
    for record, (method, _) in zip(run, runner.jobs(case, True), strict=True):
        if (case.chapter, record.role, record.status) == ("draw", "peer", "wrong"):
            continue  # nobody chose these shapes, and PyTorch gets a few of them wrong
        assert record.status == "ok"
        assert f"labkit {record.versions['triton-labkit']}" in record.origin
        assert record.error <= (method.tolerance or case.tolerance)
        assert record.p10_us <= record.median_us <= record.p90_us
        assert record.copy_us == copy.median_us
        if record.role == "labkit":
            assert method.tolerance is None
            assert "check=True" in record.method or record.extra_bytes <= method.scratch


@pytest.mark.parametrize(("cut", "kept"), [(1, 2), (40, 1)])
def test_joining_a_book_with_no_last_newline_loses_no_whole_record(tmp_path, cut, kept):
    path, records = tmp_path / "book", bench.read(SAMPLE)
    path.write_bytes(SAMPLE.read_bytes()[:-cut] + SAMPLE.read_bytes())
    with pytest.warns(UserWarning, match=rf"line {len(records)} is not valid JSON.*\({kept}\)"):
        assert bench.read(path) == records[: len(records) - 2 + kept] + records


def test_the_headline_shows_the_call_with_its_checks_on():
    records = bench.recordings("atomics")
    cells = {r.method: report.cell(r) for r in report.best(report.latest(records)["skewed"])}
    table = update_tables.headline(records, ["skewed"])
    assert cells["labkit, check=True"] in table
    assert cells["labkit, check=False"] not in table


def test_the_summary_of_a_draw():
    like = bench.recordings("shapes")[1]
    methods = ["labkit", "PyTorch", "torch.compile", "labkit, check=False"]
    cases = {
        "good": (110, 330, 220),
        "level but for its check": (150, 120, 120, 121),
        "with a wrong peer": (150, 600, None),
        "bad": (400, 1200, 200),
    }
    records = [
        dataclasses.replace(like, run=n, case=n, title=n, method=m, median_us=us, copy_us=100)
        for n, times in cases.items()
        for m, us in zip(methods, times, strict=False)
    ]
    text = update_tables.summary(records)
    assert "these 4 calls takes **1.50 times" in text and "takes 4 times as long: bad." in text
    assert "PyTorch takes 3.0 times as long as labkit at the median, and is ahead in 0." in text
    assert "compile` takes 0.8 times as long as labkit at the median, and is ahead in 1." in text


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"BLOCK": 1.5}},
        {"config": {1: 2}},
        {"median_us": 1e308},
        {"error": float("inf")},
        {"note": "half of \ud83d"},
        {"card": None},
        {"format": 2},
    ],
    ids=ascii,
)
def test_what_could_not_be_read_is_not_written(tmp_path, change):
    path, (good, other, *_) = tmp_path / "book", bench.read(SAMPLE)
    with pytest.raises(ValueError, match=f"'labkit' cannot be written: .*{next(iter(change))}"):
        bench.append(path, [good, dataclasses.replace(other, **change)])
    assert not path.exists()


def test_a_disk_that_fills_leaves_the_book_as_it_was(tmp_path):
    path, records = tmp_path / "book", bench.read(SAMPLE)
    bench.append(path, records)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) * 8 // 5, limits[1]))
        try:
            entries.save(path, records, "", "precious")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_a_run_that_was_cut_short_says_so_even_when_saved_again(tmp_path):
    path = tmp_path / "book"
    assert entries.save(path, bench.read(SAMPLE), "", "").gap == ""
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:3]))
    (entry,) = entries.load(path).entries
    assert entry.gap == "Incomplete: only 3 of this run's 4 measurements."
    assert entries.save(path, entry.records, "", "").gap == entry.gap


def test_nothing_is_appended_to_another_kind_of_file(tmp_path):
    path, text = tmp_path / "a.ipynb", json.dumps({"cells": [SAMPLE.read_text()]}, indent=1)
    path.write_text(text)
    with pytest.raises(ValueError, match="not a lab book"):
        bench.append(path, bench.read(SAMPLE))
    assert path.read_text() == text
    path.write_text(SAMPLE.read_text()[:5])
    bench.append(path, bench.read(SAMPLE))
    assert scan(path)[0] == bench.read(SAMPLE)


def test_a_released_entry_opens_whole_and_takes_notes_in_two_copies_that_are_joined(tmp_path):
    words = ', "prediction": "a tie", "note": "it was"}\n'
    released = SAMPLE.read_text().replace("}\n", words)
    copies = [tmp_path / "laptop", tmp_path / "server"]
    for path in copies:
        path.write_text(released)
        entries.add_words(path, entries.load(path).entries[0], "", f"on the {path.name}")
        assert path.read_text().startswith(released)
    (tmp_path / "both").write_text(copies[1].read_text() + copies[0].read_text())
    (entry,), problems = entries.load(tmp_path / "both")
    assert entry.records == tuple(bench.read(copies[0])[:4]) and problems == ()
    assert (entry.when, entry.prediction) == ("measured 2026-12-25 07:35 UTC", "a tie")
    notes = [line.rpartition("UTC: ")[2] for line in entry.note.splitlines()]
    assert notes[0] == "it was" and sorted(notes[1:]) == ["on the laptop", "on the server"]


def test_entries_are_in_the_order_of_saving_and_not_of_measuring():
    first = bench.read(SAMPLE)[0]
    dates = {"a": ("2020", "2026"), "b": ("2025", None), "c": ("2024", "2024")}
    records = [dataclasses.replace(first, run=k, date=d, saved=s) for k, (d, s) in dates.items()]
    assert [entry.first.run for entry in entries.grouped(records)] == ["a", "b", "c"]


def test_times_in_other_zones_are_ordered_and_shown_in_utc():
    dates = {"earlier": "2026-12-25T13:00:00+05:30", "later": "2026-12-25T03:00:00-0500"}
    records = [dataclasses.replace(bench.read(SAMPLE)[0], run=k, date=d) for k, d in dates.items()]
    shown = [entry.when for entry in entries.grouped(records)]
    assert shown == ["measured 2026-12-25 08:00 UTC", "measured 2026-12-25 07:30 UTC"]


def test_a_note_edited_on_one_line_is_shown_and_is_no_later_addition(tmp_path):
    path = tmp_path / "book"
    entries.save(path, bench.read(SAMPLE), "a tie", "teh note")
    path.write_text(path.read_text().replace("teh", "the", 1))
    (entry,) = entries.load(path).entries
    assert (entry.prediction, entry.note) == ("a tie", "the note\nteh note")
