"""How many atomics queue for one address: in global memory, and within a warp in shared memory."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from labkit.sim import Launch
from labkit.sim.memory import Ints
from labkit.sim.profile.requests import turns_at
from labkit.ui.banks import shared_adds
from labkit.ui.colours import BLUE, GREEN
from labkit.ui.picture import WIDTH, Picture, Sheet

_ROW = 1.6  # inches


def global_queues(launch: Launch, argument: str) -> Ints:
    """For each bin, the atomics on its busiest address. The rows of `argument` are replicas."""
    shape = launch.arguments[argument].shape
    hits = np.zeros(shape, np.int64)
    for access in launch.select(argument, "atomic"):
        np.add.at(hits, tuple(access.indices), 1)
    busiest: Ints = hits.reshape(-1, shape[-1]).max(axis=0)
    return busiest


def warp_queues(launch: Launch) -> Ints:
    """For each request that a warp makes to shared bins, the most of its threads on one bank."""
    turns = np.concatenate([[0], *(turns_at(banks).ravel() for banks in shared_adds(launch))])
    return turns[turns > 0]


def _busiest_bin(launch: Launch, argument: str) -> int:
    """The longest queue that plain global atomics would make: the scale for every method."""
    bins = [
        access.indices[1 if access.buffer.on_chip else -1]
        for access in launch.select(kind="atomic")
        if access.buffer.on_chip or access.argument == argument
    ]
    return int(np.bincount(np.concatenate([[0], *bins])).max())


def contention(
    launches: Mapping[str, Launch],
    argument: str,
    *,
    title: str,
    notes: Sequence[str] = (),
    width: float = WIDTH,
) -> Picture:
    """A row for each launch: the queues at the bins of `argument`, and at any shared bins."""
    rows = {
        name: (global_queues(run, argument), warp_queues(run)) for name, run in launches.items()
    }
    on_chip = any(warps.size for _, warps in rows.values())
    tallest = max(_busiest_bin(launch, argument) for launch in launches.values())
    remark = "Atomics on one address take turns, so a tall green bar is a long wait."
    if on_chip and width >= WIDTH:
        remark += " In shared memory, the threads of a warp that want one bank take turns."
    beside = on_chip and width >= WIDTH  # or else, any panel of the banks goes underneath
    across = width / 2 - 0.9 if beside else width - 1.1
    pitch = _ROW * (2 if on_chip and not beside else 1)
    sheet = Sheet(title, pitch * len(rows) + 0.4, [remark, *notes], width)
    for row, (name, (queues, warps)) in enumerate(rows.items()):
        top = 0.3 + pitch * row
        heading = f"{name}: up to {queues.max():,} in a queue"
        _draw_bins(sheet.panel(0.85, top, across, _ROW - 0.8, heading), queues, tallest)
        if warps.size:
            heading = f"turns that a warp takes: {warps.mean():.1f} on average"
            left, top = (width / 2 + 0.7, top) if beside else (0.85, top + _ROW)
            _draw_turns(sheet.panel(left, top, across, _ROW - 0.8, heading), warps)
    legend = {"global memory: a bin's busiest address": GREEN}
    return sheet.finish(legend | {"shared memory": BLUE} if on_chip else legend)


def _draw_bins(axes: Axes, queues: Ints, tallest: int) -> None:
    axes.stairs(queues, np.arange(queues.size + 1) - 0.5, fill=True, fc=GREEN, ec=GREEN, lw=1)
    axes.set(xlabel="bin", ylabel="atomics (log)", yscale="log", ylim=(0.5, 1.5 * max(tallest, 1)))
    axes.margins(x=0.01)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.yaxis.set_major_locator(LogLocator(numticks=8))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()


def _draw_turns(axes: Axes, turns: Ints) -> None:
    axes.bar(*np.unique(turns, return_counts=True), color=BLUE)
    axes.set(xlabel="most threads of the warp on one bank", ylabel="requests", xlim=(0, 33))
    axes.set_xticks([1, 8, 16, 24, 32])
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
