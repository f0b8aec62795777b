"""Cuts packed sequences into time blocks on the device, so that the host need not know lengths.

Sequence `s` gets the blocks from number `cu_seqlens[s] // BLOCK_T + s` on. That leaves room for
all of it, gives even an empty sequence a block, and comes to `T // BLOCK_T + S` blocks in all.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import alarms, indices
from labkit._runtime.launch import Plan, cdiv, planned
from labkit.ops.conv1d.parts import block_count

_BLOCK = 128


@triton.jit(do_not_specialize=["S", "T", "count", "halvings", "block_t"])
def blocks_kernel(
    blocks_ptr: tl.tensor, cu_ptr: tl.tensor, host_flag_ptr: tl.tensor,
    S: tl.tensor, T: tl.tensor, count: tl.tensor, stride: tl.tensor, halvings: tl.tensor,
    block_t: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of (sequence, first row, length, start) for each block. Bad offsets stay in bounds."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    low, high = tl.zeros_like(i), tl.zeros_like(i) + S
    for _ in range(halvings):
        middle = (low + high) // 2
        reached = _offset(cu_ptr + middle * stride, 0, T) // block_t + middle <= i
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first = _offset(cu_ptr + low * stride, 0, T)
    length = _offset(cu_ptr + (low + 1) * stride, first, T) - first
    row = (low, first, length, tl.maximum(i - low - first // block_t, 0) * block_t)
    for column in tl.static_range(4):
        tl.store(blocks_ptr + 4 * i + column, row[column], mask=i < count)
    if host_flag_ptr is not None:
        begin = tl.load(cu_ptr + i * stride, mask=i < S).to(tl.int64)
        end = tl.load(cu_ptr + (i + 1) * stride, mask=i < S).to(tl.int64)
        bad = (i < S) & ((begin > end) | ((i == 0) & (begin != 0)) | ((i == S - 1) & (end != T)))
        tl.store(host_flag_ptr, 1, mask=tl.max(bad.to(tl.int32)) > 0)


@triton.jit
def _offset(ptrs: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(ptrs).to(tl.int64), least), most)


@planned
def _plan(cu_seqlens: Tensor, steps: int, block_t: int) -> Plan:
    sequences = len(cu_seqlens) - 1
    count = block_count(sequences, steps, block_t, packed=True)
    return Plan(
        blocks_kernel,
        cdiv(count, _BLOCK),
        S=sequences,
        T=steps,
        count=count,
        stride=cu_seqlens.stride(0),
        halvings=sequences.bit_length(),
        block_t=block_t,
        BLOCK=_BLOCK,
    )


def check_offsets(cu_seqlens: Tensor, steps: int) -> None:
    offsets = cu_seqlens.cpu().long()
    if offsets[0] != 0 or offsets[-1] != steps:
        raise ValueError(
            f"cu_seqlens runs from {int(offsets[0])} to {int(offsets[-1])}; it must run from 0 to "
            f"{steps}, the length of x"
        )
    if len(falls := (offsets[1:] < offsets[:-1]).nonzero()):
        i = int(falls[0])
        raise ValueError(
            f"cu_seqlens[{i}] is {int(offsets[i])} and the next is {int(offsets[i + 1])}; these "
            "are offsets, so they must never fall"
        )


def blocks(
    cu_seqlens: Tensor, x: Tensor, block_t: int, check: str
) -> tuple[Tensor, Callable[[], None]]:
    """The table of blocks, and a function to call last, which raises for bad offsets."""
    on_host, on_gpu = (
        partial(check_offsets, cu_seqlens, x.shape[0]),
        cu_seqlens.is_cuda and x.is_cuda,
    )
    problem = "cu_seqlens must rise from 0 to len(x)"
    alarm, finish = alarms.start(check, x, on_gpu, on_host, problem)
    offsets = indices.flat_on(x.device, cu_seqlens)
    plan = _plan(offsets, x.shape[0], block_t)
    table = x.new_empty((plan.arguments["count"], 4), dtype=torch.int64)
    plan(table, offsets, alarm.host_flag if alarm else None)
    if alarm:
        alarm.mark_end_of_checks()
    return table, finish
