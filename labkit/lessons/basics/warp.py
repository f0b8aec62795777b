"""One warp at work: the elements that it holds, what its load fetches, and its banks."""

import dataclasses

import numpy as np
from matplotlib.patches import Patch, Rectangle

from labkit._tables import counted
from labkit.sim import Launch
from labkit.sim.cards import SECTOR, WARP
from labkit.sim.placement import OFF, Placement, explained
from labkit.sim.profile.requests import turns_at
from labkit.ui.banks import draw_banks, shared_adds
from labkit.ui.colours import INK, ORANGE, PALE, SKY
from labkit.ui.picture import Legend, Picture, Sheet
from labkit.ui.request import draw_request, requests_by_warp
from labkit.ui.threads import draw_owners

_CELL = 0.245, 0.17  # inches across and down
_BELOW = 1.2  # the height of the lower panels


def one_warp(launch: Launch, argument: str, shape: tuple[int, int], warp: int) -> Picture:
    """For a kernel that loads an unmasked block of `shape`, and adds to shared bins."""
    load = launch.select(argument, "load")[0]
    with explained(launch):
        placement = Placement(launch, assemble=True)
        (instruction,), owner = placement.instructions(load), placement.first_threads(load)
    assert owner is not None
    request = requests_by_warp(launch, argument, "load")[warp][0]
    banks = shared_adds(launch)[0]
    turns = int(turns_at(banks)[warp, 0])
    held = instruction.elements.shape[1]
    holders = len(instruction.elements) * held // owner.size

    wanted = f"{request.wanted / request.moved:.0%}"
    across, down = shape[1] * _CELL[0], shape[0] * _CELL[1]
    title = f"Each thread holds {counted(held, 'element')}, and {wanted} of what it moves is wanted"
    sheet = Sheet(title, down + _BELOW + 1.7)
    heading = "The block. A number is the first thread that holds the element; a colour, its warp"
    axes = sheet.panel(0.75, 0.25, across, down, heading)
    draw_owners(axes, owner.reshape(shape))
    mine = instruction.elements[WARP * warp : WARP * (warp + 1), : held // instruction.requests]
    for row, column in zip(*np.unravel_index(np.unique(mine), shape), strict=True):
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, ec=INK, zorder=3))

    top, height = down + 0.92, min(0.24 * request.lines.size, _BELOW)
    axes = sheet.panel(0.75, top, 4.7, height, f"What the first load of warp {warp} fetches")
    draw_request(axes, request, numbers=height / request.lines.size > 0.11, size=6.5)
    axes = sheet.panel(6.0, top, 2.85, _BELOW, "Its first add to shared bins")
    draw_banks(axes, banks[warp, :, 0], WARP * warp)
    legend: Legend = {
        "in that load": Patch(fill=False, ec=INK),
        "wanted, or served at once": SKY,
        "wasted, or kept waiting": ORANGE,
        "not moved": PALE,
    }
    used = np.unique(banks[warp, :, 0][banks[warp, :, 0] != OFF]).size
    copies = f", and {holders} threads hold each element" if holders > 1 else ""
    caption = (
        f"A thread loads its {counted(held, 'element')} in "
        f"{counted(instruction.requests, 'request')} of {counted(request.width, 'byte')}{copies}.\n"
        f"Warp {warp}'s first request wants {request.wanted:,} bytes, and moves "
        f"{counted(request.moved // SECTOR, 'sector')} of {SECTOR} bytes: {wanted} wanted.\n"
        f"Its first add falls on {counted(used, 'bank')}, and takes {counted(turns, 'turn')}."
    )
    return dataclasses.replace(sheet.finish(legend), caption=caption)
