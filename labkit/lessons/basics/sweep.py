"""What chapter 0's explorer runs: a strided copy, at each of its settings."""

import torch
import triton
from torch import Tensor

from labkit.bench.sweep import Sweep
from labkit.lessons.basics.steps import strided_copy

_LONG = 2**24


def _vector(device: torch.device, n: int, stride: int) -> tuple[Tensor, int]:
    length = n if device.type == "cpu" else _LONG + n
    return torch.randn(length * stride, device=device), stride


def _copy(x: Tensor, stride: int, mask: str, **config: int) -> Tensor:
    out = x.new_empty(len(x) // stride)
    grid = (triton.cdiv(len(out), config["BLOCK"]),)
    strided_copy[grid](x, out, len(out), stride, MASK=mask != "none", **config)
    return out


SWEEP = Sweep(
    name="blocks",
    launcher=_copy,
    inputs=_vector,
    choices={
        "BLOCK": [32, 64, 128, 256, 512, 1024],
        "num_warps": [1, 4],
        "stride": [1, 2, 4, 8],
        "n": [128, 1000, 1024],
        "mask": ["i < n", "none"],
    },
    reference=lambda x, stride: x[::stride],
    size=lambda n, stride: (f"x[::{stride}], {_LONG + n:,} float32", 8 * (_LONG + n)),
    runs=lambda s: s["mask"] != "none" or s["n"] % s["BLOCK"] == 0,
)
