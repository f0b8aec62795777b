import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit import ui
from labkit.lessons.atomics import exercises as atomics
from labkit.lessons.barriers import exercises as barriers
from labkit.lessons.basics import exercises as basics
from labkit.lessons.conv1d import exercises as conv1d
from labkit.lessons.exercise import Dice, Exercise
from labkit.lessons.gather import exercises as gather
from labkit.lessons.tiles import exercises as tiles

EXERCISES = {
    name: value
    for chapter in (basics, conv1d, gather, tiles, atomics, barriers)
    for name, value in vars(chapter).items()
    if isinstance(value, Exercise)
}
PART = "tl.sum(tl.load(x_ptr + i, mask=i < n, other=0))"
OLD_LOAD = (
    "ll.make_block_ptr(x_ptr, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))"
    ".load(boundary_check=(0, 1), padding_option='zero')"
)

# Likely wrong answers, as edits of the right one: (exercise, old, new, cause).
MISTAKES = [
    ("scale", "tl.load(x_ptr + i, mask=i < n)", "tl.load(x_ptr + i)", "out of bounds"),
    ("scale", "), mask=i < n)", "))", "out of bounds"),
    ("scale", "tl.program_id(0) * BLOCK + ", "", "unwritten"),
    ("scale", "tl.program_id(0) * BLOCK", "tl.program_id(0)", "overlap"),
    ("scale", "a * ", "2 * ", "wrong"),
    ("scale", "tl.store(out_ptr", "tl.store(x_ptr", "input changed"),
    ("scale", "tl.arange(0, BLOCK)", "tl.arange(0, n)", "error"),
    ("scale", "a * ", "abs(1) * a * ", "compile"),
    ("reverse", "n - 1 - i", "n - i", "out of bounds"),
    ("reverse", "(n - 1 - i)", "i", "wrong"),
    ("reverse", "tl.store(out_ptr + i, ", "tl.store(out_ptr + i * 0, ", "race"),
    ("row_max", "row * row_stride", "row * columns", "out of bounds"),
    ("row_max", 'other=float("-inf")', "other=0", "wrong"),
    ("row_max", "range(0, columns, BLOCK)", "range(0, 1)", "wrong"),
    ("row_max", "out_ptr + row", "out_ptr", "race"),
    ("add_up", "tl.atomic_add(total_ptr, ", "tl.store(total_ptr, tl.load(total_ptr) + ", "race"),
    ("add_up", "tl.atomic_add(", "tl.store(", "wrong"),
    ("add_up", PART, "tl.sum(tl.load(x_ptr + i))", "out of bounds"),
    ("difference", "N + n, mask=n < N)", "N + n)", "out of bounds"),
    ("add_up", ", other=0", "", "wrong"),
    ("row_max", 'float("-inf")', "-1e9", "wrong"),
    ("row_max", "tl.max(top)", "tl.maximum(tl.max(top), tl.load(out_ptr + row))", "wrong"),
    ("moving_max", 'float("-inf")', "-100", "wrong"),
    ("moving_max", "tl.static_range", "range", "compile"),
    ("subtract_row", "tl.where(t == r, tile, 0)", "tile * (t == r)", "wrong"),
    ("padded", ", other=0", "", "wrong"),
    ("padded", ", other=-1", "", "out of bounds"),
    ("wide", "out_ptr + i * width", "out_ptr + i * (width + i // 99)", "rule"),
    ("difference", "previous = row", "pass", "wrong"),
    ("difference", "t * N", "t * 16", "out of bounds"),
    ("difference", "range(T)", "range(1, T)", "unsolved"),
    ("difference", "range(T)", "range(min(T, 8))", "unwritten"),
    ("difference", "tl.program_id(0) * BLOCK_N", "tl.program_id(0)", "overlap"),
    ("difference", "previous = row", "previous = tl.load(x_ptr + t * N + n, mask=n < N)", "rule"),
    ("subtract_row", "(t < T) & (n < N)", "n < N", "out of bounds"),
    ("subtract_row", "t == r", "t == 0", "wrong"),
    ("subtract_row", "tl.sum(tl.where(t == r, tile, 0), axis=0)", "tile[r]", "error"),
    ("subtract_row", "tl.where(t == r, tile, 0)", "tl.load(x_ptr + r * N + n, mask=n < N)", "rule"),
    ("subtract_row", ":], mask=mask", ":], mask=mask & (t != r)", "unwritten"),
    ("moving_max", 'float("-inf")', "0", "wrong"),
    ("moving_max", "static_range(1, K)", "static_range(1, min(K, 2))", "wrong"),
    ("moving_max", "top, mask=n < N", "top, mask=n < BLOCK_N * 99", "out of bounds"),
    ("moving_max", "top, mask=n < N", "top, mask=(n < N) & (t >= K - 1)", "unwritten"),
    ("dilated", "start - HALO, T,", "start - HALO, 0,", "wrong"),
    ("dilated", "tl.minimum(start + BLOCK_T, T)", "start + BLOCK_T", "out of bounds"),
    ("dilated", "tl.minimum(start + BLOCK_T, T)", "T", "overlap"),
    ("dilated", "tl.program_id(1) * BLOCK_T", "tl.program_id(1)", "overlap"),
    ("dilated", "ring[::D]", "ring[:K]", "wrong"),
    ("gather", "i).to(tl.int64)\n    values", "i)\n    values", "out of bounds"),
    ("gather", "row * src_stride", "row * width", "out of bounds"),
    ("gather", "tl.program_id(1) * BLOCK_C + ", "", "unwritten"),
    ("gather", "row * src_stride", "0", "wrong"),
    ("gather", "out_ptr + i * width", "out_ptr", "race"),
    ("padded", "(row >= 0) &", "(i < count) &", "out of bounds"),
    ("padded", "mask=(i < count) &", "mask=(row >= 0) &", "unwritten"),
    ("padded", "other=0)", "other=1)", "wrong"),
    ("wide", "width // 4 * 4", "width", "rule"),
    ("wide", "width // 4 * 4", "width // 16 * 16", "unwritten"),
    ("wide", "width // 4 * 4", "1000", "out of bounds"),
    ("append", "position >= 0", "position >= -1", "wrong"),
    ("append", "slot = page *", "slot = sequence *", "unwritten"),
    ("append", "live & (c < width)", "live", "wrong"),
    ("bordered", ', padding_option="zero"', "", "wrong"),
    ("bordered", "x, boundary_check=(0, 1)", "x, boundary_check=(0,)", "out of bounds"),
    ("bordered", "tile, boundary_check=(0, 1)", "tile", "out of bounds"),
    ("bordered", "m - border, n - border", "m, n", "wrong"),
    ("bordered", "(x_stride, 1)", "(N, 1)", "out of bounds"),
    ("bordered", "(rows, columns), (c", "(M, N), (c", "unwritten"),
    ("row_sums", "x = ll.advance", "ll.advance", "wrong"),
    ("row_sums", "(0, BLOCK_N))", "(0, 1))", "wrong"),
    ("row_sums", ', padding_option="zero"', "", "wrong"),
    ("row_sums", "(m,)", "(0,)", "race"),
    ("plus_transpose", "(1, M)", "(N, 1)", "wrong"),
    ("plus_transpose", "(1, M)", "(1, N)", "out of bounds"),
    ("plus_transpose", "(0) * BLOCK_M", "(0)", "overlap"),
    ("ported", "x.load([m, n])", "x.load([0, n])", "wrong"),
    ("ported", ", mask=columns < N", "", "out of bounds"),
    ("ported", "x.load([m, n])", OLD_LOAD, "rule"),
    ("histogram", "(i < n) & (x >= 0)", "(x >= 0)", "wrong"),
    ("histogram", " & (x >= 0)", "", "out of bounds"),
    ("histogram", "x < bins", "x <= bins", "out of bounds"),
    ("histogram", '"relaxed"', '"relaxed", scope="cta"', "race"),
    ("on_chip", ", mask=b < BINS", "", "out of bounds"),
    ("on_chip", "tl.num_programs(0) * BLOCK", "BLOCK", "wrong"),
    ("on_chip", "bins.add(", "tl.atomic_add(sums_ptr + ", "rule"),
    ("positives", " - 1, x", ", x", "out of bounds"),
    ("positives", ", other=0", "", "out of bounds"),
    ("positives", "(x > 0).to", "((x >= 0) & (i < n)).to", "wrong"),
    ("positives", "first + ", "", "race"),
    ("positives", "tl.sum(keep), sem", "tl.sum(keep), mask=n > 2, sem", "unwritten"),
    ("runs", " & (lane < BLOCK - 1)", "", "wrong"),
    ("runs", "index != following", "i < n", "rule"),
    ("runs", " & (following >= 0)", "", "out of bounds"),
    ("champion", ", update=1", "", "race"),
    ("champion", "    ll.signal(lock_ptr, 0)", "", "wrong"),
    ("champion", "    ll.signal(lock_ptr, 0)", "        ll.signal(lock_ptr, 0)", "deadlock"),
    ("champion", "update=1", "update=1, acquire=False", "race"),
    ("below_top", "ll.grid_barrier(barrier_ptr)", "tl.debug_barrier()", "race"),
    ("below_top", 'other=float("-inf")', "other=0", "wrong"),
    ("pipe", "ll.wait(flags_ptr, 0)", "pass", "race"),
    ("pipe", "ll.signal(flags_ptr, 0)", "ll.signal(flags_ptr, 0, release=False)", "race"),
    ("pipe", "ll.signal(flags_ptr, 1)", "ll.signal(flags_ptr + 1, 1)", "deadlock"),
    ("last_out", "ll.wait(count_ptr, programs, update=0)", "ll.signal(count_ptr, 0)", "race"),
    ("last_out", "== programs - 1", "== 0", "deadlock"),
    ("last_out", ", update=0", "", "wrong"),
]  # fmt: skip


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_as_shown_passes(name):
    exercise = EXERCISES[name]
    shown = exercise.solution().text.removeprefix("```python").removesuffix("```")
    verdict = exercise.check(
        ui.edited(exercise.answer, ui.text.source_text(exercise.answer), shown)
    )
    assert verdict.passed, verdict


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_compiles(name, arch):
    *_, trial = EXERCISES[name].trials(Dice(0))
    assert labkit.compile(EXERCISES[name].answer, *trial.arguments, arch=arch).spills == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_is_right_on_a_gpu(name):
    def upload(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.new_empty_strided(value.shape, value.stride(), device="cuda").copy_(value)

    *_, trial = EXERCISES[name].trials(Dice(0))
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    arguments = list(map(upload, trial.arguments))
    EXERCISES[name].answer[trial.grid](*arguments)
    for position in trial.expected:
        actual = arguments[position].cpu()
        torch.testing.assert_close(actual, trial.wanted(position, actual))


@pytest.mark.parametrize(("name", "old", "new", "cause"), MISTAKES)
def test_a_likely_mistake_fails_for_the_right_reason(name, old, new, cause):
    verdict = EXERCISES[name].check(ui.edited(EXERCISES[name].answer, old, new))
    assert verdict.cause == cause, verdict
    assert not verdict
    if cause in ("wrong", "unwritten", "out of bounds", "race", "overlap", "deadlock"):
        assert verdict.picture.png.startswith(b"\x89PNG")


@pytest.mark.parametrize("name", EXERCISES)
def test_storing_the_first_examples_answer_does_not_pass(name):
    exercise = EXERCISES[name]
    (position, expected), *_ = next(exercise.trials(Dice(0))).expected.items()
    header = ui.text.source_text(exercise.answer).partition("-> None:")[0]
    output = exercise.answer.arg_names[position]
    stores = [f"tl.store({output} + {i}, {v})" for i, v in enumerate(expected.flatten().tolist())]
    body = "\n        ".join(["-> None:\n    if tl.program_id(0) == 0:", *stores])
    cheat = ui.edited(exercise.answer, ui.text.source_text(exercise.answer), header + body)
    causes = ("rule",) if name == "pipe" else ("wrong", "unwritten")  # there, program 1 must store
    assert exercise.check(cheat).cause in causes


def test_a_failure_shows_the_smallest_input_and_the_line():
    verdict = basics.reverse.check(ui.edited(basics.reverse.answer, "(n - 1 - i)", "i"))
    assert "out_ptr[0] is " in verdict.message
    assert "tl.store(out_ptr + i" in verdict.message
    assert "grid (1,), n=4, BLOCK=4\n  x_ptr = [" in verdict.message


def test_stubs_and_wrong_signatures():
    @triton.jit
    def stub(x, out, n, SIZE: tl.constexpr):
        pass

    assert basics.reverse.check(stub).cause == "unsolved"
    assert basics.scale.check(stub).cause == "signature"
    assert basics.reverse.check(stub.fn).cause == "signature"


def test_hints_come_one_at_a_time():
    exercise = Exercise(basics.scale.answer, basics.scale.trials, ["first", "second"])
    one, two, rest = (exercise.hint().text for _ in range(3))
    assert "first" in one and "second" not in one
    assert "second" in two
    assert ".solution()" in rest
