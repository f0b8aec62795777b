"""How many atomics queue for one address: in global memory, and within a warp in shared memory."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from labkit.sim import Launch
from labkit.sim.memory import Ints
from labkit.ui.picture import BLUE, GREEN, Picture, Sheet

WARP = 32
_ROW = 1.75  # inches


def global_queues(launch: Launch, argument: str) -> Ints:
    """For each bin, the atomics on its busiest address. The rows of `argument` are replicas."""
    shape = launch.arguments[argument].shape
    hits = np.zeros(shape, np.int64)
    for access in launch.select(argument, "atomic"):
        np.add.at(hits, tuple(access.indices), 1)
    busiest: Ints = hits.reshape(-1, shape[-1]).max(axis=0)
    return busiest


def warp_queues(launch: Launch) -> Ints:
    """For each 32 lanes of each shared atomic, the most that want the same cell."""
    longest = [
        np.unique(access.offsets[first : first + WARP], return_counts=True)[1].max()
        for access in launch.select(kind="atomic")
        if access._buffer.on_chip
        for first in range(0, access.offsets.size, WARP)
    ]
    return np.array(longest, np.int64)


def _busiest_bin(launch: Launch, argument: str) -> int:
    """The longest queue that plain global atomics would make: the scale for every method."""
    bins = [
        access.indices[1 if access._buffer.on_chip else -1]
        for access in launch.select(kind="atomic")
        if access._buffer.on_chip or access.argument == argument
    ]
    return int(np.bincount(np.concatenate([[0], *bins])).max())


def contention(
    launches: Mapping[str, Launch], argument: str, *, title: str, notes: Sequence[str] = ()
) -> Picture:
    """A row for each launch: the queues at the bins of `argument`, and at any shared bins."""
    rows = {
        name: (global_queues(run, argument), warp_queues(run)) for name, run in launches.items()
    }
    on_chip = any(warps.size for _, warps in rows.values())
    tallest = max(_busiest_bin(launch, argument) for launch in launches.values())
    remark = "Atomics on one address take turns, so a tall green bar is a long wait."
    if on_chip:
        remark += (
            " The left keeps the scale of plain global atomics. On the right, each 32 neighbouring "
            "lanes stand for the threads of a warp, which waits for its longest queue."
        )
    sheet = Sheet(title, _ROW * len(rows) + 0.45, [remark, *notes])
    for row, (name, (queues, warps)) in enumerate(rows.items()):
        top, width = 0.3 + _ROW * row, 3.6 if on_chip else 7.9
        axes = sheet.panel(
            0.85, top, width, _ROW - 0.8, f"{name}: up to {queues.max():,} in a queue"
        )
        axes.stairs(queues, np.arange(queues.size + 1) - 0.5, fill=True, fc=GREEN, ec=GREEN, lw=1)
        axes.set(xlabel="bin", ylabel="atomics", ylim=(0, 1.05 * tallest))
        if queues.max() < tallest / 50:
            low = "the queues are too short\nto see on this scale"
            axes.text(0.5, 0.45, low, transform=axes.transAxes, ha="center", va="center", c=GREEN)
        axes.margins(x=0.01)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
        if warps.size:
            heading = f"a warp takes {warps.mean():.1f} turns on average"
            axes = sheet.panel(5.2, top, 3.6, _ROW - 0.8, heading)
            axes.bar(*np.unique(warps, return_counts=True), color=BLUE)
            axes.set(xlabel="most threads of the warp on one cell", ylabel="warps", xlim=(0, 33))
            axes.set_xticks([1, 8, 16, 24, 32])
            axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    entries = [Patch(color=GREEN, label="global memory: a bin's busiest address")]
    sheet.legend(entries + [Patch(color=BLUE, label="shared memory")] * on_chip)
    return sheet.finish()
