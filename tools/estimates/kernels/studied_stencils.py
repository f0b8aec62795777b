"""Stencils, recurrences and scans."""

import triton
import triton.language as tl
from torch import bfloat16, float16
from triton import cdiv

from tools.estimates.kernels.case import (
    FLAT_DEAR,
    case,
    table,
)


@triton.jit
def cumsum_kernel(x, out, N, BLOCK: tl.constexpr):
    base = tl.program_id(0) * N
    carried = 0.0
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        v = tl.load(x + base + cols, cols < N, 0.0)
        tl.store(out + base + cols, carried + tl.cumsum(v, 0), cols < N)
        carried += tl.sum(v)


@case(lambda t: (t.data(700, 30_000), t.data(700, 30_000)), FLAT_DEAR)
def cumsum(x, out, **s):
    return cumsum_kernel[(len(x),)](x, out, x.shape[1], **s)


@triton.jit
def gated_recurrence_kernel(x, gate, out, T, D, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(1) * T * D + d
    state = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.range(T, num_stages=STAGES):
        g = tl.sigmoid(tl.load(gate + at, d < D).to(tl.float32))
        state = g * state + (1 - g) * tl.load(x + at, d < D)
        tl.store(out + at, state, d < D)
        at += D


@case(
    lambda t: tuple(t.data(32, 512, 2048, dtype=bfloat16) for _ in range(3)),
    table(
        "BLOCK num_warps STAGES",
        "8 1 1, 32 1 1, 32 4 1, 64 1 1, 64 1 4, 128 1 3, 128 4 1, 256 1 1",
        "256 2 6, 256 4 2, 512 4 4, 1024 4 1, 2048 1 1, 2048 8 4",
    ),
)
def gated_recurrence(x, gate, out, **s):
    B, T, D = x.shape
    return gated_recurrence_kernel[cdiv(D, s["BLOCK"]), B](x, gate, out, T, D, **s)


@triton.jit
def compose(a_left, b_left, a_right, b_right):
    return a_left * a_right, b_left * a_right + b_right


@triton.jit
def linear_scan_kernel(a, b, out, T: tl.constexpr, ROWS: tl.constexpr):
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * T + tl.arange(0, T)[None, :]
    pair = tl.load(a + at).to(tl.float32), tl.load(b + at).to(tl.float32)
    _, state = tl.associative_scan(pair, 1, compose)
    tl.store(out + at, state)


@case(
    lambda t: tuple(t.data(49_152, 512, dtype=float16) for _ in range(3)),
    table(
        "ROWS num_warps",
        "1 1, 1 2, 1 4, 1 8, 1 16, 2 1, 2 4, 4 4, 4 32, 8 1, 8 8, 16 4, 32 4, 32 16",
    ),
)
def linear_scan(a, b, out, **s):
    return linear_scan_kernel[(len(a) // s["ROWS"],)](a, b, out, a.shape[1], **s)
