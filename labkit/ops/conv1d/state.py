"""The state that a conv1d hands on: the last K - 1 inputs of each sequence."""

import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import indices
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two
from labkit.ops.conv1d.parts import pointers, strides_of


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
    rows = tl.load(pointers(x_ptr, x_strides, sequence, t, n), live & (t >= first), other=0)
    if state_ptr is not None:  # a sequence shorter than the state keeps some of the old one
        older = tl.load(
            pointers(state_ptr, state_strides, sequence, j + end - first, n), live & (t < first)
        )
        rows = tl.where(
            t < first, older.to(new_ptr.dtype.element_ty), rows.to(new_ptr.dtype.element_ty)
        )
    tl.store(pointers(new_ptr, new_strides, sequence, j, n), rows, live)


@planned
def _plan(new: Tensor, x: Tensor, state: Tensor | None, cu_seqlens: Tensor | None) -> Plan:
    sequences, kept, channels = (1, *new.shape)[-3:]
    block_n = min(power_of_two(channels), max(2048 // power_of_two(kept), 1))
    return Plan(
        state_kernel,
        sequences * cdiv(channels, block_n) if kept else 0,
        T=x.shape[-2],
        N=channels,
        cu_stride=0 if cu_seqlens is None else cu_seqlens.stride(0),
        new_strides=strides_of(new),
        x_strides=strides_of(x),
        state_strides=strides_of(state),
        KEPT=kept,
        BLOCK_N=block_n,
    )


def write_state(new: Tensor, x: Tensor, state: Tensor | None, cu_seqlens: Tensor | None) -> None:
    offsets = None if cu_seqlens is None else indices.flat_on(x.device, cu_seqlens)
    _plan(new, x, state, offsets)(new, x, state, offsets)
