"""Chapter 4's exercises, with their answers."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.lessons.exercise import Dice, Exercise, Trial, poisoned
from labkit.sim import Launch


@triton.jit
def histogram_kernel(
    counts_ptr: tl.tensor, x_ptr: tl.tensor, n: tl.tensor, bins: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
    inside = (i < n) & (x >= 0) & (x < bins)
    tl.atomic_add(counts_ptr + x, 1, mask=inside, sem="relaxed")


@triton.jit
def on_chip_kernel(
    sums_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    bins = ll.shared_bins(BINS, tl.float32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        bins.add(tl.load(index_ptr + i, mask=i < n), tl.load(values_ptr + i, mask=i < n), i < n)
    b = tl.arange(0, triton.next_power_of_2(BINS))
    tl.atomic_add(sums_ptr + b, bins.read(), mask=b < BINS, sem="relaxed")


@triton.jit
def positives_kernel(
    out_ptr: tl.tensor, count_ptr: tl.tensor, x_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n, other=0)
    keep = (x > 0).to(tl.int32)
    first = tl.atomic_add(count_ptr, tl.sum(keep), sem="relaxed")
    tl.store(out_ptr + first + tl.cumsum(keep) - 1, x, mask=x > 0)


@triton.jit
def runs_kernel(
    sums_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.arange(0, BLOCK)
    i = tl.program_id(0) * BLOCK + lane
    index = tl.load(index_ptr + i, mask=i < n, other=-1)
    following = tl.load(index_ptr + i + 1, mask=(i + 1 < n) & (lane < BLOCK - 1), other=-1)
    so_far = tl.cumsum(tl.load(values_ptr + i, mask=i < n, other=0))
    ends = index != following
    tl.atomic_add(sums_ptr + index, so_far, mask=ends, sem="relaxed")
    tl.atomic_add(sums_ptr + following, -so_far, mask=ends & (following >= 0), sem="relaxed")


def _atomics_at_most(launch: Launch, most: int, why: str) -> str | None:
    made = launch.counts().atomics
    return f"the kernel makes {made} global atomics, and {why}." if made > most else None


def _histogram_trials(dice: Dice) -> Iterator[Trial]:
    for n, bins, block in [(4, 2, 4), (3, 3, 4), (9, 3, 4), (50, 5, 16)]:
        x, counts = dice.below(bins, n), dice.below(9, bins)
        if n > 4:
            x[1::7], x[2::9] = -1, bins
        expected = counts + torch.bincount(x[(x >= 0) & (x < bins)], minlength=bins).int()
        yield Trial((triton.cdiv(n, block),), (counts, x, n, bins, block), {0: expected})


histogram = Exercise(
    histogram_kernel,
    _histogram_trials,
    [
        "The values are the indices: `tl.atomic_add(counts_ptr + x, 1, mask=...)`.",
        "A masked load still gives its lanes *some* value, so the atomic needs `i < n` too.",
        "The whole mask is `(i < n) & (x >= 0) & (x < bins)`.",
    ],
)


def _on_chip_trials(dice: Dice) -> Iterator[Trial]:
    for n, bins, block, programs in [(4, 2, 4, 1), (7, 2, 4, 1), (19, 3, 4, 2), (99, 6, 8, 3)]:
        index, values, sums = dice.below(bins, n), dice.values(n), dice.values(bins)
        expected = sums.index_add(0, index, values)
        yield Trial((programs,), (sums, index, values, n, bins, block), {0: expected})


def _one_flush(launch: Launch, trial: Trial) -> str | None:
    most = trial.grid[0] * trial.arguments[4]
    return _atomics_at_most(launch, most, f"one for each bin of each program would be {most}")


on_chip = Exercise(
    on_chip_kernel,
    _on_chip_trials,
    [
        "There are fewer programs than blocks. Loop from `tl.program_id(0) * BLOCK` to `n`, in "
        "steps of `tl.num_programs(0) * BLOCK`.",
        "Make the bins before the loop, and read them once, after it.",
        "`bins.read()` has `triton.next_power_of_2(BINS)` lanes. Mask the spare ones off.",
    ],
    rule=_one_flush,
)


def _positives_trials(dice: Dice) -> Iterator[Trial]:
    for n, block in [(2, 2), (3, 4), (8, 4), (45, 8)]:
        x = dice.values(n)
        x[0], x[2::5] = x[0].abs(), 0
        kept, count = x[x > 0], torch.zeros(1, dtype=torch.int32)
        arguments = poisoned(len(kept)), count, x, n, block
        expected = {0: kept, 1: count + len(kept)}
        yield Trial((triton.cdiv(n, block),), arguments, expected, any_order=True)


positives = Exercise(
    positives_kernel,
    _positives_trials,
    [
        "`tl.atomic_add` returns what the cell held before. Add your block's count to `count_ptr`, "
        "and the value returned is where your part of `out` starts.",
        "Within the block, `tl.cumsum` of the 0s and 1s of `x > 0` numbers the kept lanes from 1.",
    ],
    rule=lambda launch, trial: _atomics_at_most(launch, trial.grid[0], "one a program is enough"),
)


def _runs_trials(dice: Dice) -> Iterator[Trial]:
    for n, bins, block in [(4, 1, 4), (7, 2, 8), (16, 3, 8), (150, 5, 32)]:
        index, values, sums = dice.below(bins, n).sort().values, dice.values(n), dice.values(bins)
        expected = sums.index_add(0, index, values)
        yield Trial((triton.cdiv(n, block),), (sums, index, values, n, block), {0: expected})


def _two_per_run(launch: Launch, trial: Trial) -> str | None:
    if any(access._buffer.on_chip for access in launch.accesses):
        return "the kernel uses shared bins, and here there may be too many bins for them."
    blocks = trial.arguments[1].split(trial.arguments[4])
    most = 2 * sum(len(block.unique()) for block in blocks)
    return _atomics_at_most(launch, most, f"two for each run of each block would be {most}")


runs = Exercise(
    runs_kernel,
    _runs_trials,
    [
        "A lane ends a run if the next index differs, or if it is the block's last. Load the "
        "indices a second time, one further on.",
        "With `so_far = tl.cumsum(values)`, a run's sum is `so_far` at its end, less `so_far` at "
        "the end of the run before.",
        "So a lane that ends a run adds `so_far` to its own bin, and subtracts it from the next "
        "run's. (That loses digits if the runs differ hugely in size. `tl.associative_scan` can "
        "restart the sum at each run instead.)",
    ],
    rule=_two_per_run,
)
