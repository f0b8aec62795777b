"""Groups a copy's pairs of indices by their destination, for very many narrow rows.

Writing a few bytes to a random place is the slowest thing that memory does. One digit of a radix
sort puts the pairs in buckets, each for a short stretch of the table, so that neighbours are
written at about the same time and meet in the cache. A repeated destination can then be looked
for in shared memory, a bucket at a time, which is far quicker than an atomic on global memory.
"""

import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import alarms, layout
from labkit._runtime.launch import Plan, launch_all, planned
from labkit.language import bins as shared
from labkit.language._spin import wait_for_earlier_launch
from labkit.ops.rows import radix

_MANY_ROWS = 2**20
_CACHED = 2**24  # bytes of a table that stays in the L2 cache, in whatever order it is written
_LONGEST = 2**radix.MOST_BITS * 8 * shared.BUDGET  # rows, so that a bucket's bits fit


@triton.jit
def check_kernel(
    flag_ptr: tl.tensor, host_flag_ptr: tl.tensor, items_ptr: tl.tensor, groups_ptr: tl.tensor,
    GROUPS: tl.constexpr, BUCKETS: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add a bit for each destination. A repeat carries, which leaves fewer bits than were added."""
    wait_for_earlier_launch()
    bucket, b = tl.program_id(0), tl.arange(0, BUCKETS)
    sizes = tl.sum(tl.load(groups_ptr + tl.arange(0, GROUPS)[:, None] * BUCKETS + b), 0)
    start, end = tl.sum(tl.where(b < bucket, sizes, 0)), tl.sum(tl.where(b <= bucket, sizes, 0))
    seen, added = ll.shared_bins(WORDS, tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(start, end, BLOCK):
        i = first + tl.arange(0, BLOCK)
        item = tl.load(items_ptr + i, i < end, -1)
        dst_row, src_row = (item >> 32).to(tl.int32), (item << 32 >> 32).to(tl.int32)
        copied = (dst_row >= 0) & (src_row >= 0)
        seen.add(dst_row // 32 % WORDS, 1 << dst_row % 32, copied)
        added += copied | (src_row == radix.BAD_PAIR)  # a bad pair counts, though it adds no bit
    if tl.sum(radix.set_bits(seen.read())) != tl.sum(added):
        tl.store(flag_ptr, 1)
        tl.store(host_flag_ptr, 1)


def help_with(dst: Tensor, src: Tensor, count: int, checks: bool) -> bool:
    """Whether the sort costs less than it saves, by rules drawn from sweeps."""
    if len(dst) >= _LONGEST or max(len(src), count) > radix.LIMIT or count < _MANY_ROWS:
        return False
    sectors, rest = divmod(dst[:1].nbytes, layout.SECTOR)
    gains = sectors < (8 if rest else 4 if checks else 2)
    return gains and layout.extent(dst) >= _CACHED


def ends_to_fetch(dst: Tensor, count: int) -> int:
    """How many ends of a row are likely to leave a sector partly written."""
    row, sectors = dst[:1].nbytes, layout.extent(dst) // layout.SECTOR
    if row % layout.SECTOR == 0 or count > 4 * sectors:  # then other rows fill it, or fetch it
        return 0
    return 1 if row < layout.SECTOR else 2


@planned
def _plan(groups: Tensor, shift: int) -> Plan:
    rows, buckets = groups.shape
    sizes = {"GROUPS": rows, "BUCKETS": buckets, "WORDS": max(2**shift // 32, 1), "BLOCK": 4096}
    return Plan(check_kernel, buckets, **sizes, num_warps=16, launch_pdl=True)


def by_destination(
    dst_rows: Tensor, dst_len: int, src_rows: Tensor, src_len: int, pad: int | None,
    alarm: alarms.Alarm | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The same pairs, bucket by bucket. An index that is `pad` or out of range becomes negative.

    Sets the `alarm`, if given, for an index out of range or a repeated destination.
    """
    bits = radix.USUAL_BITS if dst_len < _LONGEST // 2 else radix.MOST_BITS
    shift = max(dst_len.bit_length() - bits, 0)
    top_digit = range(shift, shift + 1, bits)
    others = src_rows, src_len
    launches, items, groups = radix.sort(dst_rows, dst_len, pad, top_digit, others=others)
    if alarm:
        launches.append((_plan(groups, shift), (alarm.device_flag, alarm.host_flag, items, groups)))
    launch_all(launches)
    if alarm:
        alarm.mark_end_of_checks()
    return radix.halves(items)
