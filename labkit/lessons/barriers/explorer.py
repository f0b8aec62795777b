"""Chapter 5's explorer: the heat stencil's timeline, for any schedule, grid and residency."""

import warnings

import torch
import triton
import triton.language as tl

import labkit
from labkit import ui
from labkit.lessons.barriers import steps
from labkit.ui.explorer import choice, compiler_note, gpu_choice, slider, traffic_note
from labkit.ui.picture import Picture

_STEPS = 2


@triton.jit
def _unguarded(rods_ptr: tl.tensor, count: tl.tensor, _: tl.tensor, BLOCK: tl.constexpr) -> None:
    n = tl.num_programs(0) * BLOCK
    for step in range(count):
        steps.one_step(rods_ptr + (step + 1) % 2 * n, rods_ptr + step % 2 * n, BLOCK)


_KERNELS = {
    "the whole grid": steps.with_grid_barrier,
    "the neighbours": steps.with_neighbours,
    "nobody": _unguarded,
}


def _draw(seed: int, programs: int, resident: int, block: int, wait: str, arch: str) -> Picture:
    x = torch.randn(programs * block, generator=torch.Generator().manual_seed(0))
    rods, flags = torch.stack([x, torch.zeros_like(x)]), torch.zeros(programs, dtype=torch.int32)
    quietly = warnings.catch_warnings(action="ignore", category=labkit.KernelWarning)
    try:
        with quietly, labkit.simulate(seed, resident, strict=False, arch=arch) as trace:
            _KERNELS[wait][(programs,)](rods, _STEPS, flags, block)
    except labkit.DeadlockError as error:
        title = f"Deadlock: {len(error.programs)} waiting, and no place for the others to start"
    else:
        wrong = int((rods[_STEPS % 2] != steps.heat(x, _STEPS)).sum())
        title = f"All {len(x):,} cells are right" if not wrong else f"Cells that are wrong: {wrong}"
        title += ", and there is a race" if trace.findings else ", and there is no race"
    (launch,) = trace.launches
    notes = [
        f"Schedule {seed}: {_STEPS} steps of {programs} programs, and room for {resident}.",
        traffic_note(launch),
        compiler_note(launch.compile(arch)),
    ]
    return ui.timeline(launch, title=title, notes=notes)


def explore_waits() -> ui.Explorer:
    return ui.Explorer(
        _draw,
        seed=slider("schedule", range(10), 0),
        programs=slider("programs", range(2, 13), 4),
        resident=slider("resident", range(1, 13), 6),
        block=slider("BLOCK", [2, 16, 128, 1024], 16),
        wait=choice("wait for", list(_KERNELS)),
        arch=gpu_choice(),
    )
