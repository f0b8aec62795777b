"""Argument checks, shared by each operation and its PyTorch twin."""

from collections.abc import Mapping

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MAX_WIDTH = 64

Config = Mapping[str, int]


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


def config(given: Config | None, limits: Mapping[str, int]) -> list[int]:
    """The values of `given` in the order of `limits`, with 0 for "choose for me".

    Each is from 1 to its limit, and a power of two unless it counts steps of a loop.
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
        any_count = key in ("BLOCK_T", "UNROLL")
        if not 1 <= value <= limits[key] or (value & (value - 1) and not any_count):
            what = "an integer" if any_count else "a power of two"
            raise ValueError(f"config[{key!r}]={value} must be {what} from 1 to {limits[key]}")
    return [given.get(key, 0) for key in limits]


def conv1d(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None
) -> None:
    floats("x", x)
    floats("weight", weight, like=x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (T, N) or (B, T, N)")
    channels = x.shape[-1]
    if weight.ndim not in (1, 2) or (weight.ndim == 2 and weight.shape[0] != channels):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; for x with {channels} channels "
            f"it must be (K,) or ({channels}, K)"
        )
    if not 1 <= weight.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"weight has {weight.shape[-1]} taps; it must have 1 to {MAX_WIDTH}")
    if bias is not None:
        floats("bias", bias, like=x)
        if bias.ndim > 1 or (bias.ndim == 1 and bias.shape[0] != channels):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be () or ({channels},)")
    if activation not in (None, "silu"):
        raise ValueError(f"activation={activation!r} must be None or 'silu'")
