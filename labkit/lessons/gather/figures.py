"""Chapter 2's figures: the bytes of a copy, its clocks, its requests, and a paged cache."""

from collections.abc import Sequence

import numpy as np
from matplotlib.patches import Rectangle

from labkit._tables import counted
from labkit.bench import report
from labkit.sim import Launch
from labkit.sim.cards import SECTOR
from labkit.ui.colours import BLUE, GREY, INK, ORANGE, PALE, PROGRAM_COLOURS, SKY
from labkit.ui.picture import WIDTH, Picture, Sheet, centred
from labkit.ui.request import requests_by_warp

_LINE = 0.24  # inches for a request
_MOST_REQUESTS = 16
_MOST_LABELS = 32
_JUMP = SECTOR // 2  # the gap that is drawn between sectors that are not neighbours
_CALLS = 3


def traffic(launch: Launch, title: str) -> Picture:
    """The bytes that a copy loads and stores through each argument, for each element copied."""
    copied = sum(store.offsets.size for store in launch.select(kind="store"))
    names = list(dict.fromkeys(access.argument for access in launch.accesses))
    moved = [sum(access.bytes for access in launch.select(name)) / copied for name in names]
    colours = [BLUE if launch.arguments[name].is_floating_point() else ORANGE for name in names]
    sheet = Sheet(title, 2.1)
    axes = sheet.panel(1.4, 0.1, WIDTH - 1.8, 1.15)
    axes.bar_label(axes.barh(names, moved, color=colours), fmt=" %.3g", size=9)
    axes.invert_yaxis()
    axes.set_xlabel("bytes loaded or stored, for each element that is copied")
    return sheet.finish({"the data": BLUE, "indices": ORANGE})


def clocks(method: str) -> Picture:
    """A few of the asker's copies in a row, launched from Python and replayed from a graph."""
    eager, replayed = (
        next(r for r in report.best(report.recorded("gather", case)) if r.method == method)
        for case in ("asker-wall", "asker-graph")
    )
    launch, kernel = eager.median_us, replayed.median_us
    assert launch and kernel
    note = (
        "A sketch, to scale. A launch is as long as the recorded wall time per call, and a kernel "
        f"as the time per call in a graph. Both are from {eager.origin}."
    )
    title = f"Python takes {launch / kernel:.0f} times as long to launch this kernel as it runs"
    sheet = Sheet(title, 2.0, [note])
    axes = sheet.panel(2.0, 0.1, WIDTH - 2.3, 1.35)
    for call in range(_CALLS):
        axes.barh(0, launch, 0.7, call * launch, color=ORANGE, ec="white")
        centred(axes, (call + 0.5) * launch, 0, f"launch {call + 1}")
        axes.barh(1, kernel, 0.7, (call + 1) * launch, color=BLUE, ec="white")
        centred(axes, (call + 0.55) * launch, 1, "idle", color=GREY)
        axes.barh(2.4, kernel, 0.7, call * kernel, color=BLUE, ec="white")
    axes.text((_CALLS + 0.5) * kernel, 2.4, "the same kernels, back to back", va="center", size=9)
    axes.set_yticks([0, 1, 2.4], ["a loop: Python", "a loop: the GPU", "a CUDA graph: the GPU"])
    axes.invert_yaxis()
    axes.set_xlabel("time (µs)")
    return sheet.finish()


def warp_by_warp(launch: Launch, argument: str) -> Picture:
    """A line for each request of the first program, over the sectors of a contiguous matrix."""
    by_warp = enumerate(requests_by_warp(launch, argument))
    requests = {(warp, n): request for warp, made in by_warp for n, request in enumerate(made)}
    if not requests:
        raise ValueError(f"the first program makes no request to {argument}")
    wanted = sum(request.wanted for request in requests.values())
    moved = sum(request.moved for request in requests.values())
    first = next(iter(requests.values()))
    title = (
        f"{first.width} bytes a thread: {counted(len(requests), 'request')} for "
        f"{counted(moved // SECTOR, 'sector')}, and {wanted / moved:.0%} of those bytes are wanted"
    )
    shown = dict(list(requests.items())[:_MOST_REQUESTS])
    note = (
        f"Each line is one {first.access.kind} by one warp of program 0, and each box a sector of "
        f"{SECTOR} bytes."
    )
    if len(shown) < len(requests):
        note += f" Only the first {len(shown)} requests are drawn."

    sectors = np.unique(np.concatenate([each.starts // SECTOR for each in shown.values()]))
    jumps = np.diff(sectors, prepend=sectors[0]) > 1
    if jumps.any():
        note += " A gap is a jump over memory that the program does not touch."
    lefts = np.arange(sectors.size) * SECTOR + jumps.cumsum() * _JUMP
    left_of = dict(zip(sectors.tolist(), lefts.tolist(), strict=True))
    height = _LINE * len(shown)
    sheet = Sheet(title, height + 1.0, [note])
    axes = sheet.panel(1.45, 0.1, WIDTH - 2.4, height)
    end = int(lefts[-1]) + SECTOR
    for line, request in enumerate(shown.values()):
        starts, band = request.starts.tolist(), (line - 0.38, 0.76)
        boxes = [(left, SECTOR) for left in left_of.values()]
        fetched = [(left_of[sector], SECTOR) for sector in {at // SECTOR for at in starts}]
        asked = [(left_of[at // SECTOR] + at % SECTOR, request.width) for at in starts]
        axes.broken_barh(boxes, band, fc=PALE, ec="white", lw=0.8)
        axes.broken_barh(fetched, band, fc=ORANGE, lw=0)
        axes.broken_barh(asked, band, fc=SKY, lw=0, antialiased=False)
        axes.broken_barh(fetched, band, fc="none", ec=INK, lw=0.7, clip_on=False)
        axes.text(end * 1.01, line, counted(len(fetched), "sector"), va="center", size=8.5)

    matrix = launch.arguments[argument]
    starts = np.concatenate([each.starts for each in shown.values()])
    starts.sort()
    rows, where = np.unique(starts // (matrix.stride(0) * matrix.itemsize), return_index=True)
    ticks = [left_of[at // SECTOR] + at % SECTOR for at in starts[where].tolist()]
    every = -(-rows.size // _MOST_LABELS)
    axes.set_xticks(
        ticks[::every], [f"row {row}" if rows.size == 1 else str(row) for row in rows[::every]]
    )
    axes.set_yticks(range(len(shown)), [f"warp {w}, request {n + 1}" for w, n in shown])
    axes.set(xlim=(0, end), ylim=(len(shown) - 0.5, -0.5))
    axes.set_xlabel(f"the memory of {argument}, by row, in order of address")
    axes.spines[:].set_visible(False)
    return sheet.finish(
        {"wanted": SKY, "in the same sector, and not wanted": ORANGE, "not asked for": PALE}
    )


def paged(tables: Sequence[Sequence[int]], lengths: Sequence[int], size: int) -> Picture:
    """Where the tokens of a few sequences lie in a cache whose pages hold `size` tokens."""
    pages = max(map(max, tables)) + 1
    note = "A number is a token's place in its sequence. The outlined slot is where the next goes."
    sheet = Sheet("A page table says where a sequence's tokens lie", 0.3 * size + 1.0, [note])
    axes = sheet.panel(0.8, 0.1, WIDTH - 1.2, 0.3 * size)
    for page, slot in np.ndindex(pages, size):
        axes.add_patch(Rectangle((page - 0.42, slot - 0.5), 0.84, 1, fc=PALE, ec="white"))
    legend = {}
    for b, (table, length) in enumerate(zip(tables, lengths, strict=True)):
        colour = PROGRAM_COLOURS[b]
        for token in range(length + 1):
            page, slot, new = table[token // size], token % size, token == length
            corner, edge = (page - 0.42, slot - 0.5), INK if new else "white"
            axes.add_patch(Rectangle(corner, 0.84, 1, fc=colour, ec=edge, lw=1 + new))
            centred(axes, page, slot, f"new[{b}]" if new else token, 10)
        legend[f"table[{b}] = {table}, lengths[{b}] = {length}"] = colour
    axes.set(xlim=(-0.5, pages - 0.5), ylim=(size - 0.5, -0.5), xlabel="page", ylabel="slot")
    axes.set(xticks=range(pages), yticks=range(size))
    axes.spines[:].set_visible(False)
    return sheet.finish(legend)
