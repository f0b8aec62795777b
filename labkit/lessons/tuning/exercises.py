"""The exercises on debugging and tuning, with their answers."""

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import empty

from labkit.lessons.tuning.keys import problem_with_key
from labkit.tasks import KernelTask, LauncherTask, Prediction, Progress, Verdict
from labkit.tasks.trials import LONG, Attempt, Output, Rng, Trial, Trials
from labkit.ui.footprint import touched
from labkit.ui.request import request
from labkit.ui.text import describe

_REAL = 16384, 1024  # rows and columns


def _real() -> torch.Tensor:
    return empty(_REAL, dtype=torch.half)


def _activations(rng: Rng, rows: int, columns: int) -> torch.Tensor:
    """In float16, with one value whose square does not fit in it."""
    x = rng.values(rows, columns).half()
    x[-1, -1] = -300
    x[1:-1] *= rows < LONG  # the rounding of a long sum depends on its order, unless of zeros
    return x


def _energy(x: torch.Tensor) -> torch.Tensor:
    return x.float().square().sum(0)


@triton.jit
def found_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> None:
    c = tl.program_id(0)
    r = tl.program_id(1) * tl.num_programs(1) + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + r * columns + c, mask=r < rows)
    tl.atomic_add(out_ptr + c, tl.sum((x * x).to(tl.float32)), sem="relaxed")


@Prediction.of(
    "The grid has `triton.cdiv(12, 4)` programs along axis 1. That is `tl.num_programs(1)`.",
    "Where does the last program start, and where does its block of 4 end?",
    figure=lambda launch: (
        12 - len({row for a in launch.select("x_ptr") for row in a.offsets.tolist()})
    ),
    saying="No program loads the last {} rows.",
    why="The three programs start at rows 0, 3 and 6, so rows 3 and 6 are added twice instead. A "
    "column of ones would still add up to 12, which is why ones make a poor test.",
    picture=lambda launch: touched(
        launch, "x_ptr", title="The blocks overlap, and stop short of the end"
    ),
)
def missed_rows() -> None:
    found_kernel[1, 3](torch.ones(12, 1).half(), torch.zeros(1), 12, 1, BLOCK=4)


@triton.jit
def mended_energy_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> None:
    c = tl.program_id(0)
    # A program starts after the blocks of those before it, however many programs there are.
    r = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # The sum takes in every lane, so the masked ones must be 0. And the cast comes before the
    # product: afterwards it would only turn a float16 inf into a float32 inf.
    x = tl.load(x_ptr + r * columns + c, mask=r < rows, other=0).to(tl.float32)
    tl.atomic_add(out_ptr + c, tl.sum(x * x), sem="relaxed")


def _blocks_overlap(attempt: Attempt, fault: Verdict) -> Verdict:
    """If some rows are loaded twice and others never, the line to mend is that of the index."""
    name, loads = attempt.accesses_to(0)
    times = np.zeros(attempt.trial.arguments[0].shape, int)
    for load in loads:
        np.add.at(times, tuple(load.indices), 1)
    lines = [site for site in fault.suspects if "program_id" in site.text]
    twice, never = (np.flatnonzero(each.all(1)).tolist() for each in (times > 1, times == 0))
    if not (lines and twice and never):
        return fault
    message = (
        f"{fault.message.splitlines()[0]}\nRows {twice} of {name} are loaded twice, and rows "
        f"{never} never. Each program's block must start where the last one's ends.\n{lines[0]}"
    )
    return replace(fault, message=message, suspects=[*dict.fromkeys([lines[0], *fault.suspects])])


@KernelTask.of(
    mended_energy_kernel,
    "One mistake is in `r`, one in the load, and one in the order of the product and the cast.",
    "Each program takes `BLOCK` rows, so how many rows come before those of program 2?",
    "Load with `other=0`, and call `.to(tl.float32)` on what you load, before you square it.",
    explain=_blocks_overlap,
    real=lambda _: Trial(_real(), empty(1024), *_REAL, 128, grid=(1024, 128)),
)
def mended_energy(rng: Rng) -> Trials:
    for rows, columns, block in [(4, 1, 4), (1, 2, 4), (8, 2, 4), (10, 3, 4), (256, 2, 128)]:
        x, grid = _activations(rng, rows, columns), (columns, triton.cdiv(rows, block))
        yield Trial(x, Output(_energy(x), torch.zeros(columns)), rows, columns, block, grid=grid)


@Prediction.of(
    "A program loads one column. How many bytes lie between one lane's element and the next?",
    "Can two lanes of one request share a sector of 32 bytes? Then count the elements.",
    figure=lambda launch: launch.profile().load_sectors,
    saying="The loads ask for {} sectors.",
    why="A program's lanes are a whole row apart, so each element costs a sector of its own, of "
    "which 2 bytes in 32 are wanted. That is 16 times the 512 sectors that x fills.",
    picture=lambda launch: request(launch, "x_ptr"),
)
def column_sectors() -> None:
    mended_energy_kernel[64, 1](torch.ones(128, 64).half(), torch.zeros(64), 128, 64, BLOCK=128)


@triton.jit
def tiled_energy_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    # Each row of the tile is a run of neighbours, so its sectors are used whole.
    x = tl.load(x_ptr + r * columns + c, mask=(r < rows) & (c < columns), other=0).to(tl.float32)
    # Summing down the rows leaves one value for each column, and those need their mask too.
    tl.atomic_add(out_ptr + c, tl.sum(x * x, axis=0), mask=c < columns, sem="relaxed")


@KernelTask.of(
    tiled_energy_kernel,
    "`r` has shape `(BLOCK_R, 1)` and `c` has `(BLOCK_C,)`, so `r * columns + c` is a tile.",
    "Mask both axes of the load. Keep `other=0`, and the cast before the product.",
    "`tl.sum(x * x, axis=0)` has a value for each column. Add it at `out_ptr + c`, masked.",
    real=lambda _: Trial(_real(), empty(1024), *_REAL, 32, 64, grid=(16, 512)),
)
def tiled_energy(rng: Rng) -> Trials:
    shapes = [(1, 1, 2, 4), (2, 4, 2, 4), (3, 3, 2, 4), (9, 5, 4, 2), (64, 128, 32, 64)]
    for rows, columns, *blocks in shapes:
        x = _activations(rng, rows, columns)
        grid = triton.cdiv(columns, blocks[1]), triton.cdiv(rows, blocks[0])
        yield Trial(x, Output(_energy(x), torch.zeros(columns)), rows, columns, *blocks, grid=grid)


@Prediction.of(
    "How many tiles cover the matrix?",
    "A tile makes one add for each of its columns.",
    figure=lambda launch: launch.counts("out_ptr").atomics,
    saying="The launch makes {} atomic adds.",
    why="Each of the four tiles adds one value to each of the 64 columns. Tiles twice as tall "
    "would make half as many, but there would be half as many programs to keep the SMs busy.",
    picture=lambda launch: touched(
        launch, "x_ptr", title="Four tiles each have a part of every column"
    ),
)
def tile_atomics() -> None:
    tiled_energy_kernel[1, 4](torch.ones(128, 64).half(), torch.zeros(64), 128, 64, 32, 64)


@triton.autotune(
    [triton.Config({"BLOCK_R": 32, "BLOCK_C": 64}), triton.Config({"BLOCK_R": 64, "BLOCK_C": 32})],
    key=["columns"],
    reset_to_zero=["out_ptr"],
)
@triton.jit
def tuned_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    x = tl.load(x_ptr + r * columns + c, mask=(r < rows) & (c < columns), other=0).to(tl.float32)
    tl.atomic_add(out_ptr + c, tl.sum(x * x, axis=0), mask=c < columns, sem="relaxed")


def tuned_energy_answer(x: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    # reset_to_zero acts only on a call that tunes. Every other call needs zeros of its own.
    out = torch.zeros(columns, device=x.device)

    # Triton calls this for each configuration, so the grid covers x whichever one wins.
    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(columns, meta["BLOCK_C"]), triton.cdiv(rows, meta["BLOCK_R"])

    tuned_kernel[grid](x, out, rows, columns)
    return out


_SCORED = 64, 128
_SHAPES = [(1, 1), (3, 2), (150, 3), (2, 150), _SCORED, (272, 144), (LONG, 2), (2, LONG)]


def _has_a_choice(attempt: Attempt) -> str | None:
    if attempt.trial.scored and not attempt.configurations:
        return "no kernel is autotuned over two configurations or more."
    return None


@LauncherTask.of(
    tuned_energy_answer,
    "The grid is worked out for the first configuration. What does it cover with the second?",
    "Pass a function of `meta` as the grid, and read both block sizes from `meta`.",
    "`reset_to_zero` acts only while Triton tunes. What is in `out` on the second call?",
    helpers=[tuned_kernel],
    lent=[tuned_kernel],
    rules=[_has_a_choice],
    real=lambda _: Trial(_real()),
)
def tuned_energy(rng: Rng) -> Trials:
    for shape in _SHAPES:
        x = _activations(rng, *shape)
        yield Trial(x, result=_energy(x), scored=shape == _SCORED, long=LONG in shape, tiled=x)


@triton.jit
def rolled_vector_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, shift: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # These start at any number, and wrap round to 0 at any lane, so there is nothing to promise.
    # With the hints, a thread may fetch four floats at once from where only the first belongs.
    j = (i + shift) % n
    tl.store(out_ptr + i, tl.load(x_ptr + j), mask=i < n)


@KernelTask.of(
    rolled_vector_kernel,
    "Write out `j` for `n=5`, `shift=2` and a block of 4. Which promises does it keep?",
    "Neither is true for every `n` and `shift`. Take the line away.",
    real=lambda _: Trial(empty(2**24 - 1), empty(2**24 - 1), 2**24 - 1, 3, 512, grid=2**15),
)
def rolled_vector(rng: Rng) -> Trials:
    for n, shift, block in [(1, 0, 4), (4, 0, 4), (5, 2, 4), (23, 9, 8), (1001, 3, 512)]:
        x = rng.values(n)
        yield Trial(x, Output(x.roll(-shift)), n, shift, block, grid=triton.cdiv(n, block))


@triton.autotune(
    [triton.Config({"BLOCK_R": 32, "BLOCK_C": 64}), triton.Config({"BLOCK_R": 64, "BLOCK_C": 32})],
    key=["bucket", "columns"],
    restore_value=["out_ptr"],  # reset_to_zero would wipe out `start`
)
@triton.jit
def magnitude_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, bucket: tl.tensor,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    # A float16 sum would round, and could overflow.
    x = tl.load(x_ptr + r * columns + c, mask=(r < rows) & (c < columns), other=0).to(tl.float32)
    tl.atomic_add(out_ptr + c, tl.sum(tl.abs(x), axis=0), mask=c < columns, sem="relaxed")


def column_magnitude_answer(x: torch.Tensor, start: float) -> torch.Tensor:
    rows, columns = x.shape
    out = torch.full((columns,), start, dtype=torch.float32, device=x.device)

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(columns, meta["BLOCK_C"]), triton.cdiv(rows, meta["BLOCK_R"])

    # The kernel never reads the bucket. It is an argument so that the key can name it.
    magnitude_kernel[grid](x, out, rows, columns, triton.next_power_of_2(rows))
    return out


def _has_a_fitting_key(attempt: Attempt) -> str | None:
    if not (attempt.trial.scored and attempt.tunes):
        return None
    try:
        return problem_with_key(lambda x: attempt.answer(x, *attempt.trial.arguments[1:]))
    except Exception as error:
        return f"its key cannot be read from a large x that has no data.\n{describe(error)}"


@LauncherTask.of(
    column_magnitude_answer,
    "Start from `energy_kernel` and its launcher, with `tl.abs(x)` in place of `x * x`.",
    "Fill `out` with `torch.full`. Now it does not start as zeros: what must undo the trials?",
    'Use `restore_value=["out_ptr"]`, and key on `columns` and a bucket of `rows`.',
    helpers=[magnitude_kernel],
    rules=[_has_a_choice, _has_a_fitting_key],
    real=lambda _: Trial(_real(), 0.5),
)
def column_magnitude(rng: Rng) -> Trials:
    for shape in _SHAPES:
        x = _activations(rng, *shape)
        start = 1000 * rng.values().item() + 0.25  # which float16 cannot hold
        start = 0 if shape == (3, 2) else start  # from which torch.full makes a tensor of integers
        x[:2, 0] = 40_000  # two of them are too much for a float16 sum
        result = start + x.float().abs().sum(0)
        yield Trial(x, start, result=result, scored=shape == _SCORED, long=LONG in shape, tiled=x)


progress = Progress(
    {
        "Predict the missed rows": missed_rows,
        "Mend it": mended_energy,
        "Predict the sectors": column_sectors,
        "Use tiles": tiled_energy,
        "Predict the atomics": tile_atomics,
        "Two more traps": tuned_energy,
        "A promise too many": rolled_vector,
        "All of it": column_magnitude,
    }
)
