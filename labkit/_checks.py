"""Argument checks, shared by each operation and its PyTorch twin."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
_SUMMABLE = (
    *FLOATS,
    *INDEX_DTYPES,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.complex64,
    torch.complex128,
)
MAX_WIDTH = 64
ADDRESSINGS = ("auto", "pointers", "block_ptr", "descriptor")
METHODS = ("auto", "global", "replicated", "shared")

Config = Mapping[str, int]
Indices = Sequence[int] | np.ndarray[Any, Any] | torch.Tensor


def tensor(name: str, value: object, like: torch.Tensor | None = None) -> None:
    """`value` must be a dense CPU or CUDA tensor, on the same device as `like`."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or not (value.is_cuda or value.is_cpu):
        raise ValueError(
            f"{name} is a {value.layout} tensor on {value.device}; "
            "it must be a dense tensor on the CPU or a CUDA device"
        )
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}; move it to {like.device}, with the data")


def floats(name: str, value: torch.Tensor, like: torch.Tensor | None = None) -> None:
    tensor(name, value, like)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} is {value.dtype}; use float32, float16, bfloat16 or float64")
    _plain(name, value)


def no_gradient(operation: str, advice: str, **tensors: torch.Tensor | None) -> None:
    for name, value in tensors.items():
        if value is not None and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and labkit.{operation} has no backward. "
                f"Call it under torch.no_grad(), or {advice}."
            )


def config(given: Config | None, limits: Mapping[str, int]) -> list[int]:
    """The values of `given` in the order of `limits`, with 0 for "choose for me".

    Each is from 1 to its limit, and a power of two unless it counts programs or loop trips.
    """
    if given is None:
        return [0] * len(limits)
    if not isinstance(given, Mapping):
        raise TypeError(f"config={given!r} must be a dict with any of the keys {list(limits)}")
    for key, value in given.items():
        if key not in limits:
            raise ValueError(f"config has the key {key!r}; the keys are {list(limits)}")
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"config[{key!r}]={value!r} must be an integer")
        any_count = key in ("BLOCK_T", "UNROLL", "PROGRAMS", "TILES")
        if not 1 <= value <= limits[key] or (value & (value - 1) and not any_count):
            what = "an integer" if any_count else "a power of two"
            raise ValueError(f"config[{key!r}]={value} must be {what} from 1 to {limits[key]}")
    return [given.get(key, 0) for key in limits]


def _filter(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None
) -> None:
    floats("x", x)
    floats("weight", weight, like=x)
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
        floats("bias", bias, like=x)
        if bias.ndim > 1 or (bias.ndim == 1 and bias.shape[0] != channels):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be () or ({channels},)")
    if activation not in (None, "silu"):
        raise ValueError(f"activation={activation!r} must be None or 'silu'")


def conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    state: torch.Tensor | None,
    cu_seqlens: Indices | None,
) -> torch.Tensor | None:
    """Returns `cu_seqlens` as a tensor."""
    _filter(x, weight, bias, activation)
    offsets = None if cu_seqlens is None else indices("cu_seqlens", cu_seqlens)
    if offsets is not None and x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; with cu_seqlens it must be (T, N)")
    if offsets is not None and (offsets.ndim != 1 or offsets.shape[0] < 1 + (x.shape[0] > 0)):
        raise ValueError(
            f"cu_seqlens has shape {tuple(offsets.shape)}; it must be 1-D: 0, and then the end of "
            "each sequence"
        )
    if state is not None:
        floats("state", state, like=x)
        if state.shape != (wanted := state_shape(x, weight, offsets)):
            raise ValueError(
                f"state has shape {tuple(state.shape)}; it must be {wanted}, with the K - 1 "
                "inputs before each sequence"
            )
    return offsets


def sequences_shape(x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> tuple[int, int, int]:
    """How many sequences `x` holds, and its last two sizes."""
    count = x.shape[0] if x.ndim == 3 else 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return count, x.shape[-2], x.shape[-1]


def state_shape(
    x: torch.Tensor, weight: torch.Tensor, cu_seqlens: torch.Tensor | None
) -> tuple[int, ...]:
    shape = sequences_shape(x, cu_seqlens)[0], weight.shape[-1] - 1, x.shape[-1]
    return shape[1:] if x.ndim == 2 and cu_seqlens is None else shape


def state_dtype(x: torch.Tensor, state: torch.Tensor | None) -> torch.dtype:
    return x.dtype if state is None else torch.promote_types(x.dtype, state.dtype)


def sequence_values(cu_seqlens: torch.Tensor, steps: int) -> None:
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


def conv1d_step(
    x: torch.Tensor,
    ring: torch.Tensor,
    pos: Indices,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    slots: Indices | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns `pos` and `slots` as tensors."""
    floats("x", x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, T, N), as x[:, None] is")
    _filter(x, weight, bias, activation)
    floats("ring", ring, like=x)
    batch, kept, channels = x.shape[0], weight.shape[-1] - 1, x.shape[2]
    if ring.ndim != 3 or ring.shape[1] < kept or ring.shape[2] != channels:
        raise ValueError(
            f"ring has shape {tuple(ring.shape)}; it must be (S, L, {channels}), with a length L "
            f"of at least K - 1 = {kept}"
        )
    if state_dtype(x, ring) != ring.dtype:
        raise TypeError(f"ring is {ring.dtype}, which cannot hold x exactly; use {x.dtype}")
    if slots is None and ring.shape[0] < batch:
        raise ValueError(
            f"ring has {ring.shape[0]} slots and x has {batch} sequences; each needs a slot"
        )
    given = indices("pos", pos), None if slots is None else indices("slots", slots)
    for name, value in zip(("pos", "slots"), given, strict=True):
        if value is not None and value.shape != (batch,):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}; it must be ({batch},), like x's batch"
            )
    return given


def position_values(pos: torch.Tensor, slots: torch.Tensor | None) -> None:
    """A skipped row may have any position."""
    if (negative := pos.cpu() < 0).any() and slots is not None:
        negative &= slots.cpu() != -1
    if len(bad := negative.nonzero()):
        raise ValueError(f"pos[{int(bad[0])}] is {int(pos[bad[0]])}; a position must be at least 0")


def slot_values(slots: torch.Tensor, count: int) -> None:
    slots = slots.cpu().long()
    used = _in_range("slots", slots, count, -1, f"ring has {count} slots", "rows")
    _distinct("slots", slots, used, "slot")


def indices(name: str, value: Indices) -> torch.Tensor:
    """`value` as an int32 or int64 tensor, on the device where it is."""
    if isinstance(value, torch.Tensor):
        tensor(name, value)
        result = value
    elif isinstance(value, range):
        result = torch.arange(len(value)) * value.step + value.start
    elif isinstance(value, np.ndarray):
        if not torch.compiler.is_compiling():
            if value.dtype.kind not in "iu":
                raise TypeError(f"{name} is an array of {value.dtype}; it must hold integers")
            if value.dtype == np.uint64 and value.max(initial=0) >= 2**63:
                raise IndexError(f"{name} holds {value.max()}, which is out of any range")
            value = value.astype(np.int64, order="C")
        result = torch.as_tensor(value)
    elif isinstance(value, list | tuple):
        try:
            result = torch.tensor(value, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{name} must hold 64-bit integers, in lists of one length: {error}"
            ) from None
        if not result.numel():
            result = result.long()
    else:
        raise TypeError(
            f"{name} must be a list, range, NumPy array or tensor, not {type(value).__name__}"
        )
    if result.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} holds {result.dtype}; indices must be int32 or int64")
    return result


def _table(name: str, value: torch.Tensor, like: torch.Tensor | None = None) -> None:
    tensor(name, value, like)
    if value.ndim == 0:
        raise ValueError(f"{name} is 0-D, so it has no rows; it needs at least one dimension")
    _plain(name, value)


def _plain(name: str, value: torch.Tensor) -> None:
    if not torch.compiler.is_compiling() and (value.is_conj() or value.is_neg()):
        raise ValueError(f"{name} is a lazy view; pass {name}.resolve_conj().resolve_neg()")
    if value.is_quantized:
        raise TypeError(f"{name} is quantized ({value.dtype}); pass {name}.int_repr()")


def padding(pad: int | None) -> int | None:
    if pad is None:
        return None
    if type(pad) is bool or not isinstance(pad, int | np.integer):
        raise TypeError(f"pad={pad!r} must be an integer or None")
    if not -(2**63) <= int(pad) < 2**63:
        raise ValueError(f"pad={pad} must fit in 64 bits")
    return int(pad)


def gather_rows(src: torch.Tensor, rows: Indices) -> torch.Tensor:
    _table("src", src)
    return indices("rows", rows)


def copy_rows(
    dst: torch.Tensor, dst_rows: Indices, src: torch.Tensor, src_rows: Indices
) -> tuple[torch.Tensor, torch.Tensor]:
    _table("dst", dst)
    _table("src", src, like=dst)
    _same_dtype(dst, src)
    if src.shape[1:] != dst.shape[1:]:
        raise ValueError(
            f"src has rows of shape {tuple(src.shape[1:])} and dst of shape "
            f"{tuple(dst.shape[1:])}; they must be the same"
        )
    targets, sources = indices("dst_rows", dst_rows), indices("src_rows", src_rows)
    if targets.shape != sources.shape:
        raise ValueError(
            f"dst_rows has shape {tuple(targets.shape)} and src_rows {tuple(sources.shape)}; "
            "each source row needs one destination"
        )
    return targets, sources


def matrix(
    name: str, value: torch.Tensor, addressing: str, like: torch.Tensor | None = None
) -> None:
    tensor(name, value, like)
    if value.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must have two dimensions")
    _table(name, value)
    if addressing not in ADDRESSINGS:
        raise ValueError(f"addressing={addressing!r} must be one of {ADDRESSINGS}")


def copy_tiles(dst: torch.Tensor, src: torch.Tensor, addressing: str) -> None:
    matrix("dst", dst, addressing)
    matrix("src", src, addressing, like=dst)
    _same_dtype(dst, src)
    if src.shape != dst.shape:
        raise ValueError(
            f"src has shape {tuple(src.shape)} and dst {tuple(dst.shape)}; they must be the same"
        )


def _same_dtype(dst: torch.Tensor, src: torch.Tensor) -> None:
    if src.dtype != dst.dtype:
        raise TypeError(f"src is {src.dtype} and dst is {dst.dtype}; they must be the same")


def row_values(
    dst_rows: torch.Tensor | None,
    dst_len: int,
    src_rows: torch.Tensor,
    src_len: int,
    pad: int | None,
) -> None:
    """Every index must be in range or be `pad`, and no destination may be written twice."""

    def used(name: str, rows: torch.Tensor, table: str, length: int) -> torch.Tensor:
        return _in_range(name, rows, length, pad, f"{table} has {length} rows", "rows")

    copied = used("rows" if dst_rows is None else "src_rows", src_rows.cpu().long(), "src", src_len)
    if dst_rows is not None:
        dst_rows = dst_rows.cpu().long()
        copied &= used("dst_rows", dst_rows, "dst", dst_len)
        _distinct("dst_rows", dst_rows, copied, "destination row")


def _distinct(name: str, index: torch.Tensor, used: torch.Tensor, thing: str) -> None:
    values, counts = index[used].unique(return_counts=True)
    if len(repeated := values[counts > 1]):
        first, second = ((index == repeated[0]) & used).nonzero()[:2].tolist()
        raise ValueError(
            f"{name}{first} and {name}{second} are both {int(repeated[0])}; "
            f"each {thing} may appear only once"
        )


def _in_range(
    name: str, index: torch.Tensor, length: int, pad: int | None, why: str, things: str
) -> torch.Tensor:
    """Which of these int64 indices are not `pad`. All of those must be in range."""
    real = torch.ones_like(index, dtype=torch.bool) if pad is None else index != pad
    if len(bad := (real & ((index < 0) | (index >= length))).nonzero()):
        at, value = bad[0].tolist(), int(index[tuple(bad[0])])
        hint = f"; to skip such {things}, pass pad={value}" if value < 0 and pad is None else ""
        raise IndexError(
            f"{name}{at or ''} is {value}, but {why}, so an index must be "
            f"at least 0 and below {length}{hint}"
        )
    return real


def bin_values(index: torch.Tensor, bins: int, pad: int | None) -> None:
    _in_range("index", index.cpu().long(), bins, pad, f"bins={bins}", "values")


def bincount(
    index: Indices, weights: torch.Tensor | None, bins: int, method: str
) -> tuple[torch.Tensor, int]:
    flat = indices("index", index)
    if flat.ndim != 1:
        raise ValueError(
            f"index has shape {tuple(flat.shape)}; it must be 1-D, as .flatten() gives"
        )
    if weights is not None:
        floats("weights", weights)
        if weights.shape != flat.shape:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)} and index {tuple(flat.shape)}; "
                "each index needs one weight"
            )
    if type(bins) is bool or not isinstance(bins, int | np.integer):
        raise TypeError(f"bins={bins!r} must be an integer")
    if bins < 0:
        raise ValueError(f"bins={bins} must be at least 0")
    if method not in METHODS:
        raise ValueError(f"method={method!r} must be one of {METHODS}")
    return flat, int(bins) if isinstance(bins, np.integer) else bins


def sum_dtype(values: torch.Tensor | None) -> torch.dtype:
    """What floats are summed in, or with none, what counts are."""
    return torch.int64 if values is None else torch.promote_types(values.dtype, torch.float32)


def diagonal_sums(grad: torch.Tensor) -> None:
    floats("grad", grad)
    if grad.ndim not in (2, 3, 4):
        raise ValueError(
            f"grad has shape {tuple(grad.shape)}; it must be (M, N), (Z, M, N) or (Z, H, M, N)"
        )


def diagonals_shape(grad: torch.Tensor) -> tuple[int, ...]:
    return (*grad.shape[1:-2], max(grad.shape[-2] + grad.shape[-1] - 1, 0))


def cumsum(x: torch.Tensor) -> None:
    tensor("x", x)
    if x.dtype not in _SUMMABLE:
        raise TypeError(f"x is {x.dtype}; use bool, an integer, or a float of 16 bits or more")
    _plain("x", x)
