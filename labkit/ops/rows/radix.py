"""A radix sort of row indices, which keeps equal ones in their order.

What is sorted is an item: an int64 with a key in its upper half, and in its lower half a value that
goes with the key. The key is a row index, or -1 for one to skip. Each digit, from the lowest, takes
two launches. In the first, every program counts the digits in its share of the items. In the
second, it works out from all the counts where its items belong, and puts them there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import indices, zeroing
from labkit._runtime.indices import is_used
from labkit._runtime.launch import Launch, Plan, cdiv, planned, processors
from labkit.language import bins as shared
from labkit.language._spin import wait_for_earlier_launch

USUAL_BITS, MOST_BITS = 8, 9  # of a digit. More would not fit in shared memory
LIMIT = 2**30  # of items, and of rows
BAD_PAIR = tl.constexpr(-2)  # the value of an item if either of its indices is out of range
_STEP = tl.constexpr(256)  # items that a program ranks at once, one for each thread
_TILE = tl.constexpr(2048)  # items that it puts in order before it stores them
_GROUP = tl.constexpr(16)  # programs whose counts are also kept as one sum


@triton.jit
def key_of(row: tl.tensor, length: tl.tensor, pad: tl.tensor, padded: tl.tensor) -> tl.tensor:
    """An index that is padding or out of range gets the key -1."""
    return tl.where(is_used(row, (row >= 0) & (row < length), pad, padded), row, -1)


@triton.jit
def set_bits(word: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], tl.int32, True, 1)


@triton.jit(
    do_not_specialize=[
        "count", "length", "other_length", "pad", "padded", "fresh",
        "share", "shift", "programs", "words", "piece",
    ]
)  # fmt: skip
def digit_kernel(
    out_ptr: tl.tensor, items_ptr: tl.tensor, others_ptr: tl.tensor,
    last_ptr: tl.tensor,  # the last digit's `out`
    counts_ptr: tl.tensor, groups_ptr: tl.tensor, disorder_ptr: tl.tensor, zeros_ptr: tl.tensor,
    count: tl.tensor, length: tl.tensor, other_length: tl.tensor, pad: tl.int64, padded: tl.tensor,
    fresh: tl.tensor,  # whether `items` are still row indices
    share: tl.tensor, shift: tl.tensor, programs: tl.tensor, words: tl.tensor, piece: tl.tensor,
    DIGITS: tl.constexpr, COUNTS: tl.constexpr,
) -> None:  # fmt: skip
    """Either launch of a digit. If the very first finds no disorder, the others do little.

    `counts[0, p, d]` is how often digit `d` comes up in program `p`'s share, and `counts[t, p, d]`
    in its t-th tile. `groups[g, d]` is the same for group `g` of programs.
    """
    wait_for_earlier_launch()
    program = tl.program_id(0)
    if program >= programs:  # the sort leaves memory idle, so the rest of the programs use it
        zeroing.fill(zeros_ptr, words, piece + program - programs)
        return
    start, end = program * share, tl.minimum(program * share + share, count)
    d = tl.arange(0, DIGITS)
    tables = counts_ptr + program * DIGITS + d, groups_ptr + d, programs
    rules = fresh, length, other_length, pad, padded
    if COUNTS:
        if tl.load(disorder_ptr, fresh == 0, 1):
            _count(items_ptr, disorder_ptr, start, end, count, rules, shift, *tables)
    elif tl.load(disorder_ptr):
        _place(out_ptr, items_ptr, others_ptr, start, end, rules, shift, *tables)
    elif fresh:
        for first in range(start, end, _TILE // 2):
            i = first + tl.arange(0, _TILE // 2)
            tl.store(last_ptr + i, _item(*_load(items_ptr, others_ptr, i, end), *rules), i < end)


@triton.jit
def _load(items_ptr: tl.tensor, others_ptr: tl.tensor, i: tl.tensor, end: tl.tensor) -> tl.tuple:
    item = tl.load(items_ptr + i, i < end, 0)
    return item, i if others_ptr is None else tl.load(others_ptr + i, i < end, 0).to(tl.int64)


@triton.jit
def _item(
    loaded: tl.tensor, value: tl.tensor, fresh: tl.tensor, length: tl.tensor,
    other_length: tl.tensor, pad: tl.tensor, padded: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A `fresh` item is made from a row index, and its position or else a second row index."""
    loaded = loaded.to(tl.int64)
    key = key_of(loaded, length, pad, padded)
    if value.dtype == tl.int64:
        other = key_of(value, other_length, pad, padded)
        bad = is_used(loaded, key < 0, pad, padded) | is_used(value, other < 0, pad, padded)
        value = tl.where(bad, BAD_PAIR, other) & 2**32 - 1
    return tl.where(fresh != 0, key << 32 | value, loaded)


@triton.jit
def _digit(item: tl.tensor, shift: tl.tensor, DIGITS: tl.constexpr) -> tl.tensor:
    return ((item >> 32).to(tl.int32) + 1) >> shift & DIGITS - 1


@triton.jit
def _count(
    items_ptr: tl.tensor, disorder_ptr: tl.tensor, start: tl.tensor, end: tl.tensor,
    count: tl.tensor, rules: tl.tuple, shift: tl.tensor,
    count_ptrs: tl.tensor, group_ptrs: tl.tensor, programs: tl.tensor,
) -> None:  # fmt: skip
    DIGITS: tl.constexpr = count_ptrs.numel
    i = start + tl.arange(0, _TILE)
    upcoming = tl.load(items_ptr + i, i < end, 0)
    seen, so_far = ll.shared_bins(DIGITS, tl.int32), tl.zeros([DIGITS], tl.int32)
    in_order = rules[0] != 0  # only fresh items are looked at, and only until two are out of order
    for tile in range(tl.cdiv(end - start, _TILE)):
        items = _item(upcoming, 0 * i, *rules)
        if in_order:
            has_next = (i < end) & (i + 1 < count)
            following = _item(tl.load(items_ptr + i + 1, has_next, 0), 0 * i, *rules)
            in_order = tl.max((has_next & (following >> 32 < items >> 32)).to(tl.int32)) == 0
        upcoming = tl.load(items_ptr + i + _TILE, i + _TILE < end, 0)
        seen.add(_digit(items, shift, DIGITS), 1, i < end)
        before, so_far = so_far, seen.read()
        tl.store(count_ptrs + (tile + 1) * programs * DIGITS, so_far - before)
        i += _TILE
    tl.store(count_ptrs, so_far)
    tl.atomic_add(group_ptrs + tl.program_id(0) // _GROUP * DIGITS, so_far, sem="relaxed")
    tl.atomic_or(disorder_ptr, 1, (rules[0] != 0) & ~in_order, sem="relaxed")


@triton.jit
def _place(
    out_ptr: tl.tensor, items_ptr: tl.tensor, others_ptr: tl.tensor,
    start: tl.tensor, end: tl.tensor, rules: tl.tuple, shift: tl.tensor,
    count_ptrs: tl.tensor, group_ptrs: tl.tensor, programs: tl.tensor,
) -> None:  # fmt: skip
    """A scattered store costs a request for each item, so a tile is first sorted on the chip."""
    DIGITS: tl.constexpr = count_ptrs.numel
    t, d = tl.arange(0, _STEP), tl.arange(0, DIGITS)
    ring = _load_tile(items_ptr, others_ptr, start + t, end)
    counts = tl.load(count_ptrs + programs * DIGITS)
    firsts = _first_places(count_ptrs, group_ptrs, programs)
    ordered = shared.unfilled(_TILE, tl.int64)
    places = shared.unfilled(DIGITS, tl.int32)  # where in `ordered` the next of each digit goes
    moves = shared.unfilled(DIGITS, tl.int32)  # from there to its place in `out`
    holders = ll.shared_bins(_STEP // 32 * DIGITS, tl.int32)
    for tile in range(tl.cdiv(end - start, _TILE)):
        left, starts = tl.minimum(end - start, _TILE), tl.cumsum(counts, 0) - counts
        shared.poke(places, d, starts, True)
        shared.poke(moves, d, firsts - starts, True)
        for step in range(0, left, _STEP):
            item, live = _item(*ring[0], *rules), step + t < left
            ring = ring[1:] + ring[:1]
            place = _claim(_digit(item, shift, DIGITS), live, places, holders)
            shared.poke(ordered, place, item, live)
        firsts += counts
        start += _TILE
        ring = _load_tile(items_ptr, others_ptr, start + t, end)
        counts = tl.load(count_ptrs + (tile + 2) * programs * DIGITS, start < end, 0)
        tl.debug_barrier()
        for step in range(0, left, 2 * _STEP):
            k = step + tl.arange(0, 2 * _STEP)
            item = shared.peek(ordered, tl.where(k < left, k, -1))
            tl.store(out_ptr + k + shared.peek(moves, _digit(item, shift, DIGITS)), item, k < left)
        tl.debug_barrier()


@triton.jit
def _load_tile(
    items_ptr: tl.tensor, others_ptr: tl.tensor, i: tl.tensor, end: tl.tensor
) -> tl.tuple:
    steps: tl.tuple = ()
    for step in tl.static_range(0, _TILE, _STEP):
        steps += (_load(items_ptr, others_ptr, i + step, end),)
    return steps


@triton.jit
def _first_places(count_ptrs: tl.tensor, group_ptrs: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """For each digit: all the items with a smaller one, and those with it in earlier programs."""
    DIGITS: tl.constexpr = count_ptrs.numel
    program, g = tl.program_id(0), tl.arange(0, _GROUP)[:, None]
    earlier = tl.load(count_ptrs - (g + 1) * DIGITS, g < program % _GROUP, 0)
    groups = tl.load(group_ptrs + g * DIGITS, g * _GROUP < programs, 0)
    everywhere = tl.sum(groups, 0)
    earlier = tl.sum(earlier + tl.where(g < program // _GROUP, groups, 0), 0)
    return tl.cumsum(everywhere, 0) - everywhere + earlier


@triton.jit
def _claim(
    digit: tl.tensor, live: tl.tensor, places: shared.SharedBins, holders: shared.SharedBins
) -> tl.tensor:
    """Give each lane the next place of its digit, in the order of the lanes.

    Every lane sets its own bit among its digit's `holders`, and counts the bits before it.
    """
    word, bit = tl.arange(0, _STEP) // 32, 1 << tl.arange(0, _STEP) % 32
    cell = word * places.count + digit
    holders.add(cell, bit, live)
    tl.debug_barrier()
    own = shared.peek(holders, cell)
    place = shared.peek(places, digit) + set_bits(own & bit - 1)
    for back in tl.static_range(1, _STEP // 32):  # before the first word, a peek gives 0
        place += set_bits(shared.peek(holders, cell - back * places.count))
    tl.debug_barrier()
    is_first = live & (own & bit - 1 == 0)  # it acts for its word, so that atomics seldom queue
    holders.add(cell, -own, is_first)
    places.add(digit, set_bits(own), is_first)
    return place


@planned
def _plans(
    rows: Tensor, length: int, other_length: int, pad: int | None, shifts: range, words: int
) -> list[list[Plan]]:
    """For each digit: the launch that counts, and the one that places."""
    count, step, sms = len(rows), _STEP.value, processors(rows.device)
    most = min(sms if count <= sms * _TILE.value // 2 else 2 * sms, _GROUP.value**2)
    share = step * cdiv(count, step * most)
    programs, pieces = cdiv(count, share), cdiv(zeroing.pieces(words), 2 * len(shifts))
    sizes = {"count": count, "length": length, "other_length": other_length, "share": share}
    return [
        [
            Plan(
                digit_kernel,
                programs + pieces,
                **sizes,
                **indices.padding(pad),
                fresh=int(n == 0),
                shift=shift,
                programs=programs,
                words=words,
                piece=(2 * n + counts) * pieces,
                DIGITS=2**shifts.step,
                COUNTS=counts,
                num_warps=step // 32,
                launch_pdl=True,
            )
            for counts in (True, False)
        ]
        for n, shift in enumerate(shifts)
    ]


def sort(
    rows: Tensor, length: int, pad: int | None, shifts: range, *,
    others: tuple[Tensor, int] | None = None, clear: Tensor | None = None,
) -> tuple[list[Launch], Tensor, Tensor]:  # fmt: skip
    """Launches that sort by the digits of `key + 1` at `shifts`, and fill `clear` with zeros.

    The values are the rows' positions, or the keys of `others`: row indices, and their table's
    length. Also returns where the sorted items will be, and the lowest digit's `groups`.
    """
    items = rows.contiguous()
    carried, other_length = (others[0].contiguous(), others[1]) if others else (None, 0)
    zeros = zeroing.words(items[:0] if clear is None else clear)
    plans = _plans(items, length, other_length, pad, shifts, len(zeros))
    programs, share, digits = (plans[0][0].arguments[k] for k in ("programs", "share", "DIGITS"))
    counts = rows.new_empty((1 + cdiv(share, _TILE.value), programs, digits), dtype=torch.int32)
    *groups, disorder = counts.new_zeros((len(plans) + 1, _GROUP.value, digits))
    outs = [rows.new_empty(len(rows), dtype=torch.int64) for _ in plans[:2]]
    launches: list[Launch] = []
    for n, both in enumerate(plans):  # the two buffers take turns, so that the first has the result
        out = outs[(len(plans) - 1 - n) % 2]
        tensors = out, items, carried, outs[0], counts, groups[n], disorder, zeros
        launches += [(plan, tensors) for plan in both]
        items, carried = out, None
    return launches, items, groups[0]


def halves(items: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the keys and of the values."""
    words = items.view(torch.int32)
    return words[1::2], words[::2]
