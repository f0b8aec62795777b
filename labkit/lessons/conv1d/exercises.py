"""Chapter 1's exercises, with their answers."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import labkit.language as ll
from labkit import reference
from labkit.lessons.exercise import Dice, Exercise, Trial, loaded_at_most, poisoned
from labkit.lessons.exercise.rules import accesses_to, every, shared_out
from labkit.sim import Launch

_SCORED = 6, 384, 128


def _shapes(dice: Dice) -> Iterator[tuple[int, int, int]]:
    """T, N and BLOCK_N."""
    yield from [(1, 1, 4), (0, 3, 4), (3, 4, 4), (3, 5, 4), (11, 19, 8)]
    yield dice.long(40), 2, 4
    yield _SCORED


def _loaded_once(launch: Launch, trial: Trial) -> str | None:
    size = trial.arguments[0].numel()
    return loaded_at_most(launch, 0, size, f"{size} would do: load each element once, and keep it")


_each_input_once = every(_loaded_once, shared_out(0))


@triton.jit
def difference_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # The ring is one row long. It stays in registers from trip to trip, so nothing is reloaded.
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
    # A tile cannot be indexed. Zero every other row, and the sum down each column is row r.
    row = tl.sum(tl.where(t == r, tile, 0), axis=0)
    tl.store(y_ptr + t * N + n, tile - row[None, :], mask=mask)


@triton.jit
def moving_max_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # A tuple of K rows. It starts as -inf, which no input can lose to.
    ring = (tl.full([BLOCK_N], float("-inf"), tl.float32),) * K
    for t in range(T):
        ring = ll.ring_push(ring, tl.load(x_ptr + t * N + n, mask=n < N))
        top = ring[0]
        for j in tl.static_range(1, K):  # unrolled, since a tuple's index must be a constant
            top = tl.maximum(top, ring[j])
        tl.store(y_ptr + t * N + n, top, mask=n < N)


@triton.jit
def dilated_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, D: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    HALO: tl.constexpr = (K - 1) * D  # how far back the oldest tap reaches
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_T
    taps = ll.load_rows(w_ptr, 1, 0, K, K)
    halo = ll.load_rows(x_ptr + n, N, start - HALO, T, HALO, mask=n < N)
    ring = ll.ring_zeros(1, BLOCK_N, tl.float32) + halo
    for t in range(start, tl.minimum(start + BLOCK_T, T)):
        ring = ll.ring_push(ring, tl.load(x_ptr + t * N + n, mask=n < N))
        # The ring holds every one of the last HALO + 1 rows, and each D-th meets a tap.
        tl.store(y_ptr + t * N + n, ll.ring_dot(ring[::D], taps), mask=n < N)


def _difference_trials(dice: Dice) -> Iterator[Trial]:
    for shape in _shapes(dice):
        steps, channels, block = shape
        x = dice.values(steps, channels)
        arguments = x, poisoned(steps, channels), steps, channels, block
        expected = x.diff(dim=0, prepend=torch.zeros(1, channels))
        grid = (triton.cdiv(channels, block),)
        yield Trial(grid, arguments, {1: expected}, scored=shape == _SCORED)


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
    for shape in [(1, 1, 4), (2, 2, 4), (3, 4, 4), (3, 5, 4), (11, 19, 8), (70, 3, 2), _SCORED]:
        steps, channels, block = shape
        x, r = dice.values(steps, channels), steps - 1 if steps % 2 else int(dice.below(steps))
        blocks = max(triton.next_power_of_2(steps), 2), block
        arguments = x, poisoned(steps, channels), r, steps, channels, *blocks
        grid = (triton.cdiv(channels, block),)
        yield Trial(grid, arguments, {1: x - x[r]}, scored=shape == _SCORED)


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
    for shape, width in zip(_shapes(dice), (1, 2, 3, 2, 5, 18, 3), strict=True):
        steps, channels, block = shape
        x = dice.values(steps, channels)
        x[:1, 0] = -x[:1, 0].abs()  # so that a history of zeros would win
        if width > 3:
            x[0, 1] = torch.finfo().min  # and so would any finite one
            x[1, 0] = 10  # which must hold for the whole width, and no longer
        expected = F.pad(x, (0, 0, width, 0), value=-torch.inf).unfold(0, width, 1).amax(-1)[1:]
        arguments = x, poisoned(steps, channels), steps, channels, width, block
        grid = (triton.cdiv(channels, block),)
        yield Trial(grid, arguments, {1: expected}, scored=shape == _SCORED)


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
    for steps, channels, block, width, gap, span in [
        (1, 1, 4, 1, 1, 2),
        (0, 3, 4, 2, 1, 2),
        (3, 4, 4, 2, 2, 4),
        (3, 5, 4, 2, 1, 2),
        (11, 9, 8, 3, 3, 4),
        (35, 2, 2, 5, 4, 16),
        (8, 256, 128, 3, 1, 4),
    ]:
        x, w = dice.values(steps, channels), dice.values(width)
        spread = torch.zeros((width - 1) * gap + 1)
        spread[::gap] = w
        arguments = x, w, poisoned(steps, channels), steps, channels, width, gap, span, block
        grid = triton.cdiv(channels, block), triton.cdiv(steps, span)
        expected = reference.causal_conv1d(x, spread) if steps else x
        yield Trial(grid, arguments, {2: expected}, scored=block == 128)


def _block_and_halo_once(launch: Launch, trial: Trial) -> str | None:
    *_, steps, channels, width, gap, span, _ = trial.arguments
    history = sum(min(start, (width - 1) * gap + 1) for start in range(0, steps, span))
    allowed = (steps + history) * channels
    return loaded_at_most(
        launch, 0, allowed, f"each time block and its halo make at most {allowed}"
    )


def _own_time_block(launch: Launch, trial: Trial) -> str | None:
    *_, channels, _, _, span, _ = trial.arguments
    name, accesses = accesses_to(launch, 2)
    for access in accesses:
        if (access.offsets // channels // span != access.program // trial.grid[0]).any():
            who = launch.program_id(access.program)
            return f"program {who} writes {name} outside its own block of time.\n{access.site}"
    return None


dilated = Exercise(
    dilated_kernel,
    _dilated_trials,
    [
        "Start from `halo_ring`. How far back does the oldest tap reach? That is the halo.",
        "The halo is `(K - 1) * D` rows and the ring one more. Name it with "
        "`HALO: tl.constexpr = ...`, or it becomes a run-time value.",
        "A tuple can be sliced with a step: `ring[::D]` has the `K` rows that meet a tap.",
    ],
    every(_block_and_halo_once, _own_time_block, shared_out(0)),
)
