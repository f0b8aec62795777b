"""A script for a GPU, with two bugs that seldom show on one. Try `labkit check` on it."""

import torch
import triton
import triton.language as tl


@triton.jit
def squares(x_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, c = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + c, mask=c < n)
    tl.atomic_add(out_ptr + row, tl.sum(x * x))


x, out = torch.randn(1, 100, device="cuda"), torch.empty(1, device="cuda")
squares[1, 1](x, out, 100, BLOCK=128)
print(out.sqrt())
