"""Chapter 4's exercises, with their answers."""

from collections import Counter, defaultdict

import torch
import triton
import triton.language as tl
from torch import empty

import labkit.language as ll
from labkit import reference
from labkit.lessons.atomics import figures, inline, steps
from labkit.lessons.atomics.ptx_task import PtxTask
from labkit.tasks import KernelTask, LauncherTask, Prediction, Progress
from labkit.tasks.rules import shared_out
from labkit.tasks.trials import Attempt, Output, Rng, Trial, Trials
from labkit.ui.contention import contention

_MOST_BINS = 8000  # that fit in shared memory
_N = 2**22  # a real size


@triton.jit
def histogram_kernel(
    counts_ptr: tl.tensor, x_ptr: tl.tensor, n: tl.tensor, bins: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
    # A lane that the load left off still holds some value, so `i < n` is needed here too.
    inside = (i < n) & (x >= 0) & (x < bins)
    # Nothing is handed over, so the atomic needs no order.
    tl.atomic_add(counts_ptr + x, 1, mask=inside, sem="relaxed")


@triton.jit
def on_chip_kernel(
    sums_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    bins = ll.shared_bins(BINS, tl.float32)
    # Each program takes many blocks, so that one flush of its bins pays for many values.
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
    # The atomic reserves room for the whole block, and returns where that room starts.
    first = tl.atomic_add(count_ptr, tl.sum(keep), sem="relaxed")
    # Within it, the running count numbers the kept lanes from 1.
    tl.store(out_ptr + first + tl.cumsum(keep) - 1, x, mask=x > 0)


@triton.jit
def add_within_run(
    index: tl.tensor, total: tl.tensor, next_index: tl.tensor, next_total: tl.tensor
) -> tl.tuple:
    return next_index, next_total + tl.where(index == next_index, total, 0)


@triton.jit
def runs_kernel(
    sums_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.arange(0, BLOCK)
    i = tl.program_id(0) * BLOCK + lane
    index = tl.load(index_ptr + i, mask=i < n, other=-1)
    following = tl.load(index_ptr + i + 1, mask=(i + 1 < n) & (lane < BLOCK - 1), other=-1)
    values = tl.load(values_ptr + i, mask=i < n)
    # A running sum that starts again with each run. Taking differences of one tl.cumsum would
    # lose a run of small values that follows one of large values.
    _, so_far = tl.associative_scan((index, values), 0, add_within_run)
    # The last lane of a run, or of the block, holds that run's sum.
    tl.atomic_add(sums_ptr + index, so_far, mask=index != following, sem="relaxed")


@KernelTask.of(
    histogram_kernel,
    "The values are the indices: `tl.atomic_add(counts_ptr + x, 1, mask=...)`.",
    "A masked load still gives its lanes *some* value, so the atomic needs `i < n` too.",
    "The whole mask is `(i < n) & (x >= 0) & (x < bins)`.",
    real=lambda rng: Trial(rng.below(1, 32), rng.below(32, _N), _N, 32, 128, grid=_N // 128),
)
def histogram(rng: Rng) -> Trials:
    def trial(n: int, bins: int, block: int) -> Trial:
        x, start = rng.below(bins, n), rng.below(9, bins)
        if n > 4:
            x[1::7], x[2::9], x[3], x[4] = -1, bins, 0, bins - 1
        counts = start + torch.bincount(x[(x >= 0) & (x < bins)], minlength=bins).int()
        return Trial(Output(counts, start), x, n, bins, block, grid=triton.cdiv(n, block))

    for shape in [(1, 1, 4), (0, 2, 4), (4, 2, 4), (3, 3, 4), (9, 3, 4), (50, 5, 16)]:
        yield trial(*shape)
    yield trial(20, rng.long(300), 8)
    yield trial(384, 32, 128)


def _atomics_by_program(attempt: Attempt) -> dict[int, Counter[int]]:
    """How many global atomics each program makes on each address."""
    made: dict[int, Counter[int]] = defaultdict(Counter)
    for access in attempt.launch.select(kind="atomic"):
        if not access.buffer.on_chip:
            made[access.program].update(access.addresses.tolist())
    return made


def _one_flush(attempt: Attempt) -> str | None:
    for program, made in _atomics_by_program(attempt).items():
        if (most := max(made.values(), default=0)) > 1:
            return f"program {program} makes {most} global atomics on one bin, where one would do."
    return None


def _real_on_chip(_: Rng) -> Trial:
    """A warp's threads add to different bins, since floats that collide have no estimate."""
    index = torch.arange(_N, dtype=torch.int32) % 32
    return Trial(empty(32), index, empty(_N), _N, 32, 128, grid=1024)


@KernelTask.of(
    on_chip_kernel,
    "There are fewer programs than blocks. Loop from `tl.program_id(0) * BLOCK` to `n`, in "
    "steps of `tl.num_programs(0) * BLOCK`.",
    "Make the bins before the loop, and read them once, after it.",
    "`bins.read()` has `triton.next_power_of_2(BINS)` lanes. Mask the spare ones off.",
    rules=[_one_flush, shared_out(2)],
    real=_real_on_chip,
)
def on_chip(rng: Rng) -> Trials:
    def trial(n: int, bins: int, block: int, programs: int) -> Trial:
        index, values, start = rng.below(bins, n), rng.values(n), rng.values(bins)
        index[-1:] = bins - 1
        sums = Output(start.index_add(0, index, values), start)
        return Trial(sums, index, values, n, bins, block, grid=programs, scored=block == 128)

    for shape in [(1, 3, 4, 1), (0, 3, 4, 1), (7, 3, 4, 1), (19, 3, 4, 2)]:
        yield trial(*shape)
    yield trial(rng.long(99), min(rng.long(37), _MOST_BINS), 8, 3)
    yield trial(768, 32, 128, 3)


def _one_atomic_each(attempt: Attempt) -> str | None:
    for program, made in _atomics_by_program(attempt).items():
        if made.total() > 1:
            return f"program {program} makes {made.total()} atomics, and may make only one."
    return None


@KernelTask.of(
    positives_kernel,
    "`tl.atomic_add` returns what the cell held before. Add your block's count to `count_ptr`, "
    "and the value returned is where your part of `out` starts.",
    "Within the block, `tl.cumsum` of the 0s and 1s of `x > 0` numbers the kept lanes from 1.",
    rules=[_one_atomic_each, shared_out(2)],
)
def positives(rng: Rng) -> Trials:
    for n, block in [(1, 2), (0, 2), (2, 2), (3, 4), (8, 4), (45, 8), (1536, 512)]:
        x = rng.values(n)
        x[:1], x[2::5] = x[:1].abs(), 0
        if n == 45:  # a block with nothing to keep, and one with nothing to drop
            x[8:16], x[16:24] = -x[8:16].abs(), x[16:24].abs() + 0.001
        kept, zero = x[x > 0], torch.zeros(1, dtype=torch.int32)
        outputs = Output(kept, any_order=True), Output(zero + len(kept), zero)
        yield Trial(*outputs, x, n, block, grid=triton.cdiv(n, block), scored=block == 512)


def _two_per_run(attempt: Attempt) -> str | None:
    if any(access.buffer.on_chip for access in attempt.accesses):
        return "the kernel uses shared bins, and here there may be too many bins for them."
    blocks = attempt.trial.arguments[1].split(attempt.trial.arguments[4])
    most, made = 2 * sum(len(block.unique()) for block in blocks), attempt.launch.counts().atomics
    if made > most:
        return f"the kernel makes {made} atomics, and two for each run of each block are {most}."
    return None


def _real_runs(_: Rng) -> Trial:
    index = torch.arange(_N, dtype=torch.int32) // 32
    return Trial(empty(_N // 32), index, empty(_N), _N, 128, grid=_N // 128)


@KernelTask.of(
    runs_kernel,
    "A lane ends a run if the next index differs, or if it is the block's last. Load the "
    "indices a second time, one further on.",
    "That lane needs its run's sum. Differences of `tl.cumsum(values)` lose digits when runs "
    "differ hugely in size, so the running sum must start again at each run.",
    "`tl.associative_scan((index, values), 0, combine)` can do that. Write `combine(index, "
    "total, next_index, next_total)` to carry `total` on only if the two indices are equal.",
    rules=[_two_per_run, shared_out(2)],
    helpers=[add_within_run],
    real=_real_runs,
)
def runs(rng: Rng) -> Trials:
    def trial(index: torch.Tensor, values: torch.Tensor, block: int) -> Trial:
        n, index = len(index), index.int().sort().values
        start = rng.values(max(index.tolist(), default=0) + 2)
        sums = Output(start.double().index_add(0, index, values.double()).float(), start)
        return Trial(sums, index, values, n, block, grid=triton.cdiv(n, block), scored=block == 128)

    for n, bins, block in [(1, 1, 4), (0, 1, 4), (4, 1, 4), (7, 2, 8), (16, 3, 8)]:
        yield trial(rng.below(bins, n), rng.values(n), block)
    yield trial(torch.tensor([0, 0, 1, 1]), torch.tensor([1e8, 1e8, 1, 1]), 4)
    yield trial(torch.tensor([1, 1, 4, 5, 5, 9, 11, 11, 11, 30]), rng.values(10), 8)
    yield trial(rng.distinct(rng.long(300), 9) + rng.reach, rng.values(9), 8)
    yield trial(rng.below(12, 384), rng.values(384), 128)


@Prediction.of(
    "Atomics on one address take turns, whichever program they come from.",
    "Write out `i * i % 4` for `i` from 0 to 5. Which bins are ever hit?",
    figure=lambda launch: launch.counts().busiest_address,
    saying="The longest queue has {} atomics.",
    why="Every square leaves 0 or 1, so two bins take all the atomics, from both programs alike.",
    picture=lambda launch: contention(
        {"squares": launch}, "counts_ptr", title="Two bins take them all"
    ),
)
def queue() -> None:
    x = (torch.arange(64, dtype=torch.int32) ** 2) % 4
    histogram_kernel[(2,)](torch.zeros(4, dtype=torch.int32), x, 64, 4, BLOCK=32)


declare_bins = PtxTask(
    "declare_bins",
    inline.declare,
    [
        "The blank is one instruction, like the one that fetched the thread's number.",
        "Move `bins` into `$0`, with `mov.u32`. End it with a semicolon.",
    ],
)

clear_bins = PtxTask(
    "clear_bins",
    inline.clear,
    [
        "`$0` is the result, even when nothing uses it. The first input is `$1`.",
        "Take `st.shared.b32 [address], value;` from the table. A value may be a plain number.",
    ],
)

add_to_bins = PtxTask(
    "add_to_bins",
    inline.add,
    [
        "There are three inputs: the address, the value and the mask. They are `$1`, `$2`, `$3`.",
        'The address is `base + 4 * index`, and the constraints are `"=r,r,r,b"`.',
        "Put `@$3` before the `red` instruction, so that it runs only where the mask is true.",
    ],
)

read_bins = PtxTask(
    "read_bins",
    inline.read,
    [
        "Start from `clear_bins`. The input and the constraints are the same.",
        "This time the result matters: `ld.shared.b32` loads into `$0`, and you return the call.",
    ],
)

bins_with_barriers = PtxTask(
    "bins_with_barriers",
    inline.by_hand,
    [
        "One thread clears bin 5, and any thread may add to it. Which must come first?",
        "Adds need no order among themselves, so the loop needs no barrier inside it.",
    ],
)


@Prediction.of(
    "Four warps are 128 threads, and all of them run every instruction.",
    "No thread is left empty-handed. What do threads 32 to 127 hold?",
    figure=lambda launch: int(launch.arguments["bins_ptr"].sum()),
    saying="The bins add up to {} in all.",
    why="There are more threads than elements, so each of the four warps holds the whole block, "
    "and each adds it.",
    picture=lambda launch: figures.holders(inline.holders(inline.by_hand, **launch.arguments)),
)
def small_block_total() -> None:
    index = torch.arange(32, dtype=torch.int32)
    steps.run(inline.by_hand, index, torch.ones_like(index), 128, BLOCK=32)


@Prediction.of(
    "Bin `b` lies in bank `b % 32`.",
    "Write out `12 * t % 32` for `t` from 0 to 8. When does it come back to 0?",
    figure=figures.turns,
    saying="The add takes {} turns.",
    why="Bins 0, 96, 192 and 288 all lie in bank 0. Only every fourth bank is used, so 32 threads "
    "share 8 banks.",
    picture=lambda launch: figures.queues({"thread t adds to bin 12 t": launch}),
)
def bank_turns() -> None:
    figures.add_once(12 * torch.arange(32))


@triton.jit
def sum_then_add(
    out_ptr: tl.tensor, grad_ptr: tl.tensor, Z: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    inside = (m < N) & (n < N)
    # Every matrix sends (m, n) to the same bin, so those adds can happen in registers.
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for z in range(Z):
        total += tl.load(grad_ptr + (z * N + m) * N + n, mask=inside, other=0)
    tl.atomic_add(out_ptr + (n - m + N - 1), total, mask=inside, sem="relaxed")


def bias_gradient_answer(grad: torch.Tensor) -> torch.Tensor:
    Z, N, _ = grad.shape
    out = grad.new_zeros(2 * N - 1)  # an atomic adds to whatever is there
    sum_then_add[triton.cdiv(N, 64), triton.cdiv(N, 64)](out, grad, Z, N, BLOCK_M=64, BLOCK_N=64)
    return out


@LauncherTask.of(
    bias_gradient_answer,
    "Give each program a tile of `(m, n)`, on a grid of two axes, with a mask for the edges.",
    "Loop over `z` inside the program, and add the tiles up in a block of zeros.",
    "After the loop, make one `tl.atomic_add` at `n - m + N - 1`. The output must start at 0.",
    helpers=[sum_then_add],
    real=lambda _: Trial(empty(16, 1023, 1023)),
)
def bias_gradient(rng: Rng) -> Trials:
    # The scored side is odd, so that no tile gains by wide loads, which are not the point here.
    for batch, side in [(1, 1), (1, 2), (2, 3), (5, 16), (1, 131), (2, 127)]:
        grad = rng.values(batch, side, side)
        yield Trial(grad, result=reference.diagonal_sums(grad))
    for batch, side in [(70_001, 2), (1, 1027)]:
        grad = rng.values(batch, side, side)
        yield Trial(grad, result=reference.diagonal_sums(grad), long=True)


progress = Progress(
    {
        "A histogram": histogram,
        "Predict the queue": queue,
        "Declare": declare_bins,
        "Clear": clear_bins,
        "Add": add_to_bins,
        "Read out": read_bins,
        "Barriers": bins_with_barriers,
        "Predict the total": small_block_total,
        "Predict the turns": bank_turns,
        "On the chip": on_chip,
        "A kernel and its launcher": bias_gradient,
        "Keep the positives": positives,
        "Sorted indices": runs,
    }
)
