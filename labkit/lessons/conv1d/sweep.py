"""What chapter 1's explorer runs: the finished convolution, at each of its settings."""

import torch
from torch import Tensor

import labkit
from labkit.bench.sweep import Sweep

_SIGNAL, _LONG_SIGNAL = (32, 512), (1024, 32768)


def _signal(device: torch.device, K: int) -> tuple[Tensor, Tensor]:
    """Small whole numbers, whose sums can be checked by eye."""
    steps, channels = _SIGNAL if device.type == "cpu" else _LONG_SIGNAL
    x = torch.randint(1, 10, (steps, channels), device=device, dtype=torch.float32)
    return x, torch.randint(1, 4, (channels, K), device=device, dtype=torch.float32)


SWEEP = Sweep(
    name="ring",
    launcher=lambda x, weight, **config: labkit.causal_conv1d(x, weight, config=config),
    inputs=_signal,
    choices={
        "BLOCK_T": [4, 8, 16, 32],
        "BLOCK_N": [128, 256, 512],
        "UNROLL": [1, 4],
        "num_warps": [1, 4],
        "K": [4, 16],
    },
    reference=labkit.reference.causal_conv1d,
    tolerance=1e-5,
    size=lambda K: (f"{_LONG_SIGNAL} float32, K = {K}", 8 * _LONG_SIGNAL[0] * _LONG_SIGNAL[1]),
)
