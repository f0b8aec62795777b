"""Keeps float32 bins in shared memory from drifting, however many values they take.

An atomic add gives back what the bin held, so its rounding error can be worked out exactly. An
error of up to 2**-14 of the value added is let pass, and all those come to at most 2**-14 of the
sum. A larger one goes to the float64 bins in global memory. The bin's total goes with it, so that
the next values are added to a small number again, and such spills stay rare.
"""

import triton
import triton.language as tl

from labkit.language import bins as shared

_TOLERATED = tl.constexpr(2.0**-14)


@triton.jit
def add(bins: shared.SharedBins, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Add to the bins. Gives what must be added in global memory too, and in which lanes."""
    before = shared.update(bins, "fetch_add", index, values, mask)
    # This is exact if `before` is the larger, and is otherwise too small to matter.
    lost = values - ((before + values) - before)
    spills = mask & (tl.abs(lost) > tl.abs(values) * _TOLERATED) & (tl.abs(lost) < float("inf"))
    return shared.update(bins, "fetch_xchg", index, 0, spills) + lost, spills
