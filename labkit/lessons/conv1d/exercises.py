"""Chapter 1's exercises, with their answers."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import labkit.language as ll
from labkit import reference
from labkit.lessons.exercise import Dice, Exercise, Trial, loaded_at_most, poisoned
from labkit.sim import Launch

_SHAPES = [(1, 2, 4), (3, 4, 4), (3, 5, 4), (8, 16, 4), (11, 19, 8)]  # (T, N, BLOCK_N)


def _each_input_once(launch: Launch, trial: Trial) -> str | None:
    size = trial.arguments[0].numel()
    return loaded_at_most(launch, 0, size, f"{size} would do: load each element once, and keep it")


@triton.jit
def difference_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    previous = tl.zeros([BLOCK_N], tl.float32)
    for t in range(T):
        row = tl.load(x_ptr + t * N + n, mask=n < N)
        tl.store(y_ptr + t * N + n, row - previous, mask=n < N)
        previous = row


@triton.jit
def subtract_row_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, r: tl.tensor, T: tl.tensor, N: tl.tensor,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    t = tl.arange(0, BLOCK_T)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (t < T) & (n < N)
    tile = tl.load(x_ptr + t * N + n, mask=mask)
    row = tl.sum(tl.where(t == r, tile, 0), axis=0)
    tl.store(y_ptr + t * N + n, tile - row[None, :], mask=mask)


@triton.jit
def moving_max_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    ring = (tl.full([BLOCK_N], float("-inf"), tl.float32),) * K
    for t in range(T):
        ring = ll.ring_push(ring, tl.load(x_ptr + t * N + n, mask=n < N))
        top = ring[0]
        for j in tl.static_range(1, K):
            top = tl.maximum(top, ring[j])
        tl.store(y_ptr + t * N + n, top, mask=n < N)


@triton.jit
def dilated_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, D: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    HALO: tl.constexpr = (K - 1) * D
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_T
    taps = ll.load_rows(w_ptr, 1, 0, K, K)
    halo = ll.load_rows(x_ptr + n, N, start - HALO, T, HALO, mask=n < N)
    ring = ll.ring_zeros(1, BLOCK_N, tl.float32) + halo
    for t in range(start, tl.minimum(start + BLOCK_T, T)):
        ring = ll.ring_push(ring, tl.load(x_ptr + t * N + n, mask=n < N))
        tl.store(y_ptr + t * N + n, ll.ring_dot(ring[::D], taps), mask=n < N)


def _difference_trials(dice: Dice) -> Iterator[Trial]:
    for steps, channels, block in _SHAPES:
        x = dice.values(steps, channels)
        arguments = x, poisoned(steps, channels), steps, channels, block
        expected = x.diff(dim=0, prepend=torch.zeros(1, channels))
        yield Trial((triton.cdiv(channels, block),), arguments, {1: expected})


difference = Exercise(
    difference_kernel,
    _difference_trials,
    [
        "Keep the last row in a variable. At first it is `tl.zeros([BLOCK_N], tl.float32)`.",
        "In the loop: load `row`, store `row - previous`, and set `previous = row`. Mask both.",
    ],
    _each_input_once,
)


def _subtract_row_trials(dice: Dice) -> Iterator[Trial]:
    for steps, channels, block in _SHAPES:
        x, r = dice.values(steps, channels), int(dice.below(steps))
        blocks = max(triton.next_power_of_2(steps), 2), block
        arguments = x, poisoned(steps, channels), r, steps, channels, *blocks
        yield Trial((triton.cdiv(channels, block),), arguments, {1: x - x[r]})


subtract_row = Exercise(
    subtract_row_kernel,
    _subtract_row_trials,
    [
        "Load one `(BLOCK_T, BLOCK_N)` tile, masked on both axes. `tile[r]` does not compile.",
        "Zero every row but `r` with `tl.where(t == r, tile, 0)`, then sum over the rows.",
    ],
    _each_input_once,
)


def _moving_max_trials(dice: Dice) -> Iterator[Trial]:
    for (steps, channels, block), width in zip(_SHAPES, (1, 2, 3, 2, 5), strict=True):
        x = dice.values(steps, channels)
        x[0, 0] = -x[0, 0].abs()  # so that a history of zeros would win
        if width > 3:
            x[0, 1] = torch.finfo().min  # and so would any finite one
        expected = F.pad(x, (0, 0, width - 1, 0), value=-torch.inf).unfold(0, width, 1).amax(-1)
        arguments = x, poisoned(steps, channels), steps, channels, width, block
        yield Trial((triton.cdiv(channels, block),), arguments, {1: expected})


moving_max = Exercise(
    moving_max_kernel,
    _moving_max_trials,
    [
        "Start from `register_ring`. In place of `ring_dot`, loop over `ring[j]` with "
        "`tl.static_range`, which makes `j` a constant, and combine the rows with `tl.maximum`.",
        "A ring of zeros is wrong when the first inputs are negative. Start from "
        '`(tl.full([BLOCK_N], float("-inf"), tl.float32),) * K`.',
    ],
    _each_input_once,
)


def _dilated_trials(dice: Dice) -> Iterator[Trial]:
    for (steps, channels, block), width, gap, span in zip(
        _SHAPES, (2, 2, 2, 3, 3), (1, 2, 1, 2, 3), (2, 4, 2, 4, 4), strict=True
    ):
        x, w = dice.values(steps, channels), dice.values(width)
        spread = torch.zeros((width - 1) * gap + 1)
        spread[::gap] = w
        arguments = x, w, poisoned(steps, channels), steps, channels, width, gap, span, block
        grid = triton.cdiv(channels, block), triton.cdiv(steps, span)
        yield Trial(grid, arguments, {2: reference.causal_conv1d(x, spread)})


def _block_and_halo_once(launch: Launch, trial: Trial) -> str | None:
    *_, steps, channels, width, gap, span, _ = trial.arguments
    history = sum(min(start, (width - 1) * gap + 1) for start in range(0, steps, span))
    allowed = (steps + history) * channels
    return loaded_at_most(
        launch, 0, allowed, f"each time block and its halo make at most {allowed}"
    )


dilated = Exercise(
    dilated_kernel,
    _dilated_trials,
    [
        "Start from `halo_ring`. How far back does the oldest tap reach? That is the halo.",
        "The halo is `(K - 1) * D` rows and the ring one more. Name it with "
        "`HALO: tl.constexpr = ...`, or it becomes a run-time value.",
        "A tuple can be sliced with a step: `ring[::D]` has the `K` rows that meet a tap.",
    ],
    _block_and_halo_once,
)
