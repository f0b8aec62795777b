"""Getting indices to the device, and validating those that are there already."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
import triton
import triton.language as tl

from labkit import _checks
from labkit.ops._launch import PLANS, Plan, Work, cdiv

Rows = tuple[torch.Tensor, torch.Tensor, int]  # as given, flat on the device, and their limit

_BLOCK = 512
_captured: list[torch.Tensor] = []  # a CUDA graph reads its host memory again at each replay


def flat_on(device: torch.device, indices: torch.Tensor) -> torch.Tensor:
    """`indices` as a 1-D tensor on `device`. An upload does not synchronise."""
    if indices.ndim != 1:
        indices = indices.reshape(-1)
    if indices.device == device:
        return indices
    if indices.is_cuda:
        return indices.to(device)
    pinned = torch.empty(indices.shape, dtype=indices.dtype, device="cpu", pin_memory=True)
    pinned.copy_(indices)
    if torch.cuda.is_current_stream_capturing():
        _captured.append(pinned)
    return pinned.to(device, non_blocking=True)


@triton.jit
def validate_kernel(
    flag_ptr: tl.tensor, src_rows_ptr: tl.tensor, dst_rows_ptr: tl.tensor, sorted_ptr: tl.tensor,
    count: tl.tensor, src_len: tl.tensor, dst_len: tl.tensor, index_strides: tl.tuple,
    PAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Set the flag if an index is out of range or a destination repeats.

    Repeats are found in the sorted destinations if given, or else in a bitmap behind the flag.
    """
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    src = tl.load(src_rows_ptr + i * index_strides[0], mask=live).to(tl.int64)
    copied = live
    if PAD is not None:
        copied &= src != PAD
    bad = copied & ((src < 0) | (src >= src_len))
    if dst_rows_ptr is not None:
        dst = tl.load(dst_rows_ptr + i * index_strides[1], mask=live).to(tl.int64)
        if PAD is not None:
            live &= dst != PAD
        inside = (dst >= 0) & (dst < dst_len)
        bad |= live & ~inside
        if sorted_ptr is None:
            marked = copied & live & inside
            bit = 1 << (dst & 31).to(tl.int32)
            seen = tl.atomic_or(flag_ptr + 1 + (dst >> 5), bit, mask=marked, sem="relaxed")
            bad |= marked & (seen & bit != 0)
        else:
            this = tl.load(sorted_ptr + i, mask=i + 1 < count, other=-1)
            bad |= (this >= 0) & (this == tl.load(sorted_ptr + i + 1, mask=i + 1 < count))
    if tl.max(bad.to(tl.int32)) > 0:
        tl.atomic_or(flag_ptr, 1, sem="relaxed")


@lru_cache(PLANS)
def _plan(
    count: int, src_len: int, dst_len: int, index_strides: tuple[int, int], pad: int | None
) -> Plan:
    programs = cdiv(count, _BLOCK)
    return Plan(
        "copy_rows",
        validate_kernel,
        programs,
        Work(10 * programs, 5 * programs * _BLOCK),
        count=count,
        src_len=src_len,
        dst_len=dst_len,
        index_strides=index_strides,
        PAD=pad,
        BLOCK=_BLOCK,
    )


def validate(
    src_rows: torch.Tensor,
    src_len: int,
    dst_rows: torch.Tensor | None,
    dst_len: int,
    pad: int | None,
) -> torch.Tensor:
    """Queue the validation of 1-D indices. The flag that it returns will be 1 if any is bad."""
    count = len(src_rows)
    words, ordered = 0, None
    if dst_rows is not None:
        words = cdiv(dst_len, 32)
        if words > max(2**18, 4 * count):  # a few rows of a very long table: sorting is cheaper
            words, ordered = 0, dst_rows.long()
            if pad is not None:
                ordered = ordered.masked_fill((src_rows.long() == pad) | (ordered == pad), -1)
            ordered = ordered.sort().values
    scratch = src_rows.new_zeros(1 + words, dtype=torch.int32)
    strides = src_rows.stride(0), 0 if dst_rows is None else dst_rows.stride(0)
    _plan(count, src_len, dst_len, strides, pad)(scratch, src_rows, dst_rows, ordered)
    return scratch[:1]


def mode(check: bool) -> str:
    """What a public `check=` asks for here: "none", "raise", or "assert" on the device."""
    return "none" if not check else "assert" if torch.compiler.is_compiling() else "raise"


def check(
    mode: str, pad: int | None, src: Rows, dst: Rows | None = None
) -> tuple[torch.Tensor | None, Callable[[], None]]:
    """Validate row indices: at once if the host has them, or else on the GPU.

    Returns the GPU's flag, which a kernel that writes must obey, and a function to call once
    that kernel is queued. It waits for the flag alone and raises, while the GPU works on.
    """
    if mode == "none":
        return None, _nothing
    src_rows, sources, src_len = src
    dst_rows, targets, dst_len = dst or (None, None, 0)
    on_host = partial(_checks.row_values, dst_rows, dst_len, src_rows, src_len, pad)
    if not (sources.is_cuda and (src_rows.is_cuda or (dst_rows is not None and dst_rows.is_cuda))):
        on_host()
        return None, _nothing
    flag = validate(sources, src_len, targets, dst_len, pad)
    return flag, watch(flag, mode, on_host, "a row index is out of range, or is repeated")


def watch(
    flag: torch.Tensor, mode: str, on_host: Callable[[], None], problem: str
) -> Callable[[], None]:
    """Fail if the GPU sets `flag`: by an assertion there, or in the function returned."""
    if mode == "assert" or torch.cuda.is_current_stream_capturing():
        torch._assert_async(flag == 0, f"labkit: {problem}")
        return _nothing
    copied = flag.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(flag.device).record_event()

    def finish() -> None:
        arrived.synchronize()
        if copied.item():
            on_host()  # raises, with the details

    return finish


def _nothing() -> None:
    pass
