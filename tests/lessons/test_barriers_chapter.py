"""Chapter 5: its tasks, the kernels that it shares with labkit, and its recorded races."""

import json

import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit.lessons.barriers import exercises, figures, pieces, steps
from labkit.tasks import KernelTask
from tests.lessons.notebook_cells import check_solution, code_cells, same_kernel
from tools import race_rates
from tools.cells import defined, edited

NOTEBOOK = "05_barriers"
SAME_KERNELS = [
    steps.one_step, steps.with_grid_barrier, steps.chained_scan, pieces.rally, pieces.scramble,
]  # fmt: skip
KERNEL_TASKS = [name for name, task in vars(exercises).items() if isinstance(task, KernelTask)]
FENCES = hasattr(tl, "atomic_poll")  # Triton 3.9 puts a barrier before a release


def zeros(n):
    return torch.zeros(n, dtype=torch.int32)


@pytest.mark.parametrize("kernel", SAME_KERNELS, ids=lambda kernel: kernel.__name__)
def test_a_cell_holds_the_kernel_that_is_measured(kernel):
    assert same_kernel(NOTEBOOK, kernel)


TAKE = 'while tl.atomic_cas(lock_ptr, 0, 1, sem="acquire") != 0:\n        pass'
LOOK_THEN_SET = TAKE.replace("0, 1", "0, 0") + "\n    tl.atomic_xchg(lock_ptr, 1)"
RELEASE = 'tl.atomic_xchg(flag_ptr, 1, sem="release")'
MISTAKES = [
    ("pass_number", '"acquire"', '"relaxed"', "race", 'sem="acquire"'),
    ("pass_number", '"release"', '"acquire"', "race", 'sem="release"'),
    ("pass_number", "tl.load(box_ptr)", "tl.load(x_ptr)", "rule", "only program 0"),
    ("mirror_row", "tl.load(box_ptr", "tl.load(x_ptr", "rule", "without loading"),
    ("send_block", '"release"', '"relaxed"', "race", 'sem="release"'),
    ("send_block", "xchg(flag_ptr, 1", "xchg(flag_ptr, 2", "deadlock", "which holds 2"),
    ("send_block", "tl.debug_barrier()  #", "#", "rule" if FENCES else "race", "barrier"),
    ("send_block", RELEASE, "ll.signal(flag_ptr)", "rule", "Triton's own"),
    ("collect_parts", "programs, 0, sem", "programs, programs, sem", "wrong", "count_ptr[0]"),
    ("collect_parts", '"acquire"', '"relaxed"', "race", 'sem="acquire"'),
    ("collect_parts", "tl.debug_barrier()\n        p", "p", "rule", "after this acquire"),
    ("locked_add", TAKE, LOOK_THEN_SET, "race", "cells_ptr"),
    ("locked_add", TAKE, LOOK_THEN_SET, "race", "must be one step"),
    ("locked_add", '"release"', '"relaxed"', "race", 'sem="release"'),
    ("locked_add", "xchg(lock_ptr, 0", "xchg(lock_ptr, 1", "deadlock", "which holds 1"),
]  # fmt: skip


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "old", "new", "cause", "seen"), MISTAKES)
def test_a_likely_mistake_is_named(name, old, new, cause, seen):
    task = getattr(exercises, name)
    verdict = task.check(edited(task.answer, old, new))
    assert verdict.cause == cause and seen in verdict.message, verdict


@triton.jit
def mirror_row(out, box, x, BLOCK: tl.constexpr):
    start, i = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    tl.store(box + start + i, tl.load(x + start + i))
    tl.debug_barrier()
    tl.store(out + start + i, tl.flip(tl.load(box + start + i), 0))


@triton.jit
def pass_number(out, box, flag, x):
    if tl.program_id(0) == 0:
        tl.store(box, tl.load(x))
        tl.atomic_add(flag, 7)
    else:
        while tl.atomic_add(flag, 0) == 0:
            pass
        tl.store(out + tl.program_id(0) - 1, tl.load(box))


@triton.jit
def _spin(flag, old, new):
    while tl.atomic_cas(flag, old, new) != old:
        pass
    tl.debug_barrier()


@triton.jit
def send_block(out, box, flag, x, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    if tl.program_id(0) > 0:
        _spin(flag, 1, 1)
        tl.store(out + (tl.program_id(0) - 1) * BLOCK + i, tl.load(box + i))
    else:
        tl.store(box + i, tl.load(x + i))
        tl.debug_barrier()
        tl.atomic_or(flag, 1)


@triton.jit
def collect_parts(total, parts, count, x, BLOCK: tl.constexpr):
    me, p = tl.program_id(0), tl.arange(0, 8)
    tl.store(parts + me, tl.sum(tl.load(x + me * BLOCK + tl.arange(0, BLOCK))))
    tl.debug_barrier()
    tl.atomic_add(count, 1, sem="release")
    if me == 0:
        while tl.atomic_add(count, 0, sem="acquire") < tl.num_programs(0):
            pass
        tl.debug_barrier()
        tl.atomic_xchg(count, 0, sem="relaxed")
        tl.store(total, tl.sum(tl.load(parts + p, mask=p < tl.num_programs(0), other=0)))


@triton.jit
def locked_add(cells, lock, x, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    while tl.atomic_xchg(lock, 1) == 1:
        pass
    tl.debug_barrier()
    tl.store(cells + i, tl.load(cells + i) + tl.load(x + tl.program_id(0) * BLOCK + i))
    tl.debug_barrier()
    tl.atomic_add(lock, -1)


@triton.jit
def _one_total(out, x, state, total, n, BLOCK: tl.constexpr):
    turn = tl.atomic_add(state, 1)
    i = n - 1 - turn * BLOCK - tl.arange(0, BLOCK)
    values = tl.load(x + i, mask=i >= 0, other=0)
    _spin(state + 1, turn, turn)
    after = tl.load(total)
    tl.store(out + i, after + tl.cumsum(values), mask=i >= 0)
    tl.debug_barrier()
    tl.store(total, after + tl.sum(values))
    ll.signal(state + 1, turn + 1)


def sums_to_the_end(x):
    out, state = torch.empty_like(x), zeros(2).to(x.device)
    _one_total[(triton.cdiv(len(x), 512),)](out, x, state, x.new_zeros(1), len(x), 512)
    return out


@pytest.mark.sweep
@pytest.mark.parametrize(
    "answer",
    [mirror_row, pass_number, send_block, collect_parts, locked_add, sums_to_the_end],
    ids=lambda answer: answer.__name__,
)
def test_an_answer_of_another_build_passes_and_never_goes_to_a_gpu(answer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    verdict = getattr(exercises, answer.__name__).check(answer)
    assert verdict.passed and verdict.scorecard is None, verdict


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('tl.atomic_add(ticket_ptr, 1, sem="relaxed")', "tl.program_id(0)", "deadlock"),
        ("1024", "2048", "rule"),
        ("reverse=True", "reverse=False", "wrong"),
        ("x.new_empty(tiles)", "torch.zeros_like(flags)", "wrong"),
        ("mask=i < n, other=0", "mask=i < n", "wrong"),
        ("x_ptr + i, mask=i < n, other=0", "x_ptr + i", "out of bounds"),
        ("ticket > 0)\n", "ticket > 0, acquire=False)\n", "race"),
        ("ll.signal(flags_ptr + ticket)", "ll.signal(flags_ptr + ticket, release=False)", "race"),
        ("triton.cdiv(len(x), 1024)", "max(len(x) // 1024, 1)", "unwritten"),
        ("return out", "scan_backwards[(0,)](x, x, flags, x, flags, 0, 2); return out", "rule"),
    ],
)
def test_a_mistake_in_the_kernel_or_its_launcher(old, new, cause):
    verdict = check_solution(exercises, "sums_to_the_end", old, new)
    assert verdict.cause == cause, verdict


def test_nobody_passes_a_barrier_that_does_not_fit():
    assert exercises.past_the_barrier.check(0).passed
    assert exercises.past_the_barrier.check(4).cause == "wrong"


@pytest.mark.broad
def test_the_things_to_try_give_what_the_text_says(capsys):
    cells = code_cells(NOTEBOOK)
    names = defined(cells[0])

    def tried(marker, old, new):
        (cell,) = (cell for cell in cells if marker in cell)
        assert old in cell
        return defined(cell.replace(old, new), **names)

    names["rally"], start = pieces.rally, '"BEFORE": False, "SET": "release", "LOOK": "acquire"'
    mended = start.replace("False", "True")
    for new, words in [
        (mended.replace("release", "relaxed"), 'needs sem="release"'),
        (mended.replace("acquire", "relaxed"), 'needs sem="acquire"'),
    ]:
        tried("rallied =", start, new)
        assert words in capsys.readouterr().out
    tried("rallied =", f'{start}, "AFTER": True', f'{mended}, "AFTER": False')
    assert capsys.readouterr().out == "No race.\n"
    assert tried("def scramble", '"LOOK": "acquire"', '"LOOK": "relaxed"')["locked"].findings
    launches = [tried("def scramble", "seed=0", f"seed={seed}")["locked"] for seed in (0, 1)]
    first, second = ([a.program for a in each.select("box_ptr", "store")] for each in launches)
    assert first != second
    with pytest.raises(labkit.DeadlockError):
        tried("def chained_scan", 'tl.atomic_add(ticket_ptr, 1, sem="relaxed")', "tl.program_id(0)")


@pytest.mark.broad
def test_every_kernel_compiles_for_a_t4():
    cells = [cell for cell in code_cells(NOTEBOOK) if "@triton.jit" in cell]
    # What follows the kernels in a cell launches them.
    parts = [part for cell in cells for part in cell.split("\n\n\n") if part.startswith("@triton")]
    names = defined("\n\n\n".join(parts))
    x, flag, whole = torch.zeros(8), zeros(1), pieces.WITHOUT["nothing"].values()
    launches = [
        (names["with_barrier"], flag, flag),
        (names["plain_flag"], flag, flag, flag),
        (names["hand_over"], flag, flag, flag),
        (names["rally"], flag, flag, 3, 256, *whole),
        (names["scramble"], flag, flag, 3, 256, *whole),
        (names["heat_by_hand"], x, 2, flag, 2),
        (names["with_grid_barrier"], x, 2, flag, 2),
        (names["hopeless"], flag, flag),
        (names["chained_scan"], x, x, flag, x, flag, 2),
        (exercises.scan_backwards, x, x, flag, x, flag, 8, 1024),
    ]
    tasks = [getattr(exercises, name) for name in KERNEL_TASKS]
    for kernel, *arguments in launches + [(t.answer, *t.scored_trial().arguments) for t in tasks]:
        assert ".target sm_75" in labkit.compile(kernel, *arguments, arch="sm_75").ptx


def test_each_count_is_shown_beside_the_kernel_that_it_was_recorded_on(tmp_path, monkeypatch):
    wrong = {pieces.label("rally", out): [1230 + i, i] for i, out in enumerate(pieces.WITHOUT)}
    recording = pieces.Recording(card="a card", triton="3.6.0", runs=2000, wrong=wrong)
    monkeypatch.setattr(pieces, "RECORDING", tmp_path / "rates.json")
    pieces.RECORDING.write_text(json.dumps(recording))
    rows = figures.each_piece_out("rally").text.splitlines()[2:8]
    assert all(row.endswith(f"| 1,23{i} | {i} |") for i, row in enumerate(rows))
    assert ["no race" in row for row in rows] == [True, FENCES, False, False, True, False]


def test_the_recording_has_every_kernel_that_the_tool_measures():
    kinds = {name for kind in race_rates.KINDS for name in (kind, f"{kind}, mended")}
    variants = {pieces.label(kernel, out) for kernel in pieces.KERNELS for out in pieces.WITHOUT}
    assert pieces.recording()["wrong"].keys() == kinds | variants


@pytest.mark.parametrize("kernel", pieces.KERNELS)
def test_the_recording_bears_out_the_text(kernel):
    recorded = pieces.recording()
    for out in pieces.WITHOUT:
        wrong = recorded["runs"] if out in ("the acquire", "all four") else 0
        assert recorded["wrong"][pieces.label(kernel, out)] == [wrong] * len(pieces.WARPS)


@pytest.mark.parametrize("kernel", pieces.KERNELS)
def test_with_every_piece_no_update_is_lost(kernel, device):
    if device.type == "cuda":
        assert pieces.wrong_runs(kernel, "nothing", 256, "cuda", warps=16) == 0
    else:
        with labkit.simulate():
            assert pieces.wrong_runs(kernel, "nothing", 2, "cpu", turns=6) == 0
