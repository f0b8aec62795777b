"""Chapter 1's exercises, with their answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import empty

import labkit.language as ll
from labkit import reference
from labkit.lessons.conv1d import figures
from labkit.lessons.conv1d import steps as lesson
from labkit.sim import Launch
from labkit.tasks import KernelTask, LauncherTask, Prediction, Progress
from labkit.tasks.rules import Rule, shared_out
from labkit.tasks.trials import LONG, Attempt, Output, Rng, Trial, Trials

_SCORED = 6, 384, 128
_SHORT, _TALL, _SQUARE = (6, 2**21), (100, 2**17), (4096, 4096)  # real sizes: T and N


def _shapes(rng: Rng) -> Iterator[tuple[int, int, int]]:
    """T, N and BLOCK_N."""
    yield from [(1, 1, 4), (0, 3, 4), (3, 4, 4), (3, 5, 4), (11, 19, 8)]
    yield rng.long(40), 2, 4
    yield _SCORED


def _loaded_at_most(attempt: Attempt, allowed: int, why: str) -> str | None:
    name, accesses = attempt.accesses_to(0)
    loaded = sum(access.offsets.size for access in accesses if access.kind != "store")
    return f"the kernel makes {loaded} loads from {name}, and {why}." if loaded > allowed else None


def _loaded_once(attempt: Attempt) -> str | None:
    size = attempt.trial.arguments[0].numel()
    return _loaded_at_most(attempt, size, f"{size} would do: load each element once, and keep it")


_EACH_INPUT_ONCE = _loaded_once, shared_out(0)


def _in_time_blocks(span_and_halo: Callable[..., tuple[int, int]]) -> Rule:
    """Each program writes its own block of time, and loads only that and its halo.

    `span_and_halo` gives the rows of each, from the kernel's constants.
    """

    def rule(attempt: Attempt) -> str | None:
        trial, (name, stores) = attempt.trial, attempt.accesses_to(2)
        _, _, _, steps, channels, *constants = trial.arguments
        span, halo = span_and_halo(*constants)
        halos = sum(min(start, halo) for start in range(0, steps, span))
        allowed = int((steps + halos) * channels)
        why = f"each time block and its halo make at most {allowed}"
        if problem := _loaded_at_most(attempt, allowed, why):
            return problem
        for store in stores:
            if (store.indices[0] // span != store.program // trial.grid[0]).any():
                who = attempt.launch.program_id(store.program)
                return f"program {who} writes {name} outside its own block of time.\n{store.site}"
        return None

    return rule


@triton.jit
def replace_row_kernel(
    x_ptr: tl.tensor, row_ptr: tl.tensor, y_ptr: tl.tensor, r: tl.tensor, T: tl.tensor,
    N: tl.tensor, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    t = tl.arange(0, BLOCK_T)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tile = tl.load(x_ptr + t * N + n, mask=(t < T) & (n < N))
    row = tl.load(row_ptr + n, mask=n < N)
    # Nothing is written into the old tile. Every element of a new one picks its own source.
    tile = tl.where(t == r, row, tile)
    tl.store(y_ptr + t * N + n, tile, mask=(t < T) & (n < N))


@triton.jit
def delay_line_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    ring = (tl.zeros([BLOCK_N], tl.float32),) * (D + 1)  # x[t - D] to x[t] are D + 1 rows
    for t in range(T):
        row = tl.load(x_ptr + t * N + n, mask=n < N)
        ring = ring[1:] + (row,)  # one leaves and one joins, so the length never changes
        tl.store(y_ptr + t * N + n, ring[0], mask=n < N)


@triton.jit
def two_tap_halo_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_T
    w0, w1 = tl.load(w_ptr), tl.load(w_ptr + 1)
    # The halo is the row before the block. The first block has none: `other` gives it zeros.
    previous = tl.load(x_ptr + (start - 1) * N + n, mask=(start > 0) & (n < N), other=0)
    for t in range(start, tl.minimum(start + BLOCK_T, T)):
        row = tl.load(x_ptr + t * N + n, mask=n < N)
        tl.store(y_ptr + t * N + n, w0 * previous + w1 * row, mask=n < N)
        previous = row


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
        ring = ring[1:] + (tl.load(x_ptr + t * N + n, mask=n < N),)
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


def _by_channels(x: torch.Tensor, *rest: Any) -> Trial:
    """A trial with a program for each block of channels. Its last argument is BLOCK_N."""
    return Trial(x, *rest, grid=triton.cdiv(x.shape[1], rest[-1]), scored=rest[-1] == 128)


def _stored_at_once(attempt: Attempt) -> str | None:
    name, accesses = attempt.accesses_to(2)
    if len(accesses) > len({access.program for access in accesses}):
        return f"a program goes to {name} more than once. Build the whole tile, and store that."
    return None


@KernelTask.of(
    replace_row_kernel,
    "`tl.where(condition, a, b)` takes `a` where the condition holds, and `b` elsewhere. "
    "It broadcasts as `torch.where` does.",
    "`t` is a column of row numbers, so `t == r` is true in just the row that you want.",
    rules=[_stored_at_once, *_EACH_INPUT_ONCE],
    real=lambda _: _by_channels(empty(_SHORT), empty(2**21), empty(_SHORT), 3, *_SHORT, 8, 128),
)
def replace_row(rng: Rng) -> Trials:
    small = [(1, 1, 4, 0), (2, 2, 4, 0), (3, 4, 4, 2), (3, 5, 4, 1), (11, 19, 8, 9)]
    for steps, channels, block, r in *small, (*_SCORED, 3):
        x, row = rng.values(steps, channels), rng.values(channels)
        expected = x.clone()
        expected[r] = row
        blocks = max(triton.next_power_of_2(steps), 2), block
        yield _by_channels(x, row, Output(expected), r, steps, channels, *blocks)


def _loads_of_a_channel(launch: Launch) -> int:
    return int(figures.loads_by_block(launch).sum())


@Prediction.of(
    "Count by outputs. How many inputs does `y[7]` load?",
    "A lane that is masked off loads nothing. How many do `y[0]`, `y[1]` and `y[2]` load?",
    figure=_loads_of_a_channel,
    saying="A channel's 8 inputs take {} loads.",
    why="Each output loads 4, except that the first three reach before the start, where the mask "
    "is off: 1 + 2 + 3 + 5 × 4.",
    picture=lambda launch: figures.loads(
        launch, "Reloading fetches a row once for each output it is in"
    ),
)
def reloaded_rows() -> None:
    lesson.run(lesson.reload_taps, torch.ones(8, 16), torch.ones(4), BLOCK_T=4, BLOCK_N=4)


@KernelTask.of(
    delay_line_kernel,
    "When it is stored, `ring[0]` must be `x[t - D]`, and the last row is `x[t]`. "
    "How many rows is that?",
    "`(tl.zeros([BLOCK_N], tl.float32),) * 3` is a tuple of three rows. Mind the comma.",
    "The new ring is all of the old but its first row, and then `row`: `ring[1:] + (row,)`.",
    rules=_EACH_INPUT_ONCE,
    real=lambda _: _by_channels(empty(_TALL), empty(_TALL), *_TALL, 3, 128),
)
def delay_line(rng: Rng) -> Trials:
    small = [(2, 1, 4, 1), (3, 4, 4, 2), (3, 5, 4, 4), (11, 9, 8, 5)]
    for steps, channels, block, delay in *small, (rng.long(20), 2, 4, 9), (*_SCORED, 3):
        x = rng.values(steps, channels)
        y = Output(F.pad(x, (0, 0, delay, 0))[:steps])
        yield _by_channels(x, y, steps, channels, delay, block)


@Prediction.of(
    "512 channels over 128 threads: how many registers does a thread need for one row?",
    "Every row moves up one place, except the one that is dropped.",
    figure=lambda launch: launch.compile().opcodes(loop=True)["MOV"],
    saying="The loop has {} moves.",
    why="The oldest of the 16 rows is dropped. Each of the other 15 moves up, "
    "in each of 4 channels.",
    picture=lambda _: figures.trips(
        "With K = 4, a trip ends with three moves for each channel", [1]
    ),
)
def ring_moves() -> None:
    lesson.run(lesson.register_ring, torch.ones(16, 512), torch.ones(16), BLOCK_N=512)


def _convolved(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return reference.causal_conv1d(x, w) if len(x) else x


def _by_tiles(
    span: int, block: int, x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, *constants: int
) -> Trial:
    """A trial with a program for each `block` of channels and `span` of time."""
    grid = triton.cdiv(x.shape[1], block), triton.cdiv(len(x), span)
    return Trial(x, w, Output(y), *x.shape, *constants, grid=grid, scored=block == 128)


def _real_tiles(taps: int, *constants: int) -> Trial:
    """With blocks of 32 steps and 128 channels."""
    return Trial(empty(_SQUARE), empty(taps), empty(_SQUARE), *_SQUARE, *constants, grid=(32, 128))


@KernelTask.of(
    two_tap_halo_kernel,
    "The block's first output needs row `start - 1`. Load it as the loop loads `row`.",
    "For the first block that row does not exist. Add `start > 0` to the mask with `&`, "
    "and pass `other=0`.",
    rules=[_in_time_blocks(lambda span, _: (span, 1)), shared_out(0)],
    real=lambda _: _real_tiles(2, 32, 128),
)
def two_tap_halo(rng: Rng) -> Trials:
    shapes = [(1, 1, 2, 4), (2, 4, 1, 4), (3, 1, 2, 4), (7, 5, 4, 4), (8, 256, 4, 128)]
    for steps, channels, span, block in shapes:
        x, w = rng.values(steps, channels), rng.values(2)
        yield _by_tiles(span, block, x, w, _convolved(x, w), span, block)


@Prediction.of(
    "How many blocks of time are there, and how many rows are in a halo?",
    "The first block's halo lies before the start, so it is masked off.",
    figure=_loads_of_a_channel,
    saying="A channel's 24 inputs take {} loads.",
    why="Each row is loaded by its own block, and every block but the first adds a halo of 3. "
    "On a long input, halos add about (K - 1) / BLOCK_T.",
    picture=lambda launch: figures.loads(
        launch, "Only the K - 1 rows before a block are loaded again"
    ),
)
def halo_rows() -> None:
    lesson.run(lesson.ring_conv1d, torch.ones(24, 4), torch.ones(4), BLOCK_T=8, BLOCK_N=4, UNROLL=1)


def _loads_ahead(attempt: Attempt) -> str | None:
    steps, unroll = len(attempt.trial.arguments[0]), attempt.trial.arguments[-1]
    x_name, _, y_name, *_ = attempt.launch.kernel.arg_names
    loaded: dict[int, set[int]] = defaultdict(set)
    for access in attempt.accesses:
        if access.argument == x_name:
            loaded[access.program].update(access.indices[0].tolist())
        elif access.argument == y_name and access.offsets.size:
            t = int(access.indices[0].max())
            first = t - t % unroll
            if late := set(range(first, min(first + unroll, steps))) - loaded[access.program]:
                return (
                    f"row {t} is stored before row {min(late)} of the same trip is loaded. "
                    f"Make all UNROLL loads first.\n{access.site}"
                )
    return None


@KernelTask.of(
    lesson.ring_conv1d,
    "Copy the body of `unrolled_ring`. Work out `start` as `two_tap_halo` does, and loop from "
    "there to `end = tl.minimum(start + BLOCK_T, T)`. The check then says what is missing.",
    "The halo: start the ring as a tuple of one row of zeros, which the first push drops. In "
    "a `tl.static_range(K - 1)`, add rows `start - (K - 1)` to `start - 1` with `ring += "
    "(tl.load(...),)`. Mask off those before row 0, with `other=0`.",
    "Loading ahead: split the loop over `u` in two, as `copy_down` does. The first fills a "
    "tuple `rows`. The second pushes `rows[u]`, sums and stores.",
    rules=[_in_time_blocks(lambda width, span, *_: (span, width)), shared_out(0), _loads_ahead],
    real=lambda _: _real_tiles(3, 3, 32, 128, 4),
)
def ring_conv1d(rng: Rng) -> Trials:
    for steps, channels, width, span, block, unroll in [
        (1, 1, 1, 2, 4, 1),
        (3, 4, 2, 4, 4, 1),
        (3, 1, 3, 2, 4, 2),
        (8, 5, 2, 4, 4, 2),
        (9, 2, 6, 4, 2, 4),
        (rng.long(18), 2, 2, 32, 2, 16),
        (16, 256, 3, 8, 128, 4),
    ]:
        x, w = rng.values(steps, channels), rng.values(width)
        yield _by_tiles(span, block, x, w, _convolved(x, w), width, span, block, unroll)


@LauncherTask.of(
    lesson.ring_launcher,
    "Make `y` with `torch.empty_like`, launch `ring_conv1d[grid](...)`, and return `y`. "
    "`K` is `len(w)`.",
    "The grid is a pair: the blocks of channels, and then the blocks of time. "
    "`triton.cdiv` divides and rounds up.",
    helpers=[lesson.ring_conv1d],
    lent=[lesson.ring_conv1d],
    real=lambda _: Trial(empty(_SQUARE), empty(2)),
)
def ring_launcher(rng: Rng) -> Trials:
    # The unrolled kernel is slow to compile, so these shapes share three specialisations.
    small = [(1, 1, 1), (16, 16, 2), (2, 259, 3), (35, 3, 3), (64, 256, 2)]
    for steps, channels, width in *small, (LONG, 2, 3), (2, LONG, 3):
        x, w = rng.values(steps, channels), rng.values(width)
        yield Trial(x, w, result=_convolved(x, w), long=LONG in x.shape)


@KernelTask.of(
    difference_kernel,
    "Keep the last row in a variable. At first it is `tl.zeros([BLOCK_N], tl.float32)`.",
    "In the loop: load `row`, store `row - previous`, and set `previous = row`. Mask both.",
    rules=_EACH_INPUT_ONCE,
    real=lambda _: _by_channels(empty(_TALL), empty(_TALL), *_TALL, 128),
)
def difference(rng: Rng) -> Trials:
    for steps, channels, block in _shapes(rng):
        x = rng.values(steps, channels)
        y = Output(x.diff(dim=0, prepend=torch.zeros(1, channels)))
        yield _by_channels(x, y, steps, channels, block)


@KernelTask.of(
    subtract_row_kernel,
    "Load one `(BLOCK_T, BLOCK_N)` tile, masked on both axes. `tile[r]` does not compile.",
    "Zero every row but `r` with `tl.where(t == r, tile, 0)`, then sum over the rows.",
    rules=_EACH_INPUT_ONCE,
    real=lambda _: _by_channels(empty(_SHORT), empty(_SHORT), 3, *_SHORT, 8, 128),
)
def subtract_row(rng: Rng) -> Trials:
    small = [(1, 1, 4), (2, 2, 4), (3, 4, 4), (3, 5, 4), (11, 19, 8), (70, 3, 2)]
    for steps, channels, block in *small, _SCORED:
        x, r = rng.values(steps, channels), steps - 1 if steps % 2 else int(rng.below(steps))
        if steps == 11:  # which no large negative constant can stand in for
            x[r, 0] = torch.finfo().min
        blocks = max(triton.next_power_of_2(steps), 2), block
        yield _by_channels(x, Output(x - x[r]), r, steps, channels, *blocks)


@KernelTask.of(
    moving_max_kernel,
    "Start from a ring in a tuple. Loop over `ring[j]` with `tl.static_range`, which makes "
    "`j` a constant, and combine the rows with `tl.maximum`.",
    "A ring of zeros is wrong when the first inputs are negative. Start from "
    '`(tl.full([BLOCK_N], float("-inf"), tl.float32),) * K`.',
    rules=_EACH_INPUT_ONCE,
    real=lambda _: _by_channels(empty(_TALL), empty(_TALL), *_TALL, 3, 128),
)
def moving_max(rng: Rng) -> Trials:
    for (steps, channels, block), width in zip(_shapes(rng), (1, 2, 3, 2, 5, 18, 3), strict=True):
        x = rng.values(steps, channels)
        x[:1, 0] = -x[:1, 0].abs()  # so that a history of zeros would win
        if width > 3:
            x[0, 1] = torch.finfo().min  # and so would any finite one
            x[1, 0] = 10  # which must hold for the whole width, and no longer
        y = Output(F.pad(x, (0, 0, width, 0), value=-torch.inf).unfold(0, width, 1).amax(-1)[1:])
        yield _by_channels(x, y, steps, channels, width, block)


@KernelTask.of(
    dilated_kernel,
    "Start from `ring_conv1d`. How far back does the oldest tap reach? That is the halo.",
    "The halo is `(K - 1) * D` rows and the ring one more. Name it with "
    "`HALO: tl.constexpr = ...`, or it becomes a run-time value.",
    "A tuple can be sliced with a step: `ring[::D]` has the `K` rows that meet a tap.",
    rules=[_in_time_blocks(lambda k, gap, span, _: (span, (k - 1) * gap + 1)), shared_out(0)],
    real=lambda _: _real_tiles(3, 3, 2, 32, 128),
)
def dilated(rng: Rng) -> Trials:
    for steps, channels, block, width, gap, span in [
        (1, 1, 4, 1, 1, 2),
        (0, 3, 4, 2, 1, 2),
        (3, 4, 4, 2, 2, 4),
        (3, 5, 4, 2, 1, 2),
        (11, 9, 8, 3, 3, 4),
        (35, 2, 2, 5, 4, 16),
        (8, 256, 128, 3, 1, 4),
    ]:
        x, w = rng.values(steps, channels), rng.values(width)
        spread = torch.zeros((width - 1) * gap + 1)
        spread[::gap] = w
        yield _by_tiles(span, block, x, w, _convolved(x, spread), width, gap, span, block)


progress = Progress(
    {
        "Write a row by index": replace_row,
        "Predict the loads": reloaded_rows,
        "A delay line": delay_line,
        "Predict the moves": ring_moves,
        "Mend `y[4]`": two_tap_halo,
        "Predict the loads with halos": halo_rows,
        "The ring conv1d": ring_conv1d,
        "Its launcher": ring_launcher,
        "A ring of one": difference,
        "Read a row by index": subtract_row,
        "A moving maximum": moving_max,
        "A dilated convolution, in time blocks": dilated,
    }
)
