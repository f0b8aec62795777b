"""Sorts a gather's indices, keeping equal ones in their order, for its backward pass.

PyTorch's sort is the quickest for millions of indices, but its dozen launches take longer than the
rest of a usual backward pass. So a few thousand indices are ranked by comparing all pairs, and up
to a million go through a radix sort that has two launches for each digit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime.launch import Plan, cdiv, planned
from labkit.language import bins as shared

_MOST_RANKED = 4096
_MOST_BY_DIGITS = 2**20
_DIGIT_BITS = 9
_MOST_PROGRAMS = 128  # of the radix sort. Each reads the counts of all the others
_WARPS = tl.constexpr(8)


@triton.jit
def _key(row: tl.tensor, length: tl.tensor, pad: tl.tensor) -> tl.tensor:
    """An index that is padding or out of range gets the key -1."""
    return tl.where((row >= 0) & (row < length) & (row != pad), row, -1)


@triton.jit(do_not_specialize=["count", "length", "pad"])
def keys_kernel(
    keys_ptr: tl.tensor, order_ptr: tl.tensor, rows_ptr: tl.tensor,
    count: tl.tensor, length: tl.tensor, pad: tl.int64, stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turn indices into sort keys. Given an `order` to fill, sort them too."""
    KEY: tl.constexpr = keys_ptr.dtype.element_ty
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    keys, place = _key(tl.load(rows_ptr + i * stride, i < count, 0), length, pad).to(KEY), i
    if order_ptr is not None:  # a key's place is the number of keys that come before it
        earlier = tl.zeros([BLOCK, 512], tl.int32)
        for start in range(0, count, 512):
            j = start + tl.arange(0, 512)[None, :]
            others = tl.load(rows_ptr + j.to(tl.int64) * stride, j < count, 0)
            others = _key(others, length, pad).to(KEY)
            first = (others < keys[:, None]) | (others == keys[:, None]) & (j < i[:, None])
            earlier += (first & (j < count)).to(tl.int32)
        place = tl.sum(earlier, 1).to(tl.int64)
        tl.store(order_ptr + place, i, mask=i < count)
    tl.store(keys_ptr + place, keys, mask=i < count)


@triton.jit(do_not_specialize=["count", "length", "pad", "stride", "share", "shift"])
def digit_kernel(
    counts_ptr: tl.tensor, out_ptr: tl.tensor, items_ptr: tl.tensor,
    count: tl.tensor, length: tl.tensor, pad: tl.int64, stride: tl.tensor,
    share: tl.tensor, shift: tl.tensor, DIGITS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Count the digits of each warp's `share` of the items. Or, given `out`, sort by the counts.

    `counts[p, w, d]` is how often digit `d` comes up in warps 0 to `w` of program `p`.
    """
    program, warp = tl.program_id(0), tl.arange(0, _WARPS)[:, None]
    lane, d = tl.arange(0, LANES)[None, :], tl.arange(0, DIGITS)[None, :]
    own_counts = counts_ptr + (program * _WARPS + warp) * DIGITS + d
    i = (program * _WARPS + warp) * share + lane
    end = tl.minimum(i - lane + share, count)
    upcoming = tl.load(items_ptr + i.to(tl.int64) * stride, i < end, 0)
    places = ll.shared_bins(_WARPS * DIGITS, tl.int32)  # where a warp puts its next of each digit
    if out_ptr is not None:
        holders = ll.shared_bins(_WARPS * DIGITS, tl.int32)  # a bit for each lane with that digit
        in_warps = tl.load(own_counts - DIGITS, warp > 0, 0)
        places.add(warp * DIGITS + d, _first_places(counts_ptr, DIGITS) + in_warps)

    for _ in range(0, share, LANES):
        # An item is a key above its position. For the lowest digit, they are made from the indices.
        item = upcoming.to(tl.int64)
        item = tl.where(shift == 0, _key(item, length, pad) << 32 | i, item)
        upcoming = tl.load(items_ptr + (i + LANES).to(tl.int64) * stride, i + LANES < end, 0)
        cell = warp * DIGITS + ((item >> 32).to(tl.int32) + 1 >> shift & DIGITS - 1)
        if out_ptr is not None:
            holders.add(cell, 1 << lane, i < end)
            tl.debug_barrier()
            earlier = shared.peek(holders, cell) & (1 << lane) - 1
            rank = tl.inline_asm_elementwise(
                "popc.b32 $0, $1;", "=r,r", [earlier], tl.int32, True, 1
            )
            tl.store(out_ptr + shared.peek(places, cell) + rank, item, i < end)
            tl.debug_barrier()
            holders.add(cell, -(1 << lane), i < end)
        places.add(cell, 1, i < end)
        i += LANES
    if out_ptr is None:
        tl.store(own_counts, tl.cumsum(places.read(warp * DIGITS + d), 0))


@triton.jit
def _first_places(counts_ptr: tl.tensor, DIGITS: tl.constexpr) -> tl.tensor:
    """For each digit: all the items with a smaller one, and those with it in earlier programs."""
    ROWS: tl.constexpr = 16384 // DIGITS
    everywhere, earlier = tl.zeros([1, DIGITS], tl.int32), tl.zeros([1, DIGITS], tl.int32)
    for first in range(0, tl.num_programs(0), ROWS):
        p = first + tl.arange(0, ROWS)[:, None]
        totals = counts_ptr + (p * _WARPS + _WARPS - 1) * DIGITS + tl.arange(0, DIGITS)[None, :]
        counts = tl.load(totals, p < tl.num_programs(0), 0)
        everywhere += tl.sum(counts, 0, keep_dims=True)
        earlier += tl.sum(tl.where(p < tl.program_id(0), counts, 0), 0, keep_dims=True)
    return tl.cumsum(everywhere, 1) - everywhere + earlier


@planned
def _keys_plan(rows: Tensor, length: int, pad: int) -> Plan:
    block = 8 if len(rows) <= _MOST_RANKED else 1024
    sizes = {"count": len(rows), "length": length, "stride": rows.stride(0), "BLOCK": block}
    return Plan(keys_kernel, cdiv(len(rows), block), pad=pad, **sizes)


@planned
def _digit_plans(rows: Tensor, length: int, pad: int) -> list[list[Plan]]:
    """For each digit, from the lowest: the launch that counts, and the one that sorts."""
    passes = cdiv(length.bit_length(), _DIGIT_BITS)
    bits, warps = max(cdiv(length.bit_length(), passes), 7), _WARPS.value
    share = 32 * max(cdiv(len(rows), 32 * warps * _MOST_PROGRAMS), 2)
    same = {"count": len(rows), "length": length, "pad": pad, "share": share, "DIGITS": 2**bits}
    return [
        [
            Plan(
                digit_kernel,
                cdiv(len(rows), warps * share),
                stride=1 if shift else rows.stride(0),
                shift=shift,
                LANES=lanes,
                num_warps=warps,
                **same,
            )
            for lanes in (128, 32)
        ]
        for shift in range(0, length.bit_length(), bits)
    ]


def sorted_keys(rows: Tensor, length: int, pad: int | None) -> tuple[Tensor, Tensor]:
    """The keys in order, and where each came from. The two have the same stride."""
    count, pad = len(rows), -1 if pad is None else pad
    if _MOST_RANKED < count <= _MOST_BY_DIGITS and length < 2**31:
        items = rows
        for tally, sort in _digit_plans(rows, length, pad):
            cells = tally.programs * _WARPS.value * tally.arguments["DIGITS"]
            counts = rows.new_empty(cells, dtype=torch.int32)
            out = rows.new_empty(count, dtype=torch.int64)
            tally(counts, None, items)
            sort(counts, out, items)
            items = out
        halves = items.view(torch.int32)
        return halves[1::2], halves[::2]
    # A narrower key takes PyTorch fewer passes.
    dtype = torch.int16 if length < 2**15 else torch.int32 if length < 2**31 else torch.int64
    keys = rows.new_empty(count, dtype=dtype)
    order = rows.new_empty(count, dtype=torch.int64) if count <= _MOST_RANKED else None
    _keys_plan(rows, length, pad)(keys, order, rows)
    return keys.sort(stable=True) if order is None else (keys, order)
