"""The state that a conv1d hands on: the last K - 1 inputs of each sequence."""

from functools import lru_cache

import torch
import triton
import triton.language as tl

from labkit.ops import _indices
from labkit.ops._conv1d_parts import Strides, at, strides_of
from labkit.ops._launch import PLANS, Plan, Work, cdiv, power_of_two


@triton.jit
def state_kernel(
    new_ptr: tl.tensor, x_ptr: tl.tensor, state_ptr: tl.tensor, cu_ptr: tl.tensor,
    T: tl.tensor, N: tl.tensor, cu_stride: tl.tensor,
    new_strides: tl.tuple, x_strides: tl.tuple, state_strides: tl.tuple,
    KEPT: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    n_blocks = (N - 1) // BLOCK_N + 1
    sequence = (tl.program_id(0) // n_blocks).to(tl.int64)
    n = (tl.program_id(0) % n_blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    j = tl.arange(0, triton.next_power_of_2(KEPT))[:, None].to(tl.int64)
    first, end = 0, T
    if cu_ptr is not None:
        first = tl.minimum(tl.maximum(tl.load(cu_ptr + sequence * cu_stride), 0), T)
        end = tl.minimum(tl.maximum(tl.load(cu_ptr + (sequence + 1) * cu_stride), first), T)
    t, live = end - KEPT + j, (j < KEPT) & (n < N)
    rows = tl.load(at(x_ptr, x_strides, sequence, t, n), live & (t >= first), other=0)
    if state_ptr is not None:  # a sequence shorter than the state keeps some of the old one
        older = tl.load(
            at(state_ptr, state_strides, sequence, j + end - first, n), live & (t < first)
        )
        rows = tl.where(
            t < first, older.to(new_ptr.dtype.element_ty), rows.to(new_ptr.dtype.element_ty)
        )
    tl.store(at(new_ptr, new_strides, sequence, j, n), rows, live)


@lru_cache(PLANS)
def _plan(shape: tuple[int, ...], steps: int, cu_stride: int, *strides: Strides) -> Plan:
    sequences, kept, channels = (1, *shape)[-3:]
    block_n = min(power_of_two(channels), 2048 // power_of_two(kept))
    programs = sequences * cdiv(channels, block_n) if kept else 0
    return Plan(
        "causal_conv1d",
        state_kernel,
        programs,
        Work(12 * programs, 6 * programs * kept * block_n),
        T=steps,
        N=channels,
        cu_stride=cu_stride,
        **dict(zip(("new_strides", "x_strides", "state_strides"), strides, strict=True)),
        KEPT=kept,
        BLOCK_N=block_n,
    )


def write_state(
    new: torch.Tensor, x: torch.Tensor, state: torch.Tensor | None, cu_seqlens: torch.Tensor | None
) -> None:
    offsets = None if cu_seqlens is None else _indices.flat_on(x.device, cu_seqlens)
    cu_stride = 0 if offsets is None else offsets.stride(0)
    plan = _plan(new.shape, x.shape[-2], cu_stride, *map(strides_of, (new, x, state)))
    plan(new, x, state, offsets)
