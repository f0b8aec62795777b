"""The other held-out kernels. Do not read them while working on the model."""

import triton
import triton.language as tl
from torch import bfloat16, float16, float32, int8, int64
from triton import cdiv

from tools.estimates.kernels.case import (
    FLAT,
    FLAT_DEAR,
    TILES,
    TILES_DEAR,
    case,
    table,
)


@triton.jit
def swiglu_kernel(gate, up, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    g = tl.load(gate + i, mask).to(tl.float32)
    tl.store(out + i, g * tl.sigmoid(g) * tl.load(up + i, mask), mask)


@case(lambda t: tuple(t.data(20_000_003, dtype=bfloat16) for _ in range(3)), FLAT)
def swiglu(gate, up, out, **s):
    return swiglu_kernel[(cdiv(len(up), s["BLOCK"]),)](gate, up, out, len(up), **s)


@triton.jit
def adam_kernel(p, grad, m, v, n, rate, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    g = tl.load(grad + i, mask).to(tl.float32)
    mean = 0.9 * tl.load(m + i, mask) + 0.1 * g
    square = 0.999 * tl.abs(tl.load(v + i, mask)) + 0.001 * g * g
    step = tl.div_rn(mean, tl.sqrt_rn(square) + 1e-8)
    tl.store(p + i, tl.load(p + i, mask) - rate * step, mask)
    tl.store(m + i, mean, mask)
    tl.store(v + i, square, mask)


@case(
    lambda t: tuple(t.data(9_437_184, dtype=d) for d in (float32, bfloat16, float32, float32)),
    FLAT_DEAR,
)
def adam(p, grad, m, v, **s):
    return adam_kernel[(cdiv(len(p), s["BLOCK"]),)](p, grad, m, v, len(p), 1e-3, **s)


@triton.jit
def dequantize_kernel(q, scale, bias, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    mask = (rows < M)[:, None] & (cols < N)[None, :]
    at = rows[:, None] * N + cols[None, :]
    v = tl.load(q + at, mask).to(tl.float32) * tl.load(scale + rows, rows < M)[:, None]
    tl.store(out + at, v + tl.load(bias + cols, cols < N)[None, :], mask)


@case(
    lambda t: (
        t.data(8192, 5120, dtype=int8),
        t.data(8192),
        t.data(5120),
        t.data(8192, 5120, dtype=float16),
    ),
    TILES,
)
def dequantize(q, scale, bias, out, **s):
    M, N = q.shape
    return dequantize_kernel[cdiv(M, s["BM"]), cdiv(N, s["BN"])](q, scale, bias, out, M, N, **s)


@triton.jit
def channels_last_kernel(x, out, channels, pixels, BM: tl.constexpr, BN: tl.constexpr):
    p = (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    c = (tl.program_id(1) * BM + tl.arange(0, BM))[:, None]
    image = tl.program_id(2) * channels * pixels
    mask = (c < channels) & (p < pixels)
    tl.store(out + image + p * channels + c, tl.load(x + image + c * pixels + p, mask), mask)


@case(lambda t: (t.data(32, 256, 3136, dtype=float16), t.data(32, 3136, 256, dtype=float16)), TILES)
def channels_last(x, out, **s):
    images, channels, pixels = x.shape
    grid = cdiv(pixels, s["BN"]), cdiv(channels, s["BM"]), images
    return channels_last_kernel[grid](x, out, channels, pixels, **s)


@triton.jit
def row_sum_kernel(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, N, BN):
        cols = start + tl.arange(0, BN)
        mask = (rows < M)[:, None] & (cols < N)[None, :]
        total += tl.load(x + rows[:, None] * N + cols[None, :], mask, 0.0)
    tl.store(out + rows, tl.sum(total, 1), rows < M)


@case(lambda t: (t.data(6000, 7001), t.data(6000)), TILES)
def row_sum(x, out, **s):
    M, N = x.shape
    return row_sum_kernel[(cdiv(M, s["BM"]),)](x, out, M, N, **s)


@triton.jit
def argmax_kernel(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.arange(0, BN)
    mask = (rows < M)[:, None] & (cols < N)[None, :]
    v = tl.load(x + rows[:, None] * N + cols[None, :], mask, -float("inf"))
    tl.store(out + rows, tl.argmax(v, 1), rows < M)


@case(
    lambda t: (t.data(300_000, 100, dtype=float16), t.data(300_000, dtype=int64)),
    table(
        "BM num_warps",
        "1 1, 1 4, 2 1, 4 1, 4 4, 8 2, 16 1, 16 4, 16 16, 32 4, 64 4, 64 8",
        "128 4, 256 16",
    ),
)
def argmax(x, out, **s):
    M, N = x.shape
    return argmax_kernel[(cdiv(M, s["BM"]),)](x, out, M, N, BN=128, **s)


@triton.jit
def rms_norm_backward_kernel(x, dy, weight, dx, dweight, M, N: tl.constexpr, ROWS: tl.constexpr):
    cols = tl.arange(0, N)
    w = tl.load(weight + cols).to(tl.float32)
    dw = tl.zeros((N,), tl.float32)
    first = tl.program_id(0) * ROWS
    for row in range(first, tl.minimum(first + ROWS, M)):
        v = tl.load(x + row * N + cols).to(tl.float32)
        g = tl.load(dy + row * N + cols).to(tl.float32)
        scale = tl.rsqrt(tl.sum(v * v) / N + 1e-6)
        v *= scale
        tl.store(dx + row * N + cols, (g * w - v * (tl.sum(g * w * v) / N)) * scale)
        dw += g * v
    tl.atomic_add(dweight + cols, dw, sem="relaxed")


@case(
    lambda t: (
        t.data(8192, 4096, dtype=bfloat16),
        t.data(8192, 4096, dtype=bfloat16),
        t.data(4096, dtype=bfloat16),
        t.data(8192, 4096, dtype=bfloat16),
        t.data(4096),
    ),
    table(
        "ROWS num_warps",
        "1 4, 1 16, 4 1, 4 8, 8 4, 16 1, 16 2, 16 8, 16 32, 32 16, 64 4",
        "64 16, 256 8, 1024 16",
    ),
)
def rms_norm_backward(x, dy, weight, dx, dweight, **s):
    M, N = x.shape
    return rms_norm_backward_kernel[(cdiv(M, s["ROWS"]),)](x, dy, weight, dx, dweight, M, N, **s)


@triton.jit
def cross_entropy_kernel(logits, labels, loss, N, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row * N
    top = tl.full((BLOCK,), -1e30, tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        v = tl.load(logits + cols, cols < N, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, v)
        total = total * tl.exp(top - new_top) + tl.exp(v - new_top)
        top = new_top
    highest = tl.max(top)
    log_sum = highest + tl.log(tl.sum(total * tl.exp(top - highest)))
    tl.store(loss + row, log_sum - tl.load(logits + tl.load(labels + row)))


@case(
    lambda t: (
        t.data(2048, 32_003, dtype=float16),
        t.indices(2048, below=32_003, dtype=int64),
        t.data(2048),
    ),
    FLAT,
)
def cross_entropy(logits, labels, loss, **s):
    return cross_entropy_kernel[(len(logits),)](logits, labels, loss, logits.shape[1], **s)


@triton.jit
def scatter_rows_kernel(x, places, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.arange(0, BN)[None, :]
    place = tl.load(places + rows, rows < M, 0)[:, None]
    mask = (rows < M)[:, None] & (cols < N)
    tl.store(out + place * N + cols, tl.load(x + rows[:, None] * N + cols, mask), mask)


@case(
    lambda t: (t.data(600_000, 27), t.permutation(600_000), t.data(600_000, 27)),
    table(
        "BM num_warps",
        "1 1, 2 1, 4 1, 4 4, 8 2, 16 1, 16 4, 32 4, 32 32, 64 2, 64 8, 128 4",
        "256 8, 512 4",
    ),
)
def scatter_rows(x, places, out, **s):
    M, N = x.shape
    return scatter_rows_kernel[(cdiv(M, s["BM"]),)](x, places, out, M, N, BN=32, **s)


@triton.jit
def scatter_add_kernel(x, index, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    tl.atomic_add(out + tl.load(index + i, mask, 0), tl.load(x + i, mask), mask)


@case(lambda t: (t.data(5_000_000), t.indices(5_000_000, below=1_000_000), t.data(1_000_000)), FLAT)
def scatter_add(x, index, out, **s):
    return scatter_add_kernel[(cdiv(len(x), s["BLOCK"]),)](x, index, out, len(x), **s)


@triton.jit
def laplace_kernel(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows = (tl.program_id(1) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    mask = (rows > 0) & (rows < M - 1) & (cols > 0) & (cols < N - 1)
    at = x + rows * N + cols
    around = tl.load(at - N, mask) + tl.load(at + N, mask)
    around += tl.load(at - 1, mask) + tl.load(at + 1, mask)
    tl.store(out + rows * N + cols, around - 4 * tl.load(at, mask), mask)


@case(lambda t: (t.data(4608, 4608), t.data(4608, 4608)), TILES_DEAR)
def laplace(x, out, **s):
    M, N = x.shape
    return laplace_kernel[cdiv(N, s["BN"]), cdiv(M, s["BM"])](x, out, M, N, **s)


@triton.jit
def filter_kernel(x, taps, out, n, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in range(TAPS):
        total += tl.load(taps + k) * tl.load(x + i + k, i + k < n, 0.0)
    tl.store(out + i, total, i < n)


@case(lambda t: (t.data(12_000_000), t.data(31), t.data(12_000_000)), FLAT_DEAR)
def fir_filter(x, taps, out, **s):
    return filter_kernel[(cdiv(len(x), s["BLOCK"]),)](x, taps, out, len(x), len(taps), **s)
