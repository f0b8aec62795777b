"""Chapter 1's explorer: the finished kernel's ring, one time step at a time."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch, Rectangle

import labkit
from labkit import ui
from labkit.sim import Launch
from labkit.ui.explorer import compiler_note, gpu_choice, slider, traffic_note
from labkit.ui.picture import BLUE, GREY, INK, ORANGE, PALE, SKY, Picture, Sheet

_STEPS, _CHANNELS = 32, 512
_OTHERS = ("#f3f3f3", "#dedede")


class _Run(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    y: torch.Tensor
    launch: Launch
    traffic: str
    halo: float  # the extra loads, as a share of x


@lru_cache(32)
def _run(width: int, block_t: int, block_n: int, unroll: int, warps: int) -> _Run:
    generator = torch.Generator().manual_seed(1)
    x = torch.randint(1, 10, (_STEPS, _CHANNELS), generator=generator).float()
    weight = torch.randint(1, 4, (_CHANNELS, width), generator=generator).float()
    config = {"BLOCK_T": block_t, "BLOCK_N": block_n, "UNROLL": unroll, "num_warps": warps}
    with labkit.simulate() as trace:
        y = labkit.causal_conv1d(x, weight, config=config)
    torch.testing.assert_close(y, labkit.reference.causal_conv1d(x, weight))
    (launch,) = trace.launches
    halo = launch.counts("x_ptr").bytes_loaded / x.nbytes - 1
    return _Run(x, weight, y, launch, traffic_note(launch, "x_ptr"), halo)


def _draw(
    t: int, width: int, block_t: int, block_n: int, unroll: int, warps: int, arch: str
) -> Picture:
    run = _run(width, block_t, block_n, unroll, warps)
    stores = [a for a in run.launch.select("y_ptr") if a.offsets.size]
    now = next(a for a in stores if a.offsets[0] == t * _CHANNELS)
    mine = [a for a in run.launch.select("x_ptr") if a.program == now.program and a.offsets.size]
    loaded = {int(a.offsets[0]) // _CHANNELS: a.step < now.step for a in mine}  # row: by now?

    compiled = run.launch.compile(arch)
    notes = [run.traffic, compiler_note(compiled)]
    rows = f"x[{t}]" if width == 1 else f"x[{t - width + 1}] to x[{t}]"
    sheet = Sheet(f"At t = {t}, program {now.program} holds {rows} in its ring", 4.75, notes)

    heading = f"The input x, one tile per program. Halos add {run.halo:.0%} to its loads"
    axes = sheet.panel(0.65, 0.3, 4.7, 3.6, heading)
    _tiles(axes, block_t, block_n)
    for row, done in loaded.items():
        colour = BLUE if t - width < row <= t else SKY if done and row > t else "white"
        axes.add_patch(Rectangle((0, row - 0.5), block_n, 1, fc=colour, ec=PALE, lw=0.5))
    start = t // block_t * block_t
    first = min(loaded)
    axes.add_patch(Rectangle((0, start - 0.5), block_n, block_t, fill=False, ec=INK, lw=1.5))
    halo_style = {"fill": False, "ec": ORANGE, "hatch": "///", "lw": 1.5 * (first < start)}
    axes.add_patch(Rectangle((0, first - 0.5), block_n, start - first, **halo_style))  # type: ignore[arg-type]
    _ring(sheet.panel(5.75, 0.3, 3.1, 3.6, "Its ring, for channel 0"), run, t, width)
    sheet.legend(
        [
            Patch(fc="white", ec=INK, lw=1.5, label="this program's tile"),
            Patch(color=BLUE, label="in the ring"),
            Patch(color=SKY, label="loaded ahead (UNROLL)"),
            Patch(fill=False, ec=ORANGE, hatch="///", label="its halo"),
            Patch(color=_OTHERS[1], label="other programs' tiles"),
        ]
    )
    return sheet.finish()


def _tiles(axes: Axes, block_t: int, block_n: int) -> None:
    down, across = np.indices((_STEPS // block_t, _CHANNELS // block_n))
    shades = np.array([to_rgb(colour) for colour in _OTHERS])[(down + across) % 2]
    axes.imshow(shades, extent=(0, _CHANNELS, _STEPS - 0.5, -0.5), aspect="auto")
    axes.set(xlabel="channel n", ylabel="time t", xlim=(-2, _CHANNELS + 2), ylim=(_STEPS, -1))
    axes.set(xticks=range(0, _CHANNELS + 1, 128), yticks=range(0, _STEPS, 4))
    axes.spines[:].set_visible(False)


def _ring(axes: Axes, run: _Run, t: int, width: int) -> None:
    """The rows are the inputs; the sum underneath is what the kernel really stored."""
    for x, heading in ((0.02, "slot"), (0.3, "holds"), (0.76, "× weight")):
        axes.text(x, -1, heading, size=9, color=GREY, va="center")
    for slot in range(width):
        source = t - width + 1 + slot
        held = f"x[{source}] = {run.x[source, 0]:g}" if source >= 0 else "0 (before x[0])"
        axes.add_patch(
            Rectangle((0.27, slot - 0.44), 0.44, 0.88, color=BLUE if source >= 0 else GREY)
        )
        axes.text(0.02, slot, f"ring[{slot}]", size=9, va="center")
        axes.text(0.3, slot, held, size=9, va="center", color="white", weight="bold")
        axes.text(0.76, slot, f"× {run.weight[0, slot]:g}", size=9, va="center")
    axes.text(
        0.3, width + 0.1, f"sum: y[{t}] = {run.y[t, 0]:g}", size=10, va="center", weight="bold"
    )
    axes.set(xlim=(0, 1), ylim=(max(width + 0.8, 10), -1.6))
    axes.axis("off")


def explore_ring() -> ui.Explorer:
    return ui.Explorer(
        _draw,
        t=slider("time t", range(_STEPS), 15),
        width=slider("width K", [1, 2, 3, 4, 8, 16], 4),
        unroll=slider("UNROLL", [1, 2, 4, 8], 4),
        block_t=slider("BLOCK_T", [8, 16, 32], 16),
        block_n=slider("BLOCK_N", [128, 256, 512], 256),
        warps=slider("num_warps", [1, 2, 4], 4),
        arch=gpu_choice(),
    )
