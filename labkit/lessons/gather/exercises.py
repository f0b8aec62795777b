"""Chapter 2's exercises, with their answers."""

import re
from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from labkit import reference
from labkit.lessons.gather import figures, steps
from labkit.sim import Compiled, Launch
from labkit.tasks import (
    Dice,
    Exercise,
    LauncherExercise,
    Prediction,
    Trial,
    poisoned,
    vast,
    with_gaps,
)
from labkit.tasks.launchers import RESULT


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


def _last_rows(dice: Dice, width: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A vast table, the numbers of two of its last rows, and an output for those."""
    src = vast(dice.values(3, width))
    rows = len(src) - torch.tensor([1, 3], dtype=torch.int32)
    return src, rows, poisoned(2, width)


def _pick_rows_trials(dice: Dice) -> Iterator[Trial]:
    for picked, width in [([2, 0], 4), ([3], 1), ([1, 3, 1, 0, 2], 8), ([3, 1], 512)]:
        src, rows = dice.values(4, width), torch.tensor(picked, dtype=torch.int32)
        arguments = poisoned(len(rows), width), src, rows, width
        yield Trial((len(rows),), arguments, {0: src[rows]}, scored=width == 512)
    src, rows, out = _last_rows(dice, 4)
    yield Trial((2,), (out, src, rows, 4), {0: src[rows]})


pick_rows = Exercise(
    pick_rows_kernel,
    _pick_rows_trials,
    [
        "Program `i` needs `rows[i]`, whose address is `rows_ptr + i`.",
        "`tl.load` of one pointer gives one number, and needs no mask here.",
        "An int32 index times the width can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    ],
)


def _gather_trials(dice: Dice) -> Iterator[Trial]:
    for length, count, width, block in [
        (2, 1, 1, 4),
        (2, 0, 3, 4),
        (3, 2, 4, 4),
        (4, 3, 5, 4),
        (9, 12, 19, 8),
        (3, 2, 300, 128),
        (5, 2, 1024, 512),
    ]:
        src, rows = dice.values(length, width), dice.below(length, count)
        src = src if block == 512 else with_gaps(src)
        arguments = poisoned(count, width), src, rows, width, src.stride(0), block
        grid = count, triton.cdiv(width, block)
        yield Trial(grid, arguments, {0: src[rows]}, scored=block == 512)
    src, rows, out = _last_rows(dice, 4)
    yield Trial((2, 1), (out, src, rows, 4, 4, 4), {0: src[rows]})


gather = Exercise(
    gather_kernel,
    _gather_trials,
    [
        "Load one index, `rows_ptr + tl.program_id(0)`. The columns come from `tl.program_id(1)`.",
        "The source's rows are `src_stride` apart, and the output's are `width` apart.",
        "An int32 index times the stride can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    ],
)


def _padded_trials(dice: Dice) -> Iterator[Trial]:
    for count, width, blocks in [
        (1, 1, (2, 2)),
        (0, 2, (2, 2)),
        (2, 2, (2, 2)),
        (5, 3, (4, 4)),
        (21, 6, (8, 8)),
        (3, 130, (2, 256)),
        (96, 16, (32, 16)),
    ]:
        src, rows = dice.values(4, width), dice.below(4, count)
        rows[1::3], rows[2::5] = -1, 0
        expected = reference.gather_rows(src, rows, pad=-1)
        arguments = poisoned(count, width), src, rows, count, width, *blocks
        yield Trial((triton.cdiv(count, blocks[0]),), arguments, {0: expected}, scored=count == 96)
    src, rows, out = _last_rows(dice, 4)
    yield Trial((1,), (out, src, rows, 2, 4, 2, 4), {0: src[rows]})


padded = Exercise(
    padded_kernel,
    _padded_trials,
    [
        "Start from `tile_of_rows`. The indices are a `(BLOCK_R, 1)` column, masked by `count`; "
        "load it with `other=-1`, so that the spare lanes count as padding.",
        "The load and the store need different masks: a padded row is not read, but is written.",
        "`tl.load(..., mask=(row >= 0) & (c < width), other=0)` gives the zeros.",
        "An int32 index times the width can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    ],
)


def _wide_trials(dice: Dice) -> Iterator[Trial]:
    for count, width, block in [(1, 4, 4), (0, 4, 4), (3, 12, 16), (4, 20, 32), (3, 1000, 1024)]:
        src, rows = dice.values(5, width), dice.below(5, count)
        rows[1:2] = 3  # an odd row starts at no rounder an address than the width makes it
        arguments = poisoned(count, width), src, rows, width, block
        yield Trial((count,), arguments, {0: src[rows]}, scored=width == 1000)
    src, rows, out = _last_rows(dice, 4)
    yield Trial((2,), (out, src, rows, 4, 4), {0: src[rows]})


def _loads_16_bytes(compiled: Compiled) -> str | None:
    if compiled.load_width < 16:
        return (
            f"at width=1000 each thread loads {compiled.load_width} bytes at a time, not 16. The "
            "compiler must see a factor of 4 both in the addresses and in the mask's limit. It "
            "makes no use of tl.multiple_of or tl.assume on an argument."
        )
    if re.search(r"\bSTG\.E(?!\S*\.128)", compiled.sass):
        return "only the loads are 16 bytes wide. The stores need the same factor."
    return None


wide = Exercise(
    wide_kernel,
    _wide_trials,
    [
        "Triton notes only whether an argument is a multiple of 16, and 1000 is not. But the "
        "compiler does follow factors through arithmetic.",
        "Anything times 4 is a multiple of 4. Can you write `width` as something times 4?",
        "Do it once, to `width` itself, so that the masks get it too: four lanes can share a load "
        "only if they are on or off together. (`tl.multiple_of` has no effect on an argument.)",
    ],
    compiled_rule=_loads_16_bytes,
)


def _append_trial(dice: Dice, batch: int, most: int, size: int, width: int) -> Trial:
    pages = batch * most + 1
    cache, new = dice.values(pages, size, width), 10 * dice.values(batch, width)
    table = dice.distinct(pages, batch * most).view(batch, most)
    lengths = dice.below(most * size, batch)
    lengths[:1], lengths[2::3] = most * size - 1, -1
    if batch == 2:  # an empty place, next to no page that is written
        lengths[0], lengths[1] = 0, -1
    expected = cache.clone()
    for sequence, position in enumerate(lengths.tolist()):
        if position >= 0:
            expected[table[sequence, position // size], position % size] = new[sequence]
    block = max(triton.next_power_of_2(width), 2)
    arguments = cache, new, table, lengths, most, width, size, block
    return Trial((batch,), arguments, {0: expected}, scored=width == 512)


def _append_trials(dice: Dice) -> Iterator[Trial]:
    for shape in [
        (1, 1, 2, 2),
        (0, 1, 2, 2),
        (2, 2, 2, 2),
        (3, 2, 2, 3),
        (6, 3, 3, 5),
        (5, 2, 2, 512),
    ]:
        yield _append_trial(dice, *shape)
    small = _append_trial(dice, 1, 2, 2, 4)
    pages, new, table, *rest = small.arguments
    cache = vast(pages)
    arguments = cache, new, table + len(cache) - len(pages), *rest
    yield Trial(small.grid, arguments, small.expected)


append = Exercise(
    append_kernel,
    _append_trials,
    [
        "Token `p` of a sequence lives in its page number `p // PAGE`, at slot `p % PAGE`.",
        "Two loads find the place: the length, and then `table[sequence, length // PAGE]`.",
        "Triton divides as C does: `-1 // PAGE` is 0 and `-1 % PAGE` is -1, which lands in "
        "someone else's page. Mask the store with `length >= 0`.",
        "A page's number times its size can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    ],
)


def _take_rows_trials(dice: Dice) -> Iterator[Trial]:
    for src, count in [
        (dice.values(3, 1), 1),
        (dice.values(4, 3), 2),
        (with_gaps(dice.values(4, 5)), 7),
        (dice.values(4, 3), 0),
        (with_gaps(dice.values(3, 2500)), 2),
        (dice.values(9, 3), 300),
        (vast(dice.values(1, 4)), 1),
        (dice.values(512, 16), 256),
    ]:
        rows = dice.below(len(src), count)
        rows[:1] = len(src) - 1
        yield Trial((), (src, rows), {RESULT: src[rows]})


take_rows = LauncherExercise(
    take_rows_answer,
    take_tiles,
    _take_rows_trials,
    [
        "The kernel is `tile_of_rows` with no `dst_rows`: row `i` of the tile goes to `out[i]`.",
        "The rows of `src` are `src.stride(0)` apart. `out` is `src.new_empty(count, width)`.",
        "`copy_rows` in this chapter shows how to shape a tile from the width, and size the grid.",
        "An int32 index times the stride can pass 2³¹. Convert it first: `.to(tl.int64)`.",
    ],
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


index_traffic = Prediction(
    lambda: _copy(steps.index_per_element, [1, 3], 512, BLOCK=512),
    _bytes_per_float,
    "The kernel loads and stores {} bytes for each float.",
    "The float is loaded and stored, which is 8, and each of its two indices is 4 more.",
    lambda launch: figures.traffic(launch, "Half of the traffic is indices"),
    [
        "Count the calls of `tl.load` and `tl.store`. Each moves one value for each float.",
        "A float32 is 4 bytes, and so is an int32.",
    ],
)

odd_row_sectors = Prediction(
    lambda: _copy(steps.index_per_row, [1], 31, BLOCK_C=32, num_warps=1),
    _source_sectors,
    "The request touches {} sectors.",
    "The row is bytes 124 to 247. Its first float is the last of one sector, and the other 30 "
    "need four more.",
    lambda launch: figures.warp_by_warp(launch, "src_ptr"),
    [
        "Sectors start at bytes 0, 32, 64, and so on, wherever a row starts.",
        "Row 0 takes 31 × 4 bytes. In which sectors are the first and the last byte of row 1?",
    ],
)

short_row_sectors = Prediction(
    lambda: _copy(
        steps.tile_of_rows, list(range(0, 160, 10)), 2, BLOCK_R=16, BLOCK_C=2, num_warps=1
    ),
    _source_sectors,
    "The request touches {} sectors.",
    "Each row is 8 bytes in a sector of its own, so three quarters of what moves is wasted. No "
    "tile can mend that.",
    lambda launch: figures.warp_by_warp(launch, "src_ptr"),
    [
        "A row is 8 bytes, and a sector is 32. Can a row lie across two sectors?",
        "Rows 0 and 10 start 80 bytes apart. Can they share a sector?",
    ],
)
