"""The package's two main functions, and the same in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit._runtime import checks
from labkit.dropin import causal_conv1d_fn, causal_conv1d_update
from labkit.dropin.common import check_filter

__all__ = [
    "CausalConv1dFn",
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
]


class CausalConv1dFn:
    """For code that calls the package's autograd function, as `CausalConv1dFn.apply(...)`."""

    apply = staticmethod(causal_conv1d_fn)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """`causal_conv1d_fn` in plain PyTorch. As in that package, `seq_idx` comes last here."""
    check_filter(x, weight, bias, activation)
    wide, steps, kept = checks.sum_dtype(x), x.shape[2], weight.shape[1] - 1
    before = x.new_zeros(*x.shape[:2], kept) if initial_states is None else initial_states
    inputs, taps = torch.cat([before.to(wide), x.to(wide)], 2), weight.to(wide)
    y = inputs.new_zeros(()) if bias is None else bias.to(wide)[:, None]
    for j in range(kept + 1):
        shifted = inputs[..., j : j + steps]
        if seq_idx is not None:
            source = (torch.arange(steps, device=x.device) + j - kept).clamp(min=0)
            shifted = shifted.where((seq_idx[:, source] == seq_idx)[:, None], 0)
        y = y + shifted * taps[:, j, None]
    if seq_idx is not None:
        y = y.where(seq_idx[:, None] >= 0, 0)
    y = (y if activation is None else F.silu(y)).to(x.dtype)
    if not return_final_states:
        return y
    last = inputs[..., steps:].to(x.dtype)
    return y, last if final_states_out is None else final_states_out.copy_(last)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` in plain PyTorch, with a row of `conv_state` for each sequence."""
    tokens, length = x[..., None] if x.ndim == 2 else x, conv_state.shape[2]
    steps, places = tokens.shape[2], torch.arange(length, device=x.device).expand_as(conv_state)
    read = written = places  # where the inputs are kept, oldest first
    if cache_seqlens is not None:
        read = (places + cache_seqlens[:, None, None]) % length
        written = (read + steps) % length
    history = conv_state.gather(2, read)
    before = history[..., length - (weight.shape[1] - 1) :]
    y: Tensor = causal_conv1d_ref(tokens, weight, bias, before, activation=activation)
    conv_state.scatter_(2, written, torch.cat([history, tokens], 2)[..., steps:])
    return y.view(x.shape)
