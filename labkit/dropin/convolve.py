"""The convolution of whole sequences, and its gradients. Views turn them into labkit's layout."""

from typing import Any

import torch
from torch import Tensor

from labkit._runtime import checks, layout
from labkit._runtime.dispatch import operator
from labkit._runtime.repeat import repeatable
from labkit.dropin.common import check_filter, check_index, check_shape, without_backward
from labkit.ops.conv1d import backward, parts, plan_forward
from labkit.ops.conv1d.state import write_state


def _turned(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.mT


def _contiguous(seq_idx: Tensor | None) -> Tensor | None:
    return None if seq_idx is None else seq_idx.contiguous()


def _check_arguments(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    activation: str | None,
    **states: Tensor | None,
) -> None:
    checks.floats("x", x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (B, N, T)")
    check_filter(x, weight, bias, activation)
    batch, channels, steps = x.shape
    if seq_idx is not None:
        check_index("seq_idx", seq_idx, x, (batch, steps), "(B, T)")
    for name, state in states.items():
        if state is not None:
            checks.floats(name, state, like=x)
            check_shape(name, state, (batch, channels, weight.shape[1] - 1), "(B, N, K - 1)")


@operator(
    "causal_conv1d_fn_backward",
    fake=lambda dx, x, weight, bias, state, *_: backward.empty_gradients(
        x, weight, bias, _turned(state)
    ),
    mutates=["dx"],
    part_of="causal_conv1d",
)
def _write_gradients(
    dx: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    dout: Tensor,
    dlast: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    for read in (x, weight, bias, state, dout, dlast):
        if read is not None and read.numel() and dx.numel() and layout.overlap(dx, read):
            raise ValueError("dx shares memory with an input; pass None, for a new tensor")
    inputs = x.mT, weight, bias, _turned(state), None, _contiguous(seq_idx)
    return backward.write_gradients(dx.mT, *inputs, dout.mT, _turned(dlast), silu)


def _gradients(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    dx = torch.empty_like(x)
    return dx, *_write_gradients(dx, x, *rest)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, state, seq_idx, ctx.return_state, ctx.silu = inputs
    ctx.save_for_backward(x, weight, bias, state, seq_idx)
    if not any(t is not None and t.requires_grad for t in (x, state)):
        ctx.mark_non_differentiable(output[1])  # the weights have no part in the final states


def _backward(ctx: Any, dout: Tensor, dlast: Tensor) -> tuple[Tensor | None, ...]:
    problem = "causal_conv1d_fn has no second derivative; labkit.reference.causal_conv1d has"
    given = dout, dlast.mT if ctx.return_state else None, ctx.silu
    *found, dstate = without_backward(problem, _gradients, *ctx.saved_tensors, *given)
    wanted = zip(found, ctx.needs_input_grad, strict=False)
    dstate = dstate.mT if ctx.needs_input_grad[3] else None
    return *(grad if needed else None for grad, needed in wanted), dstate, None, None, None


def _outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    return_state: bool,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and the final states as `(B, K - 1, N)`, which are empty if not wanted."""
    shape = (x.shape[0], weight.shape[1] - 1, x.shape[1]) if return_state else (0,)
    return torch.empty_like(x), x.new_empty(shape, dtype=parts.state_dtype(x, state))


@operator(
    "causal_conv1d_fn", fake=_outputs, gradient=(_remember, _backward), part_of="causal_conv1d"
)
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    return_state: bool,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    y, last = _outputs(x, weight, bias, state, seq_idx, return_state, silu)
    x, state = x.mT, _turned(state)
    plan = plan_forward(x, weight, bias, state, None, y.mT.stride(), silu, parts.Config())
    plan(x, weight, bias, y, state, None, _contiguous(seq_idx))
    if return_state:
        write_state(last, x, state, None)
    return y, last


def _convolve_into(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and `out`, to which the final states have been written."""
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # the backward needs it, and `out` may be the same memory
    y, last = _forward(x, weight, bias, state, seq_idx, True, silu)
    # The history goes on an alias, or a buffer that is used again would tie each graph to the last.
    return y, (out.detach() if last.requires_grad else out).copy_(last.mT)


@repeatable()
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
        seq_idx: `(B, T)`: each token's sequence. A token sees only those with its own id, in any
            order of ids. A negative id marks padding, which gives zeros.
        initial_states: `(B, N, K - 1)`: the inputs before `x`, oldest first. Zeros by default. They
            have the id of their row's first token.
        return_final_states: Return `(y, final_states)`, with the last `K - 1` inputs. It cannot be
            combined with `seq_idx`.
        final_states_out: Where to write those, if they are returned. It may be `initial_states`.
        activation: None, or `"silu"`, which is also called `"swish"`.

    Returns:
        A tensor like `torch.empty_like(x)` in shape, strides and dtype, under autocast too.
    """
    out = final_states_out if return_final_states else None
    _check_arguments(
        x, weight, bias, seq_idx, activation, initial_states=initial_states, final_states_out=out
    )
    if seq_idx is not None and return_final_states:
        raise NotImplementedError(
            "seq_idx cannot be combined with return_final_states, as in causal-conv1d. "
            "labkit.causal_conv1d takes cu_seqlens, and gives a state for each sequence."
        )
    inputs, silu = (x, weight, bias, initial_states, seq_idx), activation is not None
    if out is not None:
        return _convolve_into(out, *inputs, silu)
    y, last = _forward(*inputs, bool(return_final_states), silu)
    return (y, last.mT.to(x.dtype)) if return_final_states else y


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """`causal_conv1d_fn` for a caller with a backward pass of its own. It returns only `y`."""
    inputs, out, silu = (x, weight, bias, seq_idx), final_states_out, bool(silu_activation)
    if out is None:
        y: Tensor = causal_conv1d_fn(*inputs, initial_states, activation="silu" if silu else None)
        return y
    _check_arguments(*inputs, None, initial_states=initial_states, final_states_out=out)
    return _convolve_into(out, x, weight, bias, initial_states, seq_idx, silu)[0]


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weight`, `bias` and `initial_states`, given those of the outputs.

    That of `x` is written to `dx`, if there is one, which may have any strides.
    """
    states = {"initial_states": initial_states, "dfinal_states": dfinal_states}
    _check_arguments(x, weight, bias, seq_idx, None, **states)
    dx = torch.empty_like(x) if dx is None else dx
    for name, gradient in (("dout", dout), ("dx", dx)):
        checks.floats(name, gradient, like=x)
        check_shape(name, gradient, tuple(x.shape), "(B, N, T)")
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    dweight, dbias, dstate = _write_gradients(
        dx, x, weight, bias, initial_states, seq_idx, dout, dfinal_states, bool(silu_activation)
    )
    return (
        dx,
        dweight,
        None if bias is None else dbias,
        dstate.mT if return_dinitial_states else None,
    )
