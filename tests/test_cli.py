import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton

from labkit import bench, cli, doctor, lab
from labkit.bench import report


def test_list(capsys):
    assert cli.main(["bench", "--list", "conv1d", "gather/wide"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names[0] == "conv1d/k4"
    assert names[-2:] == ["conv1d/lfm2-decode-wall", "gather/wide"]


def test_recorded(capsys):
    assert cli.main(["bench", "--recorded", "conv1d/k32"]) == 0
    out = capsys.readouterr().out
    assert bench.recordings("conv1d")[0].card in out
    assert "target 1.10×" in out


def test_a_readers_book_is_shown_with_its_notes_and_its_damage(capsys, tmp_path):
    path, (copy, ours, *_) = tmp_path / "book", bench.recordings("conv1d")
    bench.append(path, [replace(r, note="so \x1b[2J it was") for r in (copy, ours)])
    bench.append(path, [replace(ours, run="other", case="my-own", p10_us=None)])
    path.write_text(path.read_text() + "torn")
    assert cli.main(["bench", "--book", str(path)]) == 0
    out, err = capsys.readouterr()
    assert "note: so ?[2J it was" in out and "conv1d/my-own" in out and "line 4 skipped" in err
    assert cli.main(["bench", "--book", str(path), "gather", "--out", str(tmp_path / "no")]) == 0
    out, err = capsys.readouterr()
    assert "no runs of those cases" in out and "is not written" in err
    assert cli.main(["bench", "--book", str(tmp_path / "no")]) == 2


def k4(**changes):
    return [replace(r, **changes) for r in report.latest(bench.recordings("conv1d"))["k4"]]


def test_a_notebook_given_as_a_book_is_one_error(capsys):
    assert cli.main(["bench", "--book", str(lab.notebooks()[0])]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and "is not a lab book" in err


def test_a_book_joined_to_itself_reads_the_same(capsys, tmp_path):
    shown = []
    for _ in range(2):
        bench.append(tmp_path / "book", k4(note="once"))
        assert cli.main(["bench", "--book", str(tmp_path / "book"), "--sweep"]) == 0
        shown.append(capsys.readouterr())
    assert shown[0] == shown[1] and shown[0].out.count("note: once") == 1


def test_only_the_card_that_the_targets_were_set_on_gets_a_verdict(capsys, tmp_path):
    for card, verdicts in (("NVIDIA H100 80GB HBM3", 1), ("NVIDIA H100 PCIe", 0)):
        bench.append(tmp_path / card, k4(card=card, copy_us=1.0))
        assert cli.main(["bench", "--book", str(tmp_path / card)]) == 0
        assert capsys.readouterr().out.count("MISSED") == verdicts


def test_a_book_is_exported_whole_or_by_case_and_over_no_other_file(capsys, tmp_path):
    path, page = tmp_path / "book.html", tmp_path / "page.html"
    bench.append(path, [*k4(note="ours"), *k4(run="2", chapter="mine", note="my own")[:2]])
    before, command = path.read_bytes(), ["bench", "--book", str(path), "--export"]
    for cases, count in (([], 2), (["mine"], 1)):
        assert cli.main([*command, str(page), *cases]) == 0
        assert page.read_text().count("<img") == count and "my own" in page.read_text()
    assert f"Wrote 1 of 2 entries (those that match “mine”) to {page}" in capsys.readouterr().out
    for bad in (path, tmp_path / "chapter.ipynb", tmp_path / "no" / "page.html"):
        assert cli.main([*command, str(bad)]) == 2
    assert cli.main(["bench", "--export", str(page)]) == 2
    assert "add --book" in capsys.readouterr().err
    assert sorted(tmp_path.iterdir()) == [path, page] and path.read_bytes() == before


def test_a_reader_that_stops_reading_gets_no_complaint():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "labkit.cli", "bench", "--list", "basics"]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=120)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The commands that would have started JupyterLab."""
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    return commands


@pytest.mark.parametrize(
    "words",
    [
        "--port 18743 --no-browser my-book",
        "--no-browser --port 18743 my-book",
        "--port=18743 --no-browser my-book",
        "--no-browser my-book --port 18743",
    ],
)
def test_an_options_value_is_not_taken_for_the_folder(started, tmp_path, words):
    assert cli.main(["lab", *words.split()]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["my-book"]
    assert {str(tmp_path / "my-book"), "--port=18743", "--no-browser"} <= set(started[0])


def test_the_first_visit_opens_chapter_0_after_a_copy_too(started):
    assert cli.main(["lab", "my-book", "--copy-only"]) == cli.main(["lab", "my-book"]) == 0
    assert f"--LabApp.default_url=/lab/tree/{lab.notebooks()[0].name}" in started[0]


@pytest.mark.parametrize("command", [["lab"], ["bench", "--book"]])
def test_a_home_that_does_not_exist_is_named(started, capsys, command):
    assert cli.main([*command, "~nobody-here/x"]) == 2
    assert "~nobody-here/x starts in the home of a user" in capsys.readouterr().err


def test_an_unknown_case(capsys):
    assert cli.main(["bench", "conv2d"]) == 2
    assert "'conv2d'" in capsys.readouterr().err


def test_measuring_without_a_gpu_says_what_works_and_writes_nothing(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["bench", "--out", str(tmp_path / "book.jsonl")]) == 2
    assert "--recorded" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_measuring_appends_to_a_lab_book(tmp_path):
    path = tmp_path / "book.jsonl"
    assert cli.main(["bench", "basics/small", "--out", str(tmp_path / "no" / "book")]) == 2
    for _ in range(2):
        assert cli.main(["bench", "basics/small", "--out", str(path)]) == 0
    assert [record.status for record in bench.read(path)] == ["ok"] * 6


def test_doctor(capsys):
    assert cli.main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert triton.__version__ in out
    assert "ok   simulator" in out


def test_doctor_gives_the_fix_for_what_is_wrong(monkeypatch, capsys):
    def broken():
        raise OSError("ptxas is missing")

    monkeypatch.setattr(triton, "__version__", "3.2.0")
    monkeypatch.setattr(doctor, "_compile", broken)
    assert cli.main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "needs Triton 3.6 to 3.9" in out
    assert "FAIL compiler   OSError: ptxas is missing" in out
    assert "make lab" in out


def test_with_the_interpreter_on_doctor_gives_that_one_fix(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(doctor, "_run", lambda _: 1 / 0)
    assert cli.main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert out.count("FAIL") == 1 and "Unset TRITON_INTERPRET" in out and "Install" not in out


@pytest.mark.parametrize(
    ("capability", "advice"), [((7, 0), "use the simulator"), ((7, 5), "no native bfloat16")]
)
def test_doctor_sends_only_cards_older_than_a_t4_to_the_simulator(monkeypatch, capability, advice):
    answers = {"is_available": True, "get_device_name": "old", "get_device_capability": capability}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    check = doctor._gpu()
    assert advice in check.fix and not check.required
    assert ("simulator" in check.fix) == (capability < (7, 5))


def test_doctor_is_content_with_a_jupyter_that_is_not_jupyterlab(monkeypatch):
    def version(name):
        if name == "jupyterlab":
            raise doctor.importlib.metadata.PackageNotFoundError(name)
        return "7.7.1"

    monkeypatch.setattr(doctor.importlib.metadata, "version", version)
    check = doctor._notebooks()
    assert "ipywidgets 7.7.1" in check.found and not check.fix
