"""Elementwise kernels, and ones that only move data."""

import triton
import triton.language as tl
from torch import bfloat16, float16, float64, int32
from triton import cdiv

from tools.estimates.kernels.case import (
    FLAT,
    FLAT_DEAR,
    TILES,
    case,
    table,
)


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    tl.store(out + i, tl.load(x + i, mask) + tl.load(y + i, mask), mask)


@case(lambda t: (t.data(2**24), t.data(2**24), t.data(2**24)), FLAT)
def add(x, y, out, **s):
    return add_kernel[(cdiv(len(x), s["BLOCK"]),)](x, y, out, len(x), **s)


@triton.jit
def waves_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    v = tl.load(x + i, mask).to(tl.float32)
    tl.store(out + i, tl.sin(v) + 0.5 * tl.cos(3.0 * v), mask)


@case(lambda t: (t.data(24_000_000, dtype=float16), t.data(24_000_000, dtype=float16)), FLAT_DEAR)
def waves(x, out, **s):
    return waves_kernel[(cdiv(len(x), s["BLOCK"]),)](x, out, len(x), **s)


@triton.jit
def gelu_backward_kernel(x, dy, dx, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    v = tl.load(x + i, mask).to(tl.float32)
    cdf = 0.5 * (1.0 + tl.erf(v * 0.70710678))
    pdf = 0.39894228 * tl.exp(-0.5 * v * v)
    tl.store(dx + i, tl.load(dy + i, mask) * (cdf + v * pdf), mask)


@case(lambda t: tuple(t.data(2**25, dtype=float16) for _ in range(3)), FLAT_DEAR)
def gelu_backward(x, dy, dx, **s):
    return gelu_backward_kernel[(cdiv(len(x), s["BLOCK"]),)](x, dy, dx, len(x), **s)


@triton.jit
def softplus_double_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    v = tl.load(x + i, mask)
    tl.store(out + i, tl.log(1.0 + tl.exp(v)) / (1.0 + v * v), mask)


@case(lambda t: (t.data(10_000_001, dtype=float64), t.data(10_000_001, dtype=float64)), FLAT_DEAR)
def softplus_double(x, out, **s):
    return softplus_double_kernel[(cdiv(len(x), s["BLOCK"]),)](x, out, len(x), **s)


@triton.jit
def hash_kernel(keys, out, n, buckets, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    h = tl.load(keys + i, mask).to(tl.uint32)
    for salt in tl.static_range(8):
        h = (h ^ (h >> 16)) * 0x7FEB352D + salt
        h = (h ^ (h >> 15)) * 0x046CA68B
    tl.store(out + i, (h >> 1).to(tl.int32) % buckets, mask)


@case(lambda t: (t.data(2**24, dtype=int32), t.data(2**24, dtype=int32)), FLAT_DEAR)
def hash_keys(keys, out, **s):
    return hash_kernel[(cdiv(len(keys), s["BLOCK"]),)](keys, out, len(keys), 1_000_003, **s)


@triton.jit
def dropout_kernel(x, out, n, p, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    keep = tl.rand(seed, i) > p
    tl.store(out + i, tl.where(keep, tl.load(x + i, mask) / (1 - p), 0.0), mask)


@case(lambda t: (t.data(25_165_824, dtype=bfloat16), t.data(25_165_824, dtype=bfloat16)), FLAT_DEAR)
def dropout(x, out, **s):
    return dropout_kernel[(cdiv(len(x), s["BLOCK"]),)](x, out, len(x), 0.1, 123, **s)


@triton.jit
def rotate_points_kernel(points, out, n, cos, sin, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    x = tl.load(points + 3 * i, mask)
    y = tl.load(points + 3 * i + 1, mask)
    z = tl.load(points + 3 * i + 2, mask)
    tl.store(out + 3 * i, x * cos - y * sin, mask)
    tl.store(out + 3 * i + 1, x * sin + y * cos, mask)
    tl.store(out + 3 * i + 2, z, mask)


@case(lambda t: (t.data(7_000_000, 3), t.data(7_000_000, 3)), FLAT)
def rotate_points(points, out, **s):
    n = len(points)
    return rotate_points_kernel[(cdiv(n, s["BLOCK"]),)](points, out, n, 0.8, 0.6, **s)


@triton.jit
def rope_kernel(
    x, cos, sin, out, HEADS: tl.constexpr, HALF: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr
):
    tokens = (tl.program_id(0) * BT + tl.arange(0, BT))[:, None, None]
    heads = (tl.program_id(1) * BH + tl.arange(0, BH))[None, :, None]
    d = tl.arange(0, HALF)[None, None, :]
    c = tl.load(cos + tokens * HALF + d)
    s = tl.load(sin + tokens * HALF + d)
    at = (tokens * HEADS + heads) * 2 * HALF + d
    low, high = tl.load(x + at), tl.load(x + at + HALF)
    tl.store(out + at, low * c - high * s)
    tl.store(out + at + HALF, high * c + low * s)


@case(
    lambda t: (
        t.data(8192, 32, 128, dtype=bfloat16),
        t.data(8192, 64),
        t.data(8192, 64),
        t.data(8192, 32, 128, dtype=bfloat16),
    ),
    table(
        "BT BH num_warps",
        "1 1 1, 1 1 4, 1 2 2, 1 4 1, 1 8 4, 1 32 4, 1 32 16, 4 1 4, 4 8 4",
        "16 1 2, 64 1 4, 4 32 8, 8 32 4, 256 1 8",
    ),
)
def rope(x, cos, sin, out, **s):
    T, H, D = x.shape
    return rope_kernel[T // s["BT"], H // s["BH"]](x, cos, sin, out, H, D // 2, **s)


@triton.jit
def transpose_kernel(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    tile = tl.load(x + rows[:, None] * N + cols[None, :], (rows < M)[:, None] & (cols < N)[None, :])
    mask = (cols < N)[:, None] & (rows < M)[None, :]
    tl.store(out + cols[:, None] * M + rows[None, :], tl.trans(tile), mask)


@case(lambda t: (t.data(4099, 5003), t.data(5003, 4099)), TILES)
def transpose(x, out, **s):
    M, N = x.shape
    return transpose_kernel[cdiv(M, s["BM"]), cdiv(N, s["BN"])](x, out, M, N, **s)
