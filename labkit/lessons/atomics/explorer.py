"""Chapter 4's explorer: the finished bincount, for any method, block size, bins and skew."""

import torch

import labkit
from labkit import ui
from labkit.ui.explorer import choice, compiler_note, gpu_choice, slider, traffic_note
from labkit.ui.picture import Picture

_VALUES, _PROGRAMS = 8192, 8
_METHODS = {
    "global atomics": ("global", 1),
    "4 replicas": ("replicated", 4),
    "shared bins": ("shared", 1),
    "shared, up to 32 copies": ("shared", 32),
}


def _draw(block: int, bins: int, skew: int, method: str, arch: str) -> Picture:
    generator = torch.Generator().manual_seed(0)
    index = (bins * torch.rand(_VALUES, generator=generator) ** skew).int()
    values = torch.ones(_VALUES)
    how, copies = _METHODS[method]
    config = {"BLOCK": block, "PROGRAMS": _PROGRAMS, "COPIES": copies}
    with labkit.simulate() as trace:
        out = labkit.bincount(index, values, bins=bins, method=how, config=config)
    assert torch.equal(out, torch.bincount(index, values, bins))
    (launch,) = trace.launches
    share = int(out.max()) / _VALUES
    title = (
        f"{_VALUES:,} values, {share:.0%} of them in one bin, take "
        f"{launch.counts().atomics:,} global atomics"
    )
    programs = f"{launch.grid[0]} program{'s' * (launch.grid[0] > 1)}."
    if copies == 32:
        programs += f" Copies of each shared bin that fit: {launch.arguments['COPIES']}."
    compiled = launch.compile(arch)
    notes = [f"{programs} {traffic_note(launch)}", compiler_note(compiled)]
    return ui.contention({method: launch}, "table_ptr", title=title, notes=notes)


def explore_bins() -> ui.Explorer:
    return ui.Explorer(
        _draw,
        skew=slider("skew", [1, 2, 4, 8, 16], 8),
        bins=slider("bins", [4, 16, 128, 1024, 4096], 128),
        block=slider("BLOCK", [32, 128, 512, 2048, 8192], 512),
        method=choice("method", list(_METHODS), "shared bins"),
        arch=gpu_choice(),
    )
