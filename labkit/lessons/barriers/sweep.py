"""What chapter 5's explorer runs: the heat stencil, at each of its settings."""

from typing import Any

import torch
from torch import Tensor

from labkit.bench.sweep import Sweep
from labkit.lessons.barriers import steps as barriers

_FEW_STEPS, _MANY_STEPS = 2, 200
_WAITS: dict[str, Any] = {
    "the whole grid": barriers.with_grid_barrier,
    "the neighbours": barriers.with_neighbours,
    "nobody": barriers.with_no_wait,
}


def _rod(device: torch.device, BLOCK: int, programs: int) -> tuple[Tensor, int, int]:
    steps = _FEW_STEPS if device.type == "cpu" else _MANY_STEPS
    return torch.randn(programs * BLOCK, device=device), steps, BLOCK


def _heat(x: Tensor, steps: int, block: int, wait: str) -> Tensor:
    """A plain launch, so that it can deadlock in the simulator. Any GPU holds so few programs."""
    programs = len(x) // block
    rods, flags = torch.stack([x, torch.zeros_like(x)]), x.new_zeros(programs, dtype=torch.int32)
    _WAITS[wait][(programs,)](rods, steps, flags, block)
    return rods[steps % 2]


SWEEP = Sweep(
    name="waits",
    launcher=_heat,
    inputs=_rod,
    choices={"BLOCK": [16, 128, 1024, 4096], "programs": [2, 4, 8, 12], "wait": list(_WAITS)},
    reference=lambda x, steps, _: barriers.heat(x, steps),
    size=lambda BLOCK, programs: (
        f"{_MANY_STEPS} steps of {programs} programs with {BLOCK:,} cells each",
        8 * _MANY_STEPS * programs * BLOCK,
    ),
    runs=lambda s: s["wait"] != "nobody",
)
