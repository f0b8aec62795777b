"""Held-out matrix multiplications and attention. Do not read them while working on the model."""

import triton
import triton.language as tl
from torch import bfloat16, float16
from triton import cdiv

from tools.estimates.kernels.case import (
    MATMUL,
    case,
    table,
)


@triton.jit
def matmul_fp16_kernel(
    a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr
):
    pid_m, pid_n = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    pid_m, pid_n = tl.swizzle2d(pid_m, pid_n, tl.cdiv(M, BM), tl.cdiv(N, BN), GROUP)
    rows = pid_m * BM + tl.arange(0, BM)
    cols = pid_n * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    a += (rows % M)[:, None] * K + k[None, :]
    b += k[:, None] * N + (cols % N)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a, k[None, :] < K - start, 0.0)
        total = tl.dot(left, tl.load(b, k[:, None] < K - start, 0.0), total)
        a += BK
        b += BK * N
    tl.store(
        c + rows[:, None] * N + cols[None, :], total, (rows < M)[:, None] & (cols < N)[None, :]
    )


@case(lambda t: tuple(t.data(4096, 4096, dtype=float16) for _ in range(3)), MATMUL)
def matmul_fp16(a, b, c, **s):
    (M, K), N = a.shape, b.shape[1]
    grid = (cdiv(M, s["BM"]) * cdiv(N, s["BN"]),)
    return matmul_fp16_kernel[grid](a, b, c, M, N, K, GROUP=8, **s)


@triton.jit
def matmul_tf32_kernel(a, b, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(1) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    k = tl.arange(0, BK)
    a += rows * K + k[None, :]
    b += cols * K + k[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(K // BK):
        total = tl.dot(tl.load(a), tl.load(b), total, input_precision="tf32")
        a += BK
        b += BK
    tl.store(c + rows * N + cols, total)


@case(
    lambda t: (t.data(3072, 2048), t.data(2560, 2048), t.data(3072, 2560)),
    [setting | {"BK": max(setting["BK"] // 2, 16)} for setting in MATMUL],
)
def matmul_tf32(a, b, c, **s):
    (M, K), N = a.shape, len(b)
    return matmul_tf32_kernel[N // s["BN"], M // s["BM"]](a, b, c, N, K, **s)


@triton.jit
def matmul_batched_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    batch = tl.program_id(2)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + (batch * M + rows) * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + (batch * K + k[:, None]) * N + cols, (k[:, None] < K) & (cols < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + (batch * M + rows) * N + cols, total, (rows < M) & (cols < N))


@case(
    lambda t: tuple(
        t.data(192, *shape, dtype=bfloat16) for shape in [(400, 208), (208, 400), (400, 400)]
    ),
    MATMUL,
)
def matmul_batched(a, b, c, **s):
    (B, M, K), N = a.shape, b.shape[2]
    return matmul_batched_kernel[cdiv(M, s["BM"]), cdiv(N, s["BN"]), B](a, b, c, M, N, K, **s)


@triton.jit
def full_attention_kernel(
    q, k, v, out, T, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    head = tl.program_id(1) * T * D
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    d = tl.arange(0, D)[None, :]
    query = tl.load(q + head + rows * D + d, rows < T, 0.0)
    top = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, D), tl.float32)
    for start in range(0, T, BN):
        cols = start + tl.arange(0, BN)
        at = head + cols[:, None] * D + d
        keys = tl.load(k + at, cols[:, None] < T, 0.0)
        scores = tl.where(cols[None, :] < T, tl.dot(query, tl.trans(keys)) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp(scores - new_top[:, None])
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        mixed *= shrink[:, None]
        mixed += tl.dot(p.to(tl.float16), tl.load(v + at, cols[:, None] < T, 0.0))
        top = new_top
    tl.store(out + head + rows * D + d, mixed / total[:, None], rows < T)


@case(
    lambda t: tuple(t.data(96, 1370, 64, dtype=float16) for _ in range(4)),
    table(
        "BM BN num_warps num_stages",
        "16 16 1 2, 16 64 4 2, 32 32 2 2, 64 16 4 3, 64 32 4 3, 64 64 4 1, 64 64 4 3",
        "64 128 4 2, 128 32 4 3, 128 64 4 2, 128 64 8 3, 128 128 4 2, 128 128 8 3, 256 64 16 2",
    ),
)
def full_attention(q, k, v, out, **s):
    heads, T, D = q.shape
    return full_attention_kernel[cdiv(T, s["BM"]), heads](q, k, v, out, T, D**-0.5, D, **s)
