"""Copies of a contiguous matrix, from one program to a grid of tiles; a transpose; a matmul."""

from typing import Any

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.sim import run_on


@triton.jit
def block_of_pointers(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.arange(0, BLOCK_M)[:, None] * N + tl.arange(0, BLOCK_N)[None, :]
    tl.store(dst_ptr + offsets, tl.load(src_ptr + offsets))


@triton.jit
def block_pointer(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    src = ll.make_block_ptr(
        src_ptr, shape=(M, N), strides=(N, 1),
        offsets=(0, 0), block_shape=(BLOCK_M, BLOCK_N), order=(1, 0),
    )  # fmt: skip
    dst = ll.make_block_ptr(dst_ptr, (M, N), (N, 1), (0, 0), (BLOCK_M, BLOCK_N), (1, 0))
    ll.store(dst, ll.load(src))


@triton.jit
def grid_of_tiles(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n, m = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_M  # this tile's corner
    src = ll.make_block_ptr(src_ptr, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    dst = ll.make_block_ptr(dst_ptr, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    ll.store(dst, ll.load(src, boundary_check=(0, 1)), boundary_check=(0, 1))


@triton.jit
def transposed_tiles(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n, m = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_M
    src = ll.make_block_ptr(src_ptr, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    # dst is (N, M). With its axes swapped it is (M, N) like src, but stored column by column.
    dst = ll.make_block_ptr(dst_ptr, (M, N), (1, M), (m, n), (BLOCK_M, BLOCK_N), (0, 1))
    ll.store(dst, ll.load(src, boundary_check=(0, 1)), boundary_check=(0, 1))


@triton.jit
def matmul_kernel(
    c_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    n, m = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_M
    a = ll.make_block_ptr(a_ptr, (M, K), (K, 1), (m, 0), (BLOCK_M, BLOCK_K), (1, 0))
    b = ll.make_block_ptr(b_ptr, (K, N), (N, 1), (0, n), (BLOCK_K, BLOCK_N), (1, 0))
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(0, K, BLOCK_K):
        left = ll.load(a, boundary_check=(0, 1), padding_option="zero")
        right = ll.load(b, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(left, right, total)
        a, b = ll.advance(a, (0, BLOCK_K)), ll.advance(b, (BLOCK_K, 0))
    c = ll.make_block_ptr(c_ptr, (M, N), (N, 1), (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    ll.store(c, total.to(c.dtype.element_ty), boundary_check=(0, 1))


def _grid(rows: int, columns: int, config: dict[str, int]) -> tuple[int, int]:
    return triton.cdiv(columns, config["BLOCK_N"]), triton.cdiv(rows, config["BLOCK_M"])


def run(kernel: Any, dst: torch.Tensor, src: torch.Tensor, **config: int) -> torch.Tensor:
    """Launch a copy or the transpose: a program for each tile of `src`, or else just one."""
    rows, columns = src.shape
    grid = _grid(rows, columns, config) if kernel.__name__.endswith("tiles") else (1,)
    with run_on(dst):
        kernel[grid](dst, src, rows, columns, **config)
    return dst


def matmul(kernel: Any, a: torch.Tensor, b: torch.Tensor, **config: int) -> torch.Tensor:
    (rows, inner), columns = a.shape, b.shape[1]
    c = a.new_empty(rows, columns)
    with run_on(c):
        kernel[_grid(rows, columns, config)](c, a, b, rows, columns, inner, **config)
    return c
