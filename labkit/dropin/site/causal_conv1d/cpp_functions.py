"""The passes one by one, as mamba_ssm calls them from its own autograd functions."""

import torch
from torch import Tensor

from labkit.dropin.convolve import causal_conv1d_bwd_function, causal_conv1d_fwd_function
from labkit.dropin.update import causal_conv1d_update

__all__ = [
    "causal_conv1d_bwd_function",
    "causal_conv1d_fwd_function",
    "causal_conv1d_update_function",
]


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """`causal_conv1d_update`, with a flag for the activation."""
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )
