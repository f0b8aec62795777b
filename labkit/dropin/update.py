"""The decoding step, on labkit's streaming kernel."""

import torch
from torch import Tensor

from labkit._runtime import checks, indices, layout
from labkit._runtime.dispatch import operator
from labkit._runtime.repeat import repeatable
from labkit.dropin.common import check_filter, check_index, without_backward
from labkit.ops.conv1d import step


def _check_on_host(positions: Tensor | None, slots: Tensor | None, count: int) -> None:
    used = None
    if slots is not None:
        name, rows = "conv_state_indices", slots.long().clamp(min=-1)
        used = indices.in_range(name, rows, count, -1, f"conv_state has {count} rows", "rows")
        indices.distinct(name, rows, used, "row of conv_state")
    if positions is not None and ((positions if used is None else positions[used]) < 0).any():
        raise ValueError("cache_seqlens holds a negative length; each must be at least 0")


def _time_first(x: Tensor) -> Tensor:
    return x[:, None] if x.ndim == 2 else x.mT


@operator(
    "causal_conv1d_update",
    fake=lambda x, *_: torch.empty_like(x),
    mutates=["conv_state"],
    tables=["conv_state"],
    part_of="causal_conv1d_step",
)
def _update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    slots: Tensor | None,
    silu: bool,
) -> Tensor:
    for name, read in (("x", x), ("weight", weight), ("bias", bias)):
        if read is not None and read.numel() and layout.overlap(conv_state, read):
            raise ValueError(f"{name} shares memory with conv_state; pass {name}.clone()")
    if x.is_cpu:
        _check_on_host(positions, slots, conv_state.shape[0])
    y = torch.empty_like(x)
    plan = step.plan_step(
        _time_first(x), _time_first(y), conv_state.mT, positions, slots, weight, bias,
        silu, False, positions is not None, slots is not None, step.Config(),
    )  # fmt: skip
    # The views lend only their strides. A launch on the caller's own tensors can be repeated.
    plan(x, conv_state, positions, slots, weight, bias, y, None)
    return y


@repeatable(writes="conv_state")
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """The next outputs of sequences whose earlier inputs are in `conv_state`, in one launch.

    Args:
        x: `(B, N)` for one token, or `(B, N, T)`.
        conv_state: `(B, N, L)` with `L >= K - 1`, oldest first. It is shifted in place, so that it
            ends with `x`.
        weight: `(N, K)`, for `K` from 1 to 64.
        bias: `(N,)`.
        activation: None, or `"silu"`, which is also called `"swish"`.
        cache_seqlens: `(B,)`: how many inputs each sequence has seen. With it nothing is shifted,
            and input `t` lives at `conv_state[..., t % L]`. The caller adds `T` afterwards.
        conv_state_indices: `(B,)`: each sequence's row in a `conv_state` of any number of rows. A
            negative one skips its sequence and gives zeros.

    Returns:
        A tensor of `x`'s shape and dtype. It has no backward.

    A negative length, or a row that is repeated or past the last, is an error. On a GPU it fails an
    assertion on the device, so that a step need not wait.
    """
    checks.floats("x", x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, N) or (B, N, T)")
    check_filter(x, weight, bias, activation)
    checks.floats("conv_state", conv_state, like=x)
    batch, channels, kept = x.shape[0], x.shape[1], weight.shape[1] - 1
    shape, pooled = tuple(conv_state.shape), conv_state_indices is not None
    if (
        len(shape) != 3
        or shape[1] != channels
        or shape[2] < kept
        or not (pooled or shape[0] == batch)
    ):
        raise ValueError(
            f"conv_state has shape {shape}; it must be ({'S' if pooled else batch}, {channels}, "
            f"L), with a length L of at least K - 1 = {kept}"
        )
    if torch.promote_types(x.dtype, conv_state.dtype) != conv_state.dtype:
        raise TypeError(f"conv_state is {conv_state.dtype}, which cannot hold x; use {x.dtype}")
    if cache_seqlens is not None:
        check_index("cache_seqlens", cache_seqlens, x, (batch,), "(B,)")
    if conv_state_indices is not None:
        check_index("conv_state_indices", conv_state_indices, x, (batch,), "(B,)")

    # Models often decode outside `torch.no_grad()`, which is harmless until a backward pass.
    problem = "causal_conv1d_update has no backward; train with causal_conv1d_fn and initial_states"
    arguments = x, conv_state, weight, bias, cache_seqlens, conv_state_indices
    y: Tensor = without_backward(problem, _update, *arguments, activation is not None)
    return y
