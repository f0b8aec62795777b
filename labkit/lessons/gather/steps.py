"""Three ways to `dst[dst_rows] = src[src_rows]`, for contiguous 2-D tensors and good indices."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from labkit.sim import run_on


@triton.jit
def index_per_element(
    dst_ptr: tl.tensor, dst_index_ptr: tl.tensor, src_ptr: tl.tensor, src_index_ptr: tl.tensor,
    n: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    src_index = tl.load(src_index_ptr + i, mask=i < n)
    dst_index = tl.load(dst_index_ptr + i, mask=i < n)
    tl.store(dst_ptr + dst_index, tl.load(src_ptr + src_index, mask=i < n), mask=i < n)


@triton.jit
def index_per_row(
    dst_ptr: tl.tensor, dst_rows_ptr: tl.tensor, src_ptr: tl.tensor, src_rows_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK_C)  # programs per row
    i = tl.program_id(0) // blocks
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    src_row = tl.load(src_rows_ptr + i).to(tl.int64)  # one number each
    dst_row = tl.load(dst_rows_ptr + i).to(tl.int64)
    values = tl.load(src_ptr + src_row * width + c, mask=c < width)
    tl.store(dst_ptr + dst_row * width + c, values, mask=c < width)


@triton.jit
def tile_of_rows(
    dst_ptr: tl.tensor, dst_rows_ptr: tl.tensor, src_ptr: tl.tensor, src_rows_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK_C)
    i = tl.program_id(0) // blocks * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]  # a column of rows
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    src_row = tl.load(src_rows_ptr + i, mask=i < count).to(tl.int64)
    dst_row = tl.load(dst_rows_ptr + i, mask=i < count).to(tl.int64)
    mask = (i < count) & (c < width)
    values = tl.load(src_ptr + src_row * width + c, mask=mask)
    tl.store(dst_ptr + dst_row * width + c, values, mask=mask)


def element_indices(rows: torch.Tensor, width: int) -> torch.Tensor:
    """One int32 offset for every element of these rows."""
    return (rows[:, None] * width + torch.arange(width, device=rows.device)).flatten().int()


def prepare(
    kernel: Any,
    dst: torch.Tensor,
    dst_rows: torch.Tensor,
    src: torch.Tensor,
    src_rows: torch.Tensor,
    **config: int,
) -> Callable[[], torch.Tensor]:
    """Work out a kernel's grid and arguments. The function returned launches it and gives `dst`."""
    count, width = len(src_rows), src.shape[1]
    sizes: tuple[int, ...] = (count, width)
    if "BLOCK" in config:
        dst_rows, src_rows = element_indices(dst_rows, width), element_indices(src_rows, width)
        sizes, programs = (count * width,), triton.cdiv(count * width, config["BLOCK"])
    else:
        programs = triton.cdiv(count, config.get("BLOCK_R", 1)) * triton.cdiv(
            width, config["BLOCK_C"]
        )

    def launch() -> torch.Tensor:
        with run_on(dst):
            kernel[(programs,)](dst, dst_rows, src, src_rows, *sizes, **config)
        return dst

    return launch


def run(kernel: Any, *tensors: torch.Tensor, **config: int) -> torch.Tensor:
    """Launch one of these kernels on `dst, dst_rows, src, src_rows`."""
    dst, dst_rows, src, src_rows = tensors
    return prepare(kernel, dst, dst_rows, src, src_rows, **config)()
