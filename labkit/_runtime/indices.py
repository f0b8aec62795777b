"""Getting indices to the device, and validating them wherever they are."""

import hashlib
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from labkit._runtime.launch import Plan, cdiv, planned

_BLOCK = 512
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


@planned
def _plan(
    src_rows: torch.Tensor,
    src_len: int,
    dst_rows: torch.Tensor | None,
    dst_len: int,
    pad: int | None,
) -> Plan:
    return Plan(
        validate_kernel,
        cdiv(len(src_rows), _BLOCK),
        count=len(src_rows),
        src_len=src_len,
        dst_len=dst_len,
        index_strides=(src_rows.stride(0), 0 if dst_rows is None else dst_rows.stride(0)),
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
    count = src_rows.shape[0]
    words, ordered = 0, None
    if dst_rows is not None:
        words = cdiv(dst_len, 32)
        if words > max(2**18, 4 * count):  # a few rows of a very long table: sorting is cheaper
            words, ordered = 0, dst_rows.long()
            if pad is not None:
                ordered = ordered.masked_fill((src_rows.long() == pad) | (ordered == pad), -1)
            ordered = ordered.sort().values
    scratch = src_rows.new_zeros(1 + words, dtype=torch.int32)
    _plan(src_rows, src_len, dst_rows, dst_len, pad)(scratch, src_rows, dst_rows, ordered)
    return scratch[:1]


def watch(
    flag: torch.Tensor, mode: str, on_host: Callable[[], None], problem: str
) -> Callable[[], None]:
    """Fail if the GPU sets `flag`: by an assertion there, or in the function returned."""
    if mode == "assert" or torch.cuda.is_current_stream_capturing():
        torch._assert_async(flag == 0, f"labkit: {problem}")
        return nothing
    copied = flag.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(flag.device).record_event()

    def finish() -> None:
        arrived.synchronize()
        if copied.item():
            on_host()  # raises, with the details

    return finish


def nothing() -> None:
    """What is left to do when indices are not checked, or have been already."""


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
