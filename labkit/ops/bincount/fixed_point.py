"""Sums of floats that do not depend on their order, because they are sums of integers.

A first pass finds each bin's largest exponent. Every value is then cut into one or two whole-number
digits on that bin's scale, small enough that all the values' digits fit in 64 bits together.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

_INFINITY = tl.constexpr(2047)  # as a peak; minus infinity is one more, and a NaN two more


def digits(count: int, dtype: torch.dtype) -> tuple[int, int]:
    """For a sum of `count` values: the bits in a digit, and how many digits a value needs."""
    bits = 62 - count.bit_length()
    wanted = 8 + (53 if dtype == torch.float64 else 24)  # eight more than the result has
    # Every value may lose what is cut off, and together they must lose under 2**-15 of the largest.
    wanted = max(wanted, count.bit_length() + 16)
    return bits, -(-wanted // bits)


@triton.jit
def peak(values: tl.tensor) -> tl.tensor:
    """Each value's exponent, or a code for inf or NaN. The first pass takes each bin's maximum."""
    own = _exponent(values)
    return own + (own == _INFINITY) * ((values < 0).to(tl.int32) + (values != values) * 2)


@triton.jit
def digit(values: tl.tensor, peaks: tl.tensor, number: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """For the later passes: digit `number`, from the top, on the scale of the value's bin."""
    raw, own = values.to(tl.float64).to(tl.int64, bitcast=True), _exponent(values)
    mantissa = (raw & (2**52 - 1)) + tl.where(own > 0, 2**52, 0)
    shift = (number + 1) * bits - 53 - (tl.maximum(peaks, 1) - tl.maximum(own, 1))
    distance = tl.minimum(tl.abs(shift), 63).to(tl.int64)
    moved = tl.where(shift >= 0, mantissa << distance, mantissa >> distance)
    magnitude = moved & ((tl.full([], 1, tl.int64) << bits) - 1)
    # A bin with a negative infinity only needs to know whether it has a positive one too.
    signed = tl.where(raw < 0, -magnitude, magnitude)
    return tl.where(peaks < _INFINITY, signed, (values == float("inf")).to(tl.int64))


@triton.jit
def _exponent(values: tl.tensor) -> tl.tensor:
    """As float64 stores it: 1023 for 1.0, and 0 for zero."""
    return (values.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 2047


def to_float(sums: Sequence[torch.Tensor], peaks: torch.Tensor, bits: int) -> torch.Tensor:
    """Put each bin's sums of digits back together, in float64."""
    parts = (total.double() * 2.0 ** (1 - (number + 1) * bits) for number, total in enumerate(sums))
    out = (peaks.long().clamp_(1, _INFINITY.value) << 52).view(torch.float64) * sum(parts)
    negative = torch.where(sums[0] == 0, -torch.inf, torch.nan)
    out = torch.where(peaks == _INFINITY.value + 1, negative, out)
    return out.masked_fill_(peaks > _INFINITY.value + 1, torch.nan)
