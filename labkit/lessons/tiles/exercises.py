"""Chapter 3's exercises, with their answers."""

from collections.abc import Iterator

import torch.nn.functional as F
import triton
import triton.language as tl

import labkit.language as ll
from labkit.lessons.exercise import Dice, Exercise, Trial, poisoned, with_gaps
from labkit.lessons.exercise.rules import every, loaded_through, shared_out

_X_IN_TILES = every(loaded_through(1, "block pointer", "tensor descriptor"), shared_out(1))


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


def _bordered_trials(dice: Dice) -> Iterator[Trial]:
    for rows, columns, border, block in [
        (1, 1, 0, 2),
        (0, 1, 1, 2),
        (2, 2, 1, 4),
        (3, 5, 1, 4),
        (7, 4, 3, 2),
        (28, 28, 2, 16),
    ]:
        x = with_gaps(dice.values(rows, columns))
        expected = F.pad(x, (border,) * 4)
        grid = tuple(triton.cdiv(side, block) for side in expected.shape)
        arguments = poisoned(*expected.shape), x, rows, columns, x.stride(0), border, block
        yield Trial(grid, arguments, {0: expected}, scored=block == 16)


bordered = Exercise(
    bordered_kernel,
    _bordered_trials,
    [
        "Make two block pointers, with different shapes and strides. `out` has `N + 2 * border` "
        "columns.",
        "The tile of `out` at `(m, n)` shows `x` from `(m - border, n - border)`, which may be "
        "negative.",
        'Check both axes on both sides, and ask for the zeros: `padding_option="zero"`.',
    ],
    _X_IN_TILES,
)


def _row_sums_trials(dice: Dice) -> Iterator[Trial]:
    def trial(rows: int, columns: int, *blocks: int) -> Trial:
        x, grid = dice.values(rows, columns), (triton.cdiv(rows, blocks[0]),)
        arguments = poisoned(rows), x, rows, columns, *blocks
        return Trial(grid, arguments, {0: x.sum(1)}, scored=blocks == (4, 128))

    for shape in [(1, 1, 1, 2), (2, 0, 2, 2), (2, 4, 2, 2), (3, 5, 2, 4), (9, 21, 4, 8)]:
        yield trial(*shape)
    yield trial(2, dice.long(150), 2, 64)
    yield trial(12, 256, 4, 128)


row_sums = Exercise(
    row_sums_kernel,
    _row_sums_trials,
    [
        "Start at `(tl.program_id(0) * BLOCK_M, 0)`, and loop over `range(0, N, BLOCK_N)`.",
        "`ll.advance` returns a new block pointer, and leaves the old one where it was.",
        "Padding is added in with the rest, so it must be zero. `tl.sum(total, axis=1)` ends the "
        "job, and a block pointer can have a single axis.",
    ],
    _X_IN_TILES,
)


def _plus_transpose_trials(dice: Dice) -> Iterator[Trial]:
    for rows, columns, *blocks in [
        (1, 1, 1, 1),
        (0, 2, 2, 2),
        (2, 2, 2, 2),
        (3, 5, 2, 4),
        (13, 6, 4, 2),
        (32, 64, 16, 32),
    ]:
        a, b = dice.values(rows, columns), 10 * dice.values(columns, rows)
        grid = triton.cdiv(rows, blocks[0]), triton.cdiv(columns, blocks[1])
        arguments = poisoned(rows, columns), a, b, rows, columns, *blocks
        yield Trial(grid, arguments, {0: a + b.T}, scored=rows == 32)


plus_transpose = Exercise(
    plus_transpose_kernel,
    _plus_transpose_trials,
    [
        "Describe `b.T` instead of `b`. Then all three windows have the same shape and offsets.",
        "`b` is `(N, M)` with strides `(M, 1)`. Transposing swaps both.",
        "Changing `order` alone changes nothing: only the strides say where an element is.",
    ],
    shared_out(1),
)


def _ported_trials(dice: Dice) -> Iterator[Trial]:
    def trial(rows: int, columns: int, *blocks: int) -> Trial:
        x, grid = dice.values(rows, columns), (triton.cdiv(columns, blocks[1]),)
        arguments = poisoned(columns), x, rows, columns, *blocks
        return Trial(grid, arguments, {0: x.sum(0)}, scored=blocks == (16, 32))

    for shape in [(2, 4, 2, 4), (1, 4, 2, 4), (3, 4, 2, 4), (5, 12, 4, 8), (21, 20, 8, 8)]:
        yield trial(*shape)
    yield trial(dice.long(150), 4, 32, 4)
    yield trial(32, 96, 16, 32)


ported = Exercise(
    ported_kernel,
    _ported_trials,
    [
        "`tl.make_tensor_descriptor(base, shape, strides, block_shape)` takes no offsets or order.",
        "There is nothing to advance. Pass the position to each load: `x.load([m, n])`.",
        "A descriptor always checks every axis, and pads with zeros.",
    ],
    every(loaded_through(1, "tensor descriptor"), shared_out(1)),
)
