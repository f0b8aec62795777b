"""The opening chapter's exercises, with their answers."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from labkit.lessons.exercise import Dice, Exercise, Trial, poisoned, with_gaps

_VECTORS = [(1, 4), (4, 4), (5, 4), (16, 8), (23, 8), (100, 32)]  # (n, BLOCK)


@triton.jit
def scale_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, a: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, a * tl.load(x_ptr + i, mask=i < n), mask=i < n)


def _scale_trials(dice: Dice) -> Iterator[Trial]:
    for n, block in _VECTORS:
        x, a = dice.values(n), dice.values().item() + 0.5
        yield Trial((triton.cdiv(n, block),), (x, poisoned(n), a, n, block), {1: a * x})


scale = Exercise(
    scale_kernel,
    _scale_trials,
    [
        "This program's indices are `tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)`.",
        "`n` need not be a multiple of `BLOCK`. Both the load and the store need `mask=i < n`.",
    ],
)


@triton.jit
def reverse_kernel(x_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + (n - 1 - i), mask=i < n), mask=i < n)


def _reverse_trials(dice: Dice) -> Iterator[Trial]:
    for n, block in _VECTORS:
        x = dice.values(n)
        yield Trial((triton.cdiv(n, block),), (x, poisoned(n), n, block), {1: x.flip(0)})


reverse = Exercise(
    reverse_kernel,
    _reverse_trials,
    [
        "A block of pointers may point anywhere, in any order. Which input does `out[i]` need?",
        "Load from `x_ptr + (n - 1 - i)`. The lanes with `i >= n` point before the tensor's start.",
    ],
)


@triton.jit
def row_max_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, columns: tl.tensor, row_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    top = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * row_stride + c, mask=c < columns, other=float("-inf"))
        top = tl.maximum(top, x)
    tl.store(out_ptr + row, tl.max(top))


def _row_max_trials(dice: Dice) -> Iterator[Trial]:
    for rows, columns, block in [(1, 1, 4), (2, 3, 4), (3, 4, 4), (3, 7, 4), (5, 37, 8)]:
        x = dice.values(rows, columns)
        x[0] = -x[0].abs()  # a row in which a masked lane's 0 would win
        x[-1, -1] += 20 * (rows > 1)  # and one whose largest value comes last
        if rows > 3:
            x[1] = torch.finfo().min  # and one that no large negative constant can stand in for
        x = with_gaps(x)
        yield Trial((rows,), (x, poisoned(rows), columns, x.stride(0), block), {1: x.amax(1)})


row_max = Exercise(
    row_max_kernel,
    _row_max_trials,
    [
        "Row `r` starts at `x_ptr + r * row_stride`, and `row_stride` is not `columns`.",
        "A row can be longer than `BLOCK`: loop with `for start in range(0, columns, BLOCK)`.",
        'Keep a running maximum, from `tl.full([BLOCK], float("-inf"), tl.float32)`. A masked lane '
        'must not win it, so load with `other=float("-inf")`.',
    ],
)


@triton.jit
def add_up_kernel(
    x_ptr: tl.tensor, total_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total_ptr, tl.sum(tl.load(x_ptr + i, mask=i < n, other=0)))


def _add_up_trials(dice: Dice) -> Iterator[Trial]:
    for n, block in _VECTORS:
        x, start = dice.values(n), dice.values(1)
        expected = start + torch.sum(x)
        yield Trial((triton.cdiv(n, block),), (x, start, n, block), {1: expected})


add_up = Exercise(
    add_up_kernel,
    _add_up_trials,
    [
        "Computing `part` is fine. The race is in the last two lines: others can get between them.",
        "Replace both of those lines with one call, and do not load the total at all.",
    ],
)
