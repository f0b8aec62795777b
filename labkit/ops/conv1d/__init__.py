"""Causal depthwise conv1d, with its window in a register ring.

This file is the forward pass. Beside it are the `backward` pass, the streaming `step`, the kernels
for `time_major` inputs, for the `state` and for `packing`, and the `parts` that they share.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import checks
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two, snug_block, warps_for
from labkit._runtime.repeat import repeatable
from labkit.ops.conv1d import packing, parts, time_major
from labkit.ops.conv1d.backward import gradients
from labkit.ops.conv1d.parts import Config, state_dtype, state_shape
from labkit.ops.conv1d.state import write_state

MAX_WIDTH = 64
_LIMITS = Config(BLOCK_T=2**20, BLOCK_N=4096, UNROLL=64, num_warps=32)
_ENOUGH_PROGRAMS = 4096  # to fill a large GPU a few times over


# A bias known to be contiguous would be loaded in vectors, and rows that cannot be would then be
# laid out to match it, and pass through shared memory on their way to the store.
@triton.jit(do_not_specialize=["T", "BLOCK_T", "bias_stride"])
def conv1d_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor,
    state_ptr: tl.tensor, blocks_ptr: tl.tensor, ids_ptr: tl.tensor, T: tl.tensor, N: tl.tensor,
    x_strides: tl.tuple, y_strides: tl.tuple, state_strides: tl.tuple,  # (sequence, time, channel)
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor, K: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.tensor, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    x_strides, y_strides = parts.aligned(x_strides, VECTOR), parts.aligned(y_strides, VECTOR)

    # One grid axis, since the others stop at 65,535. Neighbouring programs take neighbouring
    # channels. Offsets are 64-bit, for tensors past 2**31 elements.
    pid, n_blocks = tl.program_id(0), (N - 1) // BLOCK_N + 1
    n = (pid % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    sequence, first, length, start = parts.locate_block(blocks_ptr, pid // n_blocks, T, BLOCK_T)
    steps, live = tl.minimum(length - start, BLOCK_T).to(tl.int32), n < N // VECTOR * VECTOR
    x_ptrs = parts.pointers(x_ptr, x_strides, sequence, first, n)
    y_ptrs = parts.pointers(y_ptr, y_strides, sequence, first + start, n)

    # The halo: the K - 1 inputs before this time block, from x or from the state.
    state = None if state_ptr is None else parts.pointers(state_ptr, state_strides, sequence, 0, n)
    ring = parts.load_history(
        x_ptrs, x_strides[1], state, state_strides[1], start, length, live, K, ACC
    )
    x_ptrs += start * x_strides[1]
    bias = None if bias_ptr is None else tl.load(bias_ptr + n * bias_stride, mask=live).to(ACC)
    taps = parts.load_taps(w_ptr, n, live, W_STRIDES, K, ACC)

    for t in range(0, steps, UNROLL):
        # All of a trip's loads are issued before any is needed, which keeps the memory busy.
        rows = ll.load_rows(x_ptrs, x_strides[1], t, steps, UNROLL, live)
        if ids_ptr is not None:
            ids = parts.load_ids(ids_ptr + sequence * T, start + t - (K - 1), T, K - 1 + UNROLL)
        for u in tl.static_range(UNROLL):
            ring = ll.ring_push(ring, rows[u])
            y = parts.output(ring, None if ids_ptr is None else ids[u : u + K], taps, bias, SILU)
            tl.store(y_ptrs, y, mask=live & (t + u < steps))
            y_ptrs += y_strides[1]


def _choose(x: Tensor, weight: Tensor, y_strides: parts.Strides, given: Config) -> dict[str, Any]:
    """Fill the gaps in the config, by rules drawn from sweeps."""
    batch, steps, channels = (1, *x.shape)[-3:]
    width, shared = weight.shape[-1], weight.ndim == 1 or weight.stride(0) == 0
    # A thread takes 8 bytes of each row, or fewer where the ring and its taps would spill.
    registers = width * (1 if shared else 2) * (2 if x.dtype == torch.float64 else 1)
    per_thread = min(8 // x.itemsize, 4 if registers <= 16 else 2 if registers <= 64 else 1)
    vector = parts.widest_vector(per_thread, channels, parts.strides_of(x), y_strides)
    per_thread = min(per_thread, vector if x.itemsize == 2 else 2)  # rows that are not aligned
    threads = 32 * (given.num_warps or (4 if per_thread * x.itemsize == 2 and width <= 8 else 2))
    narrowest = 32 * min(per_thread, 2)
    block_n = given.BLOCK_N or snug_block(channels, threads * per_thread, narrowest)
    # Short time blocks suit the memory best, but the halo and the taps need some length to pay.
    if per_thread == 4 and registers <= 8:
        span, trip = 16, 8
    else:
        span, trip = max(16, 16 * cdiv(3 * registers, 32)), 16 if width <= 32 else 8
    enough = _ENOUGH_PROGRAMS
    if registers > 32:  # few such programs fit at once, and each is slow to start
        span, enough = 256, _ENOUGH_PROGRAMS // 4
    if not (block_t := given.BLOCK_T):
        block_t = power_of_two(steps) if steps <= 2 * span else span
        across = batch * cdiv(channels, block_n)  # programs for each time block
        while block_t >= 2 * max(8, width) and across * cdiv(steps, block_t) < enough:
            block_t //= 2
    return {
        "BLOCK_T": block_t,
        "BLOCK_N": block_n,
        "UNROLL": given.UNROLL or min(block_t, trip),
        "VECTOR": vector,
        "num_warps": given.num_warps or warps_for(block_n, 32 * per_thread),
    }


@planned
def plan_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    y_strides: parts.Strides,
    silu: bool,
    config: Config,
) -> Plan:
    """Plan the forward launch. The drop-in also gives it a contiguous `(B, T)` of sequence ids."""
    sequences, steps, channels = parts.sequences_shape(x, cu_seqlens)
    packed = cu_seqlens is not None
    x_strides = parts.strides_of(x)
    by_time = parts.time_is_contiguous(x_strides) and parts.time_is_contiguous(y_strides)
    if by_time:
        sizes = time_major.choose(x, weight.shape[-1], y_strides, [x_strides], packed, config)
        blocks = time_major.block_count(sequences, steps, packed, sizes)
        together = blocks if packed else cdiv(steps, sizes["BLOCK_T"])
        sizes["together"] = together if sizes["runs"] is None else None
    else:
        sizes = _choose(x, weight, y_strides, config)
        blocks = parts.block_count(sequences, steps, sizes["BLOCK_T"], packed)
    return Plan(
        time_major.time_kernel if by_time else conv1d_kernel,
        blocks * cdiv(channels, sizes["BLOCK_N"]) if steps else 0,
        T=steps,
        N=channels,
        x_strides=x_strides,
        y_strides=y_strides,
        state_strides=parts.strides_of(state),
        **parts.filter_arguments(weight, bias, silu),
        **sizes,
    )


def check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    checks.floats("x", x)
    checks.floats("weight", weight, like=x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (T, N) or (B, T, N)")
    channels = x.shape[-1]
    if weight.ndim not in (1, 2) or (weight.ndim == 2 and weight.shape[0] != channels):
        hint = ""
        if weight.ndim == 3:
            hint = ". From an nn.Conv1d, pass conv.weight[:, 0]"
        elif weight.ndim == 2 and weight.shape[0] == x.shape[-2]:
            hint = ". Channels come last: if x is (B, N, T), pass x.mT"
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; for x with {channels} channels "
            f"it must be (K,) or ({channels}, K){hint}"
        )
    if not 1 <= weight.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"weight has {weight.shape[-1]} taps; it must have 1 to {MAX_WIDTH}")
    if bias is not None:
        checks.floats("bias", bias, like=x)
        if bias.ndim > 1 or (bias.ndim == 1 and bias.shape[0] != channels):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be () or ({channels},)")
    if activation not in (None, "silu"):
        raise ValueError(f"activation={activation!r} must be None or 'silu'")


def check_arguments(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state: Tensor | None,
    cu_seqlens: checks.Indices | None,
) -> Tensor | None:
    """Refuse bad arguments to `causal_conv1d`, and return `cu_seqlens` as a tensor."""
    check_filter(x, weight, bias, activation)
    offsets = None if cu_seqlens is None else checks.indices("cu_seqlens", cu_seqlens)
    if offsets is not None and x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; with cu_seqlens it must be (T, N)")
    if offsets is not None and (offsets.ndim != 1 or offsets.shape[0] < 1 + (x.shape[0] > 0)):
        raise ValueError(
            f"cu_seqlens has shape {tuple(offsets.shape)}; it must be 1-D: 0, and then the end of "
            "each sequence"
        )
    if state is not None:
        checks.floats("state", state, like=x)
        if state.shape != (wanted := state_shape(x, weight, offsets)):
            raise ValueError(
                f"state has shape {tuple(state.shape)}; it must be {wanted}, with the K - 1 "
                "inputs before each sequence"
            )
    return offsets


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
    shape = state_shape(x, weight, cu_seqlens) if return_state else (0,)
    return parts.empty_like(x), x.new_empty(shape, dtype=state_dtype(x, state))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, state, cu_seqlens, ctx.return_state, ctx.silu, *_ = inputs
    ctx.save_for_backward(x, weight, bias, state, cu_seqlens)
    if not any(t is not None and t.requires_grad for t in (x, state)):
        ctx.mark_non_differentiable(output[1])  # the weights have no part in the new state


def _backward(ctx: Any, dy: Tensor, dnew: Tensor) -> tuple[Tensor | None, ...]:
    handed_on = dnew if ctx.return_state else None
    x, weight, bias, state, cu_seqlens = ctx.saved_tensors
    found = gradients(x, weight, bias, state, cu_seqlens, dy, handed_on, ctx.silu)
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
    config: Config,
) -> tuple[Tensor, Tensor]:
    y, new_state = _outputs(x, weight, bias, state, cu_seqlens, return_state)
    plan = plan_forward(x, weight, bias, state, cu_seqlens, parts.strides_of(y), silu, config)
    table = finish = None
    if cu_seqlens is not None:
        table, finish = packing.blocks(cu_seqlens, x, plan.arguments["BLOCK_T"], check)
    plan(x, weight, bias, y, state, table, None)
    if return_state:
        write_state(new_state, x, state, cu_seqlens)
    if finish:
        finish()
    return y, new_state


@repeatable()
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state: Tensor | None = None,
    cu_seqlens: checks.Indices | None = None,
    return_state: bool = False,
    check: bool = True,
    config: checks.Config | None = None,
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
    offsets = check_arguments(x, weight, bias, activation, state, cu_seqlens)
    sizes = checks.config(config, _LIMITS, counts=("BLOCK_T", "UNROLL"))
    options = activation == "silu", checks.index_mode(check), sizes
    y, new_state = _forward(x, weight, bias, state, offsets, bool(return_state), *options)
    return (y, new_state) if return_state else y
