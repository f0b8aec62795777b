"""Chapter 1's exercises, with their answers."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import labkit.language as ll
from labkit import reference
from labkit.lessons.conv1d import figures
from labkit.lessons.conv1d import steps as lesson
from labkit.sim import Launch
from labkit.tasks import (
    Dice,
    Exercise,
    LauncherExercise,
    Prediction,
    Trial,
    loaded_at_most,
    poisoned,
)
from labkit.tasks.launchers import RESULT
from labkit.tasks.rules import Rule, accesses_to, every, shared_out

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


def _in_time_blocks(span: int, history: int) -> Rule:
    """For a kernel of (x, w, y, T, N, ...), whose programs each write `span` rows of `y`."""

    def block_and_halo_once(launch: Launch, trial: Trial) -> str | None:
        steps, channels = trial.arguments[0].shape
        halos = sum(min(start, history) for start in range(0, steps, span))
        allowed = (steps + halos) * channels
        why = f"each time block and its halo make at most {allowed}"
        return loaded_at_most(launch, 0, allowed, why)

    def own_time_block(launch: Launch, trial: Trial) -> str | None:
        name, accesses = accesses_to(launch, 2)
        for access in accesses:
            if (access.indices[0] // span != access.program // trial.grid[0]).any():
                who = launch.program_id(access.program)
                return f"program {who} writes {name} outside its own block of time.\n{access.site}"
        return None

    return every(block_and_halo_once, own_time_block, shared_out(0))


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


def _replace_row_trials(dice: Dice) -> Iterator[Trial]:
    for steps, channels, block, r in [
        (1, 1, 4, 0),
        (2, 2, 4, 0),
        (3, 4, 4, 2),
        (3, 5, 4, 1),
        (11, 19, 8, 9),
        (*_SCORED, 3),
    ]:
        x, row = dice.values(steps, channels), dice.values(channels)
        expected = x.clone()
        expected[r] = row
        blocks = max(triton.next_power_of_2(steps), 2), block
        arguments = x, row, poisoned(steps, channels), r, steps, channels, *blocks
        yield Trial((triton.cdiv(channels, block),), arguments, {2: expected}, scored=block == 128)


def _stored_at_once(launch: Launch, _: Trial) -> str | None:
    name, accesses = accesses_to(launch, 2)
    if len(accesses) > len({access.program for access in accesses}):
        return f"a program goes to {name} more than once. Build the whole tile, and store that."
    return None


replace_row = Exercise(
    replace_row_kernel,
    _replace_row_trials,
    [
        "`tl.where(condition, a, b)` takes `a` where the condition holds, and `b` elsewhere. "
        "It broadcasts as `torch.where` does.",
        "`t` is a column of row numbers, so `t == r` is true in just the row that you want.",
    ],
    every(_stored_at_once, _each_input_once),
)


def _loads_of_a_channel(launch: Launch) -> int:
    return int(figures.loads_by_block(launch).sum())


reloaded_rows = Prediction(
    lambda: lesson.run(lesson.reload_taps, torch.ones(8, 16), torch.ones(4), BLOCK_T=4, BLOCK_N=4),
    _loads_of_a_channel,
    "A channel's 8 inputs take {} loads.",
    "Each output loads 4, except that the first three reach before the start, where the mask "
    "is off: 1 + 2 + 3 + 5 × 4.",
    lambda launch: figures.loads(launch, "Reloading fetches a row once for each output it is in"),
    [
        "Count by outputs. How many inputs does `y[7]` load?",
        "A lane that is masked off loads nothing. How many do `y[0]`, `y[1]` and `y[2]` load?",
    ],
)


def _delay_line_trials(dice: Dice) -> Iterator[Trial]:
    for steps, channels, block, delay in [
        (2, 1, 4, 1),
        (3, 4, 4, 2),
        (3, 5, 4, 4),
        (11, 9, 8, 5),
        (dice.long(20), 2, 4, 9),
        (*_SCORED, 3),
    ]:
        x = dice.values(steps, channels)
        arguments = x, poisoned(steps, channels), steps, channels, delay, block
        expected = F.pad(x, (0, 0, delay, 0))[:steps]
        grid = (triton.cdiv(channels, block),)
        yield Trial(grid, arguments, {1: expected}, scored=block == 128)


delay_line = Exercise(
    delay_line_kernel,
    _delay_line_trials,
    [
        "When it is stored, `ring[0]` must be `x[t - D]`, and the last row is `x[t]`. "
        "How many rows is that?",
        "`(tl.zeros([BLOCK_N], tl.float32),) * 3` is a tuple of three rows. Mind the comma.",
        "The new ring is all of the old but its first row, and then `row`: `ring[1:] + (row,)`.",
    ],
    _each_input_once,
)


ring_moves = Prediction(
    lambda: lesson.run(lesson.register_ring, torch.ones(16, 512), torch.ones(16), BLOCK_N=512),
    lambda launch: launch.compile().opcodes(loop=True)["MOV"],
    "The loop has {} moves.",
    "The oldest of the 16 rows is dropped. Each of the other 15 moves up, in each of 4 channels.",
    lambda _: figures.trips("With K = 4, a trip ends with three moves for each channel", [1]),
    [
        "512 channels over 128 threads: how many registers does a thread need for one row?",
        "Every row moves up one place, except the one that is dropped.",
    ],
)


def _convolved(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return reference.causal_conv1d(x, w) if len(x) else x


def _conv_trial(x: torch.Tensor, w: torch.Tensor, span: int, block: int, *constants: int) -> Trial:
    steps, channels = x.shape
    grid = triton.cdiv(channels, block), triton.cdiv(steps, span)
    arguments = x, w, poisoned(steps, channels), steps, channels, *constants
    return Trial(grid, arguments, {2: _convolved(x, w)}, scored=block == 128)


def _two_tap_halo_trials(dice: Dice) -> Iterator[Trial]:
    for steps, channels, span, block in [
        (1, 1, 2, 4),
        (2, 4, 1, 4),
        (3, 1, 2, 4),
        (7, 5, 4, 4),
        (8, 256, 4, 128),
    ]:
        yield _conv_trial(dice.values(steps, channels), dice.values(2), span, block, span, block)


two_tap_halo = Exercise(
    two_tap_halo_kernel,
    _two_tap_halo_trials,
    [
        "The block's first output needs row `start - 1`. Load it as the loop loads `row`.",
        "For the first block that row does not exist. Add `start > 0` to the mask with `&`, "
        "and pass `other=0`.",
    ],
    lambda launch, trial: _in_time_blocks(trial.arguments[5], 1)(launch, trial),
)


halo_rows = Prediction(
    lambda: lesson.run(
        lesson.ring_conv1d, torch.ones(24, 4), torch.ones(4), BLOCK_T=8, BLOCK_N=4, UNROLL=1
    ),
    _loads_of_a_channel,
    "A channel's 24 inputs take {} loads.",
    "Each row is loaded by its own block, and every block but the first adds a halo of 3. "
    "On a long input, halos add about (K - 1) / BLOCK_T.",
    lambda launch: figures.loads(launch, "Only the K - 1 rows before a block are loaded again"),
    [
        "How many blocks of time are there, and how many rows are in a halo?",
        "The first block's halo lies before the start, so it is masked off.",
    ],
)


def _ring_conv1d_trials(dice: Dice) -> Iterator[Trial]:
    for steps, channels, width, span, block, unroll in [
        (1, 1, 1, 2, 4, 1),
        (3, 4, 2, 4, 4, 1),
        (3, 1, 3, 2, 4, 2),
        (8, 5, 2, 4, 4, 2),
        (9, 2, 6, 4, 2, 4),
        (dice.long(18), 2, 2, 32, 2, 16),
        (16, 256, 3, 8, 128, 4),
    ]:
        x, w = dice.values(steps, channels), dice.values(width)
        yield _conv_trial(x, w, span, block, width, span, block, unroll)


def _loads_ahead(launch: Launch, trial: Trial) -> str | None:
    steps, unroll = len(trial.arguments[0]), trial.arguments[-1]
    x_name, _, y_name, *_ = launch.kernel.arg_names
    loaded: dict[int, set[int]] = defaultdict(set)
    for access in launch.accesses:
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


def _ring_conv1d_rule(launch: Launch, trial: Trial) -> str | None:
    *_, width, span, _, _ = trial.arguments
    return every(_in_time_blocks(span, width), _loads_ahead)(launch, trial)


ring_conv1d = Exercise(
    lesson.ring_conv1d,
    _ring_conv1d_trials,
    [
        "Copy the body of `unrolled_ring`. Work out `start` as `two_tap_halo` does, and loop from "
        "there to `end = tl.minimum(start + BLOCK_T, T)`. The check then says what is missing.",
        "The halo: start the ring as a tuple of one row of zeros, which the first push drops. In "
        "a `tl.static_range(K - 1)`, add rows `start - (K - 1)` to `start - 1` with `ring += "
        "(tl.load(...),)`. Mask off those before row 0, with `other=0`.",
        "Loading ahead: split the loop over `u` in two, as `copy_down` does. The first fills a "
        "tuple `rows`. The second pushes `rows[u]`, sums and stores.",
    ],
    _ring_conv1d_rule,
)


def _ring_launcher_trials(dice: Dice) -> Iterator[Trial]:
    shapes = [(1, 1, 1), (8, 16, 2), (2, 259, 3), (35, 3, 5), (33, 1, 33), (64, 256, 2)]
    for steps, channels, width in shapes:
        x, w = dice.values(steps, channels), dice.values(width)
        yield Trial((), (x, w), {RESULT: _convolved(x, w)})


ring_launcher = LauncherExercise(
    lesson.ring_launcher,
    lesson.ring_conv1d,
    _ring_launcher_trials,
    [
        "Make `y` with `torch.empty_like`, launch `ring_conv1d[grid](...)`, and return `y`. "
        "`K` is `len(w)`.",
        "The grid is a pair: the blocks of channels, and then the blocks of time. "
        "`triton.cdiv` divides and rounds up.",
    ],
)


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
        "Start from a ring in a tuple. Loop over `ring[j]` with `tl.static_range`, which makes "
        "`j` a constant, and combine the rows with `tl.maximum`.",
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
        yield Trial(grid, arguments, {2: _convolved(x, spread)}, scored=block == 128)


def _dilated_rule(launch: Launch, trial: Trial) -> str | None:
    *_, width, gap, span, _ = trial.arguments
    return _in_time_blocks(span, (width - 1) * gap + 1)(launch, trial)


dilated = Exercise(
    dilated_kernel,
    _dilated_trials,
    [
        "Start from `ring_conv1d`. How far back does the oldest tap reach? That is the halo.",
        "The halo is `(K - 1) * D` rows and the ring one more. Name it with "
        "`HALO: tl.constexpr = ...`, or it becomes a run-time value.",
        "A tuple can be sliced with a step: `ring[::D]` has the `K` rows that meet a tap.",
    ],
    _dilated_rule,
)
