import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit.lessons.tiles import exercises, figures, steps
from labkit.lessons.tiles.explorer import explore_tiles
from labkit.ui import stopwatch
from tests.lessons.notebook_cells import check_solution, same_kernel
from tools.cells import edited

SAME_KERNELS = [
    steps.block_of_pointers,
    steps.block_pointer,
    steps.grid_of_tiles,
    steps.transposed_tiles,
]


@triton.jit
def crop_by_pointers(out, x, M, N, stride, top, left, BM: tl.constexpr, BN: tl.constexpr):
    lane = tl.arange(0, BM * BN)
    row, column = top + lane // BN, left + lane % BN
    inside = (row < M) & (column < N)
    tl.store(out + lane, tl.where(inside, tl.load(x + row * stride + column, inside), 0))


@triton.jit
def crop_by_window(out, x, M, N, stride, top, left, BM: tl.constexpr, BN: tl.constexpr):
    source = ll.make_block_ptr(x, (M, N), (stride, 1), (0, 0), (BM, BN), (1, 0))
    target = ll.make_block_ptr(out, (BM, BN), (BN, 1), (0, 0), (BM, BN), (1, 0))
    target.store(source.advance((top, left)).load(boundary_check=(0, 1), padding_option="zero"))


@triton.jit
def port_matvec(y, a, x, M, N, stride, BM: tl.constexpr, BN: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    tiles = a + rows[:, None].to(tl.int64) * stride + columns[None, :]
    total = tl.zeros((BM,), tl.float32)
    for _ in range(tl.cdiv(N, BN)):
        tile = tl.load(tiles, (rows < M)[:, None] & (columns < N)[None, :], 0)
        total += tl.sum(tile * tl.load(x + columns, columns < N, 0)[None, :], 1)
        tiles, columns = tiles + BN, columns + BN
    tl.store(y + rows, total, rows < M)


@triton.jit
def turn_windows(out, x, M, N, s0, s1, BLOCK: tl.constexpr):
    m, n = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    source = ll.make_block_ptr(x, (M, N), (s0, s1), (m, n), (BLOCK, BLOCK), (1, 0))
    target = ll.make_block_ptr(out, (N, M), (M, 1), (n, m), (BLOCK, BLOCK), (1, 0))
    ll.store(target, tl.trans(ll.load(source, boundary_check=(0, 1))), boundary_check=(0, 1))


def turned(x):
    out = torch.empty(x.shape[::-1], device=x.device)
    turn_windows[[triton.cdiv(side, 32) for side in x.shape]](out, x, *x.shape, *x.stride(), 32)
    return out


def compiled(task, arch="sm_90"):
    return labkit.compile(task.answer, *task.scored_trial().arguments, arch=arch)


@pytest.mark.parametrize("kernel", SAME_KERNELS, ids=lambda kernel: kernel.__name__)
def test_a_cell_holds_the_same_kernel_as_labkit(kernel):
    assert same_kernel("03_block_pointers", kernel)


@pytest.mark.parametrize(
    ("name", "figure"), [("floats_per_thread", 512), ("flat_tile_sectors", 16)]
)
def test_a_prediction_has_the_figure_that_its_reason_gives(name, figure):
    assert getattr(exercises, name).check(figure).passed


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("crop_by_pointers", "(rows < M) & (columns < N)", "(i < M) & (j < N)", "out of bounds"),
        ("crop_by_pointers", "+ j, tile)", "+ j, tile, mask=inside)", "unwritten"),
        ("crop_by_pointers", "i * BLOCK_N", "i * BLOCK_M", "race"),
        ("crop_by_window", "(top, left)", "(left, top)", "wrong"),
        ("crop_by_window", "boundary_check=(0, 1)", "boundary_check=(1,)", "out of bounds"),
        ("port_matvec", "j = n + ", "j = ", "wrong"),
        ("port_matvec", "* a_stride", "* N", "out of bounds"),
    ],
)
def test_a_likely_mistake_fails_for_the_right_reason(name, old, new, cause):
    task = getattr(exercises, name)
    verdict = task.check(edited(task.answer, old, new))
    assert verdict.cause == cause, verdict


def test_each_crop_refuses_the_other_form():
    assert exercises.crop_by_pointers.check(crop_by_window).cause == "rule"
    assert exercises.crop_by_window.check(crop_by_pointers).cause == "rule"


@pytest.mark.broad
def test_a_port_that_keeps_one_block_pointer_is_not_done():
    window = "ll.make_block_ptr(x_ptr, (N,), (1,), (n,), (BLOCK_N,), (0,))"
    load = f"ll.load({window}, boundary_check=(0,), padding_option='zero')"
    task = exercises.port_matvec
    verdict = task.check(edited(task.answer, "tl.load(x_ptr + j, mask=j < N, other=0)", load))
    assert verdict.cause == "rule" and "x_ptr is reached through a block pointer" in verdict.message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x.stride(0), x.stride(1)", "columns, 1", "out of bounds"),
        ("x.stride(1)", "1", "wrong"),
        ("new_empty(columns, rows)", "new_empty(rows, columns)", "wrong"),
        ("triton.cdiv(columns, 64)", "1", "unwritten"),
    ],
)
def test_a_likely_mistake_in_the_whole_transpose_fails(old, new, cause):
    verdict = check_solution(exercises, "turned", old, new)
    assert verdict.cause == cause, verdict


@pytest.mark.sweep
@pytest.mark.parametrize(
    "answer", [crop_by_pointers, crop_by_window, port_matvec, turned], ids=lambda a: a.__name__
)
def test_an_answer_of_another_build_passes(answer):
    verdict = getattr(exercises, answer.__name__).check(answer)
    assert verdict.passed and verdict.efficient, verdict


def test_both_forms_compile_to_the_same_loads_and_stores():
    plain, window = compiled(exercises.crop_by_pointers), compiled(exercises.crop_by_window)
    types = figures.loaded_types({"plain": plain, "window": window}).text
    assert types.count("`tensor<16x64x!tt.ptr<f32>>`") == 2
    assert {each.opcodes()[name] for each in (plain, window) for name in ("LDG", "STG")} == {2}
    assert plain.opcodes()["ISETP"] < window.opcodes()["ISETP"]


@pytest.mark.broad
def test_in_64_bits_a_block_of_pointers_costs_what_a_block_pointer_does():
    wide = edited(steps.block_of_pointers, "BLOCK_M)[", "BLOCK_M).to(tl.int64)[")
    wide = edited(wide, "BLOCK_N)[", "BLOCK_N).to(tl.int64)[")
    x = torch.zeros(128, 128)
    ours, theirs = (labkit.compile(k, x, x, *[128] * 4) for k in (wide, steps.block_pointer))
    assert (ours.registers, ours.spills) == (theirs.registers, theirs.spills)


@pytest.mark.broad
def test_every_kernel_compiles_for_a_t4():
    x = torch.zeros(32, 64)
    kernels = [labkit.compile(k, x, x, 32, 64, 16, 64, arch="sm_75") for k in SAME_KERNELS]
    kernels.append(labkit.compile(exercises.turn_tiles, x, x, 32, 64, 64, 1, 64, arch="sm_75"))
    names = "crop_by_pointers crop_by_window port_matvec row_sums ported bordered plus_transpose"
    kernels += [compiled(getattr(exercises, name), "sm_75") for name in names.split()]
    assert all(kernel.spills == 0 and kernel.shared <= 48 * 1024 for kernel in kernels)


@pytest.mark.broad
def test_the_explorers_things_to_try_show_what_they_say_in_order(monkeypatch):
    monkeypatch.setattr(stopwatch, "gpu", lambda: None)
    explorer = explore_tiles()

    def takes_shared_memory(**values):
        with explorer._together():
            for name, value in values.items():
                explorer.controls[name].value = value
        explorer.redraw()
        return explorer._view.profile.occupancy.shared > 0

    assert takes_shared_memory(picture="by thread") and not takes_shared_memory(operation="copy")
    takes_shared_memory(picture="by program", operation="transpose", BLOCK_N=64, BLOCK_M=2)
    assert explorer.picture.title.endswith("the stores 25%")
    slow = explorer.time.median_us
    takes_shared_memory(operation="copy")
    assert explorer.picture.title.endswith("the stores 100%") and explorer.time.median_us < slow
    forms = ["pointers", "block_ptr", "descriptor"]
    assert [takes_shared_memory(BLOCK_M=16, addressing=form) for form in forms] == [0, 0, 1]
    takes_shared_memory(addressing="pointers", matrix="28 × 44")
    assert {line.vector_bytes for line in explorer._view.profile.lines} == {4}
    assert takes_shared_memory(addressing="descriptor") and explorer.error is None
    explorer.controls["matrix"].value = "31 × 45"
    assert "180 bytes apart" in explorer.error
