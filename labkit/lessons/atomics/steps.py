"""Chapter 4's step-by-step kernels, for contiguous tensors and good indices."""

from typing import Any

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.sim import run_on

TILE_N = 64  # the width of the position-bias table's tile


@triton.jit
def global_atomics(
    bins_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index, values = tl.load(index_ptr + i, mask=i < n), tl.load(values_ptr + i, mask=i < n)
    tl.atomic_add(bins_ptr + index, values, mask=i < n, sem="relaxed")


@triton.jit
def replicated_bins(
    bins_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BINS: tl.constexpr, BLOCK: tl.constexpr, REPLICAS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index, values = tl.load(index_ptr + i, mask=i < n), tl.load(values_ptr + i, mask=i < n)
    replica = tl.program_id(0) % REPLICAS  # the launcher sums the replicas afterwards
    tl.atomic_add(bins_ptr + replica * BINS + index, values, mask=i < n, sem="relaxed")


@triton.jit
def shared_atomics(
    bins_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BINS: tl.constexpr, BLOCK: tl.constexpr, COPIES: tl.constexpr,
) -> None:  # fmt: skip
    bins = ll.shared_bins(BINS, values_ptr.dtype.element_ty, COPIES)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        index, values = tl.load(index_ptr + i, mask=i < n), tl.load(values_ptr + i, mask=i < n)
        bins.add(index, values, mask=i < n)
    tl.atomic_add(bins_ptr + tl.arange(0, BINS), bins.read(), sem="relaxed")


def run(
    kernel: Any,
    index: torch.Tensor,
    values: torch.Tensor,
    bins: int,
    programs: int | None = None,
    **config: int,
) -> torch.Tensor:
    """Launch one of these kernels: on a program per block, unless it is given a number."""
    replicas, n = config.get("REPLICAS"), len(index)
    table = values.new_zeros((replicas, bins) if replicas else bins)
    with run_on(values):
        grid = (programs or triton.cdiv(n, config["BLOCK"]),)
        kernel[grid](table, index, values, n, BINS=bins, **config)
    return table.sum(0) if replicas else table


def skewed(n: int, bins: int, power: float, device: torch.device | str = "cpu") -> torch.Tensor:
    """int32 indices `bins * u**power`, for uniform `u`. The higher the power, the more are 0."""
    return (bins * torch.rand(n, device=device) ** power).int().clamp_(max=bins - 1)


@triton.jit
def table_global(
    tables_ptr: tl.tensor, N: tl.constexpr, SEM: tl.constexpr, SCOPE: tl.constexpr
) -> None:
    table_ptr = tables_ptr + tl.program_id(0).to(tl.int64) * (2 * N - 1)  # this program's own
    first = tl.program_id(0) % (N // 64) * 64
    n = first + tl.arange(0, 64)[None, :]
    for top in range(first, N, 16):
        m = top + tl.arange(0, 16)[:, None]
        tl.atomic_add(table_ptr + (n - m + N - 1), 1, sem=SEM, scope=SCOPE)


@triton.jit
def table_shared(tables_ptr: tl.tensor, N: tl.constexpr) -> None:
    table = ll.shared_bins(2 * N - 1, tl.int32)
    first = tl.program_id(0) % (N // 64) * 64
    n = first + tl.arange(0, 64)[None, :]
    for top in range(first, N, 16):
        m = top + tl.arange(0, 16)[:, None]
        table.add(n - m + N - 1, 1)
    d = tl.arange(0, 2 * N)
    table_ptr = tables_ptr + tl.program_id(0).to(tl.int64) * (2 * N - 1)
    tl.store(table_ptr + d, table.read(), mask=d < 2 * N - 1)


def tables(kernel: Any, heads: int, N: int, device: Any = "cpu", **config: Any) -> torch.Tensor:
    """Every program's table. Only global atomics need them to start at zero."""
    new = torch.zeros if "SEM" in config else torch.empty
    out = new((heads, N // TILE_N, 2 * N - 1), dtype=torch.int32, device=device)
    with run_on(out):
        kernel[(heads * (N // TILE_N),)](out, N, **config)
    return out


def expected_tables(heads: int, N: int, device: Any = "cpu") -> torch.Tensor:
    position = torch.arange(N, device=device)
    index = position - position[:, None] + N - 1
    strips = (index[first:, first : first + TILE_N].flatten() for first in range(0, N, TILE_N))
    counts = torch.stack([torch.bincount(strip, minlength=2 * N - 1) for strip in strips])
    return counts.int().repeat(heads, 1, 1)


@triton.jit
def atomic_per_element(
    out_ptr: tl.tensor, grad_ptr: tl.tensor, Z: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    for z in range(Z):
        tile = tl.load(grad_ptr + (z * N + m) * N + n)
        tl.atomic_add(out_ptr + (n - m + N - 1), tile, sem="relaxed")


@triton.jit
def batch_first(
    out_ptr: tl.tensor, grad_ptr: tl.tensor, Z: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for z in range(Z):
        total += tl.load(grad_ptr + (z * N + m) * N + n)
    tl.atomic_add(out_ptr + (n - m + N - 1), total, sem="relaxed")


def diagonals(kernel: Any, grad: torch.Tensor, **config: int) -> torch.Tensor:
    """Launch one of these two on a `(Z, N, N)` gradient, which the tiles must divide."""
    batch, side, _ = grad.shape
    out = grad.new_zeros(2 * side - 1)
    with run_on(grad):
        grid = side // config["BLOCK_N"], side // config["BLOCK_M"]
        kernel[grid](out, grad, batch, side, **config)
    return out
