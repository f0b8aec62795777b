"""A running sum in one pass: each tile publishes its total, and looks back at those before it.

The totals form a tree. A tile adds up the earlier tiles of its group, then the earlier groups, and
so on; the last tile of a group publishes the group's total. No sum waits for a chain of others,
and each is always made of the same parts, so the result is the same on every run.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import checks, layout
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two, warps_for, zeroed_scratch
from labkit._runtime.repeat import repeatable
from labkit._runtime.rounding import accumulator
from labkit.language import _spin
from labkit.ops.tiles import transpose


@triton.jit
def cumsum_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, scratch_ptr: tl.tensor,
    rows: tl.tensor, length: tl.tensor, tiles: tl.tensor, slots: tl.tensor,  # the last two per row
    sizes: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,  # along a row, then between rows
    CARRY: tl.constexpr, REVERSE: tl.constexpr, LEVELS: tl.constexpr, GROUP: tl.constexpr,
    VECTOR: tl.constexpr, RAGGED: tl.constexpr, ALIKE: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    before = tl.zeros([BLOCK_R, 1], CARRY)
    if LEVELS:
        # Tiles are handed out in the order that programs start, so none waits for one that has not.
        ticket = tl.atomic_add(scratch_ptr, 1, sem="relaxed").to(tl.int32)
        row, first, count = ticket // tiles, ticket % tiles, 1
        scratch_ptr += 1 + row.to(tl.int64) * slots
    else:  # one program takes all the tiles of its rows
        row, first, count = tl.program_id(0), 0, tiles
    r = row.to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    c = tl.arange(0, BLOCK)[None, :]
    if REVERSE and VECTOR > 1:  # take the tile's vectors from its end
        c = tl.max_contiguous(tl.multiple_of(c ^ (BLOCK - VECTOR), (1, VECTOR)), (1, VECTOR))
    out_row = layout.offsets(0, r, sizes, out_strides, 1)
    x_row = layout.offsets(0, r, sizes, x_strides, 1)
    # A RAGGED row may start within a vector. Its tiles start that much `early`, to be aligned.
    early = (out_row % VECTOR if RAGGED else 0 * r).to(tl.int32)
    out_row = out_row // VECTOR * VECTOR
    x_row = out_row if ALIKE else x_row - early.to(tl.int64) * x_strides[0]

    for step in range(count):
        tile = first + step
        start = (tiles - 1 - tile if REVERSE else tile).to(tl.int64) * BLOCK
        x_ptrs = x_ptr + x_row + (start + c) * x_strides[0]
        out_ptrs = out_ptr + out_row + (start + c)
        left = tl.minimum(length - start, BLOCK).to(tl.int32)
        # With no mask, the loads stay wide whatever the length is.
        place = scratch_ptr, tile, tiles
        if LEVELS and left == BLOCK and (not RAGGED or start > 0):
            _scan(out_ptrs, x_ptrs, (), before, place, REVERSE, VECTOR, LEVELS, GROUP)
        else:
            if RAGGED:
                masks = _masks(r < rows, c, tl.where(start > 0, 0, early), left + early, VECTOR)
            else:
                masks = ((r < rows) & (c < left // VECTOR * VECTOR),)
            before = _scan(out_ptrs, x_ptrs, masks, before, place, REVERSE, VECTOR, LEVELS, GROUP)


@triton.jit
def _masks(
    live: tl.tensor, c: tl.tensor, low: tl.tensor, high: tl.tensor, VECTOR: tl.constexpr
) -> tl.tuple:
    """Columns `low` to `high`: the whole vectors, which one instruction can move, and the rest."""
    vector = tl.max_constancy(c // VECTOR, (1, VECTOR))
    whole = live & (vector >= tl.cdiv(low, VECTOR)) & (vector < high // VECTOR)
    return whole, live & (c >= low) & (c < high) & ~whole


@triton.jit
def _scan(
    out_ptrs: tl.tensor, x_ptrs: tl.tensor, masks: tl.tuple, before: tl.tensor, place: tl.tuple,
    REVERSE: tl.constexpr, VECTOR: tl.constexpr, LEVELS: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scan one tile, on top of the sums `before` it. Returns the sums after it."""
    x = tl.load(x_ptrs) if len(masks) == 0 else tl.load(x_ptrs, masks[0], other=0)
    if len(masks) == 2:
        x = tl.load(x_ptrs, masks[1], other=x)
    OUT: tl.constexpr = out_ptrs.dtype.element_ty
    x = x.to(OUT if OUT.primitive_bitwidth == 64 else tl.float32)
    if LEVELS:
        before += look_back(place[0], tl.sum(x), place[1], place[2], LEVELS, GROUP)
    if REVERSE and VECTOR > 1:  # Triton's own reverse would move every element between threads
        sums = before.to(x.dtype) + _flip(tl.cumsum(_flip(x, VECTOR), 1), VECTOR)
    else:
        sums = before.to(x.dtype) + tl.cumsum(x, 1, REVERSE)
    tl.store(out_ptrs, sums, None if len(masks) == 0 else masks[0])
    if len(masks) == 2:
        tl.store(out_ptrs, sums, masks[1])
    return before + tl.sum(x, 1, keep_dims=True)


@triton.jit
def _flip(x: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Reverse each vector. One thread holds all of it, so this only renames registers."""
    return tl.flip(x.reshape(x.shape[0], x.shape[1] // VECTOR, VECTOR), 2).reshape(x.shape)


@triton.jit
def look_back(
    slots_ptr: tl.tensor, total: tl.tensor, tile: tl.tensor, tiles: tl.tensor,
    LEVELS: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Publish this tile's `total`, and return the sum of the tiles before it."""
    WORDS: tl.constexpr = total.dtype.primitive_bitwidth // 32
    lane = tl.arange(0, GROUP)
    before, last = tl.zeros_like(total), tl.full([], True, tl.int1)
    for _ in tl.static_range(LEVELS):  # at each level, `tile` counts groups of the one below
        _publish(slots_ptr + tile * WORDS, total, last)
        rank = tile % GROUP  # how many tiles of its group come before it
        earlier = tl.sum(_collect(slots_ptr + (tile - rank + lane) * WORDS, lane < rank, total))
        before += earlier
        total += earlier
        last &= rank == GROUP - 1  # only then is `total` that of the whole group
        slots_ptr += tiles * WORDS
        tile, tiles = tile // GROUP, tl.cdiv(tiles, GROUP)
    return before


@triton.jit
def _publish(slot: tl.tensor, total: tl.tensor, mask: tl.tensor) -> None:
    """Each 32 bits go in a 64-bit word beside a 1. Flag and data are one: no release needed."""
    WIDE: tl.constexpr = total.dtype.primitive_bitwidth == 64
    bits = total.to(tl.int64 if WIDE else tl.int32, bitcast=True).to(tl.int64)
    for word in tl.static_range(1 + WIDE):
        tl.atomic_xchg(slot + word, (bits >> 32 * word << 32) | 1, mask, sem="relaxed")


@triton.jit
def _collect(slots: tl.tensor, mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Wait for published totals. There is a lane for each thread, so no two can disagree."""
    low = _words(slots, mask)
    if like.dtype.primitive_bitwidth == 64:
        return (low.to(tl.int64) | _words(slots + 1, mask).to(tl.int64) << 32).to(
            like.dtype, bitcast=True
        )
    else:
        return low.to(like.dtype, bitcast=True)


@triton.jit
def _words(slots: tl.tensor, mask: tl.tensor) -> tl.tensor:
    words, deadline = tl.load(slots, mask, other=1, volatile=True), tl.zeros([], tl.int64)
    while _spin.anyone(tl.max((words == 0).to(tl.int32)) != 0):
        words = tl.load(slots, words == 0, other=words, volatile=True)
        deadline, _ = _spin.overdue(deadline, _spin.TIMEOUT, None)
    return (words >> 32).to(tl.uint32)


class Config(NamedTuple):
    BLOCK: int | None = None
    num_warps: int | None = None


_LIMITS = Config(BLOCK=16384, num_warps=32)
_SHORT_ROW = 32  # elements, up to which the ragged ends of a row would be most of it
_MANY_ROWS = 2048  # enough to fill a GPU with a program for each
_LARGE = 2**22  # elements, which the L2 cache may not hold


def _choose(
    rows: int, reach: int, size: int, vector: int, ragged: bool, turned: bool, given: Config
) -> tuple[int, int, int, bool]:
    """BLOCK_R, BLOCK, num_warps, and whether one program walks all the tiles of its rows.

    The rules are drawn from sweeps. `size` is the bytes of a sum in the result.
    """
    whole = power_of_two(reach)
    most = (4096 if ragged else 8192) // (1 if size == 4 else 2)
    block, block_r, warps, walks = given.BLOCK or min(whole, most), 1, 2 if size == 2 else 4, False
    many = given == Config() and rows >= _MANY_ROWS
    if turned and rows >= 1024:  # a transposed matrix loads well only in tiles of many rows
        block = min(given.BLOCK or 128, whole, 1024)
        block_r, warps, walks = max(2048 // block, 16), 4 if size == 8 else 2, True
    elif many and size < 8 and reach > (most if size == 4 else 512):
        # Walking spares the look back, and short tiles hang less over the end of a row.
        block = 2048 if size == 4 else 512 if rows >= 4 * _MANY_ROWS else 1024
        warps, walks = block // 512, True
    elif block >= reach:  # a scan is cheapest where a row stays in one warp
        tile, per_warp = (1024, 256) if vector > 1 else (512, 512)
        block_r = min(power_of_two(rows), max(tile // block, 1))
        warps = warps_for(block_r * block, per_warp if block <= tile else 512)
    return block_r, block, given.num_warps or warps, walks


@planned
def _plan(x: Tensor, reverse: bool, config: Config) -> tuple[Plan, int]:
    """A launch, and the words of scratch that it needs."""
    shape, x_strides = x.shape or (1,), x.stride() or (1,)
    out_strides = layout.contiguous_strides(shape)
    rows, length = math.prod(shape[:-1]), shape[-1]
    # To `row_layout`, the scanned axis is the one that is indexed, and the others are flattened.
    first = [(strides[-1], *strides[:-1]) for strides in (out_strides, x_strides)]
    between = layout.row_layout(shape[:-1], first[0], first[1], itemsize=16)
    size = x.itemsize if x.is_floating_point() else 8  # in `out`
    widest = min(16 // size, config.BLOCK or 16)
    vector = math.gcd(widest, length)
    reach = length + widest - vector  # that of a row that starts as late as it can in a vector
    ragged = vector < widest and rows > 1 and length > _SHORT_ROW and x_strides[-1] == 1
    ragged &= length > 256 or power_of_two(reach) == power_of_two(length)
    vector, reach = (widest, reach) if ragged else (vector, length)
    turned = x_strides[-1] > 1 and between.src_strides[-1] == 1
    block_r, block, warps, walks = _choose(rows, reach, size, vector, ragged, turned, config)
    tiles, words = cdiv(reach, block), 2 if size == 8 else 1  # of 32 bits, in one sum
    counts = [1 if walks else tiles]
    while counts[-1] > 1:
        counts.append(cdiv(counts[-1], 32 * warps))
    levels, slots = len(counts) - 1, words * sum(counts[:-1])
    plan = Plan(
        cumsum_kernel,
        cdiv(rows, block_r) * counts[0],
        rows=rows,
        length=length,
        tiles=tiles,
        slots=slots,
        sizes=between.sizes,
        out_strides=between.dst_strides if rows > 1 else (out_strides[-1], 0),
        x_strides=between.src_strides if rows > 1 else (x_strides[-1], 0),
        CARRY=accumulator(x, tiles if walks else 1) if x.is_floating_point() else tl.int64,
        REVERSE=reverse,
        LEVELS=levels,
        GROUP=32 * warps,
        VECTOR=vector,
        RAGGED=ragged,
        ALIKE=x.is_contiguous(),
        BLOCK_R=block_r,
        BLOCK=block,
        num_warps=warps,
    )
    return plan, levels and 1 + rows * slots


_SUMMABLE = (
    *checks.FLOATS, torch.complex64, torch.complex128, torch.bool,
    torch.int8, torch.int16, torch.int32, torch.int64,
    torch.uint8, torch.uint16, torch.uint32, torch.uint64,
)  # fmt: skip


def check_arguments(x: Tensor) -> Tensor:
    """Gives `x` as autocast gives it to `torch.cumsum`, which it widens on a GPU only."""
    checks.data("x", x)
    if x.dtype not in _SUMMABLE:
        raise TypeError(f"x is {x.dtype}; use bool, an integer, or a float of 16 bits or more")
    narrow = x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if narrow and x.is_cuda and torch.is_autocast_enabled("cuda") else x


def _empty_sums(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if x.is_floating_point() else torch.int64)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.reverse, ctx.config = inputs


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _cumsum(grad, not ctx.reverse, ctx.config), None, None


@operator("cumsum", fake=_empty_sums, gradient=(_remember, _backward))
def _cumsum(x: Tensor, reverse: bool, config: Config) -> Tensor:
    if not x.numel():
        return _empty_sums(x)
    # The rows of a transposed matrix share their sectors, and too few of them cannot be walked.
    few = x.ndim == 2 and 1 < len(x) < 2 * _MANY_ROWS and x.numel() >= _LARGE
    if few and layout.by_columns(x.shape, x.stride()):
        x = transpose(x.detach().T)
    plan, scratch = _plan(x, reverse, config)
    out = _empty_sums(x)
    plan(out, x, zeroed_scratch(x, scratch))
    return out


torch.library.register_autocast("labkit::cumsum", "cuda", torch.float32)


@repeatable()
def cumsum(x: Tensor, *, config: checks.Config | None = None) -> Tensor:
    """`torch.cumsum(x, -1)` in one pass, with the same bits on every run. Differentiable.

    Args:
        x: Any shape and strides. Floats keep their dtype, and are summed in float32 or wider.
            Under CUDA's autocast, 16-bit floats give float32. Integers and bools give int64.
        config: Any of `BLOCK` (elements per tile) and `num_warps`.
    """
    x, sizes = check_arguments(x), checks.config(config, _LIMITS)
    if x.is_complex():
        return torch.complex(_cumsum(x.real, False, sizes), _cumsum(x.imag, False, sizes))
    return _cumsum(x, False, sizes)
