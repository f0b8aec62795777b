"""Chapter 1's explorers: a ring as it turns, and the finished kernel at each block size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch, Rectangle

from labkit._tables import counted
from labkit.lessons.conv1d import figures
from labkit.lessons.conv1d.sweep import SWEEP
from labkit.ui.colours import BLUE, GREY, INK, ORANGE, PALE, SKY
from labkit.ui.explorer import Explorer, slider
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.picture import NARROW, Legend, Picture, Sheet
from labkit.ui.simulated import Simulated

_OTHERS = ("#f3f3f3", "#dedede")


def _draw(run: Simulated, values: Mapping[str, Any]) -> Picture:
    t, width, block_t, block_n = (values[name] for name in ("t", "K", "BLOCK_T", "BLOCK_N"))
    launch, x = run.launch, run.arguments[0]
    channels = x.shape[1]
    stores = [a for a in launch.select("y_ptr") if a.offsets.size]
    now = next(a for a in stores if a.offsets[0] == t * channels)
    mine = [a for a in launch.select("x_ptr") if a.program == now.program and a.offsets.size]
    loaded = {int(a.offsets[0]) // channels: a.step < now.step for a in mine}  # row: by now?

    zeros = max(width - 1 - t, 0)
    rows = f"x[{max(t - width + 1, 0)}] to x[{t}]" if t else "x[0]"
    padding = f"{counted(zeros, 'zero')} and " if zeros else ""
    title = f"At t = {t}, the ring of program {now.program} holds {padding}{rows}"
    sheet = Sheet(title, 3.95, width=NARROW)

    halo = launch.counts("x_ptr").bytes_loaded / x.nbytes - 1
    axes = sheet.panel(0.55, 0.25, 2.2, 2.95, f"x: halos add {halo:.0%} to its loads")
    _tiles(axes, x.shape, block_t, block_n)
    for row, done in loaded.items():
        colour = BLUE if t - width < row <= t else SKY if done and row > t else "white"
        axes.add_patch(Rectangle((0, row - 0.5), block_n, 1, fc=colour, ec=PALE, lw=0.5))
    start = t // block_t * block_t
    first = min(loaded)
    axes.add_patch(Rectangle((0, start - 0.5), block_n, block_t, fill=False, ec=INK, lw=1.5))
    halo_style = {"fill": False, "ec": ORANGE, "hatch": "///", "lw": 1.5 * (first < start)}
    axes.add_patch(Rectangle((0, first - 0.5), block_n, start - first, **halo_style))
    _ring(sheet.panel(3.0, 0.25, 2.35, 3.3, "The ring, for channel 0"), run, t)
    legend: Legend = {
        "this program's tile": Patch(fc="white", ec=INK, lw=1.5),
        "other programs' tiles": _OTHERS[1],
        "in the ring": BLUE,
        "loaded ahead": SKY,
        "its halo": Patch(fill=False, ec=ORANGE, hatch="///"),
    }
    return sheet.finish(legend)


def _tiles(axes: Axes, shape: tuple[int, int], block_t: int, block_n: int) -> None:
    steps, channels = shape
    down, across = np.indices((steps // block_t, channels // block_n))
    shades = np.array([to_rgb(colour) for colour in _OTHERS])[(down + across) % 2]
    axes.imshow(shades, extent=(0, channels, steps - 0.5, -0.5), aspect="auto")
    axes.set(xlabel="channel n", ylabel="time t", xlim=(-4, channels + 4), ylim=(steps, -1))
    axes.set(xticks=range(0, channels + 1, 128), yticks=range(0, steps, 4))
    axes.spines[:].set_visible(False)


def _ring(axes: Axes, run: Simulated, t: int) -> None:
    """The rows are the inputs; the sum underneath is what the kernel really stored."""
    x, taps = run.arguments[0][:, 0], run.arguments[1][0]
    for left, heading in ((0.0, "slot"), (0.3, "holds"), (0.78, "weight")):
        axes.text(left, -1, heading, size=9, color=GREY, va="center")
    for slot, tap in enumerate(taps):
        source = t - len(taps) + 1 + slot
        held = f"x[{source}] = {x[source]:g}" if source >= 0 else "0 (padding)"
        colour = BLUE if source >= 0 else GREY
        axes.add_patch(Rectangle((0.27, slot - 0.44), 0.48, 0.88, color=colour))
        axes.text(0.0, slot, f"ring[{slot}]", size=9, va="center")
        axes.text(0.3, slot, held, size=9, va="center", color="white", weight="bold")
        axes.text(0.78, slot, f"× {tap:g}", size=9, va="center")
    total = f"sum: y[{t}] = {run.result[t, 0]:g}"
    axes.text(0.27, len(taps) + 0.1, total, size=10, va="center", weight="bold")
    axes.set(xlim=(0, 1), ylim=(max(len(taps) + 0.8, 10), -1.6))
    axes.axis("off")


def explore_turning() -> Explorer:
    t, width = slider("time t", range(figures.STEPS), 5), slider("K", [2, 4, 8], 4)
    return Explorer(figures.turning, t=t, width=width)


def explore_ring() -> KernelExplorer:
    start = {"BLOCK_T": 16, "BLOCK_N": 256, "UNROLL": 4, "num_warps": 4}
    pictures = {"the ring": _draw, **footprints("x_ptr", "y_ptr")}
    return KernelExplorer(SWEEP, start, pictures, t=slider("time t", range(32), 17))
