"""Causal depthwise conv1d, with its window in a register ring."""

from functools import lru_cache

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit import _checks
from labkit.ops._launch import PLANS, Plan, Work, cdiv, operator, power_of_two, warps_for
from labkit.ops._shortcut import shortcut

_CONFIG_LIMITS = {"BLOCK_T": 2**20, "BLOCK_N": 4096, "UNROLL": 64, "num_warps": 32}
_ENOUGH_PROGRAMS = 4096  # to fill a large GPU a few times over


@triton.jit
def _silu(y: tl.tensor) -> tl.tensor:
    """`y / (1 + exp(-y))` in half the instructions, which is what keeps it memory-bound."""
    root = tl.rsqrt(1 + tl.exp2(y * -1.4426950408889634))
    return y * root * root


@triton.jit
def conv1d_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    T: tl.tensor, N: tl.tensor,
    x_strides: tl.tuple, y_strides: tl.tuple,  # (batch, time, channel)
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor,  # (channel, tap), and channel
    K: tl.constexpr, SHARED: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32

    # One grid axis, since the others stop at 65,535. Neighbouring programs take neighbouring
    # channels. Offsets are 64-bit, for tensors past 2**31 elements.
    pid = tl.program_id(0)
    n_blocks, t_blocks = (N - 1) // BLOCK_N + 1, (T - 1) // BLOCK_T + 1
    n = (pid % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = (pid // n_blocks % t_blocks).to(tl.int64) * BLOCK_T
    batch = (pid // n_blocks // t_blocks).to(tl.int64)
    steps = tl.minimum(T - start, BLOCK_T).to(tl.int32)
    live = n < N
    x_ptrs = x_ptr + batch * x_strides[0] + n * x_strides[2]
    y_ptrs = y_ptr + batch * y_strides[0] + n * y_strides[2] + start * y_strides[1]

    # The halo: the K - 1 inputs before this time block, behind one row that the first push drops.
    ring = ll.ring_zeros(1, BLOCK_N, ACC)
    if K > 1:
        halo = ll.load_rows(x_ptrs, x_strides[1], start - (K - 1), T, K - 1, live, ACC)
        ring += halo  # joins the two tuples
    x_ptrs += start * x_strides[1]

    bias = None
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + n * bias_stride, mask=live).to(ACC)
    if SHARED:
        taps = ll.load_rows(w_ptr, W_STRIDES[1], 0, K, K, dtype=ACC)
    else:
        # One coalesced tile, taken apart: a load per tap would touch a sector per channel.
        j = tl.arange(0, triton.next_power_of_2(K))[None, :]
        w_ptrs = w_ptr + n[:, None] * W_STRIDES[0] + j.to(tl.int64) * W_STRIDES[1]
        taps = ll.columns(tl.load(w_ptrs, mask=live[:, None] & (j < K)).to(ACC))[:K]

    for t in range(0, steps, UNROLL):
        # All of a trip's loads are issued before any is needed, which keeps the memory busy.
        rows = ll.load_rows(x_ptrs, x_strides[1], t, steps, UNROLL, live)
        for u in tl.static_range(UNROLL):
            ring = ll.ring_push(ring, rows[u])
            y = ll.ring_dot(ring, taps, bias)
            if SILU:
                y = _silu(y)
            tl.store(y_ptrs, y, mask=live & (t + u < steps))
            y_ptrs += y_strides[1]


def _choose(
    shape: tuple[int, ...], width: int, shared: bool, dtype: torch.dtype, given: tuple[int, ...]
) -> tuple[int, int, int, int]:
    """Fill the gaps in (BLOCK_T, BLOCK_N, UNROLL, num_warps), by rules drawn from sweeps."""
    batch, steps, channels = shape
    block_t, block_n, unroll, warps = given
    # A thread takes 8 bytes of each row, or fewer where the ring and its taps would spill.
    registers = width * (1 if shared else 2) * (2 if dtype == torch.float64 else 1)
    per_thread = min(8 // dtype.itemsize, 4 if registers <= 16 else 2 if registers <= 64 else 1)
    block_n = block_n or min(32 * (warps or 2) * per_thread, power_of_two(channels))
    warps = warps or warps_for(block_n, 32 * per_thread)
    # Short time blocks suit the memory best, but the halo and the taps need some length to pay.
    if per_thread == 4 and registers <= 8:
        span, trip = 16, 8
    else:
        span, trip = max(16, 16 * cdiv(3 * registers, 32)), 16 if width <= 32 else 8
    if not block_t:
        block_t = power_of_two(steps) if steps <= 2 * span else span
        columns = batch * cdiv(channels, block_n)
        while block_t >= 2 * max(8, width) and columns * cdiv(steps, block_t) < _ENOUGH_PROGRAMS:
            block_t //= 2
    return block_t, block_n, unroll or min(block_t, trip), warps


@lru_cache(PLANS)
def _plan(
    shape: tuple[int, ...],
    x_strides: tuple[int, ...],
    w_strides: tuple[int, ...],
    bias_strides: tuple[int, ...],
    width: int,
    dtype: torch.dtype,
    silu: bool,
    config: tuple[int, ...],
) -> Plan:
    batch, steps, channels = (1, *shape)[-3:]
    shared = len(w_strides) == 1
    block_t, block_n, unroll, warps = _choose(
        (batch, steps, channels), width, shared, dtype, config
    )
    programs = batch * cdiv(steps, block_t) * cdiv(channels, block_n)
    rows = cdiv(min(block_t, steps), unroll) * unroll
    accesses = programs * 2 * (width + rows)
    return Plan(
        "causal_conv1d",
        conv1d_kernel,
        programs,
        Work(2 * accesses + programs * rows * width // 4, accesses * block_n),
        T=steps,
        N=channels,
        x_strides=(0, *x_strides)[-3:],
        y_strides=(0, *_output_strides(shape, x_strides))[-3:],
        W_STRIDES=(0, *w_strides)[-2:],
        bias_stride=(0, *bias_strides)[-1],
        K=width,
        SHARED=shared,
        SILU=silu,
        BLOCK_T=block_t,
        BLOCK_N=block_n,
        UNROLL=unroll,
        num_warps=warps,
    )


def _output_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Contiguous, unless time is the contiguous dimension of the input: then it stays so."""
    steps, channels = shape[-2:]
    inner = (1, steps) if strides[-2] == 1 and strides[-1] > 1 else (channels, 1)
    return (steps * channels, *inner)[-len(shape) :]


def _output(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty_strided(x.shape, _output_strides(x.shape, x.stride()))


@operator("causal_conv1d", fake=_output)
def _forward(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, silu: bool, config: list[int]
) -> torch.Tensor:
    bias_strides = () if bias is None else bias.stride()
    strides = x.stride(), weight.stride(), bias_strides
    plan = _plan(x.shape, *strides, weight.shape[-1], x.dtype, silu, tuple(config))
    plan.check_size(x.device)
    y = _output(x)
    plan(x, weight, bias, y)
    return y


@shortcut
def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """`y[t] = sum_j weight[..., j] * x[t - K + 1 + j] + bias`, with zeros before `x[0]`.

    Args:
        x: `(T, N)` or `(B, T, N)`, with any strides.
        weight: `(K,)`, shared by all channels, or `(N, K)`, for `K` from 1 to 64.
        bias: 0-D or `(N,)`.
        activation: None or `"silu"`.
        config: Any of `BLOCK_T` (time steps per program), `BLOCK_N` (channels per program),
            `UNROLL` (time steps per loop trip) and `num_warps`. The rest follow from the shape.

    Returns:
        A tensor of `x`'s shape and dtype. Sums are kept in float32, or float64 if `x` is.
    """
    _checks.conv1d(x, weight, bias, activation)
    advice = "train with labkit.reference.causal_conv1d"
    _checks.no_gradient("causal_conv1d", advice, x=x, weight=weight, bias=bias)
    return _forward(x, weight, bias, activation == "silu", _checks.config(config, _CONFIG_LIMITS))
