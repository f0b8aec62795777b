"""What the drop-in's functions share: argument checks, and the refusal of a backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit._runtime import checks
from labkit.ops.conv1d import MAX_WIDTH


def check_shape(name: str, value: Tensor, wanted: tuple[int, ...], meaning: str) -> None:
    if value.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be {meaning} = {wanted}")


def check_index(name: str, value: Tensor, x: Tensor, wanted: tuple[int, ...], meaning: str) -> None:
    checks.tensor(name, value, like=x)
    checks.indices(name, value)
    check_shape(name, value, wanted, meaning)


def check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    checks.floats("weight", weight, like=x)
    channels = x.shape[1]
    if weight.ndim != 2 or weight.shape[0] != channels or not 1 <= weight.shape[1] <= MAX_WIDTH:
        hint = ". From an nn.Conv1d, pass conv.weight[:, 0]" if weight.ndim == 3 else ""
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; for x of shape {tuple(x.shape)} it must be "
            f"({channels}, K), with K from 1 to {MAX_WIDTH}{hint}"
        )
    if bias is not None:
        checks.floats("bias", bias, like=x)
        check_shape("bias", bias, (channels,), "(N,)")
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation={activation!r} must be None, 'silu' or 'swish'")


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: str, function: Callable[..., Any], *arguments: Any) -> Any:
        ctx.problem = problem
        return function(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(ctx.problem)


def without_backward(problem: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`. Its arguments may need gradients, until a backward pass reaches it."""
    if torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments):
        return _WithoutBackward.apply(problem, function, *arguments)
    return function(*arguments)
