"""Attention."""

import triton
import triton.language as tl
from torch import bfloat16, float16

from tools.estimates.kernels.case import (
    case,
    table,
)


@triton.jit
def causal_attention_kernel(
    q, k, v, out, T, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    head = tl.program_id(1) * T * D
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    d = tl.arange(0, D)
    query = tl.load(q + head + rows[:, None] * D + d[None, :])
    top = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BM, BN):
        cols = start + tl.arange(0, BN)
        scores = tl.dot(query, tl.load(k + head + cols[None, :] * D + d[:, None])) * scale
        scores = tl.where(rows[:, None] >= cols[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        values = tl.load(v + head + cols[:, None] * D + d[None, :])
        mixed = tl.dot(p.to(values.dtype), values, mixed * shrink[:, None])
        top = new_top
    tl.store(out + head + rows[:, None] * D + d[None, :], mixed / total[:, None])


@case(
    lambda t: tuple(t.data(48, 2048, 128, dtype=bfloat16) for _ in range(4)),
    table(
        "BM BN num_warps num_stages",
        "16 16 1 2, 16 64 4 2, 32 32 2 2, 64 16 4 3, 64 32 4 3, 64 64 4 1, 64 64 4 3",
        "64 128 4 2, 128 32 4 3, 128 64 4 2, 128 64 8 3, 128 128 8 1, 128 128 8 2, 256 64 8 2",
    ),
)
def causal_attention(q, k, v, out, **s):
    heads, T, D = q.shape
    return causal_attention_kernel[T // s["BM"], heads](q, k, v, out, T, 1.4427 / D**0.5, D, **s)


@triton.jit
def decode_attention_kernel(q, k, v, lengths, out, T, scale, D: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    length = tl.load(lengths + tl.program_id(0))
    d = tl.arange(0, D)
    query = tl.load(q + head * D + d).to(tl.float32) * scale
    top = -float("inf")
    total = 0.0
    mixed = tl.zeros((D,), tl.float32)
    for start in range(0, length, BN):
        cols = start + tl.arange(0, BN)
        at = (head * T + cols[:, None]) * D + d[None, :]
        mask = cols < length
        scores = tl.sum(tl.load(k + at, mask[:, None], 0.0) * query[None, :], 1)
        scores = tl.where(mask, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        p = tl.exp(scores - new_top)
        shrink = tl.exp(top - new_top)
        total = total * shrink + tl.sum(p)
        mixed = mixed * shrink + tl.sum(p[:, None] * tl.load(v + at, mask[:, None], 0.0), 0)
        top = new_top
    tl.store(out + head * D + d, mixed / total)


@case(
    lambda t: (
        t.data(16, 32, 128, dtype=float16),
        t.data(16, 32, 1024, 128, dtype=float16),
        t.data(16, 32, 1024, 128, dtype=float16),
        700 + t.indices(16, below=325),
        t.data(16, 32, 128, dtype=float16),
    ),
    table(
        "BN num_warps",
        "1 1, 4 1, 8 4, 16 1, 16 4, 32 2, 32 8, 64 1, 64 4, 64 16, 128 4, 128 8",
        "256 4, 512 16",
    ),
)
def decode_attention(q, k, v, lengths, out, **s):
    B, heads, T, D = k.shape
    return decode_attention_kernel[B, heads](q, k, v, lengths, out, T, D**-0.5, D, **s)
