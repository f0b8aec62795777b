"""Chapter 4's own figures: barriers, the holders of an element, and banks."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from matplotlib.lines import Line2D

import labkit
import labkit.language as ll
from labkit._tables import counted
from labkit.sim import Launch
from labkit.sim.cards import WARP
from labkit.sim.memory import Ints
from labkit.sim.profile.requests import BANKS, turns_at
from labkit.ui.banks import TICKS, draw_banks, shared_adds
from labkit.ui.colours import INK, ORANGE, PALE, PART_COLOURS, PROGRAM_COLOURS, SKY
from labkit.ui.picture import Picture, Sheet, draw_cells

_MOST_BINS = 8192
_DRAWN = 32  # elements
_PHASES = dict(zip(["clear", "add", "read"], PROGRAM_COLOURS, strict=False))


def barriers() -> Picture:
    """A sketch of four warps that start at different moments, with and without barriers."""
    starts, lengths = np.array([0, 0.5, 3, 1.2]), np.array([[1] * 4, [3, 4, 3.5, 3], [1] * 4])
    note = "A sketch, and no measurement. On the left, warp 2 clears its bins after others have "
    note += "added to them, and warp 0 reads its bins while others still add."
    sheet = Sheet("At a barrier, each warp waits until all have arrived", 2.35, [note])
    for left, waits in [(0.7, False), (5.1, True)]:
        axes = sheet.panel(left, 0.3, 3.7, 1.3, "with two barriers" if waits else "with none")
        now = starts
        for (phase, colour), length in zip(_PHASES.items(), lengths, strict=True):
            bars = axes.barh(range(4), length, left=now, color=colour, ec="white")
            axes.bar_label(bars, [phase] * 4, label_type="center", size=8)
            now = now + length
            if waits and phase != "read":
                now = np.full(4, now.max())
                axes.axvline(now[0], color=INK, lw=2)
        axes.set(xlim=(0, 9.2), ylim=(3.6, -0.6), xticks=[], yticks=range(4))
        axes.set(xlabel="time", ylabel="warp")
    return sheet.finish({"tl.debug_barrier()": Line2D([], [], color=INK, lw=2)})


def holders(threads: Ints) -> Picture:
    """Draw what `inline.holders` gives: the threads that hold each of the first elements."""
    copies, size = threads.shape
    shown = threads[:, :_DRAWN]
    title = f"Each element of a block of {size} is held by {counted(copies, 'thread')}"
    note = "A number is a thread, and each runs the inline PTX for the element in its column. "
    note += "This is the compiler's layout for an H100."
    note += f" Only the first {_DRAWN} elements are drawn." if size > _DRAWN else ""
    height = 0.26 * copies
    sheet = Sheet(title, height + 1.0, [note])
    axes = sheet.panel(0.7, 0.1, 0.255 * shown.shape[1], height)
    draw_cells(axes, np.take(PART_COLOURS, shown // WARP, mode="wrap"), shown, size=7.5)
    axes.set(xlabel="element", ylabel="holder")
    axes.set_yticks(range(copies), [str(holder + 1) for holder in range(copies)])
    warps = np.unique(shown // WARP)[: len(PART_COLOURS)]
    return sheet.finish({f"warp {w}": PART_COLOURS[w % len(PART_COLOURS)] for w in warps})


@triton.jit
def _one_add(index_ptr: tl.tensor, BINS: tl.constexpr) -> None:
    bins = ll.shared_bins(BINS, tl.int32)
    bins.add(tl.load(index_ptr + tl.arange(0, 32)))


def add_once(index: torch.Tensor | Sequence[int]) -> None:
    """Launch one warp, whose thread `t` adds to the int32 bin `index[t]`."""
    index = torch.as_tensor(index)
    if index.is_floating_point():
        raise TypeError(f"indices must be whole numbers, and not {index.dtype}")
    if index.shape != (WARP,):
        raise ValueError(f"a warp needs {WARP} indices, and not {tuple(index.shape)}")
    _one_add[(1,)](index.int(), _MOST_BINS, num_warps=1)


def turns(launch: Launch) -> int:
    """How many turns the first warp's first add to shared bins takes."""
    return int(turns_at(shared_adds(launch)[0])[0, 0])


def banks(indices: Mapping[str, torch.Tensor | Sequence[int]]) -> Picture:
    """For each list of 32 bins, the queues when one warp adds to them."""
    if not isinstance(indices, Mapping):
        raise TypeError('give each list of indices a name, as in banks({"mine": [...]})')
    with labkit.simulate() as trace:
        for index in indices.values():
            add_once(index)
    return queues(dict(zip(indices, trace.launches, strict=True)))


def queues(launches: Mapping[str, Launch]) -> Picture:
    """Where the bins lie, and under that the queues of each launch's first add."""
    heights = [min(0.2 * max(turns(launch), 4), 1.6) for launch in launches.values()]
    title = "A warp's add takes as many turns as its busiest bank has threads"
    note = f"Bin b lies in bank b % {BANKS}. Under the map, a box is one thread of the warp."
    sheet = Sheet(title, 1.85 + sum(heights) + 0.8 * len(heights), [note])
    axes = sheet.panel(0.7, 0.25, 8.1, 0.7, "where the first 96 bins lie")
    draw_cells(axes, np.full((3, BANKS), PALE), np.arange(3 * BANKS).reshape(3, BANKS), size=8)
    axes.set(xlabel="bank", ylabel="bins", xticks=TICKS, yticks=[])
    top = 1.75
    for (name, launch), height in zip(launches.items(), heights, strict=True):
        axes = sheet.panel(0.7, top, 8.1, height, f"{name}: {counted(turns(launch), 'turn')}")
        draw_banks(axes, shared_adds(launch)[0][0, :, 0], 0, upright=True)
        top += height + 0.8
    return sheet.finish({"served at once": SKY, "waits": ORANGE})
