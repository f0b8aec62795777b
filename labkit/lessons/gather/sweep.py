"""What chapter 2's explorer runs: the finished gather, at each of its settings."""

import torch
from torch import Tensor

import labkit
from labkit.bench.sweep import Sweep

_FEW_ROWS, _MANY_ROWS = 32, 2**20


def _table(device: torch.device, width: int, rows: str) -> tuple[Tensor, Tensor]:
    count = _FEW_ROWS if device.type == "cpu" else _MANY_ROWS
    i = torch.arange(count, device=device)
    patterns = {
        "random": torch.randperm(2 * count, device=device)[:count],
        "consecutive": i,
        "a few rows, repeated": i % 3 * 9 + 4,
    }
    return torch.randn(2 * count, width, device=device), patterns[rows].int()


SWEEP = Sweep(
    name="rows",
    launcher=lambda src, rows, **config: labkit.gather_rows(src, rows, check=False, config=config),
    inputs=_table,
    choices={
        "BLOCK_R": [1, 2, 8, 32],
        "BLOCK_C": [16, 64],
        "num_warps": [1, 4],
        "width": [2, 13, 16, 20, 64],
        "rows": ["random", "consecutive", "a few rows, repeated"],
    },
    reference=lambda src, rows: src[rows],
    size=lambda width, rows: (
        f"{_MANY_ROWS:,} rows of {width} float32 ({rows})",
        8 * _MANY_ROWS * width,
    ),
)
