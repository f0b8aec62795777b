"""Adds up runs of equal indices in registers, since atomics on one bin would take turns."""

import triton
import triton.language as tl


@triton.jit
def probe(index_ptr: tl.tensor, stride: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether `count` indices look to come in runs, as sorted ones do, by a few pairs of them."""
    equal = 0
    for part in tl.static_range(4):
        i = (count - 1).to(tl.int64) * part // 4
        equal += tl.load(index_ptr + i * stride) == tl.load(
            index_ptr + tl.minimum(i + 1, count - 1) * stride
        )
    return equal == 4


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
