"""What PyTorch does on a GPU, and its CPU build lacks, does otherwise or runs far too slowly."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from labkit.sim.internals.fake_gpu.state import report

__tracebackhide__ = True  # pytest is to show the program's own lines
_HALVES = torch.float16, torch.bfloat16
# A GPU accumulates these in float32. Few CPUs have instructions for them in 16 bits.
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv"}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# CUDA's autocast runs these in float32, and the CPU's leaves them as they are.
_IN_FLOAT32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "softplus"),
    *("log", "log10", "log1p", "log2", "pow", "__pow__", "__rpow__", "reciprocal", "rsqrt"),
    *("sum", "cumsum", "cumprod", "logsumexp", "softmax", "log_softmax", "softmin"),
    *("norm", "dist", "renorm", "normalize", "cosine_similarity", "layer_norm", "group_norm"),
}


def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    packet, overload = operator.overloadpacket, operator._overloadname
    name = packet.__name__
    if name in _PRODUCTS and overload == "dtype":
        return packet(*_widened(args[:-1]), **kwargs).to(args[-1])
    if (name in _PRODUCTS or name == _ATTENTION) and overload == "default" and _all_half(args):
        result = operator(*_widened(args), **_widened(kwargs))
        if name == _ATTENTION:
            return result[0].to(args[0].dtype), *result[1:]
        return result.to(args[0].dtype)
    if name == "histc" and overload == "default" and not args[0].is_floating_point():
        return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    try:
        return operator(*args, **kwargs)
    except NotImplementedError as error:
        reason = str(error).partition(". ")[0]
    report("unsupported", f"The fake GPU cannot run {name}, as PyTorch's CPU build says: {reason}")


def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make one of the program's calls as a GPU would. The CPU's autocast stands in for CUDA's."""
    name = getattr(function, "__name__", "")
    if name.startswith("fft_"):
        function = partial(_fft, function)
    elif function is torch.nn.functional.one_hot:
        function = _one_hot
    if not torch.is_autocast_enabled("cuda"):
        return function(*args, **kwargs)
    with torch.autocast("cpu"):
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))  # even float32
        if name in _IN_FLOAT32:
            args = [a.float() if torch.is_tensor(a) and a.dtype in _HALVES else a for a in args]
        return function(*args, **kwargs)


def _fft(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The CPU refuses a transform in 16 bits before it comes down to any operator."""
    result = function(*_widened(args), **kwargs)
    if args and getattr(args[0], "dtype", None) in (torch.float16, torch.complex32):
        return result.to(torch.complex32 if result.is_complex() else torch.float16)
    return result


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """The CPU's takes the classes' range to the host, to check it. A GPU's does not wait."""
    if num_classes < 0:
        return torch.nn.functional.one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)


def _all_half(args: Any) -> bool:
    dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
    return len(dtypes) == 1 and dtypes.pop() in _HALVES


def _widened(values: Any) -> Any:
    wider = dict.fromkeys(_HALVES, torch.float32) | {torch.complex32: torch.complex64}
    return tree_map_only(Tensor, lambda each: each.to(wider.get(each.dtype, each.dtype)), values)
