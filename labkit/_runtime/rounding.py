"""How long a running sum may stay in float32.

Each add may round by 2**-24 of the total, and many small values after a large one all round the
same way. So what bounds the error is the most adds that any one value passes through.
"""

import torch
import triton.language as tl

LONGEST_CHAIN = 512  # adds. Three such sums in a row are still within 1e-4


def accumulator(values: torch.Tensor, adds: int) -> tl.dtype:
    """The type in which a kernel should make so many `adds` of these floats, one after another."""
    return tl.float64 if values.dtype == torch.float64 or adds > LONGEST_CHAIN else tl.float32
