"""Causal depthwise conv1d, with its window in a register ring."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit import _checks
from labkit.ops import _conv1d_parts as parts
from labkit.ops import _indices, _packing, conv1d_time
from labkit.ops._conv1d_parts import Strides
from labkit.ops._launch import PLANS, Plan, Work, cdiv, operator, power_of_two, warps_for
from labkit.ops._shortcut import shortcut
from labkit.ops.conv1d_backward import gradients
from labkit.ops.conv1d_state import write_state

_CONFIG_LIMITS = {"BLOCK_T": 2**20, "BLOCK_N": 4096, "UNROLL": 64, "num_warps": 32}
_ENOUGH_PROGRAMS = 4096  # to fill a large GPU a few times over

Tensor = torch.Tensor


@triton.jit
def conv1d_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    state_ptr: tl.tensor, blocks_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    x_strides: tl.tuple, y_strides: tl.tuple, state_strides: tl.tuple,  # (sequence, time, channel)
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32

    # One grid axis, since the others stop at 65,535. Neighbouring programs take neighbouring
    # channels. Offsets are 64-bit, for tensors past 2**31 elements.
    pid, n_blocks = tl.program_id(0), (N - 1) // BLOCK_N + 1
    n = (pid % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    sequence, first, length, start = parts.place(blocks_ptr, pid // n_blocks, T, BLOCK_T)
    steps, live = tl.minimum(length - start, BLOCK_T).to(tl.int32), n < N
    x_ptrs = parts.at(x_ptr, x_strides, sequence, first, n)
    y_ptrs = parts.at(y_ptr, y_strides, sequence, first + start, n)

    # The halo: the K - 1 inputs before this time block, from x or from the state.
    state = None if state_ptr is None else parts.at(state_ptr, state_strides, sequence, 0, n)
    ring = parts.load_history(
        x_ptrs, x_strides[1], state, state_strides[1], start, length, live, K, ACC
    )
    x_ptrs += start * x_strides[1]
    bias = None if bias_ptr is None else tl.load(bias_ptr + n * bias_stride, mask=live).to(ACC)
    taps = parts.load_taps(w_ptr, n, live, W_STRIDES, K, ACC)

    for t in range(0, steps, UNROLL):
        # All of a trip's loads are issued before any is needed, which keeps the memory busy.
        rows = ll.load_rows(x_ptrs, x_strides[1], t, steps, UNROLL, live)
        for u in tl.static_range(UNROLL):
            ring = ll.ring_push(ring, rows[u])
            y = parts.activate(ll.ring_dot(ring, taps, bias), SILU)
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
    shape: tuple[int, int, int],
    packed: bool,
    x_strides: Strides,
    state_strides: Strides,
    weight_strides: tuple[Strides, int],
    width: int,
    dtype: torch.dtype,
    silu: bool,
    config: tuple[int, ...],
) -> tuple[Plan, int]:
    """A launch, and its time block."""
    sequences, steps, channels = shape
    y_strides = parts.strides_like(shape, x_strides)
    y_strides = (0, *y_strides[1:]) if packed else y_strides
    by_time = parts.time_is_contiguous(x_strides)
    if by_time:
        whole = [] if packed else [x_strides, y_strides]
        sizes = conv1d_time.choose(steps, channels, dtype.itemsize, whole, config)
        rows, lanes = sizes["RUN"], sizes["BLOCK_N"] * sizes["BLOCK_T"] // sizes["RUN"]
    else:
        batch, shared = 1 if packed else sequences, weight_strides[0][0] == 0
        chosen = _choose((batch, steps, channels), width, shared, dtype, config)
        sizes = dict(zip(_CONFIG_LIMITS, chosen, strict=True))
        rows, lanes = cdiv(min(chosen[0], steps), chosen[2]) * chosen[2], chosen[1]
    blocks = _packing.block_count(sequences, steps, sizes["BLOCK_T"], packed) if steps else 0
    programs = blocks * cdiv(channels, sizes["BLOCK_N"])
    accesses = programs * 2 * (width + rows)
    plan = Plan(
        "causal_conv1d",
        conv1d_time.time_kernel if by_time else conv1d_kernel,
        programs,
        Work(2 * accesses + programs * rows * width // 4, accesses * lanes),
        T=steps,
        N=channels,
        x_strides=x_strides,
        y_strides=y_strides,
        state_strides=state_strides,
        W_STRIDES=weight_strides[0],
        bias_stride=weight_strides[1],
        K=width,
        SILU=silu,
        **sizes | ({"blocks": blocks} if by_time else {}),
    )
    return plan, sizes["BLOCK_T"]


def _outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    return_state: bool,
    *_: object,
) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so an empty tensor stands for a state that is not wanted."""
    shape = _checks.state_shape(x, weight, cu_seqlens) if return_state else (0,)
    return parts.empty_like(x), x.new_empty(shape, dtype=_checks.state_dtype(x, state))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.return_state, ctx.silu = inputs[5:7]
    if not any(t is not None and t.requires_grad for t in (inputs[0], inputs[3])):
        ctx.mark_non_differentiable(output[1])  # the weights have no part in the new state


def _backward(ctx: Any, dy: Tensor, dnew: Tensor) -> tuple[Tensor | None, ...]:
    handed_on = dnew.resolve_neg() if ctx.return_state else None
    x, weight, bias, state, cu_seqlens = ctx.saved_tensors
    found = gradients(x, weight, bias, state, cu_seqlens, dy.resolve_neg(), handed_on, ctx.silu)
    wanted = zip(found, ctx.needs_input_grad, strict=False)
    return *(grad if needed else None for grad, needed in wanted), *[None] * 5


@operator("causal_conv1d", fake=_outputs, gradient=(_remember, _backward))
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    return_state: bool,
    silu: bool,
    check: str,
    config: list[int],
) -> tuple[Tensor, Tensor]:
    strides = parts.strides_of(x), parts.strides_of(state), parts.weight_strides(weight, bias)
    shape, packed = _checks.sequences_shape(x, cu_seqlens), cu_seqlens is not None
    plan, block_t = _plan(shape, packed, *strides, weight.shape[-1], x.dtype, silu, (*config,))
    plan.check_size(x.device)
    table, finish = _packing.blocks(cu_seqlens, x, block_t, check)
    y, new_state = _outputs(x, weight, bias, state, cu_seqlens, return_state)
    plan(x, weight, bias, y, state, table)
    if return_state:
        write_state(new_state, x, state, cu_seqlens)
    finish()
    return y, new_state


@shortcut
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state: Tensor | None = None,
    cu_seqlens: _checks.Indices | None = None,
    return_state: bool = False,
    check: bool = True,
    config: _checks.Config | None = None,
) -> Any:
    """`y[t] = sum_j weight[..., j] * x[t - K + 1 + j] + bias`. Differentiable in every float input.

    Args:
        x: `(T, N)` or `(B, T, N)`, with any strides.
        weight: `(K,)`, shared by all channels, or `(N, K)`, for `K` from 1 to 64.
        bias: 0-D or `(N,)`.
        activation: None or `"silu"`.
        state: The `K - 1` inputs before each sequence, oldest first: `(K - 1, N)`, or
            `(B, K - 1, N)` for a batch or packed sequences. Zeros by default.
        cu_seqlens: `S + 1` offsets, from 0 to `T`, of `S` sequences packed into a `(T, N)` input.
        return_state: Return `(y, new_state)`, where `new_state` continues the sequences.
        check: Raise ValueError for bad `cu_seqlens`, which costs one synchronisation if they are
            on the GPU. If False, bad ones give a wrong result but touch no other memory.
        config: Any of `BLOCK_T` (time steps per program), `BLOCK_N` (channels per program),
            `UNROLL` (time steps per loop trip) and `num_warps`, for the forward pass.

    Returns:
        A tensor of `x`'s shape and dtype. Sums are kept in float32, or float64 if `x` is.
    """
    offsets = _checks.conv1d(x, weight, bias, activation, state, cu_seqlens)
    options = activation == "silu", _indices.mode(check), _checks.config(config, _CONFIG_LIMITS)
    y, new_state = _forward(x, weight, bias, state, offsets, bool(return_state), *options)
    return (y, new_state) if return_state else y
