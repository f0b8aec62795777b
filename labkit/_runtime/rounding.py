"""How long a running sum may stay in float32, and how to add to one in memory.

Each add may round by 2**-24 of the total, and many small values after a large one all round the
same way. So what bounds the error is the most adds that any one value passes through.
"""

import torch
import triton
import triton.language as tl

LONGEST_CHAIN = 512  # adds. Three such sums in a row are still within 1e-4
_TINY = tl.constexpr(2.0**-100)  # beside anything larger, a subnormal number is rounded away


def accumulator(values: torch.Tensor, adds: int) -> tl.dtype:
    """The type in which a kernel should make so many `adds` of these floats, one after another."""
    return tl.float64 if values.dtype == torch.float64 or adds > LONGEST_CHAIN else tl.float32


@triton.jit
def atomic_add(sums_ptr: tl.tensor, i: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """`sums[i] += values`, however small. A float32 atomic would take subnormal numbers for 0."""
    values = values.to(sums_ptr.dtype.element_ty)
    if values.dtype == tl.float32:
        tiny = mask & (tl.abs(values) < _TINY)
        mask, tiny = mask & ~tiny, tiny & (values != 0)
        words_ptr, held = sums_ptr.to(tl.pointer_type(tl.int32)), tl.zeros(values.shape, tl.int32)
        while tl.max(tiny.to(tl.int32)) > 0:  # lanes that are done swap a word for itself
            added = (held.to(tl.float32, bitcast=True) + values).to(tl.int32, bitcast=True)
            ptrs, wanted = words_ptr + tl.where(tiny, i, 0), tl.where(tiny, added, held)
            found = tl.atomic_cas(ptrs, held, wanted, sem="relaxed")
            tiny, held = tiny & (found != held), found
    tl.atomic_add(sums_ptr + i, values, mask, sem="relaxed")
