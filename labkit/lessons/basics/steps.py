"""The opening chapter's kernels."""

import torch
import triton
import triton.language as tl

from labkit.sim import run_on


@triton.jit
def add_relu_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
    y = tl.load(y_ptr + i, mask=i < n)
    tl.store(out_ptr + i, tl.maximum(x + y, 0), mask=i < n)


@triton.jit
def strided_copy(
    x_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, stride: tl.tensor,
    BLOCK: tl.constexpr, MASK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n if MASK else None
    tl.store(out_ptr + i, tl.load(x_ptr + i * stride, mask=mask), mask=mask)


def add_relu(
    x: torch.Tensor, y: torch.Tensor, BLOCK: int = 1024, num_warps: int = 4
) -> torch.Tensor:
    """`relu(x + y)` for two contiguous vectors of one length."""
    out, n = torch.empty_like(x), x.numel()
    with run_on(x):  # the simulator for CPU tensors; nothing for CUDA tensors
        add_relu_kernel[(triton.cdiv(n, BLOCK),)](x, y, out, n, BLOCK=BLOCK, num_warps=num_warps)
    return out
