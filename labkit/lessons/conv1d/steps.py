"""Ways to a causal conv1d, for a contiguous `(T, N)` input and `K` shared weights."""

from typing import Any

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.sim import run_on


@triton.jit
def reload_taps(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    t = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    y = tl.zeros([BLOCK_T, BLOCK_N], tl.float32)
    for j in tl.static_range(K):
        source = t - (K - 1) + j  # the whole tile again, shifted in time
        x = tl.load(x_ptr + source * N + n, mask=(source >= 0) & (source < T) & (n < N), other=0)
        y += tl.load(w_ptr + j) * x
    tl.store(y_ptr + t * N + n, y, mask=(t < T) & (n < N))


@triton.jit
def where_ring(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    slot = tl.arange(0, K)[:, None]  # so K must be a power of two
    ring = tl.zeros([K, BLOCK_N], tl.float32)
    for t in range(T):
        row = tl.load(x_ptr + t * N + n, mask=n < N, other=0)
        ring = tl.where(slot == t % K, row[None, :], ring)  # "ring[t % K] = row"
        taps = tl.load(w_ptr + (slot + K - 1 - t % K) % K)  # the rows stay; the weights turn
        tl.store(y_ptr + t * N + n, tl.sum(ring * taps, axis=0), mask=n < N)


@triton.jit
def register_ring(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr = 1,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    taps = ll.load_rows(w_ptr, 1, 0, K, K)  # a tuple of K scalars
    ring = ll.ring_zeros(K, BLOCK_N, tl.float32)  # a tuple of K rows
    for first in range(0, T, UNROLL):
        for u in tl.static_range(UNROLL):
            t = first + u
            live = (n < N) & (t < T)
            row = tl.load(x_ptr + t * N + n, mask=live, other=0)
            ring = ll.ring_push(ring, row)  # ring[1:] + (row,)
            tl.store(y_ptr + t * N + n, ll.ring_dot(ring, taps), mask=live)


@triton.jit
def halo_ring(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr = 1,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_T
    end = tl.minimum(start + BLOCK_T, T)
    taps = ll.load_rows(w_ptr, 1, 0, K, K)
    halo = ll.load_rows(x_ptr + n, N, start - (K - 1), T, K - 1, mask=n < N)
    ring = ll.ring_zeros(1, BLOCK_N, tl.float32) + halo  # + joins tuples: 1 + (K - 1) rows
    for first in range(start, end, UNROLL):
        rows = ll.load_rows(x_ptr + n, N, first, end, UNROLL, mask=n < N)  # all loads first
        for u in tl.static_range(UNROLL):
            t = first + u
            ring = ll.ring_push(ring, rows[u])
            tl.store(y_ptr + t * N + n, ll.ring_dot(ring, taps), mask=(n < N) & (t < end))


@triton.jit
def ring_conv1d(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_T
    end = tl.minimum(start + BLOCK_T, T)
    taps: tl.tuple = ()
    for j in tl.static_range(K):
        taps += (tl.load(w_ptr + j),)
    # The first push drops ring[0] unread. After it comes the halo, with zeros before x[0].
    ring: tl.tuple = (tl.zeros([BLOCK_N], tl.float32),)
    for h in tl.static_range(K - 1):
        past = start - (K - 1) + h
        ring += (tl.load(x_ptr + past * N + n, mask=(past >= 0) & (n < N), other=0),)
    for first in range(start, end, UNROLL):
        rows: tl.tuple = ()
        for u in tl.static_range(UNROLL):  # all the trip's loads, so that they fly together
            rows += (tl.load(x_ptr + (first + u) * N + n, mask=(first + u < end) & (n < N)),)
        for u in tl.static_range(UNROLL):
            ring = ring[1:] + (rows[u],)
            y = ring[0] * taps[0]
            for i in tl.static_range(1, K):
                y += ring[i] * taps[i]
            tl.store(y_ptr + (first + u) * N + n, y, mask=(first + u < end) & (n < N))


RING_BLOCKS = {"BLOCK_T": 32, "BLOCK_N": 256, "UNROLL": 16}  # as in `ring_launcher`


def ring_launcher(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    T, N = x.shape
    y = torch.empty_like(x)
    # Axis 0 runs over channels and axis 1 over time. Both round up, and the masks do the rest.
    grid = triton.cdiv(N, 256), triton.cdiv(T, 32)
    ring_conv1d[grid](x, w, y, T, N, K=len(w), BLOCK_T=32, BLOCK_N=256, UNROLL=16)
    return y


def run(kernel: Any, x: torch.Tensor, w: torch.Tensor, **config: int) -> torch.Tensor:
    """Launch a kernel with these kernels' arguments: axis 0 over channels, axis 1 over time."""
    if x.ndim != 2 or x.dtype != torch.float32 or not x.is_contiguous() or x.numel() >= 2**31:
        raise ValueError(
            "x must be a contiguous float32 (T, N) tensor of under 2**31 elements; "
            "labkit.causal_conv1d takes any other"
        )
    steps, channels = x.shape
    grid = [triton.cdiv(channels, config["BLOCK_N"])]
    if "BLOCK_T" in config:
        grid.append(triton.cdiv(steps, config["BLOCK_T"]))
    y = torch.empty_like(x)
    with run_on(x):
        kernel[tuple(grid)](x, w, y, steps, channels, K=len(w), **config)
    return y
