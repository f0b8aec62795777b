import dataclasses
import json
from pathlib import Path

import pytest

from labkit import bench, cli
from labkit.bench import report, runner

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
        (lambda line: line.replace(b'"card"', b'"gpu"'), "no 'card'"),
        (lambda line: line.replace(b'"config": null', b'"config": {"B": "x"}'), "not a valid"),
        (lambda line: line.replace(b"129.07", b"NaN"), "nan is not a valid"),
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


def test_the_headline_names_the_options_of_our_call():
    assert "), check=False |" in report.headline(bench.recordings("atomics"), ["skewed"])
