"""Launches whose profiles are compared with Nsight Compute's counters. Each is one kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit.language as ll

Case = Callable[[str], Any]  # launches on a device, and gives what the launch returns
F16, F32, F64, I8 = torch.float16, torch.float32, torch.float64, torch.int8


@triton.jit
def copy(
    x: tl.tensor, y: tl.tensor, n: tl.tensor, STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i * STRIDE, i < n), i < n)


@triton.jit
def tile(
    x: tl.tensor,
    y: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    TURN: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    r = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    c = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    inside = (r < m) & (c < n)
    tl.store(y + (c * m + r if TURN else r * n + c), tl.load(x + r * n + c, inside), inside)


@triton.jit
def gather(
    x: tl.tensor,
    rows: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    SCATTER: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    r, c = tl.program_id(0) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    chosen, in_order = tl.load(rows + r) * width + c, r * width + c
    values = tl.load(x + (in_order if SCATTER else chosen), c < width)
    tl.store(y + (chosen if SCATTER else in_order), values, c < width)


@triton.jit
def outer(
    a: tl.tensor, b: tl.tensor, scale: tl.tensor, y: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> None:
    r, c = tl.arange(0, M), tl.arange(0, N)
    product = tl.load(a + r)[:, None] * tl.load(b + c)[None, :] * tl.load(scale)
    tl.store(y + r[:, None] * N + c[None, :], product)


@triton.jit
def row_sums(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    UNROLL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The load of `w` is the same on every trip."""
    lane, total = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, n, BLOCK, loop_unroll_factor=UNROLL):
        values = tl.load(x + tl.program_id(0) * n + start + lane, start + lane < n, other=0)
        total += values * tl.load(w + lane)
    tl.store(y + tl.program_id(0), tl.sum(total))


@triton.jit
def stencil(x: tl.tensor, y: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Only the first copy of the unrolled load is aligned. One load repeats, and one is unused."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + i)
    tl.load(y + i)
    for j in tl.static_range(3):
        total += tl.load(x + i + j)
    tl.store(y + i, total)


@triton.jit
def branches(x: tl.tensor, y: tl.tensor, BLOCK: tl.constexpr) -> None:
    pid = tl.program_id(0)
    if pid == 5:
        return
    i = pid * BLOCK + tl.arange(0, BLOCK)
    if pid % 2 == 0:
        tl.store(y + i, tl.load(x + i))
    else:
        trip = 0
        while trip < pid:
            tl.store(y + i, tl.load(x + i + trip), i % 3 == 0)
            trip += 1


@triton.jit
def increment(x: tl.tensor) -> None:
    tl.store(x + tl.program_id(0), tl.load(x + tl.program_id(0)) + 1)


@triton.jit
def small(
    x: tl.tensor, y: tl.tensor, n: tl.tensor, MORE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The assembler may put a load off until the threads that do not store have left."""
    i = tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i), None if n is None else i < n)
    if MORE:
        j = BLOCK + tl.arange(0, 512)
        tl.store(y + j, tl.load(x + j))


@triton.jit
def shifts(
    x: tl.tensor, y: tl.tensor, n: tl.tensor, MASKED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 0.0
    for j in tl.static_range(5):
        total += tl.load(x + i + j, i < n, other=0) if MASKED else tl.load(x + i + j)
    tl.store(y + i, total, i < n)


@triton.jit
def spread(x: tl.tensor, y: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> None:
    """Each thread loads one address several times over."""
    r, c = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    tl.store(y + r * N + c, tl.load(x + (r * N + c) // N))


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    T: tl.constexpr,
    K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * T + tl.arange(0, T)[:, None]
    columns, inner = tl.arange(0, T)[None, :], tl.arange(0, K)
    total = tl.zeros([T, T], tl.float32)
    for start in range(0, k, K):
        j = start + inner
        left = tl.load(a + rows * k + j[None, :], (rows < m) & (j[None, :] < k), other=0)
        right = tl.load(b + j[:, None] * T + columns, j[:, None] < k, other=0)
        total = tl.dot(left, right, total, input_precision="tf32")
    tl.store(c + rows * T + columns, total, rows < m)


@triton.jit
def histogram(
    x: tl.tensor, y: tl.tensor, COPIES: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    if COPIES:
        bins = ll.shared_bins(BINS, tl.int32, COPIES)
        bins.add(index, index)
        tl.atomic_add(y + tl.arange(0, BINS), bins.read(), sem="relaxed")
    else:
        tl.atomic_add(y + index, index, sem="relaxed")


@triton.jit
def described(x: tl.tensor, y: tl.tensor, T: tl.constexpr) -> None:
    i = tl.arange(0, T)
    tl.store(y + i[:, None] * T + i[None, :], x.load([0, 0]))


def _indices(limit: int, count: int, device: str) -> torch.Tensor:
    """Scattered, and the same with every version of PyTorch."""
    return (torch.arange(count) ** 2 * 7919 // 11 % limit).to(device, torch.int32)


def _copy(
    n: int,
    dtype: torch.dtype,
    block: int,
    warps: int,
    device: str,
    offset: int = 0,
    stride: int = 1,
) -> Any:
    x, y = (
        torch.ones(n * stride + offset + 1, device=device).to(dtype),
        torch.empty(n, device=device).to(dtype),
    )
    return copy[(triton.cdiv(n, block),)](x[offset:], y, n, stride, block, num_warps=warps)


def _tile(
    m: int, n: int, dtype: torch.dtype, turn: bool, rows: int, columns: int, warps: int, device: str
) -> Any:
    x = torch.ones(m, n, dtype=dtype, device=device)
    grid = triton.cdiv(m, rows), triton.cdiv(n, columns)
    return tile[grid](x, x.clone(), m, n, turn, rows, columns, num_warps=warps)


def _gather(
    width: int, dtype: torch.dtype, rows: int, table: int, device: str, scatter: bool = False
) -> Any:
    x = torch.ones(max(table, 2 * rows), width, dtype=dtype, device=device)
    columns = triton.next_power_of_2(width)
    return gather[(2,)](
        x, _indices(table, 2 * rows, device), x.clone(), width, scatter, rows, columns
    )


def _outer(m: int, n: int, warps: int, device: str) -> Any:
    a, b, scale, y = (torch.ones(size, device=device) for size in (m, n, 1, m * n))
    return outer[(1,)](a, b, scale, y, m, n, num_warps=warps)


def _row_sums(n: int, unroll: int | None, block: int, device: str) -> Any:
    x, w, y = (torch.ones(size, device=device) for size in (3 * n, block, 3))
    return row_sums[(3,)](x, w, y, n, unroll, block)


def _two(kernel: Any, programs: int, *rest: Any) -> Case:
    def launch(device: str) -> Any:
        x = torch.ones(4096, device=device)
        return kernel[(programs,)](x, x.clone(), *rest)

    return launch


def _matmul(
    m: int, k: int, dtype: torch.dtype, side: int, depth: int, warps: int, stages: int, device: str
) -> Any:
    a, b = (torch.ones(shape, dtype=dtype, device=device) for shape in ((m, k), (k, side)))
    c, grid = torch.empty(m, side, device=device), (triton.cdiv(m, side),)
    return matmul[grid](a, b, c, m, k, side, depth, num_warps=warps, num_stages=stages)


def _histogram(copies: int, bins: int, block: int, device: str) -> Any:
    y = torch.zeros(bins, dtype=torch.int32, device=device)
    return histogram[(2,)](_indices(bins, 2 * block, device), y, copies, bins, block)


def _described(device: str) -> Any:
    x = torch.ones(32, 32, device=device)
    return described[(1,)](TensorDescriptor.from_tensor(x, [32, 32]), x.clone(), 32)


CASES: dict[str, Case] = {
    "copy": partial(_copy, 4096, F32, 1024, 4),
    "copy, odd length": partial(_copy, 4001, F32, 1024, 4),
    "copy, odd offset": partial(_copy, 4096, F32, 1024, 4, offset=3),
    "copy, offset of half a sector": partial(_copy, 4096, F32, 1024, 4, offset=4),
    "copy, 1 warp": partial(_copy, 1008, F32, 256, 1),
    "copy, 16 warps": partial(_copy, 8192, F32, 4096, 16),
    "copy, bytes": partial(_copy, 8192, I8, 2048, 2),
    "copy, odd bytes": partial(_copy, 999, I8, 512, 4),
    "copy, float16": partial(_copy, 4096, F16, 512, 4),
    "copy, float64": partial(_copy, 2048, F64, 512, 8),
    "copy, odd float64": partial(_copy, 777, F64, 256, 2, offset=1),
    "copy, stride 2": partial(_copy, 1024, F32, 512, 4, stride=2),
    "copy, stride 33": partial(_copy, 512, F16, 256, 8, stride=33),
    "copy, one address": partial(_copy, 512, F32, 256, 2, stride=0, offset=1),
    "copy, block of 16": partial(_copy, 64, F32, 16, 4),
    "copy, block of 64 on 8 warps": partial(_copy, 200, F32, 64, 8),
    "tiles": partial(_tile, 64, 128, F32, False, 32, 64, 4),
    "tiles, odd": partial(_tile, 50, 77, F32, False, 16, 32, 4),
    "tiles, narrow": partial(_tile, 256, 3, F16, False, 128, 4, 2),
    "tiles, small": partial(_tile, 8, 16, F32, False, 4, 8, 4),
    "transpose": partial(_tile, 64, 64, F32, True, 32, 32, 4),
    "transpose, odd": partial(_tile, 45, 70, F16, True, 32, 32, 8),
    "transpose, flat": partial(_tile, 16, 256, F32, True, 2, 256, 4),
    "transpose, bytes": partial(_tile, 128, 128, I8, True, 64, 128, 16),
    "gather, single floats": partial(_gather, 1, F32, 256, 5000),
    "gather, single doubles, repeated": partial(_gather, 1, F64, 256, 24),
    "gather, rows of 13": partial(_gather, 13, F32, 32, 300),
    "gather, rows of 16, repeated": partial(_gather, 16, F32, 64, 5),
    "gather, rows of 16 bytes, repeated": partial(_gather, 16, I8, 256, 40),
    "gather, rows of 256": partial(_gather, 256, F16, 4, 50),
    "scatter, single floats": partial(_gather, 1, F32, 128, 60, scatter=True),
    "scatter, rows of 16, repeated": partial(_gather, 16, F32, 64, 5, scatter=True),
    "broadcast": partial(_outer, 32, 64, 4),
    "broadcast, wide": partial(_outer, 4, 1024, 8),
    "broadcast, tall": partial(_outer, 512, 8, 2),
    "loop": partial(_row_sums, 2048, None, 512),
    "loop, odd": partial(_row_sums, 1000, None, 128),
    "loop, unrolled": partial(_row_sums, 2560, 2, 512),
    "stencil": _two(stencil, 2, 512),
    "branches": _two(branches, 7, 256),
    "scalars": lambda device: increment[(5,)](torch.ones(5, device=device)),
    "no mask, block of 16": _two(small, 1, None, False, 16),
    "no mask, block of 64": _two(small, 1, None, False, 64),
    "no mask, block of 16 and more": _two(small, 1, None, True, 16),
    "masked store": _two(small, 1, 50, False, 128),
    "masked store, large": _two(small, 1, 700, False, 1024),
    "masked store, vectors": _two(small, 1, 704, False, 1024),
    "shifts": _two(shifts, 2, 2048, False, 1024),
    "shifts, masked": _two(shifts, 2, 1008, True, 512),
    "shifts, masked and odd": _two(shifts, 2, 1001, True, 512),
    "shifts, one a thread": _two(shifts, 2, 256, False, 128),
    "one address a row": _two(spread, 1, 32, 64),
    "dot, one trip": partial(_matmul, 64, 32, F16, 64, 32, 4, 1),
    "dot, not pipelined": partial(_matmul, 128, 128, F16, 64, 32, 4, 1),
    "dot, pipelined": partial(_matmul, 128, 256, F16, 64, 32, 4, 3),
    "dot, pipelined past the end": partial(_matmul, 100, 80, F16, 64, 64, 8, 4),
    "dot, odd": partial(_matmul, 50, 77, F16, 32, 32, 4, 3),
    "dot, odd float32": partial(_matmul, 40, 50, F32, 32, 16, 2, 2),
    "dot, small": partial(_matmul, 16, 64, F32, 16, 16, 16, 3),
    "dot, large": partial(_matmul, 128, 256, F16, 128, 64, 4, 4),
    "global atomics": partial(_histogram, 0, 64, 512),
    "shared bins": partial(_histogram, 1, 256, 512),
    "shared bins, few": partial(_histogram, 1, 4, 512),
    "shared bins, copies": partial(_histogram, 8, 64, 1024),
    "shared bins, small block": partial(_histogram, 2, 1024, 16),
    "shared bins, 32 KiB": partial(_histogram, 1, 8192, 256),
    "descriptor": _described,
}
