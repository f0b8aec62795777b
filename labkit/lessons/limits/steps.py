"""Chapter 7's kernels and their launchers, for contiguous tensors of under 2**31 elements."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def softmax_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, c = tl.program_id(0) * columns, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row + c, mask=c < columns, other=float("-inf"))
    weights = tl.exp(x - tl.max(x))
    tl.store(out_ptr + row + c, weights / tl.sum(weights), mask=c < columns)


def softmax(x: Tensor, num_warps: int = 8) -> Tensor:
    out, (rows, columns) = torch.empty_like(x), x.shape
    softmax_kernel[(rows,)](x, out, columns, triton.next_power_of_2(columns), num_warps=num_warps)
    return out


@triton.jit
def online_softmax_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, columns: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * columns
    top, total = float("-inf"), 0.0
    for start in tl.range(0, columns, BLOCK, num_stages=STAGES):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + c, mask=c < columns, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    for start in tl.range(0, columns, BLOCK, num_stages=STAGES):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + c, mask=c < columns, other=float("-inf"))
        tl.store(out_ptr + row + c, tl.exp(x - top) / total, mask=c < columns)


def online_softmax(x: Tensor, BLOCK: int = 8192, STAGES: int = 3, num_warps: int = 16) -> Tensor:
    out, (rows, columns) = torch.empty_like(x), x.shape
    online_softmax_kernel[(rows,)](x, out, columns, BLOCK, STAGES, num_warps=num_warps)
    return out


@triton.jit
def matmul_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, out_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0)
        b = tl.load(b_ptr + k[:, None] * N + n, mask=(k[:, None] < K) & (n < N), other=0)
        total += tl.dot(a, b)
    tl.store(out_ptr + m * N + n, total, mask=(m < M) & (n < N))


def matmul(
    a: Tensor, b: Tensor, BLOCK_M: int = 128, BLOCK_N: int = 256, BLOCK_K: int = 64,
    num_warps: int = 8, num_stages: int = 3,
) -> Tensor:  # fmt: skip
    (M, K), N = a.shape, b.shape[1]
    out, grid = a.new_empty(M, N), (triton.cdiv(M, BLOCK_M), triton.cdiv(N, BLOCK_N))
    matmul_kernel[grid](
        a, b, out, M, N, K, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=num_warps, num_stages=num_stages
    )
    return out


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor, T: tl.tensor,
    scale: tl.tensor, D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * BLOCK_Q
    i = first + tl.arange(0, BLOCK_Q)[:, None]
    d = tl.program_id(1) * T * D + tl.arange(0, D)[None, :]  # in this program's head
    q = tl.load(q_ptr + i * D + d, mask=i < T, other=0)
    top = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    total, mix = tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q, D], tl.float32)
    for start in range(0, first + BLOCK_Q, BLOCK_K):  # it stops at the last query's own key
        j = start + tl.arange(0, BLOCK_K)
        k = tl.load(k_ptr + j[:, None] * D + d, mask=j[:, None] < T, other=0)
        v = tl.load(v_ptr + j[:, None] * D + d, mask=j[:, None] < T, other=0)
        scores = tl.where(j[None, :] <= i, tl.dot(q, k.T) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        shrink, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        total = total * shrink + tl.sum(weights, axis=1)
        mix = mix * shrink[:, None] + tl.dot(weights.to(tl.float16), v)
        top = new_top
    tl.store(out_ptr + i * D + d, mix / total[:, None], mask=i < T)


def attention(
    q: Tensor, k: Tensor, v: Tensor, BLOCK_Q: int = 64, BLOCK_K: int = 64,
    num_warps: int = 4, num_stages: int = 3,
) -> Tensor:  # fmt: skip
    out, (batch, heads, T, D) = torch.empty_like(q), q.shape
    scale = D**-0.5 * math.log2(math.e)  # the second factor turns exp2 into exp
    attention_kernel[triton.cdiv(T, BLOCK_Q), batch * heads](
        q, k, v, out, T, scale, D, BLOCK_Q, BLOCK_K, num_warps=num_warps, num_stages=num_stages
    )
    return out
