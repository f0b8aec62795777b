"""Matrix multiplications."""

import triton
import triton.language as tl
from torch import bfloat16, float8_e4m3fn, float16, int8
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from tools.estimates.kernels.case import (
    MATMUL,
    MATMUL_8_BIT,
    case,
    table,
)


@triton.jit
def linear_silu_kernel(
    x, w, bias, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(x + rows * K + k[None, :], rows < M, 0.0)
        total += tl.dot(left, tl.load(w + cols * K + k[:, None]))
    total += tl.load(bias + cols)
    tl.store(out + rows * N + cols, total * tl.sigmoid(total), rows < M)


@case(
    lambda t: tuple(
        t.data(*shape, dtype=bfloat16)
        for shape in [(6301, 768), (3072, 768), (3072,), (6301, 3072)]
    ),
    MATMUL,
)
def linear_silu(x, w, bias, out, **s):
    (M, K), N = x.shape, len(w)
    return linear_silu_kernel[cdiv(M, s["BM"]), N // s["BN"]](x, w, bias, out, M, N, K, **s)


@triton.jit
def matmul_ieee_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], rows < M, 0.0)
        right = tl.load(b + k[:, None] * N + cols, cols < N, 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * N + cols, total, (rows < M) & (cols < N))


@case(
    lambda t: (t.data(2000, 1024), t.data(1024, 2000), t.data(2000, 2000)),
    table(
        "BM BN BK num_warps num_stages",
        "16 16 16 1 2, 16 16 32 4 2, 32 32 16 1 3, 32 32 32 4 3, 32 64 32 2 2, 64 64 16 4 1",
        "64 64 16 4 3, 64 64 32 8 2, 64 64 64 4 2, 64 128 16 4 3, 128 64 32 8 3",
        "128 128 16 4 2, 128 128 16 8 3, 128 128 32 16 2",
    ),
)
def matmul_ieee(a, b, c, **s):
    (M, K), N = a.shape, b.shape[1]
    return matmul_ieee_kernel[cdiv(M, s["BM"]), cdiv(N, s["BN"])](a, b, c, M, N, K, **s)


@triton.jit
def matmul_fp8_kernel(a, b, c, scale, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        total = tl.dot(
            tl.load(a + rows * K + k[None, :]), tl.load(b + cols * K + k[:, None]), total
        )
    tl.store(c + rows * N + cols, total * scale)


@case(
    lambda t: (
        t.data(4096, 4096, dtype=float8_e4m3fn),
        t.data(5120, 4096, dtype=float8_e4m3fn),
        t.data(4096, 5120, dtype=bfloat16),
    ),
    MATMUL_8_BIT,
)
def matmul_fp8(a, b, c, **s):
    (M, K), N = a.shape, len(b)
    return matmul_fp8_kernel[M // s["BM"], N // s["BN"]](a, b, c, 0.01, N, K, **s)


@triton.jit
def matmul_int8_kernel(a, b, scales, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.int32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        total += tl.dot(tl.load(a + rows * K + k[None, :]), tl.load(b + cols * K + k[:, None]))
    tl.store(c + rows * N + cols, total.to(tl.float32) * tl.load(scales + cols))


@case(
    lambda t: (
        t.data(2048, 5120, dtype=int8),
        t.data(6144, 5120, dtype=int8),
        t.data(6144),
        t.data(2048, 6144, dtype=bfloat16),
    ),
    MATMUL_8_BIT,
)
def matmul_int8(a, b, scales, c, **s):
    (M, K), N = a.shape, len(b)
    return matmul_int8_kernel[M // s["BM"], N // s["BN"]](a, b, scales, c, N, K, **s)


@triton.jit
def matmul_skinny_kernel(x, w, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.arange(0, BM)[:, None]
    cols = (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(x + rows * K + k[None, :], rows < M, 0.0)
        total = tl.dot(left, tl.load(w + cols * K + k[:, None]), total)
    tl.store(out + rows * N + cols, total, rows < M)


@case(
    lambda t: tuple(
        t.data(*shape, dtype=float16) for shape in [(12, 8192), (8192, 8192), (12, 8192)]
    ),
    table(
        "BM BN BK num_warps num_stages",
        "16 16 16 1 1, 16 16 64 1 3, 16 16 256 4 3, 16 32 32 2 2, 16 32 128 4 1",
        "16 32 128 4 4, 16 64 64 4 3, 16 64 256 4 4, 16 128 128 4 3, 16 256 64 8 3",
        "16 512 32 4 2, 64 64 64 4 5, 64 32 128 4 3, 128 64 64 8 2",
    ),
)
def matmul_skinny(x, w, out, **s):
    (M, K), N = x.shape, len(w)
    return matmul_skinny_kernel[(N // s["BN"],)](x, w, out, M, N, K, **s)


@triton.jit
def matmul_split_kernel(
    a, b, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr
):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    k = tl.program_id(2) * BK + tl.arange(0, BK)
    a += rows * K + k[None, :]
    b += k[:, None] * N + cols
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(K // (BK * SPLIT)):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += BK * SPLIT
        b += BK * SPLIT * N
    tl.atomic_add(c + rows * N + cols, total, sem="relaxed")


@case(
    lambda t: (
        t.data(256, 65_536, dtype=float16),
        t.data(65_536, 512, dtype=float16),
        t.data(256, 512),
    ),
    table(
        "BM BN BK SPLIT num_warps num_stages",
        "16 16 64 1 2 3, 32 32 64 1 4 4, 32 32 32 16 2 2, 64 64 64 1 4 4, 64 64 64 4 4 4",
        "64 64 64 16 4 3, 64 64 32 256 4 3, 64 128 64 16 4 1, 128 128 64 2 4 3",
        "128 128 64 16 4 4, 128 128 64 64 8 3, 128 128 32 1024 4 2, 128 256 64 32 8 3",
        "256 128 32 128 8 3",
    ),
)
def matmul_split(a, b, c, **s):
    (M, K), N = a.shape, b.shape[1]
    return matmul_split_kernel[M // s["BM"], N // s["BN"], s["SPLIT"]](a, b, c, N, K, **s)


@triton.jit
def matmul_described_kernel(a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    row, col = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(a.load([row, k]), b.load([col, k]).T, total)
    c.store([row, col], total.to(tl.float16))


@case(
    lambda t: tuple(
        t.data(*shape, dtype=float16) for shape in [(3584, 3072), (4608, 3072), (3584, 4608)]
    ),
    MATMUL,
)
def matmul_described(a, b, c, **s):
    (M, K), N = a.shape, len(b)
    BM, BN, BK = s["BM"], s["BN"], s["BK"]
    described = map(TensorDescriptor.from_tensor, (a, b, c), ([BM, BK], [BN, BK], [BM, BN]))
    return matmul_described_kernel[cdiv(M, BM), cdiv(N, BN)](*described, K, **s)
