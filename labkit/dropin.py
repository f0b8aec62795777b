"""The two functions of the causal-conv1d package, on labkit's kernels.

They have that package's arguments and meanings. So channels come before time here, `(B, N, T)`,
where the rest of labkit has `(B, T, N)`.
"""

from typing import Any

import torch
from torch import Tensor

from labkit._runtime import checks, indices, layout
from labkit._runtime.dispatch import is_watched, operator
from labkit._runtime.repeat import repeatable
from labkit.ops.conv1d import MAX_WIDTH, causal_conv1d, step

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _check_shape(name: str, value: Tensor, wanted: tuple[int, ...], meaning: str) -> None:
    if value.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be {meaning} = {wanted}")


def _check_index(
    name: str, value: Tensor, x: Tensor, wanted: tuple[int, ...], meaning: str
) -> None:
    checks.tensor(name, value, like=x)
    checks.indices(name, value)
    _check_shape(name, value, wanted, meaning)


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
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
        _check_shape("bias", bias, (channels,), "(N,)")
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation={activation!r} must be None, 'silu' or 'swish'")


def _refuse_returning_ids(seq_idx: Tensor, runs: Tensor, width: int) -> None:
    """causal-conv1d lets a token see any that has its id, even across another sequence's tokens."""
    width = min(width, seq_idx.shape[1])
    if width < 3:
        return
    ids, numbers = (
        torch.nn.functional.pad(values, (width - 1, 0), value=-1).unfold(1, width, 1)
        for values in (seq_idx, runs)
    )
    own_id, own_run = seq_idx[..., None], runs[..., None]
    returns = ((ids == own_id) & (numbers != own_run) & (own_id >= 0)).any()
    problem = "an id in seq_idx comes back within K - 1 steps of where its sequence ended"
    if returns.is_cuda or torch.compiler.is_compiling() or is_watched():
        torch._assert_async(~returns, f"labkit: {problem}")
    elif returns:
        raise NotImplementedError(f"{problem}; give each run of tokens an id of its own")


def _convolve_packed(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, activation: str | None
) -> Tensor:
    """Each run of one id within a row is a sequence.

    The host does not learn how many there are. It allows for one a token, and those left over are
    empty.
    """
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    runs = starts.flatten().cumsum(0)  # each token's sequence, counted from 1
    _refuse_returning_ids(seq_idx, runs.view(seq_idx.shape), weight.shape[1])
    offsets = torch.searchsorted(runs, torch.arange(1, runs.shape[0] + 2, device=x.device))
    tokens = x.mT.flatten(0, 1)
    y = causal_conv1d(tokens, weight, bias, activation=activation, cu_seqlens=offsets, check=False)
    return torch.where(seq_idx[:, None] >= 0, y.unflatten(0, seq_idx.shape).mT, 0)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """A causal depthwise convolution. Differentiable in every float input, and through the states.

    Args:
        x: `(B, N, T)`, with any strides.
        weight: `(N, K)`, for `K` from 1 to 64.
        bias: `(N,)`.
        seq_idx: `(B, T)`: each token's sequence. A token sees only its own, and a negative id marks
            padding, which gives zeros. It cannot be combined with the states.
        initial_states: `(B, N, K - 1)`: the inputs before `x`, oldest first. Zeros by default.
        return_final_states: Return `(y, final_states)`, with the last `K - 1` inputs.
        final_states_out: Where to write those, if they are returned. It may be `initial_states`.
        activation: None, or `"silu"`, which is also called `"swish"`.

    Returns:
        A tensor of `x`'s shape and dtype, under autocast too.
    """
    checks.floats("x", x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, N, T)")
    _check_filter(x, weight, bias, activation)
    batch, channels, steps = x.shape
    activation = None if activation is None else "silu"
    if seq_idx is not None:
        if initial_states is not None or return_final_states:
            other = "return_final_states" if initial_states is None else "initial_states"
            raise NotImplementedError(
                f"seq_idx cannot be combined with {other}, as in causal-conv1d. "
                "labkit.causal_conv1d takes cu_seqlens with a state for each sequence."
            )
        _check_index("seq_idx", seq_idx, x, (batch, steps), "(B, T)")
        return _convolve_packed(x, weight, bias, seq_idx, activation)

    out = final_states_out if return_final_states else None
    for name, given in (("initial_states", initial_states), ("final_states_out", out)):
        if given is not None:
            checks.floats(name, given, like=x)
            _check_shape(name, given, (batch, channels, weight.shape[1] - 1), "(B, N, K - 1)")
    state = None if initial_states is None else initial_states.mT
    if not return_final_states:
        return causal_conv1d(x.mT, weight, bias, activation=activation, state=state).mT

    if out is not None and state is not None and torch.is_grad_enabled():
        state = state.clone()  # the backward needs it, and `out` may be the same memory
    y, last = causal_conv1d(
        x.mT, weight, bias, activation=activation, state=state, return_state=True
    )
    if out is None:
        return y.mT, last.mT.to(x.dtype)
    # The history goes on an alias, or a buffer that is used again would tie each graph to the last.
    return y.mT, (out.detach() if last.requires_grad else out).copy_(last.mT)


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
    checks.writable("conv_state", conv_state)
    for name, read in (("x", x), ("weight", weight), ("bias", bias)):
        if read is not None and read.numel() and layout.overlap(conv_state, read):
            raise ValueError(f"{name} shares memory with conv_state; pass {name}.clone()")
    if x.is_cpu:
        _check_on_host(positions, slots, conv_state.shape[0])
    y = torch.empty_like(x)
    views = _time_first(x), _time_first(y), conv_state.mT
    plan = step.plan_step(*views, positions, slots, weight, bias, silu, False, step.Config())
    # The views lend only their strides. A launch on the caller's own tensors can be repeated.
    plan(x, conv_state, positions, slots, weight, bias, y, None)
    torch.autograd.graph.increment_version(conv_state)
    return y


class _UpdateWithoutBackward(torch.autograd.Function):
    """Models often decode outside `torch.no_grad()`. That is harmless until a backward pass."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        return _update(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(
            "causal_conv1d_update has no backward; train with causal_conv1d_fn and initial_states"
        )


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
    """
    checks.floats("x", x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, N) or (B, N, T)")
    _check_filter(x, weight, bias, activation)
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
        _check_index("cache_seqlens", cache_seqlens, x, (batch,), "(B,)")
    if conv_state_indices is not None:
        _check_index("conv_state_indices", conv_state_indices, x, (batch,), "(B,)")

    floats = x, conv_state, weight, bias
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in floats)
    update = _UpdateWithoutBackward.apply if tracked else _update
    return update(*floats, cache_seqlens, conv_state_indices, activation is not None)
