"""Adds up equal indices in registers, since atomics on one bin would take turns."""

import triton
import triton.language as tl


@triton.jit
def probe(index_ptr: tl.tensor, stride: tl.tensor, n: tl.tensor) -> tl.tuple:
    """Look at 32 pairs of neighbours, for two things.

    Returns whether the indices come in runs, as sorted ones do. And a bin that takes many of them,
    as padding does, or -1 if there is none.
    """
    i = tl.arange(0, 32).to(tl.int64) * (n - 1) // 32
    sample = tl.load(index_ptr + i * stride)
    equal = sample == tl.load(index_ptr + tl.minimum(i + 1, n - 1) * stride)
    bins = (sample & 2**31 - 1).to(tl.int32)
    times = tl.sum((bins[:, None] == bins[None, :]).to(tl.int32), 1)
    busiest = tl.max(tl.where(times >= tl.maximum(tl.max(times), 3), bins, -1))
    return tl.sum(equal.to(tl.int32)) >= 26, busiest


@triton.jit
def merge_bin(
    in_bin: tl.tensor, values: tl.tensor, live: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    """New values and a new mask. In each group of lanes, those `in_bin` leave all to the first."""
    SHAPE: tl.constexpr = (values.numel // SIZE, SIZE)
    chosen, grouped = in_bin.reshape(SHAPE), values.reshape(SHAPE)
    lane = tl.arange(0, SIZE)[None, :]
    total = tl.sum(tl.where(chosen, grouped, 0), 1, keep_dims=True)
    dropped = chosen & (lane > tl.min(tl.where(chosen, lane, SIZE), 1, keep_dims=True))
    return tl.where(chosen, total, grouped).reshape(live.shape), live & ~dropped.reshape(live.shape)


@triton.jit
def merge(
    index: tl.tensor, values: tl.tensor, live: tl.tensor, OP: tl.constexpr, SHARE: tl.constexpr
) -> tl.tuple:
    """New values and a new mask. A group of lanes with one index leaves all to its first lane."""
    key = tl.where(live, index, -1)
    values = tl.where(live, values, 0)
    values, live = _merge_groups(key, values, live, OP, SHARE)  # a thread's lanes
    return _merge_groups(key, values, live, OP, 32 * SHARE)  # and a warp's


@triton.jit
def _merge_groups(
    key: tl.tensor, values: tl.tensor, live: tl.tensor, OP: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    if key.numel < SIZE:
        return values, live
    else:
        GROUPS: tl.constexpr = key.numel // SIZE
        keys, grouped = key.reshape(GROUPS, SIZE), values.reshape(GROUPS, SIZE)
        same = (tl.min(keys, 1) == tl.max(keys, 1))[:, None]
        total = (tl.sum(grouped, 1) if OP == "add" else tl.max(grouped, 1))[:, None]
        dropped = same & (tl.arange(0, SIZE) > 0)[None, :]
        grouped = tl.where(dropped, 0, tl.where(same, total, grouped))
        return grouped.reshape(key.shape), live & ~dropped.reshape(key.shape)
