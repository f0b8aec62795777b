"""How the compiler spread a block over a program's threads."""

import re

import numpy as np
from matplotlib.axes import Axes

from labkit.sim import Compiled
from labkit.sim.memory import Ints
from labkit.ui.colours import PART_COLOURS
from labkit.ui.footprint import Flattened
from labkit.ui.picture import WIDTH, Picture, Sheet, draw_cells


def owners(compiled: Compiled, shape: tuple[int, int]) -> Ints:
    """The first thread that holds each element of the kernel's first loaded block of `shape`."""
    load = re.search(rf"tt\.load .*tensor<{shape[0]}x{shape[1]}x.*?(#blocked\d*)>", compiled.ttgir)
    if not load:
        raise ValueError(f"this kernel loads no block of shape {shape}")
    line = re.findall(rf"^{load[1]} = .*", compiled.ttgir, re.MULTILINE)[0]
    per_thread, lanes, warps, order = (
        [int(n) for n in re.findall(rf"{key} = \[(.*?)\]", line)[0].split(",")]
        for key in ("sizePerThread", "threadsPerWarp", "warpsPerCTA", "order")
    )
    index = np.indices(shape)
    lane = warp = np.zeros(shape, np.int64)
    for axis in reversed(order):
        along = index[axis] // per_thread[axis]
        lane = lane * lanes[axis] + along % lanes[axis]
        warp = warp * warps[axis] + along // lanes[axis] % warps[axis]
    return warp * 32 + lane


def threads(compiled: Compiled, shape: tuple[int, int], title: str) -> Picture:
    """Draw which thread's registers hold each element of a small 2-D block that is loaded."""
    owner = owners(compiled, shape)
    cell = min(0.27, (WIDTH - 0.9) / shape[1])
    note = "Each cell is one element, and its number is the thread that holds it."
    sheet = Sheet(title, cell * shape[0] + 0.95, [note])
    draw_owners(sheet.panel(0.7, 0.1, cell * shape[1], cell * shape[0]), owner)
    warps = enumerate(PART_COLOURS[: owner.max() // 32 + 1])
    return sheet.finish({f"warp {w} (threads {32 * w} to {32 * w + 31})": c for w, c in warps})


def draw_owners(axes: Axes, owner: Ints) -> None:
    draw_cells(axes, np.take(PART_COLOURS, owner // 32, mode="wrap"), owner, size=8, gap=0)
    rows, columns = np.nonzero(np.diff(owner, axis=1))
    axes.vlines(columns + 0.5, rows - 0.5, rows + 0.5, color="white", lw=2.5)
    rows, columns = np.nonzero(np.diff(owner, axis=0))
    axes.hlines(rows + 0.5, columns - 0.5, columns + 0.5, color="white", lw=2.5)
    Flattened(owner.shape).label(axes)
