import textwrap

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit import ui
from labkit.lessons.basics import exercises as basics
from labkit.tasks import KernelTask, catalogue, faults
from labkit.tasks.trials import Rng
from tests.lessons.notebook_cells import check_solution
from tools.cells import defined, edited, solution_code

TASKS = {name: task for tasks in catalogue.tasks().values() for name, task in tasks.items()}
EXERCISES = {name: task for name, task in TASKS.items() if isinstance(task, KernelTask)}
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
    ("scale", "tl.program_id(0) * BLOCK", "tl.program_id(0)", "unwritten"),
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
    ("difference", "range(T)", "range(1, T)", "unwritten"),
    ("difference", "range(T)", "range(min(T, 8))", "unwritten"),
    ("difference", "tl.program_id(0) * BLOCK_N", "tl.program_id(0)", "unwritten"),
    ("difference", "previous = row", "previous = tl.load(x_ptr + t * N + n, mask=n < N)", "rule"),
    ("subtract_row", "(t < T) & (n < N)", "n < N", "out of bounds"),
    ("subtract_row", "t == r", "t == 0", "wrong"),
    ("subtract_row", "tl.sum(tl.where(t == r, tile, 0), axis=0)", "tile[r]", "compile"),
    ("subtract_row", "tl.where(t == r, tile, 0)", "tl.load(x_ptr + r * N + n, mask=n < N)", "rule"),
    ("subtract_row", ":], mask=mask", ":], mask=mask & (t != r)", "unwritten"),
    ("moving_max", 'float("-inf")', "0", "wrong"),
    ("moving_max", "static_range(1, K)", "static_range(1, min(K, 2))", "wrong"),
    ("moving_max", "top, mask=n < N", "top, mask=n < BLOCK_N * 99", "out of bounds"),
    ("moving_max", "top, mask=n < N", "top, mask=(n < N) & (t >= K - 1)", "unwritten"),
    ("dilated", "start - HALO, T,", "start - HALO, 0,", "wrong"),
    ("dilated", "tl.minimum(start + BLOCK_T, T)", "start + BLOCK_T", "out of bounds"),
    ("dilated", "tl.minimum(start + BLOCK_T, T)", "T", "rule"),
    ("dilated", "tl.program_id(1) * BLOCK_T", "tl.program_id(1)", "unwritten"),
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
    ("row_sums", "x = ll.advance", "ll.advance", "compile"),
    ("row_sums", "(0, BLOCK_N))", "(0, 1))", "wrong"),
    ("row_sums", ', padding_option="zero"', "", "wrong"),
    ("row_sums", "(m,)", "(0,)", "race"),
    ("plus_transpose", "(1, M)", "(N, 1)", "wrong"),
    ("plus_transpose", "(1, M)", "(1, N)", "out of bounds"),
    ("plus_transpose", "(0) * BLOCK_M", "(0)", "unwritten"),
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
    ("positives", "tl.sum(keep), sem", "tl.sum(keep), mask=tl.sum(keep) > 1, sem", "unwritten"),
    ("runs", " & (lane < BLOCK - 1)", "", "wrong"),
    ("runs", "so_far, mask=index != following", "values, mask=i < n", "rule"),
    ("runs", "+ index, so_far", "+ index, so_far.to(tl.float16)", "wrong"),
    ("champion", ", update=1", "", "race"),
    ("champion", "    ll.signal(lock_ptr, 0)", "", "wrong"),
    ("champion", "    ll.signal(lock_ptr, 0)", "        ll.signal(lock_ptr, 0)", "wrong"),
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


def rewritten(name, body):
    """A kernel with the model's arguments, and another body."""
    whole = ui.text.source_text(EXERCISES[name].answer)
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return edited(EXERCISES[name].answer, whole, f"{whole.partition('-> None:')[0]}:{body}")


@pytest.mark.parametrize("name", [n for n in TASKS if hasattr(TASKS[n], "answer")])
@pytest.mark.sweep
def test_the_solution_pasted_over_the_stub_passes_and_explains_itself(name):
    code = solution_code(TASKS[name])
    verdict = TASKS[name].check(defined(code)[name])
    assert verdict.passed and verdict.efficient, verdict
    assert "# " in code and len(TASKS[name].hints) > 1
    has_no_estimate = name == "positives" or name in catalogue.tasks()["barriers"]
    assert (verdict.scorecard is None) == has_no_estimate


@pytest.mark.sweep
@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_compiles(name, arch):
    trial = EXERCISES[name].scored_trial()
    assert labkit.compile(EXERCISES[name].answer, *trial.arguments, arch=arch).spills == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_is_right_on_a_gpu(name):
    def upload(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.new_empty_strided(value.shape, value.stride(), device="cuda").copy_(value)

    trial = EXERCISES[name].scored_trial()
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    arguments = list(map(upload, trial.arguments))
    EXERCISES[name].answer[trial.grid](*arguments)
    for position, output in trial.outputs.items():
        actual, expected = arguments[position].cpu(), output.expected
        if output.any_order:
            actual, expected = actual.sort().values, expected.sort().values
        if expected is not None and expected.dtype == torch.float16:
            # Attention rounds its weights on the way, so the task's own tolerance is the measure.
            assert ((actual.double() - expected).abs() <= faults._tolerance(expected)).all()
        elif expected is not None:
            torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [pytest.param(*each, marks=[pytest.mark.broad] * (i % 2)) for i, each in enumerate(MISTAKES)],
)
def test_a_likely_mistake_fails_for_the_right_reason(name, old, new, cause):
    verdict = EXERCISES[name].check(edited(EXERCISES[name].answer, old, new))
    assert verdict.cause == cause, verdict
    assert not verdict
    drawn = cause in ("wrong", "unwritten", "out of bounds", "race", "deadlock")
    if drawn and "by luck" not in verdict.message and "32-bit" not in verdict.message:
        assert verdict.picture.png.startswith(b"\x89PNG")


@pytest.mark.sweep
@pytest.mark.parametrize("name", EXERCISES)
def test_storing_the_first_examples_answer_does_not_pass(name):
    exercise = EXERCISES[name]
    position, first = next(iter(next(exercise.trials(Rng(0))).outputs.items()))
    expected = first.expected
    header = ui.text.source_text(exercise.answer).partition("-> None:")[0]
    output = exercise.answer.arg_names[position]
    stores = [f"tl.store({output} + {i}, {v})" for i, v in enumerate(expected.flatten().tolist())]
    body = "\n        ".join(["-> None:\n    if tl.program_id(0) == 0:", *stores])
    cheat = edited(exercise.answer, ui.text.source_text(exercise.answer), header + body)
    assert exercise.check(cheat).cause in ("wrong", "unwritten")


def test_a_failure_shows_the_smallest_input_and_the_line():
    verdict = basics.reverse.check(edited(basics.reverse.answer, "(n - 1 - i)", "i"))
    assert "out_ptr[0] is " in verdict.message
    assert "tl.store(out_ptr + i" in verdict.message
    assert "grid (1,), n=4, BLOCK=4\n  x_ptr = [" in verdict.message


ALONE = """
    if tl.program_id(0) == 0:
        i = tl.arange(0, BLOCK)
        top, where, total = -1.0, -1.0, 0.0
        for p in range(tl.num_programs(0)):
            x = tl.load(x_ptr + p * BLOCK + i)
            where = tl.where(tl.max(x) > top, p * BLOCK + tl.argmax(x, 0), where)
            top, total = tl.maximum(top, tl.max(x)), total + tl.sum(x)
"""
# Whole answers that look right on small, tame inputs: (exercise, body, cause, in the message).
DECEPTIONS = [
    ("reverse", """
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        start = tl.program_id(0) * BLOCK
        end = tl.minimum(start + BLOCK, n)
        tl.store(out_ptr + i, tl.load(x_ptr + n - end + i - start, mask=i < n), mask=i < n)
        tl.store(out_ptr + i, tl.load(out_ptr + end - 1 - i + start, mask=i < n), mask=i < n)
    """, "race", "tl.debug_barrier()"),
    ("row_max", """
        c = tl.arange(0, 4096)
        x = tl.load(x_ptr + tl.program_id(0) * row_stride + c, c < columns, float("-inf"))
        tl.store(out_ptr + tl.program_id(0), tl.max(x))
    """, "wrong", "columns=4097"),
    ("histogram", """
        i, b = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 1024)
        x = tl.load(x_ptr + i, mask=i < n, other=-1)
        tl.atomic_add(counts_ptr + b, tl.sum((x[:, None] == b).to(tl.int32), 0), mask=b < bins)
    """, "unwritten", "bins=1025"),
    ("runs", """
        lane = tl.arange(0, BLOCK)
        i = tl.program_id(0) * BLOCK + lane
        index = tl.load(index_ptr + i, mask=i < n, other=-1)
        following = tl.load(index_ptr + i + 1, mask=(i + 1 < n) & (lane < BLOCK - 1), other=-1)
        so_far = tl.cumsum(tl.load(values_ptr + i, mask=i < n, other=0))
        tl.atomic_add(sums_ptr + index, so_far, mask=index != following)
        tl.atomic_add(sums_ptr + following, -so_far, mask=(index != following) & (following >= 0))
    """, "wrong", "1e+08"),
    ("last_out", ALONE + "        tl.store(total_ptr, total)", "rule", "own block"),
    ("champion", ALONE + """
        if top > tl.load(best_ptr):
            tl.store(best_ptr, top)
            tl.store(best_ptr + 1, where)
    """, "rule", "own block"),
    ("below_top", ALONE.replace("-1.0, -1.0", "-float('inf'), -1.0") + """
        for p in range(tl.num_programs(0)):
            tl.store(out_ptr + p * BLOCK + i, top - tl.load(x_ptr + p * BLOCK + i))
    """, "rule", "own block"),
    ("pipe", """
        i = tl.arange(0, BLOCK)
        for row in range(rows):
            if tl.program_id(0) == 0:
                tl.store(slot_ptr + i, tl.load(x_ptr + row * BLOCK + i))
                ll.signal(flags_ptr, 1, add=True)
            else:
                ll.wait(flags_ptr, row + 1, at_least=True)
                tl.store(out_ptr + row * BLOCK + i, tl.load(slot_ptr + i))
    """, "race", "from the reader back to the writer"),
    ("row_sums", """
        m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        total = tl.zeros([BLOCK_M], tl.float32)
        for n in range(N):  # ll.make_block_ptr
            total += tl.load(x_ptr + m * N + n, mask=m < M)
        tl.store(out_ptr + m, total, mask=m < M)
    """, "rule", "not a block pointer"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "body", "cause", "seen"), DECEPTIONS, ids=lambda text: text[:12])
def test_an_answer_that_only_looks_right_fails(name, body, cause, seen):
    verdict = EXERCISES[name].check(rewritten(name, body))
    assert verdict.cause == cause and seen in verdict.message, verdict
    assert not verdict.efficient


def test_a_release_needs_a_barrier_after_a_blocks_stores():
    bare = 'tl.atomic_xchg(flags_ptr, 1, sem="release")'
    kernel = edited(EXERCISES["pipe"].answer, "ll.signal(flags_ptr, 1)", bare)
    adds_barriers = hasattr(tl, "atomic_poll")
    assert EXERCISES["pipe"].check(kernel).cause == ("passed" if adds_barriers else "race")


def test_advice_follows_from_the_evidence():
    def message(old, new):
        return basics.scale.check(edited(basics.scale.answer, old, new)).message

    assert "blocks overlap" in message("(0) * BLOCK", "(0)")
    assert "with their mask off" in message("), mask=i < n)", "), mask=i < n - 1)")
    assert "tl.device_print" in message("    # The last", "    print(i)\n    #")
    assert "it printed:" in message(
        "    tl.store(out_ptr + i, a", "    tl.device_print('i', i); tl.store(out_ptr + i, 2"
    )
    assert "likely" not in message("a * ", "2 * ")


@pytest.mark.parametrize(
    ("name", "old", "new", "seen", "unseen"),
    [
        ("padded", "(i < count) & (c < width)", "i < count & c < width", "(a < b) & (c", "advance"),
        ("padded", "(row >= 0) & (c", "row >= 0 & (c", "(a < b) & (c", "advance"),
        ("padded", "(row >= 0) & (c < width)", "(row & 1) == (c & 1)", "✗", "(a < b) & (c"),
        ("row_sums", "x = ll.advance", "ll.advance", "so assign it", "(a < b) & (c"),
        ("difference", "range(T)", "tl.static_range(T)", "Use range here", "likely"),
        ("scale", "arange(0, BLOCK)", "arange(0, BLOCK)[...]", "each axis", "Not solved"),
        ("scale", "), mask=i < n)", "))", "with mask=", "other="),
        ("gather", "values, mask=c < width", "values", "with mask=", "other="),
        ("positives", ", other=0", "", "Give the load other=", "likely"),
        ("gather", "row * src_stride", "row * width", "]], strides (", "other="),
        ("champion", ", update=1", "", "must be one step", "If both should"),
    ],
)
def test_a_beginners_slip_is_named(name, old, new, seen, unseen):
    message = EXERCISES[name].check(edited(EXERCISES[name].answer, old, new)).message
    assert seen in message and unseen not in message, message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("triton.cdiv(columns, 512)", "columns // 512", "rule"),
        ("triton.cdiv(columns, 512)", "1", "unwritten"),
        ("x.stride(0), x.stride(1)", "columns, 1", "out of bounds"),
        ("x.new_empty(rows, columns)", "torch.empty_like(x)", "wrong"),
        ("    rows, columns", "    x = x.contiguous(); rows, columns", "rule"),
        ("return out", "return 2 * x", "rule"),
        ("return out", "pass", "wrong"),
        ("512", "100", "compile"),
        ("512", "32", "passed"),
    ],
)
def test_a_launchers_mistakes(old, new, cause):
    verdict = check_solution(basics, "doubled", old, new)
    assert verdict.cause == cause and not verdict.efficient, verdict


@pytest.mark.parametrize(("name", "figure"), [("sectors", 64), ("queue", 32), ("waiter", 1)])
def test_a_prediction_is_shown_the_real_figure_only_once_it_is_made(name, figure):
    task = TASKS[name]
    assert task.check(None).cause == "unsolved" and str(figure) not in task.check(None).message
    assert task.check("many").cause == "signature"
    assert task.check(figure).passed
    wrong = task.check(7)
    assert wrong.cause == "wrong" and f" {figure} " in wrong.message and wrong.picture


def test_stubs_and_wrong_signatures():
    @triton.jit
    def stub(x, out, n, SIZE: tl.constexpr):
        pass

    assert basics.reverse.check(stub).cause == "unsolved"
    assert basics.scale.check(stub).cause == "signature"
    assert basics.reverse.check(stub.fn).cause == "signature"


def test_hints_come_one_at_a_time():
    exercise = KernelTask(basics.scale.answer, basics.scale.trials, ["first", "second"])
    one, two, rest = (exercise.hint().text for _ in range(3))
    assert "first" in one and "second" not in one
    assert "second" in two
    assert ".solution()" in rest
