"""The argument checks that several operations make. The others are beside their kernels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from labkit._runtime import layout

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)

Config = Mapping[str, int]
Indices = Sequence[int] | np.ndarray[Any, Any] | torch.Tensor
Fields = TypeVar("Fields", bound=NamedTuple)  # an operation's named tuple of block sizes


def tensor(name: str, value: object, like: torch.Tensor | None = None) -> None:
    """`value` must be a dense CPU or CUDA tensor, on the same device as `like`."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or not (value.is_cuda or value.is_cpu):
        raise ValueError(
            f"{name} is a {'nested' if value.is_nested else value.layout} tensor on "
            f"{value.device}; it must be a dense tensor on the CPU or a CUDA device"
        )
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}; move it to {like.device}, with the data")


def data(name: str, value: torch.Tensor, like: torch.Tensor | None = None) -> None:
    """`value` must be a dense tensor whose bits are its elements: not lazy, and not quantized."""
    tensor(name, value, like)
    if not torch.compiler.is_compiling() and (value.is_conj() or value.is_neg()):
        raise ValueError(f"{name} is a lazy view; pass {name}.resolve_conj().resolve_neg()")
    if value.is_quantized:
        raise TypeError(f"{name} is quantized ({value.dtype}); pass {name}.int_repr()")


def floats(name: str, value: torch.Tensor, like: torch.Tensor | None = None) -> None:
    data(name, value, like)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} is {value.dtype}; use float32, float16, bfloat16 or float64")


def same_dtype(dst: torch.Tensor, src: torch.Tensor) -> None:
    if src.dtype != dst.dtype:
        raise TypeError(f"src is {src.dtype} and dst is {dst.dtype}; they must be the same")


def sum_dtype(values: torch.Tensor | None) -> torch.dtype:
    """The dtype of a sum of these floats, or int64 for counts, which have no `values`."""
    return torch.int64 if values is None else torch.promote_types(values.dtype, torch.float32)


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether there is memory behind every element, which a freed storage lacks."""
    size = tensor.nbytes if tensor.is_contiguous() else layout.extent(tensor)
    try:
        storage = tensor.untyped_storage()
        start, address = storage.data_ptr(), tensor.data_ptr()
    except RuntimeError:  # it is a lazy zero, or only wraps another tensor
        return False
    return not size or (start != 0 and address + size <= start + storage.nbytes())


def in_memory(name: str, value: torch.Tensor) -> None:
    if not has_memory(value):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but no memory that holds all its elements. "
            "Was its storage freed or resized, as FSDP does between uses?"
        )


def is_frozen(value: torch.Tensor) -> bool:
    """An inference tensor has no version, so autograd could not tell that it had been written."""
    return not torch.is_inference_mode_enabled() and value.is_inference()


def writable(name: str, value: torch.Tensor) -> None:
    """Refuse an inference tensor outside its mode, and one whose elements may share an address."""
    if is_frozen(value):
        raise RuntimeError(
            f"{name} is an inference tensor, which PyTorch lets nothing update in place outside "
            f"InferenceMode. Call this under torch.inference_mode(), or write to {name}.clone()."
        )
    if value.is_contiguous():
        return
    span = 1
    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)} and strides {value.stride()}, so its "
                f"elements can share memory; write to {name}.contiguous() instead"
            )
        span += (size - 1) * stride


def no_gradient(operation: str, advice: str, **tensors: torch.Tensor | None) -> None:
    for name, value in tensors.items():
        if value is not None and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and labkit.{operation} has no backward. "
                f"Call it under torch.no_grad(), or {advice}."
            )


def config(given: Config | None, limits: Fields, counts: Collection[str] = ()) -> Fields:
    """`given` as a named tuple like `limits`, with None for what is left to the operation.

    Each value is from 1 to its limit, and a power of two unless its name is among `counts`.
    """
    fields: Callable[..., Fields] = type(limits)
    if given is None:
        return fields()
    keys = list(limits._fields)
    if not isinstance(given, Mapping):
        raise TypeError(f"config={given!r} must be a dict with any of the keys {keys}")
    for key, value in given.items():
        if key not in keys:
            raise ValueError(f"config has the key {key!r}; the keys are {keys}")
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"config[{key!r}]={value!r} must be an integer")
        limit = getattr(limits, key)
        if not 1 <= value <= limit or (value & (value - 1) and key not in counts):
            what = "an integer" if key in counts else "a power of two"
            raise ValueError(f"config[{key!r}]={value} must be {what} from 1 to {limit}")
    return fields(*[given.get(key) for key in keys])


def grid(given: Any) -> tuple[int, ...]:
    if not isinstance(given, tuple | list) or not 1 <= len(given) <= 3:
        raise TypeError(f"grid={given!r} must be a tuple of one to three integers, such as (4,)")
    if not all(hasattr(size, "__index__") for size in given):
        raise TypeError(f"grid={given!r} must hold integers; triton.cdiv(n, BLOCK) gives one")
    return tuple(map(int, given))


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


def index_mode(check: bool) -> str:
    """What a public `check=` asks for here: "none", "raise", or "assert" on the device."""
    return "none" if not check else "assert" if torch.compiler.is_compiling() else "raise"


def padding(pad: int | None) -> int | None:
    if pad is None:
        return None
    if type(pad) is bool or not isinstance(pad, int | np.integer):
        raise TypeError(f"pad={pad!r} must be an integer or None")
    if not -(2**63) <= int(pad) < 2**63:
        raise ValueError(f"pad={pad} must fit in 64 bits")
    return int(pad)
