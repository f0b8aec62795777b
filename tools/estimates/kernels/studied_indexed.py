"""Gathers, scatters and atomics, with random indices."""

import triton
import triton.language as tl
from torch import bfloat16, float16, int32, int64
from triton import cdiv

from tools.estimates.kernels.case import (
    FLAT,
    TILES,
    case,
    table,
)


@triton.jit
def embedding_kernel(weights, ids, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    picked = tl.load(ids + rows, rows < M, 0)[:, None]
    mask = (rows < M)[:, None] & (cols < N)
    tl.store(out + rows[:, None] * N + cols, tl.load(weights + picked * N + cols, mask), mask)


@case(
    lambda t: (
        t.data(128_000, 1024, dtype=bfloat16),
        t.indices(32_768, below=128_000, dtype=int64),
        t.data(32_768, 1024, dtype=bfloat16),
    ),
    TILES,
)
def embedding(weights, ids, out, **s):
    M, N = out.shape
    return embedding_kernel[cdiv(M, s["BM"]), cdiv(N, s["BN"])](weights, ids, out, M, N, **s)


@triton.jit
def take_kernel(x, index, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    tl.store(out + i, tl.load(x + tl.load(index + i, mask, 0), mask), mask)


@case(
    lambda t: (t.data(50_000_000), t.indices(4_000_000, below=50_000_000), t.data(4_000_000)), FLAT
)
def take(x, index, out, **s):
    return take_kernel[(cdiv(len(out), s["BLOCK"]),)](x, index, out, len(out), **s)


@triton.jit
def embedding_bag_kernel(
    weights,
    ids,
    lengths,
    out,
    LONGEST: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
):
    bag = tl.program_id(0)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    length = tl.load(lengths + bag)
    total = tl.zeros((BN,), tl.float32)
    for start in range(0, length, BK):
        k = start + tl.arange(0, BK)
        picked = tl.load(ids + bag * LONGEST + k, k < length, 0)
        rows = tl.load(weights + picked[:, None] * N + cols[None, :], (k < length)[:, None], 0.0)
        total += tl.sum(rows, 0)
    tl.store(out + bag * N + cols, total)


@case(
    lambda t: (
        t.data(500_000, 128),
        t.indices(8192, 64, below=500_000),
        32 + t.indices(8192, below=33),
        t.data(8192, 128),
    ),
    table(
        "BK BN num_warps",
        "1 32 1, 1 128 1, 1 128 4, 4 8 1, 4 128 1, 4 128 4, 8 64 2, 16 16 4",
        "16 128 1, 16 128 4, 32 128 8, 64 32 4, 64 128 1, 64 128 16",
    ),
)
def embedding_bag(weights, ids, lengths, out, **s):
    bags, N = out.shape
    return embedding_bag_kernel[bags, N // s["BN"]](
        weights, ids, lengths, out, ids.shape[1], N, **s
    )


@triton.jit
def histogram_kernel(values, counts, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(values + i, i < n, 0), 1, i < n, sem="relaxed")


@case(lambda t: (t.indices(1_000_000, below=256), t.data(256, dtype=int32)), FLAT)
def histogram(values, counts, **s):
    return histogram_kernel[(cdiv(len(values), s["BLOCK"]),)](values, counts, len(values), **s)


@triton.jit
def index_add_kernel(x, index, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    mask = (rows < M)[:, None] & (cols < N)
    place = tl.load(index + rows, rows < M, 0)[:, None]
    v = tl.load(x + rows[:, None] * N + cols, mask).to(tl.float32)
    tl.atomic_add(out + place * N + cols, v, mask, sem="relaxed")


@case(
    lambda t: (
        t.data(24_000, 768, dtype=float16),
        t.indices(24_000, below=3000),
        t.data(3000, 768),
    ),
    TILES,
)
def index_add(x, index, out, **s):
    M, N = x.shape
    return index_add_kernel[cdiv(M, s["BM"]), cdiv(N, s["BN"])](x, index, out, M, N, **s)
