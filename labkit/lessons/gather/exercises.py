"""Chapter 2's exercises, with their answers."""

import re

import torch
import triton
import triton.language as tl
from torch import empty

from labkit import reference
from labkit.lessons.gather import figures, steps
from labkit.sim import Launch
from labkit.tasks import KernelTask, LauncherTask, Prediction, Progress
from labkit.tasks.trials import LONG, Attempt, Output, Rng, Trial, Trials, vast, with_gaps


@triton.jit
def pick_rows_kernel(
    out_ptr: tl.tensor, src_ptr: tl.tensor, rows_ptr: tl.tensor, WIDTH: tl.constexpr
) -> None:
    i = tl.program_id(0)
    c = tl.arange(0, WIDTH)
    # One pointer loads one number, which is then added to every lane of `c`. It is widened
    # before it is multiplied, since the product can pass 2**31.
    row = tl.load(rows_ptr + i).to(tl.int64)
    tl.store(out_ptr + i * WIDTH + c, tl.load(src_ptr + row * WIDTH + c))


@triton.jit
def gather_kernel(
    out_ptr: tl.tensor, src_ptr: tl.tensor, rows_ptr: tl.tensor,
    width: tl.tensor, src_stride: tl.tensor, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0)
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    # One index serves the whole row. Times the stride it can pass 2**31, so it is widened first.
    row = tl.load(rows_ptr + i).to(tl.int64)
    values = tl.load(src_ptr + row * src_stride + c, mask=c < width)
    tl.store(out_ptr + i * width + c, values, mask=c < width)


@triton.jit
def padded_kernel(
    out_ptr: tl.tensor, src_ptr: tl.tensor, rows_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    c = tl.arange(0, BLOCK_C)[None, :]
    # The spare lanes of the last block pass for padding.
    row = tl.load(rows_ptr + i, mask=i < count, other=-1).to(tl.int64)
    # A padded row is not read, but it is written, with the zeros that `other` gives.
    values = tl.load(src_ptr + row * width + c, mask=(row >= 0) & (c < width), other=0)
    tl.store(out_ptr + i * width + c, values, mask=(i < count) & (c < width))


@triton.jit
def wide_kernel(
    out_ptr: tl.tensor, src_ptr: tl.tensor, rows_ptr: tl.tensor,
    width: tl.tensor, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    width = width // 4 * 4  # the same number, but now the compiler can see the factor of 4
    i = tl.program_id(0)
    c = tl.arange(0, BLOCK_C)
    row = tl.load(rows_ptr + i).to(tl.int64)
    values = tl.load(src_ptr + row * width + c, mask=c < width)
    tl.store(out_ptr + i * width + c, values, mask=c < width)


@triton.jit
def append_kernel(
    cache_ptr: tl.tensor, new_ptr: tl.tensor, table_ptr: tl.tensor, lengths_ptr: tl.tensor,
    max_pages: tl.tensor, width: tl.tensor, PAGE: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0)
    c = tl.arange(0, BLOCK_C)
    position = tl.load(lengths_ptr + sequence)
    live = position >= 0  # -1 // PAGE is 0 here, as in C, so only a mask keeps an empty place out
    # Two lookups: the length says which of its pages, and the table says where that page is.
    page = tl.load(table_ptr + sequence * max_pages + position // PAGE).to(tl.int64)
    values = tl.load(new_ptr + sequence * width + c, mask=c < width)
    slot = page * PAGE + position % PAGE
    tl.store(cache_ptr + slot * width + c, values, mask=live & (c < width))


@triton.jit
def take_tiles(
    out_ptr: tl.tensor, src_ptr: tl.tensor, rows_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, src_stride: tl.tensor,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    row = tl.load(rows_ptr + i, mask=i < count).to(tl.int64)
    mask = (i < count) & (c < width)
    tl.store(out_ptr + i * width + c, tl.load(src_ptr + row * src_stride + c, mask=mask), mask=mask)


def take_rows_answer(src: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    count, width = len(rows), src.shape[1]
    out = src.new_empty(count, width)
    # A tile has 1,024 elements: a piece of one long row, or many short rows.
    block_c = min(triton.next_power_of_2(width), 1024)
    block_r = 1024 // block_c
    # The rows go on axis 0, since the other axes stop at 65,535 programs.
    grid = triton.cdiv(count, block_r), triton.cdiv(width, block_c)
    take_tiles[grid](out, src, rows, count, width, src.stride(0), block_r, block_c)
    return out


def _past_int32(rng: Rng) -> tuple[Output, torch.Tensor, torch.Tensor]:
    """The output, the table and the indices of a gather of two last rows of a vast table."""
    src = vast(rng.values(3, 4))
    rows = len(src) - torch.tensor([1, 3], dtype=torch.int32)
    return Output(src[rows]), src, rows


def _real(rng: Rng, count: int, width: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output, the table and the indices of a gather of half of a table's rows."""
    return empty(count, width), empty(2 * count, width), rng.distinct(2 * count, count)


def _real_append(rng: Rng) -> Trial:
    """Each of 16,384 sequences has two pages of two tokens."""
    table, lengths = rng.distinct(2**15, 2**15).view(-1, 2), rng.below(4, 2**14)
    return Trial(
        empty(2**15, 2, 512), empty(2**14, 512), table, lengths, 2, 512, 2, 512, grid=2**14
    )


@KernelTask.of(
    pick_rows_kernel,
    "Program `i` needs `rows[i]`, whose address is `rows_ptr + i`.",
    "`tl.load` of one pointer gives one number, and needs no mask here.",
    "An int32 index times the width can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    real=lambda rng: Trial(*_real(rng, 2**15, 512), 512, grid=2**15),
)
def pick_rows(rng: Rng) -> Trials:
    for picked, width in [([2, 0], 4), ([3], 1), ([1, 3, 1, 0, 2], 8), ([3, 1], 512)]:
        src, rows = rng.values(4, width), torch.tensor(picked, dtype=torch.int32)
        yield Trial(Output(src[rows]), src, rows, width, grid=len(rows), scored=width == 512)
    yield Trial(*_past_int32(rng), 4, grid=2)


@KernelTask.of(
    gather_kernel,
    "Load one index, `rows_ptr + tl.program_id(0)`. The columns come from `tl.program_id(1)`.",
    "The source's rows are `src_stride` apart, and the output's are `width` apart.",
    "An int32 index times the stride can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    real=lambda rng: Trial(*_real(rng, 2**14, 1024), 1024, 1024, 512, grid=(2**14, 2)),
)
def gather(rng: Rng) -> Trials:
    for length, count, width, block in [
        (2, 1, 1, 4),
        (2, 0, 3, 4),
        (3, 2, 4, 4),
        (4, 3, 5, 4),
        (9, 12, 19, 8),
        (3, 2, 300, 128),
        (5, 2, 1024, 512),
    ]:
        src, rows, scored = rng.values(length, width), rng.below(length, count), block == 512
        src, grid = src if scored else with_gaps(src), (count, triton.cdiv(width, block))
        out = Output(src[rows])
        yield Trial(out, src, rows, width, src.stride(0), block, grid=grid, scored=scored)
    yield Trial(*_past_int32(rng), 4, 4, 4, grid=(2, 1))


@KernelTask.of(
    padded_kernel,
    "Start from `tile_of_rows`. The indices are a `(BLOCK_R, 1)` column, masked by `count`; "
    "load it with `other=-1`, so that the spare lanes count as padding.",
    "The load and the store need different masks: a padded row is not read, but is written.",
    "`tl.load(..., mask=(row >= 0) & (c < width), other=0)` gives the zeros.",
    "An int32 index times the width can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    real=lambda rng: Trial(*_real(rng, 2**20, 16), 2**20, 16, 32, 16, grid=2**15),
)
def padded(rng: Rng) -> Trials:
    small = [(1, 1, 2, 2), (0, 2, 2, 2), (2, 2, 2, 2), (5, 3, 4, 4), (21, 6, 8, 8)]
    for count, width, *blocks in *small, (3, 130, 2, 256), (96, 16, 32, 16):
        src, rows = rng.values(4, width), rng.below(4, count)
        rows[1::3], rows[2::5] = -1, 0
        out, grid = Output(reference.gather_rows(src, rows, pad=-1)), triton.cdiv(count, blocks[0])
        yield Trial(out, src, rows, count, width, *blocks, grid=grid, scored=count == 96)
    yield Trial(*_past_int32(rng), 2, 4, 2, 4, grid=1)


def _moves_16_bytes(attempt: Attempt) -> str | None:
    if not attempt.trial.scored:
        return None
    if (compiled := attempt.launch.compile()).load_width < 16:
        return (
            f"at width=1000 each thread loads {compiled.load_width} bytes at a time, not 16. The "
            "compiler must see a factor of 4 both in the addresses and in the mask's limit. It "
            "makes no use of tl.multiple_of or tl.assume on an argument."
        )
    if re.search(r"\bSTG\.E(?!\S*\.128)", compiled.sass):
        return "only the loads are 16 bytes wide. The stores need the same factor."
    return None


@KernelTask.of(
    wide_kernel,
    "Triton notes only whether an argument is a multiple of 16, and 1000 is not. But the "
    "compiler does follow factors through arithmetic.",
    "Anything times 4 is a multiple of 4. Can you write `width` as something times 4?",
    "Do it once, to `width` itself, so that the masks get it too: four lanes can share a load "
    "only if they are on or off together. (`tl.multiple_of` has no effect on an argument.)",
    rules=[_moves_16_bytes],
    real=lambda rng: Trial(*_real(rng, 2**14, 1000), 1000, 1024, grid=2**14),
)
def wide(rng: Rng) -> Trials:
    for count, width, block in [(1, 4, 4), (0, 4, 4), (3, 12, 16), (4, 20, 32), (3, 1000, 1024)]:
        src, rows = rng.values(5, width), rng.below(5, count)
        rows[1:2] = 3  # an odd row starts at no rounder an address than the width makes it
        yield Trial(Output(src[rows]), src, rows, width, block, grid=count, scored=width == 1000)
    yield Trial(*_past_int32(rng), 4, 4, grid=2)


@KernelTask.of(
    append_kernel,
    "Token `p` of a sequence lives in its page number `p // PAGE`, at slot `p % PAGE`.",
    "Two loads find the place: the length, and then `table[sequence, length // PAGE]`.",
    "Triton divides as C does: `-1 // PAGE` is 0 and `-1 % PAGE` is -1, which lands in "
    "someone else's page. Mask the store with `length >= 0`.",
    "A page's number times its size can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    real=_real_append,
)
def append(rng: Rng) -> Trials:
    def trial(batch: int, most: int, size: int, width: int, is_vast: bool = False) -> Trial:
        pages, new = rng.values(batch * most + 1, size, width), 10 * rng.values(batch, width)
        table = rng.distinct(len(pages), batch * most).view(batch, most)
        lengths = rng.below(most * size, batch)
        lengths[:1], lengths[2::3] = most * size - 1, -1
        if batch == 2:  # an empty place, next to no page that is written
            lengths[0], lengths[1] = 0, -1
        expected = pages.clone()
        for sequence, position in enumerate(lengths.tolist()):
            if position >= 0:
                expected[table[sequence, position // size], position % size] = new[sequence]
        cache = vast(pages) if is_vast else pages
        tensors = Output(expected, cache), new, table + len(cache) - len(pages), lengths
        block = max(triton.next_power_of_2(width), 2)
        return Trial(*tensors, most, width, size, block, grid=batch, scored=width == 512)

    for shape in [(1, 1, 2, 2), (0, 1, 2, 2), (2, 2, 2, 2), (3, 2, 2, 3), (6, 3, 3, 5)]:
        yield trial(*shape)
    yield trial(5, 2, 2, 512)
    yield trial(1, 2, 2, 4, is_vast=True)


@LauncherTask.of(
    take_rows_answer,
    "The kernel is `tile_of_rows` with no `dst_rows`: row `i` of the tile goes to `out[i]`.",
    "The rows of `src` are `src.stride(0)` apart. `out` is `src.new_empty(count, width)`.",
    "`copy_rows` in this chapter shows how to shape a tile from the width, and size the grid.",
    "An int32 index times the stride can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    helpers=[take_tiles],
    real=lambda rng: Trial(*_real(rng, 2**20, 16)[1:]),
)
def take_rows(rng: Rng) -> Trials:
    for src, count in [
        (rng.values(3, 1), 1),
        (rng.values(4, 3), 2),
        (with_gaps(rng.values(4, 5)), 7),
        (rng.values(4, 3), 0),
        (with_gaps(rng.values(3, 2500)), 2),
        (rng.values(9, 3), 300),
        (vast(rng.values(1, 4)), 1),
        (rng.values(512, 16), 256),
    ]:
        rows = rng.below(len(src), count)
        rows[:1] = len(src) - 1
        yield Trial(src, rows, result=src[rows])
    for src, count in [(rng.values(2, LONG), 2), (rng.values(9, 3), LONG)]:
        rows = rng.below(len(src), count)
        yield Trial(src, rows, result=src[rows], long=True)
    # With short rows or with long ones, these take more programs than grid axis 1 can have.
    for width, count in [(3, 2**22 + 3), (1027, 2**16 + 3)]:
        yield Trial(
            rng.values(2, width), torch.zeros(1, dtype=torch.int32).repeat(count), long=True
        )


def _copy(kernel: object, rows: list[int], width: int, **config: int) -> None:
    """These rows, to the same places in another tensor."""
    picked, src = torch.tensor(rows, dtype=torch.int32), torch.ones(max(rows) + 1, width)
    steps.run(kernel, torch.zeros_like(src), picked, src, picked, **config)


def _bytes_per_float(launch: Launch) -> int:
    counts = launch.counts()
    return (counts.bytes_loaded + counts.bytes_stored) // int(launch.arguments["n"])


def _source_sectors(launch: Launch) -> int:
    return sum(line.sectors for line in launch.profile().lines if line.argument == "src_ptr")


@Prediction.of(
    "Count the calls of `tl.load` and `tl.store`. Each moves one value for each float.",
    "A float32 is 4 bytes, and so is an int32.",
    figure=_bytes_per_float,
    saying="The kernel loads and stores {} bytes for each float.",
    why="The float is loaded and stored, which is 8, and each of its two indices is 4 more.",
    picture=lambda launch: figures.traffic(launch, "Half of the traffic is indices"),
)
def index_traffic() -> None:
    _copy(steps.index_per_element, [1, 3], 512, BLOCK=512)


@Prediction.of(
    "Sectors start at bytes 0, 32, 64, and so on, wherever a row starts.",
    "Row 0 takes 31 × 4 bytes. In which sectors are the first and the last byte of row 1?",
    figure=_source_sectors,
    saying="The request touches {} sectors.",
    why="The row is bytes 124 to 247. Its first float is the last of one sector, and the other 30 "
    "need four more.",
    picture=lambda launch: figures.warp_by_warp(launch, "src_ptr"),
)
def odd_row_sectors() -> None:
    _copy(steps.index_per_row, [1], 31, BLOCK_C=32, num_warps=1)


@Prediction.of(
    "A row is 8 bytes, and a sector is 32. Can a row lie across two sectors?",
    "Rows 0 and 10 start 80 bytes apart. Can they share a sector?",
    figure=_source_sectors,
    saying="The request touches {} sectors.",
    why="Each row is 8 bytes in a sector of its own, so three quarters of what moves is wasted. No "
    "tile can mend that.",
    picture=lambda launch: figures.warp_by_warp(launch, "src_ptr"),
)
def short_row_sectors() -> None:
    _copy(steps.tile_of_rows, list(range(0, 160, 10)), 2, BLOCK_R=16, BLOCK_C=2, num_warps=1)


progress = Progress(
    {
        "Predict the bytes": index_traffic,
        "Change one line": pick_rows,
        "Predict an odd row's sectors": odd_row_sectors,
        "Add one line": wide,
        "Predict short rows' sectors": short_row_sectors,
        "Gather from a view": gather,
        "Short rows, with padding": padded,
        "Append a token to a paged cache": append,
        "A whole gather": take_rows,
    }
)
