"""What chapter 4's explorer runs: the finished bincount, at each of its settings."""

import torch
from torch import Tensor

import labkit
from labkit.bench.sweep import Sweep
from labkit.lessons.atomics.steps import skewed

_FEW_VALUES, _MANY_VALUES, _FEW_PROGRAMS = 8192, 2**24, 8
_METHODS = {
    "global atomics": ("global", 1),
    "4 replicas": ("replicated", 4),
    "shared bins": ("shared", 1),
    "up to 32 copies": ("shared", 32),
}


def _values(device: torch.device, bins: int, skew: int) -> tuple[Tensor, Tensor, int]:
    n = _FEW_VALUES if device.type == "cpu" else _MANY_VALUES
    return skewed(n, bins, skew, device), torch.ones(n, device=device), bins


def _bincount(index: Tensor, values: Tensor, bins: int, method: str, BLOCK: int) -> Tensor:
    how, copies = _METHODS[method]
    config = {"BLOCK": BLOCK, "COPIES": copies}
    if len(index) == _FEW_VALUES:
        config["PROGRAMS"] = _FEW_PROGRAMS  # so that each has several blocks, as on a GPU
    return labkit.bincount(index, values, bins=bins, method=how, check=False, config=config)


SWEEP = Sweep(
    name="bins",
    launcher=_bincount,
    inputs=_values,
    choices={
        "method": list(_METHODS),
        "BLOCK": [128, 512, 2048, 8192],
        "bins": [16, 128, 1024, 4096],
        "skew": [1, 2, 8],
    },
    reference=lambda index, _, bins: torch.bincount(index, minlength=bins).float(),
    size=lambda bins, skew: (
        f"{_MANY_VALUES:,} float32 into {bins:,} bins, skew {skew}",
        8 * _MANY_VALUES,
    ),
)
