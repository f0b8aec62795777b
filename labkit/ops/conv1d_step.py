"""Streaming conv1d: between calls, each sequence's last inputs wait in a ring in global memory."""

from functools import lru_cache, partial

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit import _checks
from labkit.ops import _conv1d_parts as parts
from labkit.ops import _indices, _layout
from labkit.ops._conv1d_parts import Strides
from labkit.ops._launch import PLANS, Plan, Work, cdiv, operator, power_of_two, warps_for
from labkit.ops._shortcut import shortcut_that_writes

_CONFIG_LIMITS = {"BLOCK_N": 4096, "num_warps": 32}


@triton.jit
def step_kernel(
    x_ptr: tl.tensor, ring_ptr: tl.tensor, pos_ptr: tl.tensor, slots_ptr: tl.tensor,
    w_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, flag_ptr: tl.tensor,
    T: tl.tensor, N: tl.tensor, S: tl.tensor,
    x_strides: tl.tuple, ring_strides: tl.tuple, index_strides: tl.tuple,
    W_STRIDES: tl.constexpr, bias_stride: tl.tensor,
    K: tl.constexpr, L: tl.constexpr, SILU: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    ACC: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    n_blocks = (N - 1) // BLOCK_N + 1
    b = (tl.program_id(0) // n_blocks).to(tl.int64)
    n = (tl.program_id(0) % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    pos = tl.load(pos_ptr + b * index_strides[0])
    slot = b if slots_ptr is None else tl.load(slots_ptr + b * index_strides[1]).to(tl.int64)
    x_ptrs, live = parts.at(x_ptr, x_strides, b, 0, n), n < N
    x = tl.load(x_ptrs, mask=live)
    bias = None if bias_ptr is None else tl.load(bias_ptr + n * bias_stride, mask=live).to(ACC)
    taps = parts.load_taps(w_ptr, n, live, W_STRIDES, K, ACC)
    active = (slot >= 0) & (slot < S) & (pos >= 0)
    if flag_ptr is not None:  # some slot is bad, so nothing may be written
        active &= tl.load(flag_ptr) == 0

    # Input t lives in row t % L. Triton's % is C's, so it must never see a negative t.
    ring_ptrs, row = parts.at(ring_ptr, ring_strides, slot, 0, n), (pos % max(L, 1)).to(tl.int64)
    ring = ll.ring_zeros(1, BLOCK_N, ACC)
    for back in tl.static_range(K - 1, 0, -1):
        ptrs = ring_ptrs + tl.where(row >= back, row - back, row - back + L) * ring_strides[1]
        ring += (tl.load(ptrs, mask=live & active & (pos >= back), other=0).to(ACC),)
    tl.debug_barrier()  # every thread has read the rows that are about to be replaced

    for t in range(T):
        ring = ll.ring_push(ring, x)
        y = parts.activate(ll.ring_dot(ring, taps, bias), SILU)
        tl.store(y_ptr + (b * T + t) * N + n, tl.where(active, y, 0), mask=live)
        tl.store(ring_ptrs + row * ring_strides[1], x, mask=live & active & (T - t <= L))
        row = tl.where(row + 1 < L, row + 1, 0)
        x_ptrs += x_strides[1]
        x = tl.load(x_ptrs, mask=live & (t + 1 < T))


@lru_cache(PLANS)
def _plan(
    shape: tuple[int, ...],
    ring_shape: tuple[int, ...],
    strides: tuple[Strides, Strides, Strides],
    weight_strides: tuple[Strides, int],
    width: int,
    silu: bool,
    config: tuple[int, ...],
) -> Plan:
    batch, steps, channels = shape
    per_thread = 1 if batch * channels < 2**17 else min(8, max(32 // power_of_two(width), 1))
    block_n = config[0] or min(128 * per_thread, power_of_two(channels))
    programs = batch * cdiv(channels, block_n) if steps else 0
    accesses = programs * (2 * width + 3 * steps)
    return Plan(
        "causal_conv1d_step",
        step_kernel,
        programs,
        Work(2 * accesses + programs * steps * width // 4, accesses * block_n),
        T=steps,
        N=channels,
        S=ring_shape[0],
        **dict(zip(("x_strides", "ring_strides", "index_strides"), strides, strict=True)),
        W_STRIDES=weight_strides[0],
        bias_stride=weight_strides[1],
        K=width,
        L=ring_shape[1],
        SILU=silu,
        BLOCK_N=block_n,
        num_warps=config[1] or warps_for(block_n, 32 * per_thread),
    )


@operator("causal_conv1d_step", fake=lambda x, *_: x.new_empty(x.shape), mutates=["ring"])
def _step(
    x: torch.Tensor,
    ring: torch.Tensor,
    pos: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    slots: torch.Tensor | None,
    silu: bool,
    check: str,
    config: list[int],
) -> torch.Tensor:
    _layout.check_writable("ring", ring)
    for name, read in (("x", x), ("weight", weight), ("bias", bias)):
        if read is not None and read.numel() and ring.numel() and _layout.overlap(ring, read):
            raise ValueError(f"{name} shares memory with ring; pass {name}.clone()")
    positions = _indices.flat_on(x.device, pos)
    rows = None if slots is None else _indices.flat_on(x.device, slots)
    strides = (
        x.stride(),
        ring.stride(),
        (positions.stride(0), 0 if rows is None else rows.stride(0)),
    )
    options = parts.weight_strides(weight, bias), weight.shape[-1], silu, (*config,)
    plan = _plan(x.shape, ring.shape, strides, *options)
    plan.check_size(x.device)

    flag, finish = None, None
    if check != "none" and pos.is_cpu:
        _checks.position_values(pos, slots)
    if check != "none" and slots is not None and rows is not None:
        on_host = partial(_checks.slot_values, slots, ring.shape[0])
        if slots.is_cuda and rows.is_cuda:
            flag = _indices.validate(rows, ring.shape[0], rows, ring.shape[0], -1)
            finish = _indices.watch(flag, check, on_host, "a slot is out of range, or is repeated")
        else:
            on_host()
    y = x.new_empty(x.shape)
    plan(x, ring, positions, rows, weight, bias, y, flag)
    if finish:
        finish()
    torch.autograd.graph.increment_version(ring)
    return y


@shortcut_that_writes("ring")
def causal_conv1d_step(
    x: torch.Tensor,
    ring: torch.Tensor,
    pos: _checks.Indices,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    slots: _checks.Indices | None = None,
    check: bool = True,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """The next outputs of `causal_conv1d`, for sequences whose earlier inputs are in `ring`.

    Args:
        x: `(B, T, N)`: the new inputs.
        ring: `(S, L, N)` with `L >= K - 1`, written in place. Input `t` of a sequence lives at
            `ring[slot, t % L]`. Inputs before 0 count as zeros, so a ring needs no clearing.
        pos: `(B,)`: how many inputs each sequence has seen. The caller adds `T` afterwards.
        slots: `(B,)`: each sequence's place in `ring`, `0..B-1` by default. A slot of -1 skips its
            row and gives zeros.
        check: Raise for a slot that is out of range or repeated, and leave `ring` untouched. That
            costs one synchronisation if `slots` is on the GPU.
        config: Any of `BLOCK_N` and `num_warps`.
    """
    positions, rows = _checks.conv1d_step(x, ring, pos, weight, bias, activation, slots)
    advice = "train with labkit.causal_conv1d and its state"
    _checks.no_gradient("causal_conv1d_step", advice, x=x, ring=ring, weight=weight, bias=bias)
    mode, blocks = _indices.mode(check), _checks.config(config, _CONFIG_LIMITS)
    return _step(x, ring, positions, weight, bias, rows, activation == "silu", mode, blocks)
