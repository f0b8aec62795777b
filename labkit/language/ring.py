"""A sliding window in registers.

A ring is a plain tuple of equally shaped blocks, oldest first. The compiler takes tuples apart,
so `ring[j]` with a constant `j` names a set of registers and costs nothing. A ring may be
carried round a loop as long as its length and types stay the same.
"""

import triton
import triton.language as tl


@triton.jit
def ring_zeros(LENGTH: tl.constexpr, BLOCK: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """A ring of `LENGTH` rows, each of `BLOCK` zeros."""
    ring: tl.tuple = ()
    for _ in tl.static_range(LENGTH):
        ring += (tl.zeros([BLOCK], dtype),)
    return ring


@triton.jit
def load_rows(
    ptrs: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    COUNT: tl.constexpr,
    mask: tl.tensor = True,
    dtype: tl.constexpr = None,
) -> tl.tuple:
    """Load `COUNT` rows, from row `first` on, as a tuple.

    Row `i` is at `ptrs + i * stride`. Rows before 0 or from `end` on, and lanes that `mask`
    switches off, are zeros and touch no memory. With `dtype`, the rows are converted to it.
    """
    ptrs += tl.cast(first, tl.int64) * stride
    # Which of the rows exist, worked out once: comparing 64-bit row numbers costs twice as much.
    low = tl.minimum(tl.maximum(-first, 0), COUNT).to(tl.int32)
    high = tl.minimum(tl.maximum(end - first, 0), COUNT).to(tl.int32)
    rows: tl.tuple = ()
    for i in tl.static_range(COUNT):
        row = tl.load(ptrs, mask=mask & ((i >= low) & (i < high)), other=0)
        if dtype is not None:
            row = row.to(dtype)
        rows += (row,)
        ptrs += stride
    return rows


@triton.jit
def columns(tile: tl.tensor) -> tl.tuple:
    """The columns of a 2-D block, as a tuple of rows: per-channel taps from a tile of weights."""
    if tile.shape[1] == 1:
        result = (tl.reshape(tile, [tile.shape[0]]),)
    else:
        halves = tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2])
        left, right = tl.split(tl.permute(halves, [0, 2, 1]))
        result = columns(left) + columns(right)
    return result


@triton.must_use_result("It gives a new ring, so assign it: ring = ...")
@triton.jit
def ring_push(ring: tl.tuple, row: tl.tensor) -> tl.tuple:
    """The ring without its oldest row, and with `row`, in the ring's type, as its newest."""
    return ring[1:] + (row.to(ring[0].dtype),)


@triton.jit
def ring_dot(ring: tl.tuple, taps: tl.tuple, start: tl.tensor = None) -> tl.tensor:
    """`start + ring[0] * taps[0] + ring[1] * taps[1] + ...`. A tap is a scalar or a row."""
    tl.static_assert(len(ring) == len(taps), "ring_dot needs one tap for each row of the ring")
    total = ring[0] * taps[0]
    if start is not None:
        total = tl.fma(ring[0], taps[0], start)
    for j in tl.static_range(1, len(ring)):
        total = tl.fma(ring[j], taps[j], total)
    return total
