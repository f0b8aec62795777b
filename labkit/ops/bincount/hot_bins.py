"""Chooses which of many bins a program keeps in shared memory: those that its first block hits.

Bin `b` can only be in slot `b % SLOTS`. Of the lanes that want a slot, the last gets it, so a bin's
chance follows how often it comes up. In text, a few thousand words then take most of the adds.
"""

import triton
import triton.language as tl

import labkit.language as ll
from labkit.language import bins as shared

_TAG_BITS = tl.constexpr(16)  # of a tag, for `b // SLOTS`. The lane's number is above them


@triton.jit
def choose(
    index_ptr: tl.tensor, stride: tl.tensor, start: tl.tensor, n: tl.tensor,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> shared.SharedBins:  # fmt: skip
    tags = ll.shared_bins(SLOTS, tl.int32)
    for first in range(0, 2 * SLOTS, BLOCK):
        lane = first + tl.arange(0, BLOCK)
        index = tl.load(index_ptr + (start + lane) * stride, mask=start + lane < n, other=-1)
        tag = lane << _TAG_BITS | (index // SLOTS).to(tl.int32) % (1 << _TAG_BITS)
        shared.update(tags, "max", index % SLOTS, tag, index >= 0)
    tl.debug_barrier()
    return tags  # type: ignore[no-any-return]


@triton.jit
def bin_at(tags: shared.SharedBins, slot: tl.tensor) -> tl.tensor:
    return shared.peek(tags, slot) % (1 << _TAG_BITS) * tags.count + slot
