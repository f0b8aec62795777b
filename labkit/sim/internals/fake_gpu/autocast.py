"""`torch.autocast("cuda")`, carried out by the CPU's autocast."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# CUDA's autocast runs these in float32, and the CPU's leaves them as they are.
_IN_FLOAT32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "softplus"),
    *("log", "log10", "log1p", "log2", "pow", "__pow__", "__rpow__", "reciprocal", "rsqrt"),
    *("sum", "cumsum", "cumprod", "logsumexp", "softmax", "log_softmax", "softmin"),
    *("norm", "dist", "renorm", "normalize", "cosine_similarity", "layer_norm", "group_norm"),
}


def widened(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if getattr(function, "__name__", None) not in _IN_FLOAT32:
        return args
    narrow = torch.float16, torch.bfloat16
    return tuple(a.float() if torch.is_tensor(a) and a.dtype in narrow else a for a in args)


@contextmanager
def on_the_cpu() -> Iterator[None]:
    enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    try:
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        yield
    finally:
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)
