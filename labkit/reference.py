"""Each operation in plain PyTorch, with the same signature: the definition, for any size.

`config` is accepted and ignored, so one can stand in for the other.
"""

import torch
import torch.nn.functional as F

from labkit import _checks


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """The twin of `labkit.causal_conv1d`: a sum of shifted copies of `x`."""
    _checks.conv1d(x, weight, bias, activation)
    wide = torch.promote_types(x.dtype, torch.float32)
    steps, width = x.shape[-2], weight.shape[-1]
    padded = F.pad(x.to(wide), (0, 0, width - 1, 0))
    y = padded[..., :steps, :] * weight[..., 0].to(wide)
    for j in range(1, width):
        y = y + padded[..., j : j + steps, :] * weight[..., j].to(wide)
    if bias is not None:
        y = y + bias.to(wide)
    return (F.silu(y) if activation == "silu" else y).to(x.dtype)
