"""Chapter 0: its tasks, its kernels, and what its text promises of each thing to try."""

import ast
from collections import Counter

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.lessons.basics import exercises, explorer, figures, steps
from labkit.sim.cards import CARDS
from labkit.sim.profile.occupancy import Occupancy
from tests.lessons.notebook_cells import check_solution, code_cells, same_kernel
from tools.cells import defined, edited

NOTEBOOK = "00_start_here"
SAME_KERNELS = [steps.add_relu_kernel, steps.strided_copy, exercises.double_rows]


def move(view, **values):
    with view._together():
        for name, value in values.items():
            view.controls[name].value = value
    view.redraw()
    assert view.error is None
    return view.picture


@pytest.mark.parametrize("kernel", SAME_KERNELS, ids=lambda kernel: kernel.__name__)
def test_the_notebook_has_labkits_kernel(kernel):
    assert same_kernel(NOTEBOOK, kernel)


def test_no_two_cells_give_a_meaning_to_one_name():
    def names(cell):
        for statement in ast.parse(cell).body:
            if isinstance(statement, ast.FunctionDef):
                yield statement.name
            else:
                found = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
                yield from (node.id for node in found if isinstance(node.ctx, ast.Store))

    cells = Counter(name for cell in code_cells(NOTEBOOK) for name in set(names(cell)))
    assert cells["double"] == cells["total"] == max(cells.values()) == 1


@pytest.mark.broad
def test_the_kernels_compile_for_a_t4():
    cells = [cell for cell in code_cells(NOTEBOOK) if "@triton.jit" in cell]
    functions = [
        ast.unparse(node)
        for cell in cells
        for node in ast.parse(cell).body
        if isinstance(node, ast.FunctionDef)
    ]
    kernels = defined("\n\n".join(functions))
    x = torch.ones(8)
    for kernel, *arguments in [
        (kernels["double"], x, x, 8),
        (kernels["masked_double"], x, x, 8, 8),
        (kernels["clear"], x, 2, 4, 4, 4, 8),
        (kernels["add_relu_kernel"], x, x, x, 8, 1024),
        (kernels["strided_copy"], x, x, 4, 2, 32, True),
        (kernels["racy_sum"], x, x, 8, 8),
        (kernels["double_rows"], x, x, 4, 4, 1, 512),
        (exercises.index_squares.answer, x, 8, 512),
        (exercises.outer_sum_tiles, x, x, x, 2, 4, 16, 64),
    ]:
        assert labkit.compile(kernel, *arguments, arch="sm_75").opcodes()["STG"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (", mask=i < n", "", "out of bounds"),
        ("i * i", "2 * i", "wrong"),
        ("out_ptr + i,", "out_ptr + tl.arange(0, BLOCK),", "race"),
    ],
)
def test_a_likely_mistake_in_the_first_line_fails(old, new, cause):
    task = exercises.index_squares
    assert task.check(edited(task.answer, old, new)).cause == cause


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("a_ptr + r, mask=r < rows", "a_ptr + r", "out of bounds"),
        ("b_ptr + c, mask=c < columns", "b_ptr + c", "out of bounds"),
        ("(r < rows) & (c < columns)", "r < rows", "out of bounds"),
        ("(r < rows) & (c < columns)", "c < columns", "out of bounds"),
        ("r * columns", "r * rows", "race"),
        ("triton.cdiv(rows, 16)", "1", "unwritten"),
        ("triton.cdiv(columns, 64)", "1", "unwritten"),
        ("return out", "return a[:, None] + b", "rule"),
    ],
)
def test_a_likely_mistake_in_the_outer_sum_fails(old, new, cause):
    verdict = check_solution(exercises, "outer_sum", old, new)
    assert verdict.cause == cause, verdict


@triton.jit
def index_squares(out, n, BLOCK: tl.constexpr):
    start, lane = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    value = (start + lane).to(tl.float32)
    tl.store(out + start + lane, value * value, lane < n - start)


@triton.jit
def outer_sum_rows(a, b, out, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, BLOCK)
        tl.store(
            out + row * columns + c, tl.load(a + row) + tl.load(b + c, c < columns), c < columns
        )


def outer_sum(a, b):
    out = torch.empty(len(a), len(b), device=a.device)
    outer_sum_rows[(len(a),)](a, b, out, len(b), 256)
    return out


@pytest.mark.broad
@pytest.mark.parametrize("answer", [index_squares, outer_sum], ids=lambda answer: answer.__name__)
def test_an_answer_of_another_build_passes(answer):
    verdict = getattr(exercises, answer.__name__).check(answer)
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("task", "right", "likely"),
    [(exercises.requests_for_x, 8, 32), (exercises.programs_that_fit, 8, 32)],
    ids=["requests", "programs"],
)
def test_a_prediction_has_the_figure_that_its_reason_gives(task, right, likely):
    assert task.check(right).passed and task.check(likely).cause == "wrong"


def test_the_occupancy_task_states_the_compilers_figures():
    fit = exercises.programs_that_fit.launch().profile().occupancy
    assert fit.registers <= 24 and (fit.shared, fit.limited_by) == (0, "warps")


@pytest.mark.broad
def test_threads_warps_and_sectors_move_as_the_text_says():
    assert move(explorer.explore_lanes(), block=256).title.endswith("each holds 8")
    warps = explorer.explore_warps()
    assert warps.picture.title.endswith("each thread holds 1")
    assert "4 warps can only repeat" in move(warps, warps=8).title
    sectors = explorer.explore_sectors()
    assert "128 move: 100%" in move(sectors, stride=1).title
    assert "1,024 move" in move(sectors, stride=8).title
    assert "512 move" in move(sectors, dtype=torch.float16).title


@pytest.mark.broad
def test_an_odd_length_asks_for_the_same_sectors_four_times():
    def loads(n):
        with labkit.simulate() as trace:
            steps.add_relu(torch.ones(n), torch.ones(n), BLOCK=128, num_warps=1)
        line = trace.launches[0].profile().lines[0]
        return line.vector_bytes, line.requests, line.sectors

    assert (loads(128), loads(127)) == ((16, 1, 16), (4, 4, 64))


@pytest.mark.broad
def test_occupancy_falls_and_threads_spill_as_the_text_says():
    view = explorer.explore_occupancy()
    assert view.picture.title.endswith("100% occupancy")
    assert "holds 32 programs" in move(view, warps=1).title
    assert "holds 8 programs" in (spilling := move(view, block=8192)).title
    assert "255 registers" in spilling.caption and "spills 0 " not in spilling.caption
    assert not move(view, warps=4).title.endswith("100% occupancy")
    assert move(view, block=32).title.endswith("100% occupancy")
    assert "none for this card" in move(view, arch="sm_75").caption


def test_the_recordings_are_slow_where_the_text_says():
    ratio = {setting: record.ratio for setting, record in figures.swept().items()}
    fine = [(1024, 1), (1024, 4), (1024, 16), (8192, 4), (8192, 16)]
    assert all(ratio[setting] < 1.1 for setting in fine) and ratio[8192, 1] > 1.2
    assert ratio[32, 16] > ratio[32, 4] > 3 and ratio[128, 16] > 2 * ratio[128, 4]


def test_registers_are_drawn_as_they_are_handed_out():
    fit = Occupancy(1, 70, 0, 0, 28, "registers", CARDS[90])
    assert figures.claims(fit)["registers"] == (32 * 72, 65_536)


def test_a_view_is_drawn_with_its_own_strides_and_a_large_one_is_refused():
    x = torch.zeros(3, 8)
    assert figures.in_memory(x.T).title.endswith("x_ptr + 1 * r + 8 * c")
    assert figures.in_memory(x[:, 1::2]).title.endswith("x_ptr + 8 * r + 2 * c")
    for other in (x[0], torch.zeros(30, 80)):
        with pytest.raises(ValueError, match="draws a matrix"):
            figures.in_memory(other)
