from dataclasses import replace

import pytest
import torch
import triton

from labkit import bench, cli, doctor


def test_list(capsys):
    assert cli.main(["bench", "--list", "conv1d", "gather/wide"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names[0] == "conv1d/k4"
    assert names[-2:] == ["conv1d/step256-wall", "gather/wide"]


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
