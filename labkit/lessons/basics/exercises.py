"""The opening chapter's exercises, with their answers."""

import torch
import triton
import triton.language as tl
from torch import empty

from labkit.lessons.basics import figures
from labkit.lessons.basics.steps import add_relu
from labkit.tasks import KernelTask, LauncherTask, Prediction, Progress
from labkit.tasks.trials import LONG, Output, Rng, Trial, Trials, with_gaps
from labkit.ui.request import request

_VECTORS = [(1, 4), (0, 4), (4, 4), (5, 4), (23, 8), (300, 128), (1536, 512)]  # (n, BLOCK)
_N, _SIDE = 2**24, 4096  # real sizes, of a vector and of a matrix


@triton.jit
def index_squares_kernel(out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # `i` is both where to store and what to square. The mask switches off lanes past the end.
    tl.store(out_ptr + i, i * i, mask=i < n)


@KernelTask.of(
    index_squares_kernel,
    "Nothing needs loading. The line is `tl.store(pointers, values, mask=...)`.",
    "The pointers are `out_ptr + i`, and the values `i * i`. Which lanes lie inside `out`?",
    real=lambda _: Trial(empty(40_960), 40_960, 512, grid=80),
)
def index_squares(_: Rng) -> Trials:
    for n, block in _VECTORS:
        yield Trial(Output(torch.arange(n).float() ** 2), n, block, grid=triton.cdiv(n, block))


@triton.jit
def scale_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, a: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # This program's block starts where the blocks of all those before it end.
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # The last block may reach past the end, so both the load and the store are masked.
    tl.store(out_ptr + i, a * tl.load(x_ptr + i, mask=i < n), mask=i < n)


@KernelTask.of(
    scale_kernel,
    "This program's indices are `tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)`.",
    "`n` need not be a multiple of `BLOCK`. Both the load and the store need `mask=i < n`.",
    real=lambda _: Trial(empty(_N), empty(_N), 2.5, _N, 512, grid=_N // 512),
)
def scale(rng: Rng) -> Trials:
    for n, block in _VECTORS:
        x, a = rng.values(n), rng.values().item() + 0.5
        yield Trial(x, Output(a * x), a, n, block, grid=triton.cdiv(n, block))


@triton.jit
def reverse_kernel(x_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # Lanes with i >= n would read from before the start of x, so the same mask serves both.
    tl.store(out_ptr + i, tl.load(x_ptr + (n - 1 - i), mask=i < n), mask=i < n)


@KernelTask.of(
    reverse_kernel,
    "A block of pointers may point anywhere, in any order. Which input does `out[i]` need?",
    "Load from `x_ptr + (n - 1 - i)`. The lanes with `i >= n` point before the tensor's start.",
    real=lambda _: Trial(empty(_N), empty(_N), _N, 512, grid=_N // 512),
)
def reverse(rng: Rng) -> Trials:
    for n, block in _VECTORS:
        x = rng.values(n)
        yield Trial(x, Output(x.flip(0)), n, block, grid=triton.cdiv(n, block))


@triton.jit
def row_max_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, columns: tl.tensor, row_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    # Each lane keeps the largest that it has seen. Only -inf can never win by mistake.
    top = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * row_stride + c, mask=c < columns, other=float("-inf"))
        top = tl.maximum(top, x)
    tl.store(out_ptr + row, tl.max(top))  # the lanes meet once, at the end


@KernelTask.of(
    row_max_kernel,
    "Row `r` starts at `x_ptr + r * row_stride`, and `row_stride` is not `columns`.",
    "A row can be longer than `BLOCK`: loop with `for start in range(0, columns, BLOCK)`.",
    'Keep a running maximum, from `tl.full([BLOCK], float("-inf"), tl.float32)`. A masked lane '
    'must not win it, so load with `other=float("-inf")`.',
    real=lambda _: Trial(empty(_SIDE, _SIDE), empty(_SIDE), _SIDE, _SIDE, 512, grid=_SIDE),
)
def row_max(rng: Rng) -> Trials:
    def trial(rows: int, columns: int, block: int) -> Trial:
        x = rng.values(rows, columns)
        x[0] = -x[0].abs()  # a row in which a masked lane's 0 would win
        x[-1, -1] += 20 * (rows > 1)  # and one whose largest value comes last
        if rows > 3:
            x[1] = torch.finfo().min  # and one that no large negative constant can stand in for
        x = x if block == 512 else with_gaps(x)
        return Trial(x, Output(x.amax(1)), columns, x.stride(0), block, grid=rows)

    for shape in [(1, 1, 4), (2, 3, 4), (3, 4, 4), (3, 7, 4), (5, 37, 8)]:
        yield trial(*shape)
    yield trial(2, rng.long(150), 64)
    yield trial(2, 1024, 512)


@triton.jit
def add_up_kernel(
    x_ptr: tl.tensor, total_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # The block is summed first, so each program makes one atomic, and not one for each lane.
    tl.atomic_add(total_ptr, tl.sum(tl.load(x_ptr + i, mask=i < n, other=0)))


@KernelTask.of(
    add_up_kernel,
    "Keep `i` and `part`. The race is between the load of the total and the store to it.",
    "Replace both of those lines with one call, and do not load the total at all.",
    real=lambda _: Trial(empty(_N), empty(1), _N, 512, grid=_N // 512),
)
def add_up(rng: Rng) -> Trials:
    for n, block in _VECTORS:
        x, start = rng.values(n), rng.values(1)
        yield Trial(x, Output(start + x.sum(), start), n, block, grid=triton.cdiv(n, block))


@triton.jit
def double_rows(
    x_ptr: tl.tensor, out_ptr: tl.tensor, columns: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, c = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * row_stride + c * column_stride, mask=c < columns)
    tl.store(out_ptr + row * columns + c, 2 * x, mask=c < columns)


def doubled_answer(x: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    # The kernel takes `out` to be contiguous, and torch.empty_like would copy the strides of x.
    out = x.new_empty(rows, columns)
    # The grid rounds up, so that a last, partial block gets a program too.
    grid = rows, triton.cdiv(columns, 512)
    double_rows[grid](x, out, columns, x.stride(0), x.stride(1), BLOCK=512)
    return out


@LauncherTask.of(
    doubled_answer,
    "Make `out`, launch with `double_rows[grid](...)`, and return `out`. Axis 0 of the grid "
    "has a program for each row, and axis 1 for each block of columns.",
    "`triton.cdiv(columns, BLOCK)` rounds up. `x.stride(0)` and `x.stride(1)` are the strides.",
    "A program has 128 threads, and each can load four floats at once. What BLOCK fills them?",
    helpers=[double_rows],
    lent=[double_rows],
    real=lambda _: Trial(empty(_SIDE, _SIDE)),
)
def doubled(rng: Rng) -> Trials:
    small = rng.values(1, 1), rng.values(2, 0), rng.values(2, 3)
    strided = with_gaps(rng.values(3, 4)), rng.values(3, 2).T
    for x in *small, *strided, rng.values(2, 1024), rng.values(1, 5000):
        yield Trial(x, result=2 * x, scored=x.shape == (2, 1024))
    for x in rng.values(2, LONG), rng.values(LONG, 3):
        yield Trial(x, result=2 * x, long=True)


@triton.jit
def outer_sum_tiles(
    a_ptr: tl.tensor, b_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    r = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    # A column of `a` plus a row of `b` is a tile. Each load needs only its own axis's mask.
    tile = tl.load(a_ptr + r, mask=r < rows) + tl.load(b_ptr + c, mask=c < columns)
    tl.store(out_ptr + r * columns + c, tile, mask=(r < rows) & (c < columns))


def outer_sum_answer(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    rows, columns = len(a), len(b)
    out = a.new_empty(rows, columns)
    # The tile is wide along the axis whose stride is 1, so that its stores fill their sectors.
    grid = triton.cdiv(rows, 16), triton.cdiv(columns, 64)
    outer_sum_tiles[grid](a, b, out, rows, columns, BLOCK_R=16, BLOCK_C=64)
    return out


@LauncherTask.of(
    outer_sum_answer,
    "Start from `clear`, with its column `r` of row numbers and row `c` of column numbers.",
    "Load `a_ptr + r` and `b_ptr + c`, each with its own mask. Their sum broadcasts to a tile.",
    "The launcher makes `out` with `a.new_empty(len(a), len(b))`, whose row stride is "
    "`len(b)`. Each axis of the grid is a `triton.cdiv`, in the order that the kernel uses.",
    helpers=[outer_sum_tiles],
    real=lambda _: Trial(empty(_SIDE), empty(_SIDE)),
)
def outer_sum(rng: Rng) -> Trials:
    shapes = [(1, 1), (0, 0), (2, 3), (3, 2), (131, 3), (2, 1100), (32, 64), (LONG, 2), (2, LONG)]
    for rows, columns in shapes:
        a, b = rng.values(rows), rng.values(columns)
        yield Trial(a, b, result=a[:, None] + b, long=LONG in (rows, columns))


@Prediction.of(
    "A sector is 32 bytes, and memory moves only whole ones. How many floats is that?",
    "Taking every fourth float, how many of the 128 fall in one sector?",
    figure=lambda launch: launch.profile().load_sectors,
    saying="The load asks for {} sectors.",
    why="A sector holds 8 floats, of which only 2 are wanted, so memory moves "
    "four times the bytes.",
    picture=lambda launch: request(launch, "x_ptr"),
)
def sectors() -> None:
    double_rows[1, 1](torch.ones(1, 512), torch.zeros(1, 128), 128, 512, 4, BLOCK=128)


@Prediction.of(
    "The floats are neighbours and `n` is a multiple of 16, so these are vector loads.",
    "A thread takes 16 bytes at once, and a warp has 32 threads. How many floats is that?",
    figure=lambda launch: sum(x.requests for x in launch.profile().lines if x.argument == "x_ptr"),
    saying="Loading x takes {} requests.",
    why="A request is 32 threads of 4 floats each, or 128 floats, so each of the "
    "4 warps makes two.",
    picture=lambda launch: request(launch, "x_ptr"),
)
def requests_for_x() -> None:
    add_relu(torch.ones(1024), torch.ones(1024), BLOCK=1024, num_warps=4)


@Prediction.of(
    "Work out how many programs each limit allows. The smallest number wins.",
    "A program takes 8 of the 64 warps, and 8 × 32 × 24 of the 65,536 registers at most.",
    figure=lambda launch: launch.profile().occupancy.programs_per_sm,
    saying="An SM holds {} programs.",
    why="Its 64 warps run out first: there would be room for more programs, "
    "and for their registers.",
    picture=lambda launch: figures.occupancy(launch.profile().occupancy),
)
def programs_that_fit() -> None:
    add_relu(torch.ones(1024), torch.ones(1024), BLOCK=1024, num_warps=8)


progress = Progress(
    {
        "One line": index_squares,
        "A whole kernel": scale,
        "Predict the sectors": sectors,
        "Predict the requests": requests_for_x,
        "Predict how many fit": programs_that_fit,
        "Mend the race": add_up,
        "Reverse": reverse,
        "A launcher": doubled,
        "The largest of each row": row_max,
        "A kernel and its launcher": outer_sum,
    }
)
