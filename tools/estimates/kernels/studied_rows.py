"""Reductions, softmaxes and norms."""

import triton
import triton.language as tl
from torch import bfloat16, float16
from triton import cdiv

from tools.estimates.kernels.case import (
    FLAT,
    TILES,
    case,
    table,
)


@triton.jit
def column_moments_kernel(x, mean, variance, M, N, BM: tl.constexpr, BN: tl.constexpr):
    cols = tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32)
    squares = tl.zeros((BN,), tl.float32)
    for start in range(0, M, BM):
        rows = start + tl.arange(0, BM)
        mask = (rows < M)[:, None] & (cols < N)[None, :]
        v = tl.load(x + rows[:, None] * N + cols[None, :], mask, 0.0).to(tl.float32)
        total += tl.sum(v, 0)
        squares += tl.sum(v * v, 0)
    tl.store(mean + cols, total / M, cols < N)
    tl.store(variance + cols, squares / M - (total / M) * (total / M), cols < N)


@case(lambda t: (t.data(4096, 12288, dtype=bfloat16), t.data(12288), t.data(12288)), TILES)
def column_moments(x, mean, variance, **s):
    M, N = x.shape
    return column_moments_kernel[(cdiv(N, s["BN"]),)](x, mean, variance, M, N, **s)


@triton.jit
def squared_error_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    error = tl.load(x + i, i < n, 0.0) - tl.load(y + i, i < n, 0.0)
    tl.atomic_add(out, tl.sum(error * error))


@case(lambda t: (t.data(18_000_000), t.data(18_000_000), t.data(1)), FLAT)
def squared_error(x, y, out, **s):
    return squared_error_kernel[(cdiv(len(x), s["BLOCK"]),)](x, y, out, len(x), **s)


@triton.jit
def matvec_kernel(w, x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    total = tl.zeros((BM,), tl.float32)
    for start in range(0, N, BN):
        cols = start + tl.arange(0, BN)
        tile = tl.load(w + rows[:, None] * N + cols[None, :]).to(tl.float32)
        total += tl.sum(tile * tl.load(x + cols).to(tl.float32)[None, :], 1)
    tl.store(out + rows, total)


@case(
    lambda t: (
        t.data(14336, 4096, dtype=float16),
        t.data(4096, dtype=float16),
        t.data(14336, dtype=float16),
    ),
    TILES,
)
def matvec(w, x, out, **s):
    M, N = w.shape
    return matvec_kernel[(M // s["BM"],)](w, x, out, M, N, **s)


@triton.jit
def softmax_kernel(x, out, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    mask = (rows < M) & (cols < N)
    v = tl.load(x + rows * N + cols, mask, -float("inf"))
    e = tl.exp(v - tl.max(v, 1, keep_dims=True))
    tl.store(out + rows * N + cols, e / tl.sum(e, 1, keep_dims=True), mask)


@case(
    lambda t: (t.data(24_000, 781), t.data(24_000, 781)),
    table(
        "ROWS num_warps",
        "1 1, 1 2, 1 4, 1 8, 1 16, 1 32, 2 4, 4 1, 4 4, 4 16, 8 8, 16 4",
        "16 16, 32 8",
    ),
)
def softmax(x, out, **s):
    M, N = x.shape
    return softmax_kernel[(cdiv(M, s["ROWS"]),)](x, out, M, N, BLOCK=1024, **s)


@triton.jit
def online_softmax_kernel(x, out, N, BLOCK: tl.constexpr):
    x += tl.program_id(0) * N
    out += tl.program_id(0) * N
    top = -float("inf")
    total = 0.0
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        v = tl.load(x + cols, cols < N, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(v))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(v - new_top))
        top = new_top
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        v = tl.load(x + cols, cols < N).to(tl.float32)
        tl.store(out + cols, tl.exp(v - top) / total, cols < N)


@case(lambda t: (t.data(1024, 50_304, dtype=bfloat16), t.data(1024, 50_304, dtype=bfloat16)), FLAT)
def online_softmax(x, out, **s):
    return online_softmax_kernel[(len(x),)](x, out, x.shape[1], **s)


@triton.jit
def layer_norm_kernel(x, weight, bias, out, N, BLOCK: tl.constexpr):
    x += tl.program_id(0) * N
    out += tl.program_id(0) * N
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        total += tl.load(x + cols, cols < N, 0.0).to(tl.float32)
    mean = tl.sum(total) / N
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        v = tl.load(x + cols, cols < N, 0.0).to(tl.float32)
        v = tl.where(cols < N, v - mean, 0.0)
        total += v * v
    scale = tl.rsqrt(tl.sum(total) / N + 1e-5)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < N
        v = (tl.load(x + cols, mask).to(tl.float32) - mean) * scale
        tl.store(out + cols, v * tl.load(weight + cols, mask) + tl.load(bias + cols, mask), mask)


@case(
    lambda t: tuple(
        t.data(*shape, dtype=float16) for shape in [(6144, 5120), (5120,), (5120,), (6144, 5120)]
    ),
    FLAT,
)
def layer_norm(x, weight, bias, out, **s):
    return layer_norm_kernel[(len(x),)](x, weight, bias, out, x.shape[1], **s)
