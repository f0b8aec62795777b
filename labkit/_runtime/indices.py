"""Getting indices to the device, and validating them wherever they are."""

import hashlib

import torch
import triton
import triton.language as tl

from labkit._runtime import alarms
from labkit._runtime.launch import Plan, cdiv, planned, zeroed_scratch
from labkit._runtime.layout import corner

_MOST_PAIRED = 4096  # up to so many destinations, comparing every pair is quickest
_OTHERS = 128  # rows with which one program compares its own
_CELLS_PER_ROW = 8  # of the hash table, which then seldom has two rows for one cell
_MOST_CAPTURED = 2**28  # bytes
_captured: dict[tuple[torch.dtype, bytes], torch.Tensor] = {}


def flat_on(device: torch.device, indices: torch.Tensor) -> torch.Tensor:
    """`indices` as a 1-D tensor on `device`. An upload does not synchronise."""
    if indices.ndim != 1:
        indices = indices.reshape(-1)
    if indices.device == device:
        return indices
    if indices.is_cuda:
        return indices.to(device)
    pin = _pinned_for_graphs if torch.cuda.is_current_stream_capturing() else _pinned
    return pin(indices).to(device, non_blocking=True)


def _pinned(indices: torch.Tensor) -> torch.Tensor:
    return torch.empty(indices.shape, dtype=indices.dtype, device="cpu", pin_memory=True).copy_(
        indices
    )


def _pinned_for_graphs(indices: torch.Tensor) -> torch.Tensor:
    """A graph reads its host memory at each replay, and PyTorch never frees what one has read.

    So all graphs share one copy of each distinct list, and those have a limit.
    """
    key = indices.dtype, hashlib.sha256(indices.numpy().tobytes()).digest()
    if key not in _captured:
        if indices.nbytes + sum(kept.nbytes for kept in _captured.values()) > _MOST_CAPTURED:
            raise ValueError(
                f"CUDA graphs may hold {_MOST_CAPTURED >> 20} MiB of indices from the host in all, "
                "since that memory is never freed. Put the indices in a CUDA tensor first."
            )
        _captured[key] = _pinned(indices)
    return _captured[key]


@triton.jit(do_not_specialize=["count", "src_len", "dst_len", "cells", "pad", "padded"])
def validate_kernel(
    flag_ptr: tl.tensor, host_flag_ptr: tl.tensor, src_rows_ptr: tl.tensor, dst_rows_ptr: tl.tensor,
    seen_ptr: tl.tensor,  # `cells` zeros, in which to note destinations
    count: tl.tensor, src_len: tl.tensor, dst_len: tl.tensor, index_strides: tl.tuple,
    cells: tl.tensor, pad: tl.int64, padded: tl.tensor,
    METHOD: tl.constexpr, BLOCK: tl.constexpr, OTHERS: tl.constexpr,
) -> None:  # fmt: skip
    """Set both error flags if an index is out of range, or `METHOD` finds a destination twice."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    if METHOD == "pairs":  # a program compares its block with OTHERS rows, from `start` on
        first, start = corner(count, BLOCK, OTHERS)
        if start >= first + BLOCK:
            return
    i = first + tl.arange(0, BLOCK)
    src, reads = _load(src_rows_ptr, i, index_strides[1], count, pad, padded)
    bad = reads & ((src < 0) | (src >= src_len))
    if dst_rows_ptr is not None:
        dst, writes = _load(dst_rows_ptr, i, index_strides[0], count, pad, padded)
        inside = (dst >= 0) & (dst < dst_len)
        bad |= writes & ~inside
        copied = reads & writes & inside
        if METHOD == "pairs":
            j = start + tl.arange(0, OTHERS)
            also_reads = _load(src_rows_ptr, j, index_strides[1], count, pad, padded)[1]
            others = _load(dst_rows_ptr, j, index_strides[0], count, pad, padded)[0]
            others = tl.where(also_reads, others, -1).to(tl.int32)
            equals = tl.sum((others[:, None] == dst.to(tl.int32)[None, :]).to(tl.int32), 0)
            itself = (i >= start) & (i < start + OTHERS)
            bad |= copied & (equals > itself.to(tl.int32))
        elif METHOD == "bitmap":
            bit = 1 << (dst & 63)
            seen = tl.atomic_or(seen_ptr + (dst >> 6), bit, mask=copied, sem="relaxed")
            bad |= copied & (seen & bit != 0)
        else:
            bad |= _repeats(seen_ptr, cells, tl.where(copied, dst + 1, 0))
    if tl.max(bad.to(tl.int32)) > 0:
        tl.store(flag_ptr, 1)
        tl.store(host_flag_ptr, 1)


@triton.jit
def _load(
    rows_ptr: tl.tensor, i: tl.tensor, stride: tl.tensor, count: tl.tensor, pad: tl.tensor,
    padded: tl.tensor,
) -> tl.tuple:  # fmt: skip
    rows = tl.load(rows_ptr + i.to(tl.int64) * stride, mask=i < count, other=0).to(tl.int64)
    return rows, is_used(rows, i < count, pad, padded)


@triton.jit
def is_used(index: tl.tensor, live: tl.tensor, pad: tl.tensor, padded: tl.tensor) -> tl.tensor:
    """The live lanes, less those at `pad` if `padded`. A new `pad` needs no new compilation."""
    return live & ((index != pad) | (padded == 0))


@triton.jit
def _repeats(table_ptr: tl.tensor, cells: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Put the keys above 0 in a hash table, and say in which lanes one met its equal.

    A cell keeps the larger of two keys, and the smaller moves on to the next. So equal keys come
    to rest in the same cell, in whatever order they arrive.
    """
    cell = tl.umulhi((keys ^ keys >> 32).to(tl.uint32) * 2654435761, cells.to(tl.uint32))
    repeated = keys < 0
    while tl.max((keys > 0).to(tl.int32)) > 0:
        found = tl.atomic_max(table_ptr + cell, keys, mask=keys > 0, sem="relaxed")
        repeated |= (keys > 0) & (found == keys)
        keys = tl.where((keys > 0) & (found != keys), tl.minimum(found, keys), 0)
        cell = tl.where(cell + 1 == cells, 0, cell + 1)
    return repeated


def padding(pad: int | None) -> dict[str, int]:
    """The `pad` and `padded` arguments of a kernel that calls `is_used`."""
    return {"pad": pad or 0, "padded": int(pad is not None)}


@planned
def _plan(
    src_rows: torch.Tensor,
    src_len: int,
    dst_rows: torch.Tensor | None,
    dst_len: int,
    pad: int | None,
) -> Plan:
    count, words = len(src_rows), cdiv(dst_len, 64)
    if dst_rows is None:
        method, cells, block, warps = None, 0, 1024, 4
    elif count <= _MOST_PAIRED and dst_len < 2**31:
        method, cells, block, warps = "pairs", 0, 64, 4
    elif words <= _CELLS_PER_ROW * count:
        method, cells, block, warps = "bitmap", words, 256, 4
    else:
        method, cells, block, warps = "hash", _CELLS_PER_ROW * count, 64, 1
    return Plan(
        validate_kernel,
        cdiv(count, block) * (cdiv(count, _OTHERS) if method == "pairs" else 1),
        count=count,
        src_len=src_len,
        dst_len=dst_len,
        index_strides=(0 if dst_rows is None else dst_rows.stride(0), src_rows.stride(0)),
        cells=cells,
        **padding(pad),
        METHOD=method,
        BLOCK=block,
        OTHERS=_OTHERS,
        num_warps=warps,
    )


def validate(
    alarm: alarms.Alarm,
    src_rows: torch.Tensor,
    src_len: int,
    dst_rows: torch.Tensor | None,
    dst_len: int,
    pad: int | None,
) -> torch.Tensor:
    """Queue the validation of 1-D indices, at a cost that does not grow with their tables.

    Returns the error flag on the device. A later kernel must write nothing if that is set.
    """
    plan = _plan(src_rows, src_len, dst_rows, dst_len, pad)
    seen = zeroed_scratch(src_rows, plan.arguments["cells"])
    plan(alarm.device_flag, alarm.host_flag, src_rows, dst_rows, seen)
    alarm.mark_end_of_checks()
    return alarm.device_flag


def in_range(
    name: str, index: torch.Tensor, length: int, pad: int | None, why: str, things: str
) -> torch.Tensor:
    """On the host: which of these int64 indices are not `pad`. All of those must be in range."""
    real = torch.ones_like(index, dtype=torch.bool) if pad is None else index != pad
    if len(bad := (real & ((index < 0) | (index >= length))).nonzero()):
        where, value = bad[0].tolist(), int(index[tuple(bad[0])])
        hint = f"; to skip such {things}, pass pad={value}" if value < 0 and pad is None else ""
        raise IndexError(
            f"{name}{where or ''} is {value}, but {why}, so an index must be "
            f"at least 0 and below {length}{hint}"
        )
    return real


def distinct(name: str, index: torch.Tensor, used: torch.Tensor, thing: str) -> None:
    """On the host: no value may appear twice among the indices that are `used`."""
    values, counts = index[used].unique(return_counts=True)
    if len(repeated := values[counts > 1]):
        first, second = ((index == repeated[0]) & used).nonzero()[:2].tolist()
        raise ValueError(
            f"{name}{first} and {name}{second} are both {int(repeated[0])}; "
            f"each {thing} may appear only once"
        )
