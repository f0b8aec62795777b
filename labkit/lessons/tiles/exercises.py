"""Chapter 3's exercises, with their answers."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import empty

import labkit.language as ll
from labkit.lessons.gather.figures import warp_by_warp
from labkit.lessons.tiles import figures, steps
from labkit.tasks import KernelTask, LauncherTask, Prediction, Progress
from labkit.tasks.rules import reached_through, shared_out
from labkit.tasks.trials import LONG, Attempt, Output, Rng, Trial, Trials, vast, with_gaps

_X_IN_TILES = reached_through(1, "block pointer", "tensor descriptor"), shared_out(1)
_M = _N = 4096  # a real size


@triton.jit
def crop_by_pointers_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, M: tl.tensor, N: tl.tensor, x_stride: tl.tensor,
    top: tl.tensor, left: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, BLOCK_M)[:, None]
    j = tl.arange(0, BLOCK_N)[None, :]
    rows, columns = top + i, left + j  # where each lane is in x
    # Each axis needs its own test: past the end of a row lies more memory, and not an error.
    inside = (rows < M) & (columns < N)
    tile = tl.load(x_ptr + rows * x_stride + columns, mask=inside, other=0)
    tl.store(out_ptr + i * BLOCK_N + j, tile)  # all of out is written, the zeros too


@triton.jit
def crop_by_window_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, M: tl.tensor, N: tl.tensor, x_stride: tl.tensor,
    top: tl.tensor, left: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, BLOCK_M)[:, None]
    j = tl.arange(0, BLOCK_N)[None, :]
    x = ll.make_block_ptr(x_ptr, (M, N), (x_stride, 1), (top, left), (BLOCK_M, BLOCK_N), (1, 0))
    # boundary_check stands for the mask, and padding_option for `other`.
    tile = ll.load(x, boundary_check=(0, 1), padding_option="zero")
    tl.store(out_ptr + i * BLOCK_N + j, tile)


@triton.jit
def port_matvec_kernel(
    y_ptr: tl.tensor, a_ptr: tl.tensor, x_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    a_stride: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    # A block pointer's addresses are 64-bit. Ours are only if we widen them.
    i = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for n in range(0, N, BLOCK_N):
        j = n + tl.arange(0, BLOCK_N)  # in place of `advance`, so the masks move along too
        inside = (i[:, None] < M) & (j[None, :] < N)
        a = tl.load(a_ptr + i[:, None] * a_stride + j[None, :], mask=inside, other=0)
        x = tl.load(x_ptr + j, mask=j < N, other=0)
        total += a * x[None, :]
    tl.store(y_ptr + i, tl.sum(total, axis=1), mask=i < M)


@triton.jit
def bordered_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    x_stride: tl.tensor, border: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    m, n = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    rows, columns = M + 2 * border, N + 2 * border
    # The same window, as x sees it. Where it hangs over any edge of x, the padding is the border.
    corner = (m - border, n - border)
    x = ll.make_block_ptr(x_ptr, (M, N), (x_stride, 1), corner, (BLOCK, BLOCK), (1, 0))
    out = ll.make_block_ptr(out_ptr, (rows, columns), (columns, 1), (m, n), (BLOCK, BLOCK), (1, 0))
    tile = ll.load(x, boundary_check=(0, 1), padding_option="zero")
    ll.store(out, tile, boundary_check=(0, 1))


@triton.jit
def row_sums_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0) * BLOCK_M
    x = ll.make_block_ptr(x_ptr, (M, N), (N, 1), (m, 0), (BLOCK_M, BLOCK_N), (1, 0))
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(0, N, BLOCK_N):
        # The padding is summed with the rest, so it must be zero.
        total += ll.load(x, boundary_check=(0, 1), padding_option="zero")
        x = ll.advance(x, (0, BLOCK_N))  # a new block pointer: the old one does not move
    out = ll.make_block_ptr(out_ptr, (M,), (1,), (m,), (BLOCK_M,), (0,))
    ll.store(out, tl.sum(total, axis=1), boundary_check=(0,))


@triton.jit
def plus_transpose_kernel(
    out_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    m, n = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    a = ll.make_block_ptr(a_ptr, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    # This describes b.T, by swapping the shape and the strides of b. Then all three windows agree.
    b = ll.make_block_ptr(b_ptr, (M, N), (1, M), (m, n), (BLOCK_M, BLOCK_N), (0, 1))
    out = ll.make_block_ptr(out_ptr, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    total = ll.load(a, boundary_check=(0, 1)) + ll.load(b, boundary_check=(0, 1))
    ll.store(out, total, boundary_check=(0, 1))


@triton.jit
def ported_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N
    # A descriptor has no position: each load names its own, and pads with zeros on every axis.
    x = tl.make_tensor_descriptor(x_ptr, [M, N], [N, 1], [BLOCK_M, BLOCK_N])
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for m in range(0, M, BLOCK_M):
        total += x.load([m, n])
    columns = n + tl.arange(0, BLOCK_N)
    tl.store(out_ptr + columns, tl.sum(total, axis=0), mask=columns < N)


@triton.jit
def turn_tiles(
    out_ptr: tl.tensor, x_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (i < M) & (j < N)
    tile = tl.load(x_ptr + i * row_stride + j * column_stride, mask=inside)
    tl.store(out_ptr + j * M + i, tile, mask=inside)  # x[i, j] goes to out[j, i]


def turned_answer(x: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    out = x.new_empty(columns, rows)
    # A square tile fills its sectors on both sides, and 64 × 64 is 32 floats for each thread.
    grid = triton.cdiv(rows, 64), triton.cdiv(columns, 64)
    turn_tiles[grid](out, x, rows, columns, x.stride(0), x.stride(1), BLOCK=64)
    return out


@KernelTask.of(
    crop_by_pointers_kernel,
    "Lane `(i, j)` wants `x[top + i, left + j]`, at `(top + i) * x_stride + left + j`.",
    "Mask both axes, `(top + i < M) & (left + j < N)`, and give `other=0`.",
    "The rows of `out` are `BLOCK_N` apart. All of it is written, so the store has no mask.",
    rules=[reached_through(1, "plain pointer")],
    real=lambda _: Trial(empty(16, 64), empty(_M, _N), _M, _N, _N, 16, 32, 16, 64, grid=1),
)
def crop_by_pointers(rng: Rng) -> Trials:
    for shape, (top, left), (tall, wide) in [
        ((3, 4), (1, 2), (2, 2)),
        ((3, 4), (0, 3), (2, 4)),
        ((3, 5), (2, 1), (4, 2)),
        ((1, 1), (0, 0), (2, 2)),
        ((5, 3), (3, 2), (4, 8)),
        ((32, 96), (16, 32), (16, 64)),
    ]:
        x = rng.values(*shape) if wide == 64 else with_gaps(rng.values(*shape))
        out = Output(F.pad(x, (0, wide, 0, tall))[top : top + tall, left : left + wide])
        yield Trial(out, x, *shape, x.stride(0), top, left, tall, wide, grid=1)


@KernelTask.of(
    crop_by_window_kernel,
    "`shape` and `strides` describe `x`: they are `(M, N)` and `(x_stride, 1)`.",
    "`offsets` is `(top, left)`, `block_shape` is `(BLOCK_M, BLOCK_N)`, `order` is `(1, 0)`.",
    'Load with `ll.load(x, boundary_check=(0, 1), padding_option="zero")`. Store as before.',
    rules=[reached_through(1, "block pointer")],
    real=crop_by_pointers.real,
)
def crop_by_window(rng: Rng) -> Trials:
    return crop_by_pointers.trials(rng)


def _far_apart(rng: Rng) -> torch.Tensor:
    """A small matrix whose last row starts 2**31 elements after its first."""
    return vast(rng.values(1, 4)).as_strided((3, 4), (2**30, 1)).copy_(rng.values(3, 4))


@KernelTask.of(
    port_matvec_kernel,
    "Make the rows `i` once, before the loop. Make the columns `j` inside it, on each trip.",
    "Each `boundary_check` becomes a mask, and each `padding_option` an `other=0`. The store "
    "has a check too.",
    "`i * a_stride` can pass 2³¹, which the block pointer took care of. Use `.to(tl.int64)`.",
    rules=[*(reached_through(tensor, "plain pointer") for tensor in range(3)), shared_out(1)],
    real=lambda _: Trial(empty(_M), empty(_M, _N), empty(_N), _M, _N, _N, 4, 128, grid=_M // 4),
)
def port_matvec(rng: Rng) -> Trials:
    def trial(a: torch.Tensor, *blocks: int, scored: bool = False) -> Trial:
        x, grid = rng.values(a.shape[1]), triton.cdiv(len(a), blocks[0])
        y = Output((a * x).sum(1))
        return Trial(y, a, x, *a.shape, a.stride(0), *blocks, grid=grid, scored=scored)

    for rows, columns, *blocks in [(2, 2, 2, 2), (1, 1, 2, 2), (3, 5, 2, 4), (6, 19, 4, 8)]:
        yield trial(with_gaps(rng.values(rows, columns)), *blocks)
    yield trial(rng.values(2, rng.long(70)), 2, 64)
    yield trial(rng.values(12, 256), 4, 128, scored=True)
    yield trial(_far_apart(rng), 4, 4)


@KernelTask.of(
    bordered_kernel,
    "Make two block pointers, with different shapes and strides. `out` has `N + 2 * border` "
    "columns.",
    "The tile of `out` at `(m, n)` shows `x` from `(m - border, n - border)`, which may be "
    "negative.",
    'Check both axes on both sides, and ask for the zeros: `padding_option="zero"`.',
    rules=_X_IN_TILES,
    real=lambda _: Trial(
        empty(_M, _N), empty(4092, 4092), 4092, 4092, 4092, 2, 16, grid=(256, 256)
    ),
)
def bordered(rng: Rng) -> Trials:
    shapes = [(1, 1, 0, 2), (2, 2, 1, 4), (0, 1, 1, 2), (3, 5, 1, 4), (7, 4, 3, 2), (28, 28, 2, 16)]
    for rows, columns, border, block in shapes:
        x = with_gaps(rng.values(rows, columns))
        out = Output(F.pad(x, (border,) * 4))
        grid = tuple(triton.cdiv(side + 2 * border, block) for side in x.shape)
        yield Trial(out, x, *x.shape, x.stride(0), border, block, grid=grid, scored=block == 16)


@KernelTask.of(
    row_sums_kernel,
    "Start at `(tl.program_id(0) * BLOCK_M, 0)`, and loop over `range(0, N, BLOCK_N)`.",
    "`ll.advance` returns a new block pointer, and leaves the old one where it was.",
    "Padding is added in with the rest, so it must be zero. `tl.sum(total, axis=1)` ends the "
    "job, and a block pointer can have a single axis.",
    rules=_X_IN_TILES,
    real=lambda _: Trial(empty(_M), empty(_M, _N), _M, _N, 4, 128, grid=_M // 4),
)
def row_sums(rng: Rng) -> Trials:
    def trial(rows: int, columns: int, *blocks: int, scored: bool = False) -> Trial:
        x, grid = rng.values(rows, columns), triton.cdiv(rows, blocks[0])
        return Trial(Output(x.sum(1)), x, rows, columns, *blocks, grid=grid, scored=scored)

    for shape in [(1, 1, 1, 2), (2, 0, 2, 2), (2, 4, 2, 2), (3, 5, 2, 4), (9, 21, 4, 8)]:
        yield trial(*shape)
    yield trial(2, rng.long(150), 2, 64)
    yield trial(12, 256, 4, 128, scored=True)


@KernelTask.of(
    plus_transpose_kernel,
    "Describe `b.T` instead of `b`. Then all three windows have the same shape and offsets.",
    "`b` is `(N, M)` with strides `(M, 1)`. Transposing swaps both.",
    "Changing `order` alone changes nothing: only the strides say where an element is.",
    rules=[shared_out(1)],
    real=lambda _: Trial(*(empty(_M, _N) for _ in range(3)), _M, _N, 16, 32, grid=(256, 128)),
)
def plus_transpose(rng: Rng) -> Trials:
    small = [(1, 1, 1, 1), (0, 2, 2, 2), (2, 2, 2, 2), (3, 5, 2, 4), (13, 6, 4, 2)]
    for rows, columns, *blocks in *small, (32, 64, 16, 32):
        a, b = rng.values(rows, columns), 10 * rng.values(columns, rows)
        grid = triton.cdiv(rows, blocks[0]), triton.cdiv(columns, blocks[1])
        yield Trial(Output(a + b.T), a, b, rows, columns, *blocks, grid=grid, scored=rows == 32)


@KernelTask.of(
    ported_kernel,
    "`tl.make_tensor_descriptor(base, shape, strides, block_shape)` takes no offsets or order.",
    "There is nothing to advance. Pass the position to each load: `x.load([m, n])`.",
    "A descriptor always checks every axis, and pads with zeros.",
    rules=[reached_through(1, "tensor descriptor"), shared_out(1)],
    real=lambda _: Trial(empty(2**15), empty(512, 2**15), 512, 2**15, 16, 32, grid=1024),
)
def ported(rng: Rng) -> Trials:
    def trial(rows: int, columns: int, *blocks: int, scored: bool = False) -> Trial:
        x, grid = rng.values(rows, columns), triton.cdiv(columns, blocks[1])
        return Trial(Output(x.sum(0)), x, rows, columns, *blocks, grid=grid, scored=scored)

    for shape in [(2, 4, 2, 4), (1, 4, 2, 4), (3, 4, 2, 4), (5, 12, 4, 8), (21, 20, 8, 8)]:
        yield trial(*shape)
    yield trial(rng.long(150), 4, 32, 4)
    yield trial(32, 96, 16, 32, scored=True)


def _is_contiguous(attempt: Attempt) -> str | None:
    if not (result := attempt.trace.result).is_contiguous():
        return (
            f"the result has strides {result.stride()}, so it is not contiguous. A view such as .T "
            "moves nothing: your kernel must store each element in its new place."
        )
    return None


@LauncherTask.of(
    turned_answer,
    "Make `out` with `x.new_empty(columns, rows)`, and pass both of the strides of `x`.",
    "`x[i, j]` goes to `out[j, i]`, which is `j * rows + i` elements from the start of `out`.",
    "Give the tile some length both ways, such as 64 × 64, and round the grid up on both axes.",
    "An index times either stride can pass 2³¹. Convert both with `.to(tl.int64)`.",
    helpers=[turn_tiles],
    rules=[_is_contiguous],
    real=lambda _: Trial(empty(_M, _N)),
)
def turned(rng: Rng) -> Trials:
    small = rng.values(1, 1), rng.values(2, 0), rng.values(2, 3)
    strided = with_gaps(rng.values(3, 4)), rng.values(3, 2).T
    long = rng.values(3, 300), rng.values(300, 3), _far_apart(rng), _far_apart(rng).T
    for x in *small, *strided, *long, rng.values(128, 128):
        yield Trial(x, result=x.T.contiguous())
    for x in rng.values(3, LONG), rng.values(LONG, 3):
        yield Trial(x, result=x.T.contiguous(), long=True)


def _one_tile(kernel: Any, side: int, **config: int) -> None:
    kernel[1, 1](torch.zeros(side, side), torch.ones(side, side), side, side, **config)


@Prediction.of(
    "A warp has 32 threads, and the tile is shared out evenly among all of the program's.",
    "The tile has 65,536 floats, and the program has 4 × 32 threads.",
    figure=figures.held_by_a_thread,
    saying="Each thread holds {} floats.",
    why="That is 256 × 256 over 128 threads, and twice as many as a thread has registers.",
    picture=figures.registers,
)
def floats_per_thread() -> None:
    _one_tile(steps.block_of_pointers, 256, BLOCK_M=256, BLOCK_N=256)


@Prediction.of(
    "The tile is row 0 of the source. Where in the destination do its 16 floats belong?",
    "The destination's rows are 64 bytes apart, and a sector is 32 bytes.",
    figure=lambda launch: launch.profile().store_sectors,
    saying="The store touches {} sectors.",
    why="A row of the source is a column of the destination, so each float lands in another row, "
    "and in a sector of its own.",
    picture=lambda launch: warp_by_warp(launch, "dst_ptr"),
)
def flat_tile_sectors() -> None:
    _one_tile(steps.transposed_tiles, 16, BLOCK_M=1, BLOCK_N=16, num_warps=1)


progress = Progress(
    {
        "Predict a thread's share": floats_per_thread,
        "Crop, with a block of pointers": crop_by_pointers,
        "Crop, with a block pointer": crop_by_window,
        "Predict the sectors": flat_tile_sectors,
        "Port it": port_matvec,
        "Walk along the rows": row_sums,
        "Port it to a descriptor": ported,
        "A border of zeros": bordered,
        "Add a transpose": plus_transpose,
        "A whole transpose": turned,
    }
)
