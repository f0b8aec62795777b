"""Cases on cards that are smaller or older than ours. No kernel runs: the tensors hold no data."""

import weakref
from dataclasses import replace

import pytest
import torch

from labkit import bench, cli
from labkit.bench import report, runner
from labkit.bench.cases import TARGET_CARD, halving

GIB = 2**30
CASES = cli.all_cases()


class Card:
    """Counts the memory of inputs and answers, and times everything at 100 µs."""

    def __init__(self, monkeypatch, memory, capability=(9, 0), name=TARGET_CARD):
        self.free, self.inputs = memory, []
        answers = {"is_available": True, "current_device": 0, "get_device_name": name}
        for function, answer in (answers | {"get_device_capability": capability}).items():
            monkeypatch.setattr(torch.cuda, function, lambda answer=answer: answer)
        monkeypatch.setattr(runner, "_plain_copy", lambda size, _: self.need(size))
        monkeypatch.setattr(runner, "_set_up", self.set_up)
        monkeypatch.setattr(runner, "_can_allocate", lambda size, _: size <= self.free)
        monkeypatch.setattr(runner, "_timed", lambda record, _: replace(record, median_us=100.0))
        monkeypatch.setattr(runner, "_attempt", lambda record, *_: runner._timed(record, None))

    def need(self, size):
        if size > self.free:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def set_up(self, case, _):
        inputs = case.inputs(torch.device("meta"))
        self.inputs = [x.shape for x in inputs]
        answer = torch.empty_like(max(inputs, key=torch.numel))
        size = sum(x.nbytes for x in (*inputs, answer))
        self.need(size)
        self.free -= size
        weakref.finalize(answer, lambda: setattr(self, "free", self.free + size))
        return inputs, answer


@pytest.mark.parametrize(("gib", "rows"), [(80, 65536), (14, 65536), (7, 32768), (2, 8192)])
def test_a_case_is_halved_until_it_fits_and_says_what_was_run(monkeypatch, gib, rows):
    card, case = Card(monkeypatch, gib * GIB), CASES["gather/wide"]
    records, whole = list(bench.measure(case)), rows == 65536
    assert card.inputs[1] == (rows, 5120) and len(records) == 1 + len(case.methods)
    title = f"copy {rows // 4:,} of {rows:,} rows × 5120 float32"
    title += " (made smaller to fit)" * (not whole)
    wanted = ("wide", title, case.bytes * rows // 65536, "ok", records[0].run)
    assert {(r.case, r.title, r.bytes, r.status, r.run) for r in records} == {wanted}
    assert ("target" in report.line(records[1], case)) == whole


def test_the_command_prints_the_size_that_was_run(monkeypatch, capsys):
    Card(monkeypatch, 7 * GIB)
    assert cli.main(["bench", "gather/wide"]) == 0
    assert "gather/wide: copy 8,192 of 32,768 rows" in capsys.readouterr().out


def test_what_no_size_would_fit_is_skipped(monkeypatch):
    Card(monkeypatch, 2**20)
    assert {record.status for record in bench.measure(CASES["basics/large"])} == {"skipped"}


def test_a_smaller_case_keeps_the_readers_method_and_choice_of_sweeps(monkeypatch):
    Card(monkeypatch, 2 * GIB)
    case = CASES["conv1d/k4"].plus(torch.add, "mine")
    case = replace(case, methods=[replace(m, sweep=m.sweep[:1]) for m in case.methods])
    _, *records = bench.measure(case, sweep=True)
    assert records[0].bytes < case.bytes and "mine" in [record.method for record in records]
    jobs = [(method.name, config) for method, config in runner.jobs(case, sweep=True)]
    assert [(record.method, record.config) for record in records] == jobs


@pytest.mark.parametrize(("capability", "status"), [((7, 5), "skipped"), ((8, 0), "ok")])
def test_a_t4_skips_bfloat16_and_says_why(monkeypatch, capability, status):
    Card(monkeypatch, 14 * GIB, capability, "another card")
    for name in ("conv1d/mamba", "gather/embedding", "tiles/transpose-bf16"):
        for record in bench.measure(CASES[name]):
            assert record.status == status
            assert ("no native bfloat16" in (record.reason or "")) == (status == "skipped")
    mine = [bench.Method("mine", "reader", torch.add)]
    for case in (CASES["gather/odd"], replace(CASES["conv1d/mamba"], methods=mine)):
        assert {record.status for record in bench.measure(case)} == {"ok"}


def test_the_cases_that_need_bfloat16_are_those_that_name_it():
    assert [
        n for n, case in CASES.items() if case.needs_bfloat16 != ("bfloat16" in case.title)
    ] == []


def test_our_card_has_room_for_every_case_many_times_over():
    """It takes the reserve for an answer as large as all of a case's bytes, and that twice."""
    for case in CASES.values():
        answer = torch.empty(case.bytes, dtype=torch.half, device="meta")
        assert runner._working_bytes(case, answer) < 40 * GIB


def test_every_large_case_has_smaller_ones_with_titles_of_their_own():
    for name, case in CASES.items():
        if case.bytes > 2**27 and case.chapter != "draw":  # a short first axis halves unevenly
            half = case.halved()
            quarter = half.halved()
            assert case.bytes > 1.9 * half.bytes > 3.6 * quarter.bytes, name
            assert not half.title.startswith(f"{case.title} (") and half.title != quarter.title
            assert (quarter.name, quarter.target) == (case.name, None)


def test_an_awkward_size_stays_awkward():
    assert "4111 × 8193" in CASES["tiles/transpose-odd"].halved().title


def test_the_reserve_is_really_asked_for():
    def refuse(*_, **__):
        raise torch.OutOfMemoryError

    assert runner._can_allocate(8, torch.device("cpu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", refuse)
        assert not runner._can_allocate(8, torch.device("cpu"))


@pytest.mark.gpu
def test_a_case_too_large_for_this_card_is_measured_smaller():
    @halving("n")
    def doubling(n):
        methods = [bench.Method("double", "peer", lambda x: lambda: x * 2)]

        def inputs(device):
            return (torch.ones(n, device=device),)

        return bench.Case("test", "double", f"{n}", 8 * n, inputs, lambda x: x + x, methods)

    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2 * GIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        copy, record = bench.measure(doubling(2**30))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert copy.status == record.status == "ok" and 2**26 <= record.bytes <= GIB
